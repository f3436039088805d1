"""The state that a decoder holds."""

from collections.abc import Iterable
from typing import NamedTuple

from lmtrain.decoding.histories import History
from lmtrain.errors import InputError


class Hypothesis(NamedTuple):
    words: tuple[str, ...]
    history: History


class State:
    """A batch of hypotheses, each with its own history. It is a value: no call changes it. `a + b` joins two."""

    __slots__ = ("_hypotheses", "_owner")

    def __init__(self, owner: object, hypotheses: Iterable[Hypothesis]) -> None:
        self._owner, self._hypotheses = owner, tuple(hypotheses)

    def __len__(self) -> int:
        return len(self._hypotheses)

    def __add__(self, other: "State") -> "State":
        return State(self._owner, self._hypotheses + hypotheses_of(other, self._owner))

    def select(self, indices: Iterable[int]) -> "State":
        """The hypotheses at `indices`, which may repeat. Nothing is copied."""
        try:
            return State(self._owner, [self._hypotheses[index] for index in indices])
        except IndexError:
            raise InputError(f"an index is out of range: the state has {len(self)} hypotheses") from None

    def keys(self, n: int | None = None) -> list[tuple[str, ...]]:
        """Each hypothesis's last `n` words, or all of them. A search recombines hypotheses with equal keys."""
        if n is not None and n < 0:
            raise InputError(f"n can't be negative, but is {n}")
        return [words if n is None else words[max(0, len(words) - n) :] for words, _ in self._hypotheses]


def hypotheses_of(state: State, owner: object) -> tuple[Hypothesis, ...]:
    if not isinstance(state, State) or state._owner is not owner:
        raise InputError("expected a state from this model's `start` or `advance`")
    return state._hypotheses
