"""The columns in which a corpus keeps its chats, and the chat that a row's cells make."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from lightning_text_buckets.chats.messages import (
    Chat,
    Message,
    read_messages,
    read_tools,
    with_system,
    without_nulls,
)
from lightning_text_buckets.corpus import Block, Column, CorpusError, Wanted, WantedColumns
from lightning_text_buckets.corpus.values import as_text, value_of

T = TypeVar("T")
Cells = Mapping[str, list[Any]]

USUAL_COLUMNS = ("messages", "conversations")

_JSON_MESSAGES = re.compile(r"\s*\[\s*[\[{\]]")
_JSON_ROLES = re.compile(r'\s*\[\s*\{\s*"(role|content|from)"\s*:')


def sparse(column: Column) -> Wanted:
    """A column that some rows have, or none."""
    return Wanted((column,), "value", required=False, sparse=True)


def numbered(name: str, columns: Sequence[Column], first: int = 0) -> dict[str, Wanted]:
    """Sparse columns that `cells_of` gathers under one name."""
    return {f"{name} {number}": sparse(column) for number, column in enumerate(columns, first)}


def cells_of(block: Block, names: Sequence[str]) -> list[dict[str, list[Any]]]:
    """For each row, the values that it has in the columns of each name."""
    rows: list[dict[str, list[Any]]] = [{name: [] for name in names} for _ in range(len(block))]
    for field in sorted(block.fields):
        for array in block.fields[field] if (name := field.partition(" ")[0]) in names else ():
            for row, cell in zip(rows, array.to_pylist(), strict=True):
                if (value := value_of(cell)) is not None:
                    row[name].append(without_nulls(value) if block.has_schema else value)
    return rows


def refuse_absent(blocks: Iterator[Block], named: WantedColumns) -> Iterator[Block]:
    """A sparse column that the user named and that no row of a file has is likely misspelled."""
    absent, block = dict(named), None
    for block in blocks:
        for field in absent.keys() & block.fields.keys():
            if any(cell != b"null" for cell in block.fields[field][0].to_pylist()):
                del absent[field]
        yield block
    for field, wanted in absent.items() if block else ():
        name = field.partition(" ")[0]
        raise CorpusError(f"{block and block.locate.name}: no row has the column {wanted.columns[0]!r} of {name}=")


def join_texts(values: Sequence[Any]) -> str:
    """Those that are not empty, with a blank line between them."""
    try:
        texts = [" ".join(map(as_text, value)) if isinstance(value, list) else as_text(value) for value in values]
    except TypeError:
        raise ValueError(f"a prompt or a completion must be text or messages, but is {values!r:.80}") from None
    return "\n\n".join(text for text in texts if text.strip())


def is_messages(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def layout_of(cells: Cells, names: Sequence[str]) -> str | None:
    """The first of these that a row has. Some corpora repeat a chat's first message as a prompt with no completion."""
    found = [name for name in names if cells[name]]
    return next((name for name in found if name != "prompt" or cells["completion"] or len(found) == 1), None)


def chat_in(cells: Cells, roles: Mapping[str, str] | None, *, is_question: bool = False) -> Chat:
    """From messages or else from a prompt and a completion. Only the last of several columns is learned.

    With ``is_question``, a plain text among the messages is the user's.
    """
    if given := cells["messages"] or cells["conversations"]:
        (first, *_), parts = given, list[list[Message]]()
        if is_question and isinstance(first, str) and first.strip() and not _JSON_MESSAGES.match(first):
            parts, given = [[Message("user", first)]], given[1:]
        parts += [read_messages(value, roles) for value in given]
    elif cells["prompt"]:
        parts = [read_side(cells["prompt"], "user", roles)]
        parts += [] if is_question else [read_side(cells["completion"], "assistant", roles)]
    else:
        raise ValueError(
            "a chat must be a list of messages, but is missing, and so is a prompt. If the corpus has them in other "
            "columns, name those as messages=, or as prompt= and completion="
        )
    messages = [*(message.muted() for part in parts[:-1] for message in part), *parts[-1]]
    (system, *_), (tools, *_) = cells["system"] or [None], cells["tools"] or cells["functions"] or [None]
    return Chat(with_system(messages, system), read_tools(tools))


def each_row(block: Block, rows: Sequence[Any], function: Callable[[Any], T]) -> list[T]:
    results = []
    for number, row in enumerate(rows):
        try:
            results.append(function(row))
        except ValueError as error:
            raise CorpusError(f"{block.locate(number)}: in the messages, {error}") from error
    return results


def holds_messages(values: Sequence[Any]) -> bool:
    """Whether the cells of a prompt or a completion are one message, or several, perhaps as their JSON."""
    if len(values) != 1:
        return False
    (value,) = values
    return bool(_JSON_ROLES.match(value)) if isinstance(value, str) else isinstance(value, dict) or is_messages(value)


def read_side(values: Sequence[Any], role: str, roles: Mapping[str, str] | None) -> list[Message]:
    """A prompt or a completion, which is messages, or else the text of one."""
    if not holds_messages(values):
        return read_messages([{"role": role, "content": join_texts(values)}])
    return read_messages(list(values) if isinstance(values[0], dict) else values[0], roles)
