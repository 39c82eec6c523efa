"""Reads the spans of a text as annotation tools export them."""

import ast
import re
import reprlib
import unicodedata
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import pyarrow as pa

from lightning_text_buckets.core.character_spans import nearest_place
from lightning_text_buckets.corpus import Block, Column, CorpusError, Wanted, WantedColumns
from lightning_text_buckets.corpus.values import parse_json, value_of
from lightning_text_buckets.tasks.token_classification.tag_schemes import OUTSIDE

_LABEL_KEYS = ("label", "labels", "type", "entity")
_RESULTS = re.compile(r"(?P<column>.+)\.((?P<number>[0-9]+)|\*)\.result")
_WHOLE_NUMBER = re.compile(r"(-?[0-9]{1,18})(\.0)?")
_FORMS = 'A span is [start, end, label], or a record such as {"start": 0, "end": 3, "label": "PER"}'


class Span(NamedTuple):
    start: int
    end: int
    label: str


class Annotation(NamedTuple):
    """What a file says of one text.

    Attributes:
        spans: In the order of the text, and without white space at their ends.
        is_accepted: False for a text that its annotator rejected or passed over.
        moved: How many spans had to move to the text that they quote.
        is_implied: Whether the row has no list of spans, which is how tools write an empty one.
    """

    spans: list[Span]
    is_accepted: bool = True
    moved: int = 0
    is_implied: bool = False


def annotation_columns(spans: Column, position: int | None = None) -> WantedColumns:
    """The spans, and the columns in which Prodigy and Label Studio say that a text is not to be used."""
    return {
        "spans": Wanted((_column_and_choice(spans)[0],), "value", position=position, sparse=True),
        "answer": Wanted(("answer",), "value", required=False, sparse=True),
        "was_cancelled": Wanted(("was_cancelled",), "value", required=False, sparse=True),
        "annotation_id": Wanted(("annotation_id",), "value", required=False),
    }


def texts_in(block: Block) -> pa.Array:
    (column, *others) = block.fields["text"]
    if others or not pa.types.is_string(column.type):
        raise CorpusError(f"{block.locate(0)}: text must be one column of raw text. Pass lists of words as words=")
    return column


def read_annotations(block: Block, spans: Column) -> list[Annotation]:
    """The annotation of each row of a block that has the `annotation_columns`."""
    columns = {name: block.fields[name][0] for name in annotation_columns(spans) if name in block.fields}
    cells = {name: map(value_of, each.to_pylist()) for name, each in (columns | {"text": texts_in(block)}).items()}
    found, choice = [], _column_and_choice(spans)[1]
    for row, values in enumerate(zip(*cells.values(), strict=True)):
        try:
            found.append(_read_row(dict(zip(cells, values, strict=True)), choice))
        except ValueError as error:
            raise CorpusError(f"{block.locate(row)}: {error}") from None
    return found


def _column_and_choice(spans: Column) -> tuple[Column, slice | None]:
    """``annotations.0.result`` reads the annotations whole, since only they say which of them was cancelled."""
    if not (found := _RESULTS.fullmatch(str(spans))):
        return spans, None
    return found["column"], slice(int(found["number"]), int(found["number"]) + 1) if found["number"] else slice(None)


def _read_row(row: Mapping[str, Any], choice: slice | None) -> Annotation:
    if row.get("answer") in ("reject", "ignore") or str(row.get("was_cancelled")).lower() == "true":
        return Annotation([], is_accepted=False)
    items = _as_list(row["spans"])
    if not items and row.get("annotation_id", 0) in (None, ""):
        return Annotation([], is_accepted=False)
    if choice or (items and all(isinstance(each, dict) and "result" in each for each in items)):
        return _agreed(row["text"], items[choice or slice(None)])
    return _placed(row["text"], items)._replace(is_implied=row["spans"] is None)


def _as_list(cell: Any) -> list[Any]:
    """A table has the list as JSON or, from pandas, as Python writes it."""
    value = cell
    if isinstance(cell, str):
        try:
            value = parse_json(cell.strip() or "[]")
        except ValueError:
            try:
                value = ast.literal_eval(cell.strip())
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                value = cell
    if isinstance(value, dict) and "entities" in value:  # spaCy's
        value = value["entities"]
    if isinstance(value, dict) and _are_columns(list(value.values())):  # as datasets has a sequence of records
        value = [dict(zip(value, items, strict=True)) for items in zip(*value.values(), strict=True)]
    if not isinstance(value, list | tuple | None):
        raise ValueError(f"spans must be a list, but is {reprlib.repr(cell)}. {_FORMS}")
    return list(value or ())


def _are_columns(values: list[Any]) -> bool:
    return all(isinstance(each, list) and len(each) == len(values[0]) for each in values)


def _agreed(text: str, annotations: list[Any]) -> Annotation:
    """The one reading of a text in Label Studio's list of annotations."""
    if not all(isinstance(each, dict) for each in annotations):
        raise ValueError(f"{reprlib.repr(annotations)} is no list of Label Studio's annotations")
    done = [each for each in annotations if not (each.get("was_cancelled") or each.get("skipped"))]
    done = [each for each in done if each.get("ground_truth")] or done
    found = [_placed(text, _as_list(each.get("result"))) for each in done]
    if any(each.spans != found[0].spans for each in found):
        raise ValueError(
            f"the text has {len(found)} annotations, which differ. Mark one as the ground truth, or take the first "
            "of each text with spans='annotations.0.result'"
        )
    return found[0] if found else Annotation([], is_accepted=False)


def _placed(text: str, items: list[Any]) -> Annotation:
    found, moved = set[Span](), 0
    for span, quote in (each for item in items for each in _spans_in(item)):
        start, end, _ = span
        is_inside = 0 <= start < end <= len(text)
        quoted = text[start:end] if is_inside else ""
        # Label Studio quotes a line break as a backslash and an n.
        if quote.strip() not in ("", quoted.strip(), re.sub("[\r\n]", r"\\n", quoted).strip()):
            start, end, moved = *_place_of(quote.strip(), text, start), moved + 1
        elif not is_inside:
            raise ValueError(
                f"the span {list(span)} is no part of the text, which has {len(text)} characters. Offsets count "
                "Unicode code points from 0, and the end is the first that is left out"
            )
        if not (quoted := text[start:end]).strip():
            raise ValueError(f"the span {list(span)} has nothing but white space")
        found.add(Span(end - len(quoted.lstrip()), start + len(quoted.rstrip()), span.label))
    for first, second in pairwise(in_order := sorted(found)):
        if second.start < first.end:
            shown = (f"{list(each)} ({reprlib.repr(text[each.start : each.end])})" for each in (first, second))
            raise ValueError(f"the spans {' and '.join(shown)} overlap, but a token has one tag. Keep one of them")
    return Annotation(in_order, moved=moved)


def _place_of(quote: str, text: str, start: int) -> tuple[int, int]:
    breaks = (quote.replace(r"\n", each) for each in ("\n", "\r\n"))
    for spelling in quote, *breaks, unicodedata.normalize("NFC", quote), unicodedata.normalize("NFD", quote):
        if (place := nearest_place(text, spelling, start)) is not None:
            return place, place + len(spelling)
    raise ValueError(f"the span at {start} quotes {reprlib.repr(quote)}, which stands nowhere in the text")


def _spans_in(item: Any) -> Iterator[tuple[Span, str]]:
    """A span for each label of an item, with the text that it quotes. Relations and choices have none."""
    record = item
    match item:
        case {"answer": "reject" | "ignore"} | {"type": "relation", "from_id": _}:
            return
        case {"from_name": _, "value": dict(value)} if not any(key.endswith("labels") for key in value):
            return
        case {"value": dict(value)}:
            record = value
        case {"start_offset": start, "end_offset": end} | {"span": [start, end]}:
            record = item | {"start": start, "end": end}
        case [start, end, label]:
            record = {"start": start, "end": end, "label": label}
        case _ if not isinstance(item, dict):
            record = {}
    offsets = [_WHOLE_NUMBER.fullmatch(str(record.get(key))) for key in ("start", "end")]
    label = next((record[key] for key in _LABEL_KEYS if record.get(key) is not None), None)
    labels = label if isinstance(label, list) else [label]
    names = [str(each).strip() if type(each) in (str, int) else "" for each in labels]
    if not (offsets[0] and offsets[1] and names and all(names)):
        raise ValueError(f"{item!r:.200} is no span. {_FORMS}")
    quote = next((record[key] for key in ("text", "span") if isinstance(record.get(key), str)), "")
    yield from ((Span(int(offsets[0][1]), int(offsets[1][1]), name), quote) for name in names if name != OUTSIDE)
