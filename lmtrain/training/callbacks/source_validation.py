"""The model that a run starts from competes for its best."""

from lightning.pytorch import Callback, Trainer

from lmtrain.inference.evaluator import evaluate
from lmtrain.runtime.console import say
from lmtrain.training.callbacks.run_folder import RunFolder
from lmtrain.training.module import LanguageModelModule


class SourceValidation(Callback):
    """Validates before the first step. Lightning's own sanity check would log and save nothing."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder

    def on_train_start(self, trainer: Trainer, pl_module: LanguageModelModule) -> None:
        run = pl_module.run
        if run.progress.step or run.progress.scores:
            return
        mode = run.config.data.scoring_mode
        evaluation = evaluate(pl_module.model, pl_module.data.prepared.valid, mode, seen=pl_module.seen)
        scores = evaluation.metrics("val")
        run.progress.record_validation(evaluation.nll, scores)
        self._folder.consider(evaluation.nll, step=0)
        row = scores | {"epoch": 0, "tokens": 0, "seconds": 0.0, "flops": 0.0}
        for logger in trainer.loggers:
            logger.log_metrics(row, step=-1)  # Lightning's 0 is step 1
        say(f"step 0: validation {evaluation}")
