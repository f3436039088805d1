"""Every key, with its default and its checks. Here are the base of all settings, and the registry of components."""

import math
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from itertools import pairwise
from typing import Any, TypeVar

from lmtrain.runtime.errors import InputError, unknown

Class = TypeVar("Class", bound=type)


def option(
    default: Any,
    help: str,
    *,
    least: float | None = None,
    above: float | None = None,
    below: float | None = None,
    choices: Sequence[str] | None = None,
) -> Any:
    metadata = {"help": help, "least": least, "above": above, "below": below, "choices": choices}
    if isinstance(default, list):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass
class Options:
    """Errors start with the field's name, so that the loader can put its section in front."""

    def __post_init__(self) -> None:
        for spec in fields(self):
            value, limits = getattr(self, spec.name), spec.metadata
            if value is None:
                continue
            if isinstance(value, float) and not math.isfinite(value):
                raise InputError(f"{spec.name} must be finite, not {value}")
            if limits.get("least") is not None and value < limits["least"]:
                raise InputError(f"{spec.name} must be at least {limits['least']}, not {value}")
            if limits.get("above") is not None and value <= limits["above"]:
                raise InputError(f"{spec.name} must be above {limits['above']}, not {value}")
            if limits.get("below") is not None and value >= limits["below"]:
                raise InputError(f"{spec.name} must be below {limits['below']}, not {value}")
            if limits.get("choices") and value not in limits["choices"]:
                raise InputError(f"{spec.name}: {unknown('value', str(value), limits['choices'])}")


@dataclass
class BandOptions(Options):
    cutoffs: list[int] = option([], "frequency ranks at which clusters start; else the cheapest for the counts")
    shrink: float | None = option(
        None, "each cluster is this many times narrower than the one before; else 2, or 4 from a width of 512", least=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.cutoffs = [int(cutoff) for cutoff in self.cutoffs or ()]
        if any(later <= earlier for earlier, later in pairwise([0, *self.cutoffs])):
            raise InputError(f"cutoffs must be positive and increasing, not {self.cutoffs}")


class Registry:
    """Names for components. Built-in ones are imported on first use, so listing them needs no torch."""

    def __init__(self, kind: str, base_options: type, builtin: dict[str, tuple[type, str]]) -> None:
        """`builtin` maps a name to its options dataclass and its class, as "module:Class"."""
        self.kind = kind
        self._base_options = base_options
        self._entries: dict[str, tuple[type, str | type]] = dict(builtin)
        self._group = f"lmtrain.{kind}s"

    def register(self, name: str, options: type | None) -> Callable[[Class], Class]:
        options = options or self._base_options
        if not issubclass(options, self._base_options):
            raise TypeError(f"the options of {self.kind} '{name}' must extend {self._base_options.__name__}")

        def decorate(component: Class) -> Class:
            if name in self._entries:
                raise InputError(f"the {self.kind} name '{name}' is already registered")
            self._entries[name] = (options, component)
            return component

        return decorate

    def names(self) -> list[str]:
        return sorted({*self._entries, *self._plugins().names})

    def options_class(self, name: str) -> Any:
        return self._entry(name)[0]

    def options(self, name: str, values: dict[str, Any]) -> Any:
        options_class = self.options_class(name)
        known = {spec.name for spec in fields(options_class)}
        for key in values.keys() - known:
            raise unknown(f"option of {self.kind} {name}:", key, known)
        return options_class(**values)

    def component(self, name: str) -> Any:
        component = self._entry(name)[1]
        return pkgutil.resolve_name(component) if isinstance(component, str) else component

    def declares(self, name: str, form: str) -> Any:
        """A component's form in another library. A subclass may compute something else, so it inherits none."""
        return vars(self.component(name)).get(form)

    def name_of(self, component: type) -> str:
        """The name under which a class is registered. A class that isn't goes by its own name."""
        path = f"{component.__module__}:{component.__qualname__}"
        names = (name for name, (_, known) in self._entries.items() if known in (component, path))
        return next(names, component.__name__)

    def _entry(self, name: str) -> tuple[type, str | type]:
        if name not in self._entries:
            for plugin in self._plugins().select(name=name):
                plugin.load()  # importing it runs its decorator
                if name not in self._entries:
                    raise InputError(f"the entry point {plugin.value} did not register the {self.kind} '{name}'")
        if name not in self._entries:
            raise unknown(self.kind, name, self.names())
        return self._entries[name]

    def _plugins(self) -> Any:
        from importlib.metadata import entry_points  # slow to import, and scoring with an n-gram model needs none

        return entry_points(group=self._group)
