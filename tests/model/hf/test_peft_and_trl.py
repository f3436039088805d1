"""`use_sampled_loss` under the real PEFT and TRL. With every piece drawn, their own losses are the reference."""

import copy

import datasets
import peft
import pytest
import torch
import transformers
import trl
from tiny_hf import ROWS, save_tiny
from torch.utils._python_dispatch import TorchDispatchMode
from toy import toy_text

import lmtrain
from lmtrain.runtime.errors import InputError

RANK, WIDTH = 3, 16
LINES = toy_text(8).splitlines()
COMPLETIONS = [{"prompt": line[:2], "completion": line[2:]} for line in LINES]
CHATS = [
    {"messages": [{"role": "user", "content": line[:2]}, {"role": "assistant", "content": line[2:]}]} for line in LINES
]
TEMPLATE = (
    "{% for turn in messages %}{% if turn.role == 'user' %}{{ turn.content }}:"
    "{% else %}{% generation %}{{ turn.content }}<end>{% endgeneration %}{% endif %}{% endfor %}"
)


def lora(*targets, **options):
    """Both factors start away from zero, so that both have gradients."""
    targets = ["q_proj", *targets]
    return peft.LoraConfig(task_type="CAUSAL_LM", r=RANK, target_modules=targets, init_lora_weights=False, **options)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    found = {family: tmp_path_factory.mktemp(family) for family in ("qwen3", "phi", "gemma2", "mixtral")}
    for family, folder in found.items():
        save_tiny(family, folder)
    return found


@pytest.fixture
def load(folders):
    """qwen3 is tied, phi has a bias, and gemma2 caps its logits."""
    return lambda family="qwen3": transformers.AutoModelForCausalLM.from_pretrained(folders[family]).train()


class LogitWatch(TorchDispatchMode):
    """Sees every tensor, forward and backward. Logits have a score for each piece at several positions."""

    saw_logits = False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and ROWS in result.shape:
            self.saw_logits |= result.numel() // ROWS not in (0, 1, RANK, WIDTH)
        return result


ADAPTERS = {
    "body": ("qwen3", lora),
    "saved head": ("phi", lambda: lora(modules_to_save=["lm_head"])),
    "saved and tied": ("qwen3", lambda: lora(modules_to_save=["embed_tokens", "lm_head"], ensure_weight_tying=True)),
    "lora on the head": ("gemma2", lambda: lora("lm_head", lora_alpha=5)),
    "lora with a bias": ("phi", lambda: lora("lm_head", lora_bias=True)),
    "dora on the head": ("phi", lambda: lora("lm_head", use_dora=True)),
    "trainable tokens": ("qwen3", lambda: lora(trainable_token_indices=[0, 5, 310])),
    "prompt tuning": ("qwen3", lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)),
}


@pytest.mark.parametrize("comes_first", [False, True])
@pytest.mark.parametrize(("family", "adapter"), ADAPTERS.values(), ids=ADAPTERS)
def test_an_adapters_gradients_are_those_of_its_full_logits_at_the_drawn_pieces(load, family, adapter, comes_first):
    base, ids = load(family), torch.randint(ROWS, (3, 9))
    labels = ids.masked_fill(torch.arange(9) < 3, -100)
    if comes_first:
        sampled = lmtrain.use_sampled_loss(base, negatives=64)
    model = peft.get_peft_model(base, adapter())
    if not comes_first:
        sampled = lmtrain.use_sampled_loss(model, negatives=64)
    trained = [param for param in model.parameters() if param.requires_grad]
    torch.manual_seed(2)
    with LogitWatch() as watch:
        loss = model(input_ids=ids, labels=labels).loss
        found = [loss, *torch.autograd.grad(loss, trained)]
    assert not watch.saw_logits
    evaluated = model.eval()(input_ids=ids, labels=labels).loss
    sampled.remove()
    assert evaluated == model(input_ids=ids, labels=labels).loss

    torch.manual_seed(2)
    targets = ids[:, 3:].flatten()
    [drawn], [probs] = sampled._proposal.distinct(targets[None], 64, adds_targets=True)
    with watch:
        logits = model(input_ids=ids).logits[:, -7:-1].flatten(0, 1)
    assert watch.saw_logits
    normaliser = (logits[:, drawn].exp() / (64 * probs).float()).sum(1)
    loss = (normaliser.log() - logits[range(len(targets)), targets]).mean()
    torch.testing.assert_close(found, [loss, *torch.autograd.grad(loss, trained)], rtol=1e-4, atol=1e-5)


@pytest.fixture
def trainer_of(folders):
    def make(model, rows, adapter=None, kind=(trl.SFTTrainer, trl.SFTConfig), **changes):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folders["phi"], chat_template=TEMPLATE)
        settings = {"use_cpu": True, "bf16": False, "max_length": 48, "pad_to_multiple_of": None, "logging_steps": 1}
        settings |= {"max_steps": 1, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
        settings |= {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0}  # so that an update is a gradient
        config = kind[1]("out", save_strategy="no", disable_tqdm=True, **settings | changes)
        data = datasets.Dataset.from_list(rows)
        torch.manual_seed(0)
        return kind[0](
            model, args=config, train_dataset=data, eval_dataset=data, processing_class=tokenizer, peft_config=adapter
        )

    return make


JOBS = {
    "masked prompts": ("gemma2", COMPLETIONS, lora, {}),
    "packed, with a saved head": ("phi", COMPLETIONS, lambda: lora(modules_to_save=["lm_head"]), {"packing": True}),
    "chats without padding": (
        "qwen3",
        CHATS,
        lora,
        {"assistant_only_loss": True, "padding_free": True, "max_length": None},
    ),
    "experts, weighted tokens": ("mixtral", COMPLETIONS, lambda: None, {"loss_type": "dft", "router_aux_loss_coef": 1}),
}


@pytest.mark.parametrize(("family", "rows", "adapter", "changes"), JOBS.values(), ids=JOBS)
def test_with_every_piece_drawn_sft_updates_and_logs_as_it_does_alone(load, trainer_of, family, rows, adapter, changes):
    alone, sampled = (trainer_of(load(family), rows, adapter(), **changes) for _ in range(2))
    before = copy.deepcopy(alone.model.state_dict())
    lmtrain.use_sampled_loss(sampled.model, negatives=ROWS)
    alone.train()
    sampled.train()
    assert any((alone.model.state_dict()[name] - value).abs().max() > 1e-4 for name, value in before.items())
    torch.testing.assert_close(sampled.model.state_dict(), alone.model.state_dict(), rtol=1e-5, atol=2e-6)
    assert sampled.state.log_history[0] == pytest.approx(alone.state.log_history[0], rel=1e-4)


@pytest.mark.parametrize("has_adapter", [False, True])
def test_sft_makes_no_logits_in_training_and_evaluates_exactly(load, trainer_of, has_adapter):
    model = load("phi")
    sampled = lmtrain.use_sampled_loss(model, negatives=64)
    adapter = lora(modules_to_save=["lm_head"]) if has_adapter else None
    trainer = trainer_of(model, COMPLETIONS, adapter, packing=True, bf16=True, learning_rate=0.1)
    before = trainer.evaluate()["eval_loss"]
    with LogitWatch() as watch:
        trainer.train()
    assert not watch.saw_logits
    after = trainer.evaluate()["eval_loss"]
    sampled.remove()
    assert after == trainer.evaluate()["eval_loss"] < before
    with watch:
        trainer.train()
    assert watch.saw_logits


def test_what_trl_logs_is_near_the_exact_values(load):
    model, ids = load("phi"), torch.randint(ROWS, (3, 9))
    trl.trainer.utils.add_fused_lm_head(model, outputs=("log_probs", "entropy", "mean_logits"))
    lmtrain.use_sampled_loss(model, negatives=128)
    with torch.no_grad():  # as for a reference's log-probabilities
        exact = model(input_ids=ids, labels=ids, fused_lm_head=True)
        torch.testing.assert_close(exact.loss, model.eval()(input_ids=ids, labels=ids).loss)
    draws = [model.train()(input_ids=ids, labels=ids, fused_lm_head=True) for _ in range(30)]
    for name in ("log_probs", "entropy", "mean_logits"):
        torch.testing.assert_close(sum(draw[name] for draw in draws) / 30, exact[name], rtol=0, atol=0.1)


PREFERENCES = [{"prompt": line[:2], "chosen": line[2:], "rejected": line[:1:-1]} for line in LINES]


@pytest.mark.parametrize(
    ("rows", "changes", "cause"),
    [
        (COMPLETIONS, {"label_smoothing_factor": 0.1}, "label smoothing"),
        (PREFERENCES, {"kind": (trl.DPOTrainer, trl.DPOConfig)}, "as DPO"),
    ],
)
def test_losses_that_need_the_whole_softmax_are_refused_before_an_update(load, trainer_of, rows, changes, cause):
    trainer = trainer_of(load(), rows, lora(), **changes)
    lmtrain.use_sampled_loss(trainer.model, negatives=64)
    before = copy.deepcopy(trainer.model.state_dict())
    with pytest.raises(InputError, match=cause):
        trainer.train()
    torch.testing.assert_close(trainer.model.state_dict(), before, rtol=0, atol=0)
