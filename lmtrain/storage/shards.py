"""Sharded tensors in a checkpoint, written through `torch.distributed.checkpoint` and read on any world size.

A rank's rows are interleaved with the others', so they are saved under its own keys, in blocks. A reader then
holds one block at a time, and keeps the rows that it owns now. In the main file, a small dict stands in for
each tensor.
"""

import math
import pickle
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed import checkpoint as dcp

from lmtrain.runtime import ranks
from lmtrain.runtime.errors import InputError, TrainingError
from lmtrain.runtime.files import checksum
from lmtrain.runtime.ranks import Place

_BLOCK_ROWS = 1 << 16
_METADATA_CLASSES = {
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata", "TensorProperties"),
        *("ChunkStorageMetadata", "_MEM_FORMAT_ENCODING"),
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", "float32"},
    "pathlib": {"PosixPath"},
    "pathlib._local": {"PosixPath"},
}


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _METADATA_CLASSES.get(module, ()):
            raise InputError(f"a checkpoint's shard index names {module}.{name}, which has no place in it")
        return super().find_class(module, name)


class _Reader(dcp.FileSystemReader):
    """torch's reader unpickles the index without limits, which would let a checkpoint run code."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        with Path(self.path, ".metadata").open("rb") as file:
            return _MetadataUnpickler(file).load()


class ShardWriter:
    def __init__(self) -> None:
        self._blocks: dict[str, Tensor] = {}
        self._added: dict[int, tuple[str, Tensor]] = {}  # by address. Holding the tensor keeps its address taken

    def add(self, name: str, shard: Tensor, rows: int) -> dict[str, Any]:
        """Returns what stands in for the whole tensor, which has `rows` rows."""
        rank, world = ranks.place()
        if len(shard):  # a tied table has two names, and is written under the first
            name = self._added.setdefault(shard.data_ptr(), (name, shard))[0]
        for start in range(0, len(shard), _BLOCK_ROWS):
            self._blocks[f"{name}/{rank}/{start}"] = shard[start : start + _BLOCK_ROWS]
        return {"sharded": name, "shape": [rows, *shard.shape[1:]], "world": world, "block_rows": _BLOCK_ROWS}

    def write(self, folder: Path) -> dict[str, int]:
        """Collective. Returns each file's checksum."""
        try:
            # Without copying ahead, which would hold a second shard in memory.
            writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)
            dcp.save(self._blocks, storage_writer=writer, process_group=ranks.control_group())
        except dcp.CheckpointException as error:
            cause = next(iter(error.failures.values()))[0]
            raise TrainingError(f"cannot save {folder}: {cause}") from None
        with ranks.together():
            own = sorted(folder.iterdir())[ranks.place().owned_rows()]
            checksums = {path.name: checksum(path) for path in own}
        return {name: value for part in ranks.gather_objects(checksums) for name, value in part.items()}


def read_rows(stand_in: dict[str, Any], folder: Path, place: Place) -> Tensor:
    """The rows that `place` owns, whatever world size saved them."""
    (rows, *width), saved_world, size = stand_in["shape"], stand_in["world"], stand_in["block_rows"]
    result = torch.empty(len(range(rows)[place.owned_rows()]), *width)
    for saved_rank in range(saved_world):
        if (saved_rank - place.rank) % math.gcd(saved_world, place.world):
            continue  # that rank held none of these rows
        saved_ids = torch.arange(rows)[saved_rank::saved_world]
        for start in range(0, len(saved_ids), size):
            ids = saved_ids[start : start + size]
            block, mine = torch.empty(len(ids), *width), ids % place.world == place.rank
            key = f"{stand_in['sharded']}/{saved_rank}/{start}"
            try:
                with warnings.catch_warnings(action="ignore", category=UserWarning):  # about loading in one process
                    dcp.load({key: block}, storage_reader=_Reader(folder), no_dist=True)
            except dcp.CheckpointException as error:
                raise InputError(f"cannot read {folder}: {next(iter(error.failures.values()))[0]}") from None
            result[ids[mine] // place.world] = block[mine]
    return result
