"""A split of a Hub dataset, or of a folder that is laid out as one, streamed through `datasets`."""

import gc
import logging
import os
import threading
import time
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from lmtrain.config.data import BUILTIN_DATASET
from lmtrain.data.files.formats import column_rows
from lmtrain.data.files.not_text import refuse_token_ids
from lmtrain.data.rows import RETRY_SECONDS, Decode, MissingSplit, ReadError, Source, missing_column, unwrapped
from lmtrain.runtime.console import say
from lmtrain.runtime.errors import InputError
from lmtrain.runtime.files import file_identity

_BATCH_ROWS = 2000
_SPLITS = {"train": ("train",), "valid": ("validation", "valid", "dev"), "test": ("test",)}
_BOM = "\ufeff"
_CARDS = ("README.md", ".huggingface.yaml")  # which say how a folder's files are read
_OPENING = threading.Lock()  # `load_dataset` swaps tqdm's global lock, which fails when two threads do it
_FIRST_CONTACT_SECONDS = RETRY_SECONDS[:4]  # a machine without a network should say so soon

Result = TypeVar("Result")


def is_on_hub(dataset: str | None) -> bool:
    return bool(dataset) and dataset != BUILTIN_DATASET and not is_folder(dataset)


def is_folder(dataset: str | None) -> bool:
    """A path counts even if nothing is there, since no Hub dataset is named like one."""
    return dataset is not None and (os.path.isdir(dataset) or os.path.isabs(dataset) or dataset.startswith("."))


def commit_of(dataset: str, revision: str | None) -> str | None:
    from huggingface_hub import HfApi

    return _retried(dataset, lambda: HfApi().dataset_info(dataset, revision=revision).sha, _FIRST_CONTACT_SECONDS)


@dataclass
class HubSplit:
    dataset: str
    name: str | None
    revision: str | None
    column: str
    split: str
    markers: str  # which of `<s>` and `</s>` around a row are dropped
    literal_cells: bool  # whether CSV cells are read as they are written, without pandas' guesses at their types
    reader_version: int  # part of the cache's key
    decode: Decode | None = field(default=None, compare=False)
    shard: Any = field(default=None, repr=False)  # an opened part of the split, to read in its place

    def __str__(self) -> str:
        return f"{self.dataset} ({self.split})"

    def identity(self) -> Any:
        reading = self.name, self.column, self.split, self.reader_version
        if not is_folder(self.dataset):
            return self.dataset, self.revision, *reading
        cards = [path for name in _CARDS if (path := Path(self.dataset, name)).is_file()]
        return [file_identity(path) for path in (*cards, *self.files())], *reading

    def files(self) -> list[Path]:
        """The files that hold this split, in a dataset that is a local folder."""
        splits = _retried(self.dataset, self._builder, RETRY_SECONDS).config.data_files
        files: list[str] = next((splits[name] for name in _SPLITS[self.split] if name in splits), [])
        return [Path(file) for file in files if os.path.isfile(file)]

    def shards(self) -> list[Source]:
        dataset = self._open()
        return [replace(self, shard=dataset.shard(dataset.num_shards, index)) for index in range(dataset.num_shards)]

    def rows(self) -> Generator[list[str], None, None]:
        with _reading(self.dataset):
            dataset = self._open() if self.shard is None else self.shard
            tables = dataset.with_format("arrow").iter(_BATCH_ROWS)
            try:
                for table in tables:
                    self._require_column(table)
                    values = table[self.column].to_pylist()
                    if self.literal_cells:
                        values = [value.removeprefix(_BOM) if isinstance(value, str) else value for value in values]
                    yield unwrapped(column_rows(values, self.column, self, self.decode), self.markers)
            finally:
                # A parquet stream that is still open when the interpreter exits aborts the process.
                tables.close()
                del tables
                gc.collect(1)

    def _require_column(self, table: Any) -> None:
        if self.column not in table.column_names:
            for first_row in table.slice(0, 1).to_pylist():
                refuse_token_ids(first_row, self.column, self)
            raise missing_column(self.column, table.column_names, self)

    def _builder(self) -> Any:
        if is_folder(self.dataset) and not os.path.isdir(self.dataset):
            raise InputError(f"data.dataset: there is no folder {self.dataset}. For files, set data.train")
        if Path(self.dataset, "state.json").is_file():
            raise InputError(f"{self.dataset} was written by `save_to_disk`: write it with `to_parquet` instead")
        with _OPENING:
            builder = _datasets().load_dataset_builder(self.dataset, self.name, revision=self.revision)
        if builder.name == "csv" and self.literal_cells:
            # pandas reads `007` as 7, and `NA` as missing even after a converter. `rows` removes the mark again.
            builder.config.converters = {self.column: lambda cell: _BOM + cell}
        return builder

    def _open(self) -> Any:
        def load() -> Any:
            builder = self._builder()
            with _OPENING:
                return builder.as_streaming_dataset()

        splits = _retried(self.dataset, load, RETRY_SECONDS)
        for name in _SPLITS[self.split]:
            if name in splits:
                return splits[name]
        raise MissingSplit(f"{self.dataset} has no {self.split} split, only: {', '.join(splits)}")


@contextmanager
def _reading(dataset: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the Hub client, its HTTP library and Arrow share no base class
        where = "" if is_folder(dataset) else f" from the Hub at {_datasets().config.HF_ENDPOINT}"
        raise ReadError(f"cannot read {dataset}{where}: {error}") from error


def _retried(dataset: str, work: Callable[[], Result], waits: Sequence[float]) -> Result:
    remaining = iter(waits)
    while True:
        try:
            with _reading(dataset):
                return work()
        except ReadError as error:
            wait = next(remaining, None)
            if wait is None or _is_permanent(error):
                raise
            say(f"{' '.join(str(error).split())}. Trying again in {wait} s", every_rank=True)
            time.sleep(wait)


def _is_permanent(error: BaseException) -> bool:
    """Whether retrying is useless, by the first cause: `datasets` reports a server's failure as a missing file."""
    from huggingface_hub.errors import OfflineModeIsEnabled

    while (status := getattr(getattr(error, "response", None), "status_code", None)) is None:
        cause = error.__cause__ or error.__context__
        if cause is None:
            return isinstance(error, ValueError | FileNotFoundError | OfflineModeIsEnabled)
        error = cause
    return status < 500 and status not in (408, 429)


def _datasets() -> ModuleType:
    import datasets  # takes a second, which a cached corpus needn't pay

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    datasets.config.USE_PARQUET_EXPORT = False  # metadata from a second service, which mirrors lack
    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(logging.CRITICAL)  # it logs what it then raises
    warnings.filterwarnings("ignore", "Both a converter and dtype")  # for a CSV whose card gives the types
    return datasets
