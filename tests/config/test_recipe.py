"""The default recipe, and a run's deadline."""

import json
import random
import shutil
from pathlib import Path
from pydoc_data.topics import topics

import pytest
from lightning.pytorch import Callback
from toy import TINY, assert_same_run, metrics, newest, run_process, toy_text

from benchmarks.measure.text import write_splits
from lmtrain import load_config
from lmtrain.config.components import ENCODERS, HEADS, INPUTS
from lmtrain.config.loader import sized_config
from lmtrain.config.recipe import Hardware, TextSize
from lmtrain.config.request import read_request
from lmtrain.data.vocabulary import choosing
from lmtrain.training import TextDataModule
from lmtrain.training import fit as training
from lmtrain.training.callbacks.time_limit import TimeLimit

QUIET = ["run.dir=run", "wandb.mode=disabled", "trainer.accelerator=cpu"]


LAPTOP = Hardware(is_gpu=False, memory=64 * 10**9)


def chosen(size, *overrides, source=None, hardware=LAPTOP, **measures):
    text = TextSize(size // 5, size, vocabulary=1000)._replace(**measures)
    return sized_config(read_request(source, ["data.train=any.txt", *QUIET, *overrides]), text, hardware).flat()


def chosen_for_files(*keys):
    return load_config(None, [*keys, *QUIET]).flat()


def test_more_text_gets_a_wider_model_larger_batches_fewer_passes_and_less_dropout():
    configs = [chosen(10**power) for power in range(2, 12)]
    for key, grows in {"encoder.dim": 1, "data.batch_size": 1, "trainer.max_epochs": -1, "encoder.dropout": -1}.items():
        values = [grows * config[key] for config in configs]
        assert values == sorted(values) and values[0] < values[-1], key
    assert chosen(10**9, hardware=Hardware(True, 80 * 10**9))["encoder.dim"] > configs[7]["encoder.dim"]
    assert chosen(10**9, "trainer.max_time=60")["encoder.dim"] < configs[7]["encoder.dim"]


def test_adapting_with_old_text_mixed_in_takes_a_lower_rate():
    keys = "run.init_from=source", "data.train=[new.txt,old.txt]"
    alone, mixed = chosen(10**6, *keys), chosen(10**6, *keys, "data.weights=[1,1]")
    assert mixed["optim.lr"] == alone["optim.lr"] / 2


@pytest.mark.parametrize("vocabulary", [1000, 30_000])
def test_another_head_changes_only_the_head(vocabulary):
    def others(name):
        keys = chosen(10**6, f"head.name={name}", vocabulary=vocabulary)
        return {key: value for key, value in keys.items() if not key.startswith("head.")}

    assert all(others(name) == others("hsm") for name in HEADS.names())


def test_the_tree_is_tied_for_many_words_that_are_read_several_times():
    assert chosen(10**7, vocabulary=30_000)["head.tie"]
    assert chosen(10**7, "head.name=importance", vocabulary=30_000)["head.tie"]
    assert not chosen(10**7, vocabulary=3000)["head.tie"]
    assert not chosen(10**8, vocabulary=30_000)["head.tie"]
    for key in ("head.tie=false", "head.name=hybrid", "input.name=adaptive"):
        assert not chosen(10**7, key, vocabulary=30_000)["head.tie"]


def test_the_users_keys_win_and_the_rest_follow_them():
    usual, wide = chosen(10**6), chosen(10**6, "encoder.dim=1024", "head.copy_window=0")
    assert (wide["encoder.dim"], wide["head.copy_window"]) == (1024, 0) and wide["optim.lr"] < usual["optim.lr"]
    assert chosen(10**6, "data.seq_len=128")["data.batch_size"] < usual["data.batch_size"]
    assert chosen(10**6, "trainer.devices=4") == usual | {"trainer.devices": 4}
    assert chosen(10**6, "encoder.name=transformer", "encoder.heads=32")["encoder.dim"] == 128
    assert chosen(10**6, "input.word_order=3")["input.word_order"] == 3
    assert chosen(10**6, "vocab.min_count=2")["vocab.split"] == "whitespace"
    assert chosen(10**6, "trainer.max_steps=99999")["trainer.max_epochs"] is None
    assert chosen(10**6, "data.streaming=true")["optim.decay"] == "none"
    Path("mine.yaml").write_text("data: {train: any.txt}")
    assert load_config("mine.yaml").input.name == chosen(10**6, "run.recipe=plain")["input.name"] == "table"
    Path("mine.yaml").write_text("extends: text\ndata: {train: any.txt}")
    assert chosen(10**6, source="mine.yaml") == usual | {"run.built_in": "text"}


@pytest.mark.parametrize(
    "keys",
    [
        *([f"encoder.name={name}"] for name in ENCODERS.names() if name not in ("hf", "lstm")),
        *([f"input.name={name}"] for name in INPUTS.names() if name != "features"),
        *([f"head.name={name}"] for name in ("softmax", "importance", "adaptive")),
        ["input.word_order=3"],
        ["encoder.name=cbow", "encoder.two_sided=true"],
    ],
)
def test_one_key_alone_works(cli, keys):
    Path("train.txt").write_text(toy_text(200))
    cli("fit", "data.train=train.txt", *QUIET, "trainer.max_steps=20", "trainer.val_every_steps=1", *keys)
    config = newest("run").config.flat()
    assert all(f"{key}={config[key]}".lower() in keys for key in (each.partition("=")[0] for each in keys))
    assert config["encoder.dim"] == 48 and config["optim.rowwise"]
    losses = list((metrics("run", "val/nll") or metrics("run", "val/loss")).values())
    assert losses[-1] < losses[0] - 0.05


@pytest.mark.parametrize(
    ("marks", "letters", "expected"),
    [("", 0, "whitespace"), (",.;:!?()", 0, "words"), ("", 3, "characters"), ("", 40, "bpe")],
)
def test_tokens_are_words_unless_many_would_be_unknown(cli, marks, letters, expected):
    chance = random.Random(0)

    def changed(word):
        return word + "".join(chance.choices("uvwxyzäö", k=letters) + chance.choices(marks, k=2 * bool(marks)))

    Path("train.txt").write_text("\n".join(" ".join(map(changed, row.split())) for row in toy_text(200).splitlines()))
    cli("fit", "data.train=train.txt", *QUIET, "trainer.max_steps=1")
    vocabulary = newest("run").vocabulary
    assert ("bpe" if vocabulary.tokenizer_json else vocabulary.splitting.split) == expected


@pytest.mark.parametrize(("every", "has_pieces"), [(30, True), (300, False)])
def test_a_few_unknown_words_are_enough_to_choose_pieces(cli, every, has_pieces):
    """Each word has two marks, so about one token in 3 × `every` is a word that comes once."""
    chance = random.Random(0)
    words = (f"rare{at}" if at % every == 0 else f"word{chance.randrange(100)}" for at in range(6000))
    Path("train.txt").write_text(
        "".join(f"{word}{chance.choice('.,;:!?')}{chance.choice('()[]{}')}\n" for word in words)
    )
    cli("fit", "data.train=train.txt", *QUIET, "trainer.max_steps=1")
    assert bool(newest("run").vocabulary.tokenizer_json) == has_pieces


def test_only_the_text_counts_and_not_the_file_around_it():
    rows = toy_text(2000).splitlines()
    Path("plain.txt").write_text("\n".join(rows))
    Path("fat.jsonl").write_text("\n".join(json.dumps({"text": row, "embedding": [0.123] * 300}) for row in rows))
    plain, fat = chosen_for_files("data.train=plain.txt"), chosen_for_files("data.train=fat.jsonl")
    assert fat == plain | {"data.train": fat["data.train"]}
    Path("folder").mkdir()
    shutil.copy("fat.jsonl", "folder/train.jsonl")
    assert chosen_for_files("data.dataset=folder")["head.maxent_size"] == plain["head.maxent_size"]


def test_a_small_text_weighted_with_a_large_one_is_sized_by_its_epoch(cli):
    Path("small.txt").write_text(toy_text(100))
    Path("large.txt").write_text(toy_text(20_000, seed=1))
    keys = "data.train=[small.txt,large.txt]", "data.weights=[1,1]"
    steps = cli("fit", *keys, *QUIET, "--dry-run", "--json").json["steps"]
    assert steps > 150 and chosen_for_files(*keys)["optim.warmup_steps"] == pytest.approx(steps / 50, abs=1)


@pytest.mark.parametrize("gigabytes", [4, 8, 16, 80])
def test_the_tables_leave_half_of_a_gpu_free(gigabytes):
    config = chosen(5 * 10**8, hardware=Hardware(True, gigabytes * 10**9), vocabulary=500_000)
    weights = (2 * 500_000 + config["input.ngram_rows"]) * config["encoder.dim"] + config["head.maxent_size"]
    assert 0.15 < 12 * weights / (gigabytes * 10**9) <= 0.51


def test_the_choice_of_tokens_sees_the_end_of_a_long_text(monkeypatch):
    monkeypatch.setattr(choosing, "_AUTO_CHARACTERS", 1 << 19)
    chance = random.Random(0)
    sentences = ("".join(chance.choices("天地玄黄宇宙洪荒日月盈昃", k=30)) for _ in range(7000))
    Path("train.txt").write_text(toy_text(1000) * 90 + "\n".join(sentences))
    Path("valid.txt").write_text(toy_text(10, seed=1))
    config = load_config(None, ["data.train=train.txt", "data.valid=valid.txt"])
    assert TextDataModule(config).prepared.vocabulary.tokenizer_json


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_pieces_are_learned_from_one_line_without_spaces(kind):
    """A trainer's time is quadratic in a word's length, so it must never get the whole line."""
    Path("train.txt").write_text("".join(random.Random(0).choices("acgt", k=300_000)))
    result = run_process(
        "prepare", "data.train=train.txt", f"vocab.learn={kind}", "vocab.max_size=400", "run.recipe=plain"
    )
    assert "400 pieces" in result.stdout, result.stderr
    assert max(map(len, choosing._TRAINED_PART.findall(Path("train.txt").read_text()))) == 512


def test_the_source_stays_the_best_model_if_adapting_makes_it_worse(fit, cli):
    fit("trainer.max_epochs=3", "run.dir=source")
    Path("few.txt").write_text(toy_text(20, seed=4))
    adapt = "fit", "run.init_from=source", "data.train=few.txt", "data.valid=valid.txt", *QUIET
    source = min(metrics("source", "val/ppl").values())
    cli(*adapt, "run.dir=gentle")
    assert max(metrics("gentle", "val/ppl").values()) < 1.1 * source
    harsh = *adapt, "optim.lr=0.3", "trainer.max_epochs=9"
    assert "at step 0" in cli(*harsh).out
    assert cli("eval", "run", "--json").json["ppl"] == metrics("run", "val/ppl")[0] == pytest.approx(source)
    shutil.copytree("run", "resumed", symlinks=True)
    for path in sorted(Path("resumed").glob("step-*"))[1:]:
        path.unlink()
    cli(*harsh, "run.dir=resumed")
    assert_same_run("run", "resumed")
    assert metrics("resumed", "val/ppl") == metrics("run", "val/ppl")


def test_ten_kilobytes_are_learned_better_than_by_a_six_gram(cli):
    Path("prose.txt").write_text((topics["execmodel"] + topics["import"])[:11_000])
    keys = write_splits(Path("prose.txt"), Path("prose"))
    cli("fit", *keys, *QUIET)
    cli("ngram", *keys, "vocab.split=characters", "--order", 6, "--out", "six.ngram")
    ours, theirs = (cli("eval", model, "--data", "prose/test.txt", "--json").json for model in ("run", "six.ngram"))
    assert ours["bits_per_byte"] < theirs["bits_per_byte"]


def test_a_run_of_the_plain_recipe_is_finished_by_the_same_command(cli, texts):
    command = ["fit", "data.train=train.txt", *QUIET[1:], "encoder.dim=8"]
    cli(*command, "run.recipe=plain", "run.dir=unbroken")
    cli(*command, "run.recipe=plain", "trainer.max_steps=1")
    stored = Path("runs/default/config.yaml")
    stored.write_text(stored.read_text().replace("  recipe: plain\n", ""))  # as earlier releases wrote it
    cli(*command, "trainer.max_steps=null")
    assert_same_run("runs/default", "unbroken")


def test_the_rate_decays_to_meet_a_deadline_and_a_resumed_run_keeps_that_plan(texts, monkeypatch):
    """The clock takes a second for each step."""
    monkeypatch.setattr(TimeLimit, "time_elapsed", lambda timer, stage=None: float(seen[-1]))
    seen, clock = [0], Callback()
    clock.on_before_backward = lambda trainer, *_: seen.append(trainer.global_step + 1)
    keys = [*TINY, "optim.decay=linear", "trainer.max_epochs=9", "trainer.max_time=50", "trainer.log_every_steps=1"]
    training.fit(read_request(None, [*keys, "checkpoint.every_steps=20", "checkpoint.keep=9"]), [clock])
    rates = metrics("run", "train/lr")
    assert max(rates) == 49 and rates[11] > 0.98 * 0.02 and rates[49] == pytest.approx(rates[12] / 38)
    shutil.copytree("run", "resumed", symlinks=True)
    for step in (40, 49):
        Path(f"resumed/step-{step:08d}.ckpt").unlink()
    monkeypatch.setattr(TimeLimit, "time_elapsed", lambda timer, stage=None: 0.0)  # on a far faster machine
    training.fit(read_request(None, [*keys, "run.dir=resumed"]))
    assert_same_run("run", "resumed")
