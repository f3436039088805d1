"""`data.weights`. Cached batches are a function of their number, so the tests of resuming hold for those too."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from on_ranks import on_ranks
from toy import TINY, assert_same_run, metrics, toy_text

from lmtrain import load_config
from lmtrain.data.batches import IGNORE, gather
from lmtrain.data.sources.held_out import is_held_out
from lmtrain.data.stream import Position, SourcePosition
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
        (["data.weights=[1,1]", "data.train=[l*.txt,long.txt]"], "no text of its own"),
    ],
)
def test_weights_that_cant_hold_are_refused(keys, message):
    with pytest.raises(InputError, match=message):
        _ = weighted(*keys).prepared


STREAMING = ["data.streaming=true", "data.shuffle_tokens=900"]


def drained(data, epoch, start):
    """Each batch's words, and the position after it as a checkpoint stores it."""
    words, batches = data.prepared.vocabulary.words, []
    for text, (spans, shift, _), position, _ in data.stream.batches(epoch, start):
        targets = gather(text, spans, spans.length(), 0, 0, shift).targets
        batches.append(
            ([words[index] for index in targets[targets != IGNORE]], Position.from_plain(position.to_plain()))
        )
    return batches


@pytest.mark.parametrize("mode", ["continuous", "sentences"])
@pytest.mark.parametrize(("weights", "feeds"), [([3, 1], 1), ([1, 1], 3), ([1, 4], 2)])
def test_a_stream_keeps_the_shares_and_continues_exactly_from_any_position(mode, weights, feeds):
    rows = {"long": [f"L{row} " * (1 + row % 9) for row in range(900)], "short": [f"S{row} " * 5 for row in range(120)]}
    for name, own in rows.items():
        Path(f"{name}.txt").write_text("\n".join(own))
    keys = [*KEYS, *STREAMING, f"data.mode={mode}", f"data.weights={weights}"]
    data = TextDataModule(load_config(None, keys))
    start = Position((None,) * feeds, 0, (SourcePosition((None,) * feeds),))
    first = drained(data, 0, start)
    for stop in range(0, len(first), len(first) // 4):
        assert drained(data, 0, first[stop][1]) == first[stop + 1 :]
    second = drained(data, 1, first[-1][1].for_next_epoch())

    counts = Counter(word for words, _ in first + second for word in words)
    passes = {
        name: [counts[row.split()[0]] / len(row.split()) for row in own if not is_held_out(row)]
        for name, own in rows.items()
    }
    lead, other = ("long", "short") if weights[0] > weights[1] else ("short", "long")
    assert set(passes[lead]) == {2} and max(passes[other]) - min(passes[other]) <= 1
    assert not any(counts[row.split()[0]] for own in rows.values() for row in own if is_held_out(row))
    short_tokens = sum(count for word, count in counts.items() if word[0] == "S") * 6 / 5
    assert short_tokens / counts.total() == pytest.approx(weights[1] / sum(weights), abs=0.005)


def test_a_weighted_stream_resumes_across_epochs_and_numbers_of_ranks(fit):
    Path("a.txt").write_text(toy_text(40))
    Path("b.txt").write_text(toy_text(90, 3).upper())
    keys = ["data.train=[a.txt,b.txt]", "data.weights=[2,1]", "data.streaming=true", "data.shuffle_tokens=100"]
    keys += ["trainer.max_epochs=3", "optim.eps=1e-4"]
    fit(*keys, "run.dir=unbroken")
    epoch = min(metrics("unbroken", "val/ppl"))
    for stop in (3, epoch, epoch + 1, "null"):
        fit(*keys, f"trainer.max_steps={stop}")
    assert_same_run("run", "unbroken")

    fit(*keys, "run.dir=one-first", "trainer.max_steps=3")
    jobs = [
        ["run.dir=one-first", "trainer.max_steps=null"],
        ["run.dir=two"],
        ["run.dir=two-first", "trainer.max_steps=3"],
    ]
    on_ranks(2, [["fit", *TINY, *keys, *job] for job in jobs])
    fit(*keys, "run.dir=two-first", "trainer.max_steps=null", "trainer.devices=1")
    assert_same_run("one-first", "unbroken", rtol=1e-3, atol=2e-5)
    assert_same_run("two-first", "two", rtol=1e-3, atol=2e-5)
