"""Defaults, then files from base to leaf, then overrides, become one checked `Config`.

Scalars stay strings until their field's type is known, so YAML never turns the name `no` into a
boolean or `010` into 8. Interpolations resolve last, so they see the overrides.
"""

import difflib
import os
import re
import typing
from collections.abc import Sequence
from dataclasses import asdict, fields
from itertools import takewhile
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lmtrain.config.adapting import adapting_recipe, inherited_keys, stored_values
from lmtrain.config.data import SPLITS
from lmtrain.config.recipe import DEFAULT_INPUT, recipe_for
from lmtrain.config.schema import COMPONENTS, COPYING_KEYS, FREE_KEYS, LOCATION_KEYS, SECTIONS, Config
from lmtrain.runtime.errors import InputError, unknown
from lmtrain.runtime.files import read_text

Layer = dict[str, dict[str, Any]]

_BUILTIN = Path(__file__).parent.parent / "configs"
_RETIRED = ("optim.average_from", "optim.average_every", "encoder.distil_tokens")
_SOURCE_KEYS = ("dataset", "name", "revision", "weights", *SPLITS)


class _StringLoader(yaml.SafeLoader):
    yaml_implicit_resolvers: typing.ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        mapping = super().construct_mapping(node, deep)
        return mapping | {key.value: _typed(value) for key, value in node.value if key.value == "init_args"}


def _typed(node: Any) -> Any:
    """A callback's or logger's arguments have no declared types, so YAML's rules give them theirs."""
    if isinstance(node, yaml.MappingNode):
        return {str(key.value): _typed(value) for key, value in node.value}
    if isinstance(node, yaml.SequenceNode):
        return [_typed(item) for item in node.value]
    is_plain = not node.style and re.fullmatch(r"[\w.+~-]*\w|~|", node.value)
    return OmegaConf.from_dotlist([f"value={node.value}"]).value if is_plain else node.value


_StringLoader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile("^(~|null|Null|NULL|)$"), [*"~nN", ""])


def builtin_configs() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_BUILTIN.glob("*.yaml"))}


def load_config(source: str | None, overrides: Sequence[str] = ()) -> Config:
    """`source` is a file or a built-in config's name."""
    return _loaded(_with_inherited(*_layers(source, overrides)))


def continued_config(source: str | None, overrides: Sequence[str], stored: Config) -> Config:
    """For resuming: the run's `stored` config wins over defaults and built-in configs, but not over the user's keys.

    A built-in config with other components is taken for another recipe, and not for a later version of the same.
    """
    (layers, built_in), values = _layers(source, overrides), stored.to_dict()
    recipe = {} if stored.run.init_from else _merged(layers[:built_in])  # whose components the source's replaced
    given = _merged(layers[built_in:])
    for section in COMPONENTS:
        if (recipe.get(section, {}) | given.get(section, {})).get("name") not in (None, values[section]["name"]):
            return _loaded(_with_inherited(layers, built_in))
    left_out = (*FREE_KEYS, *LOCATION_KEYS)
    kept = {
        section: {key: value for key, value in keys.items() if not f"{section}.{key}".startswith(left_out)}
        for section, keys in values.items()
    }
    kept["trainer"]["max_epochs"] = stored.trainer.max_epochs  # it may be a default, and it shapes the rate's decay
    return _loaded([*layers[:built_in], kept, *layers[built_in:]])


def _layers(source: str | None, overrides: Sequence[str]) -> tuple[list[Layer], int]:
    """(all layers from the base on, how many of them come before the user's own)."""
    if isinstance(overrides, str):
        raise InputError(f"overrides must be a list, as in [{overrides!r}]")
    if source is None:
        return [{"run": {"recipe": "auto"}}, _override_layer(overrides)], 1
    files = _read_layers(path := _locate(source, Path()), ())
    built_in = len(list(takewhile(lambda file: file[0].resolve().parent == _BUILTIN.resolve(), files)))
    folder = {"run": {"dir": f"runs/{path.stem}"}}
    return [folder, *(layer for _, layer in files), _override_layer(overrides)], 1 + built_in


def _with_inherited(layers: list[Layer], built_in: int) -> list[Layer]:
    """The architecture of `run.init_from` wins over built-in configs, but not over the user's keys."""
    given = _merged(layers[built_in:])
    run = {"dir": SECTIONS["run"]().dir} | _merged(layers).get("run", {})
    if not isinstance(run.get("init_from"), str) or any(map(_is_whole, layers)):
        return layers
    # A run that has begun no longer needs its source, which may be gone.
    own = stored_values(Path(str(run["dir"])).expanduser() / "config.yaml")
    has_begun = own is not None and own.get("run", {}).get("init_from") == run["init_from"]
    if (values := own if has_begun else stored_values(Path(run["init_from"]).expanduser())) is None:
        return layers  # opening the model will say what is wrong with it
    inherited = inherited_keys(stored_config(values), given, is_sized=run.get("recipe") == "auto")
    return [*layers[:built_in], inherited, *layers[built_in:]]


def _has_every_section(layer: Layer) -> bool:
    """As a run's config.yaml has, in any release."""
    return layer.keys() >= SECTIONS.keys() - {"input"}


def _is_whole(layer: Layer) -> bool:
    """Whether it is a run's config.yaml, and not a user's file that merely has every section."""
    return _has_every_section(layer) and "init_from" in layer["run"] and "keep" in layer["checkpoint"]


def _loaded(layers: list[Layer]) -> Config:
    config = _resolved_over_base(layers)
    for split in SPLITS:  # so that `eval --split` finds the files from any directory
        patterns = getattr(config.data, split)
        patterns[:] = [os.path.abspath(os.path.expanduser(pattern)) for pattern in patterns]
    if config.data.dataset and os.path.isdir(folder := os.path.expanduser(config.data.dataset)):
        config.data.dataset = os.path.abspath(folder)
    return config


def config_files(source: str | None) -> list[Path]:
    """The file, and all that it extends."""
    return [] if source is None else [path for path, _ in _read_layers(_locate(source, Path()), ())]


def stored_config(values: Layer) -> Config:
    """As any release stored it."""
    return config_from_dict(_without_retired_keys(values))


def _without_retired_keys(layer: Layer) -> Layer:
    """They only shaped training, so a stored model scores the same without them."""
    kept = {
        section: {key: value for key, value in values.items() if f"{section}.{key}" not in _RETIRED}
        for section, values in layer.items()
    }
    if kept.get("head", {}).get("proposal") == "bigram":
        kept["head"]["proposal"] = "unigram"
    return kept


def config_from_dict(values: Layer) -> Config:
    classes = _section_classes(values)
    _check_keys(values, classes)
    built = {}
    for section, (own, *component) in classes.items():
        built[section] = _instantiate(section, own, values.get(section, {}))
        for options in component:
            built[f"{section}_options"] = _instantiate(section, options, values.get(section, {}))
    return Config(**built)


def parse_head(text: str) -> tuple[str, Any]:
    """(name, options) from "name:option=value,option=value"."""
    name, _, options = text.partition(":")
    config = load_config(None, [f"head.name={name}", *(f"head.{each}" for each in options.split(",") if each)])
    return name, config.head_options


def _locate(source: str, folder: Path) -> Path:
    path = folder / os.path.expanduser(source)
    if path.is_file():
        return path
    if source in builtin_configs():
        return builtin_configs()[source]
    raise InputError(f"there is no file {path}, and {unknown('built-in config', source, builtin_configs())}")


def _parse_yaml(text: str, origin: object) -> Any:
    try:
        return yaml.load(text, _StringLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{origin}{line}: {error.problem}") from error
    except yaml.YAMLError as error:
        raise InputError(f"{origin}: {error}") from error


def _read_layers(path: Path, children: tuple[Path, ...]) -> list[tuple[Path, Layer]]:
    if path.resolve() in children:
        raise InputError(f"{path} extends itself")
    content = _parse_yaml(read_text(path), path) or {}
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold sections such as `data:` and `head:`")
    bases = content.pop("extends", None) or []
    layers = []
    for base in bases if isinstance(bases, list) else [bases]:
        layers += _read_layers(_locate(str(base), path.parent), (*children, path.resolve()))
    for section, values in content.items():
        if section not in SECTIONS:
            raise InputError(f"{path}: {unknown('section', str(section), [*SECTIONS, 'extends'])}")
        if not isinstance(values, dict | None):
            raise InputError(f"{path}: `{section}` must hold keys, not the value {values!r}")
    layer = {section: values or {} for section, values in content.items()}
    if _has_every_section(layer):
        layer = _without_retired_keys(layer)
    return [*layers, (path, layer)]


def _override_layer(overrides: Sequence[str]) -> Layer:
    layer: Layer = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise InputError(f"'{override}' is not an override: write key=value, as in optim.lr=0.003")
        section, _, name = key.partition(".")
        is_yaml = (
            text in ("", "~", "null") or text[0] + text[-1] in ("[]", "''", '""') or text.startswith("{class_path")
        )
        layer.setdefault(section, {})[name] = _parse_yaml(text, key) if is_yaml else text
    return layer


def _resolved_over_base(layers: list[Layer]) -> Config:
    """An encoder may name a built-in config whose keys suit it better than the usual defaults."""
    encoder = (merged := _merged(layers)).get("encoder", {})
    options: Any = COMPONENTS["encoder"].options_class(str(encoder.get("name", SECTIONS["encoder"]().name)))
    if base := options.base_config(encoder):
        defaults = _merged([layer for _, layer in _read_layers(builtin_configs()[base], ())])
        merged = _merged([{section: defaults[section] for section in ("data", "head", "optim")}, *layers])
    data, has_width = merged.get("data", {}), hasattr(options, "dim")  # a `transformers` model has its own sizes
    if merged.get("run", {}).get("recipe") == "auto" and (data.get("train") or data.get("dataset")) and has_width:
        merged["input"] = {"name": DEFAULT_INPUT} | merged.get("input", {})
        unsized = config_from_dict(_resolve(merged))
        recipe = (adapting_recipe if unsized.run.init_from else recipe_for)(unsized, merged)
        merged = {section: recipe.get(section, {}) | merged.get(section, {}) for section in SECTIONS}
    return config_from_dict(_resolve(merged))


def _merged(layers: list[Layer]) -> Layer:
    merged: Layer = {}
    for layer in layers:
        _apply(merged, layer)
    return merged


def _apply(merged: Layer, layer: Layer) -> None:
    for section, values in layer.items():
        current = merged.setdefault(section, {})
        if section in COMPONENTS and values.get("name") not in (None, current.get("name", SECTIONS[section]().name)):
            current = merged[section] = {key: current[key] for key in COPYING_KEYS if key in current}
        if section == "data" and (values.get("train") or values.get("dataset")):
            for key in _SOURCE_KEYS:
                current.pop(key, None)
        current.update(values)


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
            raise InputError(f"unknown key '{key}'{owner}.{hint} `lmtrain list` shows every key.")


def _resolve(merged: Layer) -> Layer:
    classes = _section_classes(merged)
    _check_keys(merged, classes)
    complete = {
        section: {key: value for each in group for key, value in asdict(each()).items()} | merged.get(section, {})
        for section, group in classes.items()
    }
    try:
        return typing.cast(Layer, OmegaConf.to_container(OmegaConf.create(complete), resolve=True))
    except OmegaConfBaseException as error:
        raise InputError(f"{error.full_key}: {str(error).splitlines()[0]}") from error


def _instantiate(section: str, options_class: Any, values: dict[str, Any]) -> Any:
    types = typing.get_type_hints(options_class)
    given = {key: _coerce(value, types[key]) for key, value in values.items() if key in types}
    for key, value in given.items():
        if types[key] != list[Any] and isinstance(value, list) and any(isinstance(item, list | dict) for item in value):
            raise InputError(f"{section}.{key}: expected plain values in the list, not {value}")
    try:
        return OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(options_class), given))
    except InputError as error:
        raise InputError(f"{section}.{error}") from error
    except OmegaConfBaseException as error:
        raise InputError(f"{section}.{error.full_key}: {str(error).splitlines()[0]}") from error


def _coerce(value: Any, kind: Any) -> Any:
    """What OmegaConf would refuse: one item for a list, and 1e6 for an integer."""
    if typing.get_origin(kind) is list and not isinstance(value, list):
        return [] if value is None else [value]
    if kind in (int, int | None) and isinstance(value, str) and re.fullmatch(r"\d+(\.\d+)?[eE]\+?\d\d?", value):
        return int(float(value)) if float(value).is_integer() else value
    return value
