"""What a run will need, found without allocating its model: steps, parameters, memory and disk.

Weights, moments and checkpoints are counted. Activations are estimated from what each component declares.
"""

import math
import re
import shutil
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lmtrain.config.recipe import Hardware
from lmtrain.config.schema import Config
from lmtrain.heads.kernels.softmax import logits_held
from lmtrain.heads.maxent import MaxentTable
from lmtrain.inference.evaluator import BATCH_SIZE, SEGMENT, TOKENS_AT_ONCE
from lmtrain.model.contracts import check_components, user_components
from lmtrain.model.exportable import export_obstacle
from lmtrain.model.language_model import LanguageModel, build_model
from lmtrain.model.parameters import parameters_by_part
from lmtrain.runtime import ranks
from lmtrain.runtime.console import say
from lmtrain.runtime.errors import InputError
from lmtrain.runtime.meta_init import meta_init
from lmtrain.sparse.table import Table
from lmtrain.storage.checkpoint import Checkpoint
from lmtrain.storage.run import run_files
from lmtrain.training.deciding import DecidedRun
from lmtrain.training.initial_model import empty_model, new_model
from lmtrain.training.loading.datamodule import TextDataModule
from lmtrain.training.loading.text import open_initial_model
from lmtrain.training.optimization.optimizer import RunOptimizer
from lmtrain.training.ranks.placement import placed
from lmtrain.training.refusals import check_model
from lmtrain.training.step.precision import precision_for

_FLOAT = 4  # bytes
_CUDA_CONTEXT_BYTES = 800_000_000
_FIRST_STEP_BYTES = 50_000_000  # of libraries and kernels that a process loads only once it trains
_COUNTED = ("weights", "optimizer", "gradients")


@dataclass
class Plan:
    device: str
    ranks: int
    tokens: int  # in the training text, or in a stream's sample
    vocabulary: int
    steps: int | None  # unknown for epochs over a long stream
    parameters: int
    parameters_by_part: dict[str, int]
    sharded: list[str]
    memory: dict[str, int]  # bytes on each rank's device
    bytes_while_saving: int  # more, in each rank's host memory
    checkpoint_bytes: int
    disk_bytes: int  # once the run keeps all the checkpoints that it may
    least_disk_bytes: int  # for those that it is sure to write
    export_obstacle: str | None  # what keeps the model from `export --format transformers`

    @property
    def bytes_per_rank(self) -> int:
        return sum(self.memory.values())

    @property
    def export(self) -> str:
        if self.export_obstacle:
            return f"the model won't export to transformers: {self.export_obstacle}"
        return "the model will export to transformers"

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"bytes_per_rank": self.bytes_per_rank}

    def __str__(self) -> str:
        parts = ", ".join(f"{part} {count / 1e6:,.1f}M" for part, count in self.parameters_by_part.items())
        uses = ", ".join(f"{use} {_shown(size)}" for use, size in self.memory.items() if size)
        sharding = f", sharding the {' and '.join(self.sharded)}" if self.sharded else ""
        lines = {
            "devices": f"{self.ranks} {self.device}{sharding}",
            "text": f"{self.tokens:,} tokens, from a vocabulary of {self.vocabulary:,}",
            "steps": f"{self.steps:,}" if self.steps else "unknown, since the stream is longer than its sample",
            "parameters": f"{self.parameters / 1e6:,.1f}M: {parts}",
            "memory": f"{_shown(self.bytes_per_rank)} for each rank: {uses}",
            "checkpoint": f"{_shown(self.checkpoint_bytes)}",
            "disk": f"{_shown(self.disk_bytes)}, for the latest checkpoints, the best, and one being written",
            "export": self.export,
        }
        if self.bytes_while_saving:
            lines["checkpoint"] += (
                f", saved from a copy of up to {_shown(self.bytes_while_saving)} in a rank's host memory"
            )
        return "\n".join(f"{name:<11} {line}" for name, line in lines.items())


def _shown(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.0f} MB"


def outline_model(config: Config, data: TextDataModule, saved: Checkpoint | None = None) -> LanguageModel:
    """With its weights on the `meta` device. What its components learn from the text is cached on the way."""

    if saved is None and (source := open_initial_model(config)):  # its tree and its sizes are in the source's tensors
        return new_model(config.architecture, config.run, replace(data.corpus, report=lambda message: None), source)

    def build() -> LanguageModel:
        with torch.random.fork_rng(devices=[]):
            architecture = config.architecture
            return empty_model(architecture, saved, data.corpus) if saved else build_model(architecture, data.corpus)

    try:
        with meta_init():
            return build()
    except (RuntimeError, TypeError) as error:
        say(f"a component needs its values while it is built, so the model is sized by building it ({error})")
        return build()


def make_plan(run: DecidedRun, on_gpus: bool) -> Plan:
    data = run.data
    steps = run.schedule.steps
    config = placed(run.config, data.corpus.unigram, on_gpus)
    world = config.trainer.world
    model = outline_model(config, data, run.checkpoint)
    check_model(model, config)
    if ranks.place() == ranks.ALONE:  # several ranks check in the module, together, since a component may communicate
        device = torch.device("cuda" if on_gpus and torch.cuda.is_available() else "cpu")
        check_components(model, config.architecture, data.corpus, device, user_components(config.architecture))
    params: dict[Tensor, str] = {param: name.partition(".")[0] for name, param in model.named_parameters()}
    sharded = _sharded(model, config)
    moments = RunOptimizer(model, config.optim, 1).moment_sizes()

    def on_a_rank(sizes: dict[Tensor, int]) -> int:
        return sum(_FLOAT * size // (world if param in sharded else 1) for param, size in sizes.items())

    weights = {param: param.numel() for param in params}
    buffers = sum(buffer.numel() * buffer.element_size() for buffer in model.buffers())
    memory = {
        "weights": on_a_rank(weights) + buffers,
        "optimizer": on_a_rank(moments),
        "gradients": on_a_rank(_gradient_sizes(model, config, sharded, on_gpus)),
        "activations": _activation_bytes(model, config, len(data.prepared.valid), on_gpus),
        "libraries": _CUDA_CONTEXT_BYTES if on_gpus else _resident_bytes() + _FIRST_STEP_BYTES,
    }
    if not on_gpus:  # measured: the heap keeps room for a second set of the encoder's gradients
        trained = (param for param in model.encoder.parameters() if param.requires_grad)
        memory["heap"] = on_a_rank({param: param.numel() for param in trained})
    if sharded & set(model.encoder.parameters()):
        memory["gathered weights"] = _gathered_bytes(model, on_gpus)
    names = dict(model.named_parameters(remove_duplicate=False))
    others = sum(tensor.nbytes for name, tensor in model.state_dict().items() if name not in names)
    checkpoint = _FLOAT * (sum(weights.values()) + sum(moments.values())) + others + _facts_bytes(model, config, data)
    saves = _sure_saves(config, steps, data.batches_per_epoch)
    copy = memory["weights"] + memory["optimizer"] if config.checkpoint.background else 0
    if saves > 1 and not on_gpus:
        memory["a checkpoint's copy"] = copy
        copy = 0
    by_part = parameters_by_part(model)
    return Plan(
        "GPU(s)" if on_gpus else "CPU process(es)",
        world,
        len(data.prepared.train),
        len(data.prepared.vocabulary),
        steps,
        sum(by_part.values()),
        by_part,
        sorted({params[param].replace("embedding", "input") for param in sharded}),
        memory,
        copy,
        checkpoint,
        (config.checkpoint.keep + 2) * checkpoint,
        min(saves, config.checkpoint.keep + 1) * checkpoint,
        export_obstacle(config.architecture),
    )


def _sharded(model: LanguageModel, config: Config) -> set[Tensor]:
    if config.trainer.world == 1:
        return set()
    parts = [part for part in model.modules() if isinstance(part, Table) and part.asks_for_sharding]
    if config.trainer.shard_encoder:
        parts.append(model.encoder)  # type: ignore[arg-type]
    return {param for part in parts for param in part.parameters()}


def _gathered_bytes(model: LanguageModel, on_gpus: bool) -> int:
    """Two blocks of a sharded encoder, and their gradients. A CPU rank also keeps the memory in which it built all."""
    blocks = [sum(param.nbytes for param in block.parameters()) for block in model.encoder.blocks_to_shard()]
    return 4 * max(blocks, default=0) + (0 if on_gpus else sum(blocks))


def _gradient_sizes(model: LanguageModel, config: Config, sharded: set[Tensor], on_gpus: bool) -> dict[Tensor, int]:
    """On a CPU, a sparse gradient has only the touched rows. DDP's buckets hold a dense one a second time."""
    sizes: dict[Tensor, int] = {param: param.numel() * param.requires_grad for param in model.parameters()}
    if config.trainer.world > 1:
        sizes |= {param: 2 * sizes[param] for param in model.encoder.parameters() if param not in sharded}
    if on_gpus:
        return sizes
    tokens = config.data.batch_size * config.data.seq_len * config.trainer.accumulate_grad_batches
    is_dense_head = not (model.head.rows_per_word and config.head_options.sparse)
    dense = set(model.head.parameters()) if is_dense_head else set()
    for part, rows_per_word in ((model.embedding, 1), (model.head, model.head.rows_per_word)):
        tables = (each for each in part.modules() if isinstance(each, Table | MaxentTable))
        for param in {param for table in tables for param in table.parameters()} - dense:
            sizes[param] = min(sizes[param], tokens * rows_per_word * param.shape[1:].numel())
    return sizes


def _activation_bytes(model: LanguageModel, config: Config, valid_tokens: int, on_gpus: bool) -> int:
    """Of a training batch or of a chunk of validation, whichever takes more."""
    sequences = -(-config.data.batch_size // config.trainer.world)
    tokens = min(sequences, config.trainer.microbatch_size or sequences) * config.data.seq_len
    device = torch.device("cuda" if on_gpus else "cpu")
    wanted = config.trainer.precision
    is_mixed = not wanted.startswith("32") if on_gpus else precision_for(wanted, device).endswith("mixed")
    encoder = model.encoder
    window = config.head.copy_window
    training = tokens * (encoder.floats_per_token(config.data.seq_len, on_gpus) * (0.7 if is_mixed else 1))
    training += tokens * (8 * encoder.dim + 2 * window)
    training += 2 * min(tokens * model.head.rows_per_token(), logits_held(len(model.head.counts), encoder.dim, device))
    at_once = TOKENS_AT_ONCE * min(1, math.ceil(valid_tokens / SEGMENT / config.trainer.world) / BATCH_SIZE)
    validation = at_once * (8 * encoder.dim + 10 * window + encoder.floats_per_token(0, on_gpus) / 4)
    return int(_FLOAT * max(training, validation))


def _facts_bytes(model: LanguageModel, config: Config, data: TextDataModule) -> int:
    """What a checkpoint holds beside tensors of the model: the vocabulary, the text's record and the carried keys."""
    keys = config.data.batch_size * model.pointer.size * (_FLOAT * model.pointer.width + 8) if model.pointer else 0
    return len(data.prepared.vocabulary.to_json()) + sum(len(each.to_text()) for each in data.prepared.learned) + keys


def _sure_saves(config: Config, steps: int | None, batches_per_epoch: int | None) -> int:
    """How many checkpoints the run writes however fast it is. The first validation is always the best so far."""
    if config.trainer.max_time or config.trainer.patience:
        return 1
    per_epoch = (batches_per_epoch or math.inf) / config.trainer.accumulate_grad_batches
    validates_early = (config.trainer.val_every_steps or per_epoch) + 1 <= (steps or 0)
    by_steps = math.ceil((steps or 1) / config.checkpoint.every_steps) if config.checkpoint.every_steps else 1
    return max(1 + validates_early, by_steps)


def _resident_bytes() -> int:
    """Of this process, which has imported what a run imports."""
    status = Path("/proc/self/status")
    return 1024 * int(re.findall(r"VmRSS:\s*(\d+)", status.read_text())[0]) if status.exists() else 600_000_000


def require_room(plan: Plan, config: Config, hardware: Hardware) -> None:
    """Refuses only what is sure not to fit, and so counts none of the estimates."""
    needed = sum(size for use, size in plan.memory.items() if use in _COUNTED)
    if needed > hardware.memory and (torch.cuda.is_available() or not hardware.is_gpu):
        whose = "its GPU" if hardware.is_gpu else "its share of this machine"
        raise InputError(
            f"a rank needs {_shown(needed)} for weights, gradients and the optimizer, but {whose} has "
            f"{_shown(hardware.memory)}. {_advice(plan, config)} `lmtrain fit --dry-run` shows the sizes"
        )
    folder = Path(config.run.dir).expanduser().absolute()
    files = (file for path in run_files(folder) for file in (path, *path.glob("*")) if not file.is_symlink())
    own = sum(file.stat().st_size for file in files)
    free = own + shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
    if plan.least_disk_bytes > free:
        raise InputError(
            f"checkpoints of {_shown(plan.checkpoint_bytes)} need {_shown(plan.least_disk_bytes)}, but the disk of "
            f"{folder} has {_shown(free)}. Choose another run.dir, or lower checkpoint.keep. {_advice(plan, config)}"
        )


def _advice(plan: Plan, config: Config) -> str:
    largest = max(plan.parameters_by_part, key=plan.parameters_by_part.__getitem__)
    flat = config.flat()
    sizes = {
        "input": ["input.ngram_rows", "vocab.max_size", "encoder.projection"],
        "head": ["head.maxent_size", "vocab.max_size", "encoder.projection"],
    }.get(largest, ["encoder.layers"])
    keys = ", ".join(key for key in (*sizes, "encoder.dim") if key in flat)
    spread = {"input": "shard_embeddings", "head": "shard_head"}.get(largest, "shard_encoder")
    return (
        f"Most parameters are in the {largest}. Lower {keys or 'its size'}, or set optim.rowwise=true optim.beta1=0. "
        f"With more trainer.devices, trainer.{spread}=true spreads them."
    )
