"""Kaldi's text archives of lattices, compact or not, as `lattice-copy ark:- ark,t:-` writes them."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from lmtrain.data.lines import line_blocks
from lmtrain.data.splitting import ASCII_FIELD
from lmtrain.errors import InputError
from lmtrain.files import open_bytes
from lmtrain.lattices.graph import END, Arc, Draft, Lattice


def read_words(path: Path, encoding: str) -> dict[str, str]:
    """Each id's word, from a words.txt."""
    words: dict[str, str] = {}
    for number, line in enumerate(chain.from_iterable(line_blocks(path, encoding)), 1):
        if not (fields := ASCII_FIELD.findall(line)):
            continue
        if len(fields) != 2 or not fields[1].isdecimal():
            raise InputError(f"{path}, line {number}: expected a word and its id, not {line[:60]!r}")
        if words.setdefault(fields[1], fields[0]) != fields[0]:
            raise InputError(f"{path}, line {number}: the id {fields[1]} is already that of {words[fields[1]]!r}")
    return words | {"0": "<eps>"}


def read(path: Path, encoding: str, words: dict[str, str]) -> Iterator[Lattice]:
    with open_bytes(path) as file:
        if path.is_file() and b" \0B" in file.read(1024):
            raise InputError(f"{path} is a binary archive: convert it with `lattice-copy ark:{path} ark,t:-`")
    draft = None
    for number, line in enumerate(chain(chain.from_iterable(line_blocks(path, encoding)), [""]), 1):
        fields = ASCII_FIELD.findall(line)
        if draft is None:
            draft = Draft(path, number, "_".join(fields)) if fields else None
            if draft and len(fields) > 2:
                raise draft.error(number, f"expected an utterance's id, not {line[:60]!r}")
        elif fields:
            _read_line(draft, fields, number, words)
        else:
            if not draft.nodes:  # Kaldi's way to say that nothing was recognised
                _read_line(draft, ["0"], number, words)
            draft.require_nodes()
            yield draft.finished(next(iter(draft.nodes)))
            draft = None


def _read_line(draft: Draft, fields: list[str], line: int, words: dict[str, str]) -> None:
    weight = fields.pop() if len(fields) in (2, 5) or (len(fields) == 4 and "," in fields[3]) else "0,0"
    if len(fields) not in (1, 3, 4) or len(parts := [*weight.split(","), ""]) not in (3, 4):
        raise draft.error(line, "expected 'source target word graph,acoustic,alignment', or a final state")
    draft.nodes[source := draft.node(fields[0], line)] = ""
    if parts[:2] == ["Infinity"] * 2:  # the weight zero
        return None
    costs, alignment = (draft.number(parts[1], line), draft.number(parts[0], line)), parts[2]
    if len(fields) == 1:
        return draft.add(Arc(source, END, "", *costs, f"0 {alignment}", line))
    if len(fields) == 4 and draft.node(fields[2], line):
        alignment = fields[2]
    if (word := words.get(fields[-1])) is None:
        raise draft.error(line, f"the id {fields[-1][:40]!r} is not in words.txt")
    return draft.add(Arc(source, draft.node(fields[1], line), word, *costs, f"{fields[-1]} {alignment}", line))


def written(lattice: Lattice) -> str:
    """In the compact form."""
    lines, last = [lattice.name], len(lattice.levels) - 1
    for source, target, language, acoustic, note in zip(
        lattice.source, lattice.target, lattice.language, lattice.acoustic, lattice.notes, strict=True
    ):
        word, _, alignment = note.partition(" ")
        weight = f"{language:.9g},{acoustic:.9g},{alignment}"
        lines.append(f"{source}\t{weight}" if target == last else f"{source}\t{target}\t{word}\t{weight}")
    return "\n".join(lines) + "\n\n"
