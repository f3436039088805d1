"""`data.weights`. Batches are a function of their number, so the tests of resuming hold for these too."""

from pathlib import Path

import numpy as np
import pytest
from toy import toy_text

from lmtrain import load_config
from lmtrain.runtime.errors import InputError
from lmtrain.training import TextDataModule

KEYS = ["run.recipe=plain", "data.train=[long.txt,short.txt]", "data.batch_size=10", "data.seq_len=8"]


def weighted(*keys):
    Path("long.txt").write_text(toy_text(1500).upper())
    Path("short.txt").write_text(toy_text(200, seed=1).replace("\n", " " if "data.mode=continuous" in keys else "\n"))
    return TextDataModule(load_config(None, [*KEYS, *keys]))


@pytest.mark.parametrize("mode", ["continuous", "sentences"])
@pytest.mark.parametrize("weights", [[1, 3], [3, 2], [24, 1]])
def test_each_source_has_its_share_and_an_epoch_passes_over_the_heaviest(mode, weights):
    data = weighted(f"data.mode={mode}", f"data.weights={weights}")
    train, words = data.prepared.train, data.prepared.vocabulary.words
    border = train.row_ends[data.prepared.entry_ends[0] - 1]
    is_upper = np.array([word.isupper() for word in words])[train.tokens]
    assert is_upper[border - 2] and not is_upper[border:].any()
    assert list(data.prepared.valid.parts) == ["long", "short"]

    for epoch in range(2):
        seen = np.zeros(len(train), int)
        for step in range(data.batches_per_epoch):
            spans = data.order.batch(epoch * data.batches_per_epoch + step).spans
            assert ((spans.lower < border) == (spans.upper <= border)).all()
            if mode == "continuous":
                assert abs((spans.feed < border).sum() - 10 * weights[0] / sum(weights)) <= 1
            for start, stop in zip(spans.score, spans.stop, strict=True):
                seen[start:stop] += 1
        assert seen[:border].sum() / seen.sum() == pytest.approx(weights[0] / sum(weights), abs=0.03)
        heaviest = seen[:border] if weights[0] > weights[1] else seen[border:]
        assert heaviest.min() == 1 and heaviest.mean() < 1.06


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["data.weights=[1]"], "a number for each entry"),
        (["data.weights=[1,0]"], "above zero"),
        (["data.weights=[1,1]", "data.streaming=true"], "needs the token cache"),
        (["data.weights=[1,1]", "data.train=[l*.txt,long.txt]"], "no text of its own"),
    ],
)
def test_weights_that_cant_hold_are_refused(keys, message):
    with pytest.raises(InputError, match=message):
        _ = weighted(*keys).prepared
