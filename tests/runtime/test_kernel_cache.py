import os
import subprocess
import sys

STEPS = """
import torch
from lmtrain.heads import build_head
from lmtrain.optim import RowAdam

torch.manual_seed(0)
head = build_head("hsm", 100, torch.arange(1, 3001), tree="frequency_classes")
optimizer = RowAdam(head.parameters(), lr=0.1, rowwise=True)
for _ in range(3):
    head(torch.randn(400, 100), torch.randint(3000, (400,))).backward()
    optimizer.step()
    optimizer.zero_grad()
print([int(each.detach().view(torch.int32).sum()) for each in head.parameters()])
"""


def test_kernels_give_the_same_bits_just_compiled_and_loaded_from_the_cache(tmp_path):
    """The first run after installing compiles them, and its continuation loads them."""
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    compiled, loaded = (subprocess.check_output([sys.executable, "-c", STEPS], env=environment) for _ in range(2))
    assert any(tmp_path.rglob("*.nbc")) and compiled == loaded
