"""The table of results, with one row for runs that differ only in the seed."""

import json
import statistics
from collections.abc import Sequence

from lmtrain.tools.compare.formats import FORMATS
from lmtrain.tools.compare.runs import Run, by_bytes, by_seed

_SPREAD = ("bits/byte", "word ppl", "best ppl", "test ppl", "seconds")  # prefixes of columns that show a deviation


def _results(run: Run, runs: list[Run], targets: Sequence[float]) -> dict[str, tuple[float | None, int]]:
    """Each column's value, and its decimals."""
    last, names = run.rows[-1] if run.rows else {}, {"best ppl": ("val/ppl", 2)}
    if by_bytes(runs):
        names = {"bits/byte": ("val/bits_per_byte", 3), "word ppl": ("val/word_ppl", 2)} | names
    results = {name: (min(run.values(metric), default=None), digits) for name, (metric, digits) in names.items()}
    results |= {"test ppl": (run.test_ppl, 2)} if any(each.test_ppl for each in runs) else {}
    results |= {
        "steps": (last.get("step"), 0),
        "seconds": (last.get("seconds"), 1),
        "tokens/s": (last["tokens"] / last["seconds"] if last.get("seconds") else None, 0),
        "rows/token": (max(run.values("train/rows_per_token"), default=None), 1),
        "peak MB": (max(run.values("train/peak_memory_mb"), default=None), 0),
        "parameters": (run.facts["parameters"], 0),
    }
    return results | {f"seconds to {target:g}": (run.seconds_to(target), 1) for target in targets}


def _differing_keys(runs: list[Run]) -> list[str]:
    """A head's or an encoder's own key counts only where two runs have it, or it would be in every table."""
    keys = dict.fromkeys(key for run in runs for key in run.config)
    return [key for key in keys if len({json.dumps(run.config[key]) for run in runs if key in run.config}) > 1]


def _numbers(results: list[dict[str, tuple[float | None, int]]], is_csv: bool, has_seeds: bool) -> dict[str, str]:
    """A mean is left out unless every seed has the value, or the seeds that missed a target would flatter it."""
    cells = {}
    for name, (_, digits) in results[0].items():
        values, shape = [value for result in results if (value := result[name][0]) is not None], f".{digits}f"
        is_whole, has_spread = len(values) == len(results), name.startswith(_SPREAD)
        cells[name] = format(statistics.fmean(values), shape if is_csv else f",{shape}") if is_whole else ""
        deviation = format(statistics.stdev(values), shape) if is_whole and has_spread and values[1:] else ""
        if is_csv and has_seeds and has_spread:
            cells[f"{name} sd"] = deviation
        elif deviation:
            cells[name] += f" ± {deviation}"
    return cells


def table(runs: list[Run], form: str, targets: Sequence[float] = ()) -> str:
    groups, rows = by_seed(runs), []
    has_seeds = len(groups) < len(runs)
    keys = [key for key in _differing_keys(runs) if not (has_seeds and key == "run.seed")]
    for group in groups:
        numbers = {"seeds": str(len(group))} if has_seeds else {}
        numbers |= _numbers([_results(run, runs, targets) for run in group], form == "csv", has_seeds)
        settings = (group[0].config.get(key, "") for key in keys)
        shown = (value if isinstance(value, str) else json.dumps(value) for value in settings)
        rows.append([group[0].name, *shown, *numbers.values()])
    return FORMATS[form]([["run", *keys, *numbers], *rows], 1 + len(keys))
