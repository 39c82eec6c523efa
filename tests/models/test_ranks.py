"""The metrics and predictions of several ranks are those of one process."""

from pathlib import Path

import pytest
import torch

from lightning_text_buckets import ClassificationDataModule, MaxTokens, OrderedPredictions, Seq2SeqDataModule
from lightning_text_buckets.models import TransformerClassifier, TransformerSeq2Seq
from tests.ranks import make_trainer, on_ranks
from tests.toys import labelled, sentences

ROWS = 499


def copies(count):
    return [{"source": text, "target": text} for text in sentences(count, longest=10)]


def data_of(kind, count):
    module, rows = (Seq2SeqDataModule, copies) if kind is TransformerSeq2Seq else (ClassificationDataModule, labelled)
    return module(rows(ROWS), test=rows(count), predict=rows(count), batching=MaxTokens(300))


def evaluate():
    results = {}
    for kind in TransformerClassifier, TransformerSeq2Seq:
        for count in ROWS, 1:  # one row leaves the other ranks with filler alone
            model, data = kind.load_from_checkpoint(f"{kind.__name__}.ckpt"), data_of(kind, count)
            gatherer = OrderedPredictions("predictions.txt")
            trainer = make_trainer(precision="64-true", callbacks=[gatherer])
            (metrics,) = trainer.test(model, data, verbose=False)
            trainer.predict(model, data)
            assert Path("predictions.txt").read_text().splitlines() == gatherer.predictions
            results[kind.__name__, count] = metrics, gatherer.predictions
    return results


@pytest.mark.ranks
def test_metrics_and_predictions_agree_on_1_2_and_3_ranks():
    torch.manual_seed(0)
    for kind, options in (TransformerClassifier, {}), (TransformerSeq2Seq, {"max_new_tokens": 12}):
        data, trainer = data_of(kind, ROWS), make_trainer(max_epochs=5, gradient_clip_val=1.0)
        trainer.fit(kind.from_data(data, width=32, layers=1, lr=0.01, **options), data)
        trainer.save_checkpoint(f"{kind.__name__}.ckpt")
    alone = evaluate()
    assert 1 < alone["TransformerSeq2Seq", ROWS][0]["test/bleu"] < 99
    assert len(set(alone["TransformerClassifier", ROWS][1])) > 1

    for results in on_ranks(2, evaluate) + on_ranks(3, evaluate):
        for case, (metrics, predictions) in alone.items():
            assert results[case][0] == pytest.approx(metrics, rel=1e-9)
            assert results[case][1] == predictions
            assert len(predictions) == case[1]


def train_on_one_row():
    data = Seq2SeqDataModule(copies(1), val=copies(1))
    model = TransformerSeq2Seq.from_data(data, width=8, max_new_tokens=2)
    make_trainer(max_epochs=2).fit(model, data)
    return torch.cat([weight.detach().flatten() for weight in model.parameters()]).tolist()


@pytest.mark.ranks
def test_a_rank_with_filler_alone_keeps_in_step():
    first, second = on_ranks(2, train_on_one_row)
    assert first == second
    assert torch.tensor(first).isfinite().all()
