"""Checkpoints of earlier releases, rewritten in memory into the current version. The files stay as they are."""

from typing import Any

import torch

_LIGHTNING_VERSION = "2.6.0"  # whose checkpoint layout version 2 has


def migrated(stored: dict[str, Any]) -> dict[str, Any]:
    """Version 3 only added keys, averaged weights and optimizers to version 2."""
    if stored["version"] == 1:
        stored = _from_version_1(stored)
    if stored["version"] < 4:
        stored = stored | {"version": 4, "training": stored["training"] | {"learned": []}}
    return stored


def _from_version_1(stored: dict[str, Any]) -> dict[str, Any]:
    """Version 1 was no Lightning checkpoint, and each rank had a position of its own in a stream."""
    training = stored["training"]
    progress = {key: value for key, value in training["progress"].items() if key != "window_seconds"}
    positions, progress["position"] = [own["position"] for own in training["ranks"]], None
    carried = [own["carried"] for own in training["ranks"]]
    if len(positions) == 1 and positions[0]:
        cursors, turn, batch = positions[0]
        progress["position"] = [[(cursors, turn, 0)], batch]
    elif any(positions):
        progress["position"] = [positions, 0]
    return {
        **{key: stored[key] for key in ("format", "config", "vocabulary", "shards")},
        "version": 2,
        "pytorch-lightning_version": _LIGHTNING_VERSION,
        "epoch": progress["epochs"],
        "global_step": progress["step"],
        "state_dict": {"anchor": torch.zeros(())} | {f"model.{key}": value for key, value in stored["model"].items()},
        "optimizer_states": [{"state": training["optimizer"], "param_groups": []}],
        "lr_schedulers": [],
        **({"MixedPrecision": training["scaler"]} if training["scaler"] else {}),
        "training": {"progress": progress, "carried": carried, "settings": {}}
        | {key: training[key] for key in ("text", "run_id")},
    }
