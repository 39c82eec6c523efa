"""A row of a batch as text, for ``preview``."""

from collections.abc import Mapping
from itertools import groupby
from typing import Any

from lightning_text_buckets.core.context import Context
from lightning_text_buckets.loading.batch import IGNORED_LABEL
from lightning_text_buckets.loading.collator import real_tokens
from lightning_text_buckets.loading.inputs import Inputs, PerRow, PerToken, Tokens
from lightning_text_buckets.store.ragged import Array
from lightning_text_buckets.tokens import Tokenizer

LEGEND = "What the loss ignores is in ⟦ ⟧."


def show_row(row: Mapping[str, Array], inputs: Inputs, context: Context, data: Any) -> dict[str, str]:
    """The tokens and the labels of one padded row in words, by key."""
    shown, present = {}, {key: each for key, each in inputs.items() if key in row}
    labels = {key: each for key, each in present.items() if isinstance(each, PerToken) and each.pad == IGNORED_LABEL}
    for key, each in present.items():
        if isinstance(each, Tokens):
            tokenizer, real = context.tokenizers[each.field], real_tokens(row, key, each)
            own = {name: values.causal for name, values in labels.items() if values.field == each.field}
            ignored = next((row[name] == IGNORED_LABEL for name, causal in own.items() if causal), None)
            shown[key] = _show_ids(row[key], real, tokenizer, ignored)
            classes = data.classes if context.task.labelling else None
            for name in (name for name, causal in own.items() if not causal):
                shown[name] = _show_labels(row[key][real], row[name][real], tokenizer, classes)
        elif isinstance(each, PerRow):
            value = row[key].astype(bool) if row[key].ndim and each.column == "labels" else row[key]
            is_label = each.column == "labels" and context.task.labelling
            shown[key] = printable(str(data.read_prediction(value.tolist()) if is_label else row[key].tolist()))
    return shown


def printable(text: str) -> str:
    """Line breaks and a terminal's control codes are written as Python escapes them."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def _show_ids(ids: Array, real: Array, tokenizer: Tokenizer, ignored: Array | None) -> str:
    """The text with its special tokens. Padding is counted, and it and the ``ignored`` tokens are in brackets."""
    marks = zip(real.tolist(), [False] * len(ids) if ignored is None else ignored.tolist(), ids.tolist(), strict=True)
    pieces = []
    for (is_real, is_ignored), run in groupby(marks, key=lambda mark: mark[:2]):
        tokens = [token for *_, token in run]
        text = printable(tokenizer.spell(tokens)) if is_real else f"{len(tokens)} × padding"
        pieces.append(text if is_real and not is_ignored else f"⟦{text}⟧")
    return " ".join(pieces)


def _show_labels(ids: Array, labels: Array, tokenizer: Tokenizer, classes: list[str] | None) -> str:
    """Each token with its label, which is a class or, in a task without classes, a token."""
    pieces = []
    for token, label in zip(ids.tolist(), labels.tolist(), strict=True):
        word = tokenizer.spell([token]).strip()
        name = None if label < 0 else classes[label] if classes else tokenizer.spell([label]).strip()
        pieces.append(f"⟦{word}⟧" if name is None else f"{word}/{name}")
    return printable(" ".join(pieces))
