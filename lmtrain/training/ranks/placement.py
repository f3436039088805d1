"""Whether a table should be replicated or sharded, from the time that each would add to a step.

With W ranks and rows of b bytes, of which a step touches r on one rank and u on all, a rank moves

    replicated   (W - 1) · r · b over the link,       and (2 · W · r + 9 · u) · b in its memory
    sharded      2 · (1 - 1/W) · r · b over the link, and (p · r + 9 · u / W) · b in its memory

The optimizer passes 9 times over a touched row, and a replicated table makes every rank apply every rank's rows. A
sharded lookup makes p passes. In bf16, replicated rows take half as long on the link.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lmtrain.config.components import ENCODERS, HEADS, INPUTS
from lmtrain.config.schema import Config


class _Machine(NamedTuple):
    memory_speed: float  # bytes a second
    link_speed: float
    lookup_passes: int
    least_gain: float  # seconds, since a sharded table also takes more launches and collectives


# Round figures for H100s joined by NVLink, from their data sheets. Slower links favour sharding still more.
_GPUS = _Machine(2.5e12, 2e11, 8, 5e-5)
# Fitted to a tree on 2 and 6 ranks, which shared two Zen 5 cores and were joined by gloo.
_CPUS = _Machine(2.5e10, 3e9, 60, 2e-3)


class Cost(NamedTuple):
    """Of one table, on one rank, in one step."""

    link_bytes: float
    memory_bytes: float


def costs(
    unigram: np.ndarray, tokens: int, bytes_per_word: int, world: int, lookup_passes: int = _GPUS.lookup_passes
) -> tuple[Cost, Cost]:
    """(replicated, sharded), for `tokens` on each rank."""
    own, everyones = (bytes_per_word * float(-np.expm1(-draws * unigram).sum()) for draws in (tokens, tokens * world))
    replicated = Cost((world - 1) * own, 2 * world * own + 9 * everyones)
    sharded = Cost(2 * (1 - 1 / world) * own, lookup_passes * own + 9 * everyones / world)
    return replicated, sharded


def _is_sharding_faster(config: Config, unigram: np.ndarray, rows_per_word: int, on_gpus: bool) -> bool:
    machine = _GPUS if on_gpus else _CPUS
    trainer = config.trainer
    tokens = config.data.batch_size * config.data.seq_len // trainer.world
    dim = getattr(config.encoder_options, "projection", 0) or config.encoder_options.dim
    replicated, sharded = costs(unigram, tokens, 4 * dim * rows_per_word, trainer.world, machine.lookup_passes)
    sent_share = 1 if trainer.precision.startswith("32") else 0.5
    on_link = (sent_share * replicated.link_bytes - sharded.link_bytes) / machine.link_speed
    return on_link + (replicated.memory_bytes - sharded.memory_bytes) / machine.memory_speed > machine.least_gain


def placed(config: Config, unigram: np.ndarray, on_gpus: bool) -> Config:
    """With `trainer.shard_embeddings` and `trainer.shard_head` decided, where the user has left them open."""
    trainer = config.trainer
    brings_tables = ENCODERS.component(config.encoder.name).builder is not None
    can_shard = trainer.world > 1 and not trainer.precision.startswith("16") and not brings_tables
    head_rows = HEADS.component(config.head.name).rows_per_word * config.head_options.sparse
    input_rows = INPUTS.component(config.input.name).rows_per_word
    input_, head = (
        can_shard and _is_sharding_faster(config, unigram, rows, on_gpus) for rows in (input_rows, head_rows)
    )
    if config.head.tie:  # one table, so a key that the user has set decides for both
        input_ = head = input_ and head and trainer.shard_embeddings is trainer.shard_head is None
    input_ = input_ if trainer.shard_embeddings is None else trainer.shard_embeddings
    head = head if trainer.shard_head is None else trainer.shard_head
    return replace(config, trainer=replace(trainer, shard_embeddings=input_, shard_head=head))
