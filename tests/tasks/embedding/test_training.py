"""The loss, its gradient and the scores, beside sentence-transformers' own."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from lightning_text_buckets import EmbeddingDataModule, MaxTokens, Packed
from lightning_text_buckets.loading.batch import count_tokens
from lightning_text_buckets.models import TextModel
from lightning_text_buckets.tasks.embedding import encoding, metrics
from tests.models.pretrained import save_tiny
from tests.ranks import make_trainer, on_ranks
from tests.toys import sentences

NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
SIDES = ("anchor", "positive", "negative_1", "negative_2")


def tuples(count):
    texts = list(dict.fromkeys(sentences(6 * count, longest=30)))
    return [dict(zip(SIDES, texts[4 * row : 4 * row + 4], strict=True)) for row in range(count)]


def made(name, rows, model_options=(), **options):
    from lightning_text_buckets.models import HuggingFaceModel

    data = EmbeddingDataModule(rows, tokenizer=name, **options)
    return HuggingFaceModel.from_data(data, name, **dict(model_options)), data


def gradient_of(net):
    return torch.cat([each.grad.flatten() for name, each in net.named_parameters() if "pooler" not in name]).numpy()


def first_step(name, rows, options):
    """This rank's loss and the gradient, under a Trainer."""
    model, data = made(name, rows, **options)
    found = []
    model.on_before_backward = lambda loss: found.append(loss.item())
    model.on_after_backward = lambda: found.append(gradient_of(model.net))
    make_trainer(max_steps=1).fit(model, data)
    return found


def first_steps(name, cases):
    return [first_step(name, *case) for case in cases]


def step_of_the_peer(name, rows):
    peer = pytest.importorskip("sentence_transformers")
    model = peer.SentenceTransformer(name, device="cpu")
    features = [model.preprocess([row[side] for row in rows]) for side in SIDES]
    loss = peer.sentence_transformer.losses.MultipleNegativesRankingLoss(model)(features, None)
    loss.backward()
    return loss.item(), gradient_of(model[0].auto_model)


@pytest.mark.parametrize("world_size", [1, pytest.param(2, marks=pytest.mark.ranks)])
def test_the_loss_and_the_gradient_are_those_of_the_peer_on_all_the_rows_of_a_step(world_size):
    """With 2 ranks, 7 rows are shared unevenly, and a single row leaves one rank with filler."""
    name, policies = save_tiny("bert", **NO_DROPOUT), [None, MaxTokens(32), Packed(64), Packed(width=None)]
    cases = [(tuples(7), {"batch_size": 8 // world_size, "batching": policy}) for policy in policies]
    cases.append((tuples(1), {}))
    ranks = on_ranks(world_size, first_steps, name, cases) if world_size > 1 else [first_steps(name, cases)]
    for (rows, _), *found in zip(cases, *ranks, strict=True):
        loss, gradient = step_of_the_peer(name, rows)
        assert np.mean([each[0] for each in found]) == pytest.approx(loss, abs=1e-5)
        for _, own in found:
            np.testing.assert_allclose(own, gradient, atol=1e-5 * max(np.abs(gradient).max(), 1))


@pytest.mark.parametrize("autocast", [False, True])
def test_parts_that_are_computed_again_keep_their_dropout_and_hold_no_activations(autocast, monkeypatch):
    model, data = made(save_tiny("bert"), tuples(16), batching=MaxTokens(64))
    (batch,) = data.train_dataloader()

    def step():
        held = []
        model.zero_grad()
        torch.manual_seed(0)
        with (
            torch.autograd.graph.saved_tensors_hooks(lambda each: held.append(each.numel()) or each, lambda each: each),
            torch.autocast("cpu", enabled=autocast, cache_enabled=False),
        ):
            loss = model.summed_loss(batch)
        loss.backward()
        return gradient_of(model.net), sum(held)

    gradient, held = step()
    monkeypatch.setattr(encoding, "checkpoint", lambda function, *arguments, **_: function(*arguments))
    whole_gradient, whole_held = step()
    np.testing.assert_allclose(gradient, whole_gradient, rtol=1e-6, atol=1e-6)
    assert held < whole_held / 5


def test_a_step_is_encoded_with_little_padding():
    rows = [row | {"positive": "w1 " * 400} if not at else row for at, row in enumerate(tuples(32))]
    model, data = made(save_tiny("bert"), rows)
    masks = []
    model.register_forward_pre_hook(lambda _, __, inputs: masks.append(inputs["attention_mask"]), with_kwargs=True)
    model.summed_loss(batch := next(iter(data.train_dataloader())))
    real, places = count_tokens(batch)  # as PaddingMonitor logs them
    assert (real, places) == (sum(mask.sum() for mask in masks), sum(mask.numel() for mask in masks))
    assert real > 0.8 * places
    assert len(masks) < 10
    assert [each.name for each in data.report().policies] == ["NoRepeats(batch_size=32)", "FixedSize(batch_size=32)"]


class Bag(torch.nn.Module):
    """Gives a vector for each text."""

    def __init__(self):
        super().__init__()
        self.words = torch.nn.Embedding.from_pretrained(
            torch.randn(64, 4, generator=torch.manual_seed(0)), freeze=False
        )

    def forward(self, input_ids, attention_mask):
        return (self.words(input_ids) * attention_mask[..., None]).sum(1)


def cosine(data, first, second):
    ids = (data.loader_for([{"anchor": text}]) for text in (first, second))
    return F.cosine_similarity(*(Bag()(**next(iter(each))) for each in ids)).item()


def test_no_anchor_has_its_own_text_or_a_positive_of_it_for_a_negative():
    triplets = [("a", "p", "q"), ("b", "p", "a"), ("a", "q", "r"), ("s", "s", "p")]
    negatives = ["sr", "qsqar", "sr", "ppqqarp"]  # of the positives "ppqs" and the hard negatives "qarp"
    data = EmbeddingDataModule([dict(zip(("anchor", "positive", "negative"), row, strict=True)) for row in triplets])
    (batch,) = data.train_dataloader()
    losses = data.objective().loss(TextModel(Bag(), data.objective()), batch)
    for row, loss in zip(batch.indices.tolist(), losses.tolist(), strict=True):
        anchor, positive, _ = triplets[row]
        logits = 20 * torch.tensor([cosine(data, anchor, text) for text in positive + negatives[row]])
        assert loss == pytest.approx(-logits.log_softmax(0)[0].item(), abs=1e-5)


def scores(name, rows, budget):
    model, data = made(name, None, val=rows, batching=MaxTokens(budget), weight="weight")
    return make_trainer().validate(model, data, verbose=False)[0]


@pytest.mark.ranks
def test_the_scores_are_those_of_the_peers_evaluator_on_any_number_of_ranks(monkeypatch):
    peer, name, rows = pytest.importorskip("sentence_transformers"), save_tiny("bert"), tuples(23)
    for at, row in enumerate(rows):  # anchors with several positives, and positives of several anchors
        row |= {"anchor": rows[at % 15]["anchor"], "positive": rows[at % 19]["positive"], "weight": at % 3}
    corpus = {row[side]: row[side] for row in rows for side in SIDES[1:]}
    relevant = {row["anchor"]: {each["positive"] for each in rows if each["anchor"] == row["anchor"]} for row in rows}
    model, cutoffs = peer.SentenceTransformer(name), {"precision_recall_at_k": [1, 5, 10], "mrr_at_k": [len(corpus)]}
    evaluator = pytest.importorskip(
        "sentence_transformers.sentence_transformer.evaluation"
    ).InformationRetrievalEvaluator
    theirs = evaluator({text: text for text in relevant}, corpus, relevant, **cutoffs)(model)
    expected = {f"val/recall_at_{k}": theirs[f"cosine_recall@{k}"] for k in (1, 5, 10)}
    expected["val/mrr"] = theirs[f"cosine_mrr@{len(corpus)}"]
    vector = {text: model.encode(text, normalize_embeddings=True) for text in [*corpus, *relevant]}
    losses = []
    for row in rows:
        texts = [row["positive"], *corpus.keys() - relevant[row["anchor"]]]
        losses.append(-torch.tensor([20 * vector[row["anchor"]] @ vector[text] for text in texts]).log_softmax(0)[0])
    expected["val/loss"] = np.average(losses, weights=[row["weight"] for row in rows])
    assert 0 < expected["val/recall_at_10"] < 1
    monkeypatch.setattr(metrics, "_SCORES_AT_ONCE", 300)
    for found in scores(name, rows, 4096), *on_ranks(3, scores, name, rows, 128):
        assert found == pytest.approx(expected, abs=1e-5)


def test_a_model_that_gives_every_text_one_vector_scores_worst():
    data, net = EmbeddingDataModule(tuples(12), tuples(12)), Bag()
    net.words.weight.data[:] = 1
    (found,) = make_trainer().validate(TextModel(net, data.objective()), data, verbose=False)
    assert (found["val/recall_at_10"], found["val/mrr"]) == (0, pytest.approx(1 / 36))


def weights_after(name, checkpoint, steps):
    torch.manual_seed(steps if checkpoint else 0)
    rows = [row | {"positive": f"w{at % 7}"} for at, row in enumerate(tuples(21))]
    model, data = made(name, rows, {"lr": 0.01}, batch_size=2, batching=MaxTokens(64))
    trainer = make_trainer(max_epochs=2)
    model.on_train_batch_end = lambda *_: setattr(trainer, "should_stop", trainer.global_step == steps)
    trainer.fit(model, data, ckpt_path=checkpoint, weights_only=True)
    trainer.save_checkpoint("stopped.ckpt", weights_only=False)
    return torch.nn.utils.parameters_to_vector(model.parameters()).tolist()


def stopped_and_resumed(name):
    return [weights_after(name, *run) for run in [(None, 99), (None, 3), ("stopped.ckpt", 99)]]


@pytest.mark.ranks
def test_a_resumed_run_ends_with_the_same_weights():
    (unbroken, stopped, resumed), other_rank = on_ranks(2, stopped_and_resumed, save_tiny("bert"))
    assert resumed == unbroken == other_rank[0] != stopped


def test_steps_of_one_pair_are_refused_unless_it_has_negatives():
    name = save_tiny("bert")
    make_trainer(max_steps=1).fit(*made(name, tuples(2), batch_size=1))
    with pytest.raises(ValueError, match="batch_size=1 leaves an anchor no negative"):
        make_trainer(max_steps=1).fit(*made(name, tuples(2), batch_size=1, negatives=[]))


def test_a_sharded_model_is_refused():
    model, data = made(save_tiny("bert"), tuples(2))
    model.net._is_fsdp_managed_module = True
    with pytest.raises(ValueError, match="'embedding' cannot be sharded"):
        make_trainer(max_steps=1).fit(model, data)
