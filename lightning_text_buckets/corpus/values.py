"""Bringing values of any type to the few types that a block holds."""

import datetime
import json
import numbers
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

from lightning_text_buckets.corpus.block import BLOCK_BYTES, Block, Places
from lightning_text_buckets.corpus.spec import LARGEST_LIMIT, CorpusError, Kind, WantedColumns, too_large

Values: TypeAlias = pa.Array | Sequence[Any]

MAX_DEPTH = 100
TOO_DEEP = f"the JSON is nested too deeply: the limit is {MAX_DEPTH} levels"

_JSON_TYPE = "arrow.json"
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


class WrittenNumber(str):
    """A number of a JSON file that has a fraction or an exponent, as it was written."""


def value_of(cell: str | bytes) -> Any:
    """What a cell of the kind `"value"` stands for."""
    return cell if isinstance(cell, str) else json.loads(cell)


def parse_json(text: str) -> Any:
    """The JSON that a user wrote in a cell. Raises `ValueError` if it is invalid, or deeper than `MAX_DEPTH`."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        if not (nested := [each for each in level if isinstance(each, list | dict)]):
            return value
        level = [item for each in nested for item in (each.values() if isinstance(each, dict) else each)]
    raise ValueError(TOO_DEEP)


def trim_labels(strings: pa.Array, kind: Kind) -> pa.Array:
    """Spaces around a label would make a class of their own. A text is kept as it is."""
    return pc.utf8_trim_whitespace(strings) if kind == "label" else strings


def typed_blocks(
    columns: dict[str, list[Values]],
    wanted: WantedColumns,
    places: Places,
    limit: int = LARGEST_LIMIT,
    errors: str = "strict",
) -> Iterator[Block]:
    """Blocks of a bounded size, from Arrow arrays or Python lists that hold the same rows."""

    def conform(values: Values, field: str) -> pa.Array:
        try:
            return _conform(values, field, wanted[field].kind, places)
        except CorpusError as error:
            if errors == "strict" or not isinstance(error.__cause__, UnicodeError):
                raise
        mended = _valid_unicode(values.to_pylist() if isinstance(values, pa.Array) else values, errors)
        return _conform(mended, field, wanted[field].kind, places)

    if len(places.numbers):
        fields = {field: [conform(values, field) for values in group] for field, group in columns.items()}
        yield from _bounded(Block(fields, places), limit)


def _valid_unicode(value: Any, errors: str, depth: int = MAX_DEPTH + 1) -> Any:
    """JSON can spell half of a surrogate pair, and a binary column can hold any bytes."""
    if type(value) is str:
        return value.encode("utf-16-le", "surrogatepass").decode("utf-16-le", errors)
    if isinstance(value, list) and depth:
        return [_valid_unicode(item, errors, depth - 1) for item in value]
    if isinstance(value, dict) and depth:
        return {_valid_unicode(key, errors): _valid_unicode(item, errors, depth - 1) for key, item in value.items()}
    return value.decode(errors=errors) if isinstance(value, bytes) else value


def _misfit(where: str, field: str, allowed: str, value: Any, error: Exception) -> CorpusError:
    if isinstance(error, RecursionError):
        return CorpusError(f"{where}: in `{field}`, {TOO_DEEP}.")
    advice = " To read a file with such text, pass CorpusFile(..., errors='replace')."
    return CorpusError(
        f"{where}: `{field}` must be valid Unicode text, a number, {allowed}, but is {reprlib.repr(value)}."
        f"{advice if isinstance(error, UnicodeError) else ''}"
    )


def _bounded(block: Block, limit: int) -> Iterator[Block]:
    size = sum(array.nbytes for group in block.fields.values() for array in group)
    if len(block) > 1 and size > min(4 * BLOCK_BYTES, limit):
        yield from _bounded(block[: len(block) // 2], limit)
        yield from _bounded(block[len(block) // 2 :], limit)
    elif size > limit:
        raise too_large(block.locate(0), limit)
    else:
        yield Block({field: [_narrow(array) for array in group] for field, group in block.fields.items()}, block.locate)


def _narrow(array: pa.Array) -> pa.Array:
    """Give an array 32-bit offsets, and buffers of its own that hold nothing but its rows."""
    array = pa.concat_arrays([array])
    if pa.types.is_large_list(array.type):
        return array.cast(pa.list_(pa.int64() if array.type.value_type == pa.int64() else pa.string()))
    return array.cast(pa.binary() if pa.types.is_large_binary(array.type) else pa.string())


def _conform(values: Values, field: str, kind: Kind, places: Places) -> pa.Array:
    """Large strings, or large lists of strings or of token ids: nothing can overflow before it is split."""
    if kind == "value":
        return _as_json(values, field, places)
    if isinstance(values, pa.Array):
        try:
            return _from_arrow(values, kind)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            values = values.to_pylist()  # the slow way finds the row that is at fault
    try:
        simple = set(map(type, values)) <= {str, int}
        cells = list(map(str, values)) if simple else [_cell(value, kind) for value in values]
        return _from_arrow(_to_arrow(cells), kind)
    except (TypeError, ValueError, OverflowError) as error:
        row = _first_misfit(values, kind)
        allowed = "a list of those" if kind == "label" else "a list of strings, or token ids in every row"
        raise _misfit(places(row), field, allowed, values[row], error) from error


def _as_json(values: Values, field: str, places: Places) -> pa.Array:
    if isinstance(values, pa.Array):
        if pa.types.is_integer(values.type):
            return values.cast(pa.large_string()).fill_null("null").cast(pa.large_binary())
        arrow_type, values = values.type, values.to_pylist()
        if _JSON_TYPE in str(arrow_type):
            values = [_decoded(value, arrow_type) for value in values]
    cells = []
    for row, value in enumerate(values):
        try:
            cells.append(json.dumps(_json_value(value), ensure_ascii=False).encode())
        except (TypeError, ValueError, RecursionError) as error:
            raise _misfit(places(row), field, "a date, or lists and dicts of those", value, error) from error
    return pa.array(cells, pa.large_binary())


def _decoded(value: Any, arrow_type: pa.DataType) -> Any:
    """`datasets` keeps values of mixed types as their JSON, at any depth of a column."""
    if value is None or getattr(arrow_type, "extension_name", None) == _JSON_TYPE:
        return value and parse_json(value)
    if pa.types.is_struct(arrow_type):
        return {field.name: _decoded(value[field.name], field.type) for field in arrow_type}
    return [_decoded(item, arrow_type.value_type) for item in value] if isinstance(arrow_type, _LISTS) else value


def _json_value(value: Any, depth: int = 0) -> Any:
    if hasattr(value, "tolist"):  # NumPy and torch
        value = value.tolist()
    if isinstance(value, WrittenNumber | Decimal):
        return float(value)
    if depth >= MAX_DEPTH and isinstance(value, Mapping | list | tuple):
        raise RecursionError
    if isinstance(value, Mapping):
        return {as_text(key): _json_value(item, depth + 1) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [item if isinstance(item, float) else _json_value(item, depth + 1) for item in value]
    if isinstance(value, str | int | float):
        return value if value == value else None  # NaN is how pandas spells a missing value
    return as_text(value) or None


def _from_arrow(array: pa.Array, kind: Kind) -> pa.Array:
    if pa.types.is_dictionary(array.type):
        array = _from_arrow(array.dictionary, kind).take(array.indices)
    if not isinstance(array.type, _LISTS):
        if pa.types.is_floating(array.type):  # NaN is how pandas spells a missing value
            array = pc.if_else(pc.is_nan(array), None, array)
        return trim_labels(array.cast(pa.large_string()).fill_null(""), kind)
    items = array.flatten()
    if kind != "label" and pa.types.is_integer(items.type) and not items.null_count:
        items = items.cast(pa.int64())
    elif pa.types.is_nested(items.type) or (kind != "label" and _is_number(items.type)):
        raise pa.ArrowInvalid(f"lists of {items.type} are neither texts nor token ids")
    else:
        items = _from_arrow(items, kind)
    ends = pc.cumulative_sum(pc.list_value_length(array).fill_null(0).cast(pa.int64()))
    return pa.LargeListArray.from_arrays(pa.concat_arrays([pa.array([0]), ends]), items)


def _is_number(arrow_type: pa.DataType) -> bool:
    return pa.types.is_integer(arrow_type) or pa.types.is_floating(arrow_type)


def _to_arrow(cells: Sequence[Any]) -> pa.Array:
    if list not in set(map(type, cells)):
        return pa.array(cells, pa.large_string())
    lists = [value if isinstance(value, list) else [value] if value else [] for value in cells]
    has_ids = any(value and isinstance(value[0], int) for value in lists)
    return pa.array(lists, pa.large_list(pa.int64() if has_ids else pa.large_string()))


def _cell(value: Any, kind: Kind) -> str | list[str] | list[int]:
    if hasattr(value, "tolist"):  # NumPy and torch
        value = value.tolist()
    if not isinstance(value, Sequence) or isinstance(value, str | bytes):
        return as_text(value)
    if kind == "label" or all(item is None or type(item) is str for item in value):
        return [as_text(item) for item in value]
    if set(map(type, value)) == {int}:
        return list(value)
    items = [item.tolist() if hasattr(item, "tolist") else item for item in value]
    if set(map(type, items)) not in ({int}, {str}):
        raise TypeError("neither texts nor token ids")
    return items


def as_text(value: Any) -> str:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, bool):
        return str(value).lower()
    if value is None or type(value).__name__ == "NAType" or value != value:  # missing, as pandas spells it
        return ""
    if isinstance(value, numbers.Integral):
        return str(int(value))
    if isinstance(value, numbers.Real | Decimal | datetime.date | datetime.time):
        return str(value).removesuffix(".0")  # as Arrow writes a float
    raise TypeError(f"{type(value).__name__} has no text")


def _first_misfit(values: Sequence[Any], kind: Kind) -> int:
    """The first row that cannot be converted, alone or beside the first row that holds anything."""
    earlier: list[Any] = []
    for row, value in enumerate(values):
        try:
            cell = _cell(value, kind)
            _to_arrow([*earlier, cell])
        except (TypeError, ValueError, OverflowError):
            return row
        earlier = earlier or ([cell] if cell else [])
    return 0
