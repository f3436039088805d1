"""A stored run's config, and which of its keys the user may change on resuming."""

import json
import os
import pickle
from dataclasses import fields, make_dataclass
from pathlib import Path
from typing import Any

import yaml

from lmtrain.config.request import NO_BUILT_IN, Request, merged
from lmtrain.config.resolving import require_imported, resolved, stored_config, unimported_classes
from lmtrain.config.schema import (
    COMPONENTS,
    KEYS_FREE_ON_RESUME,
    LOCATION_KEYS,
    SCHEDULE_KEYS,
    SECTIONS,
    Config,
    Layer,
    flatten,
)
from lmtrain.config.yaml_files import read_files
from lmtrain.runtime.errors import InputError

CONFIG_FILE = "config.yaml"
FACTS_FILE = "run.json"


def is_run(folder: Path) -> bool:
    try:
        return json.loads((folder / FACTS_FILE).read_bytes())["format"] == "lmtrain-run"
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        return False


def config_of_run(folder: Path) -> Config | None:
    """The config of the run in the folder, or None if no run has begun there."""
    if not (is_run(folder) and (folder / CONFIG_FILE).exists()):
        return None
    layers = _layers_of_run(folder)
    require_imported(layers)
    return resolved(merged(layers))


def config_to_compare(folder: Path) -> Config | None:
    """`config_of_run`, without the classes that it names by their paths. No model can be built from it."""
    if not (is_run(folder) and (folder / CONFIG_FILE).exists()):
        return None
    layers = _layers_of_run(folder)
    sections = set(unimported_classes(layers).values())
    config = resolved(merged({key: keys for key, keys in layer.items() if key not in sections} for layer in layers))
    for section in sections:
        # Without the options' dataclass, YAML's own rules give the keys their types.
        stored = yaml.safe_load((folder / CONFIG_FILE).read_bytes()).get(section) or {}
        choice = {spec.name: stored.pop(spec.name) for spec in fields(SECTIONS[section]) if spec.name in stored}
        setattr(config, section, SECTIONS[section](**choice))
        setattr(config, f"{section}_options", _stand_in_options(COMPONENTS[section].base_options, stored))
    return config


def _layers_of_run(folder: Path) -> list[Layer]:
    return [layer for _, layer in read_files(str(folder / CONFIG_FILE))]


def _stand_in_options(base: type, values: dict[str, Any]) -> Any:
    """An instance of `base`, extended by a field for each of the other values."""
    own = [name for name in values if name not in {spec.name for spec in fields(base)}]
    try:
        return make_dataclass("StoredOptions", [(name, Any, None) for name in own], bases=(base,))(**values)
    except TypeError as error:  # a key that is no identifier
        raise InputError(f"{CONFIG_FILE} has a bad key: {error}") from error


def config_of_model(path: Path) -> Config | None:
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
    return stored_config(values) if is_config else None


def continued(request: Request, stored: Config, origin: object, *, also: tuple[str, ...] = ()) -> Config:
    """The stored config with the user's changes. A change that would make it another run is refused.

    Keys with a prefix in `also` are taken from the request even if the user didn't set them.
    """
    keys = _keys_to_apply(request, stored) | {key for key in flatten(request.values) if key.startswith(also)}
    changes = request.only(keys)
    values = stored.to_dict()
    data = values["data"] | changes.get("data", {}) | _replaced_source(changes.get("data", {}))
    config = resolved(merged([values, changes]) | {"data": data})
    if refused := [key for key in differing_keys(stored, config) if not _may_change(key, stored, config)]:
        raise InputError(
            f"{origin} holds a run with a different config:{describe_changes(stored, config, refused)}\n"
            "Choose another run.dir, or leave those keys out to continue that run"
        )
    return config


def continued_from_checkpoint(config: Config, saved: Config, origin: object) -> Config:
    """The checkpoint's config, with the `KEYS_FREE_ON_RESUME` of `config`, such as its folder, devices and limits."""
    return continued(Request.of(config), saved, origin, also=KEYS_FREE_ON_RESUME)


def differing_keys(old: Config, new: Config) -> list[str]:
    """The keys whose values differ. A component's options count only if both configs have that component."""
    before, after = old.flat(), new.flat()
    return [key for key in before if key in after and before[key] != after[key]]


def describe_changes(old: Config, new: Config, keys: list[str]) -> str:
    before, after = old.flat(), new.flat()
    return "".join(f"\n  {key}: {before[key]} -> {after[key]}" for key in keys)


def _keys_to_apply(request: Request, stored: Config) -> set[str]:
    """The keys that override the stored config: the user's, and a built-in config's if the run began with another."""
    built_in = request.values["run"].get("built_in")
    if built_in in (NO_BUILT_IN, stored.run.built_in) or stored.run.init_from:
        return set(request.own_keys)
    if stored.run.built_in is None:  # earlier releases didn't record it, so the components are compared
        return {*request.own_keys, *(f"{section}.name" for section in COMPONENTS)}
    return set(flatten(request.values))


def _replaced_source(given: dict[str, Any]) -> dict[str, Any]:
    """Clears the other kind of source, for a text that has moved between the Hub and local files."""
    if bool(given.get("train")) == bool(given.get("dataset")):
        return {}
    return {"dataset": None, "name": None, "revision": None} if given.get("train") else {"train": []}


def _may_change(key: str, old: Config, new: Config) -> bool:
    is_checked_later = key in LOCATION_KEYS or key in SCHEDULE_KEYS  # against the checkpoint
    return key.startswith(KEYS_FREE_ON_RESUME) or is_checked_later or _has_moved(old.flat()[key], new.flat()[key])


def _has_moved(old: object, new: object) -> bool:
    """Whether a key names the same file in a new folder, such as a tree. The checkpoint holds what came from it."""
    if not (isinstance(old, str) and isinstance(new, str)):
        return False
    return Path(old).name == Path(new).name and os.sep in old + new and not Path(old).expanduser().exists()
