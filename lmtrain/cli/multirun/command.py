"""Checking a grid, training the trials that no other job has, and ending with `compare`'s table."""

import argparse
import json
import os
import re
import shlex
import signal
from contextlib import nullcontext
from typing import TYPE_CHECKING

from lmtrain.cli.dispatch import main
from lmtrain.cli.multirun.grid import naming_errors, read_trials
from lmtrain.cli.multirun.trial import RECORD_FILE, Trial
from lmtrain.cli.processes.children import Children, Ending
from lmtrain.config.loader import requested_config
from lmtrain.runtime.console import say
from lmtrain.runtime.errors import InputError

if TYPE_CHECKING:
    from lmtrain.training.plan import Plan

# A trial's ranks are processes of their own, so the grid learns these two things from what they print.
_ERROR = re.compile(r"lmtrain: error: (.*)")
_SAVED_ON_SIGNAL = re.compile(r"stopped by SIG\w+ and saved")


def run_grid(args: argparse.Namespace) -> int:
    trials = read_trials(args.config, args.overrides)
    if args.dry_run:
        return _print_plans(trials, args.json)
    _require_one_node(trials)
    unfinished = [trial for trial in trials if trial.state() == "unfinished"]
    failures: dict[str, str] = {}
    with Children("lmtrain.training.fit") as children:
        say(f"the grid has {len(trials)} trial(s), with {len(unfinished)} left to train")
        ending = children.run(_check, unfinished) if unfinished else Ending(0, "")
        if ending.status and not children.signal:
            return ending.status
        # A trial that another job had may be free by the end of a pass, if that job was killed.
        while endings := _train_free_trials(args.config, trials, children, failures):
            ending = endings[-1]
        if children.signal:
            return _stop(children.signal, ending)
    return _report(trials, failures)


def _require_one_node(trials: list[Trial]) -> None:
    if "WORLD_SIZE" in os.environ or any(requested_config(trial.request).trainer.num_nodes > 1 for trial in trials):
        raise InputError(
            "--multirun starts each trial's trainer.devices ranks itself, on one node. Run it without srun, torchrun "
            "or trainer.num_nodes, and start more copies to use more nodes. --dry-run prints each trial's own keys"
        )


def _checked_plan(trial: Trial) -> "Plan":
    from lmtrain.training.fit import dry_run
    from lmtrain.training.plan import make_plan, require_room

    with naming_errors(trial.name):
        decided, hardware = dry_run(trial.request)
        plan = make_plan(decided, hardware.is_gpu)
        if not decided.is_complete:
            require_room(plan, decided.config, hardware)
    return plan


def _check(trials: list[Trial]) -> int:
    """Refuses all that `fit` would, and fills the cache. It makes no folder, so that a mistake leaves none."""
    for trial in trials:
        with trial.claim() if trial.folder.is_dir() else nullcontext(True) as is_free:
            if is_free:
                _checked_plan(trial)
    return 0


def _print_plans(trials: list[Trial], as_json: bool) -> int:
    plans = [(trial, _checked_plan(trial)) for trial in trials]
    if as_json:
        entries = [
            {"folder": str(trial.folder), "overrides": trial.overrides, "state": trial.state()} | plan.to_dict()
            for trial, plan in plans
        ]
        print(json.dumps({"trials": entries}))
        return 0
    for trial, plan in plans:
        print(f"{trial.folder} ({trial.state()})\n{'keys':<11} {shlex.join(trial.overrides)}\n{plan}\n")
    disk = sum(plan.disk_bytes for _, plan in plans)
    print(f"{len(trials)} trial(s), which take up to {disk / 1e9:,.2f} GB of disk")
    return 0


def _train_free_trials(
    source: str | None, trials: list[Trial], children: Children, failures: dict[str, str]
) -> list[Ending]:
    """One pass over the grid. `failures` gains the errors other than divergence, which the next command tries again."""
    endings = []
    for number, trial in enumerate(trials, 1):
        if children.signal or trial.name in failures or trial.state() != "unfinished":
            continue
        with trial.claim() as is_free:
            if not is_free or trial.state() != "unfinished":
                continue
            say(f"trial {number} of {len(trials)}: {trial.name}")
            trial.record("unfinished")
            ending = children.run(_fit, [*([f"--config={source}"] if source else []), *trial.overrides])
            endings.append(ending)
            error = [f"it ended with status {ending.status}", *_ERROR.findall(ending.output)][-1]
            if ending.status == 0:
                trial.record("finished")
            elif ending.status == 1 and trial.has_diverged():
                trial.record("diverged", error)
            else:
                failures[trial.name] = error
    return endings


def _fit(arguments: list[str]) -> int:
    for name in ("WANDB_RUN_ID", "WANDB_SWEEP_ID"):  # or all trials would be one W&B run
        os.environ.pop(name, None)
    return main(["fit", *arguments])


def _stop(number: int, last: Ending) -> int:
    say(f"the grid was stopped by {signal.Signals(number).name}. The same command continues")
    if "SLURM_JOB_ID" in os.environ and not _SAVED_ON_SIGNAL.search(last.output):  # a trial that saves also requeues
        from lmtrain.training.callbacks.preemption import requeue

        requeue(number)
    return 128 + number


def _report(trials: list[Trial], failures: dict[str, str]) -> int:
    """The table waits for the last trial, and holds only finished ones."""
    finished = []
    problems = []
    running = 0
    for trial in trials:
        state = trial.state()
        if state == "finished":
            finished.append(str(trial.folder))
        elif state == "diverged":
            retry = f"To try it again, delete {trial.folder / RECORD_FILE}"
            problems.append(f"{trial.name} diverged: {trial.divergence()}. {retry}")
        elif trial.name in failures:
            problems.append(f"{trial.name} failed: {failures[trial.name]}. The same command tries it again")
        else:
            running += 1
    status = 0
    if running:
        say(f"other jobs are training the last {running} trial(s). For the table, run this command again after them")
    elif finished:
        status = main(["compare", "--", *finished])
    if problems:
        say(f"{len(problems)} of {len(trials)} trials have no result, so the table and its means leave them out:")
        say("\n".join(f"  {problem}" for problem in problems))
    return status or int(bool(problems))
