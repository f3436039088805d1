import runpy
import sys

import pytest
import torch
import transformers
from tiny_hf import FAMILIES, NO_DROPOUT, ROWS, save_tiny
from toy import ROOT, gradients

import lmtrain


@pytest.mark.parametrize("family", FAMILIES)
def test_with_every_piece_drawn_it_is_the_models_own_loss(family):
    model, ids = save_tiny(family, **NO_DROPOUT).train(), torch.randint(ROWS, (3, 9))
    labels, names = ids.masked_fill(ids % 4 == 0, -100), list(model.state_dict())

    def loss_and_gradients():
        loss = model(input_ids=ids, labels=labels, num_items_in_batch=40).loss
        return [loss, *gradients(loss, model)]

    expected = loss_and_gradients()
    lmtrain.use_sampled_loss(model, negatives=ROWS)
    torch.testing.assert_close(loss_and_gradients(), expected, rtol=1e-4, atol=1e-5)
    assert list(model.state_dict()) == names


def test_only_training_with_labels_goes_without_logits():
    model, ids = save_tiny("llama").train(), torch.randint(ROWS, (3, 9))
    exact, handle = (
        model(input_ids=ids, labels=ids),
        lmtrain.use_sampled_loss(model, ids.flatten().bincount(), negatives=64),
    )
    sampled = [model(input_ids=ids, labels=ids) for _ in range(50)]
    assert not sampled[0].logits.numel() and sampled[0].loss != sampled[1].loss
    assert sum(each.loss.item() for each in sampled) / 50 == pytest.approx(exact.loss.item(), rel=0.02)
    assert torch.equal(model(input_ids=ids).logits, exact.logits)
    assert model.eval()(input_ids=ids, labels=ids).loss == exact.loss
    handle.remove()
    assert model.train()(input_ids=ids, labels=ids).loss == exact.loss


def test_the_trainer_example_lowers_the_loss(texts, monkeypatch, capsys):
    save_tiny()
    monkeypatch.setattr(sys, "argv", ["", "tiny", "train.txt", "tuned", "--seq-len", "32", "--lr", "0.01"])
    runpy.run_path(str(ROOT / "examples/hf_trainer.py"), run_name="__main__")
    before, after = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines() if "perplexity" in line)
    assert after < before / 2
    assert transformers.AutoModelForCausalLM.from_pretrained("tuned").lm_head.out_features == ROWS
