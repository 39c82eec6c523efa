"""The windows of a question's context: the tokens of an answer in each, and the text that each holds."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lightning_text_buckets.core.character_spans import covering_tokens
from lightning_text_buckets.core.context import Context
from lightning_text_buckets.core.windows import Windows
from lightning_text_buckets.corpus import Block, CorpusError
from lightning_text_buckets.store.columns import Strings, TokenColumn
from lightning_text_buckets.store.ragged import Array
from lightning_text_buckets.tasks.question_answering.annotations import Annotation, find_places
from lightning_text_buckets.tasks.question_answering.decoding import past_marks

_CONTEXT = 2  # the number of the second text in a column's `parts`


def question_and_context(block: Block, context: Context) -> TokenColumn:
    """Whole rows, of which only the context has offsets, and only the context is split."""
    whole = context.tokenize_whole(block, offsets=True)
    in_context = whole.values["parts"] == _CONTEXT
    offsets = {key: np.where(in_context, whole.values[key], -1) for key in ("char_starts", "char_ends")}
    return whole.with_values(parts=whole.values["parts"] * in_context, **offsets)


def passages_of(windows: Windows, contexts: Sequence[str]) -> tuple[Strings, Array]:
    """The part of its context that each window holds, and the character at which that begins."""
    column, passages, starts = windows.column, [], []
    for row, first, length in zip(windows.rows.tolist(), column.starts.tolist(), column.lengths.tolist(), strict=True):
        own_starts, own_ends = (column.values[key][first : first + length] for key in ("char_starts", "char_ends"))
        end = past_marks(contexts[row], int(own_ends.max(initial=0)))
        starts.append(int(own_starts[own_starts >= 0].min(initial=end)))
        passages.append([contexts[row][starts[-1] : end]])
    return Strings.from_lists(passages), np.array(starts, np.int32)


class Targets(NamedTuple):
    """The answers of some rows, as tokens of ``whole``.

    Attributes:
        spans: For each row, the places of the first and the last token of each answer.
        noted: Masks of the rows that the user should hear of, by reason.
    """

    whole: TokenColumn
    spans: list[list[tuple[int, int]]]
    noted: dict[str, Array]

    @classmethod
    def of(cls, answers: list[list[Annotation]], contexts: list[str], whole: TokenColumn, block: Block) -> "Targets":
        spans, (moved, guessed, widened, absent) = [], np.zeros((4, len(block)), bool)
        starts, ends = whole.values["char_starts"], whole.values["char_ends"]
        for row, (annotations, context) in enumerate(zip(answers, contexts, strict=True)):
            places, moved[row], guessed[row] = find_places(annotations, context)
            own = slice(whole.starts[row], whole.starts[row] + whole.lengths[row])
            covering = covering_tokens(starts[own], ends[own], *np.array(places, np.int64).reshape(-1, 2).T)
            bounds = zip((covering.firsts + own.start).tolist(), (covering.stops + own.start).tolist(), strict=True)
            found, widened[row] = [(first, stop - 1) for first, stop in bounds if first < stop], covering.widened.any()
            if annotations and not found:
                fault = "gives no token" if places else "does not stand in the context"
                raise CorpusError(
                    f"{block.locate(row)}: the answer {annotations[0].text!r:.80} {fault}. Quote the context exactly "
                    "or, if it has no answer, leave the row's answers empty"
                )
            spans.append(found)
            absent[row] = len(found) < len(annotations)
        noted = {
            "an answer moved to where its text stands": moved,
            "an answer that has no start and stands more than once, so that the first place is taken": guessed,
            "an answer widened to whole tokens": widened,
            "one of several answers that the context lacks, and that is only scored against": absent,
        }
        return cls(whole, spans, noted)

    def positions(self, windows: Windows) -> Array:
        """For each window, the start and the end of the first answer that it holds whole, or else 0 and 0."""
        column, found = windows.column, np.zeros((len(windows.rows), 2), np.int64)
        for window, row in enumerate(windows.rows.tolist()):
            sources = windows.sources[column.starts[window] : column.starts[window] + column.lengths[window]]
            for span in self.spans[row]:
                at = sources.searchsorted(np.array(span))
                if at[1] < len(sources) and tuple(sources[at]) == span:
                    found[window] = at
                    break
        return found

    def windows_that_hold(self, windows: Windows, block: Block, context: Context) -> Windows:
        """Where every window cuts a row's answer, split that row around it. The row would teach that there is none."""
        if not (rows := np.flatnonzero(self.left_out(windows)).tolist()):
            return windows
        breaks = np.ones(len(self.whole.ids), bool)
        for first, last in (min(self.spans[row], key=lambda span: span[1] - span[0]) for row in rows):
            breaks[first + 1 : last + 1] = False
        windows = context.windows(self.whole, block, breaks=breaks)
        if rows := np.flatnonzero(self.left_out(windows)).tolist():
            first, last = self.spans[rows[0]][0]
            raise CorpusError(
                f"{block.locate(rows[0])}: the answer has {last - first + 1} tokens, which do not fit beside the "
                f"question in max_length={context.limits.max_length['text']}. Raise that, or pass overlong='drop'"
            )
        return windows

    def left_out(self, windows: Windows) -> Array:
        """A mask of the rows that have answers, none of which a window holds whole."""
        holds = np.bincount(windows.rows, self.positions(windows)[:, 1] > 0) > 0
        return ~holds & np.array(list(map(bool, self.spans)))
