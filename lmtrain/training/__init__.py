"""lmtrain as Lightning parts, which work under any Trainer. `lmtrain fit` only assembles them."""

from lmtrain.training.checkpoint_io import AtomicCheckpointIO
from lmtrain.training.datamodule import TextDataModule
from lmtrain.training.jsonl_logger import JsonlLogger
from lmtrain.training.module import LanguageModelModule
from lmtrain.training.preemption import Preempted, Preemption
from lmtrain.training.reporting import ProgressReport, Throughput
from lmtrain.training.run_folder import RunFolder
from lmtrain.training.strategy import RepeatableDDPStrategy
from lmtrain.training.wandb_logger import WandbLogger

__all__ = [
    "AtomicCheckpointIO",
    "JsonlLogger",
    "LanguageModelModule",
    "Preempted",
    "Preemption",
    "ProgressReport",
    "RepeatableDDPStrategy",
    "RunFolder",
    "TextDataModule",
    "Throughput",
    "WandbLogger",
]
