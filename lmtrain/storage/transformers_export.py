"""Exporting a model as a folder that `AutoModelForCausalLM` and `AutoTokenizer` load without lmtrain."""

import json
from pathlib import Path
from typing import Any, cast

from torch import nn

from lmtrain.data.vocabulary.subwords import in_older_format
from lmtrain.data.vocabulary.vocabulary import Vocabulary
from lmtrain.heads.softmax import FlatHead
from lmtrain.model.exportable import export_obstacle
from lmtrain.model.hf import loading
from lmtrain.model.hf.encoder import HfEncoder
from lmtrain.model.hf.qwen3 import as_qwen3
from lmtrain.model.language_model import LanguageModel
from lmtrain.runtime.errors import InputError
from lmtrain.storage.checkpoint import Checkpoint
from lmtrain.storage.export import new_folder, tokenizer_json


def write_transformers(checkpoint: Checkpoint, folder: Path) -> None:
    if obstacle := export_obstacle(checkpoint.config.architecture):
        raise InputError(f"the model can't be exported to transformers: {obstacle}. --format lmtrain takes any model")
    with new_folder(folder) as partial, loading.quietly():
        model = checkpoint.model()
        vocabulary = checkpoint.vocabulary
        start = vocabulary.eos
        files = {}
        if isinstance(model.encoder, HfEncoder):
            blueprint = model.encoder.blueprint
            start = blueprint.start.bos if blueprint.start else start
            files = blueprint.files
            whole = _as_causal_lm(model, start, vocabulary.eos)
        else:
            whole = as_qwen3(model, vocabulary.eos)
        whole.save_pretrained(partial)
        for name, text in _text_files(vocabulary, start, files).items():
            (partial / name).write_text(text, encoding="utf-8")


def _as_causal_lm(model: LanguageModel, start: int, eos: int) -> Any:
    encoder = cast(HfEncoder, model.encoder)
    table = cast(FlatHead, model.head).table
    config = loading.stored_config(encoder.blueprint.config)
    if eos not in _listed(getattr(config, "eos_token_id", None)):
        config.eos_token_id = eos
    config.bos_token_id = start
    whole = loading.uninitialised_model(config)
    body = loading.body_of(whole)
    body.load_state_dict(encoder.body.state_dict(), strict=False, assign=True)  # all but the embeddings
    whole.get_input_embeddings().weight = model.embedding.tied_weights()
    output = whole.get_output_embeddings()
    output.weight = table.weight
    if output.bias is not None:
        output.bias = nn.Parameter(table.bias / encoder.blueprint.form.logit_scale)
    return whole


def _listed(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else ids or []


def _text_files(vocabulary: Vocabulary, start: int, stored: dict[str, str]) -> dict[str, str]:
    files = {name: stored[name] for name in loading.COMPANIONS if name in stored}
    markers = {"bos_token": vocabulary.words[start], "eos_token": vocabulary.words[vocabulary.eos]}
    settings = loading.without_code(json.loads(files.get("tokenizer_config.json", "{}"))) | markers
    settings |= {"add_bos_token": True, "add_eos_token": False}  # as in the template. llama.cpp's converter reads these
    # A family's own class would rebuild the tokenizer from its pieces. This one reads tokenizer.json as it is.
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    settings.setdefault("model_input_names", ["input_ids", "attention_mask"])
    if templates := {Path(name).stem: text for name, text in stored.items() if name.startswith(loading.TEMPLATES)}:
        if default := files.pop("chat_template.jinja", None):  # as a file, it would hide the list
            templates["default"] = default
        settings["chat_template"] = [{"name": name, "template": text} for name, text in templates.items()]
    changed = {"tokenizer_config.json": settings}
    if text := files.get("special_tokens_map.json"):
        changed["special_tokens_map.json"] = json.loads(text) | markers
    if text := files.get("generation_config.json"):
        changed["generation_config.json"] = _stopping_at(vocabulary.eos, json.loads(text)) | {"bos_token_id": start}
    files |= {name: json.dumps(values, indent=2) for name, values in changed.items()}
    return files | {"tokenizer.json": _starting_with(start, vocabulary)}


def _starting_with(start: int, vocabulary: Vocabulary) -> str:
    """The tokenizer with the context that training gave a row: one token before it, and none after it."""
    name = vocabulary.words[start]
    opening = {"SpecialToken": {"id": name, "type_id": 0}}
    first, second = ({"Sequence": {"id": text, "type_id": 0}} for text in "AB")
    template = {
        "type": "TemplateProcessing",
        "single": [opening, first],
        "pair": [opening, first, second],
        "special_tokens": {name: {"id": name, "ids": [start], "tokens": [name]}},
    }
    return json.dumps(json.loads(in_older_format(tokenizer_json(vocabulary))) | {"post_processor": template})


def _stopping_at(eos: int, generation: dict[str, Any]) -> dict[str, Any]:
    """Adds `eos` to the stop tokens. The model's others stay, as they do under the `transformers` Trainer."""
    stops = _listed(generation.get("eos_token_id"))
    return generation if eos in stops else generation | {"eos_token_id": [eos, *stops]}
