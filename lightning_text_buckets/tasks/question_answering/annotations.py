"""The ways in which a file gives the answers to a question, and where those stand in the context."""

import ast
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from lightning_text_buckets.core.character_spans import nearest_place
from lightning_text_buckets.corpus import Block, CorpusError
from lightning_text_buckets.corpus.values import parse_json, value_of

_FORMS = (
    '{"text": ["Ada"], "answer_start": [12]}, [{"text": "Ada", "answer_start": 12}], a text or a list of texts. '
    "To keep them whole, save the file as JSON Lines or Parquet"
)


class Annotation(NamedTuple):
    """An answer, and the character of the context at which the file says that it begins."""

    text: str
    start: int | None


class Places(NamedTuple):
    """The characters of those answers to a question that its context has, and how they were found."""

    spans: list[tuple[int, int]]
    is_moved: bool
    is_guessed: bool


def read_annotations(block: Block) -> list[list[Annotation]]:
    """For each row, its answers without the spaces around them. A question that has no answer gets none."""
    contexts, columns = block.fields["context"][0].to_pylist(), block.fields["answers"]
    found = []
    for row, (context, *cells) in enumerate(zip(contexts, *(each.to_pylist() for each in columns), strict=True)):
        try:
            given, *starts = (_parsed(value_of(cell), str(context)) for cell in cells)
            found.append(list(_annotations({"text": given, "answer_start": starts[0]} if starts else given)))
        except (ValueError, TypeError, KeyError, SyntaxError, RecursionError, MemoryError, OverflowError):
            shown = " and ".join(f"{value_of(cell)!r:.120}" for cell in cells)
            raise CorpusError(
                f"{block.locate(row)}: the answers are {shown}, but must be written as {_FORMS}"
            ) from None
    return found


def find_places(annotations: list[Annotation], context: str) -> Places:
    """An answer that misses its place moves to the nearest one. One with no place given takes the first."""
    spans, is_moved, is_guessed = [], False, False
    for text, given in annotations:
        if given is None:
            as_word = re.compile(rf"(?<!\w){re.escape(text)}(?!\w)").search(context)
            start = nearest_place(context, text, as_word.start() if as_word else 0)
            is_guessed |= context.count(text) > 1
        else:
            start = nearest_place(context, text, given)
            is_moved |= start not in (None, given)
        if start is not None:
            spans.append((start, start + len(text)))
    return Places(spans, is_moved, is_guessed)


def _parsed(value: Any, context: str) -> Any:
    """A table holds a list or a dict as JSON, or as Python prints it."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")) or (value in context and value != "[]"):
        return value
    try:
        return parse_json(value)
    except ValueError:
        return ast.literal_eval(re.sub(r"array\((\[.*?\])(,\s*dtype=\w+)?\)", r"\1", value.strip(), flags=re.DOTALL))


def _annotations(given: Any) -> Iterator[Annotation]:
    if isinstance(given, list):
        yield from (each for item in given for each in _annotations(item))
        return
    texts, starts = (
        (given["text"], given.get("answer_start", given.get("start"))) if type(given) is dict else (given, None)
    )
    texts = texts if isinstance(texts, list) else [texts]
    starts = starts if isinstance(starts, list) else [None] * len(texts) if starts in (None, "") else [starts]
    for text, start in zip(texts, starts, strict=any(texts)):
        if isinstance(text, list | dict | bool):
            raise TypeError
        written = "" if text is None else str(text)
        if written.strip():
            indent = len(written) - len(written.lstrip())
            yield Annotation(written.strip(), None if start is None else int(float(start)) + indent)
