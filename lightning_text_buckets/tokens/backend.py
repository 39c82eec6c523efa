"""The one place that calls the `tokenizers` library, before 1.0 and since."""

from collections.abc import Iterator
from typing import Any

import tokenizers

_ROWS_PER_CALL = 8192  # the library's result takes about 100 bytes a token


class Backend:
    """A loaded `tokenizer.json`, with padding and truncation off."""

    def __init__(self, definition: str, split_special_tokens: bool = False) -> None:
        try:
            library: Any = tokenizers.Tokenizer.from_str(definition)
        except Exception as error:  # which is all that versions before 1.0 raise
            raise ValueError(f"tokenizers {tokenizers.__version__} cannot load this tokenizer: {error}") from error
        if hasattr(library, "compile"):
            library.padding = library.truncation = None
            library = library.compile()
            self._encode_batch = library.encode_batch
            self._options = {"encode_special_tokens": split_special_tokens}
        else:
            library.no_padding()
            library.no_truncation()
            library.encode_special_tokens = split_special_tokens
            self._encode_batch = library.encode_batch_fast  # computes no offsets
            self._options = {}
        self._library = library

    def content(self, texts: list[str]) -> Iterator[list[int]]:
        """The ids of each text, without special tokens."""
        for start in range(0, len(texts), _ROWS_PER_CALL):
            part = texts[start : start + _ROWS_PER_CALL]
            for encoding in self._encode_batch(part, add_special_tokens=False, **self._options):
                yield encoding.ids

    def ranges(self, texts: list[str]) -> Iterator[list[tuple[int, int]]]:
        """For each id of `content`, its characters."""
        for start in range(0, len(texts), _ROWS_PER_CALL):
            part = texts[start : start + _ROWS_PER_CALL]
            for encoding in self._library.encode_batch(part, add_special_tokens=False, **self._options):
                yield encoding.offsets

    def row(self, text: str | tuple[str, str]) -> tuple[list[int], list[int]]:
        """The ids and type ids of a text or a pair, with special tokens."""
        (encoding,) = self._library.encode_batch([text])
        return encoding.ids, encoding.type_ids

    def decode(self, ids: list[int], *, with_specials: bool = False) -> str:
        return self._library.decode(ids, skip_special_tokens=not with_specials)

    def token_id(self, token: str) -> int | None:
        return self._library.token_to_id(token)
