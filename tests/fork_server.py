"""Starts lmtrain's processes without importing torch each time, which would be half of the suite's time. Linux only.

`Popen` forks them from a server that has imported the large libraries, but neither Lightning nor lmtrain. They are real
children of their caller, with their own pipes, environment and signals. They skip Python's final clean-up. A process
starts in the usual way if it is given an interpreter's flag, or another value of a variable that is read at start-up.
"""

import atexit
import ctypes
import fcntl
import gc
import importlib.util
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import threading
import traceback
import weakref
from functools import cache

PRELOADED = ["torch", "torch._dynamo", "torchmetrics", "numba", "scipy.linalg", "omegaconf", "wandb", "rich.progress"]
IMPORTED_AGAIN = ("huggingface_hub", "transformers")  # they read the Hub's address as they load
SCRIPTS = ("on_ranks.py", "kill_and_resume.py", "own_trainer.py")
READ_AT_START = ("PYTHON", "LC_", "LANG", "OMP_")
PR_SET_CHILD_SUBREAPER = 36

UsualPopen = subprocess.Popen


def settings(env):
    return {name: value for name, value in env.items() if name.startswith(READ_AT_START) and value}


OWN_SETTINGS = settings(os.environ)


class Popen(UsualPopen):
    def _execute_child(self, args, executable, preexec_fn, close_fds, pass_fds, cwd, env, *others):
        given = os.environ if env is None else env
        words = [str(arg) for arg in args] if isinstance(args, list) else []
        is_ours = words[:1] == [sys.executable] and (words[1:3] == ["-m", "lmtrain"] or words[1].endswith(SCRIPTS))
        if not is_ours or preexec_fn or settings(given) != OWN_SETTINGS:
            return super()._execute_child(args, executable, preexec_fn, close_fds, pass_fds, cwd, env, *others)
        pipes = stdin, _, _, stdout, _, stderr = others[3:9]
        files = {number: number if own == -1 else own for number, own in enumerate([stdin, stdout, stderr])}
        files |= {number: number for number in pass_fds}
        job = {"words": words[1:], "env": dict(given), "cwd": os.path.abspath(cwd or "."), "numbers": list(files)}
        self.pid, self._child_created = self.start(job, list(files.values())), True
        return self._close_pipe_fds(*pipes)

    @staticmethod
    def start(job, files):
        connection, _ = server()
        socket.send_fds(connection, [json.dumps(job).encode()], files)
        return int(connection.recv(100))


@cache
def server():
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)  # the server's orphans become this process's children
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    env = {name: value for name, value in os.environ.items() if not name.startswith(READ_AT_START)} | OWN_SETTINGS
    with theirs:
        return ours, UsualPopen([sys.executable, __file__], stdin=theirs, env=env, cwd="/")


def fork(job, files):
    if pid := os.fork():
        return pid
    try:
        gc.freeze()  # the parent's objects aren't this process's to clean up
        weakref.finalize._registry.clear()
        take_over(files, job["numbers"])
        os.chdir(job["cwd"])
        os.environ.clear()
        os.environ.update(job["env"])
        status = run(job["words"])
        threading._shutdown()
        atexit._run_exitfuncs()
        sys.stdout.flush()
        os._exit(status)
    finally:
        os._exit(1)


def take_over(files, numbers):
    """Leaves open only these files, under these numbers."""
    copies = [fcntl.fcntl(file, fcntl.F_DUPFD, max(numbers) + 1) for file in files]
    for copy, number in zip(copies, numbers, strict=True):
        os.dup2(copy, number)
    for number in set(range(max(map(int, os.listdir("/proc/self/fd"))) + 1)) - set(numbers):
        os.closerange(number, number + 1)
    sys.stdin = os.fdopen(0, closefd=False)
    sys.stdout = os.fdopen(1, "w", closefd=False)
    sys.stderr = os.fdopen(2, "w", 1, errors="backslashreplace", closefd=False)


def run(words):
    """Returns the exit status."""
    is_module = words[0] == "-m"
    sys.argv = words[is_module:]
    sys.path[0] = os.getcwd() if is_module else os.path.dirname(words[0])
    try:
        if is_module:
            runpy.run_module(words[1], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(words[0], run_name="__main__")
    except SystemExit as stop:
        if isinstance(stop.code, int | None):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def serve():
    gc.disable()
    for name in filter(importlib.util.find_spec, PRELOADED):
        importlib.import_module(name)
    sys.modules["numba"].njit(lambda: 0)()  # its first use loads the rest of it
    for name in [name for name in sys.modules if name.startswith(IMPORTED_AGAIN)]:
        del sys.modules[name]
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    Popen.start = staticmethod(fork)  # a launcher forks its own ranks, so that they are its children
    subprocess.Popen = Popen
    connection = socket.socket(fileno=0)
    while (request := socket.recv_fds(connection, 1 << 20, 16))[0]:
        reading, writing = os.pipe()
        if not (parent := os.fork()):
            os.write(writing, str(fork(json.loads(request[0]), request[1])).encode())
            os._exit(0)
        os.waitpid(parent, 0)  # only now is the job an orphan
        connection.send(os.read(reading, 100))
        for file in (reading, writing, *request[1]):
            os.close(file)
    os._exit(0)


if __name__ == "__main__":
    serve()
