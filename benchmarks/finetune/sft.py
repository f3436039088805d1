"""TRL's SFTTrainer with LoRA under each loss, on packed rows whose prompts are masked. Needs `trl` and `peft`."""

import resource
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
import trl

import lmtrain
from benchmarks.finetune.texts import WINDOW

_PROMPT_WORDS, _MOST_WORDS = 20, 140  # so that nearly every row fits a window
_HELD_OUT_ROWS = 20


class _FullLogits(trl.SFTTrainer):
    """The model's own loss, which TRL no longer offers. On a CPU it may beat TRL's chunked one."""

    def compute_loss(self, *args: Any, **keywords: Any) -> Any:
        return transformers.Trainer.compute_loss(self, *args, **keywords)


class _Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *args: Any, **keywords: Any) -> None:
        self._start = time.perf_counter()

    def on_step_end(self, *args: Any, **keywords: Any) -> None:
        self.seconds.append(time.perf_counter() - self._start)


def _rows(path: Path) -> list[dict[str, str]]:
    """A paragraph's first words are the prompt for the rest."""
    paragraphs = (line.split()[:_MOST_WORDS] for line in path.read_text(encoding="utf-8").splitlines())
    return [
        {"prompt": " ".join(words[:_PROMPT_WORDS]), "completion": " " + " ".join(words[_PROMPT_WORDS:])}
        for words in paragraphs
        if len(words) > 2 * _PROMPT_WORDS
    ]


@torch.inference_mode()
def _held_out_loss(model: Any, tokenizer: Any, path: Path) -> float:
    """Of the completions, from the full logits in float32."""
    total, count = 0.0, 0
    model = model.float().eval()
    for row in _rows(path)[:_HELD_OUT_ROWS]:
        prompt, completion = tokenizer([row["prompt"], row["completion"] + tokenizer.eos_token]).input_ids
        logits = model(torch.tensor([prompt + completion[:-1]]), logits_to_keep=len(completion)).logits[0]
        total += float(torch.nn.functional.cross_entropy(logits, torch.tensor(completion), reduction="sum"))
        count += len(completion)
    return total / count


def untuned_loss(name: str, parts: dict[str, Path]) -> float:
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    return _held_out_loss(model, transformers.AutoTokenizer.from_pretrained(name), parts["test"])


def by_sft(
    name: str, parts: dict[str, Path], loss: str, seed: int, steps: int, lr: float, bf16: bool
) -> dict[str, float]:
    """`loss` is "logits", TRL's own "chunked", or "sampled". It is meant for a process of its own."""
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    transformers.set_seed(seed)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16 if bf16 else torch.float32)
    tokenizer, clock = transformers.AutoTokenizer.from_pretrained(name), _Clock()
    with tempfile.TemporaryDirectory() as folder:
        settings = trl.SFTConfig(
            folder,
            max_steps=steps,
            learning_rate=lr,
            per_device_train_batch_size=4,
            max_length=WINDOW,
            packing=True,
            activation_checkpointing=False,  # it would slow every side, and hide the loss's share
            use_cpu=True,
            bf16=bf16,
            seed=seed,
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = (_FullLogits if loss == "logits" else trl.SFTTrainer)(
            model,
            settings,
            train_dataset=datasets.Dataset.from_list(_rows(parts["train"])),
            processing_class=tokenizer,
            peft_config=peft.LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32),
            callbacks=[clock],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        if loss == "sampled":
            ids = torch.tensor([index for row in trainer.train_dataset["input_ids"] for index in row])
            lmtrain.use_sampled_loss(trainer.model, counts=ids.bincount())
        start = time.process_time()
        trainer.train()
        busy = time.process_time() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    tuned = trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)  # so that it is scored in float32
    figures = {"seconds": sum(clock.seconds), "median step": statistics.median(clock.seconds), "CPU seconds": busy}
    return figures | {"GB": peak, "held-out loss": _held_out_loss(tuned, tokenizer, parts["test"])}
