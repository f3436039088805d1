"""`lmtrain generate`: sampling text from a model."""

import argparse
import itertools
import json
from pathlib import Path

import lmtrain
from lmtrain.cli.arguments import Commands, add_encoding, positive
from lmtrain.config.data import typed

_BLOCK = 256  # texts that are generated before any is printed


def add_parser(commands: Commands) -> None:
    summary = "continue a prompt, or each of several"
    parser = commands.add_parser("generate", help=summary, description=summary)
    parser.add_argument("model", metavar="MODEL", help="a run folder, a checkpoint or an export")
    prompts = parser.add_mutually_exclusive_group()
    prompts.add_argument("--prompt", type=typed, action="append", metavar="TEXT", help="how a text starts; may repeat")
    prompts.add_argument("--prompts", metavar="FILE", help="a prompt on each line, or - for standard input")
    add_encoding(parser, "the encoding of --prompts (default: utf-8)")
    parser.add_argument("--count", type=positive, default=1, help="texts to generate for each prompt (default: 1)")
    parser.add_argument("--max-tokens", type=positive, default=100, help="most tokens added to a text (default: 100)")
    parser.add_argument("--multiline", action="store_true", help="go on past <eos>, which becomes a line break")
    parser.add_argument(
        "--stop", type=typed, action="append", default=[], metavar="TEXT", help="end before this text; may repeat"
    )
    parser.add_argument("--temperature", type=float, default=1.0, help="0 takes the likeliest token (default: 1)")
    parser.add_argument("--top-k", type=positive, help="draw from only this many likeliest tokens")
    parser.add_argument("--top-p", type=float, default=1.0, help="draw from the likeliest tokens with this much mass")
    parser.add_argument("--seed", type=int, help="makes the output repeatable")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each text, with its prompt")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from lmtrain.data.files.lines import line_blocks
    from lmtrain.inference.model import SEED_STEP

    model = lmtrain.load(args.model)
    options = {
        name: getattr(args, name) for name in ("max_tokens", "temperature", "top_k", "top_p", "multiline", "stop")
    }
    path = None if args.prompts in (None, "-") else Path(args.prompts)
    blocks = line_blocks(path, args.encoding or "utf-8") if args.prompts else [args.prompt or [""]]
    repeated = (prompt for block in blocks for prompt in block for _ in range(args.count))
    done = 0
    while prompts := list(itertools.islice(repeated, _BLOCK)):
        seed = None if args.seed is None else args.seed + SEED_STEP * done
        for prompt, text in zip(prompts, model.generate(prompts, seed=seed, **options), strict=True):
            print(json.dumps({"prompt": prompt, "text": text}) if args.json else text)
        done += len(prompts)
