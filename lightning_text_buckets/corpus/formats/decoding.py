"""Turning the bytes of a file into UTF-8, and reporting a file that holds no real text."""

import codecs
import re
import warnings
from collections.abc import Iterator

from lightning_text_buckets.corpus.sources.files import StoredFile
from lightning_text_buckets.corpus.spec import CorpusError, Request

MAX_BLANK_BYTES = 32 << 20

_LINES_PER_CHARACTER = 10  # past this, a chunk counts as blank
_FILLER = ' \t\r\n\v\f\xa0\u3000\ufeff,;|"'
_ENCODING_ADVICE = (
    "Name the file's encoding with CorpusFile(..., encoding=), such as 'latin-1', 'cp1252', 'utf-16' or, "
    "for UTF-16 without a byte-order mark, 'utf-16-le'."
)
_TWO_BYTE_CHARACTERS = re.compile("\0(?:[^\0]\0){3}|\n\0")


def read_utf8(file: StoredFile, request: Request, chunks: Iterator[bytes] | None = None) -> Iterator[bytes]:
    """The text of a file, or of some `chunks` of it, in UTF-8, cut between characters and without byte-order marks."""
    limit = max(MAX_BLANK_BYTES, file.options.max_record_bytes)
    filler = (_FILLER + (file.options.delimiter or "")).encode()
    # Blank chunks wait for the text after them, so that no time is spent on those of a file that will be refused.
    waiting: list[bytes] = []
    blank_bytes, empty, last = 0, True, b""
    for line, chunk in _decode(file, chunks or file.chunks()):
        if request.strict and codecs.BOM_UTF8 in chunk:  # each of the files that `cat` joined may have one
            chunk = (last + chunk).replace(b"\n" + codecs.BOM_UTF8, b"\n")[len(last) :]
        waiting.append(chunk)
        last = chunk[-1:]
        empty = empty and not chunk.strip()
        if _LINES_PER_CHARACTER * len(chunk.translate(None, filler)) > chunk.count(b"\n"):
            yield from waiting
            waiting.clear()
        elif (blank_bytes := blank_bytes + len(chunk)) > limit:
            raise CorpusError(
                f"{file.name}, line {line}: there are more than {limit:,} bytes of blank lines, or lines of nothing "
                "but spaces and delimiters. Delete them, or raise the limit with CorpusFile(..., max_record_bytes=)."
            )
    if empty:
        message = f"{file.name} is empty. If it should hold rows, write or download it again. If not, leave it out."
        warnings.warn(message, stacklevel=1)  # from this line, so that it is shown once for all passes
    yield from waiting


def _decode(file: StoredFile, chunks: Iterator[bytes]) -> Iterator[tuple[int, bytes]]:
    """Each chunk, with the line on which it begins."""
    encoding, line = file.options.encoding, 1
    try:
        for number, text in enumerate(codecs.iterdecode(chunks, encoding, file.options.errors)):
            nuls = "\0" in text and text.count("\0")
            if nuls > 1 and (20 * nuls > len(text) or _TWO_BYTE_CHARACTERS.search(text)):
                line += text.count("\n", 0, text.index("\0"))
                raise CorpusError(
                    f"{file.name}, line {line}: read as {encoding}, the text has NUL characters in it, so it has "
                    f"another encoding or is damaged. {_ENCODING_ADVICE}"
                )
            yield line, (text if number else text.removeprefix("\ufeff")).encode()
            line += text.count("\n")
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            line += error.object[: error.start].decode(encoding, "replace").count("\n")
        raise CorpusError(
            f"{file.name}, line {line}: the bytes are not valid {encoding}. {_ENCODING_ADVICE} "
            "If only a few characters are damaged, pass errors='replace'."
        ) from error
