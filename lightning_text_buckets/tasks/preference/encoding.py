"""Pairs as token ids. A pair that is too long keeps one prompt for both answers, and cuts both at one place."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from lightning_text_buckets.chats.cutting import shortened
from lightning_text_buckets.chats.encoder import ChatEncoder
from lightning_text_buckets.chats.ids import EncodedRow
from lightning_text_buckets.chats.messages import Chat
from lightning_text_buckets.chats.template import ANSWER
from lightning_text_buckets.store.ragged import Array, Ragged, common_start
from lightning_text_buckets.tasks.causal_lm.texts import as_prompts, content, with_end
from lightning_text_buckets.tasks.preference.reading import ChatPair, TextPair
from lightning_text_buckets.tokens import BadRow, FieldEncoder, Text
from lightning_text_buckets.tokens.base import Side


class EncodedPair(NamedTuple):
    """Two rows, each the prompt and then an answer. A pair with one answer has it twice.

    Attributes:
        full_lengths: Those of the rows before any cut.
        fits: Whether a cut has left room for the answers.
    """

    rows: Sequence[EncodedRow]
    full_lengths: Sequence[int]
    fits: bool = True


def encode_texts(
    pairs: Sequence[TextPair], prompts: Text, encoder: FieldEncoder, max_length: int | None, side: Side
) -> list[EncodedPair]:
    """A pretrained tokenizer gets a prompt and an answer as one text. A token with any of an answer is scored."""
    alone = as_prompts(prompts, encoder)
    sides = [_with_answer(alone.prompt, pairs, at, encoder) for at in (0, -1)]
    shared = np.minimum(*(common_start(alone.prompt, ids) for ids in sides))
    is_implicit = np.array([not pair.prompt for pair in pairs])
    shortest = np.minimum(*(ids.lengths for ids in sides))
    shared[is_implicit] = np.minimum(common_start(*sides), shortest - 1)[is_implicit]
    prompt, start = sides[0].first(shared), Ragged.repeated(alone.start, len(pairs))
    answers = [ids.last(ids.lengths - shared) for ids in sides]
    if max_length is not None:
        if (room := max_length - len(alone.start)) < 2:
            raise ValueError(f"max_length must be at least {len(alone.start) + 2}, to hold a token and the next")
        longest = np.maximum(*(ids.lengths for ids in answers))
        kept = np.minimum(shared, room - np.minimum(longest, room // 2))
        prompt = encoder.shorten(prompts, prompt, kept, side)
        answers = [ids.first(np.minimum(ids.lengths, room - kept)) for ids in answers]
    rows = zip(*(_rows(Ragged.concatenate([start, prompt, ids]), ids.lengths) for ids in answers), strict=True)
    return list(map(EncodedPair, rows, zip(*(ids.lengths + len(alone.start) for ids in sides), strict=True)))


def _with_answer(prompts: Ragged, pairs: Sequence[TextPair], at: int, encoder: FieldEncoder) -> Ragged:
    answers = [pair.answers[at] if pair.answers else "" for pair in pairs]
    if encoder.has_own_vocabulary:
        ids = Ragged.concatenate([prompts, encoder.content(pa.array(answers, pa.string()))])
    else:
        texts = [pair.prompt + answer for pair, answer in zip(pairs, answers, strict=True)]
        ids = content(pa.array(texts, pa.string()), encoder)
    if encoder.tokenizer.eos_id is None and (end := encoder.special_ids[1]):  # an encoder's, such as BERT's [SEP]
        return Ragged.concatenate([ids, Ragged.repeated(end, len(pairs))])
    return with_end(ids, encoder)


def _rows(ids: Ragged, answer_lengths: Array) -> list[EncodedRow]:
    spans = np.stack([ids.lengths - answer_lengths, ids.lengths], 1)
    return list(map(EncodedRow, np.split(ids.values, ids.starts[1:]), spans[:, None]))


def encode_chats(
    pairs: Sequence[ChatPair], encoder: ChatEncoder, max_length: int | None, side: Side
) -> list[EncodedPair]:
    """Each turn of an answer is scored as the model would write it."""
    encoded = []
    for at, (pair, rows) in enumerate(zip(pairs, _whole_chats(pairs, encoder), strict=True)):
        encoded.append(whole := EncodedPair(rows, [len(row.ids) for row in rows]))
        if max_length is not None and max(whole.full_lengths) > max_length:
            try:
                encoded[-1] = _cut(whole, pair, encoder, max_length, side)
            except BadRow as error:
                raise BadRow(str(error), at) from None
    return encoded


def _whole_chats(pairs: Sequence[ChatPair], encoder: ChatEncoder) -> list[list[EncodedRow]]:
    chats = [
        prompt.having(*prompt.messages, *(answers[at] if answers else ()))
        for prompt, answers in pairs
        for at in (0, -1)
    ]
    try:
        rows = encoder.rows(chats)
    except BadRow as error:
        raise BadRow(str(error), error.row // 2) from None
    if len(rows) > len(chats):
        chat = next(row.chat for at, row in enumerate(rows) if row.chat != at)
        raise BadRow(
            "an answer has several turns, and the chat template rewrites the earlier ones, so it is no single text to "
            "score. Pass a chat_template= that keeps them",
            chat // 2,
        )
    return [[chosen.tokens, rejected.tokens] for chosen, rejected in zip(rows[::2], rows[1::2], strict=True)]


def _cut(whole: EncodedPair, pair: ChatPair, encoder: ChatEncoder, max_length: int, side: Side) -> EncodedPair:
    """The prompt is cut as a chat's context is, for the longer answer."""

    def rows_after(chat: Chat) -> list[EncodedRow]:
        return _whole_chats([ChatPair(chat.before(-1), pair.answers)], encoder)[0]

    def measure(chat: Chat) -> tuple[int, int]:
        rows = rows_after(chat)
        longest = max(len(row.ids) for row in rows)
        prompt = max((int(row.spans[0, 0]) for row in rows if len(row.spans)), default=longest)
        return prompt, longest - prompt

    kept = shortened(pair.prompt.having(*pair.prompt.messages, ANSWER), measure, max_length, side)
    rows = whole.rows if kept is None else rows_after(kept)
    cut = [EncodedRow(row.ids[:max_length], np.minimum(row.spans, max_length)) for row in rows]
    return EncodedPair(cut, whole.full_lengths, fits=kept is not None)
