"""lmtrain's own transformer as a stock `Qwen3ForCausalLM`, with the same probabilities."""

from typing import Any, cast

import torch
from torch import Tensor

from lmtrain.encoders.transformer import EMBEDDING_SCALE, RMS_EPSILON, Transformer
from lmtrain.heads.softmax import FlatHead
from lmtrain.model.hf import loading
from lmtrain.model.language_model import LanguageModel
from lmtrain.runtime.errors import InputError

_BIAS_ROUNDING = 1e-4


@torch.no_grad()
def as_qwen3(model: LanguageModel, eos: int) -> Any:
    """The embeddings take in the encoder's scale and offset.

    A tied head then gets both too. The last norm undoes the scale, and the offset adds one number to all logits.
    """
    encoder = cast(Transformer, model.encoder)
    head = cast(FlatHead, model.head)
    bias = head.exact_bias()
    if bias.max() - bias.min() > _BIAS_ROUNDING:
        raise InputError("the head's biases were trained, and Qwen3 has none. --format lmtrain takes any model")
    table = model.embedding.tied_weights()
    is_tied = head.table.weight is table
    embeddings = encoder.scaled_and_offset(table)
    weights = {
        "model.embed_tokens.weight": embeddings,
        "model.norm.weight": encoder.get_parameter("norm.weight") / (EMBEDDING_SCALE if is_tied else 1),
        "lm_head.weight": embeddings if is_tied else head.table.weight,
    }
    for index, block in enumerate(encoder.blocks):
        weights |= {f"model.layers.{index}.{name}.weight": weight for name, weight in _layer_weights(block).items()}
    whole = loading.uninitialised_model(_config(encoder, len(table), eos, is_tied))
    whole.load_state_dict(weights, assign=True)
    whole.tie_weights()
    return whole


def _config(encoder: Transformer, words: int, eos: int, is_tied: bool) -> Any:
    options = encoder.options
    config = loading.library().Qwen3Config(
        vocab_size=words,
        hidden_size=options.dim,
        intermediate_size=options.inner_dim,
        num_hidden_layers=options.layers,
        num_attention_heads=options.heads,
        num_key_value_heads=options.key_heads,
        head_dim=options.head_dim,
        max_position_embeddings=encoder.window,
        rms_norm_eps=RMS_EPSILON,
        rope_parameters={"rope_type": "default", "rope_theta": options.rotary_base},
        tie_word_embeddings=is_tied,
        bos_token_id=eos,
        eos_token_id=eos,
    )
    config.rope_theta = options.rotary_base  # where transformers 4 looks. It would silently take its default
    return config


def _layer_weights(block: Any) -> dict[str, Tensor]:
    query, key, value = block.qkv.weight.split(block.qkv.parts)
    gate, up = block.mlp_in.weight.split(block.mlp_in.parts)
    weights = {
        "input_layernorm": block.attention_norm.weight,
        "self_attn.q_proj": query,
        "self_attn.k_proj": key,
        "self_attn.v_proj": value,
        "self_attn.q_norm": block.query_norm.weight,
        "self_attn.k_norm": block.key_norm.weight,
        "self_attn.o_proj": block.attention_out.weight,
        "post_attention_layernorm": block.mlp_norm.weight,
        "mlp.gate_proj": gate,
        "mlp.up_proj": up,
        "mlp.down_proj": block.mlp_out.weight,
    }
    return {name: weight.clone() for name, weight in weights.items()}  # safetensors refuses views of one matrix
