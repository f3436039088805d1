"""A wrapper around a `tokenizers` model, which encodes many rows into one array of ids."""

import json
import re
from typing import Any, NamedTuple

import numpy as np

from lmtrain.data.rows import encodable, given_ids
from lmtrain.runtime.errors import InputError

_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_HIDDEN = [byte for byte in range(256) if byte not in _VISIBLE]
# How byte-level tokenizers spell each byte.
BYTE_LETTERS = [chr(byte if byte in _VISIBLE else 256 + _HIDDEN.index(byte)) for byte in range(256)]

_DEFAULTS: dict[str, dict[str, Any]] = {  # what 1.0 leaves out and 0.23 requires
    "Split": {"behavior": "Isolated", "invert": False},
    "ByteLevel": {"add_prefix_space": False, "trim_offsets": False, "use_regex": False},
}
_ADDED_KEYS = ("id", "content", "single_word", "lstrip", "rstrip", "normalized", "special")


_SEPARATOR = "\0\1\0"
_GROUPS = 64  # for the library's threads to share
_MARKS_FIRST_WORD_ONLY = re.compile(r'"prepend(_scheme)?": ?"first"')
_VARIES = re.compile(r'"dropout":\s*\d|"(padding|truncation)":\s*\{')


class Encoded(NamedTuple):
    ids: np.ndarray  # [N] uint32, each row followed by <eos>
    ends: np.ndarray  # [rows] int64


def tokenizer_spec(model: dict[str, Any], **parts: Any) -> str:
    """A tokenizer's JSON."""
    unused = dict.fromkeys(("truncation", "padding", "normalizer", "pre_tokenizer", "post_processor", "decoder"))
    return json.dumps({"version": "1.0", "added_tokens": [], **unused, **parts, "model": model})


def repeatable(spec: str) -> str:
    """The tokenizer's JSON without dropout, padding and truncation, so that a text always gives all the same ids."""
    if not _VARIES.search(spec):
        return spec
    stored = json.loads(spec)
    model = stored["model"]
    if not (model.get("dropout") or stored.get("padding") or stored.get("truncation")):
        return spec
    model |= {"dropout": None} if "dropout" in model else {}
    return json.dumps(stored | {"padding": None, "truncation": None})


def byte_level(*, use_regex: bool = False) -> dict[str, Any]:
    return {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": use_regex}


class Subwords:
    def __init__(self, spec: str) -> None:
        import tokenizers

        try:
            tokenizer = tokenizers.Tokenizer.from_str(in_older_format(repeatable(spec)))
            # Rows are encoded together, between copies of a token of our own: a call costs as much as ten words.
            tokenizer.add_special_tokens([tokenizers.AddedToken(_SEPARATOR, normalized=False, special=True)])
        except Exception as error:  # tokenizers raises plain Exception
            raise InputError(f"tokenizers {tokenizers.__version__} cannot load the tokenizer: {error}") from error
        self._tokenizer = tokenizer
        self._separator = tokenizer.token_to_id(_SEPARATOR)
        self._joins_rows = not _MARKS_FIRST_WORD_ONLY.search(spec)

    def pieces(self) -> dict[str, int]:
        return {piece: index for piece, index in self._tokenizer.get_vocab().items() if piece != _SEPARATOR}

    def special_tokens(self) -> dict[str, int]:
        added = self._tokenizer.get_added_tokens_decoder().items()
        return {token.content: index for index, token in added if token.special}

    def template_ids(self) -> list[int]:
        """What the tokenizer's default call puts around a text."""
        return self._tokenizer.encode("").ids

    @property
    def can_decode(self) -> bool:
        """Without a decoder, pieces are joined by spaces, which is right only for whole words."""
        return self._tokenizer.decoder is not None or type(self._tokenizer.model).__name__ == "WordLevel"

    def encode(self, texts: list[str], eos: int) -> Encoded:
        """A row that came with its ids keeps them."""
        given = list(map(given_ids, texts))
        others = [text for text, ids in zip(texts, given, strict=True) if ids is None]
        encoded = self._tokenised(others, eos)
        if len(others) == len(texts):
            return encoded
        tokenised = iter(np.split(encoded.ids, encoded.ends))
        rows = [next(tokenised) if ids is None else np.append(ids, np.uint32(eos)) for ids in given]
        return Encoded(np.concatenate(rows), np.cumsum(list(map(len, rows))))

    def _tokenised(self, texts: list[str], eos: int) -> Encoded:
        if not texts:
            return Encoded(np.empty(0, np.uint32), np.empty(0, np.int64))
        step = -(-len(texts) // _GROUPS) if self._joins_rows else 1
        groups = [_SEPARATOR.join([*texts[start : start + step], ""]) for start in range(0, len(texts), step)]
        try:
            ids = self._ids(groups)
        except TypeError:  # how it refuses half of a surrogate pair
            ids = self._ids(list(map(encodable, groups)))
        places = np.flatnonzero(ids == self._separator)
        if len(places) != len(texts):
            if not any("\0" in text for text in texts):
                raise InputError("the tokenizer doesn't keep its special tokens whole, so it can't tell rows apart")
            return self._tokenised([text.replace("\0", " ") for text in texts], eos)
        ids[places] = eos
        return Encoded(ids, places + 1)

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False)

    def normalized(self, text: str) -> str:
        normalizer = self._tokenizer.normalizer
        return normalizer.normalize_str(encodable(text)) if normalizer else text

    def _ids(self, texts: list[str]) -> np.ndarray:
        try:
            encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        except Exception as error:
            if type(error) is not Exception:  # which is the only kind that the tokenizer's model raises
                raise
            raise InputError(
                f"the tokenizer can't encode the text ({error}). Give it an unknown piece, or use a byte-level one"
            ) from error
        return np.concatenate([np.array(encoding.ids, np.uint32) for encoding in encodings])


def in_older_format(spec: str) -> str:
    """A tokenizer that `tokenizers` 1.0 saved, as stored vocabularies may hold, in the format that 0.23 reads."""
    if '"2.0"' not in spec:  # spares parsing a large tokenizer
        return spec
    stored = json.loads(spec)
    if stored.get("version") != "2.0":
        return spec
    model = stored["model"]
    steps = [_older(stored["pre_tokenizer"])] if stored.get("pre_tokenizer") else []
    match stored.get("piece_normalizer"):
        case {"type": "Metaspace"} as spaces:
            marks = {"replacement": spaces["replacement"], "prepend_scheme": spaces["prepend"], "split": False}
            words = [{"type": "WhitespaceSplit"}] if spaces["whitespace_match"] == "any_unicode" else []
            steps = [*words, {"type": "Metaspace", **marks}, *steps]
        case {"type": "PrefixSpace"}:
            steps = [{"type": "Metaspace", "replacement": " ", "prepend_scheme": "always", "split": False}, *steps]
        case {"type": name}:
            raise ValueError(f"its {name} step exists only in tokenizers 1.0")
    if model.pop("byte_level", False):
        steps.append(_older({"type": "ByteLevel"}))
    older = {
        "version": "1.0",
        "added_tokens": [{key: token[key] for key in _ADDED_KEYS} for token in stored["added_tokens"]],
        "normalizer": _older(stored.get("normalizer")),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "decoder": _older(stored.get("decoder")),
        "model": model,
    }
    return json.dumps(older)


def _older(part: Any) -> Any:
    if isinstance(part, list):
        return list(map(_older, part))
    if not isinstance(part, dict):
        return part
    if isinstance(part.get("Regex"), dict):
        return {"Regex": part["Regex"]["pattern"]}
    return _DEFAULTS.get(part.get("type", ""), {}) | {key: _older(value) for key, value in part.items()}
