"""Reading CoNLL: a word a line with its tags beside it, and a blank line after each sentence."""

import re
from collections.abc import Iterator
from itertools import chain

from .block import BLOCK_BYTES, Block, Places
from .columns import listing
from .files import StoredFile
from .spec import CorpusError, Wanted, WantedColumns, too_large
from .text import split_lines
from .values import Values, typed_blocks

_Line = tuple[int, str]

_DOCUMENT_START = "-DOCSTART-"
_METADATA = re.compile(r"#\s*[\w.:-]+( [\w.:-]+)? = ")
_NO_WORD_OF_ITS_OWN = re.compile(r"\d+[-.]\d+\t")  # CoNLL-U's multi-word tokens and empty nodes
_CONLL_U_COLUMNS = {"words": 1, "label": 3}
_OTHER_FORMATS = "If the file has a sentence a line, pass CorpusFile(..., format=) with 'lines', 'tsv' or 'csv'."


def read_conll(text: Iterator[bytes], file: StoredFile, wanted: WantedColumns, header: bool | None) -> Iterator[Block]:
    """Each sentence as a row, in which each column is a list. Its place is the line of its first word."""
    sentences = _sentences(text, file, header)
    head = []
    for sentence in sentences:
        head.append(sentence)
        if sample := next((line for _, line in sentence if not line.startswith("#")), None):
            break
    else:
        if not head:
            return
        sample = head[-1][-1][1]
    table = _Table(sample, file, wanted)
    rows, numbers, size = list[list[list[str]]](), list[int](), 0
    for sentence in chain(head, sentences):
        if words := table.words_of(sentence):
            rows.append([cells for _, cells in words])
            numbers.append(words[0][0])
            size += sum(len(line) for _, line in sentence)
        if size >= BLOCK_BYTES:
            yield from table.blocks(rows, numbers)
            rows, numbers, size = [], [], 0
    yield from table.blocks(rows, numbers)


def _sentences(text: Iterator[bytes], file: StoredFile, header: bool | None) -> Iterator[list[_Line]]:
    sentence, size, blank = list[_Line](), 0, " \t\r" + (file.options.delimiter or "")
    for lines in split_lines(text, file):
        for number, line in enumerate(lines.data.decode().removesuffix("\n").split("\n"), lines.first):
            line = line.rstrip(blank).lstrip(" ")
            if header and number == 1:
                continue
            if line.strip() and not line.startswith(_DOCUMENT_START):
                sentence.append((number, line))
                if (size := size + len(line)) > file.options.max_record_bytes:
                    advice = " A blank line must follow each sentence."
                    raise too_large(f"{file.name}, line {sentence[0][0]}", file.options.max_record_bytes, advice)
            elif sentence:
                yield sentence
                sentence, size = [], 0
    if sentence:
        yield sentence


class _Table:
    """The columns of a file, as one of its lines shows them."""

    def __init__(self, sample: str, file: StoredFile, wanted: WantedColumns) -> None:
        self._file, self._wanted = file, wanted
        self._delimiter = file.options.delimiter or ("\t" if "\t" in sample else " ")
        self._width = len(self._cells(sample))
        self._is_conll_u = self._width == 10 and re.match(r"1(-\d+)?\t", sample) is not None
        found = {field: self._position(field, want) for field, want in wanted.items()}
        self._positions = {field: position for field, position in found.items() if position is not None}

    def words_of(self, sentence: list[_Line]) -> list[tuple[int, list[str]]]:
        words = list[tuple[int, list[str]]]()
        for number, line in sentence:
            cells = self._cells(line)
            if (not words and self._is_comment(line, cells)) or (self._is_conll_u and _NO_WORD_OF_ITS_OWN.match(line)):
                continue
            if len(cells) != self._width:
                raise CorpusError(
                    f"{self._file.name}, line {number}: expected {self._width} columns, as the other words have, "
                    f"but found {len(cells)}: {listing(cells)}. {_OTHER_FORMATS}"
                )
            if any(" " in cells[at].strip() for field, at in self._positions.items() if field != "words"):
                raise CorpusError(f"{self._file.name}, line {number}: a tag has a space in it. {_OTHER_FORMATS}")
            words.append((number, cells))
        return words

    def blocks(self, rows: list[list[list[str]]], numbers: list[int]) -> Iterator[Block]:
        columns: dict[str, list[Values]] = {
            field: [[[cells[at] for cells in row] for row in rows]] for field, at in self._positions.items()
        }
        for words, number in zip(columns["words"][0], numbers, strict=True):
            if len(words) > 3 and words == [str(count) for count in range(1, len(words) + 1)] and number == numbers[0]:
                raise CorpusError(f"{self._file.name}, line {number}: this column numbers the words. Pass words=1.")
        return typed_blocks(columns, self._wanted, Places(self._file.name, "line", numbers))

    def _cells(self, line: str) -> list[str]:
        return re.split("[ \t]+", line) if self._delimiter == " " else line.split(self._delimiter)

    def _is_comment(self, line: str, cells: list[str]) -> bool:
        """A word may begin with # too, but then its line has the shape of the others."""
        has_other_shape = len(cells) != self._width or " " in cells[0] or (self._delimiter == " " and "\t" in line)
        return line.startswith("#") and (has_other_shape or _METADATA.match(line) is not None)

    def _position(self, field: str, want: Wanted) -> int | None:
        if want.kind == "value":
            raise CorpusError(f"{self._file.name}: CoNLL has no value for a whole sentence, so it takes no {field}=.")
        (column,) = want.columns
        if want.position is not None:  # the user named no column
            column = (
                _CONLL_U_COLUMNS[want.kind]
                if self._is_conll_u
                else 0
                if want.kind == "words"
                else max(self._width - 1, 1)
            )
        if isinstance(column, int) and column < self._width:
            return column
        if not want.required:
            return None
        raise CorpusError(
            f"{self._file.name}: there is no column {column!r} for `{field}`. The file is read as CoNLL, and has "
            f"{self._width} columns without names: pass {field}= a position from 0. {_OTHER_FORMATS}"
        )
