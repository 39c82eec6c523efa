"""Each metric is that of its usual library, on any number of ranks."""

import numpy as np
import pytest
import sacrebleu
import torch
from hypothesis import given, strategies as st
from rouge_score.rouge_scorer import RougeScorer
from torch.nn import functional as F
from torchmetrics import MeanMetric, MetricCollection

from lightning_text_buckets import (
    ClassificationDataModule,
    MaxTokens,
    OrderedPredictions,
    TokenClassificationDataModule,
)
from lightning_text_buckets.models import TransformerClassifier, TransformerTagger
from lightning_text_buckets.tasks.classification.metrics import ClassCounts
from lightning_text_buckets.tasks.token_classification.metrics import entity_metrics
from tests.models.cases import make_data, make_model
from tests.models.pretrained import tiny_tokenizer
from tests.ranks import make_trainer, on_ranks
from tests.toys import labelled, sentences, tagged

seqeval, sklearn, stats = map(pytest.importorskip, ["seqeval.metrics", "sklearn.metrics", "scipy.stats"])
TAGS = ["O", *(f"{prefix}-{kind}" for prefix in "BIES" for kind in ("X", "Y-Z"))]


def evaluate(model, data):
    gatherer = OrderedPredictions()
    trainer = make_trainer(callbacks=[gatherer])
    (metrics,) = trainer.test(model, data, verbose=False)
    trainer.predict(model, data)
    return {name.removeprefix("test/"): value for name, value in metrics.items()}, gatherer.predictions


def evaluate_all(families):
    found = {}
    for task, labels in ("multiclass", list("aabcd") * 8), ("regression", [n % 7 / 2 for n in range(40)]):
        rows = [row | {"label": label} for row, label in zip(labelled(40), labels, strict=True)]
        data = ClassificationDataModule(rows, test=rows, predict=rows, task=task, batching=MaxTokens(64))
        found[task] = *evaluate(make_model("classes", "ours", data), data), labels
    for family in families:  # at most 6 tokens a row, so entities reach across the cuts
        tokenizer = {} if family == "ours" else {"tokenizer": f"./tiny-{family}"}
        data = make_data("tags", max_length=6, batching=MaxTokens(32), **tokenizer)
        found[family] = evaluate(make_model("tags", family, data), data)
    data = make_data("causal", batching=MaxTokens(64))
    return found | {"causal": evaluate(make_model("causal", "ours", data, max_new_tokens=6), data)}


@pytest.mark.parametrize("world_size", [1, pytest.param(2, marks=pytest.mark.ranks)])
def test_metrics_are_those_of_the_libraries(world_size):
    make_data("tags", "bert")
    for found in on_ranks(2, evaluate_all, ["ours"]) if world_size == 2 else [evaluate_all(["ours", "bert"])]:
        metrics, said, true = found["multiclass"]
        assert metrics["macro_f1"] == pytest.approx(sklearn.f1_score(true, said, average="macro"))
        metrics, said, true = found["regression"]
        assert metrics["spearman"] == pytest.approx(stats.spearmanr(said, true)[0], abs=1e-5)

        true = [row["tags"].split() for row in tagged(24, longest=12)]
        for metrics, said in (found[family] for family in ("ours", "bert") if family in found):
            assert metrics["entity_f1"] == pytest.approx(seqeval.f1_score(true, said))
            assert metrics["accuracy"] == pytest.approx(seqeval.accuracy_score(true, said))
            assert 0 < metrics["entity_f1"] < 1

        metrics, said = found["causal"]
        true = [" " + text for text in sentences(24, 1000, 12)]
        assert metrics["chrf"] == pytest.approx(sacrebleu.corpus_chrf(said, [true]).score)
        scores = [RougeScorer(["rougeL"]).score(*pair)["rougeL"].fmeasure for pair in zip(true, said, strict=True)]
        assert metrics["rougeL"] == pytest.approx(np.mean(scores))
        assert metrics["rougeL"] > 0


@pytest.mark.filterwarnings("ignore")
@given(st.lists(st.lists(st.tuples(*[st.integers(0, len(TAGS) - 1)] * 2), min_size=1), min_size=1, max_size=4))
def test_entities_are_those_of_seqeval_for_any_tags(rows):
    words = [(*pair, sentence, word) for sentence, row in enumerate(rows) for word, pair in enumerate(row)]
    found = entity_metrics(TAGS, *np.array(words[::-1]).T)
    said, true = ([[TAGS[pair[side]] for pair in row] for row in rows] for side in (0, 1))
    for name in "precision", "recall", "f1":
        assert found[f"entity_{name}"] == pytest.approx(getattr(seqeval, f"{name}_score")(true, said))


def test_parts_of_speech_have_no_entities():
    assert entity_metrics(["NOUN", "SYM", "INTJ"], *np.zeros((4, 1), int)) == {}


@pytest.mark.parametrize(
    ("true", "said"),
    [
        ("B-X M-X E-X O S-Y", "B-X E-X O O S-Y"),
        ("B-X I-X L-X O U-Y", "B-X L-X O O U-Y"),
        ("B_X M_X E_X O W_Y", "B_X E_X O O W_Y"),
        ("X-B X-I X-I O Y-B", "X-B X-I O O Y-B"),
        ("b-x i-x i-x o b-y", "b-x i-x o o b-y"),
        ("B M E S", "B M S S"),
        ("ORG ORG ORG O E-MAIL", "ORG ORG O O E-MAIL"),
        ("B-X I-X I-X 0 B-Y", "B-X I-X O O B-Y"),
    ],
)
def test_entities_are_found_in_every_usual_scheme(true, said):
    tags, words = sorted({*true.split(), *said.split()}), np.arange(len(true.split()))
    true, said = (np.array([tags.index(tag) for tag in each.split()]) for each in (true, said))
    assert entity_metrics(tags, said, true, words * 0, words)["entity_recall"] == 0.5
    assert entity_metrics(tags, true, true, words * 0, words)["entity_f1"] == 1


def test_the_log_says_why_there_is_no_entity_f1(caplog):
    rows = [{"words": "cats purr", "tags": "NOUN VERB"}]
    data = TokenClassificationDataModule(rows, test=rows)
    (found,) = make_trainer().test(TransformerTagger.from_data(data, width=8), data, verbose=False)
    assert "test/entity_f1" not in found
    assert "No entity F1 is logged" in caplog.text


def test_a_label_that_a_split_lacks_does_not_lower_macro_f1():
    counts = ClassCounts(*torch.tensor([[2, 0, 1]] * 3))
    assert (counts.micro_f1(), counts.macro_f1()) == (1, 1)


def test_the_loss_is_the_weighted_mean_in_training_and_in_evaluation():
    rows = [row | {"weight": number % 4} for number, row in enumerate(labelled(40))]
    options = {"weight": "weight", "class_weights": {"a": 5}, "batching": MaxTokens(64)}
    data = ClassificationDataModule(rows, test=rows, **options)
    model = TransformerClassifier.from_data(data, width=8).eval()
    batches = list(data.train_dataloader())
    losses = torch.cat([F.cross_entropy(model(**each), each["labels"], reduction="none") for each in batches])
    weights = torch.tensor([n % 4 * (1 if n % 3 else 5) for each in batches for n in each.indices.tolist()])
    expected = ((losses * weights).sum() / weights.sum()).item()
    assert make_trainer().test(model, data, verbose=False)[0]["test/loss"] == pytest.approx(expected)
    model.log = lambda *_, **__: None
    assert np.mean([model.training_step(batch, 0).item() for batch in batches]) == pytest.approx(expected)


def test_a_taggers_logits_stand_at_their_tokens_under_padding_on_the_left():
    right, left = make_data("tags", "bert"), make_data("tags", tokenizer=tiny_tokenizer(padding_side="left"))
    model = make_model("tags", "bert", right)
    (metrics, said), (expected, expected_said) = evaluate(model, left), evaluate(model, right)
    assert (metrics, said) == (pytest.approx(expected), expected_said)


def test_a_subclass_may_keep_metrics_and_class_counts_of_its_own():
    class Extended(TransformerClassifier):
        def __init__(self, *sizes, **options):
            super().__init__(*sizes, **options)
            self.metrics = MetricCollection({"own": MeanMetric()})
            self.register_buffer("class_counts", torch.ones(3))

        def on_test_batch_end(self, *_):
            self.log_dict(self.metrics(self.class_counts))

    data = make_data("classes")
    (found,) = make_trainer().test(Extended.from_data(data, width=8), data, verbose=False)
    assert found.keys() == {"own", "test/loss", "test/accuracy", "test/macro_f1"}
