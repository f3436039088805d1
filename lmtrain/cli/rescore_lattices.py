"""`lmtrain rescore --lattice`."""

import argparse
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from lmtrain.console import say
from lmtrain.data.doubts import warn_if_mostly_unknown
from lmtrain.data.vocabulary import OUTSIDE
from lmtrain.decoding.histories import WordScorer
from lmtrain.decoding.nbest import read_references
from lmtrain.errors import InputError
from lmtrain.lattices import kaldi, slf
from lmtrain.lattices.expansion import Expander, Pruning
from lmtrain.lattices.graph import Lattice, Spoken
from lmtrain.lattices.output import lattice_writer, nbest_writer
from lmtrain.lattices.rescoring import NAMES, References, rescore, tuned
from lmtrain.ngram.files import read_ngram
from lmtrain.scoring.lines import UnknownPolicy
from lmtrain.scoring.scorers import Ngram, open_scorer

_LONGEST_HISTORY = 100


def _lattices(args: argparse.Namespace, encoding: str) -> Iterator[Lattice]:
    seen, tables = dict[str, str](), dict[Path, dict[str, str]]()
    for path in args.files:
        if args.lattice == "kaldi" and (words := args.words or path.with_name("words.txt")) not in tables:
            if not words.exists():
                raise InputError(f"there is no {words}: give the lattices' words.txt with --words")
            tables[words] = kaldi.read_words(words, encoding)
        count = len(seen)
        for lattice in (
            kaldi.read(path, encoding, tables[words]) if args.lattice == "kaldi" else slf.read(path, encoding)
        ):
            if lattice.name in seen:
                raise InputError(f"{lattice.origin}: {lattice.name!r} is already in {seen[lattice.name]}")
            seen[lattice.name] = lattice.origin
            yield lattice
        if len(seen) == count:
            raise InputError(f"{path} is empty")


def run(args: argparse.Namespace, flags: dict[str, str]) -> None:
    if (args.history or 0) > _LONGEST_HISTORY:
        raise InputError(f"--history is at most {_LONGEST_HISTORY}")
    encoding, spoken, policy = (
        args.encoding or "utf-8",
        Spoken(args.non_word or ()),
        UnknownPolicy(args.oov, args.oov_penalty),
    )
    given = {name: weight for name in NAMES if (weight := getattr(args, f"{name}_weight")) is not None}
    limits = {name: value for name in ("history", "beam", "hypotheses") if (value := getattr(args, name)) is not None}
    with ExitStack() as stack:
        writers = []
        if args.lattice_out:
            writers.append(stack.enter_context(lattice_writer(args.lattice_out, args.lattice, encoding)))
        if args.nbest_out:
            writers.append(stack.enter_context(nbest_writer(args.nbest_out, args.nbest_size or 100, spoken, encoding)))
        scorers = [open_scorer(args.model), *([Ngram(read_ngram(args.ngram, say))] if args.ngram else [])]
        expander = Expander([WordScorer(scorer) for scorer in scorers], spoken, policy, Pruning(**limits))
        lattices = _lattices(args, encoding)
        if args.references:
            held = list(lattices)
            texts, unanswered, words = read_references(
                args.references, encoding, [each.name for each in held], "the input"
            )
            references, lattices, is_tuned = References(texts, spoken), iter(held), len(given) < len(NAMES)
            given = tuned(expander, held, given, references) if is_tuned else given
            errors = dict.fromkeys(("before", "after", "oracle"), unanswered)
        for result in rescore(expander, lattices, given):
            lattice, best = result.expanded.lattice, result.best().words
            print(f"{lattice.name} {spoken.text(best)}".rstrip(" "))
            for write in writers:
                write(result)
            if args.references:
                errors["before"] += references.first_pass_errors(
                    lattice, given["network"] + given["ngram"], given["words"]
                )
                errors["after"] += references.errors(lattice.name, best)
                errors["oracle"] += references.oracle_errors(lattice)
    if args.references:
        shown = " ".join(f"{flags[name]}={weight:.6g}" for name, weight in given.items())
        say(f"weights{' tuned on these references' * is_tuned}: {shown}")
        rates = ", ".join(f"{name} {count / words:.2%}" for name, count in errors.items())
        say(f"word error rate on {words:,} words: {rates}")
    unknown = sum(OUTSIDE in expander.models[0].spell(word, True) for word in spoken.words)
    warn_if_mostly_unknown(unknown, len(spoken.words), "the lattices' vocabulary")
