"""Tiny `transformers` models with random weights, saved as the Hub holds them."""

import json
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from toy import toy_text

import lmtrain
from lmtrain.training import LanguageModelModule, TextDataModule

ROWS = 320  # more than the tokenizer's pieces
ARGS = [
    *("data.train=train.txt", "data.valid=valid.txt", "data.batch_size=6", "data.seq_len=8"),
    *("run.dir=run", "wandb.mode=disabled", "encoder.name=hf", "encoder.model=tiny"),
]
_SHAPE = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 48}
_LLAMA = _SHAPE | {"intermediate_size": 24, "num_key_value_heads": 1, "head_dim": 8}
FAMILIES = {
    "gpt2": {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 48},
    "llama": _LLAMA | {"tie_word_embeddings": False},
    "qwen3": _LLAMA | {"tie_word_embeddings": True},
    "gemma2": _LLAMA | {"final_logit_softcapping": 2.0, "sliding_window": 5},
    "gemma3_text": _LLAMA | {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
    "granite": _LLAMA | {"logits_scaling": 4.0, "embedding_multiplier": 3.0},
    "phi": _SHAPE | {"intermediate_size": 24},  # its output layer has a bias
}
_EXPERTS = {"num_local_experts": 2, "intermediate_size_mlp": 24}
_LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [5.0] * 4}
RARER = {  # each is here for one thing in its config
    "ministral": _LLAMA | {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]},
    "llama4_text": _LLAMA | _EXPERTS,
    "mixtral": _LLAMA | {"num_local_experts": 3},
    "mamba2": {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_heads": 4,
        "head_dim": 8,
        "n_groups": 1,
        "chunk_size": 4,
    },
    "phi3": _LLAMA | {"original_max_position_embeddings": 12, "rope_parameters": _LONGROPE},
}
NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}


def save_tiny(family="gpt2", folder="tiny", own_start=False, **changes):
    """Returns the model as `transformers` loads it."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=300, special_tokens=["<end>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(toy_text(200).splitlines(), trainer)
    settings = {"eos_token": "<end>"}
    if own_start:
        tokenizer.add_special_tokens(["<start>"])
        start = "<start>", tokenizer.token_to_id("<start>")
        tokenizer.post_processor = processors.TemplateProcessing("<start> $A", special_tokens=[start])
        settings["bos_token"] = "<start>"
    ids = {"vocab_size": ROWS, "eos_token_id": 0, "bos_token_id": 0, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(family, **ids | (FAMILIES | RARER)[family] | changes)
    torch.manual_seed(1)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for param in model.parameters():
            param += 0.2 * torch.randn(param.shape)
    model.save_pretrained(folder)
    tokenizer.save(f"{folder}/tokenizer.json")
    Path(folder, "tokenizer_config.json").write_text(json.dumps(settings))
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def edit_json(file, **changes):
    path = Path("tiny", file)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def at_step_zero(*keys):
    config = lmtrain.load_config(None, [*ARGS, *keys])
    return LanguageModelModule(config, TextDataModule(config)).model.eval()


def log_probs(model, ids):
    return model.head.log_probs(model(ids)[0], context=ids[..., None])


def sentence_log_prob(model, ids, start=0):
    framed = torch.tensor([[start, *ids, 0]])
    with torch.no_grad():
        return -model(framed, labels=framed).loss.item() * (len(ids) + 1)
