"""Vocabularies that exist already: a run's, a list of words from another toolkit, or a `tokenizers` model."""

import csv
import itertools
import json
import os
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from lmtrain.config.data import ModelVocab
from lmtrain.console import say
from lmtrain.data.formats import named_format
from lmtrain.data.lines import line_blocks
from lmtrain.data.splitting import ASCII_FIELD, EOS, UNK, UPPER_UNK, Splitting
from lmtrain.data.subwords import Subwords
from lmtrain.data.vocabulary import Vocabulary
from lmtrain.errors import InputError
from lmtrain.files import read_text

_NUMBER = re.compile(r"[+-]?\d[\d,.]*([eE][+-]?\d+)?")
_WORD_AND_COUNT = re.compile(r'(".*"|\S+?) ?([,;]) ?"?-?\d[\d.]*"?[,;]*')
_KALDI_SYMBOL = re.compile(r"<eps>|#\d+")
_CONFIGS = ("tokenizer_config.json", "special_tokens_map.json", "config.json")


def read_vocabulary(path: Path, splitting: Splitting) -> Vocabulary:
    """A run's vocab.json, which says how to split, or a list of words in id order."""
    if not _is_json(path):
        words = _listed_words(path)
        if decomposed := [word for word in words if not unicodedata.is_normalized("NFC", word)]:
            say(f"warning: {path} has words that are not in NFC, such as {decomposed[0]!r}. NFC text won't match them")
        return Vocabulary.from_words(words, splitting)
    vocabulary = replace(Vocabulary.from_json(read_text(path), path), released=False)
    for key in ("split", "lowercase", "normalize"):
        given, stored = getattr(splitting, key), getattr(vocabulary.splitting, key)
        if given not in (stored, getattr(Splitting(), key)):
            raise InputError(f"{path} was made with vocab.{key}={stored}, not {given}: leave that key out")
    return replace(vocabulary, splitting=replace(vocabulary.splitting, keeps_markers=False))


def read_as_released(path: Path) -> Vocabulary:
    """As the first release read a vocabulary: in a list of words, the first field of each line, whatever it is."""
    if _is_json(path):
        return Vocabulary.from_json(read_text(path), path)
    return Vocabulary.from_words([line.split()[0] for line in read_text(path).split("\n") if line.strip()])


def _is_json(path: Path) -> bool:
    return ".json" in map(str.lower, path.suffixes)


def _listed_words(path: Path) -> list[str]:
    lines: dict[str, int] = {}
    is_kaldi = False
    for number, (word, *rest) in _records(path):
        if not (len(rest) < 2 and all(map(_NUMBER.fullmatch, rest))):
            shown = " ".join([word, *rest])[:60]
            raise InputError(f"{path}, line {number}: expected a word, or a word and its count, not {shown!r}")
        if lines.setdefault(word, number) != number:
            raise InputError(f"{path}, line {number}: {word!r} is already on line {lines[word]}")
        is_kaldi = is_kaldi or [word, *rest] == ["<eps>", "0"]
    words = (word for word in lines if word not in ("<s>", "</s>") and not (is_kaldi and _KALDI_SYMBOL.fullmatch(word)))
    if not (kept := list(dict.fromkeys(UNK if word == UPPER_UNK else word for word in words))):
        raise InputError(f"{path} is empty: it holds no words")
    return kept


def _records(path: Path) -> Iterator[tuple[int, list[str]]]:
    """(line number, fields), without a header or fairseq's flags."""
    lines = [(number, line.strip(" \t")) for number, line in enumerate(itertools.chain(*line_blocks(path)), 1)]
    lines = [(number, line) for number, line in lines if line.strip()]
    counted = [match[2] for _, line in lines if (match := _WORD_AND_COUNT.fullmatch(line))]
    if 2 * len(counted) > len(lines) or (named_format(path) == "csv" and counted):
        delimiter, rows = max(",;", key=counted.count), []
        for number, line in lines:
            word, _, count = line.rstrip(delimiter).rpartition(delimiter)  # the word may be an unquoted comma
            is_quoted = len(word) > 2 and word[0] == word[-1] == '"'
            word = next(csv.reader([word], delimiter=delimiter))[0] if is_quoted else word
            fields = [*ASCII_FIELD.findall(word), *count.replace('"', "").split()]
            rows += [(number, fields)] if fields else []
    else:
        rows = [
            (number, ASCII_FIELD.findall(line.removesuffix("#fairseq:overwrite") or line)) for number, line in lines
        ]
    has_header = len(rows) > 1 and len(rows[0][1]) == len(rows[-1][1]) == 2 and not _NUMBER.fullmatch(rows[0][1][1])
    return iter(rows[has_header:])


def read_tokenizer(name: str, end: str | None, splitting: Splitting) -> Vocabulary:
    """`name` is a file, a folder with a tokenizer.json, or a Hub model. `end` is `vocab.eos`."""
    try:
        if (path := _tokenizer_file(name, "tokenizer.json")) is None:
            raise InputError("there is no such file, and no folder or Hub model with a tokenizer.json")
        spec = with_normalizers(read_text(path), splitting)
        vocabulary = from_tokenizer(spec, splitting, end or _configured_end(name, spec))
    except Exception as error:  # the Hub client and its HTTP library share no base class
        raise InputError(f"vocab.tokenizer: cannot load {name}: {error}") from error
    if vocabulary.words[vocabulary.eos] == EOS and not end:
        say(f"{name} names no end-of-text token, so rows end in {EOS}. To use one of its own, set vocab.eos")
    return vocabulary


def read_model_vocabulary(vocab: ModelVocab, splitting: Splitting) -> Vocabulary:
    """With exactly one id for each row of the model's matrices, whether or not the tokenizer produces it."""
    name = os.path.expanduser(vocab.tokenizer or vocab.model)
    config = _tokenizer_file(os.path.expanduser(vocab.model), "config.json")
    if (path := _tokenizer_file(name, "tokenizer.json")) is None or config is None:
        raise InputError(f"{name} has no tokenizer.json: save one with `transformers`, and give it as vocab.tokenizer")
    spec, rows = (
        json.loads(with_normalizers(read_text(path), splitting)),
        json.loads(read_text(config)).get("vocab_size"),
    )
    # Some tokenizers list added tokens for which the text model has no row. Those are read as ordinary text.
    spec["added_tokens"] = [token for token in spec.get("added_tokens", []) if not rows or token["id"] < rows]
    text = json.dumps(spec)
    if (end := vocab.eos or _configured_end(name, text)) is None:
        raise InputError(f"{name} names no end-of-text token: set vocab.tokenizer={name} and vocab.eos")
    own = from_tokenizer(text, splitting, end)
    words = own.words + [f"<unused {index}>" for index in range(len(own), rows or 0)]
    return replace(own, words=words, counts=np.zeros(len(words), np.int64))


def from_tokenizer(spec: str, splitting: Splitting, end: str | int | None = None) -> Vocabulary:
    """Without an `end`, `<eos>` becomes one more word, which no text encodes to."""
    pieces = Subwords(spec).pieces()
    spelling = {index: piece for piece, index in pieces.items()}
    words = [spelling.get(index, f"<unused {index}>") for index in range(max(spelling) + 1)]
    if end not in (None, EOS) and end not in pieces and end not in spelling:
        raise InputError(f"it has no token {end!r} to end rows with: set vocab.eos to one that it has")
    eos = end if isinstance(end, int) else pieces.get(end or EOS, len(words))
    words += [EOS] * (eos == len(words))
    model = json.loads(spec)["model"]
    unk = model.get("unk_id", pieces.get(model.get("unk_token")))
    return Vocabulary(words, eos, unk, np.zeros(len(words), np.int64), spec, replace(splitting, split="whitespace"))


def with_normalizers(spec: str, splitting: Splitting) -> str:
    if not (steps := splitting.normalizers()):
        return spec
    stored = json.loads(spec)
    steps += [stored["normalizer"]] if stored.get("normalizer") else []
    return json.dumps(stored | {"normalizer": {"type": "Sequence", "normalizers": steps}})


def local_tokenizer_files(name: str) -> list[Path]:
    files = ("tokenizer.json", *_CONFIGS) if os.path.exists(name) else ()
    return [path for file in files if (path := _tokenizer_file(name, file))]


def _tokenizer_file(name: str, file: str) -> Path | None:
    """One of the files that belong to the tokenizer `name`."""
    if os.path.exists(name) or name.lower().endswith(".json"):
        own = Path(name) / "tokenizer.json" if os.path.isdir(name) else Path(name)
        path = own if file == "tokenizer.json" else own.with_name(file)
        return path if path.is_file() else None
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(name, file))
    except errors.EntryNotFoundError:
        return None


def _configured_end(name: str, spec: str) -> str | int | None:
    """The end-of-text token or its id, wherever `transformers` would look for it."""
    if role := (json.loads(spec).get("role_to_token") or {}).get("eos_token"):
        return role
    for file in _CONFIGS:
        config = json.loads(read_text(path)) if (path := _tokenizer_file(name, file)) else {}
        end: Any = config.get("eos_token") or config.get("eos_token_id")
        end = end[0] if isinstance(end, list) else end
        if end is not None:
            return end["content"] if isinstance(end, dict) else end
    return None
