"""The units of a streamed corpus: its files, and the spans of those that are large and can be split."""

from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import NamedTuple

import numpy as np
import xxhash

from lightning_text_buckets.common.plain import digest
from lightning_text_buckets.corpus import Block, Corpus, changed_in_use
from lightning_text_buckets.corpus.units import Unit
from lightning_text_buckets.loading.feed import Run

UNIT_BYTES = 8 << 20  # saved positions count units, so this may never change


class FileCut(NamedTuple):
    """Into how many units a file is cut and, if into several, a hash of what keeps each row in its unit."""

    units: int = 1
    version: str = ""


class Listing(NamedTuple):
    """Hashes of a stream's files: of how they are cut, of their names without the folders, and of their sizes."""

    cuts: str
    names: str
    sizes: str

    def has_units_of(self, other: "Listing") -> bool:
        """Files may be renamed or mended. If both names and sizes differ, a unit's number may mean another file."""
        return self.cuts == other.cuts and (self.names == other.names or self.sizes == other.sizes)


class StreamUnits:
    """Finds a unit by its number. A file is looked at only once one of its units is wanted.

    Attributes:
        first: The number of its first unit among those of all the corpora of the stream.
    """

    def __init__(self, corpus: Corpus, cuts: Sequence[FileCut], first: int) -> None:
        self.corpus, self.cuts, self.first = corpus, cuts, first
        self._starts = np.cumsum([0, *(cut.units for cut in cuts)])
        self._split: dict[int, list[Unit]] = {}

    def __len__(self) -> int:
        return int(self._starts[-1])

    def blocks(self, number: int) -> Iterator[Block]:
        file = int(self._starts.searchsorted(number, "right")) - 1
        if self.cuts[file].units == 1:
            return self.corpus.blocks_of(file)
        if file not in self._split:
            self._split[file] = self.corpus.units_of(file, UNIT_BYTES)
            if _describe(self._split[file]) != self.cuts[file]:
                raise changed_in_use(self.corpus.parts[file].name)
        return self.corpus.blocks_of_unit(self._split[file][number - self._starts[file]])


def list_units(corpora: Sequence[Corpus], run: Run, *, split: bool) -> tuple[list[StreamUnits], Listing]:
    """The units of each corpus. Each rank cuts some of the files, and all learn the result."""
    files = [(corpus, file) for corpus in corpora for file in range(len(corpus.parts))]
    cuts, names, sizes = [FileCut()] * len(files), "", ""
    if split:
        with run.failing_together():
            stored = [each for corpus, file in files for each in corpus.parts[file].stored_files]
            names, sizes = digest([PurePath(each.name).name for each in stored]), digest([f.size() for f in stored])
            mine = [_describe(corpus.units_of(file, UNIT_BYTES)) for corpus, file in files[run.rank :: run.world_size]]
        everyone = run.gather_from_processes((names, sizes))
        refuse_differences([their_sizes for _, their_sizes in everyone])
        names = everyone[0][0]  # each machine may have a copy of its own
        for rank, theirs in enumerate(run.gather(mine)):
            cuts[rank :: run.world_size] = theirs
    found, first, listing = list[StreamUnits](), 0, Listing(digest(cuts), names, sizes)
    for corpus in corpora:
        found.append(StreamUnits(corpus, cuts[: len(corpus.parts)], first))
        cuts, first = cuts[len(corpus.parts) :], first + len(found[-1])
    return found, listing


def refuse_differences(by_rank: Sequence[object]) -> None:
    if any(each != by_rank[0] for each in by_rank):
        raise ValueError(
            "the ranks read different training data: a stream must give the same files, and the same rows in the "
            "same order, on every rank, and is sharded here"
        )


def _describe(units: Sequence[Unit]) -> FileCut:
    if len(units) == 1:
        return FileCut()
    landmarks = units[0].part.landmarks([each.span for each in units])
    return FileCut(len(units), xxhash.xxh3_64_hexdigest(ascii(landmarks).encode()))
