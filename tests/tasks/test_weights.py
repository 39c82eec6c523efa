import pytest
import torch
from torch.nn import functional as F

from lightning_text_buckets import (
    Buckets,
    ClassificationDataModule,
    CorpusFile,
    FixedSize,
    MaxTokens,
    Mix,
    Packed,
    Seq2SeqDataModule,
    SortedPool,
    TokenClassificationDataModule,
)
from tests.ranks import make_trainer, on_ranks
from tests.toys import Toy, labelled, pairs, write_csv

POLICIES = [MaxTokens(1024), Buckets(6, batch_size=32, static_shapes=True), SortedPool(32), FixedSize(32)]
# The rare class has the long rows, which is where a batch's own mean cancels the weights.
SKEWED = [{"text": "w " * (20 if row % 8 == 0 else 3), "label": "spam" if row % 8 == 0 else "ham"} for row in range(80)]
UNEQUAL = [row | {"text": f"{row['text']}{number}"} for number, row in enumerate(SKEWED)]


def weight_by_class(data):
    """What each class adds to an epoch's loss, by both recipes: as the gradient of a loss that is 1 for each row."""
    totals = torch.zeros(2, data.num_classes)
    for batch in data.train_dataloader():
        labels = batch["labels"]
        log_probabilities = -torch.ones(len(labels), data.num_classes, requires_grad=True)
        recipes = (
            batch.reduce(F.nll_loss(log_probabilities, labels, reduction="none")),
            F.nll_loss(log_probabilities, labels, weight=data.class_weights) * batch.loss_scale,
        )
        totals -= torch.stack([torch.autograd.grad(loss, log_probabilities)[0].sum(0) for loss in recipes])
    return totals


def sms_totals(path):
    torch.distributed.init_process_group("gloo")
    options = {"text": 1, "label": 0, "class_weights": "balanced"}
    return [weight_by_class(ClassificationDataModule(path, batching=each, **options)).tolist() for each in POLICIES]


@pytest.mark.ranks
@pytest.mark.parametrize("world_size", [1, 2])
def test_each_class_of_the_sms_corpus_has_half_of_the_loss(corpora, world_size):
    path = corpora / "sms_spam/SMSSpamCollection"
    totals = torch.tensor(on_ranks(world_size, sms_totals, CorpusFile(path, header=False))).sum(0)
    torch.testing.assert_close(totals / totals.sum(-1, keepdim=True), torch.full_like(totals, 0.5), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({"class_weights": "balanced"}, [0.5, 0.5]),
        ({"class_weights": "balanced", "val_fraction": 0.3, "train": UNEQUAL}, [0.5, 0.5]),
        ({"class_weights": "balanced", "train": Mix({"a": SKEWED, "b": SKEWED[:2]}, weights=[1, 1])}, [0.5, 0.5]),
        ({"class_weights": {"spam": 21}}, [0.25, 0.75]),
        ({"class_weights": {"spam": 21}, "streaming": True, "buffer_size": 24}, [0.25, 0.75]),
    ],
)
def test_classes_get_their_shares_in_every_mode(options, shares):
    ClassificationDataModule(SKEWED).tokenizers["text"].save("words.json")
    options = {"train": SKEWED, "classes": ["ham", "spam"], "tokenizer": "words.json", **options}
    totals = weight_by_class(ClassificationDataModule(batching=MaxTokens(64), **options))
    assert (totals / totals.sum(1, keepdim=True)).tolist() == [pytest.approx(shares, abs=0.01)] * 2


@pytest.mark.parametrize("module", [ClassificationDataModule, Seq2SeqDataModule])
def test_each_target_has_the_weight_of_its_row(module):
    rows = [
        text | pair | {"w": row % 4 / 2} for row, (text, pair) in enumerate(zip(labelled(30), pairs(30), strict=True))
    ]
    data = module(write_csv("train.csv", rows), weight="w", batching=Buckets(2, batch_size=8, static_shapes=True))
    found, expected, batches = torch.zeros(30), torch.zeros(30), list(data.train_dataloader())
    for batch in batches:
        losses = torch.ones(batch["labels"].shape).masked_fill(batch["labels"] == -100, torch.nan).requires_grad_()
        (gradient,) = torch.autograd.grad(loss := batch.reduce(losses), losses)
        for same in losses.flatten(), torch.ones(len(losses)):
            assert batch.reduce(same).item() == pytest.approx(loss.item()) == pytest.approx(batch.loss_scale)
        assert batch.weights[batch.num_rows :].tolist() == [0] * (len(losses) - batch.num_rows)
        found[batch.indices] = gradient.reshape(len(losses), -1).sum(1)[: batch.num_rows]
        targets = (batch["labels"] != -100).reshape(len(losses), -1).sum(1)
        expected[batch.indices] = batch.indices % 4 / 2 * targets[: batch.num_rows]
    torch.testing.assert_close(found, expected / expected.sum() * len(batches))


def test_balanced_weights_count_the_weight_column_and_come_back_from_a_checkpoint():
    rows = [row | {"w": 7 if row["label"] == "spam" else 2} for row in SKEWED]
    data = ClassificationDataModule(rows, weight="w", class_weights="balanced", batching=MaxTokens(4096))
    assert data.class_weights.tolist() == [0.75, 1.5]
    assert set(next(iter(data.train_dataloader())).weights.tolist()) == {0.75 * 2, 1.5 * 7}
    later = ClassificationDataModule(test=SKEWED[:2], weight="w", class_weights="balanced")
    later.load_state_dict(data.state_dict())
    assert sorted(next(iter(later.test_dataloader())).weights.tolist()) == [0.75, 1.5]


def test_weights_keep_their_precision_in_a_half_precision_run():
    model = Toy()
    data = ClassificationDataModule(SKEWED, class_weights={"spam": 1.001}, batching=MaxTokens(4096))
    make_trainer(max_steps=1, precision="bf16-true").fit(model, data)
    assert model.batches[0].weights.max().item() == pytest.approx(1.001)


def test_a_compiled_step_compiles_once_for_each_shape():
    graphs = []

    def count(graph, _):
        graphs.append(graph)
        return graph

    def step(batch):
        losses = batch["input_ids"].float().mean(1)
        return losses.mean() * batch.loss_scale + batch.reduce(losses)

    data = ClassificationDataModule(
        [row | {"w": at} for at, row in enumerate(labelled(99))],
        weight="w",
        batching=Buckets(2, batch_size=8, static_shapes=True),
    )
    compiled, batches = torch.compile(step, backend=count, dynamic=False, fullgraph=True), list(data.train_dataloader())
    for batch in batches:
        assert type(batch.loss_scale) is float
        batch.loss_scale *= 2
        torch.testing.assert_close(compiled(batch.to("cpu")), step(batch))
    assert len(graphs) == len({batch["input_ids"].shape for batch in batches}) < len(batches) / 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"class_weights": "even"}, "class_weights must be 'balanced' or a mapping"),
        ({"class_weights": {"a": 0}}, r"class_weights\['a'\] must be a finite number above 0"),
        ({"class_weights": {"z": 2}}, "class_weights names 'z'"),
        ({"class_weights": "balanced", "task": "multilabel"}, "does not go with task='multilabel'"),
        ({"class_weights": "balanced", "streaming": True, "classes": list("abc")}, "pass the weights by class"),
        ({"weight": "text"}, r"train\.csv, line 2: the weight must be a number"),
        ({"weight": "wieght"}, "no column 'wieght' for `weight`"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        ClassificationDataModule(write_csv("train.csv", labelled(9)), **options).setup("fit")


def test_reduce_refuses_a_loss_that_is_reduced_already():
    (batch,) = ClassificationDataModule(labelled(4)).train_dataloader()
    with pytest.raises(ValueError, match=r"shape \[4\], from reduction='none', got \[\]"):
        batch.reduce(torch.tensor(1.0))


def test_training_rows_that_all_weigh_nothing_are_refused():
    with pytest.raises(ValueError, match="every row of train has the weight 0"):
        ClassificationDataModule([{"text": "a", "label": "a", "w": 0}], weight="w").setup("fit")


@pytest.mark.parametrize("batching", [*POLICIES[:2], Packed(128), Packed(128, width=64, static_shapes=True)])
def test_each_tag_has_an_equal_share_of_the_loss(batching):
    rows = [{"words": "w " * (2 + n % 9), "tags": "B " + "O " * (1 + n % 9), "weight": 1 + n % 2} for n in range(70)]

    def shares(recipe, **options):
        data = TokenClassificationDataModule(rows, class_weights="balanced", batching=batching, **options)
        totals = torch.zeros(2, requires_grad=True)
        for batch in data.train_dataloader():
            recipe(batch, -totals.expand(batch["labels"].numel(), 2), batch["labels"].flatten(), data).backward()
        return (totals.grad / len(data.train_dataloader())).tolist()

    def by_reduce(batch, logs, labels, data):
        return batch.reduce(F.nll_loss(logs, labels, reduction="none"))

    def by_scale(batch, logs, labels, data):
        return F.nll_loss(logs, labels, weight=data.class_weights) * batch.loss_scale

    assert shares(by_reduce, weight="weight") == pytest.approx([0.5, 0.5], abs=1e-5)
    assert shares(by_scale) == pytest.approx([0.5, 0.5], abs=1e-5)
