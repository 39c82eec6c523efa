"""Which format a text file has, where neither `format=` nor its extension says. docs/formats.md states the rules."""

import re

from lightning_text_buckets.corpus.columns import fold, named_columns, required_columns
from lightning_text_buckets.corpus.sources.files import StoredFile
from lightning_text_buckets.corpus.spec import CorpusError, Request

LABEL_PREFIX = "__label__"
JSON_START = re.compile(rb'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')

_SAMPLE_BYTES = 1 << 16
_MARKUP_EXTENSIONS = (".xml", ".sgm", ".sgml", ".tmx", ".xlf", ".xliff", ".html", ".htm")
# A text may begin with a tag too, as in "<2de> Good day" or "<s> good day </s>".
_MARKUP = re.compile(
    rb"(?i)<(\?xml|!doctype)"
    rb"|<[\w:.-]+ +[\w:.-]+ *=[^<>]*>(\s*\Z|[ \r]*\n|.*>\s*(\Z|\n\s*<))"
    rb"|<(?P<root>[\w:.-]+)>(?!.*</(?P=root)>)(?s:.*)\n\s*</(?P=root)>"
)
_LABEL_FIRST = re.compile(r"[-+]?\d{1,2} +[^\d\s][^\t]*$")
_SEVERAL_WORDS = re.compile(r"[^\s,;] +[^\s,;]")
_BLANK_LINE = re.compile(rb"\n[ \t\r,;]*\n")


def text_format(head: bytes, file: StoredFile, named: str | None, request: Request) -> str:
    """The reader for a text that begins with `head`. `named` is the format that its options or extension give."""
    options, wanted = file.options, request.wanted.values()
    if options.format or named in ("json", "jsonl"):
        return str(named)
    lines = [line for line in head[:_SAMPLE_BYTES].decode(errors="ignore").split("\n") if line.strip()]
    lines = (lines[:-1] or lines) if len(head) > _SAMPLE_BYTES else lines
    is_json = JSON_START.match(head)
    if not is_json and any(want.kind == "words" for want in wanted):
        named = _format_of_words(head, lines, file, request) or named
    if named or options.delimiter or options.quote or is_json:
        return named or ("table" if options.delimiter or options.quote else "json")

    refuse_markup(head, file)
    labels = [column for want in wanted if want.kind == "label" for column in want.columns]
    if labels and lines and any(word.startswith(LABEL_PREFIX) for word in lines[0].split()):
        return "fasttext"
    first, *others = required_columns(request.wanted) or [0]
    is_table = others or (isinstance(first, int) and first > 0) or (lines and _has_columns(lines, file, request))
    if labels and (not is_table or labels == [0]) and len(lines) > 2 and all(map(_LABEL_FIRST.match, lines)):
        request.doubt(
            f"{file.name}: each line begins with a number. If that is its label, pass CorpusFile(..., "
            "format='label_text'). If not, pass format='lines' or delimiter=."
        )
    return "table" if is_table else "lines"


def refuse_markup(head: bytes, file: StoredFile) -> None:
    """Raise for XML and SGML, whose tags would be read as text."""
    start = re.sub(rb"\A(\s*<!--.*-->)*\s*", b"", head[:_SAMPLE_BYTES])
    if _MARKUP.match(start) or (file.extension in _MARKUP_EXTENSIONS and start.startswith(b"<")):
        raise CorpusError(
            f"{file.name} is XML or SGML, which is not read. Extract its texts, one a line, or pass "
            "CorpusFile(..., format='lines') to read each line as it is, with its tags."
        )


def _has_columns(lines: list[str], file: StoredFile, request: Request) -> bool:
    """Whether lines that could each be a text are the rows of a table."""
    names = named_columns(request.wanted)
    if request.header is None and fold(lines[0]) in names:
        raise CorpusError(
            f"{file.name}, line 1: {lines[0].strip()!r} may be a header or the first text. "
            "Say which with header=True or header=False."
        )
    has_header = len(cells := _cells(lines[0])) > 1 and not names.isdisjoint(cells)
    has_tabs = 2 * sum("\t" in line.strip() for line in lines) > len(lines)
    # In prose, a space follows a comma or a semicolon.
    has_marks = len(lines) > 2 and any(all(re.search(rf"[{mark}]\S", line) for line in lines) for mark in ",;|")
    return has_header or has_tabs or has_marks


def _format_of_words(head: bytes, lines: list[str], file: StoredFile, request: Request) -> str | None:
    """Words are in CoNLL whatever the file is called, unless it is a table or has a sentence on each line."""
    lines = [line.strip() for line in lines if not line.startswith("#")]
    if not lines or file.extension.startswith(".conll"):
        return "conll"
    has_breaks = _BLANK_LINE.search(head.strip())
    names = named_columns(request.wanted, required_only=True)
    if (names and names <= set(_cells(lines[0]))) or file.extension == ".csv":
        has_single_words = 2 * len(list(filter(_SEVERAL_WORDS.search, lines[1:]))) < len(lines[1:])
        return "conll" if has_breaks and has_single_words else None
    wants_only_words = len(required_columns(request.wanted)) == len(names) == 1
    if has_breaks or not wants_only_words or file.options.delimiter or any("\t" in line for line in lines):
        return "conll"
    widths = {len(line.split()) for line in lines}
    if len(lines) > 1 and len(widths) == 1 and widths != {1}:
        raise CorpusError(
            f"{file.name}: each line may be a sentence, or a word with its tags. "
            "Say which with CorpusFile(..., format='lines') or format='conll'."
        )
    return "conll" if widths == {1} else "lines"


def _cells(line: str) -> list[str]:
    return list(map(fold, re.split("[\t,;|]", line)))
