"""Importance sampling with shared negatives across devices (Jozefowicz, Vinyals, Schuster, Shazeer and Wu, 2016).

The loss is that of the `importance` head. The table is always sharded, and the first rank draws the negatives for
all. Without replacement each rank adds its own targets, and the ranks share the other negatives if they share a seed.
Every call is collective, so all ranks must make it, even with no tokens. In a single process this is the
`importance` head.
"""

from torch import Tensor
from torch import distributed as dist

from lmtrain.heads.importance import ImportanceSampling


class DistributedImportance(ImportanceSampling):
    shards_table = True

    def _draw(self, target: Tensor, previous: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        negatives, negative_q, target_q = super()._draw(target, previous)
        if self.table.is_sharded and self.options.replacement:
            dist.broadcast(negatives, 0)
            negative_q = self.proposal.probs[negatives]
        return negatives, negative_q, target_q

    def _groups(self, tokens: int) -> int:
        return self.options.groups if self.table.is_sharded else super()._groups(tokens)
