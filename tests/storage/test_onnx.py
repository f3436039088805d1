import json
import math
import os
import pkgutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from toy import random_model, started

import lmtrain
from lmtrain.config import loader
from lmtrain.config.components import ENCODERS, HEADS, INPUTS
from lmtrain.config.loader import builtin_configs
from lmtrain.data.vocabulary.files import from_tokenizer
from lmtrain.data.vocabulary.splitting import Splitting
from lmtrain.data.vocabulary.subwords import tokenizer_spec
from lmtrain.data.vocabulary.vocabulary import UNKNOWN, Vocabulary
from lmtrain.runtime.errors import InputError
from lmtrain.storage.checkpoint import Checkpoint
from lmtrain.storage.export import write_export
from lmtrain.storage.onnx import folder, graph
from lmtrain.storage.onnx.runner import Reader, Runner
from lmtrain.storage.onnx.scores import HEAD_FORMS
from lmtrain.storage.onnx.step import ENCODER_FORMS, INPUT_FORMS
from lmtrain.storage.run_state import RunState

FEATURES = ["input.name=features", "input.word_order=3", "input.character_order=3", "input.classes=4"]
CASES = {
    "huffman": ["head.tree=huffman", "head.maxent_order=3", "encoder.layers=2", "encoder.projection=6"],
    "recipe": [
        *FEATURES,
        "head.tree=learned_classes",
        "head.maxent_order=4",
        "head.copy_window=5",
        "head.copy_matches=3",
        "encoder.skip=true",
    ],
    "state-keys": ["head.copy_window=5", "head.copy_matches=2", "head.copy_keys=states"],
    "tied-tree": ["head.tie=true", "head.tree=huffman"],
    "tied-features": [*FEATURES, "head.tie=true"],
    "one-node": ["head.tree=balanced", "head.arity=50", "encoder.name=gru", "encoder.layers=2"],
    "transformer": [
        "encoder.name=transformer",
        "encoder.layers=2",
        "encoder.heads=2",
        "head.tree=huffman",
        "head.arity=3",
    ],
    "rotary": ["encoder.name=transformer", "encoder.layers=1", "encoder.design=rotary"],
    "sinusoidal": ["encoder.name=transformer", "encoder.layers=1", "encoder.design=sinusoidal", "encoder.stride=3"],
    "adaptive": [
        "input.name=adaptive",
        "head.name=adaptive",
        "head.tie=true",
        "input.cutoffs=[9,25]",
        "head.cutoffs=[9,25]",
    ],
    "softmax": ["head.name=softmax", "head.maxent_order=2", "encoder.name=cbow", "head.copy_window=1"],
    "negative_sampling": ["head.name=negative_sampling", "encoder.name=feedforward", "encoder.layers=2"],
}


def exported(keys, **options):
    model, config = random_model(*keys).eval(), lmtrain.load_config(None, ["encoder.dim=8", "data.seq_len=8", *keys])
    counts = model.head.counts.numpy().astype(np.int64)
    vocabulary = Vocabulary([f"é{index}" for index in range(50)], 3, 4, counts)
    folder.write_onnx(Checkpoint(Path(), RunState(config, vocabulary), model.state_dict()), Path("out"), **options)
    return model, Runner("out")


# Between them, the two cases in int8 read weights in each way: as rows, as elements and as matrices.
@pytest.mark.parametrize(("case", "int8"), [*((case, False) for case in CASES), ("recipe", True), ("adaptive", True)])
@torch.no_grad()
def test_every_step_gives_the_models_distribution(case, int8):
    (model, runner), ids = exported(CASES[case], int8=int8), torch.randint(50, (3, 22))
    onnx.checker.check_model("out/step.onnx")
    onnx.checker.check_model("out/scores.onnx")
    ids[:, 0], size = 3, model.context_size
    context = torch.nn.functional.pad(ids, (size - 1, 0), value=3).unfold(1, size, 1)
    expected, state = model.read(ids, context)[0].log_probs().numpy(), runner.start(3)
    for time in range(ids.shape[1] - 1):
        found = runner.candidates(state, np.tile(np.arange(50), (3, 1)))
        np.testing.assert_allclose(found, expected[:, time], atol=0.25 if int8 else 1e-4)
        np.testing.assert_allclose(np.exp(found).sum(1), 1, atol=1e-4)
        few = ids[:, time + 1, None].numpy()
        np.testing.assert_allclose(runner.candidates(state, few), np.take_along_axis(found, few, 1), atol=1e-5)
        state = runner.advance(state, ids[:, time + 1])
    if not int8:
        assert_same_search(model, runner)


def assert_same_search(model, runner):
    """Also with a word that only copying makes likely, and among a few words."""
    ids, state = torch.tensor([[3, 7, 49, 7, 49, 7]]), runner.start()
    for word in ids[0, 1:].tolist():
        state = runner.after(state, word)
    context = torch.nn.functional.pad(ids, (model.context_size - 1, 0), value=3).unfold(1, model.context_size, 1)
    expected = model.read(ids, context)[0].last().log_probs()[0].detach()
    np.testing.assert_allclose(runner.distribution(state), expected, atol=1e-4)
    np.testing.assert_allclose(runner.candidates(state, [range(len(expected))])[0], expected, atol=1e-4)
    for k, among in ((1, None), (10, None), (3, np.arange(5, 50, 4))):
        values, words = runner.best(state, k, among)
        np.testing.assert_allclose(values, expected[... if among is None else among].topk(k).values, atol=1e-4)
        np.testing.assert_allclose(values, expected[words], atol=1e-4)


def test_large_weights_are_stored_once_beside_the_graphs(monkeypatch):
    keys = ["head.name=softmax", "encoder.dim=400"]
    monkeypatch.setattr(graph, "_LARGEST_INLINE", 50 * 400 * 4 - 1)
    assert_same_search(*exported(keys))
    assert Path("out/scores.onnx").stat().st_size < 50 * 400 * 4


def test_a_grown_tree_is_exported():
    model, source, _ = started(CASES["recipe"], 40)
    model, grown, _ = started(CASES["recipe"], 60, source, seed=1)
    folder.write_onnx(replace(grown, run=replace(grown.run, vocabulary=replace(grown.vocabulary, eos=3))), Path("out"))
    assert_same_search(model, Runner("out"))


def checkpoint_with(vocabulary):
    config = lmtrain.load_config(None, ["encoder.dim=8", "data.seq_len=8", "head.name=softmax"])
    return Checkpoint(Path(), RunState(config, vocabulary), random_model("head.name=softmax").state_dict())


def test_the_export_scores_lines_with_neither_torch_nor_lmtrain(cli):
    vocabulary = Vocabulary.from_words([f"{letter}{index}" for letter in "ab" for index in range(24)])
    write_export(checkpoint_with(vocabulary), Path("model"))
    cli("export", "model", "--format", "onnx", "--out", "out")
    lines = ["<s> a0 b1 </s>", "<s> a0 b1", "a0 b1 <eos>", "a0 <UNK> b1", "a0 b1 unheard"]
    program = "import runpy, sys; sys.modules.update(torch=None, lmtrain=None); "
    program += "runpy.run_path('out/runner.py', None, '__main__')"
    found = list(map(float, subprocess.check_output([sys.executable, "-c", program, *lines], text=True).split()))
    expected = lmtrain.load("model").score(lines, oov="unk")
    expected[-1] -= (len("unheard") + 1) * 8 * math.log(2)
    assert found == pytest.approx(expected, abs=1e-4)
    assert found[0] == found[1] == found[2]
    assert json.loads(Path("out/model.json").read_text())["version"] == 2
    graphs = {"head.onnx", "scores.onnx", "step.onnx"}
    assert set(os.listdir("out")) == {*graphs, "model.json", "runner.py", "tokenizer.json", "words.json"}


@pytest.mark.parametrize("newline_count", [0, 5])
def test_the_runner_reads_a_prompts_line_break_as_lmtrain_does(newline_count):
    pieces = {piece: index for index, piece in enumerate(["<unk>", "<eos>", "\n", *map(chr, range(65, 112))])}
    vocabulary = from_tokenizer(tokenizer_spec({"type": "BPE", "vocab": pieces, "merges": []}), Splitting())
    vocabulary = replace(vocabulary, counts=np.where(np.arange(50) == 2, newline_count, 1))
    checkpoint = checkpoint_with(vocabulary)
    write_export(checkpoint, Path("model"))
    folder.write_onnx(checkpoint, Path("out"))
    words, log_probs = zip(*Runner("out").predict("ab\nc", k=4), strict=True)
    expected = lmtrain.load("model").predict("ab\nc", k=4)
    assert list(words) == [word for word, _ in expected]
    assert log_probs == pytest.approx([value for _, value in expected], abs=1e-4)


WORDS = ["a", "b", "A", "é", ",", " ", "<", ">", "s", "unk", "φως", "10\u00a0000"]
LINES = [
    *("", "a b , é a b a b a b", "<s> a b </s>", "a <UNK> <unk> b", "a <unk>, <UNK>, <EOS> <eos> b", " A\tb,É  ΦΩΣ "),
    *("a 中文 🙂 b", "10\u00a0000 a\u00a0b a\x1cb\u2028a", "ﬁ e\u0301 ¨ İ", "a <s> b </s> a"),
]


def words_or_pieces(kind):
    if isinstance(kind, Splitting):
        return Vocabulary.from_words(WORDS + [f"w{index}" for index in range(48 - len(WORDS))], kind)
    pieces = {piece: index for index, piece in enumerate(["<unk>", "<eos>", *WORDS, *map(chr, range(0x500, 0x524))])}
    padding = {"strategy": {"Fixed": 6}, "direction": "Right", "pad_id": 1, "pad_type_id": 0, "pad_token": "<eos>"}
    truncation = {"direction": "Right", "max_length": 6, "strategy": "LongestFirst", "stride": 0}
    model = {"type": kind, "vocab": pieces, "merges": [], "unk_token": "<unk>", "fuse_unk": True}
    spec = tokenizer_spec(model, pre_tokenizer={"type": "WhitespaceSplit"}, padding=padding, truncation=truncation)
    return from_tokenizer(spec, Splitting())


@pytest.mark.parametrize(
    "kind",
    [
        Splitting(),
        Splitting(markers="none"),
        Splitting(lowercase=True, lowercases_by_letter=True, markers="pair"),
        Splitting("words", lowercase=True, normalize="nfkc"),
        Splitting("characters", lowercase=True),
        "BPE",
        "WordLevel",
    ],
)
def test_the_runner_reads_any_line_as_lmtrain_does(kind):
    vocabulary = words_or_pieces(kind)
    folder.write_onnx(checkpoint_with(vocabulary), Path("out"))
    reader = Reader("out")
    for line in [*LINES, "<s> a b", "a b </s>", "a b <eos>"]:
        ids = vocabulary.encode_block(vocabulary.splitting.unwrapped([line])).ids[:-1].tolist()
        spelled = sum(index - UNKNOWN + 1 for index in ids if index >= UNKNOWN)
        expected = [vocabulary.unk if index >= UNKNOWN else index for index in ids]
        assert reader.read(line) == (expected, pytest.approx(spelled * 8 * math.log(2))), line


BUILTINS = {
    "input.name=table": "lmtrain.inputs.table.TableInput",
    "encoder.name=gru": "lmtrain.encoders.recurrent.Gru",
    "head.name=softmax": "lmtrain.heads.softmax.Softmax",
}


def subclassed(monkeypatch, choice, **body):
    """Puts a plugin's subclass in a built-in's place, which leaves the registries as they were."""
    monkeypatch.setattr(BUILTINS[choice], type("Plugin", (pkgutil.resolve_name(BUILTINS[choice]),), body))


@pytest.mark.parametrize("body", [{}, {"onnx_form": "misspelt"}], ids=["inherited", "misspelt"])
@pytest.mark.parametrize("choice", BUILTINS)
def test_a_subclass_that_declares_no_form_is_refused(monkeypatch, choice, body):
    subclassed(monkeypatch, choice, **body)
    with pytest.raises(InputError, match=f"{choice} has no ONNX form, so export it with --format lmtrain"):
        exported(BUILTINS)
    assert not Path("out").exists()


def test_plugins_that_declare_their_forms_are_exported(monkeypatch):
    subclassed(monkeypatch, "input.name=table", onnx_form="table")
    subclassed(monkeypatch, "encoder.name=gru", onnx_form="gru")
    subclassed(monkeypatch, "head.name=softmax", onnx_form="softmax", exact_bias=lambda head: 2 * head.table.bias)
    model, runner = exported(BUILTINS)
    assert {type(part).__name__ for part in (model.embedding, model.encoder, model.head)} == {"Plugin"}
    ids = torch.tensor([[3, 5, 6]])
    expected = model.read(ids, ids[..., None])[0].log_prob(ids.roll(-1)).sum().item()
    assert runner.score([5, 6]) == pytest.approx(expected, abs=1e-4)


def test_the_builtins_have_the_forms_that_the_manual_promises():
    without = {
        name
        for registry, forms in ((INPUTS, INPUT_FORMS), (ENCODERS, ENCODER_FORMS), (HEADS, HEAD_FORMS))
        for name in registry.names()
        if registry.component(name).__module__.startswith("lmtrain.")
        and vars(registry.component(name)).get("onnx_form") not in forms
    }
    assert without == {"hf", "shortlist", "hybrid"}
    for name in builtin_configs().keys() - {"finetune"}:
        architecture = loader.load_config(name).architecture
        assert not without & {architecture.encoder.name, architecture.head.name}, name


def test_a_two_sided_encoder_is_refused():
    with pytest.raises(InputError, match="reads both sides of a token"):
        exported(["encoder.name=cbow", "encoder.two_sided=true", "head.name=softmax"])
