"""The keys that a run takes from the model that `run.init_from` names, and the default recipe for adapting it."""

import json
import pickle
from dataclasses import asdict, replace
from pathlib import Path

import yaml

from lmtrain.config.data import VocabConfig
from lmtrain.config.recipe import Layer, recipe_for, text_bytes
from lmtrain.config.schema import COMPONENTS, Config

_KEEPING_SCALE = 0.5  # of a new model's rate, where data.weights shows that the old text still matters


def stored_values(path: Path) -> Layer | None:
    """The config of a run, an export or a checkpoint, or None if it can't be read. Only a checkpoint needs torch."""
    if path.is_dir():
        files = [path / "config.yaml", path / "config.json", *path.glob("*.ckpt")]
        path = next(filter(Path.is_file, files), path)
    try:
        if path.name == "config.yaml":
            values = yaml.safe_load(path.read_bytes())
        elif path.name == "config.json":
            values = json.loads(path.read_bytes())["config"]
        elif path.is_file():
            import torch

            values = torch.load(path, map_location="cpu", weights_only=True, mmap=True)["config"]
        else:
            return None
    except (OSError, ValueError, LookupError, TypeError, RuntimeError, yaml.YAMLError, pickle.UnpicklingError):
        return None
    is_config = isinstance(values, dict) and all(isinstance(keys, dict) for keys in values.values())
    return values if is_config else None


def inherited_keys(source: Config, given: Layer, is_sized: bool) -> Layer:
    """To go under the user's keys, `given`. If the recipe sizes the run, dropout follows the new text."""
    values = source.to_dict()
    layer = {section: values[section] for section in COMPONENTS}
    layer["data"] = {"mode": source.data.mode}
    if source.encoder_options.has_window:
        layer["data"]["seq_len"] = source.data.seq_len
    # The words and their splitting come with the model. These values ask for nothing else.
    layer["vocab"] = {key: value for key, value in asdict(VocabConfig(split="auto")).items() if key != "min_count"}
    if is_sized:
        layer["encoder"].pop("dropout", None)
    name, width = (
        given.get("encoder", {}).get("name"),
        layer["encoder"].get("projection") or layer["encoder"].get("dim"),
    )
    if name not in (None, source.encoder.name) and hasattr(COMPONENTS["encoder"].options_class(str(name)), "dim"):
        layer["encoder"] = {"name": name} | ({"dim": width} if width else {})  # so that the tables still fit
    return layer


def adapting_recipe(config: Config, given: Layer) -> Layer:
    """The default recipe, sized to the text over which an epoch passes once."""
    recipe = recipe_for(_with_leading_text(config), given)
    if config.data.weights:
        recipe["optim"]["lr"] *= _KEEPING_SCALE
    return recipe


def _with_leading_text(config: Config) -> Config:
    if not (data := config.data).weights:
        return config
    heaviest = (entry for entry, weight in zip(data.train, data.weights, strict=True) if weight == max(data.weights))
    return min((replace(config, data=replace(data, train=[entry], weights=[])) for entry in heaviest), key=text_bytes)
