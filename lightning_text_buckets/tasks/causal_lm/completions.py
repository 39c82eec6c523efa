"""Rows of a language model, in which a prompt is followed by what is learned, and their truncation."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from lightning_text_buckets.common.spans import spans
from lightning_text_buckets.loading.batch import IGNORED_LABEL
from lightning_text_buckets.store.columns import TokenColumn
from lightning_text_buckets.store.ragged import Array, Ragged
from lightning_text_buckets.tokens import FieldEncoder, Text
from lightning_text_buckets.tokens.base import Side


@dataclass(frozen=True)
class Completions:
    """The ids of some rows, in parts.

    Attributes:
        prompt: The ids before the first label, without ``start``.
        completion: The rest, with any end token.
        labels: One for each id of ``completion``.
        start: The special ids that open every row.
        prompt_text: What ``prompt`` was made from, so that a template's fixed text can be spared.
        lost: The tokens that each row has lost to truncation already.
        is_blank: The rows that have no text to learn.
        noted: Masks of the rows that the user should hear of, by reason.
    """

    prompt: Ragged
    completion: Ragged
    labels: Array
    start: tuple[int, ...] = ()
    prompt_text: Text | None = None
    lost: Array | int = 0
    is_blank: Array | bool = False
    noted: Mapping[str, Array] = field(default_factory=dict)

    @classmethod
    def split(cls, ids: Ragged, labels: Array) -> "Completions":
        """From whole rows with a label for each id. A row without any label is all prompt."""
        places = np.flatnonzero(labels != IGNORED_LABEL)
        first = np.append(places, len(labels))[np.searchsorted(places, ids.starts)]
        prompt_lengths = np.minimum(first - ids.starts, ids.lengths)
        rest = spans(ids.starts + prompt_lengths, ids.lengths - prompt_lengths)
        return cls(ids.first(prompt_lengths), Ragged(ids.values[rest], ids.lengths - prompt_lengths), labels[rest])

    def column(self, encoder: FieldEncoder, max_length: int | Array | None, prompt_side: Side) -> TokenColumn:
        """Join the parts. A row that is too long is cut in the longer of the two, until each has half the room.

        The completion loses its end. So a row that has labels keeps one, and a completion that is cut has no end token.
        """
        full_lengths = len(self.start) + self.prompt.lengths + self.completion.lengths + self.lost
        cut = self if max_length is None else self._truncated(encoder, max_length - len(self.start), prompt_side)
        before = Ragged.concatenate([Ragged.repeated(self.start, len(full_lengths)), cut.prompt])
        ids = Ragged.concatenate([before, cut.completion])
        ignored = replace(before, values=np.full(len(before.values), IGNORED_LABEL))
        labels = Ragged.concatenate([ignored, replace(cut.completion, values=cut.labels)])
        lengths = ids.lengths.astype(np.int32), full_lengths.astype(np.int32)
        empty = full_lengths == len(self.start)
        values = {"labels": labels.values.astype(np.int32)}
        return TokenColumn(ids.values.astype(encoder.dtype), ids.starts, *lengths, empty, values)

    def _truncated(self, encoder: FieldEncoder, room: int | Array, prompt_side: Side) -> "Completions":
        if np.any(room < 2):
            raise ValueError(f"max_length must be at least {len(self.start) + 2}, to hold a token and the next")
        prompt, completion = self.prompt.lengths, self.completion.lengths
        kept_prompt = np.minimum(prompt, room - np.minimum(completion, room // 2))
        kept = np.minimum(completion, room - kept_prompt)
        return replace(
            self,
            prompt=encoder.shorten(self.prompt_text, self.prompt, kept_prompt, prompt_side),
            completion=self.completion.first(kept),
            labels=replace(self.completion, values=self.labels).first(kept).values,
        )
