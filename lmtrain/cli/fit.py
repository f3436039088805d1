"""`lmtrain fit`."""

import argparse
import math
import os

from lmtrain.cli.arguments import Commands, add_config, read_config
from lmtrain.cli.launch import preload


def add_parser(commands: Commands) -> None:
    summary = "train a model; the same command again resumes it"
    parser = commands.add_parser("fit", help=summary, description=summary)
    add_config(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    config = read_config(args)
    if os.environ.get("WANDB_SWEEP_ID") and (trial := os.environ.get("WANDB_RUN_ID")):
        config.run.dir = os.path.join(config.run.dir, trial)
    from lmtrain.cli.launch import launch, needs_launcher
    from lmtrain.runtime.console import is_first_rank

    if needs_launcher(config.trainer):
        return launch(config.trainer, args.argv)
    preload("lmtrain.training.fit")
    from lmtrain.training.fit import fit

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
