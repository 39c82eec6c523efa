"""A question with a context, in windows, and the tokens of its answer in each."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from lightning_text_buckets.common.arguments import flag
from lightning_text_buckets.core.context import Context, SplitName, Tokenizers
from lightning_text_buckets.core.field import as_columns
from lightning_text_buckets.core.objective import Objective
from lightning_text_buckets.core.parts import Part
from lightning_text_buckets.core.task import Task, rows_as_text
from lightning_text_buckets.core.tokenized import is_blank
from lightning_text_buckets.corpus import Block, CorpusError, Wanted, WantedColumns
from lightning_text_buckets.loading.inputs import Derived, Inputs, PerRow, PerToken
from lightning_text_buckets.store.columns import Strings
from lightning_text_buckets.store.ragged import Array
from lightning_text_buckets.store.table import ExampleTable
from lightning_text_buckets.tasks.question_answering.annotations import read_annotations
from lightning_text_buckets.tasks.question_answering.decoding import Answer, merge_windows
from lightning_text_buckets.tasks.question_answering.metrics import in_latin_script
from lightning_text_buckets.tasks.question_answering.objective import SpanExtraction
from lightning_text_buckets.tasks.question_answering.windows import Targets, passages_of, question_and_context
from lightning_text_buckets.tokens import Text

_SQUAD_LISTS = ("data", "paragraphs", "qas")


@dataclass(frozen=True)
class QuestionAnsweringTask(Task):
    """Each window has labels of its own, and adds one term to the loss. Its DataModule describes the options."""

    question: Any = "question"
    context: Any = "context"
    answers: Any = "answers"
    no_answer: bool | None = None

    windows = "by default"
    default_overlap = 0.25
    learns_from_sample = True
    caches_facts = True

    def __post_init__(self) -> None:
        for name in "question", "context":
            if isinstance(column := getattr(self, name), list | tuple) or not as_columns(name, column):
                raise ValueError(f"{name} takes one column, got {column!r}")
        if len(answers := as_columns("answers", self.answers)) not in (1, 2):
            raise ValueError(f"answers takes one column, or those of the texts and the starts, got {self.answers!r}")
        self._set(answers=answers, no_answer=None if self.no_answer is None else flag("no_answer", self.no_answer))

    def columns(self, split: SplitName) -> WantedColumns:
        texts = {"question": Wanted((self.question,), within=_SQUAD_LISTS), "context": Wanted((self.context,))}
        return texts if split == "predict" else texts | {"answers": Wanted(self.answers, "value")}

    def texts(self, block: Block, name: str) -> list[Text]:
        return [_text_column(block, "question"), _text_column(block, "context")]

    def identities(self, block: Block) -> Iterator[str]:
        """A model that has learned the answers in a passage is no stranger to other questions on it."""
        return rows_as_text([_text_column(block, "context")])

    def learn(self, blocks: Iterator[Block], tokenizers: Tokenizers) -> Mapping[str, Any]:
        if self.no_answer is not None:
            return {"no_answer": self.no_answer}
        facts = {}
        for block in blocks:
            facts["no_answer"] = not all(read_annotations(block))
            if facts["no_answer"]:
                break
        return facts

    def encode(self, block: Block, context: Context) -> ExampleTable:
        split, contexts = context.split, _text_column(block, "context")
        for name in ("question", "context") if split != "predict" else ():
            if (is_empty := is_blank(_text_column(block, name))).any():
                raise CorpusError(f"{block.locate(int(is_empty.argmax()))}: the {name} is empty. Delete the row")
        whole = question_and_context(block, context)
        windows, noted = context.windows(whole, block), {"an empty context": is_blank(contexts)}
        columns, dropped = dict[str, Any](), {}
        if split != "predict":
            annotations = read_annotations(block)
            targets = Targets.of(annotations, contexts.to_pylist(), whole, block)
            if split == "train":  # in evaluation, the answers must have no say in what the model sees
                self._check_is_answered(annotations, block, context)
                windows = targets.windows_that_hold(windows, block, context) if context.limits.splits else windows
                dropped["an answer that is cut off"] = windows.take(targets.left_out(windows))
            else:
                references = Strings.from_lists(list(dict.fromkeys(each.text for each in row)) for row in annotations)
                columns = {"references": windows.take(references), "is_latin": windows.take(in_latin_script(contexts))}
            columns |= dict(zip(SpanExtraction.label_keys, targets.positions(windows).T, strict=True))
            noted |= targets.noted
        if split != "train":
            columns["passage"], columns["passage_start"] = passages_of(windows, contexts.to_pylist())
        noted = {reason: windows.take(rows) for reason, rows in noted.items()}
        ones = np.ones(len(windows.rows), np.int8)
        return windows.table("text", block, ones, columns, noted=noted, dropped=dropped)

    def inputs(self, context: Context) -> Inputs:
        inputs: dict[str, Any] = dict(context.text_inputs())
        for key in SpanExtraction.label_keys if context.split != "predict" else ():
            if inputs["input_ids"].left:
                inputs[f"unpadded_{key}"] = PerRow(key, to_model=False)
                inputs[key] = Derived(partial(_after_padding, f"unpadded_{key}"))
            else:
                inputs[key] = PerRow(key)
        if context.split != "train":
            inputs |= {key: PerToken("text", key, pad=-1, to_model=False) for key in ("char_starts", "char_ends")}
            scored = () if context.split == "predict" else ("references", "is_latin")
            inputs |= {key: PerRow(key, to_model=False) for key in ("passage", "passage_start", *scored)}
        return inputs

    def objective(self, context: Context) -> Objective:
        return SpanExtraction(context.learned.facts.get("no_answer") if self.no_answer is None else self.no_answer)

    def merge(self, parts: Sequence[Part]) -> Answer:
        return merge_windows(parts)

    def read_prediction(self, value: Answer, data: Any) -> dict[str, Any]:
        return value.as_prediction()

    def _check_is_answered(self, annotations: Sequence[Any], block: Block, context: Context) -> None:
        """A stream shows ``learn`` only its first rows, and a checkpoint may have been trained on another corpus."""
        if self.no_answer is None and context.learned.facts.get("no_answer") is False and not all(annotations):
            raise CorpusError(
                f"{block.locate(list(map(bool, annotations)).index(False))}: this question has no answer, but all "
                "those that the model was set up by have one. Pass no_answer=True, so that it may answer nothing"
            )


def _text_column(block: Block, name: str) -> pa.Array:
    columns = block.fields[name]
    if len(columns) > 1 or not pa.types.is_string(columns[0].type):
        raise CorpusError(f"{block.locate(0)}: the {name} must be one text, and not a list, in every row")
    return columns[0]


def _after_padding(key: str, arrays: Mapping[str, Array]) -> Array:
    """A packed batch has no mask, and its positions count from each row's start."""
    return arrays[key] + (arrays["attention_mask"].argmax(1) if "attention_mask" in arrays else 0)
