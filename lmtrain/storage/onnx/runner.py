"""Runs an ONNX export with onnxruntime and numpy alone. Each export holds a copy, to use or to port.

python runner.py "a sentence"    prints its log-probability, as `lmtrain score` does. Text needs `tokenizers` 0.23
"""

import json
import math
import re
import sys
from collections.abc import Callable, Collection
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime

from lmtrain.data.vocabulary.completion import Lexicon, TextRules, before_word, completer

Arrays = dict[str, np.ndarray]  # every array has the batch first

NATS_PER_BYTE = 8 * math.log(2)
MIN_EXPANDED = 8  # the search expands the nodes among at least this many vertices at once, to call the graph less


class Runner:
    def __init__(self, folder: str | Path, options: Any = None) -> None:
        """`options` are onnxruntime's `SessionOptions`."""
        self._folder = Path(folder).resolve()
        self._options = options
        self._latest: tuple[list[int], Arrays] | None = None
        self.facts = json.loads(Path(folder, "model.json").read_text(encoding="utf-8"))
        self._step = onnxruntime.InferenceSession(str(Path(folder, "step.onnx")), options)
        self._scores = onnxruntime.InferenceSession(str(Path(folder, "scores.onnx")), options)
        self._outputs = [each.name.removeprefix("new_") for each in self._step.get_outputs()]
        self._inputs = [each.name for each in self._scores.get_inputs() if each.name != "candidates"]

    def start(self, count: int = 1) -> Arrays:
        zeros = {name: np.zeros([count, *part["shape"]], part["dtype"]) for name, part in self.facts["start"].items()}
        return self.advance(zeros, [self.facts["eos"]] * count)

    def advance(self, state: Arrays, ids: Any) -> Arrays:
        """`ids` is [batch]."""
        inputs = {name: state[name] for name in self.facts["start"]} | {"word": np.asarray(ids, np.int64)}
        return dict(zip(self._outputs, self._step.run(None, inputs), strict=True))

    def candidates(self, state: Arrays, ids: Any) -> np.ndarray:
        """The natural log-probabilities of `ids`, which is [batch, candidates]."""
        inputs = {name: state[name] for name in self._inputs} | {"candidates": np.asarray(ids, np.int64)}
        return self._scores.run(None, inputs)[0]

    def score(self, ids: list[int]) -> float:
        """The log-probability of a sentence, with its `<eos>`."""
        state = self.start()
        total = 0.0
        for index in ids:
            total += float(self.candidates(state, [[index]])[0, 0])
            state = self.after(state, index)
        return total + float(self.candidates(state, [[self.facts["eos"]]])[0, 0])

    def predict(
        self, text: str, k: int = 5, *, starts_with: str | None = None, exclude: Collection[str] = ()
    ) -> list[tuple[str, float]]:
        """The `k` likeliest tokens after the text and their log-probabilities, best first.

        `starts_with` is what has been typed of the next word, if only "". With it the results are whole words under any
        vocabulary. `exclude` names results to leave out.
        """
        if k < 1:
            raise ValueError(f"k must be at least 1, not {k}")
        if isinstance(exclude, str):
            raise ValueError(f"exclude must be a list: for one word, write [{exclude!r}]")
        words = self._lexicon.words
        excluded = {*exclude, *map(self._reader.normalize, exclude)}
        if starts_with is not None:
            text, is_first = before_word(text)
            return self._completer.complete(self._read(text), encodable(starts_with), k, excluded, is_first)
        values, ids = self.best(self._read(text), min(k + len(excluded), len(words)), None)
        return [
            (words[index], value) for index, value in zip(ids, values, strict=True) if words[index] not in excluded
        ][:k]

    def best(self, state: Arrays, k: int, among: np.ndarray | None) -> tuple[list[float], list[int]]:
        """The log-probabilities and ids of the `k` likeliest tokens, best first, for a batch of one."""
        if self._tree is None:
            ids = np.arange(self.facts["words"]) if among is None else among
            values = self.distribution(state)[ids]
        else:
            values, ids = self._tree.search(
                lambda rows: self._head_of(state, rows=rows), self._copying(state), k, among
            )
        order = _greatest(values, k)
        return values[order].tolist(), ids[order].tolist()

    def distribution(self, state: Arrays) -> np.ndarray:
        """[words] the next token's log-probabilities, for a batch of one."""
        if self._tree is None:
            return self._copying(state).mixed(self._head_of(state))
        return self._copying(state).mixed(self._tree.log_probs(lambda rows: self._head_of(state, rows=rows)))

    def after(self, state: Arrays, token: int) -> Arrays:
        """A model of documents starts afresh at each `<eos>`."""
        if token == self.facts["eos"] and self.facts["text"].get("documents"):
            return self.start()
        return self.advance(state, [token])

    def _read(self, text: str) -> Arrays:
        """The state after the text. If it continues the previous call's text, only its new tokens are read."""
        lines = [text] if self.facts["text"].get("keeps_newlines") else text.split("\n")
        rows = [*map(self._reader.ids, lines)]
        rows = rows if self.facts["text"]["spans_lines"] else rows[-1:]
        ids = [index for row in rows for index in (self.facts["eos"], *row)]
        latest = self._latest
        done, state = latest if latest and ids[: len(latest[0])] == latest[0] else (ids[:1], self.start())
        for index in ids[len(done) :]:
            state = self.after(state, index)
        self._latest = ids, state
        return state

    def _copying(self, state: Arrays) -> "Copying":
        if "attention" not in state:
            return Copying(0.0, np.zeros(0, np.int64), np.zeros(0))
        window = state["attention"][0, :-1].astype(np.float64)
        gate = float(state["attention"][0, -1])
        held = state["history"][0, -len(window) :] - 1  # -1 is the time before the text
        ids, places = np.unique(held[held >= 0], return_inverse=True)
        return Copying(gate, ids, np.log(np.bincount(places, np.exp(window[held >= 0])) + sys.float_info.min))

    def _head_of(self, state: Arrays, **inputs: np.ndarray) -> np.ndarray:
        return self._head.run(None, {"hidden": state["hidden"], "history": state["history"], **inputs})[0]

    # What only prediction needs is loaded when it is first used.

    @cached_property
    def _head(self) -> Any:
        return onnxruntime.InferenceSession(str(self._folder / "head.onnx"), self._options)

    @cached_property
    def _tree(self) -> "Tree | None":
        if not self.facts["has_tree"]:
            return None
        parent, slot = np.load(self._folder / "tree.npy")
        return Tree(parent, slot, self.facts["words"])

    @cached_property
    def _lexicon(self) -> Lexicon:
        if not (path := self._folder / "words.json").exists():
            raise ValueError(f"{self._folder} has no {path.name}, which prediction needs: export the model again")
        return Lexicon(**json.loads(path.read_text(encoding="utf-8")))

    @cached_property
    def _reader(self) -> "Reader":
        return Reader(self._folder)

    @cached_property
    def _completer(self) -> Any:
        return completer(self._lexicon, self, TextRules(self._reader.normalize, self._reader.words, self._reader.ids))


class Copying(NamedTuple):
    """p(word) = gate · the head's p(word) + the attention on the word's places in the window. All are logarithms."""

    gate: float
    ids: np.ndarray  # the window's distinct words
    attention: np.ndarray

    def mixed(self, from_head: np.ndarray) -> np.ndarray:
        values = from_head + self.gate
        values[self.ids] = np.logaddexp(values[self.ids], self.attention)
        return values


class Tree:
    """Vertex w < V is a word, and vertex V + n is node n. The root is node 0, and a node comes after its parent.

    A node with two children has one row of the head, whose sigmoid is the first child's probability. A wider node has a
    row for each child. Rows are in the order of their nodes.
    """

    def __init__(self, parent: np.ndarray, slot: np.ndarray, words: int) -> None:
        """`parent` is the node above each vertex, and -1 for the root. `slot` is its place among the children."""
        self._parent = parent
        self._words = words
        self._children = np.lexsort((slot, parent))[1:]
        self._arity = np.bincount(parent[self._children])
        self._rows = np.where(self._arity == 2, 1, self._arity)
        self._first_child = self._arity.cumsum() - self._arity
        self._first_row = self._rows.cumsum() - self._rows

    def search(
        self, logits_of: Callable[[np.ndarray], np.ndarray], copying: Copying, k: int, among: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The log-probabilities and ids of the best `k` words, by best-first search.

        No word beats its ancestor's probability plus the most that is copied of any word below that ancestor. So the
        search is exact once the `k` greatest of these bounds are those of words.
        """
        copied = np.full(len(self._parent), -np.inf, np.float32)
        vertices = copying.ids
        attention = copying.attention.astype(np.float32)
        while len(vertices):
            np.maximum.at(copied, vertices, attention)
            goes_on = self._parent[vertices] > 0
            vertices = self._words + self._parent[vertices[goes_on]]
            attention = attention[goes_on]
        is_wanted = None if among is None else self._with_ancestors(among)
        vertices = np.array([self._words])
        values = np.array([copying.gate])
        bounds = values
        while True:
            top = _greatest(bounds, max(k, MIN_EXPANDED))
            if (vertices[top[:k]] < self._words).all():
                return bounds[top[:k]], vertices[top[:k]]
            opened = top[vertices[top] >= self._words]
            children, reached = self._open(logits_of, vertices[opened] - self._words, values[opened])
            if is_wanted is not None:
                children, reached = children[is_wanted[children]], reached[is_wanted[children]]
            stays = np.ones(len(vertices), bool)
            stays[opened] = False
            vertices = np.concatenate([vertices[stays], children])
            values = np.concatenate([values[stays], reached])
            bounds = np.concatenate([bounds[stays], np.logaddexp(reached, copied[children])])

    def log_probs(self, logits_of: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """[V], a level at a time."""
        values = np.zeros(len(self._parent))
        nodes = np.zeros(1, np.int64)
        while len(nodes):
            children, reached = self._open(logits_of, nodes, values[self._words + nodes])
            values[children] = reached
            nodes = children[children >= self._words] - self._words
        return values[: self._words]

    def _open(
        self, logits_of: Callable[[np.ndarray], np.ndarray], nodes: np.ndarray, values: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The nodes' children, and the log-probabilities of reaching them, given those of the nodes."""
        counts = self._arity[nodes]
        starts = counts.cumsum() - counts
        owner = nodes.repeat(counts)
        slots = np.arange(len(owner)) - starts.repeat(counts)
        logits = np.zeros(len(owner))
        has_row = slots < self._rows[owner]  # a sigmoid's second logit is zero
        logits[has_row] = logits_of((self._first_row[owner] + slots)[has_row])
        logits -= np.maximum.reduceat(logits, starts).repeat(counts)
        log_totals = np.log(np.add.reduceat(np.exp(logits), starts))
        return self._children[self._first_child[owner] + slots], logits + (values - log_totals).repeat(counts)

    def _with_ancestors(self, vertices: np.ndarray) -> np.ndarray:
        marked = np.zeros(len(self._parent), bool)
        while len(vertices):
            marked[vertices] = True
            nodes = self._parent[vertices]
            vertices = self._words + nodes[nodes > 0]
            vertices = vertices[~marked[vertices]]
        return marked


def _greatest(values: np.ndarray, k: int) -> np.ndarray:
    """The places of up to `k` values, the greatest first."""
    places = np.argpartition(-values, k)[:k] if k < len(values) else np.arange(len(values))
    return places[np.argsort(-values[places])]


def encodable(text: str) -> str:
    """Half of a surrogate pair, which `tokenizers` refuses, becomes the replacement character."""
    return re.sub("[\ud800-\udfff]", "\ufffd", text)


class Line(NamedTuple):
    ids: list[int]
    spelling_cost: float  # in nats: each unknown word's bytes and one more, beside its <unk>


class Reader:
    """Turns a line of text into ids, as lmtrain does."""

    def __init__(self, folder: str | Path) -> None:
        from tokenizers import Tokenizer

        facts = json.loads(Path(folder, "model.json").read_text(encoding="utf-8"))
        self._unk = facts["unk"]
        self._rules = facts["text"]
        spec = json.loads(Path(folder, "tokenizer.json").read_text(encoding="utf-8"))
        if self._rules["split"] == "subwords":
            self._tokenizer = Tokenizer.from_str(json.dumps(spec))
            self._ids = self._tokenizer.get_vocab()
        else:  # the tokenizer only splits, since an unknown word is charged for its spelling
            no_words = {"model": {"type": "BPE", "vocab": {}, "merges": []}, "added_tokens": []}
            self._tokenizer = Tokenizer.from_str(json.dumps(spec | no_words))
            self._ids = self._rules["other_names"] | spec["model"]["vocab"]
        self._is_plain = self._rules["split"] == "whitespace" and not spec["normalizer"]
        self._unk_spelling = next((word for word, index in self._ids.items() if index == self._unk), "")

    def read(self, text: str) -> Line:
        text = text.removeprefix("\ufeff").rstrip("\r\n").replace("\0", " ")
        for pattern, replacement in self._rules["replace"]:  # such as an opening <s>
            text = re.sub(pattern, replacement, text)
        return self._line(text)

    def ids(self, text: str) -> list[int]:
        """The ids of the beginning of a line. Sentence markers such as <s> are kept."""
        return self._line(encodable(text)).ids

    def normalize(self, text: str) -> str:
        normalizer = self._tokenizer.normalizer
        return normalizer.normalize_str(text) if normalizer else text

    def _line(self, text: str) -> Line:
        if self._rules["split"] == "subwords":
            return self._pieces(" ".join(text.split()) if self._rules["collapse_spaces"] else text)
        tokens = self._split(text) if self._rules["split"] == "characters" else self.words(text)
        unknown_bytes = sum(len(token.encode()) + 1 for token in tokens if token not in self._ids)
        return Line([self._ids.get(token, self._unk) for token in tokens], unknown_bytes * NATS_PER_BYTE)

    def words(self, text: str) -> list[str]:
        words: list[str] = []
        for run in re.findall(r"[^ \t-\r]+", text):
            for chunk in [run] if run in self._ids else run.split():  # a known word may hold a no-break space
                is_whole = self._is_plain or chunk in ("<eos>", "<unk>", "<UNK>")
                words += [chunk] if is_whole else " ".join(self._split(chunk)).split()
        return words

    def _split(self, text: str) -> list[str]:
        return [token for token, _ in self._tokenizer.pre_tokenizer.pre_tokenize_str(self.normalize(text))]

    def _pieces(self, text: str) -> Line:
        """The unknown pieces are charged for the bytes that the others don't spell. A literal <unk> is free."""
        ids = self._tokenizer.encode(text, add_special_tokens=False).ids
        places = [place for place, index in enumerate(ids) if index == self._unk]
        unknown = set(places[: max(0, len(places) - text.count(self._unk_spelling))])
        if not unknown:
            return Line(ids, 0.0)
        known = [index for place, index in enumerate(ids) if place not in unknown]
        lost = _visible_bytes(text) - _visible_bytes(self._tokenizer.decode(known, skip_special_tokens=False))
        return Line(ids, (max(lost, len(unknown)) + len(unknown)) * NATS_PER_BYTE)


def _visible_bytes(text: str) -> int:
    return len("".join(text.split()).encode())


if __name__ == "__main__":
    runner = Runner(Path(__file__).parent)
    reader = Reader(Path(__file__).parent)
    for argument in sys.argv[1:]:
        line = reader.read(argument.encode(errors="surrogateescape").decode(errors="replace"))
        print(runner.score(line.ids) - line.spelling_cost)
