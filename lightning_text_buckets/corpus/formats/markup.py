"""Recognising XML and SGML, whose tags would otherwise be read as text."""

import re

from lightning_text_buckets.corpus.sources.files import StoredFile
from lightning_text_buckets.corpus.spec import CorpusError

_EXTENSIONS = (".xml", ".sgm", ".sgml", ".tmx", ".xlf", ".xliff", ".html", ".htm")
_COMMENT = re.compile("<!--.*-->")
_DECLARATION = re.compile(r"<\?xml|<!doctype", re.IGNORECASE)
_OPENING_TAG = re.compile(r"<([A-Za-z][\w:.-]*)(\s+[\w:.-]+\s*=[^<>]*)?>")


def refuse_markup(lines: list[str], file: StoredFile) -> None:
    """Raise if a file that begins with these lines, of which none is blank, is a document of markup."""
    lines = [line for line in map(str.strip, lines) if not _COMMENT.fullmatch(line)]
    if lines and _is_markup(lines, file.extension):
        raise CorpusError(
            f"{file.name} is XML or SGML, which is not read. Extract its texts, one a line, or pass "
            "CorpusFile(..., format='lines') to read each line as it is, with its tags."
        )


def _is_markup(lines: list[str], extension: str) -> bool:
    first = lines[0]
    if _DECLARATION.match(first) or (extension in _EXTENSIONS and first.startswith("<")):
        return True
    # A text may begin with a tag too, as in "<2de> Good day" or "<s> good day </s>".
    tag = _OPENING_TAG.match(first)
    if not tag or not first.endswith(">"):
        return False
    name, attributes = tag.groups()
    if f"</{name}>" not in first and any(line.startswith(f"</{name}>") for line in lines):
        return True
    return bool(attributes) and (tag[0] == first or all(line.startswith("<") for line in lines))
