"""What a caller says about a corpus: where a file is, how it is written, and which columns are wanted."""

import codecs
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, get_args

Column = str | int
Kind = Literal["text", "label", "value", "words"]
Format = Literal["csv", "tsv", "json", "jsonl", "parquet", "arrow", "xlsx", "conll", "fasttext", "label_text", "lines"]
Errors = Literal["strict", "replace", "ignore", "backslashreplace"]

MAX_RECORD_BYTES = 16 << 20
LARGEST_LIMIT = 1 << 30  # Arrow's strings have 32-bit offsets


class CorpusError(ValueError):
    """A corpus cannot be read as it was described. The message says where, and what mends it."""


@dataclass(frozen=True)
class CorpusFile:
    """A file, URL or glob, with whatever cannot be told from the file itself.

    Args:
        path: A local path, a glob, or any URL that fsspec opens.
        format: By default taken from the extension or, failing that, from the first lines.
        encoding: Any text encoding that Python knows. It is never guessed.
        errors: What becomes of text that is not valid Unicode, as ``bytes.decode`` takes it.
        delimiter: The character between the columns of a table.
        quoting: True if fields may be wrapped in quotes as in CSV, False if quotes are plain text.
        quote: The character that wraps fields, by default the double quote. Naming it implies ``quoting=True``.
        header: Whether the first row names the columns.
        records: The key that holds the rows of a JSON file. Dots lead through objects and lists.
        sheet: The sheet of a workbook, by its name or its position from 0.
        where: Keeps only the rows that have this value, or one of these values, in each of these columns, as in
            ``{"split": "train"}``. A mapping from value to True or False also names values to leave out.
        sha256: The digest of the file as it is stored, before any decompression.
        max_record_bytes: The size past which one row is refused.
    """

    path: str | os.PathLike[str]
    _: KW_ONLY
    format: Format | None = None
    encoding: str = "utf-8"
    errors: Errors = "strict"
    delimiter: str | None = None
    quoting: bool | None = None
    quote: str | None = None
    header: bool | None = None
    records: str | None = None
    sheet: str | int | None = None
    where: Mapping[Column, Any] | None = field(default=None, hash=False)
    sha256: str | None = None
    max_record_bytes: int = MAX_RECORD_BYTES

    def __post_init__(self) -> None:
        limit = self.max_record_bytes
        rules = {
            "path": (isinstance(self.path, str | os.PathLike) and self.path != "", "a path, glob or URL"),
            "format": (self.format in (None, *get_args(Format)), f"one of {', '.join(get_args(Format))}"),
            "encoding": (_is_text_encoding(self.encoding), "a text encoding such as 'utf-8' or 'latin-1'"),
            "errors": (self.errors in get_args(Errors), f"one of {', '.join(get_args(Errors))}"),
            "quote": (
                self.quote is None
                or (
                    _is_none_or_matches(self.quote, "[!-~]")
                    and self.quote != self.delimiter
                    and self.quoting is not False
                ),
                "one visible ASCII character other than the delimiter, and not given with quoting=False",
            ),
            "delimiter": (
                _is_none_or_matches(self.delimiter, r'(?!["\r\n])[\x01-\x7f]'),
                "one ASCII character other than a double quote or a line end",
            ),
            "quoting": (isinstance(self.quoting, bool | None), "True, False or None"),
            "header": (isinstance(self.header, bool | None), "True, False or None"),
            "records": (_is_none_or_matches(self.records, ".+"), "a key, such as 'data' or 'splits.train'"),
            "sheet": (
                _is_none_or_matches(self.sheet, ".+") or (type(self.sheet) is int and self.sheet >= 0),
                "the name of a sheet, or its position from 0",
            ),
            "where": (
                self.where is None or _is_filter(self.where),
                "a mapping from a column to a value or a list of values, such as {'split': 'train'}",
            ),
            "sha256": (_is_none_or_matches(self.sha256, "[0-9a-fA-F]{64}"), "64 hexadecimal digits"),
            "max_record_bytes": (
                type(limit) is int and 0 < limit <= LARGEST_LIMIT,
                f"an integer from 1 to {LARGEST_LIMIT}",
            ),
        }
        for option, (holds, rule) in rules.items():
            if not holds:
                raise CorpusError(f"CorpusFile: `{option}` must be {rule}, but is {getattr(self, option)!r}.")


@dataclass(frozen=True)
class Wanted:
    """The columns that make up one field.

    Attributes:
        columns: Names or positions. Empty for a field that only a mapping of files can give.
        kind: Labels are trimmed and always text; a text may also be a list of token ids. A value is text where its
            file has no types, and is otherwise JSON in a column of bytes. Words are a text for which a file of
            no known format is CoNLL.
        required: If False, a corpus that lacks the field is read without it.
        position: Where the field is in a table without a header, if its name is only a default.
        within: The keys of JSON lists that the field's records may be nested in, outermost first. Those that a file
            has stand in for ``records=``.
        sparse: Whether a record may lack the key, which then has no value. The first record may lack it too.
    """

    columns: tuple[Column, ...]
    kind: Kind = "text"
    required: bool = True
    position: int | None = None
    within: tuple[str, ...] = ()
    sparse: bool = False


WantedColumns = Mapping[str, Wanted]


@dataclass(frozen=True)
class Request:
    """What a caller asks of a reader. `open_corpus` describes the attributes."""

    wanted: WantedColumns
    header: bool | None = None
    keep_blank: bool = False
    strict: bool = True

    def doubt(self, message: str) -> None:
        """Refuse a file that can be read in two ways. If this returns, the reader goes on with the plainer way."""
        if self.strict:
            raise CorpusError(message)


def too_large(where: str, limit: int, advice: str = "") -> CorpusError:
    """The error for a record past the size limit."""
    return CorpusError(
        f"{where}: the record is longer than {limit:,} bytes. "
        f"If it is meant to be, raise the limit with CorpusFile(..., max_record_bytes=).{advice}"
    )


def changed_in_use(name: str) -> CorpusError:
    """The error for a corpus of which two versions were seen."""
    return CorpusError(
        f"{name} has changed while it was in use, so the rows that were read might come from two versions of it. "
        "Start again, with a new DataModule, once nothing writes to it."
    )


def text_identity(options: CorpusFile) -> list[tuple[str, str]]:
    """`errors` and `quote` for a fingerprint, which holds each only where it is given."""
    given = {"errors": options.errors != "strict" and options.errors, "quote": options.quote}
    return [(option, value) for option, value in given.items() if value]


def allowed_values(given: Any) -> list[Any]:
    """The values that `where` keeps in one column."""
    if isinstance(given, Mapping):
        return [value for value, kept in given.items() if kept]
    return list(given) if isinstance(given, Collection) and not isinstance(given, str | bytes) else [given]


def _is_filter(where: object) -> bool:
    def is_plain(value: object) -> bool:
        return value is None or isinstance(value, str | int | float) or getattr(value, "shape", None) == ()

    return isinstance(where, Mapping) and all(
        (isinstance(column, str) or (type(column) is int and column >= 0))
        and (not isinstance(given, Mapping) or all(isinstance(kept, bool) for kept in given.values()))
        and allowed_values(given)
        and all(map(is_plain, allowed_values(given)))
        for column, given in where.items()
    )


def _is_none_or_matches(value: object, pattern: str) -> bool:
    return value is None or (isinstance(value, str) and re.fullmatch(pattern, value) is not None)


def _is_text_encoding(name: str) -> bool:
    try:
        "".encode(codecs.lookup(name).name)
    except (LookupError, TypeError, ValueError):
        return False
    return True
