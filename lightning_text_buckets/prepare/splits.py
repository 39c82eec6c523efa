"""The splits that a user gives, opened as corpora when they are first needed."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import groupby, islice
from typing import Any

from lightning_text_buckets.core.learned import Rules
from lightning_text_buckets.core.task import SplitName, Task
from lightning_text_buckets.corpus import Block, Corpus, CorpusError, WantedColumns, open_corpus
from lightning_text_buckets.corpus.block import locate_row
from lightning_text_buckets.corpus.mappings import split_from_mapping
from lightning_text_buckets.corpus.sets import Mix, NamedSets
from lightning_text_buckets.corpus.sources.downloads import Downloads
from lightning_text_buckets.prepare.digests import recall_digests
from lightning_text_buckets.prepare.extras import Extras
from lightning_text_buckets.store.builder import Builder
from lightning_text_buckets.store.cache import Cache

FileCheck = Callable[[Iterator[Block]], Iterator[Block]]


@dataclass(frozen=True)
class Split:
    """The corpora behind one loader: one, or those of a ``Mix``. Rows are numbered from 0 across all of them.

    Attributes:
        title: What messages call it, such as ``val`` or ``val 'news'``.
        check: Passes on the blocks of one file, and raises for what only their order shows.
        builder: Finds the digests of the files, and keeps them.
        names: The name of each corpus in a ``Mix`` or ``NamedSets``, or None for a plain split.
    """

    title: str
    corpora: list[Corpus]
    check: FileCheck
    builder: Builder
    names: list[str] | None = None

    @cached_property
    def fingerprint(self) -> list[str]:
        """Identifies the content. Every later reading finds the same content, or ends with an error."""
        files = [file for corpus in self.corpora for part in corpus.parts for file in part.stored_files]
        recall_digests(files, self.builder, self.title, self.files)
        return [corpus.fingerprint() for corpus in self.corpora]

    @property
    def files(self) -> str:
        return ", ".join(corpus.name for corpus in self.corpora)

    def blocks(self, on_rows: Callable[[int], None] = lambda count: None) -> Iterator[Block]:
        """All the rows, in order. ``on_rows`` is told how many were read, for a progress bar."""
        for number, corpus in enumerate(self.corpora):
            for _, blocks in groupby(corpus.blocks(), lambda block: block.locate.name):
                for block in self.check(blocks):
                    yield replace(block, corpus=number)
                    on_rows(len(block))

    def locate(self, row: int) -> str:
        """The file and line of a row. It reads up to there, so it is for error messages."""
        return locate_row((block.locate for block in self.blocks()), row)


@dataclass
class _CheckedPart:
    """A stream reads each file by itself and shuffles its rows, so the check goes with the file."""

    part: Any
    check: FileCheck
    _is_sound: bool = False

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "part"), name)

    def blocks(self) -> Iterator[Block]:
        return self.check(self.part.blocks())

    def blocks_in(self, span: range) -> Iterator[Block]:
        """A fault of a span counts only if the whole file has it too, since a column may be in other spans alone."""
        passed = 0
        try:
            for block in self.check(self.part.blocks_in(span)):
                passed += 1
                yield block
        except CorpusError:
            self._check_whole()
            yield from islice(self.part.blocks_in(span), passed, None)

    def _check_whole(self) -> None:
        if not self._is_sound:
            deque(self.blocks(), 0)
            self._is_sound = True


def _checked(task: Task, name: SplitName, blocks: Iterator[Block]) -> Iterator[Block]:
    return task.check_file(blocks, name)


class Splits:
    """Gives, for a name such as ``"val"``, one ``Split`` for each of its loaders.

    Attributes:
        given: What the user passed for each name, or None.
        streaming: Whether ``train`` is read as training goes.
    """

    def __init__(
        self,
        given: Mapping[SplitName, Any],
        task: Task,
        extras: Extras,
        *,
        header: bool | None,
        streaming: bool,
        cache: Cache,
    ) -> None:
        given = {name: split_from_mapping(split, name) for name, split in given.items()}
        for name, split in given.items():
            if isinstance(split, NamedSets) and name in ("train", "predict"):
                raise ValueError(f"NamedSets is for val and test, got one as {name}; to train on several, use Mix")
            if isinstance(split, Mix) and name != "train":
                raise ValueError(f"Mix is for train, got one as {name}; to evaluate on several, use NamedSets")
        self.given, self.streaming = given, streaming
        self._given_task, self._rules, self._extras, self._header = task, Rules(), extras, header
        self.downloads, self.builder = Downloads(cache.directory / "downloads"), Builder(cache)
        self._opened: dict[SplitName, list[Split]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_opened": {}}  # another machine finds or downloads the files for itself

    def __getitem__(self, name: SplitName) -> list[Split]:
        if name not in self._opened:
            self._opened[name] = [] if self.given[name] is None else self.open(name, self.given[name])
        return self._opened[name]

    @cached_property
    def task(self) -> Task:
        """The task that the splits are read for, which may look at their first rows to choose its layout."""
        return self._given_task.for_corpus(self._peek)

    def read_as(self, task: Task, rules: Rules) -> bool:
        """Read from now on for this task and by these rules. Returns whether the splits are opened anew for that."""
        is_stale = (task, rules) != (vars(self).get("task", self._given_task), self._rules)
        self.task, self._rules, self._opened = task, rules, {} if is_stale else self._opened
        return is_stale

    def _peek(self, wanted: WantedColumns, *, several_only: bool = False) -> list[Block]:
        """A task's ``Peek``. What is wrong with a corpus is reported when it is read in earnest."""
        name, given = next(((name, each) for name, each in self.given.items() if each is not None), (None, None))
        if given is None or (several_only and not isinstance(given, Mix | NamedSets)):
            return []
        stream, blocks = self.streaming and name == "train", list[Block]()
        for files in given.corpora.values() if isinstance(given, Mix | NamedSets) else [given]:
            try:
                options: dict[str, Any] = {"header": self._header, "download_dir": self.downloads, "stream": stream}
                blocks.append(next(open_corpus(files, wanted, strict=False, **options).blocks()))
            except (CorpusError, OSError):
                return []
        return blocks

    def resume_downloads(self, state: Mapping[str, str] | None) -> bool:
        """Read the versions of URLs that a checkpoint's run read. Returns whether others were read so far."""
        if stale := self.downloads.resume(state):
            self._opened.clear()
        return stale

    def whole_train(self, purpose: str, remedy: str) -> Split:
        """The training split, for something that takes a pass over it."""
        if self.given["train"] is None:
            raise ValueError(f"{purpose} takes a train split, and there is none: {remedy}")
        if self.streaming:
            raise ValueError(f"{purpose} takes a pass over the data, which streaming=True does not make: {remedy}")
        return self["train"][0]

    def _wanted(self, name: SplitName, given: Any) -> WantedColumns:
        ignored, more = self._rules.ignored_columns, self._extras.wanted(name)
        own = {key: each for key, each in self.task.columns(name).items() if each.required or key not in ignored}
        if isinstance(given, Mapping):  # files stand in for columns, and need not have what only evaluation names
            for key, trained in self.task.columns("train").items():
                if key in own and not trained.required:
                    own[key] = replace(own[key], required=False)
        for clash in own.keys() & more.keys():
            raise ValueError(f"a field cannot be called {clash!r} where {clash}= is given")
        return {**own, **more}

    def open(self, name: SplitName, given: Any) -> list[Split]:
        """What ``given`` would be as the split ``name``."""
        strict = self._rules.refuse_ambiguous
        is_streamed = self.streaming and name == "train"
        check: FileCheck = partial(_checked, self.task, name) if strict else iter

        def read(files: Any) -> Corpus:
            corpus = open_corpus(
                files,
                self._wanted(name, given),
                header=self._header,
                download_dir=self.downloads,
                stream=is_streamed,
                keep_blank=name == "predict",
                strict=strict,
            )
            parts: Any = [_CheckedPart(part, check) for part in corpus.parts]
            return replace(corpus, parts=parts) if is_streamed else corpus

        split = partial(Split, check=check, builder=self.builder)
        if isinstance(given, Mix):
            return [split(name, [read(each) for each in given.corpora.values()], names=list(given.corpora))]
        if isinstance(given, NamedSets):
            return [split(f"{name} {key!r}", [read(each)], names=[key]) for key, each in given.corpora.items()]
        return [split(name, [read(given)])]
