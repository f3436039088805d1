"""Writing rescored lattices and n-best lists. Nothing takes its name until all of it is written."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import quote

from lmtrain.files import check_output, compressed_write
from lmtrain.lattices import kaldi, slf
from lmtrain.lattices.expansion import ACOUSTIC
from lmtrain.lattices.graph import Spoken
from lmtrain.lattices.rescoring import Rescored
from lmtrain.storage.export import new_folder

Writer = Callable[[Rescored], object]


@contextmanager
def lattice_writer(path: Path, form: str, encoding: str) -> Iterator[Writer]:
    """Kaldi's lattices go into one archive, and SLF into a folder with a file for each."""
    if form == "kaldi":
        check_output(path)
        with compressed_write(path) as archive:
            yield lambda result: archive.write(kaldi.written(result.lattice()).encode(encoding))
        return
    with new_folder(path) as folder:

        def write(result: Rescored) -> None:
            lattice = result.lattice()
            (folder / f"{quote(lattice.name, safe='')}.slf").write_text(slf.written(lattice), encoding)

        yield write


@contextmanager
def nbest_writer(path: Path, count: int, spoken: Spoken, encoding: str) -> Iterator[Writer]:
    """The three tables that n-best rescoring reads."""
    with new_folder(path) as folder, ExitStack() as stack:
        names = "text", "acoustic", "language"
        files = [stack.enter_context((folder / name).open("w", encoding=encoding)) for name in names]

        def write(result: Rescored) -> None:
            for rank, (words, costs) in enumerate(result.nbest(count), 1):
                values = spoken.text(words), f"{costs[ACOUSTIC]:.6f}", f"{result.language(costs):.6f}"
                for file, value in zip(files, values, strict=True):
                    print(f"{result.expanded.lattice.name}-{rank}", value, file=file)

        yield write
