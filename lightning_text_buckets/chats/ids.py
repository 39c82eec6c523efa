"""Rows of a template's text as token ids and labels."""

import json
import uuid
from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from lightning_text_buckets.chats.template import ESCAPE, ChatTemplate
from lightning_text_buckets.chats.turns import Row
from lightning_text_buckets.common.spans import spans
from lightning_text_buckets.loading.batch import IGNORED_LABEL
from lightning_text_buckets.store.ragged import Array, Ragged, common_start
from lightning_text_buckets.tokens import BadRow
from lightning_text_buckets.tokens.backend import Backend
from lightning_text_buckets.tokens.huggingface import HuggingFace

_MARK_PREFIX = uuid.uuid4().hex


class EncodedRow(NamedTuple):
    """The ids of a row, with the first place and the end of each span that is learned, as ``[spans, 2]``."""

    ids: Array
    spans: Array


class RowEncoder:
    """Tokenizes what one template has written. Only the marks that the template itself wrote become their tokens."""

    def __init__(self, template: ChatTemplate, tokenizer: HuggingFace) -> None:
        self._template, self._tokenizer = template, tokenizer
        self._mark_ids = [id_ for id_ in map(tokenizer._token_id, template.marks) if id_ is not None]

    def encode(self, rows: Sequence[Row]) -> list[EncodedRow]:
        """A token with any of a learned span is learned.

        A place in a text is found among its tokens by tokenizing the text before it. No token reaches over a mark, so
        that need only begin at the last one.
        """
        if not rows:
            return []
        ids = self._ids([row.text for row in rows])
        is_mark = np.isin(ids.values, self._mark_ids)
        mark_places, marks = np.flatnonzero(is_mark).tolist(), ids.keep(is_mark)
        pieces, numbers, origins = dict[str, int](), list[int](), list[int]()
        for at, (text, learned) in enumerate(rows):
            starts = [mark.start() for mark in self._template.mark_pattern.finditer(text)]
            if len(starts) != marks.lengths[at]:
                if ESCAPE in text:
                    raise BadRow("a message has the text of a special token, which this tokenizer cannot spell out", at)
                starts = []
            for place in (place for span in learned for place in (span.start, span.end)):
                mark = bisect_left(starts, place) - 1
                numbers.append(pieces.setdefault(text[starts[mark] if mark >= 0 else 0 : place], len(pieces)))
                origins.append(mark_places[marks.starts[at] + mark] if mark >= 0 else ids.starts[at])
        counts = np.array([len(row.learned) for row in rows], np.int64)
        before, firsts = self._ids(list(pieces)).take(np.array(numbers, np.int64)), np.array(origins, np.int64)
        row_starts, row_ends = (np.repeat(each, 2 * counts) for each in (ids.starts, ids.starts + ids.lengths))
        lengths = np.minimum(before.lengths, row_ends - firsts)
        shared = common_start(before, Ragged(ids.values[spans(firsts, lengths)], lengths))
        shared[1::2] += shared[1::2] < before.lengths[1::2]
        places = (np.minimum(firsts + shared, row_ends) - row_starts).reshape(-1, 2)
        return list(map(EncodedRow, np.split(ids.values, ids.starts[1:]), np.split(places, counts.cumsum()[:-1])))

    def _ids(self, texts: list[str]) -> Ragged:
        plain = ["" if ESCAPE in text else text for text in texts]
        ids = self._tokenizer._content(pa.array(plain, pa.string()), target=False)
        if plain == texts:
            return ids
        backend, originals = self._strict_backend
        prefixed = [self._template.mark_pattern.sub(rf"{_MARK_PREFIX}\g<0>", text) for text in texts]
        others = backend.content([each.replace(ESCAPE, "") if ESCAPE in each else "" for each in prefixed])
        return Ragged.concatenate([ids, Ragged.from_lists([originals.get(id_, id_) for id_ in row] for row in others)])

    @cached_property
    def _strict_backend(self) -> tuple[Backend, dict[int | None, int]]:
        """A tokenizer that knows a mark only after a prefix, and the real id of each token that it numbers anew."""
        definition, marks = json.loads(self._tokenizer._definition), set(self._template.marks)
        for token in definition["added_tokens"]:
            token["content"] = _MARK_PREFIX * (token["content"] in marks) + token["content"]
        backend = Backend(json.dumps(definition))
        return backend, {backend.token_id(token["content"]): token["id"] for token in definition["added_tokens"]}


def joined(rows: Sequence[EncodedRow]) -> tuple[Ragged, Array]:
    """The ids of some rows, and the label of each."""
    ids = Ragged(np.concatenate([row.ids for row in rows]), np.array([len(row.ids) for row in rows]))
    starts, ends = np.concatenate([row.spans + start for row, start in zip(rows, ids.starts, strict=True)]).T
    labels, learned = np.full(len(ids.values), IGNORED_LABEL, np.int32), spans(starts, ends - starts)
    labels[learned] = ids.values[learned]
    return ids, labels
