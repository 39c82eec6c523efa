"""A text that is made of columns and fixed words."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from lightning_text_buckets.corpus import Column

_PART = re.compile(r"(?P<brace>\{\{|\}\})|\{(?P<column>[^{}]+)\}|(?P<stray>[{}])")


@dataclass(frozen=True)
class Template:
    """Stands wherever a text column is named, and joins columns and fixed text.

    Example::

        Seq2SeqDataModule("papers.jsonl", source=Template("summarize: {article}"), target="summary")

    A row that is too long loses tokens of its columns, of the longest first, and keeps all the fixed text.

    Args:
        template: Text with ``{name}`` for a column, or ``{0}`` for a position. ``{{`` and ``}}`` are braces.
            Nothing in it is evaluated.
    """

    template: str

    def __post_init__(self) -> None:
        if not isinstance(self.template, str) or not self.columns:
            raise ValueError(f"A template needs a column in braces, as in 'summarize: {{text}}', got {self.template!r}")

    @property
    def columns(self) -> Sequence[Column]:
        return self._parse()[1]

    @property
    def fixed_texts(self) -> Sequence[str]:
        """What stands before each column, and after the last."""
        return self._parse()[0]

    def _parse(self) -> tuple[list[str], list[Column]]:
        fixed, columns, done = [""], list[Column](), 0
        for part in _PART.finditer(self.template):
            if part["stray"]:
                raise ValueError(
                    f"The template {self.template!r} has a {part[0]!r} that encloses no column. For a brace that is "
                    f"text, write {2 * part[0]!r}."
                )
            fixed[-1] += self.template[done : part.start()] + (part["brace"] or "")[:1]
            if name := part["column"]:
                columns.append(int(name) if name.isdecimal() else name)
                fixed.append("")
            done = part.end()
        fixed[-1] += self.template[done:]
        return fixed, columns
