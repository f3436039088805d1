"""Who races, and with which settings. docs/tuning.md lists what was tried for each."""

from typing import NamedTuple


class Entry(NamedTuple):
    keys: str  # a config, then its overrides or the peer's flags
    is_peer: bool = False
    needs: str | None = None  # the argument that says where the peer is


class Race(NamedTuple):
    title: str
    entries: dict[str, Entry]


RACES: dict[str, Race] = {}
