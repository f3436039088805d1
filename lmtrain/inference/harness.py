"""Any lmtrain model as an `LM` of lm-evaluation-harness, and running the harness's tasks on it."""

import difflib
import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from itertools import groupby
from pathlib import Path
from typing import Any
from unittest.mock import patch

import datasets
from lm_eval import simple_evaluate
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.tasks import TaskManager

from lmtrain.data.vocabulary.spelled import SpelledSizeCounter
from lmtrain.inference.ensemble import open_scorer
from lmtrain.inference.evaluation import spelling_cost
from lmtrain.inference.network import Network
from lmtrain.inference.prompting.generation import Decoding, added_text, generate
from lmtrain.inference.prompting.likelihood import BLOCK, loglikelihoods
from lmtrain.inference.scorer import Likelihood, Scorer
from lmtrain.runtime.console import progress
from lmtrain.runtime.errors import InputError


class HarnessModel(LM):
    def __init__(
        self, pretrained: str | Scorer, device: str | None = None, batch_size: Any = None, max_batch_size: Any = None
    ) -> None:
        """`pretrained` is what `lmtrain.load` opens. The harness's batch sizes go unused: batches are cut by tokens."""
        super().__init__()
        self._scorer = scorer = open_scorer(pretrained, device) if isinstance(pretrained, str) else pretrained
        scorer.require_causal()
        # A transformer gets the harness's windows, so that its figures compare with published ones. Copying, like a
        # recurrent state, reaches past any window.
        self._window = scorer.model.encoder.window if isinstance(scorer, Network) and not scorer.model.pointer else None

    def loglikelihood(self, requests: list[Instance]) -> list[Likelihood]:
        results = []
        for block in _blocks(requests, BLOCK):
            contexts, continuations = zip(*block, strict=True)
            results += loglikelihoods(self._scorer, contexts, continuations, self._window)
        return results

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        """As in `eval`'s bits per byte, a character that the vocabulary drops or changes costs 8 bits a byte."""
        counter = SpelledSizeCounter(self._scorer.vocabulary)
        results = []
        for block in _blocks(requests, 32):
            texts = [text for (text,) in block]
            scores = loglikelihoods(self._scorer, [""] * len(texts), texts, self._window)
            for text, score in zip(texts, scores, strict=True):
                lost_before = counter.size.lost_bytes
                counter.add(text.split("\n"))
                results.append(score.log_prob - spelling_cost(counter.size.lost_bytes - lost_before, words=0))
        return results

    def generate_until(self, requests: list[Instance]) -> list[str]:
        results = list[str]()
        for block in _blocks(requests, 256):
            for options, alike in groupby(block, key=lambda arguments: arguments[1]):
                prompts = [prompt for prompt, _ in alike]
                seeds = [random.getrandbits(63) for _ in prompts]  # the harness seeds this generator
                results += map(added_text, prompts, generate(self._scorer, prompts, self._decoding(options), seeds))
        return results

    def _decoding(self, options: dict[str, Any]) -> Decoding:
        given = normalize_gen_kwargs(options)
        return Decoding(
            max_tokens=given["max_gen_toks"],
            temperature=given.get("temperature", 1.0) if given["do_sample"] else 0.0,
            top_k=given.get("top_k") or None,
            top_p=given.get("top_p", 1.0),
            multiline=not self._scorer.keeps_newlines(),  # otherwise <eos> ends a document
            stop=list(filter(None, given["until"])),
        )


def _blocks(requests: list[Instance], size: int) -> Iterator[list[Any]]:
    """The requests' arguments, with a display of the progress."""
    with progress("evaluating", len(requests)) as update:
        for first in range(0, len(requests), size):
            update(first, f"{first:,} of {len(requests):,} requests")
            yield [request.args for request in requests[first : first + size]]


class _Tasks(TaskManager):
    def load(self, task_list: Any) -> Any:
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # or reading a local file would call a server
        try:
            loaded = super().load(task_list)
        except Exception as error:  # from the Hub, a data file, a template or a task's own code
            raise InputError(f"cannot load {', '.join(task_list)}: {type(error).__name__}: {error}") from error
        for name, task in loaded["tasks"].items():
            if getattr(task, "UNSAFE_CODE", False):
                raise InputError(f"the task {name} would run the code that the model writes, which lmtrain never does")
            if getattr(task, "MULTIMODAL", False):
                raise InputError(f"the task {name} needs a model that reads images or sound")
        return loaded


def find_tasks(names: Sequence[str], folder: str | None) -> TaskManager:
    """An index that has all of `names`. The harness's own tasks take seconds to list, so they come second."""
    if folder is not None and not Path(folder).is_dir():
        raise InputError(f"--include-path: there is no folder at {folder}")
    tasks = _Tasks(include_path=folder, include_defaults=False)
    if not set(names) <= set(tasks.all_subtasks):
        tasks = _Tasks(include_path=folder)
    for name in names:
        if name not in tasks.all_tasks:
            close = difflib.get_close_matches(name, tasks.all_tasks, n=1)
            hint = f"Did you mean '{close[0]}'? " if close else ""
            raise InputError(
                f"unknown task '{name}'. {hint}`lm-eval ls tasks` lists them, and --include-path adds yours"
            )
    return tasks


def run_tasks(model: LM, names: Sequence[str], tasks: TaskManager, **options: Any) -> dict[str, Any]:
    """The harness's results. `options` are those of its `simple_evaluate`."""
    # It prints some of its progress. It also asks git for a commit, which prints "fatal" outside a repository.
    with redirect_stdout(sys.stderr), patch("lm_eval.evaluator.get_git_commit_hash", lambda: None, create=True):
        return simple_evaluate(model, tasks=list(names), task_manager=tasks, **options)
