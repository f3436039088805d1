"""Messages and progress, on standard error. Users' text is never read as markup."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console

_SECONDS_BETWEEN_LINES = 15


@cache
def _console() -> "Console":
    from rich.console import Console  # a command that says nothing doesn't wait for it

    return Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def is_first_rank() -> bool:
    """Ranks that Lightning starts have no RANK, but a LOCAL_RANK and a NODE_RANK."""
    names = ["RANK"] if "RANK" in os.environ else ["LOCAL_RANK", "NODE_RANK", "SLURM_PROCID"]
    return all(os.environ.get(name, "0") == "0" for name in names)


def say(message: str, *, every_rank: bool = False) -> None:
    if every_rank or is_first_rank():
        _console().print(message)


@contextmanager
def progress(title: str, total: int | None = None, done: int = 0) -> Iterator[Callable[[int, str], None]]:
    """Yields `update(done, note)`, which drives a bar on a terminal and an occasional line in a log."""
    if not (_console().is_terminal and is_first_rank()):
        last_line = time.monotonic()

        def print_line(done: int, note: str) -> None:
            nonlocal last_line
            if time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
                last_line = time.monotonic()
                say(f"{title}: {note}")

        yield print_line
        return

    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        TextColumn("{task.fields[note]}", markup=False),
        TimeElapsedColumn(),
    )
    with Progress(*columns, console=_console(), transient=True, refresh_per_second=4) as bar:
        task = bar.add_task(title, total=total, completed=done, note="")
        yield lambda done, note: bar.update(task, completed=done, note=note)
