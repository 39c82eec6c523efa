"""From a DataModule's arguments to splits that are ready to plan. Lazy, cached, and free of Lightning."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from lightning_text_buckets.corpus import CorpusError, Wanted, open_corpus
from lightning_text_buckets.corpus.sets import Mix, NamedSets
from lightning_text_buckets.datamodules.fields import Field, read_field
from lightning_text_buckets.datamodules.limits import DEFAULT_MAX_LENGTH, Limits
from lightning_text_buckets.datamodules.source import Rows, Source
from lightning_text_buckets.datamodules.store import LAYOUT_VERSION, Layout, MemorySink, Sink
from lightning_text_buckets.datamodules.vocabularies import Tokenizers
from lightning_text_buckets.loading.dealing import Hand
from lightning_text_buckets.loading.examples import Array, Examples
from lightning_text_buckets.loading.selection import MixedSelection, Selection
from lightning_text_buckets.loading.windows import Buffer
from lightning_text_buckets.tokens import (
    Cache,
    Entry,
    FieldEncoder,
    Tokenizer,
    Trainable,
    Writer,
    restore_tokenizer,
)

log = logging.getLogger(__name__)

Stage = Literal["train", "val", "test", "predict"]


@dataclass(frozen=True)
class Split:
    """What one loader draws on.

    Attributes:
        rows: The rows of ``examples`` that belong to the split and passed its filters.
        dropped, truncated: Counts of rows, by reason.
    """

    source: Source
    examples: Examples
    rows: Array
    selection: Selection
    dropped: Counter[str]
    truncated: Counter[str]

    def log_losses(self) -> None:
        if losses := ", ".join(f"{count:,} {what}" for what, count in (self.dropped + self.truncated).items()):
            log.warning("%s: of %s rows, %s", self.source.title, f"{len(self.rows) + self.dropped.total():,}", losses)


class Preparation:
    """Reads, tokenizes and filters each split when it is first needed. A subclass adds a task's own parts."""

    def __init__(
        self,
        given: Mapping[Stage, Any],
        fields: Mapping[str, Field],
        *,
        tokenizer: Any,
        limits: Limits,
        header: bool | None,
        cache: Cache,
        streaming: bool,
    ) -> None:
        for stage, split in given.items():
            if isinstance(split, NamedSets if stage in ("train", "predict") else ()):
                raise ValueError(f"NamedSets is for val and test, got one as {stage}; to train on several, use Mix")
            if isinstance(split, Mix) and stage != "train":
                raise ValueError(f"Mix is for train, got one as {stage}; to evaluate on several, use NamedSets")
        self.given = given
        self.fields = dict(fields)
        self.tokenizers = Tokenizers(tokenizer, fields, cache, self._train_tokenizer)
        self.limits = limits
        self.cache = cache
        self.streaming = streaming
        self._header = header
        self._sources: dict[Stage, list[Source]] = {}
        self._splits: dict[Stage, list[Split]] = {}
        self._logged: set[Stage] = set()

    def __getstate__(self) -> dict[str, Any]:
        # A spawned process maps the cache again, rather than being sent a copy of it.
        return vars(self) | {"_sources": {}, "_splits": {}}

    def has(self, stage: Stage) -> bool:
        return self.given[stage] is not None

    def sources(self, stage: Stage) -> list[Source]:
        """One for each loader of the stage."""
        if stage not in self._sources:
            self._sources[stage] = self._open(stage)
        return self._sources[stage]

    def splits(self, stage: Stage) -> list[Split]:
        """One for each loader of the stage, tokenized now or taken from the cache."""
        if stage not in self._splits:
            self._splits[stage] = [self._prepare(stage, source) for source in self.sources(stage)]
        return self._splits[stage]

    def log_losses(self, stage: Stage) -> None:
        """Say, once, how many rows of the stage were dropped or truncated."""
        if stage not in self._logged:
            self._logged.add(stage)
            for split in self._splits.get(stage, []):
                split.log_losses()

    def training_source(self, purpose: str, remedy: str) -> Source:
        """The training split, for something that takes a pass over it."""
        if not self.has("train"):
            raise ValueError(f"{purpose} takes a train split, and there is none: {remedy}")
        if self.streaming:
            raise ValueError(f"{purpose} takes a pass over the data, which streaming=True does not make: {remedy}")
        return self.sources("train")[0]

    def layout(self, stage: Stage) -> Layout:
        fields = {name: field for name, field in self.fields.items() if stage != "predict" or not field.target}
        encoders = {
            name: FieldEncoder(
                self.tokenizers[name],
                role="target" if field.target else "text" if name == "text" else "source",
                max_length=self.limits.max_length[name],
                start=field.start,
                end=field.end,
                reverse=field.reverse,
            )
            for name, field in fields.items()
        }
        return Layout(fields, encoders)

    def cached(self, what: str, source: Source, key: Any, build: Callable[[Writer], Any]) -> Entry:
        """Arrays that depend only on a source's content and on ``key``."""
        key = {"what": what, "layout": LAYOUT_VERSION, "source": source.fingerprint, "options": key}
        return self.cache.entry(key, build, description=f"{source.title}: {what}")

    def stream_tokenizer(self) -> Callable[[Iterable[Hand]], Buffer]:
        """What turns a rank's share of the training stream into a buffer."""
        return partial(self._buffer, self.layout("train"))

    def settings(self) -> dict[str, Any]:
        """Plain values that, with the corpus and the tokenizers, decide what each training row holds."""
        options = {name: asdict(replace(field, column=None)) for name, field in self.fields.items()}
        return {"streaming": self.streaming, "fields": options, **asdict(self.limits)}

    def meanings(self) -> dict[str, Any]:
        """Plain values that, with the tokenizers, say what a model's outputs stand for."""
        return {}

    def learned(self) -> dict[str, Any]:
        """All that evaluation needs to encode rows as training did, in plain values."""
        encoding = {"fields": self.settings()["fields"], "max_length": self.limits.max_length}
        return {"tokenizers": self.tokenizers.state(), **encoding, **self.meanings()}

    def adopt(self, state: Mapping[str, Any]) -> None:
        """Take from a checkpoint what would be learned from the training split, or was left at its default."""
        self.tokenizers.adopt(state["tokenizers"])
        for name in self.fields.keys() & state["fields"].keys():
            field = self.fields[name]
            if field == Field(field.column, target=field.target):
                self.fields[name] = Field(**state["fields"][name] | {"column": field.column})
            if self.limits.max_length[name] == DEFAULT_MAX_LENGTH:
                self.limits.max_length[name] = state["max_length"][name]
        self._splits.clear()

    # What a task fills in.

    def _wanted(self, stage: Stage) -> dict[str, Wanted]:
        raise NotImplementedError

    def _complete(self, stage: Stage, source: Source, examples: Examples) -> tuple[Examples, Array | None]:
        """Add the task's parts to tokenized rows. The mask, if any, says which rows belong to the stage."""
        raise NotImplementedError

    def _complete_buffer(self, examples: Examples, arrays: Mapping[str, Array]) -> Examples:
        raise NotImplementedError

    def _write_buffer_extras(self, rows: Rows, sink: Sink) -> None:
        """Write what, beside tokens, a stream's buffer holds."""

    def _held_out(self) -> tuple[Any, Array] | None:
        """A key for the rows of ``train`` that are set aside to validate on, and their mask."""
        return None

    def _open(self, stage: Stage) -> list[Source]:
        split = self.given[stage]
        if split is None:
            return []
        read = partial(
            open_corpus,
            wanted=self._wanted(stage),
            header=self._header,
            download_dir=self.cache.directory / "downloads",
            stream=self.streaming and stage == "train",
        )
        if isinstance(split, Mix):
            return [Source(stage, [read(each) for each in split.corpora.values()], list(split.corpora))]
        if isinstance(split, NamedSets):
            return [Source(f"{stage} {name!r}", [read(each)], [name]) for name, each in split.corpora.items()]
        return [Source(stage, [read(split)], None)]

    def _train_tokenizer(self, trainable: Trainable, fields: Sequence[str]) -> Tokenizer:
        remedy = "pass a ready tokenizer=, such as a Hub name or a saved vocabulary, or load a checkpoint"
        source = self.training_source("Building a vocabulary", remedy)
        held_out_key, held_out = self._held_out() or (None, None)

        def texts(writer: Writer) -> Iterator[pa.Array]:
            first = 0
            for block in source.blocks():
                for name in fields:
                    for column in read_field(block, name, self.fields[name]):
                        yield (column if held_out is None else column.filter(~held_out[first : first + len(block)]))
                first += len(block)
                writer.advance(len(block))

        key = [trainable.fingerprint, {name: self.fields[name].joins for name in fields}, held_out_key]
        entry = self.cached("vocabulary", source, key, lambda writer: trainable.fit(texts(writer)).state())
        tokenizer = restore_tokenizer(entry.meta, like=trainable)
        assert tokenizer is not None
        return tokenizer

    def _prepare(self, stage: Stage, source: Source) -> Split:
        layout = self.layout(stage)
        entry = self.cached("tokens", source, layout.key, partial(_tokenize, source, layout))
        ends = np.cumsum(entry.meta["sizes"])
        corpus = _corpus_names(source.names, lambda rows: np.searchsorted(ends, rows, side="right"))
        examples, members = self._complete(stage, source, Examples(layout.columns(entry.arrays), corpus=corpus))

        lengths, dropped = layout.lengths(entry.arrays), Counter[str]()
        keep = np.ones(len(examples), dtype=bool) if members is None else members
        if stage == "train":
            keep, dropped = self.limits.filter(lengths, keep, source.locate)
        rows = np.flatnonzero(keep)
        by_corpus = np.split(rows, np.searchsorted(rows, ends[:-1]))
        for each, left in zip(source.corpora, by_corpus, strict=True):
            if not len(left):
                reasons = ", ".join(f"{count:,} {what}" for what, count in dropped.items())
                raise CorpusError(f"no row of {each.name} is left for {stage}: {reasons or 'val_fraction took all'}")

        split = self.given[stage]
        if isinstance(split, Mix):
            selection: Selection = MixedSelection(examples, by_corpus, split.shares(list(map(len, by_corpus))))
        else:
            selection = Selection(examples, rows)
        return Split(source, examples, rows, selection, dropped, self.limits.count_truncated(lengths, keep))

    def _buffer(self, layout: Layout, hands: Iterable[Hand]) -> Buffer:
        sink, tokens_written, filtered = MemorySink(), Counter[str](), Counter[str]()
        for hand in hands:
            layout.write(hand, sink, tokens_written)
            self._write_buffer_extras(hand, sink)
            lengths = layout.lengths(sink.latest())
            keep, dropped = self.limits.filter(lengths, np.ones(len(hand), dtype=bool), hand.locate)
            filtered += dropped + self.limits.count_truncated(lengths, keep)
            sink.append("keep", keep)
            sink.append("numbers", hand.numbers)
            sink.append("corpus", np.full(len(hand), hand.corpus))
        arrays = sink.arrays()
        corpus = _corpus_names(self.sources("train")[0].names, arrays["corpus"].take)
        examples = Examples(layout.columns(arrays), corpus=corpus, numbers=arrays["numbers"])
        kept = np.flatnonzero(arrays["keep"])
        return Buffer(self._complete_buffer(examples, arrays), kept, arrays["numbers"], arrays["corpus"], filtered)


def _tokenize(source: Source, layout: Layout, writer: Writer) -> dict[str, Any]:
    sizes, tokens_written = [], Counter[str]()
    for corpus in source.corpora:
        sizes.append(0)
        for block in corpus.blocks():
            layout.write(block, writer, tokens_written)
            writer.advance(len(block))
            sizes[-1] += len(block)
        if not sizes[-1]:
            raise CorpusError(f"{corpus.name} has no rows")
    return {"sizes": sizes}


def _corpus_names(names: list[str] | None, corpus_of: Callable[[Array], Array]) -> Callable[[Array], list[str]] | None:
    if names is None:
        return None
    table = np.array(names, dtype=object)
    return lambda rows: table[corpus_of(rows)].tolist()
