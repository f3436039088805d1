"""A folder that `AutoModelForCausalLM` and `AutoTokenizer` load without lmtrain."""

import json
from pathlib import Path
from typing import Any, cast

from torch import nn

from lmtrain.data.older_tokenizers import in_older_format
from lmtrain.data.vocabulary import Vocabulary
from lmtrain.encoders.hf import loading
from lmtrain.encoders.hf.body import HfEncoder
from lmtrain.errors import InputError
from lmtrain.heads.flat import FlatHead
from lmtrain.hf.assembly import NATIVE_HEADS
from lmtrain.model import LanguageModel
from lmtrain.storage.checkpoint import Checkpoint
from lmtrain.storage.export import new_folder, tokenizer_json


def write_transformers(checkpoint: Checkpoint, folder: Path) -> None:
    _require_form(checkpoint)
    with new_folder(folder) as partial, loading.quietly():
        model = checkpoint.model()
        files = cast(HfEncoder, model.encoder).blueprint.files
        _as_causal_lm(model).save_pretrained(partial)
        for name, text in _text_files(checkpoint.vocabulary, files).items():
            (partial / name).write_text(text, encoding="utf-8")


def _require_form(checkpoint: Checkpoint) -> None:
    keys = checkpoint.config.flat()
    allowed = {"encoder.name": ("hf",), "input.name": ("table",), "head.name": NATIVE_HEADS}
    for key, values in (allowed | {"head.copy_window": (0,), "head.maxent_order": (0,)}).items():
        if keys[key] not in values:
            raise InputError(
                f"{key}={keys[key]} has no form in transformers. Models that have one use encoder.name=hf, "
                f"input.name=table and one of the heads {', '.join(NATIVE_HEADS)}, without copying or max-ent features."
                " --format lmtrain takes any model"
            )


def _as_causal_lm(model: LanguageModel) -> Any:
    encoder, table = cast(HfEncoder, model.encoder), cast(FlatHead, model.head).table
    whole = loading.unfilled_model(loading.config_from(encoder.blueprint.config))
    whole.base_model.load_state_dict(encoder.body.state_dict(), strict=False, assign=True)  # all but the embeddings
    whole.get_input_embeddings().weight, output = model.embedding.tied_weights(), whole.get_output_embeddings()
    output.weight = table.weight
    if output.bias is not None:
        output.bias = nn.Parameter(table.bias / encoder.blueprint.form.logit_scale)
    return whole


def _text_files(vocabulary: Vocabulary, stored: dict[str, str]) -> dict[str, str]:
    files = {name: stored[name] for name in loading.COMPANIONS if name in stored}
    settings = loading.without_code(json.loads(files.get("tokenizer_config.json", "{}")))
    # A family's own class would rebuild the tokenizer from its pieces. This one reads tokenizer.json as it is.
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": vocabulary.words[vocabulary.eos]}
    settings.setdefault("model_input_names", ["input_ids", "attention_mask"])
    tokenizer = in_older_format(tokenizer_json(vocabulary))
    return files | {"tokenizer_config.json": json.dumps(settings, indent=2), "tokenizer.json": tokenizer}
