"""A row is a pair, with a field for each answer, so that no policy, rank or filter can part the two."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import compress
from typing import Any, Literal, cast

import numpy as np
import pyarrow as pa

from lightning_text_buckets.chats.encoder import NO_ROOM, ChatEncoder
from lightning_text_buckets.chats.ids import EncodedRow, joined
from lightning_text_buckets.chats.messages import check_roles
from lightning_text_buckets.chats.template import ChatTemplate, is_jinja, read_template
from lightning_text_buckets.core.context import Context, SplitName, Tokenizers
from lightning_text_buckets.core.field import Field, as_columns, as_text_columns, columns_in
from lightning_text_buckets.core.objective import Objective
from lightning_text_buckets.core.task import Peek, Task
from lightning_text_buckets.core.template import Template
from lightning_text_buckets.corpus import Block, Column, CorpusError, Wanted, WantedColumns
from lightning_text_buckets.loading.batch import IGNORED_LABEL
from lightning_text_buckets.loading.inputs import Inputs, PerRow, PerToken, Tokens
from lightning_text_buckets.store.columns import TokenColumn
from lightning_text_buckets.store.ragged import Array, Ragged, common_start
from lightning_text_buckets.store.table import ExampleTable
from lightning_text_buckets.tasks.causal_lm import layouts
from lightning_text_buckets.tasks.causal_lm.task import padded_prompts
from lightning_text_buckets.tasks.causal_lm.texts import as_prompts, column_text, one_text
from lightning_text_buckets.tasks.preference.encoding import EncodedPair, encode_chats, encode_texts
from lightning_text_buckets.tasks.preference.reading import (
    ANSWERS,
    CELLS,
    LIKELY_PROMPTS,
    PROMPTS,
    ChatPair,
    TextPair,
    as_saved,
    has_messages,
    pair_in,
    unread_prompts,
)
from lightning_text_buckets.tokens import BadRow, Text, whole
from lightning_text_buckets.tokens.base import Side
from lightning_text_buckets.tokens.huggingface import HuggingFace

_MOST_WITHOUT_PROMPT = 0.1  # as a share of a file's first rows


@dataclass(frozen=True)
class PreferenceTask(Task):
    """Its fields are ``chosen`` and ``rejected``, each the prompt and then that answer. A pair is one target."""

    evaluates_as_trained = True

    prompt: Any = None
    chosen: Column = "chosen"
    rejected: Column = "rejected"
    chat: bool = False
    chat_template: Any = None
    tools: Column | Literal[False] | None = None
    system: Column | Literal[False] | None = None
    roles: Mapping[str, str] | None = None

    def __post_init__(self) -> None:
        check_roles(roles := self.roles or {})
        for name in (*ANSWERS, "tools", "system"):
            if name in ANSWERS or ((column := getattr(self, name)) is not None and column is not False):
                self._set(**{name: as_columns(name, [getattr(self, name)])[0]})
        if self.prompt is not None and self.prompt is not False:
            is_several = len(as_text_columns("prompt", self.prompt)) > 1
            self._set(prompt=as_columns("prompt", self.prompt) if is_several else one_text("prompt", self.prompt))
        is_chat = self.chat or bool(roles or self.chat_template or self.tools or self.system)
        self._set(chat=is_chat, chat_template=read_template(self.chat_template), roles=dict(roles) or None)

    # Reading.

    @property
    def token_fields(self) -> Mapping[str, Field]:
        return dict.fromkeys(ANSWERS, Field())

    def for_corpus(self, peek: Peek) -> Task:
        """Messages in the first rows of a corpus make chats of all."""
        blocks = () if self.chat else peek(self.columns("predict"))
        is_chat = any(has_messages(cells) for block in blocks for cells in self._cells(block))
        return replace(self, chat=True) if is_chat else self

    def inherit(self, saved: Mapping[str, Any]) -> Task:
        """A model that was trained on chats is given chats."""
        kept: dict[str, Any] = {
            key: saved.get(key) for key in ("roles", "tools", "system") if getattr(self, key) is None
        }
        return replace(self, chat=self.chat or bool(saved.get("chat")), **kept)

    def columns(self, split: SplitName) -> WantedColumns:
        """A row to predict for may lack any of them."""
        given = {"tools": self.tools, "system": self.system}
        wanted = self._prompt_columns(split)
        for name in ANSWERS:
            column = getattr(self, name)
            wanted[name] = layouts.sparse(column) if split == "predict" else Wanted((column,), "value")
        wanted |= {"functions": layouts.sparse("functions")} if self.tools is None else {}
        if self.prompt is None and split != "predict":
            wanted |= {name: layouts.sparse(name) for name in LIKELY_PROMPTS}
        return wanted | {
            name: layouts.sparse(name if each is None else each) for name, each in given.items() if each is not False
        }

    def _prompt_columns(self, split: SplitName) -> dict[str, Wanted]:
        if isinstance(self.prompt, Template):
            return {"prompt": Wanted(columns_in([self.prompt]))}
        if self.prompt is None or (self.prompt is False and split == "predict"):
            wanted = {name: layouts.sparse(name) for name in PROMPTS}
            return wanted | {"prompt": replace(wanted["prompt"], position=0 if split == "predict" else None)}
        if self.prompt is False:
            return {}
        first, *further = self.prompt if isinstance(self.prompt, tuple) else [self.prompt]
        return {"prompt": Wanted((first,), "value")} | layouts.numbered("prompt", further, first=1)

    def check_file(self, blocks: Iterator[Block], split: SplitName) -> Iterator[Block]:
        if split == "predict":
            return blocks
        named = {name for name in ("tools", "system") if getattr(self, name) is not None}
        wanted = {name: each for name, each in self.columns(split).items() if name in named or " " in name}
        blocks = layouts.refuse_absent(blocks, wanted if split == "train" else {})
        return self._refuse_lacking_prompts(blocks) if self.prompt is None else blocks

    def _refuse_lacking_prompts(self, blocks: Iterator[Block]) -> Iterator[Block]:
        for number, block in enumerate(blocks):
            if not number:
                self._check_prompts(block[:256])
            yield block

    def _check_prompts(self, block: Block) -> None:
        """Raise if the prompt is in a column that nobody has named. Two answers often begin alike without it."""
        pairs = {at: pair for at, pair in enumerate(self._pairs(block)) if isinstance(pair, TextPair)}
        cells = self._cells(block)
        unread = {at: names for at, pair in pairs.items() if (names := unread_prompts(cells[at], pair))}
        if len(unread) > _MOST_WITHOUT_PROMPT * len(block):
            columns = max(unread.values(), key=len)
            raise CorpusError(
                f"{block.locate(min(unread))}: this pair has no prompt, but a column that looks like one. Pass "
                f"prompt={columns if columns[1:] else columns[0]!r}, or prompt=False to train without it"
            )
        if len(lacking := [at for at, pair in pairs.items() if not pair.beginning]) > _MOST_WITHOUT_PROMPT * len(block):
            raise CorpusError(
                f"{block.locate(lacking[0])}: this pair has no prompt, like {len(lacking)} of the first {len(block)}: "
                f"there is no column {' or '.join(map(repr, PROMPTS))}, and the answers do not begin alike. Name the "
                "column as prompt=, or pass prompt=False if there is none"
            )

    def texts(self, block: Block, name: str) -> list[Text]:
        at, texts = ANSWERS.index(name), []
        for prompt, answers in self._pairs(block, to_predict=True):
            parts = [prompt] if isinstance(prompt, str) else [each.content for each in prompt.messages]
            for answer in answers[at : at + 1]:
                parts += [answer] if isinstance(answer, str) else [each.content for each in answer]
            texts.append(" ".join(parts))
        return [pa.array(texts, pa.string())]

    def identities(self, block: Block) -> Iterator[str]:
        """The prompt, so that all its pairs are on one side of a validation split."""
        for pair in self._pairs(block):
            if isinstance(pair, TextPair):
                yield pair.beginning or repr(pair.answers)
            else:
                yield repr([(each.role, each.content) for each in pair.prompt.messages])

    def _cells(self, block: Block) -> list[dict[str, list[Any]]]:
        if isinstance(self.prompt, Template):
            block = replace(block, fields=block.fields | {"prompt": [whole(column_text(block, "prompt", self.prompt))]})
        rows = layouts.cells_of(block, CELLS)
        return [row | {name: list(map(as_saved, row[name])) for name in (*PROMPTS, *ANSWERS)} for row in rows]

    def _pairs(self, block: Block, *, to_predict: bool = False) -> list[TextPair | ChatPair]:
        pairs = []
        for number, cells in enumerate(self._cells(block)):
            try:
                pairs.append(pair_in(cells, self.roles, chat=self.chat, to_predict=to_predict))
            except ValueError as error:
                raise CorpusError(f"{block.locate(number)}: {error}") from None
        return pairs

    # Encoding.

    def learn(self, blocks: Iterator[Block], tokenizers: Tokenizers) -> Mapping[str, Any]:
        """A checkpoint keeps the template, since the tokenizer's may be edited, and the model knows only this one."""
        if not self.chat:
            return {}
        return {"chat": asdict(ChatTemplate.of(tokenizers.given("chosen"), tokenizers["chosen"], self.chat_template))}

    def template(self, context: Context) -> ChatTemplate:
        kept = ChatTemplate(**context.learned.facts["chat"])
        return replace(kept, source=self.chat_template) if is_jinja(self.chat_template or "") else kept

    def end_ids(self, context: Context) -> list[int]:
        ends = [context.tokenizers["chosen"].eos_id, *(self._chat_encoder(context).end_ids if self.chat else ())]
        return [id_ for id_ in dict.fromkeys(ends) if id_ is not None]

    def encode(self, block: Block, context: Context) -> ExampleTable:
        pairs = self._pairs(block, to_predict=context.split == "predict")
        encoded: Any = [None] * len(pairs)
        prompts: Any = [None] * len(pairs)
        is_text = np.array([isinstance(pair, TextPair) for pair in pairs])
        for mask, encode in (is_text, self._encode_texts), (~is_text, self._encode_chats):
            if not len(rows := np.flatnonzero(mask)):
                continue
            try:
                found = encode(list(compress(pairs, mask)), block[rows], context)
            except BadRow as error:
                raise CorpusError(f"{block.locate(rows[error.row])}: {error}") from None
            for row, (pair, prompt) in zip(rows, found, strict=True):
                encoded[row], prompts[row] = pair, prompt
        fields = _fields(encoded, context)
        table = ExampleTable(fields, np.ones(len(pairs), np.int8), {}, block.locate)
        if context.split == "predict":
            return replace(table, columns=_to_predict(pairs, prompts, block))
        scored = [Ragged(each.values["labels"], each.lengths) for each in fields.values()]
        lengths = np.maximum(*(each.keep(each.values != IGNORED_LABEL).lengths for each in scored))
        chosen, rejected = (Ragged(each.ids, each.lengths) for each in fields.values())
        dropped = {
            NO_ROOM: np.array([not pair.fits for pair in encoded]),
            "equal answers": common_start(chosen, rejected) == np.maximum(chosen.lengths, rejected.lengths),
            "an empty answer": np.array([not all(map(_says_something, pair.answers)) for pair in pairs]),
        }
        return replace(table, columns={"target_lengths": lengths.astype(np.int32)}, dropped=dropped)

    def _encode_texts(self, pairs: Sequence[Any], block: Block, context: Context) -> Iterator[tuple[EncodedPair, Any]]:
        """Each pair, and in prediction the ids to generate from."""
        encoder, limit = context.encoders["chosen"], _limit(context)
        text: Text = pa.array([pair.prompt for pair in pairs], pa.string())
        text = column_text(block, "prompt", self.prompt) if isinstance(self.prompt, Template) else text
        prompts: Sequence[Any] = [None] * len(pairs)
        if context.split == "predict":
            text_to_go_on = text if all(pair.prompt for pair in pairs) else _beginnings(pairs)
            column = as_prompts(text_to_go_on, encoder).column(encoder, *limit)
            prompts = np.split(column.ids, column.starts[1:])
        return zip(encode_texts(pairs, text, encoder, *limit), prompts, strict=True)

    def _encode_chats(self, pairs: Sequence[Any], block: Block, context: Context) -> Iterator[tuple[EncodedPair, Any]]:
        encoder, limit = self._chat_encoder(context), _limit(context)
        prompts: Sequence[Any] = [None] * len(pairs)
        if context.split == "predict":
            prompts = [row.ids for row in encoder.prompts([pair.prompt for pair in pairs], *limit)[0]]
        return zip(encode_chats(pairs, encoder, *limit), prompts, strict=True)

    def _chat_encoder(self, context: Context) -> ChatEncoder:
        return ChatEncoder(self.template(context), cast(HuggingFace, context.tokenizers["chosen"]))

    # Batches and results.

    def inputs(self, context: Context) -> Inputs:
        chosen = Tokens("chosen", context.tokenizers["chosen"].pad_id)
        rejected = Tokens("rejected", chosen.pad, mask="rejected_mask", positions="rejected_position_ids")
        tokens = {"input_ids": chosen, "rejected_ids": rejected}
        if context.split != "predict":
            return tokens | {
                f"{name}_labels": PerToken(name, "labels", pad=IGNORED_LABEL, causal=True) for name in ANSWERS
            }
        prompts = PerRow("prompts", to_model=False, convert=partial(padded_prompts, replace(chosen, left=True)))
        return tokens | {"prompts": prompts, "num_answers": PerRow("num_answers", to_model=False)}

    def objective(self, context: Context) -> Objective:
        return Objective.of("dpo")

    def read_prediction(self, value: Any, data: Any) -> Any:
        """A text from ids. From scores, that of the one answer, or that of each by name."""
        if not (isinstance(value, list) and value and isinstance(value[0], float)):
            return super().read_prediction(value, data)
        return value[0] if math.isnan(value[1]) else dict(zip(ANSWERS, value, strict=True))


def _limit(context: Context) -> tuple[int | None, Side]:
    """The fields have one limit, since they have one prompt."""
    limits = context.limits
    return min(filter(None, limits.max_length.values()), default=None), limits.sides.get("chosen", "left")


def _fields(pairs: Sequence[EncodedPair], context: Context) -> dict[str, TokenColumn]:
    """Both answers are scored from one place on, also where only one has a token that joins it to the prompt."""
    firsts = [min((row.spans[0, 0] for row in pair.rows if len(row.spans)), default=0) for pair in pairs]
    fields = {}
    for at, name in enumerate(ANSWERS):
        ids, labels = joined([_scored_from(pair.rows[at], first) for pair, first in zip(pairs, firsts, strict=True)])
        labels[ids.starts] = IGNORED_LABEL  # nothing comes before a row's first token
        lengths = ids.lengths.astype(np.int32), np.array([pair.full_lengths[at] for pair in pairs], np.int32)
        values = ids.values.astype(context.encoders[name].dtype)
        fields[name] = TokenColumn(values, ids.starts, *lengths, ids.lengths == 0, {"labels": labels})
    return fields


def _scored_from(row: EncodedRow, first: int) -> EncodedRow:
    spans = row.spans.copy()
    spans[:1, 0] = first
    return EncodedRow(row.ids, spans)


def _says_something(answer: Any) -> bool:
    return bool(answer.strip()) if isinstance(answer, str) else any(message.learned for message in answer)


def _beginnings(pairs: Sequence[TextPair]) -> pa.Array:
    return pa.array([pair.beginning if len(pair.answers) != 1 else pair.prompt or pair.answers[0] for pair in pairs])


def _to_predict(pairs: Sequence[TextPair | ChatPair], prompts: Sequence[Array], block: Block) -> dict[str, Any]:
    """A plain text with no answer is scored as it stands."""
    for row in (row for row, pair in enumerate(pairs) if not (pair.prompt or pair.answers)):
        raise CorpusError(f"{block.locate(row)}: the row has no prompt. Name its column as prompt=")
    lengths = np.array(list(map(len, prompts)), np.int64)
    counts = [max(len(pair.answers), isinstance(pair, TextPair)) for pair in pairs]
    return {
        "prompts": Ragged(np.concatenate(prompts).astype(np.int32), lengths),
        "num_answers": np.array(counts, np.int8),
    }
