"""Ending the whole job, with one message, when any rank fails.

Under NCCL the other ranks wait in their next collective without noticing, and leaving the process group waits for
them. So a failure travels outside the collectives, in the store where the ranks met. The first one to be written
there is the cause, and the others follow from it. A thread in each rank watches for it, and ends a rank that is stuck.
"""

import json
import os
import socket
import sys
import threading
import time
from contextlib import suppress
from typing import NamedTuple, NoReturn

from torch import distributed as dist

from lmtrain.runtime.errors import InputError, TrainingError, describe_failure
from lmtrain.runtime.ranks import Place

_POLL_SECONDS = 0.5
_GRACE_SECONDS = 30.0  # to finish a save, and to close W&B
_HEARING_SECONDS = 5.0  # for the other ranks to read the failure, since the store ends with the first rank

_watch: "FailureWatch | None" = None


class _Failure(NamedTuple):
    rank: int  # the one that prints the message
    status: int
    message: str


def announce_failure(error: BaseException) -> None:
    """Tells the other ranks at once, since cleaning up may itself wait for them."""
    if _watch is not None and not isinstance(error, SystemExit):
        _watch.announce(error)


class FailureWatch:
    """A context that ends the process if anything in it raises, on this rank or on another."""

    def __init__(self, store: dist.Store, place: Place) -> None:
        self._store = store
        self._place = place
        self._first: _Failure | None = None
        self._lock = threading.Lock()
        self._is_done = threading.Event()
        self._thread = threading.Thread(target=self._watch_store, daemon=True)

    def __enter__(self) -> "FailureWatch":
        global _watch
        _watch = self
        self._thread.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        global _watch
        if error is not None:
            first = self.announce(error)
            self._exit(self._described(error) if first.rank == self._place.rank else first)
        self.stop()
        _watch = None

    def stop(self) -> None:
        self._is_done.set()
        self._thread.join()

    def announce(self, error: BaseException) -> _Failure:
        """Returns the job's first failure, which may be another rank's."""
        own = self._described(error)
        with self._lock:
            if self._first is None:
                try:
                    self._heard(self._store.compare_set("failure", "", json.dumps(own)))
                except RuntimeError:
                    self._first = self._lost_contact() if isinstance(error, RuntimeError) else own
            return self._first or own

    def _watch_store(self) -> None:
        while self._first is None and not self._is_done.wait(_POLL_SECONDS):
            with self._lock:
                try:
                    if self._first is None and self._store.check(["failure"]):
                        self._heard(self._store.get("failure"))
                except RuntimeError:
                    self._first = self._first or self._lost_contact()
        if self._first is not None and not self._is_done.wait(_GRACE_SECONDS):
            self._exit(self._first)

    def _heard(self, stored: bytes) -> None:
        self._first = _Failure(*json.loads(stored))
        self._store.add("heard", 1)

    def _described(self, error: BaseException) -> _Failure:
        where = f"rank {self._place.rank} on {socket.gethostname()}: "
        where = "" if isinstance(error, InputError | TrainingError) else where  # those say it, if it matters
        return _Failure(self._place.rank, *describe_failure(error, where))

    def _lost_contact(self) -> _Failure:
        return _Failure(self._place.rank, 1, f"lmtrain: error: rank {self._place.rank} lost contact with rank 0\n")

    def _exit(self, failure: _Failure) -> NoReturn:
        """Skips Python's shutdown, in which the process group would wait for the other ranks."""
        with suppress(OSError, RuntimeError):
            if failure.rank == self._place.rank:
                print(failure.message, end="", file=sys.stderr, flush=True)
            sys.stdout.flush()
            if self._place.rank == 0:  # any other might find the store gone, and torch would print a C++ trace
                self._wait_until_all_have_heard()
        os._exit(failure.status)

    def _wait_until_all_have_heard(self) -> None:
        deadline = time.monotonic() + _HEARING_SECONDS
        while self._store.add("heard", 0) < self._place.world and time.monotonic() < deadline:
            time.sleep(0.05)
