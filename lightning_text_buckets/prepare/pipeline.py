"""Runs a task over its splits: labels, then vocabularies, then tables. Each step runs when it is first needed."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from lightning_text_buckets.batching.mixing import EpochRows, MixedRows
from lightning_text_buckets.batching.policy import RowKeys
from lightning_text_buckets.batching.prefixes import PREFIXES, Prefixes
from lightning_text_buckets.common.plain import plain
from lightning_text_buckets.core.context import Context, SplitName
from lightning_text_buckets.core.labels.labels import Labels
from lightning_text_buckets.core.labels.weights import balancing_weights, weights_by_number
from lightning_text_buckets.core.learned import Learned, Rules
from lightning_text_buckets.core.limits import Limits
from lightning_text_buckets.core.options import cache_key
from lightning_text_buckets.core.task import Task
from lightning_text_buckets.corpus import READER_VERSION, Block, CorpusError, changed_in_use
from lightning_text_buckets.corpus.formats.text import peek
from lightning_text_buckets.corpus.sets import Mix
from lightning_text_buckets.corpus.splits import naming_copies
from lightning_text_buckets.loading.augmentation import Augmentation, Row
from lightning_text_buckets.loading.collator import Collator
from lightning_text_buckets.loading.keys import causal_labels, table_keys
from lightning_text_buckets.prepare.class_weights import class_totals, weight_inputs, weighted
from lightning_text_buckets.prepare.extras import Extras
from lightning_text_buckets.prepare.overlong import longest_rows_within, refuse_overlong
from lightning_text_buckets.prepare.samples import as_text, sample_texts
from lightning_text_buckets.prepare.selection import merge_equal_inputs, select
from lightning_text_buckets.prepare.splits import Split, Splits
from lightning_text_buckets.prepare.subsets import Masks, Subsets, linked_groups
from lightning_text_buckets.prepare.units import table_entry
from lightning_text_buckets.prepare.unknown_tokens import check_unknown_tokens
from lightning_text_buckets.prepare.vocabularies import FieldTokenizers, tokenizer_of_each_field
from lightning_text_buckets.store.cache import Cache, Entry, Writer
from lightning_text_buckets.store.ragged import Array
from lightning_text_buckets.store.table import ExampleTable, Selection, build_in_memory, describe_counts
from lightning_text_buckets.tokens import Tokenizer, Trainable, restore_tokenizer, whole


class PreparedSplit(NamedTuple):
    """All that one loader needs to plan its epochs."""

    split: Split
    selection: Selection
    epoch_rows: EpochRows


class Pipeline:
    """The way from text to tables, for every task. Whatever takes a pass over a split is cached by its content.

    Attributes:
        task, learned: Values, which are replaced as the corpus is read or a checkpoint is loaded.
        classes_are_fixed: Whether the user or a checkpoint gave the classes, so that a model's do not replace them.
        tokens_lost: For each split as it was last prepared, by a name such as ``val`` or ``val/news``.
    """

    def __init__(
        self,
        task: Task,
        limits: Limits,
        splits: Splits,
        tokenizer: Any,
        cache: Cache,
        extras: Extras,
        subsets: Subsets,
        policies: Sequence[Any] = (),
    ) -> None:
        """A ``max_length`` that nobody set stays within the budgets of ``policies``."""
        self._given_task, self.splits, self.subsets = task, splits, subsets
        self._given_limits = self._limits = limits
        self._policies = policies
        self._cache, self._extras = cache, extras
        self.learned = task.labelling.given if task.labelling else Learned()
        self.classes_are_fixed = self.learned.classes is not None
        specs = tokenizer_of_each_field(tokenizer, task.token_fields)
        self.tokenizers = FieldTokenizers(specs, cache, self._train_vocabulary, self._sample_texts)
        self._prepared: dict[SplitName, list[PreparedSplit]] = {}
        self.tokens_lost: dict[str, int] = {}
        self._token_keys: dict[tuple[SplitName, str], Any] = {}
        self._fingerprints: dict[str, list[str]] = {}
        self._stream_was_inspected = self._knows_facts = False
        self._corpus_of_rules: list[str] | None = None
        self._drawn_masks: Masks | None = None
        self._held_out_digest: str | None = None

    def __getstate__(self) -> dict[str, Any]:
        # A spawned process maps the cache again, and is sent no copy of it.
        return vars(self) | {"_prepared": {}, "_drawn_masks": None}

    @cached_property
    def task(self) -> Task:
        return self.splits.task

    @property
    def limits(self) -> Limits:
        """The user's limits, or else a checkpoint's, or else those of the tokenizers."""
        if self._limits.max_length.keys() != (fields := self.task.token_fields).keys():
            budgets = longest_rows_within(self._policies, list(fields))
            self._limits = self._limits.completed(self.tokenizers.own_limit, budgets)
        return self._limits

    def has(self, name: SplitName) -> bool:
        return self.splits.given[name] is not None or self._is_held_out(name)

    def context(self, name: SplitName) -> Context:
        """What the task is given for a split. It has the classes only once `learn_classes` has found them."""
        if not self._knows_facts:
            self.learned = replace(self.learned, facts=self._learn_facts())
            self._knows_facts = True
        return Context(self.task, name, self.tokenizers, self.limits, self.learned)

    @property
    def lacks_classes(self) -> bool:
        labels = self.task.labelling
        return labels is not None and labels.kind != "regression" and self.learned.classes is None

    def learn_classes(self) -> None:
        """Find the task's classes, if it has classes and they are not yet known."""
        if (labels := self.task.labelling) is None or not self.lacks_classes:
            return
        if self.splits.streaming and self.has("train") and (listed := _listed_classes(self.splits["train"])):
            self.learned = replace(self.learned, classes=listed, numbered=True)
            return
        if from_train := self.has("train") or not (self.has("val") or self.has("test")):
            splits = [self.splits.whole_train("Finding the classes", "pass classes=, or load a checkpoint")]
        else:
            splits = self.splits["val"] + self.splits["test"]
        with _reporting(*splits):
            listed = _listed_classes(splits)
            found = labels.find_classes([self._read_labels(labels, split) for split in splits], listed)
        if not (from_train or listed or found == [str(number) for number in range(len(found))]):
            raise ValueError(
                f"There is no train split, and the labels of {splits[0].files} do not tell how the model numbers its "
                f"classes. Load a checkpoint, or pass classes= in the model's order; the labels are {found!r:.200}"
            )
        self.learned = replace(self.learned, classes=found, numbered=bool(listed))

    def label_names(self, name: SplitName) -> list[str]:
        """The labels that a split lists or has, as it spells them. A stream's are not known."""
        labels, is_streamed = self.task.labelling, name == "train" and self.splits.streaming
        if labels is None or name == "predict" or not self.has(name) or is_streamed:
            return []
        splits = self.splits["train" if self._is_held_out(name) else name]
        with _reporting(*splits):
            found = [each for split in splits for each in labels.names_in(self._read_labels(labels, split))]
        return list(dict.fromkeys([*_listed_classes(splits), *found]))

    def take_classes(self, classes: Sequence[str]) -> None:
        """Number the labels as a model numbers its outputs."""
        weights = self.learned.class_weights
        weights = weights if weights and weights.keys() <= set(classes) else None
        self.learned = replace(self.learned, classes=list(classes), numbered=False, class_weights=weights)
        self._forget()

    def take_task(self, task: Task) -> None:
        self.task = task
        self._forget()

    def prepare(self, name: SplitName) -> list[PreparedSplit]:
        """One prepared split for each loader, tokenized now or taken from the cache."""
        if name not in self._prepared:
            if name == "train" or self._is_held_out(name):
                self._leave_rules_of_another_corpus()
            splits = [replace(self.splits["train"][0], title=name)] if self._is_held_out(name) else self.splits[name]
            with _reporting(*splits):
                self._prepared[name] = [self._prepare(name, split) for split in splits]
            for split, selection, _ in self._prepared[name]:
                key = f"{name}/{split.names[0]}" if split.names and split.title != name else name
                self.tokens_lost[key] = selection.lost.total()
        return self._prepared[name]

    def prepare_buffer(self, blocks: Iterable[Block]) -> Selection:
        """Encode and choose some rows of the training stream, which are held in memory."""
        first, blocks = peek(iter(blocks))
        table = build_in_memory(blocks, _Encoder(self.context("train"), self._extras))
        kept = self.subsets.stream_mask(table.columns["row_numbers"])
        selection = self._weighted(select(table, "train", kept, self.limits))
        refuse_overlong(selection, "train", self.limits)
        if first and len(selection.rows) > 1 and not self._stream_was_inspected:  # one row may be a rank's filler
            self._inspect("train", self.splits["train"][0], selection, [first])
            self._stream_was_inspected = True
        return selection

    def prepare_rows(self, rows: Any) -> PreparedSplit:
        """Rows to predict for that are no split of this pipeline. Nothing is cached or kept."""
        (split,) = self.splits.open("predict", rows)
        table = build_in_memory(split.blocks(), _Encoder(self.context("predict"), self._extras))
        selection = select(table, "predict", np.ones(len(table), dtype=bool), self.limits)
        refuse_overlong(selection, "predict", self.limits)
        epoch_rows = _epoch_rows(split, selection, rows)
        epoch_rows.find_keys = partial(self.row_keys, "predict", table)
        return PreparedSplit(split, selection, epoch_rows)

    def row_keys(self, name: SplitName, table: ExampleTable, column: str) -> RowKeys:
        """What a policy asks to know of each row of a table."""
        return table_keys(table, self.task.inputs(self.context(name)), column)

    def token_keys(self, name: SplitName) -> list[Any]:
        """For each loader of a split, all that decides its tokens beside the text."""
        return [self._token_keys[name, prepared.split.title] for prepared in self.prepare(name)]

    def check_lengths(self, name: SplitName) -> None:
        """Refuse a split that would lose text unasked. ``prepare`` does not, so that a report can show its lengths."""
        for split, selection, _ in () if name == "train" and self.splits.streaming else self.prepare(name):
            with _reporting(split):
                refuse_overlong(selection, name, self.limits)

    def collator(self, name: SplitName, split: Split, seed: int) -> Collator:
        task, context = self.task, self.context(name)
        inputs, augmentation = dict(task.inputs(context)), None
        if name != "predict" and (by_class := self.class_weights()) is not None:
            inputs |= weight_inputs(by_class)
        if type(task).augment is not Task.augment and name in task.augmented_splits:
            augmentation = Augmentation(partial(_augment, context), seed)
        names = None if split.names is None else np.array(split.names, dtype=object)
        return Collator(inputs, augmentation, split=name, corpus_names=names, extras=self._extras.columns)

    def class_weights(self) -> Array | None:
        """The weight of each class number, if the classes have weights."""
        if (labels := self.task.labelling) is None or labels.weights is None:
            return None
        self.learn_classes()
        if self._lacks_class_weights:
            self.splits.whole_train("class_weights='balanced'", "pass the weights by class, or load a checkpoint")
            self.prepare("train")
        named = self.learned.class_weights if labels.weights == "balanced" else labels.weights
        return weights_by_number(named or {}, self.learned.classes or [])

    def held_out_digest(self) -> str | None:
        """Identifies the inputs that are held out of the training split, if any are."""
        if self._is_held_out("val") and self._held_out_digest is None:
            inputs = self._identities(self.splits["train"][0])[self._masks().val]
            self._held_out_digest = xxhash.xxh3_64_hexdigest(np.unique(inputs).tobytes())
        return self._held_out_digest

    def load_state(self, state: Mapping[str, Any]) -> None:
        """Encode rows from now on as the run that saved a checkpoint did."""
        self.splits.downloads.load_state(state["downloads"])
        self.tokenizers.load_state(state["tokenizers"])
        task = vars(self).get("task", self._given_task)  # a checkpoint's training corpus may be gone, or a download
        self.task, self._limits = task.inherit(state["options"]), self._given_limits.inherit(state)
        self._take_learned(state)
        self._forget()

    def resume(self, state: Mapping[str, Any]) -> bool:
        """Take from a checkpoint what this run might have learned otherwise. Returns whether anything may change."""
        if stale := self.splits.resume_downloads(state["downloads"]):
            self._fingerprints.clear()
            self.load_state(state)  # in place of what was learned from a later version of a URL
        before = self.learned, self._limits
        self._take_learned(state)
        self._limits = self._given_limits.inherit(state)
        changed = self.tokenizers.load_state(state["tokenizers"], resuming=True)
        if changed := changed or (self.learned, self._limits) != before:
            self._forget()
        return changed or stale

    def _take_learned(self, state: Mapping[str, Any]) -> None:
        """Classes that the user gave stay, so that they are refused by name if they are not the checkpoint's."""
        self.learned = Learned.from_state(state["learned"])
        if (labels := self.task.labelling) is None or labels.classes is not None:
            self.learned = replace(self.learned, classes=labels.classes if labels else None, numbered=bool(labels))
        self.classes_are_fixed, self._knows_facts = True, bool(self.learned.facts)
        self._corpus_of_rules = state["training"] and state["training"]["corpus"]

    def _leave_rules_of_another_corpus(self) -> None:
        """A checkpoint's rules hold for the corpus that it was trained on. A new corpus gets the default ones."""
        if self.learned.rules == Rules() or not (self._corpus_of_rules and self.has("train")):
            return
        if self._corpus_of_rules != self.splits["train"][0].fingerprint:
            self.learned = replace(self.learned, rules=Rules(saved_lists=self.learned.rules.saved_lists))
            self._forget()

    def _forget(self) -> None:
        self._prepared.clear()
        self._drawn_masks = self._held_out_digest = None
        if self.splits.read_as(self.task, self.learned.rules):
            self._fingerprints.clear()

    @property
    def _lacks_class_weights(self) -> bool:
        labels = self.task.labelling
        return labels is not None and labels.weights == "balanced" and self.learned.class_weights is None

    def _prepare(self, name: SplitName, split: Split) -> PreparedSplit:
        task, labels = self.task, self.task.labelling
        if name != "predict":
            self.learn_classes()
            if labels is not None and self.learned.classes and not any(_class_names(split)):
                labels.check(self._read_labels(labels, split), self.learned)
        context = self.context("train" if task.evaluates_as_trained and name != "predict" else name)
        key: list[Any] = [cache_key(task), context.cache_key(), labels and cache_key(labels), self._extras.key]
        key.append(self.tokenizers.functions_key(split))
        self._token_keys[name, split.title] = key
        table = self._cached_table("tokens", split, key, _Encoder(context, self._extras))
        table, kept = self._extras.without_idle_weights(table), np.ones(len(table), dtype=bool)
        if task.merges_equal_inputs and name in ("val", "test"):
            table, kept = merge_equal_inputs(table, self._identities(split)[table.input_rows(np.arange(len(table)))])
        if (name == "train" and self.subsets) or self._is_held_out(name):
            kept &= getattr(self._masks(), name)[table.input_rows(np.arange(len(table)))]
        selection = select(table, name, kept, self.limits)
        epoch_rows = _epoch_rows(split, selection, self.splits.given[name])
        epoch_rows.find_keys = partial(self._cached_keys, name, split, key, table)
        self._inspect(name, split, selection, split.blocks())
        if name == "train" and "weights" in table.columns and not table.columns["weights"][selection.rows].any():
            raise CorpusError(f"{split.files}: every row of train has the weight 0. Check the column of weight=")
        if name == "train" and labels and self._lacks_class_weights:
            classes = self.learned.classes or []
            totals = class_totals(labels, len(classes), selection, epoch_rows)
            self.learned = replace(self.learned, class_weights=balancing_weights(classes, totals))
        return PreparedSplit(split, selection if name == "predict" else self._weighted(selection), epoch_rows)

    def _cached_keys(self, name: SplitName, split: Split, key: Any, table: ExampleTable, column: str) -> RowKeys:
        def build(writer: Writer) -> None:
            for part, values in vars(self.row_keys(name, table, column)).items():
                writer.append(part, values)

        if column != PREFIXES:  # the table has the others
            return self.row_keys(name, table, column)
        labels = causal_labels(self.task.inputs(self.context(name)))
        return Prefixes(**self._cached(PREFIXES, split, [key, labels], build).arrays)

    def _weighted(self, selection: Selection) -> Selection:
        labels, by_class = self.task.labelling, self.class_weights()
        return selection if labels is None or by_class is None else weighted(selection, labels, by_class)

    def _inspect(self, name: SplitName, split: Split, selection: Selection, blocks: Iterable[Block]) -> None:
        """Speak up where the rows say little to a model."""
        fields = self.task.token_fields
        inputs = [column for field, column in selection.table.fields.items() if not fields[field].target]
        if name != "predict" and len(selection.rows) and all(column.empty[selection.rows].all() for column in inputs):
            raise CorpusError(
                f"{selection.table.locate(int(selection.rows[0]))}: this text is empty, and so are all the others of "
                f"{split.title}. Check that the right column is named"
            )
        check_unknown_tokens(split.title, selection, blocks, self.task, self.tokenizers)

    def _read_labels(self, labels: Labels, split: Split) -> ExampleTable:
        return self._cached_table("labels", split, cache_key(labels), partial(labels.read, rules=self.learned.rules))

    def _is_held_out(self, name: SplitName) -> bool:
        return name == "val" and self.subsets.holdout_option is not None

    def _masks(self) -> Masks:
        """The rows of the training split to train on, and those to validate on. Nothing is tokenized to find them."""
        self._drawn_masks = self._drawn_masks or self._draw_masks(self.splits["train"][0])
        return self._drawn_masks

    def _draw_masks(self, split: Split) -> Masks:
        is_grouped = self.subsets.holdout_option is not None and self.learned.rules.group_equal_inputs
        if (labels := self.task.labelling) is not None:
            table = self._read_labels(labels, split)
            labelled = ~table.columns["unlabelled"]
            inputs = self._groups(split)[labelled] if is_grouped else None
            train, val = ~labelled, np.zeros_like(labelled)  # unlabelled rows stay in train, which counts them
            train[labelled], val[labelled] = self.subsets.masks(labels.strata(table)[labelled], inputs)
            return Masks(train, val)
        inputs = self._identities(split)
        if self.task.merges_equal_inputs:  # the shares are then of examples, and not of rows
            examples, example_of_row = np.unique(inputs, return_inverse=True)
            return Masks(*(mask[example_of_row] for mask in self.subsets.masks(np.zeros(len(examples), np.int8))))
        return self.subsets.masks(np.zeros(len(inputs), np.int8), self._groups(split) if is_grouped else None)

    def _identities(self, split: Split) -> Array:
        return self._inputs(split).columns["digests"]

    def _groups(self, split: Split) -> Array:
        """Rows that must stay on one side of a validation split have the same number."""
        columns = self._inputs(split).columns
        return linked_groups(columns["digests"], columns["links"]) if "links" in columns else columns["digests"]

    def _inputs(self, split: Split) -> ExampleTable:
        return self._cached_table("inputs", split, cache_key(self.task), partial(_read_identities, self.task))

    def _train_vocabulary(self, trainable: Trainable, fields: Sequence[str]) -> Tokenizer:
        remedy = "pass a ready tokenizer=, such as a Hub name or a saved vocabulary, or load a checkpoint"
        if not self.has("train"):  # a file that cannot be read is the first thing to mend
            for other in (split for name in self.splits.given for split in self.splits[name]):
                next(other.blocks())
        split, task = self.splits.whole_train("Building a vocabulary", remedy), self.task

        def texts(writer: Writer) -> Iterator[pa.Array]:
            for block in self._blocks_trained_on(split, writer.advance):
                yield from (whole(text) for name in fields for text in task.texts(block, name))

        key: list[Any] = [trainable.fingerprint, list(fields), cache_key(task), self.tokenizers.functions_key(split)]
        key.append(self._subset_key())
        entry = self._cached("vocabulary", split, key, lambda writer: trainable.fit(texts(writer)).state())
        tokenizer = restore_tokenizer(entry.meta, like=trainable)
        assert tokenizer is not None
        return tokenizer

    def _learn_facts(self) -> dict[str, Any]:
        def learn() -> dict[str, Any]:
            return plain(self.task.learn(self._blocks_to_learn(), self.tokenizers))

        if not self.task.caches_facts or self.splits.streaming or not self.has("train"):
            return learn()
        with _reporting(split := self.splits["train"][0]):
            return self._cached("facts", split, [cache_key(self.task), self._subset_key()], lambda writer: learn()).meta

    def _subset_key(self) -> Any:
        """What, beside the task and the corpus, decides the rows to train on."""
        labels = self.task.labelling
        return [self.subsets.settings(), labels and cache_key(labels)] if self.subsets else None

    def _blocks_to_learn(self) -> Iterator[Block]:
        """A generator, so that a task which reads none of it needs no training split."""
        if self.task.learns_from_sample and (self.splits.streaming or not self.has("train")):
            corpora = [corpus for split in self.splits["train"] for corpus in split.corpora]
            yield from (block for corpus in corpora for block in islice(corpus.blocks(), 1))
            return
        purpose = f"{type(self.task).__name__}.learn"
        yield from self._blocks_trained_on(self.splits.whole_train(purpose, "load a checkpoint"), lambda rows: None)

    def _blocks_trained_on(self, split: Split, on_rows: Callable[[int], None]) -> Iterator[Block]:
        trained_on, first = self._masks().train if self.subsets else None, 0
        for block in split.blocks(on_rows):
            rows = np.arange(first, first := first + len(block))
            # Rows past the mask mean that the file has changed, which its reader raises at the end.
            if kept := block if trained_on is None else block[np.flatnonzero(trained_on.take(rows, mode="clip"))]:
                yield kept

    def _sample_texts(self, split: Split, field: str) -> list[str]:
        def sample(blocks: Iterable[Block]) -> list[str]:
            return sample_texts(as_text(text) for block in blocks for text in self.task.texts(block, field))

        if split.title == "predict" and self.task.token_fields[field].target:
            return []
        if split.title == "train" and self.splits.streaming:
            return sample(islice(split.blocks(), 1))
        key = [field, cache_key(self.task)]
        return self._cached("sample", split, key, lambda writer: sample(split.blocks(writer.advance))).meta

    def _cached_table(self, what: str, split: Split, key: Any, encode: Callable[[Block], ExampleTable]) -> ExampleTable:
        key, check_key = self._key(what, split, key), [READER_VERSION, split.title, cache_key(self.task)]
        entry = table_entry(split, key, encode, f"{split.title}: {what}", check_key)
        return ExampleTable.from_arrays(entry.arrays, split.locate)

    def _cached(self, what: str, split: Split, key: Any, build: Callable[[Writer], Any]) -> Entry:
        key = self._key(what, split, key) | {"content": split.fingerprint}
        return self._cache.entry(key, build, description=f"{split.title}: {what}", corpus=split.files)

    def _key(self, what: str, split: Split, options: Any) -> dict[str, Any]:
        """All that decides an entry, but for the content."""
        # A copy of this pipeline opens the files again, and must find those that it has learned from.
        if self._fingerprints.setdefault(split.title, split.fingerprint) != split.fingerprint:
            raise changed_in_use(split.files)
        key = {"what": what, "reader": READER_VERSION, "options": options, "rules": asdict(self.learned.rules)}
        return key | {"class names": _class_names(split)}  # which the fingerprint of rows in memory leaves out


@dataclass(frozen=True)
class _Encoder:
    """Makes the table of a block. A worker is sent the tokenizers that are ready, without the pipeline behind them."""

    context: Context
    extras: Extras

    def __call__(self, block: Block) -> ExampleTable:
        return self.extras.add_to(self.context.task.encode(block, self.context), block)

    def __reduce__(self) -> tuple[Any, ...]:
        tokenizers: Any = self.context.tokenizers
        return _Encoder, (replace(self.context, tokenizers=tokenizers.ready()), self.extras)


def _read_identities(task: Task, block: Block) -> ExampleTable:
    digests = np.fromiter((xxhash.xxh3_64_intdigest(row.encode()) for row in task.identities(block)), np.uint64)
    links = {} if (found := task.links(block)) is None else {"links": found}
    return ExampleTable({}, np.ones(len(block), np.int8), {"digests": digests, **links}, block.locate)


@contextmanager
def _reporting(*splits: Split) -> Iterator[None]:
    """Trace an error about a row to its file: to a change in it, or to its downloaded copy."""
    parts = [part for split in splits for corpus in split.corpora for part in corpus.parts]
    with naming_copies(parts):
        try:
            yield
        except CorpusError:
            for file in (file for part in parts for file in part.stored_files):
                file.refuse_if_changed()
            raise


def _augment(context: Context, row: Row, rng: np.random.Generator) -> Row:
    return context.task.augment(row, rng, context)


def _class_names(split: Split) -> list[tuple[str, ...] | None]:
    return [corpus.class_names for corpus in split.corpora]


def _listed_classes(splits: Sequence[Split]) -> list[str]:
    return list(dict.fromkeys(name for split in splits for names in _class_names(split) for name in names or ()))


def _epoch_rows(split: Split, selection: Selection, given: Any) -> EpochRows:
    table, rows = selection.table, selection.rows
    by_corpus = np.split(rows, np.searchsorted(table.columns["corpus"][rows], range(1, len(split.corpora))))
    for corpus, left in zip(split.corpora, by_corpus, strict=True):
        if not len(left):
            reasons = describe_counts(selection.dropped) or "val_fraction, fold or train_fraction took all"
            raise CorpusError(f"no row of {corpus.name} is left for {split.title}: {reasons}")
    if isinstance(given, Mix):
        return MixedRows(by_corpus, given.shares(list(map(len, by_corpus))), table.lengths, tuple(table.fields))
    return EpochRows(rows, table.lengths, tuple(table.fields))
