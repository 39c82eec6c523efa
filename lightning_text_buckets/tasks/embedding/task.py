"""An anchor, its positive and any hard negatives, with a key by which equal texts are known."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from lightning_text_buckets.batching import MaxTokens
from lightning_text_buckets.batching.no_repeats import TEXT_KEYS
from lightning_text_buckets.common.arguments import one_of
from lightning_text_buckets.core.context import Context, SplitName
from lightning_text_buckets.core.field import Field, TextColumn, as_text_columns, columns_in
from lightning_text_buckets.core.objective import Objective
from lightning_text_buckets.core.task import Peek, Task
from lightning_text_buckets.core.template import Template
from lightning_text_buckets.corpus import Block, Wanted, WantedColumns
from lightning_text_buckets.loading.inputs import Derived, Inputs, PerRow
from lightning_text_buckets.store.ragged import Ragged
from lightning_text_buckets.store.table import ExampleTable
from lightning_text_buckets.tasks.embedding.encoding import Encoding
from lightning_text_buckets.tasks.embedding.negatives import Negatives, padded_others, padded_rows
from lightning_text_buckets.tasks.embedding.objective import Contrastive
from lightning_text_buckets.tasks.embedding.texts import Texts
from lightning_text_buckets.tokens import Text

SIDES = ("anchor", "positive")
_USUAL_NEGATIVES = ("negative", "negatives", "negative_0", "negative_1")
_FURTHER_NEGATIVES = tuple(f"negative_{number}" for number in range(2, 257))


@dataclass(frozen=True)
class EmbeddingTask(Task):
    """Each pair of an anchor and a positive adds one term to the loss. Its DataModule describes the options.

    Attributes:
        needs_negatives: Whether every row to train on must have the columns of ``negatives``.
        parts: The policy by which the texts of a training batch are encoded.
    """

    anchor: Any = "anchor"
    positive: Any = "positive"
    negatives: Any = None
    needs_negatives: bool = True
    embed: str = field(default="anchor", metadata={"compared": False})
    parts: Any = field(default=MaxTokens(), metadata={"compared": False, "encodes": False})

    def __post_init__(self) -> None:
        for name in SIDES:
            if isinstance(given := getattr(self, name), Sequence) and not isinstance(given, str):
                raise ValueError(f"{name} takes one column, got {given!r}; a Template joins several")
            self._set(**{name: as_text_columns(name, given)[0]})
        if self.negatives is not None:
            self._set(negatives=as_text_columns("negatives", self.negatives))
        one_of("embed", self.embed, SIDES)
        for negative in self.negatives or ():
            if not isinstance(negative, Template) and len(_fixed(self.positive) or ()) > 2:
                raise ValueError(
                    f"The negatives in {negative!r} must look like the positives, whose Template joins several "
                    "columns. Give negatives= a Template too, or [] for none."
                )

    @property
    def token_fields(self) -> dict[str, Field]:
        return {"anchor": Field(self.anchor), "positive": Field(self.positive), "negative": Field()}

    def for_corpus(self, peek: Peek) -> Task:
        """Finds the usual columns of negatives. Named ones that some row has need not be in every row or corpus."""
        if any(isinstance(column, int) for column in columns_in([self.anchor, self.positive, *(self.negatives or ())])):
            return self
        if self.negatives is not None:
            return replace(self, needs_negatives=self._found(peek, self.negatives) != list(self.negatives))
        found = self._found(peek, _USUAL_NEGATIVES)
        found += self._found(peek, _FURTHER_NEGATIVES) if _USUAL_NEGATIVES[-1] in found else []
        return replace(self, negatives=found, needs_negatives=False)

    def inherit(self, saved: Mapping[str, Any]) -> Task:
        return replace(self, negatives=saved["negatives"], needs_negatives=False) if self.negatives is None else self

    def columns(self, split: SplitName) -> WantedColumns:
        if split == "predict":
            return self._sides([self.embed])
        is_sparse = not self.needs_negatives
        wanted = partial(Wanted, required=split == "train" and not is_sparse, sparse=is_sparse)
        negatives = {_negatives(at): wanted(columns_in([each])) for at, each in enumerate(self.negatives or ())}
        return self._sides(SIDES) | negatives

    def texts(self, block: Block, name: str) -> list[Text]:
        if name == "negative":
            return [each.text for each in self._negatives_in(block)]
        return [self._side_in(block, name, lists=name == "positive").text] if name in block.fields else []

    def identities(self, block: Block) -> Iterator[str]:
        """A query that was trained on is no test, whichever of its positives it is held out with."""
        return iter(self._side_in(block, "anchor").content)

    def links(self, block: Block) -> Ragged:
        """A pair is no test if it was trained on the other way round. A sum of keys is the same in either order."""
        positives = self._side_in(block, "positive", lists=True)
        pairs = self._side_in(block, "anchor").keys()[positives.rows] + positives.keys()
        return Ragged(pairs, np.bincount(positives.rows, minlength=len(block)))

    def encode(self, block: Block, context: Context) -> ExampleTable:
        if context.split == "predict":
            column = self._side_in(block, self.embed).tokenize(block, context, self.embed)
            return ExampleTable({self.embed: column}, np.ones(len(block), np.int8), {}, block.locate)
        positives = self._side_in(block, "positive", lists=True)
        rows = positives.rows
        sides = {"anchor": self._side_in(block, "anchor").take(rows), "positive": positives}
        fields = {name: each.tokenize(block, context, name) for name, each in sides.items()}
        keys = [Ragged(each.keys(), np.ones(len(rows), np.int64)) for each in sides.values()]
        dropped = {f"an empty {name}": each.values == 0 for name, each in zip(SIDES, keys, strict=True)}
        columns: dict[str, Any] = {"input_rows": rows}
        if self.negatives:
            negatives = Negatives.of(self._negatives_in(block), block, context, rows)
            fields["negative"], columns["other_negatives"] = negatives.longest, negatives.others
            keys.append(negatives.keys)
        columns[TEXT_KEYS] = Ragged.concatenate(keys)
        return ExampleTable(fields, np.ones(len(rows), np.int8), columns, block.locate, dropped=dropped)

    def inputs(self, context: Context) -> Inputs:
        """Every field is padded on the right, whatever its tokenizer asks, since nothing is generated."""
        first = replace(context.tokens("anchor"), left=False)
        if context.split == "predict":
            return {"input_ids": replace(first, field=self.embed)}
        inputs: dict[str, Any] = {"input_ids": first}
        for name in ("positive", "negative") if self.negatives else ("positive",):
            inputs[f"{name}_ids"] = replace(context.tokens(name), left=False)
        if self.negatives:
            inputs["other_negatives"] = PerRow(
                "other_negatives", to_model=False, convert=partial(padded_others, first.pad)
            )
        encoding = Encoding(self.parts if context.split == "train" else MaxTokens(), first.pad)
        return inputs | {
            "text_keys": PerRow(TEXT_KEYS, to_model=False, convert=padded_rows),
            "encoding": Derived(partial(_constant, encoding), to_model=False),
        }

    def objective(self, context: Context) -> Objective:
        fixed = {"query": _fixed(self.anchor), "document": _fixed(self.positive)}
        return Contrastive(templates={role: each for role, each in fixed.items() if each})

    def _found(self, peek: Peek, texts: Sequence[TextColumn]) -> list[TextColumn]:
        """The texts for which any of the first rows has a value, of whatever form."""
        sparse = partial(Wanted, kind="value", required=False, sparse=True)
        wanted = {_negatives(at): sparse(columns_in([each])) for at, each in enumerate(texts)}
        blocks = peek(self._sides(SIDES) | wanted) if texts else []
        columns = ((name, column) for block in blocks for name, own in block.fields.items() for column in own)
        present = {name for name, column in columns if any(cell != b"null" for cell in column.to_pylist())}
        return [each for name, each in zip(wanted, texts, strict=True) if name in present]

    def _sides(self, names: Sequence[str]) -> dict[str, Wanted]:
        return {name: Wanted(columns_in([getattr(self, name)])) for name in names}

    def _side_in(self, block: Block, name: str, *, lists: bool = False) -> Texts:
        return Texts.read(block, name, _fixed(getattr(self, name)), lists=lists)

    def _negatives_in(self, block: Block) -> list[Texts]:
        """A plain column takes the positives' template, or else the model would learn to look for that."""
        return [
            Texts.read(block, _negatives(at), _fixed(each) or _fixed(self.positive), lists=True)
            for at, each in enumerate(self.negatives or ())
            if _negatives(at) in block.fields
        ]


def _negatives(number: int) -> str:
    """The name under which a block has one of the columns of negatives."""
    return f"negatives_{number + 1}" if number else "negatives"


def _fixed(column: Any) -> Sequence[str] | None:
    return column.fixed_texts if isinstance(column, Template) else None


def _constant(value: Any, arrays: Mapping[str, Any]) -> Any:
    return value
