"""Every kind of model, tiny, with data for it."""

import torch

from lightning_text_buckets import (
    CausalLMDataModule,
    ClassificationDataModule,
    MaxTokens,
    Seq2SeqDataModule,
    TokenClassificationDataModule,
    models,
)
from tests.models.pretrained import save_tiny
from tests.toys import labelled, pairs, tagged

TASKS = {
    "classes": (ClassificationDataModule, labelled, {}, models.TransformerClassifier),
    "tags": (TokenClassificationDataModule, tagged, {}, models.TransformerTagger),
    "seq2seq": (Seq2SeqDataModule, pairs, {}, models.TransformerSeq2Seq),
    "causal": (CausalLMDataModule, pairs, {"prompt": "source", "completion": "target"}, models.TransformerDecoder),
}


def make_data(task, /, family="ours", count=24, *, config=None, **options):
    """The rows weigh 1, 2 or 3, where `weight="weight"` is asked for."""
    module, make_rows, columns, _ = TASKS[task]
    rows = [row | {"weight": number % 3 + 1} for number, row in enumerate(make_rows(count, longest=12))]
    if task == "causal":
        rows = [row | {"target": " " + row["target"]} for row in rows]
    if family != "ours":
        options.setdefault("tokenizer", save_tiny(family, causal=task == "causal", **config or {}))
    options.setdefault("batching", MaxTokens(4096))
    return module(rows, rows, rows, rows, **columns | options)


def make_model(task, family, data, **options):
    torch.manual_seed(0)
    if family == "ours":
        return TASKS[task][3].from_data(data, **{"width": 16, "heads": 2, "layers": 2} | options)
    return models.HuggingFaceModel.from_data(data, f"./tiny-{family}", **options)
