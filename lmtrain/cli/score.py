"""`lmtrain score`."""

import argparse
import itertools
import sys
from pathlib import Path

from lmtrain.cli.arguments import Commands, add_ensemble, add_reading, add_unknown_policy, reading_keys
from lmtrain.runtime.errors import InputError


def add_parser(commands: Commands) -> None:
    summary = "print one score for each line of text, in order"
    parser = commands.add_parser("score", help=summary, description=summary)
    add_ensemble(parser)
    parser.add_argument("file", nargs="?", metavar="FILE", help="text, JSONL or a table (default: standard input)")
    parser.add_argument("--ids", action="store_true", help="each line starts with an id, which is copied to its result")
    parser.add_argument(
        "--format",
        choices=("ln", "log10", "kaldi", "jsonl"),
        default="ln",
        help="kaldi implies --ids and prints the cost -ln P; jsonl has each word's score (default: ln)",
    )
    add_reading(parser, "utf-8")
    add_unknown_policy(parser, None)
    parser.add_argument("--unnormalised", action="store_true", help="an nce model's raw scores: fast, and inexact")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    path = None if args.file in (None, "-") else Path(args.file)
    if path and not path.exists():
        raise InputError(f"there is no file {path}")
    from lmtrain.data.formats import read_rows
    from lmtrain.inference.ensemble import Ensemble
    from lmtrain.inference.lines import UnknownPolicy, formatted, score_lines, split_id

    ensemble = Ensemble([args.model, *args.mix], args.ngram, reading_keys(args))
    policy = UnknownPolicy(args.oov or ensemble.scorer.oov, args.oov_penalty)
    if args.unnormalised:
        ensemble.scorer.use_raw_scores()
    ensemble.weigh(args.weights, args.valid, by_row=True)
    has_ids = args.ids or args.format == "kaldi"  # such a file is a Kaldi table, whatever its suffix
    form = args.data_format or ("text" if has_ids else None)
    lines = itertools.chain.from_iterable(read_rows(path, form, ensemble.column, args.encoding or "utf-8"))
    pairs = map(split_id, lines) if has_ids else (("", line) for line in lines)
    for line in score_lines(ensemble.scorer, pairs, policy, path or "the input"):
        sys.stdout.write(formatted(line, args.format, ensemble.scorer.vocabulary, raw=args.unnormalised) + "\n")
