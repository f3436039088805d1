"""Races, peers and measurements behind docs/benchmarks.md. They run from a checkout, and are not installed."""

from pathlib import Path


def config_path(name: str) -> str:
    """The file of a config in benchmarks/configs, from any directory. An absolute path stands for itself."""
    return str((Path(__file__).parent / "configs" / name).with_suffix(".yaml"))
