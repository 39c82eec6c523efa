"""Chats, for a decoder-only model."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, Literal, cast

import numpy as np
import pyarrow as pa

from lightning_text_buckets.chats.encoder import NO_ROOM, ChatEncoder, ChatRow
from lightning_text_buckets.chats.ids import EncodedRow, joined
from lightning_text_buckets.chats.messages import Chat, Message, check_roles
from lightning_text_buckets.chats.template import ChatTemplate, is_jinja, read_template
from lightning_text_buckets.core.context import Context, SplitName, Tokenizers
from lightning_text_buckets.core.field import as_columns, as_text_columns, columns_in
from lightning_text_buckets.core.task import Peek, Task
from lightning_text_buckets.core.template import Template
from lightning_text_buckets.corpus import Block, Column, CorpusError, Wanted, WantedColumns
from lightning_text_buckets.store.columns import Strings, TokenColumn
from lightning_text_buckets.store.ragged import Array, Ragged
from lightning_text_buckets.store.table import ExampleTable
from lightning_text_buckets.tasks.causal_lm import layouts
from lightning_text_buckets.tasks.causal_lm.plain_text import PlainTextTask
from lightning_text_buckets.tasks.causal_lm.task import NOTHING_TO_LEARN, SCORED_SPLITS, DecoderTask, count_targets
from lightning_text_buckets.tasks.causal_lm.texts import column_text, one_text
from lightning_text_buckets.tasks.causal_lm.whole_chats import WholeChats
from lightning_text_buckets.tokens import BadRow, Text, whole
from lightning_text_buckets.tokens.huggingface import HuggingFace

_CELLS = (*layouts.USUAL_COLUMNS, "prompt", "completion", "system", "tools", "functions")


@dataclass(frozen=True)
class ChatTask(DecoderTask):
    """Each assistant turn is learned as the model would write it, after the context that it would be given.

    A chat is in ``messages`` or, without those, in ``prompt`` and ``completion``. With ``text`` too, each corpus is
    read in the first of these layouts that it has, and the last is plain text.
    """

    messages: Any = "messages"
    chat_template: Any = None
    prompt: Any = None
    completion: Any = None
    text: Column | None = None
    tools: Column | Literal[False] | None = None
    system: Column | Literal[False] | None = None
    roles: Mapping[str, str] | None = None
    chat: Literal[True] = True  # so that the DataModule that is made of these options has this task

    def __post_init__(self) -> None:
        check_roles(roles := self.roles or {})
        for name in "text", "tools", "system":
            if (column := getattr(self, name)) is not None and column is not False:
                self._set(**{name: as_columns(name, [column])[0]})
        prompt = None if self.prompt is None else as_text_columns("prompt", self.prompt)
        self._set(
            messages=None if self.messages is None else as_columns("messages", self.messages),
            chat_template=read_template(self.chat_template),
            prompt=prompt if prompt is None or len(prompt) == 1 else as_columns("prompt", self.prompt),
            completion=one_text("completion", self.completion),
            roles=dict(roles) or None,
        )

    # Reading.

    def for_corpus(self, peek: Peek) -> Task:
        """Where no column is named, a corpus has any layout. So has one of several that lacks the named columns."""
        is_named = any(each is not None for each in (self.messages, self.prompt, self.completion))
        if self.text is not None:
            return self
        names = ("prompt", "messages", "conversations") if self.messages is None else ("messages",)
        rows = [
            layouts.cells_of(block[:1], _CELLS)[0]
            for block in peek(self.mixed().columns("train"), several_only=is_named)
        ]
        found, *others = {layouts.layout_of(row, names) for row in rows} or [names[0]]
        if others or (found != names[0] and is_named):
            return self.mixed()
        return self if found in (None, names[0]) else replace(self, messages=found)

    def inherit(self, saved: Mapping[str, Any]) -> Task:
        """With a checkpoint's choices wherever the user made none."""
        is_named = any(each is not None for each in (self.messages, self.prompt, self.completion))
        kept = ["roles", "tools", "system", "text"] + ["messages", "prompt", "completion"] * (not is_named)
        inherited: dict[str, Any] = {name: saved.get(name) for name in kept if getattr(self, name) is None}
        return replace(self, **inherited)

    def mixed(self) -> "ChatTask":
        return replace(self, text="text" if self.text is None else self.text)

    def columns(self, split: SplitName) -> WantedColumns:
        given = {"tools": self.tools, "system": self.system}
        wanted = {
            name: layouts.sparse(name if each is None else each) for name, each in given.items() if each is not False
        }
        wanted |= {"functions": layouts.sparse("functions")} if self.tools is None else {}  # OpenAI's older name
        prompt, completion = self.prompt or ("prompt",), "completion" if self.completion is None else self.completion
        if self.text is not None and split != "predict":
            wanted |= layouts.numbered("messages", self.messages or ["messages"])
            wanted |= {"conversations": layouts.sparse("conversations")}
            wanted |= {"text": Wanted((self.text,), required=False, position=0, sparse=True)}
        elif self.messages is not None:
            return wanted | {"messages": Wanted(self.messages, "value")}
        sides = {"prompt": prompt[0]} if split == "predict" else {"prompt": prompt[0], "completion": completion}
        for position, (name, column) in enumerate(sides.items()):
            kind: Any = "text" if isinstance(column, Template) else "value"
            if "text" in wanted:
                wanted[name] = Wanted(columns_in([column]), kind, required=False, sparse=kind == "value")
            else:
                wanted[name] = Wanted(columns_in([column]), kind, position=position if column == name else None)
        return wanted | layouts.numbered("prompt", prompt[1:], first=1)

    def check_file(self, blocks: Iterator[Block], split: SplitName) -> Iterator[Block]:
        if split != "train" or self.text is not None:
            return blocks
        named = {name for name in ("tools", "system") if getattr(self, name) is not None}
        wanted = self.columns(split).items()
        return layouts.refuse_absent(blocks, {name: each for name, each in wanted if name in named or " " in name})

    def chats(self, block: Block, *, is_question: bool = False) -> list[Chat]:
        return layouts.each_row(
            block, self._cells(block), partial(layouts.chat_in, roles=self.roles, is_question=is_question)
        )

    def texts(self, block: Block, name: str) -> list[Text]:
        if self._is_plain_text(block):
            return self._plain_text.texts(block, name)
        return [
            pa.array([" ".join(each.content for each in chat.messages) for chat in self._readable(block)], pa.string())
        ]

    def identities(self, block: Block) -> Iterator[str]:
        """All that comes before the last answer."""
        if self._is_plain_text(block):
            return self._plain_text.identities(block)
        questions = (chat.question().messages for chat in self._readable(block))
        return (repr([(each.role, each.content, each.calls or None) for each in question]) for question in questions)

    # Encoding.

    def learn(self, blocks: Iterator[Block], tokenizers: Tokenizers) -> Mapping[str, Any]:
        """A checkpoint keeps the template, since the tokenizer's may be edited, and the model knows only this one."""
        return {"chat": asdict(ChatTemplate.of(tokenizers.given("text"), tokenizers["text"], self.chat_template))}

    def template(self, context: Context) -> ChatTemplate:
        kept = ChatTemplate(**context.learned.facts["chat"])
        return replace(kept, source=self.chat_template) if is_jinja(self.chat_template or "") else kept

    def end_ids(self, context: Context) -> list[int]:
        return list(dict.fromkeys(super().end_ids(context) + self._encoder(context).end_ids))

    def encode(self, block: Block, context: Context) -> ExampleTable:
        if context.split in ("train", "val") and not context.learned.rules.chats_by_turn:
            return WholeChats(self.template(context)).encode(block, context)
        if self._is_plain_text(block):
            return self._encode_plain_text(block, context)
        limits, encoder = context.limits, self._encoder(context)
        limit = limits.max_length["text"], limits.sides.get("text", "left")
        chats = self.chats(block, is_question=context.split == "predict")
        try:
            if context.split == "predict":
                questions = [chat.question() if chat.messages[-1].role == "assistant" else chat for chat in chats]
                tokens = replace(_column(*encoder.prompts(questions, *limit), context), values={})
                return ExampleTable({"text": tokens}, np.ones(len(block), np.int8), {}, block.locate)
            rows = encoder.rows(chats, *limit)
        except BadRow as error:
            raise CorpusError(f"{block.locate(error.row)}: in the messages, {error}") from None
        tokens = _column([row.tokens for row in rows], np.array([row.full_length for row in rows]), context)
        columns = {"input_rows": np.array([row.chat for row in rows]), "whole text": tokens.full_lengths}
        if context.split in SCORED_SPLITS:
            columns |= _prompts_and_references(rows, encoder, block)
        targets, has_no_room = count_targets(tokens), np.array([not row.fits for row in rows])
        masks = {"untrainable": {NOTHING_TO_LEARN: (targets == 0) & ~has_no_room}, "dropped": {NO_ROOM: has_no_room}}
        return ExampleTable({"text": tokens}, targets, columns, block.locate, **masks)

    def _encode_plain_text(self, block: Block, context: Context) -> ExampleTable:
        """With the columns of a table of chats. A text has no answer to score."""
        table = self._plain_text.encode(block, replace(context, split="train"))
        tokens, columns = table.fields["text"], dict(table.columns)
        if context.split in SCORED_SPLITS:
            columns["prompts"] = Ragged(tokens.ids[tokens.starts].astype(np.int32), np.ones(len(table), np.int64))
            columns["references"] = Strings.from_lists([[]] * len(table))
        fields = {"text": replace(tokens, values={"labels": tokens.values["labels"].astype(np.int32)})}
        targets, dropped = table.targets.astype(np.int32), {NO_ROOM: np.zeros(len(table), bool)}
        return replace(table, fields=fields, targets=targets, columns=columns, dropped=dropped)

    def _encoder(self, context: Context) -> ChatEncoder:
        return ChatEncoder(self.template(context), cast(HuggingFace, context.tokenizers["text"]))

    @cached_property
    def _plain_text(self) -> PlainTextTask:
        return PlainTextTask("text" if self.text is None else self.text)

    def _is_plain_text(self, block: Block) -> bool:
        if "text" not in block.fields or not any(block.fields["text"][0].to_pylist()):
            return False
        return not any(row[name] for row in self._cells(block) for name in (*layouts.USUAL_COLUMNS, "completion"))

    def _cells(self, block: Block) -> list[dict[str, list[Any]]]:
        fields = dict(block.fields)
        for name, column in ("prompt", (self.prompt or [None])[0]), ("completion", self.completion):
            if isinstance(column, Template) and name in fields:
                fields[name] = [whole(column_text(block, name, column))]
        return layouts.cells_of(replace(block, fields=fields), _CELLS)

    def _readable(self, block: Block) -> Iterator[Chat]:
        """A row that is no chat stands as its own text, since only ``encode`` knows by which rules to refuse it."""
        for cells in self._cells(block):
            try:
                yield layouts.chat_in(cells, self.roles, is_question=not cells["completion"])
            except ValueError:
                yield Chat([Message("user", f"a row of {cells}")])


def _column(rows: Sequence[EncodedRow], full_lengths: Array, context: Context) -> TokenColumn:
    (ids, labels), dtype = joined(rows), context.encoders["text"].dtype
    lengths = ids.lengths.astype(np.int32), full_lengths.astype(np.int32)
    return TokenColumn(ids.values.astype(dtype), ids.starts, *lengths, ids.lengths == 0, {"labels": labels})


def _prompts_and_references(rows: Sequence[ChatRow], encoder: ChatEncoder, block: Block) -> dict[str, Any]:
    """A chat is scored once, by its last turn. The reference is decoded from that turn's ids, as a prediction is."""
    is_last = [row.chat != following.chat for row, following in pairwise(rows)] + [True]
    scored = {at: row for at, row in enumerate(rows) if is_last[at] and len(row.answer) and row.fits}
    try:
        prompts = dict(zip(scored, encoder.prompts([row.question for row in scored.values()])[0], strict=False))
    except BadRow as error:
        raise CorpusError(f"{block.locate(rows[list(scored)[error.row]].chat)}: in the messages, {error}") from None
    ids = [prompts[at].ids if at in scored else row.tokens.ids[:1] for at, row in enumerate(rows)]
    references = [[encoder.tokenizer.decode(row.answer)] if at in scored else [] for at, row in enumerate(rows)]
    lengths = np.array(list(map(len, ids)), np.int64)
    return {
        "prompts": Ragged(np.concatenate(ids).astype(np.int32), lengths),
        "references": Strings.from_lists(references),
    }
