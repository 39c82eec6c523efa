"""The units of a streamed corpus: its files, and the spans of those that are large and can be split."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from lightning_text_buckets.common.plain import digest
from lightning_text_buckets.corpus import Block, Corpus, changed_in_use
from lightning_text_buckets.corpus.units import Unit
from lightning_text_buckets.loading.feed import Run

UNIT_BYTES = 8 << 20  # saved positions count units, so this may never change
_SAMPLE_BYTES = 1 << 12


class FileCut(NamedTuple):
    """Into how many units a file is cut and, if into several, a hash of its size, its two ends and the cuts."""

    units: int = 1
    version: str = ""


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


def list_units(corpora: Sequence[Corpus], run: Run, *, split: bool) -> list[StreamUnits]:
    """The units of each corpus. Each rank cuts some of the files, and all learn the result."""
    files = [(corpus, file) for corpus in corpora for file in range(len(corpus.parts))]
    cuts = [FileCut()] * len(files)
    if split:
        with run.failing_together():
            sizes = digest([[each.size() for each in corpus.parts[file].stored_files] for corpus, file in files])
            mine = [_describe(corpus.units_of(file, UNIT_BYTES)) for corpus, file in files[run.rank :: run.world_size]]
        refuse_differences(run.gather_from_processes(sizes))
        for rank, theirs in enumerate(run.gather(mine)):
            cuts[rank :: run.world_size] = theirs
    found, first = list[StreamUnits](), 0
    for corpus in corpora:
        found.append(StreamUnits(corpus, cuts[: len(corpus.parts)], first))
        cuts, first = cuts[len(corpus.parts) :], first + len(found[-1])
    return found


def refuse_differences(by_rank: Sequence[object]) -> None:
    if any(each != by_rank[0] for each in by_rank):
        raise ValueError(
            "the ranks read different training data: a stream must give the same files, and the same rows in the "
            "same order, on every rank, and is sharded here"
        )


def _describe(units: Sequence[Unit]) -> FileCut:
    if len(units) == 1:
        return FileCut()
    (file,) = units[0].part.stored_files
    size = file.size()
    ends = range(min(_SAMPLE_BYTES, size)), range(max(size - _SAMPLE_BYTES, 0), size)
    sample = b"".join(chunk for span in ends for chunk in file.chunks(span))
    return FileCut(len(units), xxhash.xxh3_64_hexdigest(ascii([size, [each.span for each in units], sample]).encode()))
