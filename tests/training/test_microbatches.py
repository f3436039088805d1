"""With dropout off, `trainer.microbatch_size` changes only rounding."""

import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.plugins.precision import MixedPrecision
from on_ranks import on_ranks
from toy import TINY, assert_same_run, metrics

from lmtrain import load_config
from lmtrain.training import LanguageModelModule, TextDataModule

# A larger eps, since Adam turns a gradient that is only rounding error into a full step.
BASE = ["trainer.max_steps=6", "trainer.log_every_steps=1", "optim.eps=1e-4", "optim.clip=0.3"]
STATEFUL = ["input.name=features", "head.copy_window=12", "data.batch_size=5", "trainer.accumulate_grad_batches=2"]
SAMPLED = ["head.name=distributed_importance", "head.negatives=8"]


def assert_same_history(a, b):
    assert_same_run(a, b, rtol=1e-3, atol=2e-5)
    assert metrics(a, "tokens") == metrics(b, "tokens")
    for name in ("train/loss", "train/grad_norm"):
        assert metrics(a, name) == pytest.approx(metrics(b, name), rel=1e-4)


@pytest.mark.parametrize(
    "keys", [STATEFUL, [*SAMPLED, "data.mode=sentences", "encoder.name=transformer", "encoder.layers=1"]], ids=" ".join
)
def test_a_run_may_change_its_microbatches(fit, keys):
    fit(*BASE, *keys, "run.dir=whole")
    for steps, size in ((2, 2), (3, "null"), (6, 1)):
        fit(*BASE, *keys, f"trainer.max_steps={steps}", f"trainer.microbatch_size={size}")
    assert_same_history("whole", "run")


def test_ranks_with_unequal_shares_take_part_in_every_microbatch(fit):
    cases = {
        "tables": [*STATEFUL, *SAMPLED, "trainer.shard_embeddings=true"],
        "encoder": ["encoder.name=transformer", "encoder.layers=1", "trainer.shard_encoder=true", "data.batch_size=3"],
    }
    for name, keys in cases.items():
        fit(*BASE, *keys, f"run.dir=whole-{name}")
    split = ["fit", *TINY, *BASE, "trainer.microbatch_size=1"]
    on_ranks(2, [[*split, *keys, f"run.dir={name}"] for name, keys in cases.items()])
    for name in cases:
        assert_same_history(f"whole-{name}", name)


def test_a_run_with_dropout_resumes_bit_identically(fit):
    keys = [*BASE, *STATEFUL, "encoder.dropout=0.3", "trainer.microbatch_size=2"]
    fit(*keys, "run.dir=unbroken")
    fit(*keys, "trainer.max_steps=3")
    fit(*keys)
    assert_same_run("run", "unbroken")


class Penalised(LanguageModelModule):
    def training_step(self, item, batch_idx):
        return super().training_step(item, batch_idx) + sum(
            each.square().sum() for each in self.model.encoder.parameters()
        )


def test_a_users_trainer_scales_the_loss_and_counts_a_penalty_once(texts):
    def first_step(size):
        """(the encoder's gradients, the sequences of each of its calls)"""
        config = load_config(None, [*TINY, f"trainer.microbatch_size={size}"])
        data = TextDataModule(config)
        module = Penalised(config, data)
        encoder, inputs, found = module.model.encoder, [], []
        encoder.register_forward_pre_hook(lambda _, args: inputs.append(len(args[0])))
        watch = LambdaCallback(
            on_before_optimizer_step=lambda *_: found.extend(p.grad.clone() for p in encoder.parameters())
        )
        scaling = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64))
        scaling.forward_context = torch.enable_grad  # stays in float32
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "limit_val_batches": 0}
        Trainer(**quiet, accelerator="cpu", max_steps=1, plugins=[scaling], callbacks=[watch]).fit(
            module, datamodule=data
        )
        return found, inputs

    whole, _ = first_step("null")
    split, sequences = first_step(4)
    assert sequences == [3, 3]
    torch.testing.assert_close(split, whole)
