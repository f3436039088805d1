import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
import transformers
from tiny_hf import ARGS, edit_json, save_tiny
from toy import run_process

pytestmark = pytest.mark.usefixtures("texts")


def refusal(cli, *keys):
    message = cli("fit", *ARGS, *keys, status=2).err.splitlines()[-1]
    assert not Path("run").exists()
    return message


class RefusingHub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_HEAD

    def log_message(self, *args):
        pass


@pytest.mark.parametrize(("name", "cause"), [("some/gated", "it is gated"), ("some/mistpyed", "Check the spelling")])
def test_what_the_hub_refuses_is_one_message(name, cause):
    with ThreadingHTTPServer(("127.0.0.1", 0), RefusingHub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": "home", "NO_PROXY": "127.0.0.1"}
        job = run_process("fit", *ARGS, f"encoder.model={name}", env=os.environ | hub)
        server.shutdown()
    [message] = job.stderr.splitlines()
    assert job.returncode == 2 and name in message and cause in message


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (["data.seq_len=49"], "data.seq_len=49 is past the 48 positions of tiny"),
        (["encoder.model=null"], "needs encoder.model"),
        (["vocab.learn=bpe"], "brings its own tokenizer"),
        (["input.name=features"], "brings its own embeddings"),
        (["encoder.freeze=2"], "leaves nothing to train"),
    ],
)
def test_keys_that_dont_fit_the_model(cli, keys, cause):
    save_tiny()
    assert cause in refusal(cli, *keys)


def test_an_encoder_only_model(cli):
    transformers.BertConfig().save_pretrained("tiny")
    assert "not a causal language model: 'bert' is encoder-only" in refusal(cli)


@pytest.mark.parametrize("has_config", [False, True])
def test_an_adapters_folder(cli, has_config):
    Path("tiny").mkdir()
    edit_json("adapter_config.json", peft_type="LORA")
    if has_config:
        transformers.GPT2Config().save_pretrained("tiny")
    message = refusal(cli)
    assert "PEFT adapter" in message and "use_sampled_loss" in message and "merge_and_unload" in message


@pytest.mark.parametrize(
    ("name", "content", "column"),
    [
        ("rows.jsonl", '{"messages": [{"role": "user", "content": "a0"}]}', "text"),
        ("rows.jsonl", '{"prompt": "a0", "completion": "b0"}', "text"),
        ("rows.jsonl", '{"prompt": [{"role": "user", "content": "a0"}], "completion": []}', "prompt"),
        ("rows.csv", "prompt,completion\na0,b0", "text"),
    ],
)
def test_chats_and_completions_are_sent_to_trl(cli, name, content, column):
    save_tiny()
    Path(name).write_text(content)
    message = refusal(cli, f"data.train={name}", f"data.column={column}")
    assert "SFTTrainer and call lmtrain.use_sampled_loss(trainer.model)" in message


def test_a_missing_extra(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "pip install 'lmtrain[hf]'" in refusal(cli)


def test_missing_weights_are_not_made_up(cli):
    save_tiny()
    edit_json("config.json", n_layer=3)
    assert "its files lack 12 of the weights" in refusal(cli)


def test_logits_that_cannot_be_matched_are_refused_by_name(cli, monkeypatch):
    save_tiny()
    forward = transformers.GPT2LMHeadModel.forward

    def bent(self, *args, **keywords):
        output = forward(self, *args, **keywords)
        output.logits = output.logits.asinh()
        return output

    monkeypatch.setattr(transformers.GPT2LMHeadModel, "forward", bent)
    assert "can't reproduce GPT2LMHeadModel" in refusal(cli)


class Toucher:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_a_models_code_never_runs(cli):
    save_tiny()
    Path("tiny/own.py").write_text("open('ran', 'w')")
    edit_json("config.json", auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    cli("fit", *ARGS, "trainer.max_steps=1", "run.dir=known")
    Path("tiny/model.safetensors").unlink()
    torch.save({"weight": Toucher()}, "tiny/pytorch_model.bin")
    assert "cannot use tiny" in refusal(cli)
    edit_json("config.json", model_type="its_own")
    assert "needs code of its own, which lmtrain never runs" in refusal(cli)
    assert not Path("ran").exists()
