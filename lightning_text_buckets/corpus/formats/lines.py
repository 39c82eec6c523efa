"""Reading files of one example a line: plain text, text after its label, and files that are aligned by line."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_text_buckets.corpus.block import Block, Places
from lightning_text_buckets.corpus.columns import fold, select_unnamed
from lightning_text_buckets.corpus.formats.decoding import read_utf8
from lightning_text_buckets.corpus.formats.detection import JSON_START, LABEL_PREFIX, refuse_markup
from lightning_text_buckets.corpus.formats.text import matches, peek, split_lines, without_final_empty_lines
from lightning_text_buckets.corpus.sources.files import StoredFile
from lightning_text_buckets.corpus.spec import CorpusError, Request, WantedColumns, text_identity
from lightning_text_buckets.corpus.values import trim_labels

_LABEL_WITH_WIDE_SPACE = rf"{LABEL_PREFIX}\S*[^\PZ ]"


def read_lines(text: Iterator[bytes], file: StoredFile, request: Request) -> Iterator[Block]:
    """Each line as the one column that is required. A blank line is a row."""
    required = {field: want for field, want in request.wanted.items() if want.required}
    required = required or {field: want for field, want in request.wanted.items() if want.position == 0}
    if [len(want.columns) for want in required.values()] != [1]:
        raise CorpusError(
            f"{file.name}: plain lines give one column, but {' and '.join(required)} need more. "
            "Map each field to a file of its own, or name another format=."
        )
    ((field, want),) = required.items()
    if isinstance(want.columns[0], int):
        select_unnamed(required, 1, file.name)
    line = 2 if request.header else 1
    for strings in _strings(text, file, request.header):
        places = Places(file.name, "line", range(line, line + len(strings)))
        yield Block({field: [trim_labels(strings, want.kind)]}, places)
        line += len(strings)


def read_label_text(text: Iterator[bytes], file: StoredFile, request: Request) -> Iterator[Block]:
    """Lines such as `3 some text`, whose first word is the label."""
    text_field, label_field = _text_and_label(request.wanted, file.name, "label_text")
    first_line = None
    for strings, places in _rows(text, file, request.header, keep_blank=request.keep_blank):
        first_line = first_line or int(places.numbers[0])
        parts = pc.extract_regex(strings, r"(?s)^[\s\pZ]*(?P<label>[^\s\pZ]*)[\s\pZ]*(?P<text>.*)")
        labels = {label_field: [parts.field("label")]} if label_field else {}
        possible_header = first_line if request.header is None else None
        yield Block({text_field: [parts.field("text")]} | labels, places, possible_header_line=possible_header)


def read_fasttext(text: Iterator[bytes], file: StoredFile, request: Request) -> Iterator[Block]:
    """Lines such as `__label__a __label__b some text`, for a task that wants one text and its labels."""
    text_field, label_field = _text_and_label(request.wanted, file.name, "fastText")
    for strings, places in _rows(text, file, None, keep_blank=request.keep_blank):
        texts, labels = _split_labels(pc.ascii_trim_whitespace(strings))
        if file.options.format is None and matches(labels.values, r"\pZ").any():
            request.doubt(
                f"{places(int(matches(strings, _LABEL_WITH_WIDE_SPACE).argmax()))}: a label has a wide or no-break "
                "space in it. Put a plain space after each label or, if it is meant, pass "
                "CorpusFile(..., format='fasttext')."
            )
        unlabelled = pc.list_value_length(labels).to_numpy() == 0
        if label_field and request.wanted[label_field].required and unlabelled.any():
            raise CorpusError(
                f"{places(int(unlabelled.argmax()))}: there is no {LABEL_PREFIX} on this line. Mend it, or "
                "name another format with CorpusFile(..., format=)."
            )
        yield Block({text_field: [texts]} | ({label_field: [labels]} if label_field else {}), places)


def _text_and_label(wanted: WantedColumns, name: str, kind_of_line: str) -> tuple[str, str | None]:
    """The two fields that a line with its own label can fill."""
    field_of = {want.kind: field for field, want in wanted.items()}
    has_more = len(wanted) > len(field_of.keys() - {"value"}) or any(len(want.columns) > 1 for want in wanted.values())
    if has_more or "text" not in field_of:
        raise CorpusError(
            f"{name}: {kind_of_line} lines give one text and its labels, and no other column. "
            "If the file is something else, say so with CorpusFile(..., format=)."
        )
    return field_of["text"], field_of.get("label")


def _rows(
    text: Iterator[bytes], file: StoredFile, header: bool | None, *, keep_blank: bool
) -> Iterator[tuple[pa.Array, Places]]:
    """The lines that are rows, with their places."""
    line = 2 if header else 1
    for strings in _strings(without_final_empty_lines(text) if keep_blank else text, file, header):
        rows = np.flatnonzero((pc.binary_length(pc.ascii_trim_whitespace(strings)).to_numpy() > 0) | keep_blank)
        if len(rows):
            yield strings.take(rows), Places(file.name, "line", line + rows)
        line += len(strings)


def _split_labels(strings: pa.Array) -> tuple[pa.Array, pa.Array]:
    """As in fastText itself, a label may stand anywhere in the line."""
    words = pc.ascii_split_whitespace(strings)
    is_label = pc.starts_with(words.values, LABEL_PREFIX)
    labels_before = np.concatenate([[0], np.cumsum(is_label.to_numpy(zero_copy_only=False))])
    names = pc.utf8_slice_codeunits(words.values.filter(is_label), len(LABEL_PREFIX))
    labels = pa.ListArray.from_arrays(labels_before[words.offsets.to_numpy()].astype(np.int32), names)
    texts = pc.replace_substring_regex(strings, rf"(?:^|\s+){LABEL_PREFIX}\S*(?:\s+{LABEL_PREFIX}\S*)*", "")
    return pc.ascii_ltrim_whitespace(texts), labels


@dataclass(frozen=True)
class AlignedPart:
    """Files whose lines belong together: one file for each column of each field."""

    files: list[tuple[str, StoredFile]]
    request: Request

    def __post_init__(self) -> None:
        for field, file in self.files:
            options = file.options
            of_tables = options.delimiter or options.quoting or options.quote or options.records or options.where
            if options.format not in (None, "lines") or of_tables or options.sheet is not None:
                raise CorpusError(
                    f"{file.name}: the file for `{field}` is read as one value a line, "
                    "so it takes no format=, delimiter=, quoting=, quote=, records=, sheet= or where=."
                )

    @property
    def name(self) -> str:
        return " + ".join(file.name for _, file in self.files)

    @property
    def stored_files(self) -> list[StoredFile]:
        return [file for _, file in self.files]

    text_files = stored_files
    in_columns = False

    def identity(self) -> object:
        return [(field, file.identity(), *text_identity(file.options)) for field, file in self.files]

    def blocks(self) -> Iterator[Block]:
        """Read the files side by side."""
        readers = [_aligned_strings(field, file, self.request) for field, file in self.files]
        nothing = pa.array([], pa.string())
        held, done = [nothing] * len(readers), 0
        first_line = 2 if self.files[0][1].options.header else 1
        possible_header = 1 if all(file.options.header is None for file in self.text_files) else None
        while True:
            held = [rest if len(rest) else next(more, nothing) for rest, more in zip(held, readers, strict=True)]
            if not (count := min(map(len, held))):
                break
            fields: dict[str, list[pa.Array]] = {}
            for (field, _), strings in zip(self.files, held, strict=True):
                taken = pa.concat_arrays([strings[:count]])
                fields.setdefault(field, []).append(trim_labels(taken, self.request.wanted[field].kind))
            places = Places(self.name, "line", range(first_line + done, first_line + done + count))
            yield Block(fields, places, possible_header_line=possible_header)
            held, done = [strings[count:] for strings in held], done + count
        if any(map(len, held)):
            counts = (
                f"{file.name} has {done + len(rest) + sum(map(len, more))}"
                for (_, file), rest, more in zip(self.files, held, readers, strict=True)
            )
            raise CorpusError(
                f"Aligned files must have the same number of lines, blank ones included, but {', '.join(counts)}."
            )


def _aligned_strings(field: str, file: StoredFile, request: Request) -> Iterator[pa.Array]:
    head, text = peek(read_utf8(file, request))
    if head and file.options.format is None:
        refuse_markup(head, file)
        if JSON_START.match(head) or (file.extension in (".csv", ".tsv") and re.search(rb'(?m)^".*"\r?$', head)):
            request.doubt(
                f"{file.name} is JSON or a table with quotes, but an aligned file has one plain value a line. Put "
                "all the fields in one file, or pass CorpusFile(..., format='lines') to read each line as it is."
            )
    first = (head or b"").partition(b"\n")[0].decode().strip()
    names = {fold(name) for name in (field, *request.wanted[field].columns) if isinstance(name, str)}
    if file.options.header is None and fold(first) in names:
        request.doubt(
            f"{file.name}, line 1: {first!r} may be a header or the first row. Say which with "
            "CorpusFile(..., header=True) or header=False."
        )
    yield from _strings(text, file, file.options.header)


def _strings(text: Iterator[bytes], file: StoredFile, header: bool | None) -> Iterator[pa.Array]:
    for lines in split_lines(text, file):
        if body := lines.skip(1) if header and lines.first == 1 else lines:
            yield body.strings()
