"""`lmtrain ngram`."""

import argparse
import os
from dataclasses import replace
from pathlib import Path

from lmtrain.cli.arguments import Commands
from lmtrain.errors import InputError
from lmtrain.files import check_output


def add_parser(commands: Commands) -> None:
    summary = "estimate a Kneser-Ney model, or convert an n-gram file"
    usage = "lmtrain ngram (TEXT ... | --config FILE_OR_NAME) [key=value ...] [--order N] [--prune N ...] --out FILE"
    parser = commands.add_parser("ngram", help=summary, description=summary, usage=usage)
    parser.add_argument(
        "overrides", nargs="*", default=[], metavar="TEXT | key=value", help="files or globs; data and vocab keys"
    )
    parser.add_argument("--config", metavar="FILE_OR_NAME", help="use the words and text that this config trains on")
    parser.add_argument("--order", type=int, default=5, help="from 1 to 6 (default: 5)")
    parser.add_argument(
        "--prune", type=int, nargs="+", default=[], metavar="N", help="drop counts up to N, for each order: 0 0 1"
    )
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="ARPA, maybe compressed, or .ngram")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from lmtrain.config.loader import config_files, load_config

    texts = [word for word in args.overrides if "=" not in word or os.path.exists(word)]
    config = load_config(args.config, [word for word in args.overrides if word not in texts])
    inputs = [*config_files(args.config), *config.input_files()]
    if texts:
        config.data = replace(config.data, dataset=None, train=texts, valid=[], test=[])
    check_output(args.out, inputs + config.text_files())
    from lmtrain.console import say
    from lmtrain.ngram.files import is_surely_ngram, read_ngram, write_ngram
    from lmtrain.tools.estimate import estimate_to_file

    if len(texts) == 1 and is_surely_ngram(Path(texts[0])):
        if args.prune:
            raise InputError("--prune needs the counts, which an n-gram file doesn't have: estimate from the text")
        write_ngram(model := read_ngram(texts[0], say, config.data.encoding), args.out)
    else:
        model = estimate_to_file(config, args.order, args.prune, args.out, as_fit=bool(args.config) and not texts)
    print(f"{model.describe()}\nwritten to {args.out}")
