"""Chats as token ids, within a limit on their length."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from lightning_text_buckets.chats.cutting import shortened
from lightning_text_buckets.chats.ids import EncodedRow, RowEncoder
from lightning_text_buckets.chats.messages import Chat
from lightning_text_buckets.chats.rows import RowWriter
from lightning_text_buckets.chats.template import ChatTemplate
from lightning_text_buckets.chats.turns import Row
from lightning_text_buckets.store.ragged import Array
from lightning_text_buckets.tokens import BadRow
from lightning_text_buckets.tokens.base import Side
from lightning_text_buckets.tokens.huggingface import HuggingFace

NO_ROOM = "a system turn, tools and role headers that fill max_length"


class ChatRow(NamedTuple):
    """One row of a chat.

    Attributes:
        chat: The chat's position among those that were given.
        tokens: The row, within the limit.
        full_length: Its length before any cut.
        question: What its last learned turn answers, after any cut.
        answer: The ids of that turn, whole.
        fits: Whether a cut could bring it within the limit. If not, ``tokens`` has no span, and is of no use.
    """

    chat: int
    tokens: EncodedRow
    full_length: int
    question: Chat
    answer: Array
    fits: bool = True


class ChatEncoder:
    """Encodes chats with one template and tokenizer. Raises ``BadRow`` with the position of a chat that it cannot."""

    def __init__(self, template: ChatTemplate, tokenizer: HuggingFace) -> None:
        self.tokenizer, self._writer, self._encoder = tokenizer, RowWriter(template), RowEncoder(template, tokenizer)

    @property
    def end_ids(self) -> list[int]:
        """The tokens with which a model ends its turn."""
        return [id_ for id_ in map(self.tokenizer._token_id, self._writer.turns.end_marks) if id_ is not None]

    def rows(self, chats: Sequence[Chat], max_length: int | None = None, side: Side = "left") -> list[ChatRow]:
        """One row or several for each chat. ``side`` is where a message loses text, if one has to."""
        written = list[tuple[int, Row]]()
        for at, chat in enumerate(chats):
            with _blaming(at):
                written += [(at, row) for row in self._writer.rows(chat)]
        try:
            encoded = self._encoder.encode([row for _, row in written])
        except BadRow as error:
            raise BadRow(str(error), written[error.row][0]) from None
        rows = []
        for (at, row), tokens in zip(written, encoded, strict=True):
            rows.append(_chat_row(at, chats[at], row, tokens))
            if max_length is not None and len(tokens.ids) > max_length:
                with _blaming(at):
                    rows[-1] = self._cut(rows[-1], chats[at], row, max_length, side)
        return rows

    def prompts(
        self, chats: Sequence[Chat], max_length: int | None = None, side: Side = "left"
    ) -> tuple[list[EncodedRow], Array]:
        """What a model goes on from to answer each chat, and its length before any cut."""
        texts = []
        for at, chat in enumerate(chats):
            with _blaming(at):
                texts.append(Row(self._writer.prompt(chat)))
        rows = self._encoder.encode(texts)
        lengths = np.array([len(row.ids) for row in rows])
        for at in np.flatnonzero(lengths > (max_length or np.inf)).tolist():
            with _blaming(at):
                chat = chats[at].having(*(message.muted() for message in chats[at].messages))
                kept = shortened(chat, lambda each: (self.prompts([each])[1][0], 0), max_length or 0, side)
                if kept is None:
                    raise ValueError(f"there are {NO_ROOM}={max_length}. Raise that")
                rows[at] = self.prompts([kept])[0][0]
        return rows, lengths

    def _cut(self, whole: ChatRow, chat: Chat, row: Row, max_length: int, side: Side) -> ChatRow:
        """Turns that other rows learn are only context here. An answer that loses its end has no end token."""

        def last_row(chat: Chat) -> ChatRow:
            *_, row = self._writer.rows(chat)
            return _chat_row(whole.chat, chat, row, self._encoder.encode([row])[0])

        def measure(chat: Chat) -> tuple[int, int]:
            found = last_row(chat)
            end = found.tokens.spans[-1, 1]
            return end - len(found.answer), len(found.answer)

        own, kept = {span.message for span in row.learned}, None
        if own:
            messages = [each if at in own else each.muted() for at, each in enumerate(chat.messages[: max(own) + 1])]
            kept = shortened(chat.having(*messages), measure, max_length, side)
        if kept is None:
            return whole._replace(
                tokens=EncodedRow(whole.tokens.ids[:max_length], whole.tokens.spans[:0]), fits=not own
            )
        cut = last_row(kept)
        tokens = EncodedRow(cut.tokens.ids[:max_length], np.minimum(cut.tokens.spans, max_length))
        return cut._replace(tokens=tokens, full_length=whole.full_length)


def _chat_row(at: int, chat: Chat, row: Row, tokens: EncodedRow) -> ChatRow:
    if not row.learned:
        return ChatRow(at, tokens, len(tokens.ids), chat.question(), tokens.ids[:0])
    last = row.learned[-1].message
    first_span = next(number for number, span in enumerate(row.learned) if span.message == last)
    answer = tokens.ids[tokens.spans[first_span, 0] : tokens.spans[-1, 1]]
    return ChatRow(at, tokens, len(tokens.ids), chat.before(last), answer)


@contextmanager
def _blaming(chat: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise BadRow(str(error), chat) from None
