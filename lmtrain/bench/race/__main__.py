"""Runs the races one entry at a time, and writes their table and plot. The same command again goes on."""

import argparse
import json
import tempfile
from dataclasses import asdict
from pathlib import Path

from lmtrain.bench.race import report
from lmtrain.bench.race.entries import RACES, Entry
from lmtrain.bench.race.runners import Result, run_faster_rnnlm, run_lmtrain
from lmtrain.console import say
from lmtrain.errors import InputError, TrainingError
from lmtrain.files import write_text


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m lmtrain.bench.race", description=__doc__)
    parser.add_argument("races", nargs="*", metavar="RACE", help=f"default: {' '.join(RACES)}")
    parser.add_argument("--seeds", type=int, default=3, help="runs of each entry (default: 3)")
    parser.add_argument("--only", nargs="*", metavar="TEXT", help="run only entries whose names hold one of these")
    parser.add_argument("--faster-rnnlm", type=Path, metavar="PROGRAM", help="its `rnnlm`; without it, it is left out")
    parser.add_argument("--release", type=Path, metavar="FOLDER", help="a checkout of commit 8590cbe; likewise")
    parser.add_argument("--out", type=Path, default=Path("runs/race"), help="(default: runs/race)")
    return parser


def _run(entry: Entry, seed: int, args: argparse.Namespace) -> Result:
    """Only the first seed is confirmed on the test text."""
    with tempfile.TemporaryDirectory(dir=args.out) as name:
        given, test = (entry.keys.split(), seed, Path(name).resolve()), seed == 0
        if entry.needs == "faster_rnnlm":
            return run_faster_rnnlm(*given, test=test, program=args.faster_rnnlm.resolve())
        return run_lmtrain(*given, test=test, checkout=args.release if entry.needs else None)


def _results(race: str, name: str, args: argparse.Namespace) -> list[Result]:
    entry, path = RACES[race].entries[name], args.out / "results.json"
    stored = json.loads(path.read_text()) if path.exists() else {}
    seeds = stored.setdefault(f"{entry.needs or 'lmtrain'} {entry.keys}", [])
    is_wanted = args.only is None or any(text in name for text in args.only)
    is_missing = entry.needs is not None and not getattr(args, entry.needs)
    if entry.needs and is_missing and not seeds:
        say(f"{name} is left out, since --{entry.needs.replace('_', '-')} is not given")
    while is_wanted and not is_missing and len(seeds) < args.seeds:
        result = _run(entry, len(seeds), args)
        say(f"{race}, {name}, seed {len(seeds)}: {result.ppl:.2f} in {result.seconds:.0f} s")
        seeds.append(asdict(result))
        write_text(path, json.dumps(stored))
    return [Result(**each) for each in seeds]


def main(argv: list[str] | None = None) -> None:
    args = (parser := _parser()).parse_args(argv)
    for race in set(args.races) - RACES.keys():
        parser.error(f"there is no race '{race}': choose from {', '.join(RACES)}")
    args.out.mkdir(parents=True, exist_ok=True)
    results: report.Results = {}
    try:
        for race in args.races or RACES:
            for name in RACES[race].entries:
                if seeds := _results(race, name, args):
                    results.setdefault(race, {})[name] = seeds
    except (InputError, TrainingError, OSError) as error:
        parser.error(str(error))
    write_text(args.out / "table.md", report.table(results) + "\n")
    if results:
        report.plot(results, args.out / "time.svg")
    print(report.table(results))


if __name__ == "__main__":
    main()
