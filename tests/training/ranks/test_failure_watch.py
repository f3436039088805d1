import subprocess
import sys

OUTLIVES_THE_STORE = """
import socket
from torch import distributed as dist
from lmtrain.runtime.errors import InputError
from lmtrain.runtime.ranks import Place
from lmtrain.training.ranks.failures import FailureWatch, announce_failure

listener = socket.create_server(("127.0.0.1", 0))
address = listener.getsockname()
first_ranks_store = dist.TCPStore(*address, is_master=True, master_listen_fd=listener.detach())
with FailureWatch(dist.TCPStore(*address), Place(1, 2)):
    error = InputError("a mistake")
    announce_failure(error)
    del first_ranks_store
    raise error
"""


def test_a_rank_that_ends_after_the_first_prints_only_the_message():
    ended = subprocess.run([sys.executable, "-c", OUTLIVES_THE_STORE], capture_output=True, text=True, check=False)
    assert (ended.returncode, ended.stderr) == (2, "lmtrain: error: a mistake\n")
