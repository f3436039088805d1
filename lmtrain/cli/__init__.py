"""The `lmtrain` command. Each command imports torch only once its arguments and config are known to be good."""

import argparse
import codecs
import io
import os
import re
import signal
import sys
from collections.abc import Sequence

from lmtrain import __version__
from lmtrain.cli import (
    bench,
    compare,
    doctor,
    evaluate,
    export,
    fit,
    generate,
    listing,
    ngram,
    predict,
    prepare,
    rescore,
    score,
    tree,
)
from lmtrain.runtime.errors import InputError, TrainingError, describe_failure


def _from_wandb_agent(argument: str) -> str:
    """It passes `--optim.lr=0.01`, with values as Python prints them."""
    if not (match := re.fullmatch(r"--(\w+\.\w+)=(.*)", argument, re.DOTALL)):
        return argument
    return f"{match[1]}={'null' if match[2] == 'None' else match[2]}"


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("lmtrain", description="Train language models with very large vocabularies.")
    parser.add_argument("--version", action="version", version=f"lmtrain {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    using = evaluate, score, rescore, predict, generate, export, compare
    for command in (fit, prepare, doctor, *using, ngram, tree, bench, listing):
        command.add_parser(commands)
    parser.set_defaults(argv=sys.argv[1:] if argv is None else argv)
    args, rest = parser.parse_known_args(argv)
    # argparse takes optional positionals from only one side of an option.
    if rest and getattr(args, "file", "") is None and (rest[0] == "-" or not rest[0].startswith("-")):
        args.file = rest.pop(0)
    if hasattr(args, "overrides"):
        args.overrides = [*map(_from_wandb_agent, args.overrides + rest)]
        rest = [word for word in args.overrides if word.startswith("-")]
    if rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    return args


def _as_given(error: UnicodeError) -> tuple[bytes, int]:
    """The undecoded bytes of a file's name go out as they came in, and other halves of a pair as escapes."""
    assert isinstance(error, UnicodeEncodeError)
    letter = error.object[error.start]
    errors = "surrogateescape" if "\udc80" <= letter <= "\udcff" else "backslashreplace"
    return letter.encode(errors=errors), error.start + 1


def _write_utf8() -> None:
    codecs.register_error("lmtrain", _as_given)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="lmtrain")


def main(argv: Sequence[str] | None = None) -> int:
    _write_utf8()
    args = parse(argv)
    # Huge pages spare most of the page faults in large tensors. torch reads this once, as it loads.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    try:
        return args.run(args) or 0
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (InputError, TrainingError, OSError, KeyboardInterrupt) as error:
        status, message = describe_failure(error)
        if os.environ.get("LOCAL_RANK", "0") == "0":  # before the ranks have met, all of a node's fail alike
            print(message, end="", file=sys.stderr)
        return status
