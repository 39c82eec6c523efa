"""The ways in which labels are written: alone, joined by a separator, as a list saved as text, or as numbers."""

import ast
import json
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_text_buckets.core.labels.classes import NUMBER, spelled_value
from lightning_text_buckets.corpus import CorpusError
from lightning_text_buckets.store.ragged import Array, Ragged, distinct

Locate = Callable[[int], str]

# Round brackets need a comma, quotes or nothing in them, since a class may well be called "(other)".
SAVED_LIST = r"^(\[.*\]|\{[^{}]*\}|\(\)|set\(\)|\(u?['\"].*[,'\"]\s*\)|\([^()]*,[^()]*\))$"
# An escaped quote opens nothing, or a quote that is never closed would be scanned again from each.
_QUOTED = r"""(?<!\\)(?:u?'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_NUMPY_SCALAR = re.compile(rf"np\.\w+\(({_QUOTED}|[^()]*)\)")
_DECIMAL_COMMA = r"^[+-]?[0-9]+,[0-9]+([eE][+-]?[0-9]+)?$"
_TRUTH = {0: False, 1: True, "false": False, "true": True}
_MAYBE_THOUSANDS = r"^[+-]?[1-9][0-9]{0,2},[0-9]{3}$"


class RowLabels(NamedTuple):
    """The labels of some rows: the distinct ones, and each row's as positions among them."""

    names: list[str]
    codes: Ragged
    locate: Locate

    @classmethod
    def of(cls, lists: pa.Array, locate: Locate) -> "RowLabels":
        names, codes = distinct(lists)
        return cls(names.to_pylist(), codes, locate)

    def where(self, name: str) -> str:
        """The place of the first row with this label."""
        return self.locate(self.codes.row_of(int(np.argmax(self.codes.values == self.names.index(name)))))

    def renamed(self, numbered: Sequence[str]) -> "RowLabels":
        """With `numbered[n]` in the place of each label `n`."""
        by_number = dict[int | str, str](enumerate(numbered))
        return self._replace(names=[by_number.get(spelled_value(name), name) for name in self.names])


def as_lists(column: pa.Array, separator: str | None, locate: Locate, *, saved_lists: bool = True) -> pa.Array:
    """Each row's labels, without spaces around them and without empty ones. With no separator, a text is one label."""
    if pa.types.is_string(column.type):
        column = _split(column, separator, locate, saved_lists)
    names = pc.utf8_trim_whitespace(column.flatten())
    written = pc.not_equal(names, "")
    counts = np.bincount(pc.list_parent_indices(column).filter(written).to_numpy(), minlength=len(column))
    return pa.LargeListArray.from_arrays(np.append(0, counts.cumsum()), names.filter(written))


def _split(texts: pa.Array, separator: str | None, locate: Locate, saved_lists: bool) -> pa.Array:
    if separator is None:
        return pa.ListArray.from_arrays(np.arange(len(texts) + 1, dtype=np.int32), texts)
    lists = pc.split_pattern(texts, separator)
    rows = np.flatnonzero(pc.match_substring_regex(texts, f"(?s){SAVED_LIST}")).tolist()
    if not (rows and saved_lists):
        return lists
    split, parsed = lists.to_pylist(), dict[str, list[str]]()
    for row, text in zip(rows, texts.take(rows).to_pylist(), strict=True):
        try:
            split[row] = parsed[text] if text in parsed else parsed.setdefault(text, saved_items(text))
        except (ValueError, SyntaxError):
            raise CorpusError(
                f"{locate(row)}: the labels {text!r:.80} look like a list saved as text, but are no flat list of "
                f"names or numbers. Join them with {separator!r} and no brackets, or save the file as JSON Lines"
            ) from None
    return pa.array(split, pa.list_(pa.string()))


def saved_items(text: str) -> list[str]:
    """The items of a list, tuple or set. Python's parser would join those of NumPy's `['a' 'b']` into one."""
    inside = _NUMPY_SCALAR.sub(r"\1", text.removeprefix("set")[1:-1])
    bare = re.sub(_QUOTED, "", inside)
    if re.search(r"""[][(){}:]|\.\.\.""", bare) or (bare != inside and re.search(r"[^\s,]", bare)):
        raise ValueError
    if bare != inside:
        return [json.loads(item) if item[0] == '"' else ast.literal_eval(item) for item in re.findall(_QUOTED, inside)]
    only_values = all(re.match(NUMBER, word) or word in ("True", "False") for word in bare.split())
    return bare.split() if only_values else bare.split(",")


def chosen_positions(labels: RowLabels, unlabelled: Array) -> tuple[pa.Array, int]:
    """From rows of 0 and 1 to the positions of their ones, and the length of a row."""
    names, codes, locate = labels
    for name in names:
        if spelled_value(name.removesuffix(".")) not in _TRUTH:
            raise CorpusError(
                f"{labels.where(name)}: expected a 0 or 1 for each class, got {name!r}. If it means 0, write that; "
                f"if it marks an unlabelled row, pass unlabelled=[{name!r}] to drop the row; "
                "if it is a header, pass header=True"
            )
    width = int(codes.lengths[unlabelled.argmin()])
    if (wrong := np.flatnonzero((codes.lengths != width) & ~unlabelled)).size:
        raise CorpusError(f"{locate(int(wrong[0]))}: expected {width} values of 0 or 1, got {codes.lengths[wrong[0]]}")
    is_one = np.array([_TRUTH[spelled_value(name.removesuffix("."))] for name in names], dtype=bool)
    chosen = Ragged(np.arange(len(codes.values)) % max(width, 1), codes.lengths).keep(is_one[codes.values])
    return pa.LargeListArray.from_arrays(
        np.append(0, chosen.lengths.cumsum()), pa.array(chosen.values).cast(pa.string())
    ), width


def refuse_zeros_and_ones(labels: RowLabels) -> None:
    """Classes may be called 0 and 1. But no row then repeats one, nor do all rows have both, in both orders."""
    names, codes, locate = labels
    if not all(spelled_value(name.removesuffix(".")) in _TRUTH for name in names):
        return
    rows = np.repeat(np.arange(len(codes.lengths)), codes.lengths)
    pairs, times = np.unique(rows * len(names) + codes.values, return_counts=True)
    repeating = pairs[times > 1] // max(len(names), 1)
    if repeating.size or ((codes.lengths == 2).all() and len(set(codes.values[::2].tolist())) > 1):
        raise CorpusError(
            f"{locate(int(repeating[0]) if repeating.size else 0)}: the labels look like a 0 or 1 for each class. "
            "Pass multi_hot=True to read them so, with classes= to name them"
        )


def read_scores(texts: pa.Array, locate: Locate, *, decimal_comma: bool) -> Array:
    """One finite number for each text. A comma is a decimal mark where some number shows that it is nothing else."""
    has_comma = pc.match_substring_regex(texts, _DECIMAL_COMMA)
    shows_it = pc.any(pc.and_not(has_comma, pc.match_substring_regex(texts, _MAYBE_THOUSANDS))).as_py()
    numbers = texts
    if decimal_comma or (shows_it and not pc.any(pc.match_substring(texts, ".")).as_py()):
        # Beside decimal commas a point separates thousands, so it is made unreadable.
        numbers = pc.replace_substring(pc.replace_substring(texts, ".", " "), ",", ".")
    scores = pc.if_else(pc.match_substring_regex(numbers, NUMBER), numbers, "nan").cast(pa.float32()).to_numpy()
    if (wrong := np.flatnonzero(~np.isfinite(scores))).size:
        row = int(wrong[0])
        advice = "If it marks a row with no score, pass unlabelled=[...] with it; if it is a header, header=True"
        if has_comma[row].as_py():
            advice = "If every comma in the scores is a decimal mark, pass decimal_comma=True"
        example = "2,5" if numbers is not texts else "2.5"
        raise CorpusError(
            f"{locate(row)}: task='regression' needs a finite number such as {example}, "
            f"got {texts[row].as_py()!r}. {advice}"
        )
    return scores
