import math
import warnings
from itertools import zip_longest
from types import SimpleNamespace

import numpy as np
import pytest
import sacrebleu
import torch

from lightning_text_buckets import (
    Buckets,
    CharVocab,
    ClassificationDataModule,
    MaxTokens,
    NamedSets,
    Objective,
    OrderedPredictions,
    Seq2SeqDataModule,
    WordVocab,
)
from lightning_text_buckets.models import TransformerClassifier, TransformerSeq2Seq
from tests.ranks import make_trainer
from tests.toys import labelled, pairs, sentences

SMALL = {"width": 16, "heads": 2, "layers": 1}
LABEL_OF = {
    "multiclass": lambda words: "long" if "w1" in words else "short",
    "multilabel": lambda words: ",".join(word for word in ("w1", "w2", "w3") if word in words) or "none",
    "regression": lambda words: float("w1" in words) - float("w2" in words),
}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def task_data(task, **options):
    rows = [{"text": text, "label": LABEL_OF[task](text.split())} for text in sentences(400)]
    return ClassificationDataModule(rows, test=rows, predict=rows, task=task, **options), rows


def predictions(model, data):
    gatherer = OrderedPredictions()
    make_trainer(callbacks=[gatherer]).predict(model, data)
    return gatherer.predictions


@pytest.mark.parametrize("task", LABEL_OF)
def test_the_classifier_learns_and_its_metric_is_that_of_its_predictions(task):
    data, rows = task_data(task, batching=MaxTokens(512))
    model = TransformerClassifier.from_data(data, **SMALL, dropout=0.0, lr=0.03)
    make_trainer(max_epochs=10, gradient_clip_val=1.0).fit(model, data)
    (metrics,) = make_trainer().test(model, data, verbose=False)

    said, true = predictions(model, data), [row["label"] for row in rows]
    if task == "multiclass":
        name, expected = "accuracy", np.mean(np.array(said) == np.array(true))
    elif task == "multilabel":
        sets = [(set(ours), set(theirs.split(","))) for ours, theirs in zip(said, true, strict=True)]
        name, expected = "micro_f1", 2 * sum(len(a & b) for a, b in sets) / sum(len(a) + len(b) for a, b in sets)
    else:
        name, expected = "pearson", np.corrcoef(said, true)[0, 1]
    assert metrics[f"test/{name}"] == pytest.approx(expected, abs=1e-5)
    assert expected > 0.9


def test_seq2seq_learns_to_copy_and_its_bleu_is_sacrebleus_over_ragged_references():
    texts = sentences(500, longest=8)
    rows = [{"source": text, "target": [text, *texts[row + 1 : row + 1 + row % 3]]} for row, text in enumerate(texts)]
    data = Seq2SeqDataModule(rows, test=rows[:80], predict=rows[:80], batching=MaxTokens(256))
    model = TransformerSeq2Seq.from_data(data, **SMALL | {"width": 32}, dropout=0.0, lr=0.008, max_new_tokens=12)
    make_trainer(max_epochs=10, gradient_clip_val=1.0).fit(model, data)
    (metrics,) = make_trainer().test(model, data, verbose=False)

    references = list(zip_longest(*(row["target"] for row in rows[:80])))
    expected = sacrebleu.corpus_bleu(predictions(model, data), references).score
    assert metrics["test/bleu"] == pytest.approx(expected, abs=1e-4)
    assert expected > 30


@pytest.mark.parametrize("tokenizer", [WordVocab(), {"source": CharVocab(), "target": WordVocab()}])
def test_cached_decoding_gives_what_the_whole_decoder_would(tokenizer):
    data = Seq2SeqDataModule(pairs(40), tokenizer=tokenizer)
    batch = next(iter(data.train_dataloader()))
    model = TransformerSeq2Seq.from_data(data, **SMALL | {"layers": 2}, max_new_tokens=9).double().eval()
    for weight in model.layers.parameters():
        weight.data.normal_(std=0.4)
    source = batch["input_ids"], batch["attention_mask"]
    model.hparams.eos_id = int(model.generate(*source)[:, 2].mode().values)  # so that rows end at different times

    generated = model.generate(*source)
    written = generated != -100
    assert len(written.sum(1).unique()) > 1
    again = (model(*source, generated) @ model.embedding.weight.T).argmax(2)
    assert torch.equal(again[written], generated[written])


def test_padding_on_either_side_changes_nothing():
    ids, padding = torch.tensor([[5, 6, 7]]), torch.zeros(1, 4, dtype=torch.long)
    inputs = [(row, (row > 0).long()) for row in (ids, torch.cat([ids, padding], 1), torch.cat([padding, ids], 1))]
    classifier = TransformerClassifier(10, 3, **SMALL).eval()
    seq2seq = TransformerSeq2Seq(10, start_id=1, eos_id=2, **SMALL).eval()
    for padded in inputs[1:]:
        torch.testing.assert_close(classifier(*padded), classifier(*inputs[0]))
        torch.testing.assert_close(seq2seq(*padded, ids), seq2seq(*inputs[0], ids))


def test_a_summed_loss_does_not_overflow_in_float16():
    logits = torch.tensor([[0.0, 100.0]], dtype=torch.float16).expand(1000, 2)
    whole = MaxTokens(4096)
    (batch,) = ClassificationDataModule([{"text": "w", "label": "a"}] * 1000, batching=whole).train_dataloader()

    def summed_loss(task, logits):
        net = SimpleNamespace(
            training=True, logits_for=lambda _: logits, cross_entropy_at=lambda *args: args[2].cross_entropy(logits)
        )
        return batch.weighted_sum(Objective.of(task).loss(net, batch))

    assert summed_loss("multiclass", logits) == 100_000
    assert summed_loss("regression", 3 * logits[:, 1:]) == pytest.approx(1000 * 300**2)
    (batch,) = Seq2SeqDataModule([{"source": "w", "target": "w"}] * 500, batching=whole).train_dataloader()
    batch["labels"].zero_()
    assert summed_loss("seq2seq", logits) == 100_000


def test_a_row_with_no_token_gives_finite_gradients():
    model = TransformerClassifier(10, 3, **SMALL)
    model(torch.tensor([[4], [0]]), torch.tensor([[1], [0]])).sum().backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


@pytest.mark.parametrize("task", [*LABEL_OF, "seq2seq"])
def test_filler_changes_neither_the_loss_nor_the_metrics(task):
    results = []
    for batching in MaxTokens(4096), Buckets(3, batch_size=64, static_shapes=True):
        torch.manual_seed(0)
        if task == "seq2seq":
            data = Seq2SeqDataModule(pairs(70), test=pairs(70), batching=batching)
            model = TransformerSeq2Seq.from_data(data, **SMALL, max_new_tokens=4)
        else:
            data = task_data(task, batching=batching)[0]
            model = TransformerClassifier.from_data(data, **SMALL)
        results += make_trainer(precision="64-true").test(model, data, verbose=False)
    assert not all(batch.row_mask.all() for batch in data.test_dataloader())
    assert results[1] == pytest.approx(results[0])


def test_named_sets_are_reported_apart():
    sets = {"news": labelled(30, seed=1), "chat": labelled(50, seed=2)}
    model = TransformerClassifier.from_data(ClassificationDataModule(labelled(60)), **SMALL)

    def measure(split):
        trainer = make_trainer()
        trainer.validate(model, ClassificationDataModule(labelled(60), val=split), verbose=False)
        return trainer.callback_metrics

    apart = {key.replace("/", f"/{name}/"): value for name in sets for key, value in measure(sets[name]).items()}
    assert measure(NamedSets(sets)) == apart


@pytest.mark.parametrize("precision", ["bf16-true", "bf16-mixed"])
@pytest.mark.parametrize("task", ["multilabel", "regression", "seq2seq"])
def test_low_precision(task, precision):
    if task == "seq2seq":
        data = Seq2SeqDataModule(pairs(20), test=pairs(5))
        model = TransformerSeq2Seq.from_data(data, **SMALL, max_new_tokens=3)
    else:
        data = task_data(task)[0]
        model = TransformerClassifier.from_data(data, **SMALL)
    trainer = make_trainer(max_steps=1, precision=precision, limit_test_batches=1)
    trainer.fit(model, data)
    assert math.isfinite(trainer.test(model, data, verbose=False)[0]["test/loss"])


@pytest.mark.parametrize("val", [None, pairs(9)])
def test_a_run_warns_of_nothing_and_its_checkpoint_loads_alone(val):
    data = Seq2SeqDataModule(pairs(30), val=val, test=pairs(9), predict=pairs(9))
    model = TransformerSeq2Seq.from_data(data, **SMALL, max_new_tokens=3)
    trainer = make_trainer(max_epochs=1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(model, data)
        trainer.test(model, data, verbose=False)
        trainer.predict(model, data)
    assert [str(each.message) for each in caught if "LeafSpec" not in str(each.message)] == []  # Lightning's own

    trainer.save_checkpoint("model.ckpt")
    loaded = TransformerSeq2Seq.load_from_checkpoint("model.ckpt", weights_only=True)
    assert predictions(loaded, data) == predictions(model, data)


def test_a_stream_with_no_length_trains():
    rows = labelled(100)
    tokenizer = ClassificationDataModule(rows).tokenizers["text"]
    data = ClassificationDataModule(rows, tokenizer=tokenizer, classes=list("abc"), streaming=True)
    trainer = make_trainer(max_epochs=2)
    trainer.fit(TransformerClassifier.from_data(data, **SMALL), data)
    assert trainer.estimated_stepping_batches == -1
    assert trainer.optimizers[0].param_groups[0]["lr"] > 0


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="TransformerClassifier takes a ClassificationDataModule"):
        TransformerClassifier.from_data(Seq2SeqDataModule(pairs(3)))
    with pytest.raises(ValueError, match="TransformerSeq2Seq takes a Seq2SeqDataModule"):
        TransformerSeq2Seq.from_data(ClassificationDataModule(labelled(3)))
    with pytest.raises(ValueError, match="width=10, heads=4"):
        TransformerClassifier(5, 2, width=10)
    with pytest.raises(ValueError, match="task must be one of"):
        TransformerClassifier(5, 2, task="binary")
