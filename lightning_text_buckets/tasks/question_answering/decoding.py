"""From the logits of each window to the best span in it, and from a question's windows to its answer."""

import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_text_buckets.core.parts import Part
from lightning_text_buckets.loading.batch import Batch, widened


class Candidate(NamedTuple):
    """A line of ``best_spans``: a window's best span, in characters of the context, and its case for no answer."""

    start: float
    end: float
    logit: float
    probability: float
    no_answer_logit: float
    no_answer_probability: float


class Answer(NamedTuple):
    """A question's best span. ``no_answer_score`` is set where the model would rather give no answer."""

    text: str
    start: int
    end: int
    score: float
    no_answer_score: float | None

    def as_prediction(self) -> dict[str, Any]:
        if self.no_answer_score is not None:
            return {"text": "", "start": 0, "end": 0, "score": self.no_answer_score}
        return {"text": self.text, "start": self.start, "end": self.end, "score": self.score}


def window_logits(logits: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """The logits of start and end as ``[rows, positions, 2]``, and the places that hold each row's tokens."""
    is_real = batch.unpack(batch.segment_ids) != 0
    return widened(batch.unpack(logits)), is_real


def best_spans(logits: Tensor, batch: Batch, *, may_abstain: bool) -> Tensor:
    """A ``Candidate`` for each row, on the CPU. A window's first token stands for no answer."""
    logits, is_real = (each.cpu() for each in window_logits(logits, batch))
    starts, ends = (batch.unpack(batch.side[key]).cpu() for key in ("char_starts", "char_ends"))
    logits, rows, first_token = logits.double(), torch.arange(len(logits)), is_real.int().argmax(1)
    no_answer = logits[rows, first_token]

    in_context = logits.masked_fill(~(is_real & (starts < ends))[..., None], -torch.inf)
    best_so_far, firsts = in_context[..., 0].cummax(1)
    logit, last = (best_so_far + in_context[..., 1]).max(1)
    total = torch.cat([in_context, no_answer[:, None]], 1).logsumexp(1).sum(1)
    no_answer = no_answer.sum(1) if may_abstain else torch.full_like(total, -torch.inf)
    span = starts[rows, firsts[rows, last]], ends[rows, last]
    return torch.stack([*span, logit, (logit - total).exp(), no_answer, (no_answer - total).exp()], 1)


def merge_windows(parts: Sequence[Part]) -> Answer:
    """The span with the highest logits wins, unless every window has higher ones for no answer."""
    if not all(isinstance(part.value, list) and len(part.value) == len(Candidate._fields) for part in parts):
        raise ValueError("For question answering, predict_step must return data.objective().predict(self, batch)")
    windows = [(Candidate(*part.value), part.side) for part in parts]
    windows.sort(key=lambda window: window[1]["passage_start"])  # so that a tie ends alike on any number of ranks
    best, side = max(windows, key=lambda window: window[0].logit)
    surest = min((each for each, _ in windows), key=lambda each: each.no_answer_logit)
    no_answer_score = surest.no_answer_probability if surest.no_answer_logit > best.logit else None
    if best.logit == -torch.inf:  # the context is empty
        return Answer("", 0, 0, 0.0, no_answer_score)
    (passage,), offset = side["passage"], side["passage_start"]
    start, end = int(best.start), past_marks(passage, int(best.end) - offset) + offset
    return Answer(passage[start - offset : end - offset], start, end, best.probability, no_answer_score)


def past_marks(text: str, end: int) -> int:
    """A tokenizer may drop accents and vowel signs, or part them from their letter. An answer keeps them."""
    while end < len(text) and unicodedata.category(text[end]).startswith("M"):
        end += 1
    return end
