"""The checks on a head's arguments. Ids are checked on the host, where a batch has left a copy of them."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lmtrain.runtime.errors import InputError
from lmtrain.runtime.transfer import on_host, paired, upload

IGNORE_INDEX = -100


class Signature(NamedTuple):
    """What one head accepts."""

    dim: int
    vocab_size: int
    context_size: int  # preceding ids that the head reads
    required_context: int  # preceding ids without which it has no distribution
    dtype: torch.dtype

    def checked(self, hidden: Tensor, context: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Returns hidden [N, dim] and context [N, context_size]."""
        flat, context = self._flatten(hidden, context)
        return flat, None if context is None else self._checked_context(context, None, flat.device)

    def select(
        self, hidden: Tensor, target: Tensor, context: Tensor | None, ignore_index: int
    ) -> tuple[Tensor | None, Any, Any, Any]:
        """Returns (positions, hidden, target, context) of the tokens that count. Positions are None if all do."""
        flat, context = self._flatten(hidden, context)
        if target.shape != hidden.shape[:-1]:
            raise InputError(f"target has shape {list(target.shape)}, but hidden needs {list(hidden.shape[:-1])}")
        host = on_host(_as_ids(target, "target")).reshape(-1).long()
        ids, kept, positions = host.numpy(), None, None
        counted = ids != ignore_index
        if len(invalid := ids[((ids < 0) | (ids >= self.vocab_size)) & counted]):
            raise InputError(f"target {invalid[0]} is out of range: ids go from 0 to {self.vocab_size - 1}")
        if not counted.all():
            kept = torch.from_numpy(np.flatnonzero(counted))
            positions = upload(kept, flat.device)
            flat, target = flat.index_select(0, positions), upload(host[kept], flat.device)
        else:
            target = upload(host, flat.device) if target.is_cpu else paired(target.reshape(-1).long(), host)
        return positions, flat, target, None if context is None else self._checked_context(context, kept, flat.device)

    def _flatten(self, hidden: Tensor, context: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Returns hidden [N, dim] and, on the host, context [N, context_size]."""
        if hidden.shape[-1:] != (self.dim,) or not hidden.is_floating_point():
            raise InputError(
                f"hidden must be floats of shape [..., {self.dim}], not {hidden.dtype} {list(hidden.shape)}"
            )
        flat = hidden.reshape(-1, self.dim).to(self.dtype)
        require_context(context, self.required_context)
        if context is None or not self.context_size:
            return flat, None
        if context.shape[:-1] != hidden.shape[:-1] or context.shape[-1] < self.context_size:
            expected = [*hidden.shape[:-1], self.context_size]
            raise InputError(f"context must have shape {expected}, the latest id last, not {list(context.shape)}")
        latest = on_host(_as_ids(context, "context"))[..., -self.context_size :]
        return flat, latest.reshape(-1, self.context_size).long()

    def _checked_context(self, context: Tensor, kept: Tensor | None, device: torch.device) -> Tensor:
        context = context if kept is None else context[kept]
        if bool(((context < 0) | (context >= self.vocab_size)).any()):
            raise InputError(f"context is out of range: ids go from 0 to {self.vocab_size - 1}")
        return upload(context, device)


def require_context(context: Tensor | None, size: int) -> None:
    if size and context is None:
        raise InputError(f"this head needs the preceding {size} id(s) as context=")


def require_k(k: int, vocab_size: int) -> None:
    if not 1 <= k <= vocab_size:
        raise InputError(f"k must be from 1 to the vocabulary's size, {vocab_size}, not {k}")


def _as_ids(ids: Tensor, name: str) -> Tensor:
    if ids.is_floating_point() or ids.dtype == torch.bool:
        raise InputError(f"{name} must hold integer ids, not {ids.dtype}")
    return ids
