"""A column of token ids in place of text."""

import json
from pathlib import Path

import pyarrow.parquet
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from toy import TINY, assert_same_run, toy_text

from lmtrain import load_config
from lmtrain.training import TextDataModule

START, END, PAD = 0, 1, 2
KEYS = ["vocab.tokenizer=tokenizer.json", "vocab.eos=<|end|>", "trainer.max_steps=4"]
ROWS = {
    "train": toy_text(200).replace("a", "é").replace(" f", "\nf").split(" c0"),
    "valid": toy_text(30, 1).splitlines(),
}


@pytest.fixture
def tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet(), "show_progress": False}
    special = ["<|start|>", "<|end|>", "[PAD]"]
    tokenizer.train_from_iterator(ROWS["train"], trainers.BpeTrainer(special_tokens=special, **options))
    tokenizer.post_processor = processors.TemplateProcessing("<|start|> $A", special_tokens=[("<|start|>", START)])
    tokenizer.save("tokenizer.json")
    return tokenizer


def write(name, column, values):
    Path(name).parent.mkdir(exist_ok=True)
    if name.endswith(".parquet"):
        pyarrow.parquet.write_table(pyarrow.table({column: values}), name)
    else:
        Path(name).write_text("".join(json.dumps({column: value}) + "\n" for value in values))


@pytest.mark.parametrize(
    ("suffix", "source", "keys"),
    [
        ("jsonl", ["data.train=ids/train.jsonl", "data.valid=ids/valid.jsonl"], []),
        ("parquet", ["data.train=ids/train.parquet", "data.valid=ids/valid.parquet"], ["data.streaming=true"]),
        ("parquet", ["data.dataset=./ids"], ["data.mode=sentences"]),
    ],
)
def test_packed_and_padded_ids_train_and_score_as_their_text(cli, tokenizer, suffix, source, keys):
    for split, rows in ROWS.items():
        write(f"{split}.jsonl", "text", rows)
        ids = [tokenizer.encode(row).ids for row in rows]
        packed = [
            [*first, END, *second, END, PAD, PAD] for first, second in zip(ids[::2], [*ids[1::2], []], strict=False)
        ]
        write(f"ids/{split}.{suffix}", "input_ids", packed)
    common = ["fit", *TINY[2:], *KEYS, *keys]
    cli(*common, "data.train=train.jsonl", "data.valid=valid.jsonl", "run.dir=text")
    cli(*common, *source, "data.column=input_ids", "trainer.max_steps=2")
    cli("fit", "run.dir=run", "trainer.max_steps=4")
    assert_same_run("run", "text")
    expected = cli("eval", "text", "--json").json
    assert expected["bits_per_byte"]
    assert cli("eval", "run/step-00000004.ckpt", "--json").json == expected
    assert (
        cli("eval", "run/step-00000004.ckpt", "--data", f"ids/valid.{suffix}", "--json").json["nll"] == expected["nll"]
    )


@pytest.mark.parametrize("streaming", [False, True])
def test_ids_are_kept_where_the_tokenizer_would_choose_others(tokenizer, streaming):
    rows = toy_text(400).splitlines()
    letters = [[tokenizer.token_to_id(letter) for letter in row.replace(" ", "Ġ")] for row in rows]
    write("a.jsonl", "text", letters[:200])
    write("b.jsonl", "text", letters[200:])
    keys = ["run.recipe=plain", "data.train=[a.jsonl,b.jsonl]", f"data.streaming={streaming}", *KEYS]
    data = TextDataModule(load_config(None, keys))
    train = next(data.stream.batches(0, None)).text if streaming else data.prepared.train
    valid = data.prepared.valid
    assert {*train.tokens.tolist(), *valid.tokens.tolist()} == {END, *(index for row in letters for index in row)}
    assert valid.spelled.bytes == len(valid)


@pytest.mark.parametrize("name", ["ids.jsonl", "ids.parquet"])
def test_ids_out_of_range_and_a_tokenizer_that_cant_decode_are_refused(cli, tokenizer, name):
    size = tokenizer.get_vocab_size()
    command = ["prepare", "run.recipe=plain", f"data.train={name}", "vocab.tokenizer=tokenizer.json"]
    for wrong in (size, -100):
        write(name, "text", [[5, 6], [7, wrong]])
        error = cli(*command, status=2).err
        assert name in error and f"the id {wrong}, but the tokenizer has ids from 0 to {size - 1}" in error
    tokenizer.decoder = None
    tokenizer.save("tokenizer.json")
    assert "has no decoder" in cli(*command, status=2).err
