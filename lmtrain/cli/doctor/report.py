"""`lmtrain doctor`: every rank runs every check, and the first prints what each found.

A check returns what it found, or raises with what to change.
"""

import os
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from lmtrain.cli.doctor import hardware, places
from lmtrain.config.schema import Config
from lmtrain.runtime import ranks
from lmtrain.training.ranks.group import process_group

_TIMEOUT_SECONDS = 45
_NETWORK_ADVICE = (
    "Check that every rank has started and reaches MASTER_ADDR, and set NCCL_SOCKET_IFNAME to the interface that "
    "joins the nodes. NCCL_DEBUG=INFO shows NCCL's choices"
)


def examine(config: Config) -> bool:
    """Runs every check, and returns whether all of them passed on all ranks."""
    with ExitStack() as stack:
        with _deadline("ranks", _NETWORK_ADVICE):
            device = stack.enter_context(process_group(config.trainer))
        checks: list[tuple[str, Callable[[], str], str]] = [
            ("devices", partial(hardware.check_device, config.trainer, device), "Check the driver with nvidia-smi"),
            ("collectives", partial(hardware.check_collectives, device), _NETWORK_ADVICE),
            ("run folder", partial(places.check_run_folder, config), "Choose a run.dir on another file system"),
            ("cache", partial(places.check_cache, config.data), "Choose another data.cache_dir"),
            (
                "text",
                partial(places.check_text, config.data, config.vocabulary_keys),
                "Run `lmtrain prepare` where the Hub can be reached",
            ),
            ("W&B", partial(places.check_wandb, config.wandb), "Set wandb.mode=offline"),
            *((name, check, hardware.ADVICE) for name, check in hardware.checks(device)),
        ]
        outcomes = [_report(*check) for check in checks]
    return all(outcomes)


def _report(name: str, check: Callable[[], str], advice: str) -> bool:
    with _deadline(name, advice):
        try:
            own = True, check()
        except Exception as error:  # one failure shouldn't hide the other results
            own = False, str(error) if isinstance(error, ValueError) else f"{type(error).__name__}: {error}. {advice}"
        findings = ranks.gather_objects((socket.gethostname(), *own))
    ranks_by_finding: dict[tuple[bool, str], list[str]] = {}
    for rank, (host, is_fine, text) in enumerate(findings):
        if text:
            ranks_by_finding.setdefault((is_fine, text), []).append(f"rank {rank} on {host}")
    if ranks.place().rank == 0:
        for (is_fine, text), where in ranks_by_finding.items():
            more = f" and {len(where) - 1} more" if where[1:] else ""
            _print(is_fine, name, text if len(where) == len(findings) else f"{where[0]}{more}: {text}")
    return all(is_fine for is_fine, _ in ranks_by_finding)


def _print(is_fine: bool, name: str, text: str) -> None:
    print(f"{'ok' if is_fine else 'FAIL':<5}{name:<20}{' '.join(text.split())}", flush=True)


@contextmanager
def _deadline(name: str, advice: str) -> Iterator[None]:
    """A collective or a file system that hangs can't be interrupted, so this ends the process."""

    def give_up() -> None:
        _print(False, name, f"{socket.gethostname()} got no answer in {_TIMEOUT_SECONDS} s. {advice}")
        os._exit(1)

    timer = threading.Timer(_TIMEOUT_SECONDS, give_up)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
