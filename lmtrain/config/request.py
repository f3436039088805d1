"""The keys that the user asks for. This is the first step into a run, and reads no text, checkpoint or device."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from lmtrain.config.data import SPLITS
from lmtrain.config.resolving import interpolated
from lmtrain.config.schema import COMPONENTS, COPYING_KEYS, SECTIONS, TYING_HEADS, Config, Layer, flatten, option_names
from lmtrain.config.yaml_files import is_builtin, read_files, read_overrides

NO_BUILT_IN = "none"

_SOURCE_KEYS = ("dataset", "name", "revision", "weights", *SPLITS)


@dataclass(frozen=True)
class Request:
    values: Layer  # built-in configs, the user's files and the overrides, merged
    own_keys: frozenset[str]  # those that the user set. The rest are defaults, which a later release may change

    @classmethod
    def of(cls, config: Config) -> "Request":
        return cls(config.to_dict(), frozenset(config.flat().keys() - config.left_out))

    def only(self, keys: Iterable[str]) -> Layer:
        """The request's values of these keys."""
        wanted = set(keys)
        return {
            section: {name: value for name, value in values.items() if f"{section}.{name}" in wanted}
            for section, values in self.values.items()
        }

    @property
    def folder(self) -> Path:
        return Path(self.values["run"]["dir"]).expanduser()

    def in_folder(self, folder: str) -> "Request":
        values = self.values | {"run": self.values["run"] | {"dir": folder}}
        return replace(self, values=values, own_keys=self.own_keys | {"run.dir"})


def read_request(source: str | None, overrides: Sequence[str] = ()) -> Request:
    """`source` is a file or a built-in config's name."""
    files = read_files(source)
    built_in = [path.stem for path, _ in files if is_builtin(path)]
    run = {"dir": f"runs/{files[-1][0].stem}"} if files else {"recipe": "auto"}
    run["built_in"] = built_in[-1] if built_in else NO_BUILT_IN
    layers = [(layer, not is_builtin(path)) for path, layer in files]
    layers = [({"run": run}, False), *layers, (read_overrides(overrides), True)]

    values = merged(layer for layer, _ in layers)
    is_own = {key: own for layer, own in layers for key in flatten(layer)}
    request = Request(values, frozenset(key for key in flatten(values) if is_own[key]))
    return request.in_folder(interpolated(values, "run.dir"))  # now, so that no later step can move the folder


def merged(layers: Iterable[Layer]) -> Layer:
    """Later layers win. A new component drops the old one's options, and a new text drops the old one's splits."""
    result: Layer = {}
    for layer in layers:
        for section, values in layer.items():
            current = result.get(section, {})
            if section in COMPONENTS and values.get("name") is not None:
                current = _options_kept_for(str(values["name"]), section, current)
            if section == "data" and (values.get("train") or values.get("dataset")):
                current = {key: value for key, value in current.items() if key not in _SOURCE_KEYS}
            result[section] = current | values
    return result


def _options_kept_for(name: str, section: str, current: dict[str, object]) -> dict[str, object]:
    default = SECTIONS[section]().name
    earlier = current.get("name", default)
    if name == earlier:
        return current
    kept = set(COPYING_KEYS)
    if name in TYING_HEADS and earlier in TYING_HEADS:
        kept.add("tie")
    if current and "name" not in current:  # options that the default component lacks were never meant for it
        kept |= option_names(section, name) - option_names(section, default)
    return {key: value for key, value in current.items() if key in kept}
