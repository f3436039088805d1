"""From merged keys to a checked `Config`. Interpolations resolve here, so they see the overrides."""

import difflib
import os
import re
import typing
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, fields
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lmtrain.config.class_paths import IMPORT_VARIABLE, is_class_path, listed_modules, module_of
from lmtrain.config.data import SPLITS
from lmtrain.config.schema import COMPONENTS, SECTIONS, Config, Layer
from lmtrain.config.yaml_files import with_earlier_defaults, without_retired_keys
from lmtrain.runtime.errors import InputError


def resolved(values: Layer) -> Config:
    """Builds and checks a config. Its text paths are absolute, so that `eval --split` works from any directory."""
    _check_keys(values, _section_classes(values))
    with _as_input_errors():
        plain = OmegaConf.to_container(_over_defaults(values), resolve=True)
    config = _config_from(typing.cast(Layer, plain))
    for split in SPLITS:
        patterns = getattr(config.data, split)
        patterns[:] = [os.path.abspath(os.path.expanduser(pattern)) for pattern in patterns]
    folder = os.path.expanduser(config.data.dataset or "")
    if os.path.isdir(folder):
        config.data.dataset = os.path.abspath(folder)
    return config


def interpolated(values: Layer, key: str) -> str:
    """The value of one text key with its interpolations resolved, even if the other keys aren't valid yet."""
    with _as_input_errors():
        value = OmegaConf.select(_over_defaults(values), key)
    if not isinstance(value, str | int):
        raise InputError(f"{key} must be text, not {value}")
    return str(value)


def stored_config(values: Layer) -> Config:
    """Builds a config that this or an earlier release stored."""
    require_imported([values])
    return _config_from(with_earlier_defaults(without_retired_keys(values)))


def unimported_classes(layers: Iterable[Layer]) -> dict[str, str]:
    """The class paths in stored keys that the user hasn't asked to import, each with its section."""
    names = ((str(layer.get(section, {}).get("name")), section) for layer in layers for section in COMPONENTS)
    return {name: section for name, section in names if COMPONENTS[section].needs_import(name)}


def require_imported(layers: Iterable[Layer]) -> None:
    """Stored keys must pass this before anything looks up their components, which would import them."""
    if classes := unimported_classes(layers):
        named = " and ".join(f"{section}.name={path}" for path, section in classes.items())
        if absent := [path for path in classes if module_of(path) in listed_modules()]:
            raise InputError(f"the stored model has {named}, but {module_of(absent[0])} has no such class")
        modules = ",".join(dict.fromkeys([*listed_modules(), *map(module_of, classes)]))
        raise InputError(
            f"the stored model has {named}, which is imported only if you ask. If you trust that code, set "
            f"{IMPORT_VARIABLE}={modules} in the environment, or import it first in your own program"
        )


def _config_from(values: Layer) -> Config:
    classes = _section_classes(values)
    _check_keys(values, classes)
    built = {}
    for section, (own, *component) in classes.items():
        built[section] = _instantiate(section, own, values.get(section, {}))
        for options in component:
            built[f"{section}_options"] = _instantiate(section, options, values.get(section, {}))
    return Config(**built)


def _over_defaults(values: Layer) -> DictConfig:
    defaults = {
        section: {key: value for each in group for key, value in asdict(each()).items()}
        for section, group in _section_classes(values).items()
    }
    return OmegaConf.create({section: keys | values.get(section, {}) for section, keys in defaults.items()})


@contextmanager
def _as_input_errors(prefix: str = "") -> Iterator[None]:
    try:
        yield
    except OmegaConfBaseException as error:
        raise InputError(f"{prefix}{error.full_key}: {str(error).splitlines()[0]}") from error


def _section_classes(values: Layer) -> dict[str, list[Any]]:
    classes = {section: [own] for section, own in SECTIONS.items()}
    for section, registry in COMPONENTS.items():
        name = values.get(section, {}).get("name", SECTIONS[section]().name)
        classes[section].append(registry.options_class(str(name)))
    return classes


def _check_keys(values: Layer, classes: dict[str, list[Any]]) -> None:
    known = [f"{section}.{spec.name}" for section, group in classes.items() for each in group for spec in fields(each)]
    for section, keys in values.items():
        for name in map(str, keys):
            key = f"{section}.{name}".rstrip(".")
            if key in known:
                continue
            same_name = [candidate for candidate in known if candidate.split(".")[1] == (name or section)]
            close = same_name or difflib.get_close_matches(key, known, n=1, cutoff=0.7)
            hint = f" Did you mean '{difflib.get_close_matches(key, close, n=1, cutoff=0)[0]}'?" if close else ""
            owner = ""
            if section in COMPONENTS:
                owner = f" for {section} {keys.get('name', SECTIONS[section]().name)}"
            where = "`lmtrain list` shows every key"
            if section in COMPONENTS and is_class_path(str(keys.get("name"))):
                where = "Its keys are the fields of its `options_class`"
            raise InputError(f"unknown key '{key}'{owner}.{hint} {where}.")


def _instantiate(section: str, options_class: Any, values: dict[str, Any]) -> Any:
    types = typing.get_type_hints(options_class)
    given = {key: _coerce(value, types[key]) for key, value in values.items() if key in types}
    for key, value in given.items():
        if types[key] != list[Any] and isinstance(value, list) and any(isinstance(item, list | dict) for item in value):
            raise InputError(f"{section}.{key}: expected plain values in the list, not {value}")
    with _as_input_errors(f"{section}."):
        try:
            return OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(options_class), given))
        except InputError as error:
            raise InputError(f"{section}.{error}") from error


def _coerce(value: Any, kind: Any) -> Any:
    """Accepts two things that OmegaConf would refuse: one item for a list, and 1e6 for an integer."""
    if typing.get_origin(kind) is list and not isinstance(value, list):
        return [] if value is None else [value]
    if kind in (int, int | None) and isinstance(value, str) and re.fullmatch(r"\d+(\.\d+)?[eE]\+?\d\d?", value):
        return int(float(value)) if float(value).is_integer() else value
    return value
