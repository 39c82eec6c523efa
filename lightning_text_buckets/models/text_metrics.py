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


def check_text_metrics(names: Sequence[str], bleu_tokenizer: str | None) -> None:
    if isinstance(names, str) or not isinstance(names, Sequence) or any(name not in TEXT_METRICS for name in names):
        raise ValueError(f"text_metrics must be a list of any of {list(TEXT_METRICS)}, got {names!r}")
    one_of("bleu_tokenizer", bleu_tokenizer, (None, *sacrebleu.BLEU.TOKENIZERS))


def text_metrics(
    texts: Sequence[str],
    references: Sequence[Sequence[str]],
    names: Sequence[str] = TEXT_METRICS,
    bleu_tokenizer: str | None = None,
) -> dict[str, float]:
    """Score each text against its row of ``references``. An accent counts alike however Unicode composes it."""
    rows = [
        [unicodedata.normalize("NFC", each) for each in (text, *row)]
        for text, row in zip(texts, references, strict=True)
    ]
    found = {}
    if "bleu" in names:
        split = rows if bleu_tokenizer else _split_for_bleu(rows)
        found["bleu"] = sacrebleu.corpus_bleu(*_columns(split), force=True, tokenize=bleu_tokenizer or "none").score
    if "chrf" in names:
        found["chrf"] = sacrebleu.corpus_chrf(*_columns(rows)).score
    return found | (_rouge(rows) if "rouge" in names else {})


def _columns(rows: list[list[str]]) -> tuple[Any, Any]:
    """The texts and the references as sacreBLEU takes them. None stands in where a row has fewer than others."""
    texts, *references = zip_longest(*rows)
    return texts, references


def _split_for_bleu(rows: list[list[str]]) -> list[list[str]]:
    """As ``13a`` does or, where a reference has a script without spaces, as ``zh`` does, with each character a word."""
    by_spaces, by_characters = (sacrebleu.BLEU(tokenize=name).tokenizer for name in ("13a", "zh"))
    references = pa.array(["".join(row[1:]) for row in rows], pa.large_string())
    is_unspaced = pc.match_substring_regex(references, f"[{UNSPACED}]").to_pylist()
    return [
        [by_characters(each) if unspaced else by_spaces(each.rstrip()) for each in (spaced if unspaced else row)]
        for row, spaced, unspaced in zip(rows, _replace(rows, (f"([{UNSPACED}])", r" \1 ")), is_unspaced, strict=True)
    ]


def _rouge(rows: list[list[str]]) -> dict[str, float]:
    """The mean F-measure, against each row's best reference."""
    from rouge_score.rouge_scorer import RougeScorer  # which imports all of NLTK

    # The library keeps only a to z and the digits. Here a word is a run of any letters and digits with their marks
    # or, in a script without spaces, one character with its marks.
    rows = _replace(rows, (r"[^\pL\pM\pN]", " "), (rf"([{UNSPACED}]\pM*)", r" \1 "), (r"(^| )\pM+", " "))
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
