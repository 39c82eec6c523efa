"""The loss over tokens, and the metrics of generated text."""

import math
import re
import warnings
from collections.abc import Sequence
from itertools import zip_longest
from statistics import fmean
from types import SimpleNamespace
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import sacrebleu
import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_text_buckets.arguments import one_of
from lightning_text_buckets.loading.batch import IGNORED_LABEL, Batch
from lightning_text_buckets.tokens.splitters import UNSPACED

TEXT_METRICS = ("bleu", "chrf", "rouge")

_NOTABLE_SHARE = 0.25  # of the references' characters, in scripts without spaces
_LONGEST_MEAN_WORD = 3  # characters; Chinese or Japanese that has been cut into words stays below it
_ROUGES = ["rouge1", "rouge2", "rougeL"]
_LARGEST_EXPONENT = 88  # whose power still fits the float32 in which Lightning logs


class Outcome(NamedTuple):
    """What a model made of the real rows of one batch. ``loss`` is the weighted sum over targets of this ``weight``."""

    loss: float
    weight: float
    predicted: Any
    expected: Any


def widened(values: Tensor) -> Tensor:
    """In float32 at least. A batch's summed loss passes 65,504, the largest float16, at some thousand tokens."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def scored_labels(batch: Batch, *, causal: bool = False) -> Tensor:
    """Which labels add a term to the loss. In a causal model nothing comes before the first to predict it."""
    scored = batch["labels"] != IGNORED_LABEL
    if causal:
        scored[:, 0] = False
    return scored


def token_loss(logits: Tensor, scored: Tensor, batch: Batch) -> Tensor:
    """The weighted sum of the losses, from ``[labels, vocabulary]`` logits for the ``scored`` labels alone."""
    losses = widened(F.cross_entropy(logits, batch["labels"][scored], reduction="none"))
    return batch.weighted_sum(losses.new_zeros(scored.shape).masked_scatter(scored, losses))


def mean_loss(outcomes: Sequence[Outcome]) -> float:
    return sum(each.loss for each in outcomes) / (sum(each.weight for each in outcomes) or 1)


def perplexity(outcomes: Sequence[Outcome]) -> dict[str, float]:
    return {"perplexity": math.exp(min(mean_loss(outcomes), _LARGEST_EXPONENT))}


def check_text_metrics(names: Sequence[str], bleu_tokenizer: str | None) -> None:
    if isinstance(names, str) or not isinstance(names, Sequence) or any(name not in TEXT_METRICS for name in names):
        raise ValueError(f"text_metrics must be a list of any of {list(TEXT_METRICS)}, got {names!r}")
    one_of("bleu_tokenizer", bleu_tokenizer, (None, *sacrebleu.BLEU.TOKENIZERS))


def text_metrics(
    outcomes: Sequence[Outcome], names: Sequence[str] | None, bleu_tokenizer: str | None
) -> dict[str, float]:
    if not (texts := [text for each in outcomes for text in each.predicted]):
        return {}
    by_row = [row for each in outcomes for row in each.expected]
    references: Any = list(zip_longest(*by_row))  # None stands in where a row has fewer references than others
    found, names = {}, TEXT_METRICS if names is None else names
    if "bleu" in names:
        found["bleu"] = _bleu(texts, references, bleu_tokenizer)
    if "chrf" in names:
        found["chrf"] = sacrebleu.corpus_chrf(texts, references).score
    return found | (_rouge(texts, by_row) if "rouge" in names else {})


def _bleu(texts: list[str], references: Any, tokenizer: str | None) -> float:
    if tokenizer is None and _lack_spaces(references[0]):
        warnings.warn(
            "BLEU finds words by their spaces, and the references are in a script that has none, so the score is "
            "far too low. Give the model bleu_tokenizer='zh' for Chinese, 'ja-mecab' for Japanese, or 'char' for "
            "any script. '13a' keeps this score.",
            stacklevel=2,
        )
    return sacrebleu.corpus_bleu(texts, references, force=True, tokenize=tokenizer).score


def _rouge(texts: list[str], references: list[list[str]]) -> dict[str, float]:
    """The mean F-measure, against each row's best reference."""
    from rouge_score.rouge_scorer import RougeScorer  # which imports all of NLTK

    # The library keeps only a to z and digits, and would score perfect Russian or Chinese as 0.
    letters = re.findall(r"[^\W\d_]", " ".join(row[0] for row in references))
    is_latin = 2 * sum(map(str.isascii, letters)) >= len(letters)
    scorer = RougeScorer(_ROUGES, tokenizer=None if is_latin else SimpleNamespace(tokenize=_words_in_any_script))
    scores = [scorer.score_multi(row, text) for text, row in zip(texts, references, strict=True)]
    return {name: fmean(row[name].fmeasure for row in scores) for name in _ROUGES}


def _words_in_any_script(text: str) -> list[str]:
    """In a script without spaces, each character is a word."""
    spaced = pc.replace_substring_regex(text.lower(), f"([{UNSPACED}])", r" \1 ")
    return pc.replace_substring_regex(spaced, r"[^\pL\pM\pN]", " ").as_py().split()


def _lack_spaces(texts: Sequence[str]) -> bool:
    column = pa.array(texts, pa.string())
    characters, unspaced, runs = (
        pc.sum(pc.count_substring_regex(column, pattern)).as_py()
        for pattern in (r"\S", f"[{UNSPACED}]", f"[{UNSPACED}]\\S*")
    )
    return unspaced > _NOTABLE_SHARE * characters and unspaced > _LONGEST_MEAN_WORD * runs
