import numpy as np
import pytest

from lmtrain import load_config
from lmtrain.training.ranks.placement import placed

ZIPF = 1 / np.arange(1, 33_001) / np.sum(1 / np.arange(1, 33_001))


def shards_head(world, *keys):
    sizes = [f"data.batch_size={64 * world}", "data.seq_len=32", "encoder.projection=256", f"trainer.devices={world}"]
    return placed(load_config("wt103_hsm", [*sizes, *keys]), ZIPF, on_gpus=False).trainer.shard_head


@pytest.mark.parametrize(("world", "expected"), [(1, False), (2, False), (6, False), (16, True)])
def test_cpus_shard_a_tree_only_among_many_ranks(world, expected):
    assert shards_head(world, "head.tie=false") == expected


def test_float32_rows_cost_a_replicated_table_more():
    assert not shards_head(6, "head.tie=false")
    assert shards_head(6, "head.tie=false", "trainer.precision=32-true")
