"""`lmtrain eval`: the exact perplexity of a model or a mixture, or its results on benchmark tasks."""

import argparse
import json
from typing import Any

from lmtrain.cli.arguments import Commands, add_ensemble, add_reading, natural, positive, reading_keys
from lmtrain.cli.compare.formats import FORMATS
from lmtrain.runtime.errors import InputError, require_extra

_FOR_TASKS = ("include_path", "num_fewshot", "limit")
_FOR_TEXTS = ("context", "stride", "ranks", "last")
_REPORTED = ("results", "versions", "n-shot", "n-samples")


def add_parser(commands: Commands) -> None:
    summary = "measure the exact perplexity of a model or a mixture, or run benchmark tasks"
    parser = commands.add_parser("eval", help=summary, description=summary)
    add_ensemble(parser)
    text = parser.add_mutually_exclusive_group()
    text.add_argument("--data", metavar="FILE", help="text, JSONL, CSV, TSV or parquet, or a glob of them")
    splits = ("train", "valid", "validation", "test")
    text.add_argument("--split", choices=splits, default="valid", help="a split of the run's config (default: valid)")
    text.add_argument("--tasks", type=_names, metavar="NAME,...", help="tasks or groups of lm-evaluation-harness")
    parser.add_argument("--include-path", metavar="DIR", help="a folder with more tasks, as YAML files")
    parser.add_argument("--num-fewshot", type=natural, metavar="N", help="examples in a prompt (default: the task's)")
    parser.add_argument("--limit", type=positive, metavar="N", help="use only each task's first N documents")
    add_reading(parser, "the run's data.encoding")
    parser.add_argument("--batch-size", type=positive, default=32, help="affects speed and memory, not the result")
    parser.add_argument(
        "--context", type=natural, metavar="N", help="tokens read before a segment (default: all it can use)"
    )
    parser.add_argument("--stride", type=positive, metavar="N", help="tokens scored in a segment (default: about 4096)")
    parser.add_argument("--ranks", action="store_true", help="add top-k accuracy, MRR, recall@k and NDCG@k")
    parser.add_argument("--last", action="store_true", help="score only each row's last token, as recommenders do")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(run=run)


def _names(text: str) -> list[str]:
    return list(dict.fromkeys(name.strip() for name in text.split(",")))


def run(args: argparse.Namespace) -> None:
    for name in _FOR_TEXTS if args.tasks else _FOR_TASKS:
        if getattr(args, name) is not None and getattr(args, name) is not False:
            raise InputError(f"--{name.replace('_', '-')} {'does not apply to' if args.tasks else 'needs'} --tasks")
    if args.tasks:
        _run_tasks(args)
    else:
        _measure_perplexity(args)


def _run_tasks(args: argparse.Namespace) -> None:
    require_extra("lm_eval", "harness", "--tasks")
    from lm_eval.utils import handle_non_serializable

    from lmtrain.inference.ensemble import Ensemble
    from lmtrain.inference.harness import HarnessModel, find_tasks, run_tasks

    ensemble = Ensemble([args.model, *args.mix], args.ngram, reading_keys(args))
    tasks = find_tasks(args.tasks, args.include_path)
    ensemble.set_weights(args.weights, args.valid, by_row=False)
    for network in ensemble.networks:
        network.batch_size = args.batch_size
    model = HarnessModel(ensemble.scorer)
    results = run_tasks(model, args.tasks, tasks, num_fewshot=args.num_fewshot, limit=args.limit, log_samples=False)
    reported = {key: results[key] for key in _REPORTED}
    print(json.dumps(reported, default=handle_non_serializable) if args.json else _table(results))


def _table(results: dict[str, Any]) -> str:
    """The harness names each figure `metric,filter`."""
    rows = [["task", "metric", "shots", "value", "stderr"]]
    for task, figures in results["results"].items():
        for key, value in figures.items():
            metric, _, filter_name = key.partition(",")
            if filter_name and not metric.endswith("_stderr"):
                error = figures.get(f"{metric}_stderr,{filter_name}", "N/A")
                numbers = [f"{each:.4f}" if isinstance(each, float) else str(each) for each in (value, error)]
                rows.append([task, key.removesuffix(",none"), str(results["n-shot"].get(task, "")), *numbers])
    return FORMATS["table"](rows, 2)


def _measure_perplexity(args: argparse.Namespace) -> None:
    from lmtrain.inference.ensemble import Ensemble

    ensemble = Ensemble([args.model, *args.mix], args.ngram, reading_keys(args))
    ensemble.set_segments(args.context, args.stride)
    text = ensemble.text(args.data, args.split.replace("validation", "valid"))
    ensemble.set_weights(args.weights, args.valid, by_row=False)
    result = ensemble.evaluate(text, args.batch_size, args.ranks, args.last)
    print(json.dumps(result.to_dict()) if args.json else result)
