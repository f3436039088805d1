"""`lmtrain fit`."""

import argparse
import json
import math
import os
from pathlib import Path
from typing import TYPE_CHECKING

from lmtrain.cli.arguments import Commands, add_config, read_config
from lmtrain.cli.launch import keep_freed_memory, preload
from lmtrain.runtime.errors import InputError

if TYPE_CHECKING:
    from lmtrain.config.schema import Config


def add_parser(commands: Commands) -> None:
    summary = "train a model; the same command again resumes it"
    parser = commands.add_parser("fit", help=summary, description=summary)
    add_config(parser)
    parser.add_argument("--dry-run", action="store_true", help="print steps, parameters, memory and disk, and stop")
    parser.add_argument("--json", action="store_true", help="print that plan as one JSON object")
    parser.set_defaults(run=run)


def config_of_run(args: argparse.Namespace) -> "Config":
    """The command's config, with the run's own value for each key that the user hasn't set."""
    from lmtrain.config.loader import continued_config, load_config
    from lmtrain.runtime.console import say

    config = read_config(args)
    if os.environ.get("WANDB_SWEEP_ID") and (trial := os.environ.get("WANDB_RUN_ID")):
        config.run.dir = os.path.join(config.run.dir, trial)
    from lmtrain.storage.run import is_run  # only now, since a mistyped key shouldn't wait for numpy

    folder = Path(config.run.dir).expanduser()
    if not (folder.is_dir() and is_run(folder) and (folder / "config.yaml").exists()):
        if config.run.recipe == "auto":
            unsized = [*args.overrides, "run.recipe=plain", f"input.name={config.input.name}"]
            plain = load_config(args.config, unsized).flat()
            chosen = _differences(config, {key: value for key, value in plain.items() if not key.startswith("run.")})
            if chosen:
                say(f"for this text, the recipe chose {chosen}")
        return config
    continued = continued_config(args.config, args.overrides, load_config(str(folder / "config.yaml")))
    continued.run.dir = config.run.dir
    if own := _differences(continued, config.flat()):
        say(f"the run in {folder} keeps its own {own}")
    return continued


def _differences(config: "Config", other: dict[str, object]) -> str:
    """As overrides."""
    differing = {key: value for key, value in config.flat().items() if value != other.get(key, value)}
    return " ".join(
        f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in differing.items()
    )


def _print_plan(config: "Config", as_json: bool) -> int:
    """A login node has no GPU, so several devices are taken for GPUs unless the config says otherwise."""
    import torch

    from lmtrain.training import TextDataModule
    from lmtrain.training.placement import placed
    from lmtrain.training.plan import make_plan

    trainer, data = config.trainer, TextDataModule(config)
    is_open = trainer.accelerator == "auto"
    on_gpus = torch.cuda.is_available() or trainer.world > 1 if is_open else trainer.accelerator != "cpu"
    plan = make_plan(placed(config, data.corpus.unigram, on_gpus), data, on_gpus)
    print(json.dumps(plan.to_dict()) if as_json else plan)
    return 0


def run(args: argparse.Namespace) -> int:
    if args.json and not args.dry_run:
        raise InputError("--json prints the plan of --dry-run. A run's metrics are in its metrics.jsonl")
    config = config_of_run(args)
    if args.dry_run:
        return _print_plan(config, args.json)
    from lmtrain.cli.launch import launch, needs_launcher
    from lmtrain.runtime.console import is_first_rank

    if needs_launcher(config.trainer):
        return launch(config.trainer, args.argv)
    preload("lmtrain.training.fit")
    from lmtrain.training.fit import fit

    keep_freed_memory()
    outcome = fit(config)
    if outcome.signal is not None:
        return 128 + outcome.signal
    if is_first_rank():
        print(f"validation {outcome.evaluation}")
        if outcome.evaluation and outcome.evaluation.causal:
            print(f"the unigram model's perplexity is {outcome.unigram_perplexity:,.2f}")
        print(f"saved in {outcome.folder}")
        if (best := outcome.progress.best_step) not in (None, outcome.progress.step):
            score = outcome.progress.best_nll
            is_causal = outcome.evaluation and outcome.evaluation.causal
            shown = f"perplexity {math.exp(score):,.2f}" if is_causal else f"loss {score:.4f}"
            print(f"the folder stands for its best model, of {shown} at step {best:,}")
    return 0
