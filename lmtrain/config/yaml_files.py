"""Reading config files and `key=value` arguments.

Scalars stay strings until their field's type is known, so YAML never turns the name `no` into a boolean or `010`
into 8.
"""

import os
import re
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf

from lmtrain.config.schema import SECTIONS, Layer
from lmtrain.runtime.errors import InputError, unknown
from lmtrain.runtime.files import read_text

_BUILTIN = Path(__file__).parent.parent / "configs"
_RETIRED = ("optim.average_from", "optim.average_every", "encoder.distil_tokens")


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


def is_builtin(path: Path) -> bool:
    return path.resolve().parent == _BUILTIN.resolve()


def read_files(source: str | None) -> list[tuple[Path, Layer]]:
    """The layers of a file or a built-in config: first all that it extends, and then its own."""
    return [] if source is None else _read_layers(_locate(source, Path()), ())


def config_files(source: str | None) -> list[Path]:
    return [path for path, _ in read_files(source)]


def read_overrides(overrides: Sequence[str]) -> Layer:
    if isinstance(overrides, str):
        raise InputError(f"overrides must be a list, as in [{overrides!r}]")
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


def without_retired_keys(layer: Layer) -> Layer:
    """Drops keys that no longer exist. They only affected training, so a stored model scores the same."""
    kept = {
        section: {key: value for key, value in values.items() if f"{section}.{key}" not in _RETIRED}
        for section, values in layer.items()
    }
    if kept.get("head", {}).get("proposal") == "bigram":
        kept["head"]["proposal"] = "unigram"
    return kept


def with_earlier_defaults(layer: Layer) -> Layer:
    """A stored config that lacks a key is older than the key, and means the only behaviour that there was."""
    layer = layer | {"data": {"documents": False} | layer.get("data", {})}
    head = layer.get("head", {})
    if str(head.get("copy_window", 0)) != "0":
        layer |= {"head": {"copy_keys": "states"} | head}
    encoder = layer.get("encoder", {})
    return layer | {"encoder": {"design": "rotary"} | encoder} if encoder.get("name") == "transformer" else layer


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
    if layer.keys() >= SECTIONS.keys() - {"input"}:  # a run's config.yaml, of any release
        layer = without_retired_keys(layer)
        if path.name == "config.yaml":
            layer = with_earlier_defaults(layer)
    return [*layers, (path, layer)]
