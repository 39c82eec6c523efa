"""Reading CoNLL: a word a line with its tags beside it, and a blank line after each sentence."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

from lightning_text_buckets.corpus.block import BLOCK_BYTES, Block, Places
from lightning_text_buckets.corpus.columns import fold, listing, named_columns, select_named
from lightning_text_buckets.corpus.formats.text import split_lines
from lightning_text_buckets.corpus.sources.files import StoredFile
from lightning_text_buckets.corpus.spec import CorpusError, Request, Wanted, too_large
from lightning_text_buckets.corpus.values import Values, typed_blocks

_Line = tuple[int, str]
_Sentence = list[list[str]]  # the cells of each word

_LINES_OF_A_TITLE = 20
_DOCUMENT_START = "-DOCSTART-"
_METADATA = re.compile(r"#\s*[\w.:-]+( [\w.:-]+)? = |# (id|\w+_id|newdoc|newpar)\b")
_NO_WORD_OF_ITS_OWN = re.compile(r"\d+[-.]\d+\t")  # CoNLL-U's multi-word tokens and empty nodes
_FIRST_ID = re.compile(r"(1(-\d+)?|0\.\d+)\t")
_DECLARED_COLUMNS = re.compile(r"#\s*global\.columns\s*=")  # CoNLL-U Plus
_CONLL_U = ["ID", "FORM", "LEMMA", "UPOS", "XPOS", "FEATS", "HEAD", "DEPREL", "DEPS", "MISC"]
_ENTITY_TAG = re.compile(r"O|[BIESLUM][-_]\S+")
_PHRASE_TAG = re.compile(r".-(NP|VP|PP)")
_NAME_OF_WORDS = re.compile(r"(word|token|form)s?")
_WORDS_FOR_TAGS_TO_REPEAT = 100
_LONGEST_LONE_SENTENCE = 300
_QUOTED_CELL = re.compile(r'"[^"]+"')
_OTHER_FORMATS = "If the file has a sentence a line, pass CorpusFile(..., format=) with 'lines', 'tsv' or 'csv'."


def read_conll(text: Iterator[bytes], file: StoredFile, request: Request) -> Iterator[Block]:
    """Each sentence as a row, in which each column is a list. Its place is the line of its first word."""
    if all(want.kind != "words" for want in request.wanted.values()):
        raise CorpusError(f"{file.name}: format='conll' gives words and their tags, which this task does not read.")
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
    declared = _DECLARED_COLUMNS.match(head[0][0][1])
    table = _Table(sample, head[0][0][1][declared.end() :].split() if declared else [], file, request)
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
    """The columns of a file, as its first line that is no comment shows them, or as a comment declares them."""

    def __init__(self, sample: _Line, declared: list[str], file: StoredFile, request: Request) -> None:
        wanted, header = request.wanted, request.header
        self._file, self._request, self._wanted = file, request, wanted
        self._names = set() if header is False else named_columns(wanted, required_only=True)
        number, line = sample
        is_csv = file.extension == ".csv"
        usual = "\t;," if is_csv else "\t"  # a word may be a comma, so that is tried last
        self._delimiter = file.options.delimiter or next((each for each in usual if each in line), " ")
        is_all_quoted = all(map(_QUOTED_CELL.fullmatch, line.split(self._delimiter)))  # as R writes a table
        quoting = (is_csv or is_all_quoted) if file.options.quoting is None else file.options.quoting
        self._quote = file.options.quote or ('"' if quoting else None)
        cells = self._cells(number, line)
        self._width = len(cells)
        self._header = cells if header or (header is None and self._is_header(number, cells)) else None
        # In the plainer reading, only the ten standard columns that begin with word 1 are CoNLL-U.
        is_numbered = self._width >= len(_CONLL_U) and _FIRST_ID.match(line) is not None
        if not request.strict:
            declared, is_numbered = [], is_numbered and self._width == len(_CONLL_U) and line.startswith("1")
        standard = _CONLL_U if is_numbered and self._width == len(_CONLL_U) else []
        self._conll_u = declared if len(declared) == self._width else standard
        self._has_ids = is_numbered or self._conll_u[:1] == ["ID"]
        found = {field: self._position(field, want) for field, want in wanted.items()}
        self._positions = {field: position for field, position in found.items() if position is not None}
        by_kind = {wanted[field].kind: field for field in self._positions}
        self._words, self._tags = (self._positions.get(by_kind.get(kind, "")) for kind in ("words", "label"))
        self._defaults = {
            want.kind: field for field, want in wanted.items() if want.required and want.position is not None
        }
        self._has_checked_columns = False

    def words_of(self, lines: list[_Line]) -> list[tuple[int, list[str]]]:
        """The number and the cells of each line that is a word."""
        words = list[tuple[int, list[str]]]()
        for number, line in lines:
            cells = self._cells(number, line)
            if not words and (cells == self._header or self._is_comment(line, cells)):
                continue
            if self._has_ids and _NO_WORD_OF_ITS_OWN.match(line):
                continue
            if len(cells) != self._width:
                raise CorpusError(
                    f"{self._file.name}, line {number}: expected {self._width} columns, as the other words have, "
                    f"but found {len(cells)}: {listing(cells)}. {_OTHER_FORMATS}"
                )
            if self._tags is not None and " " in cells[self._tags]:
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
        if not self._has_checked_columns:
            self._has_checked_columns = True
            self._check_default_columns(sentences, places(0))
            self._check_first_word(sentences, places(0))
            self._check_breaks(sentences, places(0))
        self._check_comments(sentences, places)
        columns: dict[str, list[Values]] = {
            field: [[[cells[at] for cells in sentence] for sentence in sentences]]
            for field, at in self._positions.items()
        }
        return typed_blocks(columns, self._wanted, places)

    def _cells(self, number: int, line: str) -> list[str]:
        if not (self._quote and self._quote in line):
            if self._delimiter == " ":
                return re.split("[ \t]+", line)
            return [cell.strip(" ") for cell in line.split(self._delimiter)]
        try:
            (cells,) = csv.reader([line], delimiter=self._delimiter, quotechar=self._quote, strict=True)
            return [cell.strip(" ") for cell in cells]
        except csv.Error:
            raise CorpusError(
                f"{self._file.name}, line {number}: the quotes are not as in CSV. If they are part of the words, "
                "pass CorpusFile(..., quoting=False)."
            ) from None

    def _is_header(self, number: int, cells: list[str]) -> bool:
        has_names = bool(self._names) and self._names <= set(map(fold, cells))
        if has_names and len(cells) == 1:
            raise CorpusError(f"{self._file.name}, line {number}: {_may_be_header(cells)}")
        return has_names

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
        if self._conll_u and is_default:
            usual = "FORM" if want.kind == "words" else "UPOS" if self._conll_u[-1] in _CONLL_U else self._conll_u[-1]
            column = usual if usual in self._conll_u else column
        if self._conll_u and isinstance(column, str):
            return select_named({field: replace(want, columns=(column,))}, self._conll_u, self._file.name).get(
                field, [None]
            )[0]
        if want.kind == "words" and (self._width == 1 or is_default):
            return 0  # a file to predict may have the words alone, wherever they stood in training
        if is_default:
            column = max(self._width - 1, 1)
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
        words, tags = self._defaults.get("words"), self._defaults.get("label")
        if words and self._words == 0 and self._width > 1:
            if 0 in with_tags:
                self._request.doubt(f"{where}: the first column has the tags. Pass {words}=1 and {tags or 'tags'}=0.")
            if len(columns[0]) > (3 if self._width == 2 else 1) and all(map(_counts_up, sentences)):
                self._request.doubt(f"{where}: the first column numbers the words. Pass {words}=1.")
        last = self._width - 1
        if not tags or self._tags != last or (self._header and fold(self._header[last]) == tags):
            return
        for at in with_tags:
            # CoNLL-2003 has its phrase chunks before its entities.
            is_chunks = any(map(_PHRASE_TAG.fullmatch, set(columns[at]))) and (
                last in with_tags or "O" in columns[last]
            )
            if at not in (last, self._words) and not is_chunks:
                self._request.doubt(
                    f"{where}: the tags may be in the last column or in column {at}, which has "
                    f"{listing(sorted(set(columns[at]))[:3])}. Say which with {tags}={at} or {tags}={last}."
                )

    def _check_first_word(self, sentences: list[_Sentence], where: str) -> None:
        """A header with other names than those that are wanted would be a word, with a tag of its own."""
        if self._request.header is not None or self._header or self._has_ids or self._tags is None:
            return
        first, at = sentences[0][0], self._tags
        tag, *others = (cells[at] for sentence in sentences for cells in sentence)
        if tag in others or _ENTITY_TAG.fullmatch(tag):
            return
        is_named = any(_NAME_OF_WORDS.fullmatch(fold(cell)) for cell in first)
        has_scheme = set(others) - {"O"} and all(map(_ENTITY_TAG.fullmatch, set(others)))
        if is_named or has_scheme or len(others) >= _WORDS_FOR_TAGS_TO_REPEAT:
            self._request.doubt(f"{where}: {_may_be_header(first)}")

    def _check_breaks(self, sentences: list[_Sentence], where: str) -> None:
        """A table of words may have no blank line, and tell its sentences apart in its first column or not at all."""
        numbers = [cells[0] for cells in sentences[0] if self._words and self._tags != 0 and cells[0].isdigit()]
        has_several = len(sentences[0]) > _LONGEST_LONE_SENTENCE or len(set(numbers)) < len(numbers)
        if len(sentences) == 1 and has_several and self._file.options.format is None:
            self._request.doubt(
                f"{where}: no blank line ends a sentence, so all {len(sentences[0]):,} words would be one. Put a "
                "blank line after each sentence or, if there is only one, pass CorpusFile(..., format='conll')."
            )

    def _check_comments(self, sentences: list[_Sentence], places: Places) -> None:
        """Between spaces, a comment such as `# part two` can have as many columns as a word."""
        at = self._tags
        doubtful = [row for row, sentence in enumerate(sentences) if sentence[0][0] == "#"]
        if at is None or self._delimiter != " " or self._file.options.delimiter or not doubtful:
            return
        tags = {"#", "O"} | {cells[at] for sentence in sentences for cells in sentence if cells[0] != "#"}
        if unusual := [row for row in doubtful if sentences[row][0][at] not in tags]:
            self._request.doubt(
                f"{places(unusual[0])}: this is read as the word # with the tag {sentences[unusual[0]][0][at]!r}, "
                "which no other word has. If it is a comment, remove it or write it as '# name = value'. If it is "
                "a word, pass CorpusFile(..., delimiter=' ')."
            )


def _may_be_header(cells: list[str]) -> str:
    return f"{listing(cells)} may be a header or the first word. Say which with header=True or header=False."


def _has_entity_tags(cells: Sequence[str]) -> bool:
    """Whether at least half of a column is `O` and tags such as `B-PER`, and it is not all `O`."""
    counts = Counter(map(str.upper, cells))
    tags = sum(count for cell, count in counts.items() if _ENTITY_TAG.fullmatch(cell))
    return 2 * tags >= len(cells) > counts["O"]


def _counts_up(sentence: _Sentence) -> bool:
    cells = [cells[0] for cells in sentence if not _NO_WORD_OF_ITS_OWN.match(f"{cells[0]}\t")]
    return any(cells == [str(first + count) for count in range(len(cells))] for first in (0, 1))
