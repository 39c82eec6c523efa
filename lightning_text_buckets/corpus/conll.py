"""Reading CoNLL: a word a line with its tags beside it, and a blank line after each sentence."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import chain

from .block import BLOCK_BYTES, Block, Places
from .columns import fold, listing, named_columns, required_columns, select_named
from .files import StoredFile
from .spec import CorpusError, Wanted, WantedColumns, too_large, warn
from .text import first_lines, split_lines
from .values import Values, typed_blocks

_Line = tuple[int, str]
_Sentence = list[list[str]]  # the cells of each word

_LINES_OF_A_TITLE = 20
_DOCUMENT_START = "-DOCSTART-"
_METADATA = re.compile(r"#\s*[\w.:-]+( [\w.:-]+)? = |# (id|\w+_id|newdoc|newpar)\b")
_NO_WORD_OF_ITS_OWN = re.compile(r"\d+[-.]\d+\t")  # CoNLL-U's multi-word tokens and empty nodes
_CONLL_U_COLUMNS = {"words": 1, "label": 3}
_ENTITY_TAG = re.compile(r"O|[BIESLU]-\S+")
_NAME_OF_WORDS = re.compile(r"(word|token|form|text)s?")
_NAME_OF_TAGS = re.compile(r"(\w*[-_])?(tag|label|ner?|u?pos|chunk|entity|bio|iob)s?")
_SEVERAL_WORDS = re.compile(r"[^\s,;] +[^\s,;]")
_QUOTED_CELL = re.compile(r'"[^"]+"')
_BLANK_LINE = re.compile(rb"\n[ \t\r,;]*\n")
_OTHER_FORMATS = "If the file has a sentence a line, pass CorpusFile(..., format=) with 'lines', 'tsv' or 'csv'."


def format_of_sentences(head: bytes, file: StoredFile, wanted: WantedColumns) -> str | None:
    """Whether a text file of no declared format is `conll` or `lines`. None if it is a table, with a sentence a row."""
    lines = [line.strip() for line in first_lines(head) if not line.startswith("#")]
    if not lines or file.extension.startswith(".conll"):
        return "conll"
    has_breaks = _BLANK_LINE.search(head.strip()) is not None
    names = named_columns(wanted, required_only=True)
    has_header = bool(names) and names <= set(map(fold, re.split("[\t,;|]", lines[0])))
    if has_header or file.extension == ".csv":
        has_single_words = 2 * len(list(filter(_SEVERAL_WORDS.search, lines[1:]))) < len(lines[1:])
        return "conll" if has_breaks and has_single_words else None
    # What is left to tell is whether a file to predict has a sentence on each line, or is one sentence of CoNLL.
    wants_only_words = len(required_columns(wanted)) == len(names) == 1
    if has_breaks or not wants_only_words or file.options.delimiter or any("\t" in line for line in lines):
        return "conll"
    widths = {len(line.split()) for line in lines}
    if len(lines) > 1 and len(widths) == 1 and widths != {1}:
        raise CorpusError(
            f"{file.name}: each line may be a sentence, or a word with its tags. "
            "Say which with CorpusFile(..., format='lines') or format='conll'."
        )
    return "conll" if widths == {1} else "lines"


def read_conll(text: Iterator[bytes], file: StoredFile, wanted: WantedColumns, header: bool | None) -> Iterator[Block]:
    """Each sentence as a row, in which each column is a list. Its place is the line of its first word."""
    groups = _groups_of_lines(text, file)
    head = []
    for lines in groups:
        head.append(lines)
        if sample := next((line for line in lines if not line[1].startswith("#")), None):
            break
    else:
        if not head:
            return
        sample = head[-1][-1]
    table = _Table(sample, file, wanted, header)
    sentences, numbers, size = list[_Sentence](), list[int](), 0
    for lines in chain(head, groups):
        if words := table.words_of(lines):
            sentences.append([cells for _, cells in words])
            numbers.append(words[0][0])
            size += sum(len(line) for _, line in lines)
        if size >= BLOCK_BYTES:
            yield from table.blocks(sentences, numbers)
            sentences, numbers, size = [], [], 0
    if sentences:
        yield from table.blocks(sentences, numbers)


def _groups_of_lines(text: Iterator[bytes], file: StoredFile) -> Iterator[list[_Line]]:
    """The lines between one blank line and the next, with their numbers."""
    group, size = list[_Line](), 0
    delimiters = file.options.delimiter or (",;" if file.extension == ".csv" else "")
    for lines in split_lines(text, file):
        for number, line in enumerate(lines.data.decode().removesuffix("\n").split("\n"), lines.first):
            line = line.rstrip(" \t\r").lstrip(" ")
            if line.strip(delimiters).strip() and not line.startswith(_DOCUMENT_START):
                group.append((number, line))
                if (size := size + len(line)) > file.options.max_record_bytes:
                    advice = " A blank line must follow each sentence."
                    raise too_large(f"{file.name}, line {group[0][0]}", file.options.max_record_bytes, advice)
            elif group:
                yield group
                group, size = [], 0
    if group:
        yield group


class _Table:
    """The columns of a file, as its first line that is no comment shows them."""

    def __init__(self, sample: _Line, file: StoredFile, wanted: WantedColumns, header: bool | None) -> None:
        self._file, self._wanted = file, wanted
        self._names = set() if header is False else named_columns(wanted, required_only=True)
        number, line = sample
        is_csv = file.extension == ".csv"
        usual = "\t;," if is_csv else "\t"  # a word may be a comma, so that is tried last
        self._delimiter = file.options.delimiter or next((each for each in usual if each in line), " ")
        is_all_quoted = all(map(_QUOTED_CELL.fullmatch, line.split(self._delimiter)))  # as R writes a table
        self._quoting = (is_csv or is_all_quoted) if file.options.quoting is None else file.options.quoting
        cells = self._cells(number, line)
        self._width = len(cells)
        self._header = cells if header or (header is None and self._is_header(number, cells)) else None
        self._is_conll_u = self._width == 10 and re.match(r"1(-\d+)?\t", line) is not None
        found = {field: self._position(field, want) for field, want in wanted.items()}
        self._positions = {field: position for field, position in found.items() if position is not None}
        self._has_checked_defaults = False

    def words_of(self, lines: list[_Line]) -> list[tuple[int, list[str]]]:
        """The number and the cells of each line that is a word."""
        words = list[tuple[int, list[str]]]()
        for number, line in lines:
            cells = self._cells(number, line)
            if not words and (cells == self._header or self._is_comment(line, cells)):
                continue
            if self._is_conll_u and _NO_WORD_OF_ITS_OWN.match(line):
                continue
            if len(cells) != self._width:
                raise CorpusError(
                    f"{self._file.name}, line {number}: expected {self._width} columns, as the other words have, "
                    f"but found {len(cells)}: {listing(cells)}. {_OTHER_FORMATS}"
                )
            if any(" " in cells[at] for field, at in self._positions.items() if field != "words"):
                raise CorpusError(f"{self._file.name}, line {number}: a tag has a space in it. {_OTHER_FORMATS}")
            if number <= _LINES_OF_A_TITLE and len(self._names) > 1 and self._names <= set(map(fold, cells)):
                raise CorpusError(
                    f"{self._file.name}, line {number}: this looks like a header. If it is, remove the lines above "
                    "it. If it is a word, pass header=False."
                )
            words.append((number, cells))
        return words

    def blocks(self, sentences: list[_Sentence], numbers: list[int]) -> Iterator[Block]:
        places = Places(self._file.name, "line", numbers)
        if not self._has_checked_defaults:
            self._has_checked_defaults = True
            self._check_default_columns(sentences, places(0))
        self._warn_of_possible_comment(sentences, places)
        columns: dict[str, list[Values]] = {
            field: [[[cells[at] for cells in sentence] for sentence in sentences]]
            for field, at in self._positions.items()
        }
        return typed_blocks(columns, self._wanted, places)

    def _cells(self, number: int, line: str) -> list[str]:
        if not (self._quoting and '"' in line):
            if self._delimiter == " ":
                return re.split("[ \t]+", line)
            return [cell.strip(" ") for cell in line.split(self._delimiter)]
        try:
            return [cell.strip(" ") for cell in next(csv.reader([line], delimiter=self._delimiter, strict=True))]
        except csv.Error:
            raise CorpusError(
                f"{self._file.name}, line {number}: the quotes are not as in CSV. If they are part of the words, "
                "pass CorpusFile(..., quoting=False)."
            ) from None

    def _is_header(self, number: int, cells: list[str]) -> bool:
        folded = set(map(fold, cells))
        has_names = bool(self._names) and self._names <= folded
        if has_names and len(cells) > 1:
            return True
        if has_names or (any(map(_NAME_OF_WORDS.fullmatch, folded)) and any(map(_NAME_OF_TAGS.fullmatch, folded))):
            raise CorpusError(
                f"{self._file.name}, line {number}: {listing(cells)} may be a header or the first word. "
                "Say which with header=True or header=False."
            )
        return False

    def _is_comment(self, line: str, cells: list[str]) -> bool:
        """A word may begin with # too, but then its line has the shape of the others."""
        if not line.startswith("#"):
            return False
        mixes_delimiters = " " in line and "\t" in line if self._delimiter == " " else " " in cells[0]
        return len(cells) != self._width or mixes_delimiters or _METADATA.match(line) is not None

    def _position(self, field: str, want: Wanted) -> int | None:
        if want.kind == "value":
            raise CorpusError(f"{self._file.name}: CoNLL has no value for a whole sentence, so it takes no {field}=.")
        (column,), is_default = want.columns, want.position is not None
        if self._header and isinstance(column, str) and (not is_default or column in map(fold, self._header)):
            return select_named({field: want}, self._header, self._file.name).get(field, [None])[0]
        if want.kind == "words" and (self._width == 1 or (is_default and not self._is_conll_u)):
            return 0  # a file to predict may have the words alone, wherever they stood in training
        if is_default:
            column = _CONLL_U_COLUMNS[want.kind] if self._is_conll_u else max(self._width - 1, 1)
        if isinstance(column, int) and column < self._width:
            return column
        if not want.required:
            return None
        raise CorpusError(
            f"{self._file.name}: there is no column {column!r} for `{field}`. The file is read as CoNLL, and has "
            f"{self._width} columns without names: pass {field}= a position from 0, or say what is between the columns "
            f"with CorpusFile(..., delimiter=). {_OTHER_FORMATS}"
        )

    def _check_default_columns(self, sentences: list[_Sentence], where: str) -> None:
        """Many corpora have their words or their tags elsewhere than first and last."""
        columns = list(zip(*chain.from_iterable(sentences), strict=True))
        with_tags = [at for at, column in enumerate(columns) if _has_entity_tags(column)]
        unnamed = [field for field, want in self._wanted.items() if want.required and want.position is not None]
        defaults = {field: self._positions[field] for field in unnamed}
        if defaults.get("words") == 0 and self._width > 1:
            if 0 in with_tags:
                raise CorpusError(f"{where}: the first column has the tags. Pass words=1 and tags=0.")
            if len(columns[0]) > 3 and all(_counts_up([cells[0] for cells in each]) for each in sentences):
                raise CorpusError(f"{where}: the first column numbers the words. Pass words=1.")
        if with_tags and defaults.get("tags") == self._width - 1 and self._width - 1 not in with_tags:
            warn(
                f"{self._file.name}: the last column is read as the tags, though column {with_tags[0]} has tags such "
                f"as O. Say which you mean with tags={with_tags[0]} or tags={self._width - 1}."
            )

    def _warn_of_possible_comment(self, sentences: list[_Sentence], places: Places) -> None:
        """Between spaces, a comment such as `# part two` can have as many columns as a word."""
        at = self._positions.get("tags")
        doubtful = [row for row, sentence in enumerate(sentences) if sentence[0][0] == "#"]
        if at is None or self._delimiter != " " or not doubtful:
            return
        tags = {"#"} | {cells[at] for sentence in sentences for cells in sentence if cells[0] != "#"}
        if unusual := [row for row in doubtful if sentences[row][0][at] not in tags]:
            warn(
                f"{places(unusual[0])}: this is read as the word # with the tag {sentences[unusual[0]][0][at]!r}, "
                "which no other word has. If it is a comment, remove it or write it as '# name = value'."
            )


def _has_entity_tags(cells: Sequence[str]) -> bool:
    return "O" in cells and all(map(_ENTITY_TAG.fullmatch, set(cells)))


def _counts_up(cells: list[str]) -> bool:
    return any(cells == [str(first + count) for count in range(len(cells))] for first in (0, 1))
