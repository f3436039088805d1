#!/usr/bin/env python3
"""Prints the manual's reference of all config keys: scripts/make_reference.py > docs/reference.md"""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import fields
from typing import Any, NamedTuple

from lmtrain.config.schema import COMPONENTS, SECTIONS

INTRODUCTION = """\
# Config keys

`scripts/make_reference.py` writes this page from the code. Set a key in [a config file](training.md#configs), or as
`key=value` on the command line. These plain defaults apply unless your config, or
[the default recipe](data.md#your-own-text), sets another value. `lmtrain list` prints the same keys,
and `lmtrain COMMAND --help` lists a command's flags."""


class Key(NamedTuple):
    name: str
    default: str
    meaning: str


def keys_of(section: str, options: Any) -> Iterator[Key]:
    defaults = options()
    for spec in fields(options):
        value = getattr(defaults, spec.name)
        meaning = spec.metadata["help"].replace("<eos>", "`<eos>`").replace("<unk>", "`<unk>`")
        if choices := spec.metadata["choices"]:
            meaning += f" ({quoted(choices)})"
        yield Key(f"`{section}.{spec.name}`", f"`{value if isinstance(value, str) else json.dumps(value)}`", meaning)


def quoted(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def table(keys: list[Key]) -> str:
    rows = (f"| {' | '.join(key)} |" for key in keys)
    return "\n".join(["| Key | Default | Meaning |", "|---|---|---|", *rows])


def component_tables(section: str) -> Iterator[str]:
    """Each key once, under the names of all the components that take it."""
    registry = COMPONENTS[section]
    takers = defaultdict(list)
    for name in registry.names():
        for key in keys_of(section, registry.options_class(name)):
            takers[key].append(name)
    groups = defaultdict(list)
    for key, names in takers.items():
        groups[tuple(names)].append(key)
    for shared, keys in sorted(groups.items(), key=lambda group: (-len(group[0]), group[0])):
        yield f"For every {section}:" if list(shared) == registry.names() else f"For {quoted(list(shared))}:"
        yield table(keys)


def paragraphs() -> Iterator[str]:
    yield INTRODUCTION
    for section, options in SECTIONS.items():
        yield f"## {section}"
        yield table(list(keys_of(section, options)))
        if section in COMPONENTS:
            yield f"`{section}.name` is one of {quoted(COMPONENTS[section].names())}."
            yield from component_tables(section)


if __name__ == "__main__":
    print("\n\n".join(paragraphs()))
