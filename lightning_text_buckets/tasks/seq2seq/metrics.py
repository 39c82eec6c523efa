"""BLEU, chrF and ROUGE, in any script and in a mix of scripts."""

import unicodedata
from collections.abc import Sequence
from itertools import zip_longest
from statistics import fmean
from types import SimpleNamespace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import sacrebleu

from lightning_text_buckets.common.arguments import one_of
from lightning_text_buckets.tokens.splitters import UNSPACED

TEXT_METRICS = ("bleu", "chrf", "rouge")

_ROUGES = ["rouge1", "rouge2", "rougeL"]
_ETHIOPIC_SPACE = "\N{ETHIOPIC WORDSPACE}"


def check_text_metrics(names: Sequence[str], bleu_tokenizer: str | None) -> None:
    if isinstance(names, str) or not isinstance(names, Sequence) or any(name not in TEXT_METRICS for name in names):
        raise ValueError(f"text_metrics must be a list of any of {list(TEXT_METRICS)}, got {names!r}")
    one_of("bleu_tokenizer", bleu_tokenizer, (None, *sacrebleu.BLEU.TOKENIZERS))


def text_metrics(
    texts: Sequence[str],
    references: Sequence[Sequence[str]],
    names: Sequence[str] = TEXT_METRICS,
    bleu_tokenizer: str | None = None,
) -> dict[str, Any]:
    """Score each text against its row of ``references``. An accent counts alike however Unicode composes it.

    Beside the scores there are sacreBLEU's ``signatures``, which say how they were computed.
    """
    rows = [
        [unicodedata.normalize("NFC", each) for each in (text, *row)]
        for text, row in zip(texts, references, strict=True)
    ]
    found: dict[str, Any] = {"signatures": {}}
    if "bleu" in names:
        found["bleu"], found["signatures"]["bleu"] = _bleu(rows, bleu_tokenizer)
    if "chrf" in names:
        found["chrf"], found["signatures"]["chrf"] = _score(sacrebleu.CHRF(), rows)
    return found | (_rouge(rows) if "rouge" in names else {})


def _score(metric: Any, rows: list[list[str]]) -> tuple[float, str]:
    texts, *references = zip_longest(*rows)  # None stands in where a row has fewer references than others
    return metric.corpus_score(texts, references).score, str(metric.get_signature())


def _bleu(rows: list[list[str]], tokenizer: str | None) -> tuple[float, str]:
    """By default a row is split as ``13a`` does or, where a reference has a script without spaces, by characters."""
    references = pa.array(["".join(row[1:]) for row in rows], pa.large_string())
    is_unspaced = pc.match_substring_regex(references, f"[{UNSPACED}]").to_pylist()
    has_marks = any(_ETHIOPIC_SPACE in each for row in rows for each in row[1:])
    if tokenizer or not (any(is_unspaced) or has_marks):
        return _score(sacrebleu.BLEU(force=True, tokenize=tokenizer or "13a"), rows)
    rows = _replace(rows, (_ETHIOPIC_SPACE, " "))
    by_spaces, by_characters = (sacrebleu.BLEU(tokenize=name).tokenizer for name in ("13a", "zh"))
    split = [
        [by_characters(each) if unspaced else by_spaces(each.rstrip()) for each in (spaced if unspaced else row)]
        for row, spaced, unspaced in zip(rows, _replace(rows, (f"([{UNSPACED}])", r" \1 ")), is_unspaced, strict=True)
    ]
    score, signature = _score(sacrebleu.BLEU(force=True, tokenize="none"), split)
    return score, signature.replace("tok:none", "tok:13a+chars")


def _rouge(rows: list[list[str]]) -> dict[str, float]:
    """The mean F-measure, against each row's best reference."""
    from rouge_score.rouge_scorer import RougeScorer  # which imports all of NLTK

    # The library keeps only a to z and the digits. Here a word is a run of any letters and digits with their marks
    # or, in a script without spaces, one character with its marks. A symbol, such as an emoji, is a word too.
    singles = (rf"([{UNSPACED}]\pM*|\p{{So}})", r" \1 ")
    rows = _replace(rows, (r"[^\pL\pM\pN\p{So}]", " "), singles, (r"(^| )\pM+", " "))
    words = SimpleNamespace(tokenize=lambda text: unicodedata.normalize("NFKC", text).casefold().split())
    scorer = RougeScorer(_ROUGES, tokenizer=words)
    scores = [scorer.score_multi(references, text) for text, *references in rows]
    return {name: fmean(row[name].fmeasure for row in scores) for name in _ROUGES}


def _replace(rows: list[list[str]], *replacements: tuple[str, str]) -> list[list[str]]:
    """Arrow's patterns know Unicode's scripts and categories, which those of ``re`` do not."""
    lists = pa.array(rows, pa.list_(pa.large_string()))
    texts = lists.flatten()
    for pattern, replacement in replacements:
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    return pa.ListArray.from_arrays(lists.offsets, texts).to_pylist()
