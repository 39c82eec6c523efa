"""A plain mean is weighed for the user, and what is right without that stays as it is."""

import copy
import pickle
from dataclasses import replace

import lightning.pytorch
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins import MixedPrecision
from torch.nn import functional as F

from lightning_text_buckets import (
    Buckets,
    CausalLMDataModule,
    ClassificationDataModule,
    LRFinder,
    MaxTokens,
    Mix,
    Packed,
)
from tests.ranks import make_trainer, on_ranks
from tests.releases.cases import vocabulary
from tests.toys import sentences

# Three quarters of the rows are short, and share one batch of four.
ROWS = [{"text": "w1 " * (12 if row % 4 == 0 else 1), "label": "ab"[row % 4 > 0], "w": 1 + row} for row in range(16)]


def make_data(rows=ROWS, **options):
    return ClassificationDataModule(rows, **{"batching": MaxTokens(24), **options})


def losses(model, batch):
    return F.cross_entropy(model.logits(batch), batch["labels"], reduction="none")


def mean(model, batch, **options):
    return F.cross_entropy(model.logits(batch), batch["labels"], **options)


def scaled(model, batch):
    return mean(model, batch) * batch.loss_scale


def reduced(model, batch):
    return batch.reduce(losses(model, batch))


def penalty(model):
    return 0.1 * sum(weights.pow(2).sum() for weights in model.parameters()) + model.bias.norm()


class Steps:
    def __init__(self, loss, manual=False):
        super().__init__()
        self.bias = torch.nn.Parameter(torch.tensor([0.5, -0.25]))
        self.loss, self.automatic_optimization = loss, not manual

    def logits(self, batch):
        return self.bias.expand(len(batch["labels"]), 2)

    def training_step(self, batch, batch_idx):
        loss = self.loss(self, batch)
        if self.automatic_optimization:
            return loss
        self.optimizers().zero_grad()
        self.manual_backward(loss)
        self.optimizers().step()
        return None

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Prior(Steps, pl.LightningModule):
    pass


def learn(loss, data=None, manual=False, **options):
    model = Prior(loss, manual)
    make_trainer(**{"max_epochs": 2, **options}).fit(model, data or make_data())
    return pytest.approx(model.bias.tolist(), abs=1e-6)


def same(first, second):
    return first.expected == second


def test_a_plain_mean_learns_the_true_prior_and_one_line_says_so(caplog):
    for scale_loss, prior in (None, 0.75), (False, 1 / 3):
        model = Prior(lambda model, batch: 4 * mean(model, batch))
        make_trainer(max_epochs=40, accumulate_grad_batches=3).fit(
            model, make_data(scale_loss=scale_loss, batching=MaxTokens(24, shuffle=False))
        )
        assert model.bias.softmax(0)[1].item() == pytest.approx(prior, abs=0.01)
    assert caplog.text.count("multiplied by batch.loss_scale") == 1


MEANS = {
    "a mean": mean,
    "a mean of losses": lambda model, batch: losses(model, batch).mean(),
    "a sum by the count": lambda model, batch: losses(model, batch).sum() / len(batch["labels"]),
    "a sum by a tensor": lambda model, batch: mean(model, batch, reduction="sum") / batch.row_mask.sum(),
    "a sum times the inverse": lambda model, batch: (1 / batch.num_rows) * losses(model, batch).sum(),
    "a sum of shares": lambda model, batch: (losses(model, batch) / batch.num_rows).sum(),
    "a sum of means": lambda model, batch: model.logits(batch).exp().mean(0).sum(),
    "stacked means": lambda model, batch: torch.stack([mean(model, batch)] * 3).sum(),
    "a loop by the count": lambda model, batch: sum(losses(model, batch)) / batch.num_rows,
    "as many means as rows": lambda model, batch: torch.stack([mean(model, batch)] * 2).sum(),
    "an entropy of means": lambda m, batch: mean(m, batch) + torch.xlogy(*[m.logits(batch).exp().mean(0)] * 2).sum(),
    "a root": lambda model, batch: mean(model, batch).sqrt(),
    "smoothed": lambda model, batch: mean(model, batch, label_smoothing=0.1),
    "a penalty": lambda model, batch: mean(model, batch) + penalty(model),
    "printed": lambda model, batch: (str(batch), replace(batch), copy.copy(batch), mean(model, batch))[-1],
}
SUMS = {
    "a sum": lambda model, batch: mean(model, batch, reduction="sum"),
    "a sum of losses": lambda model, batch: -(-losses(model, batch)).sum().float(),
    "Python's sum": lambda model, batch: sum(losses(model, batch)),
    "a loop": lambda model, batch: sum(map(F.cross_entropy, model.logits(batch), batch["labels"])),
    "a sum without NaNs": lambda model, batch: losses(model, batch).nansum(),
    "of a bare parameter": lambda model, batch: (model.bias[:1] - batch["labels"]).pow(2).sum() / 1,
    "smoothed": lambda model, batch: mean(model, batch, reduction="sum", label_smoothing=0.1),
    "a penalty": lambda model, batch: losses(model, batch).sum() + penalty(model),
    "a mean times the count": lambda model, batch: mean(model, batch) * batch.num_rows,
    "scaled": scaled,
    "reduced": reduced,
}


@pytest.mark.parametrize("name", MEANS)
def test_a_mean_is_weighed(name):
    assert same(learn(MEANS[name]), learn(lambda model, batch: MEANS[name](model, batch) * batch.loss_scale))


@pytest.mark.parametrize("name", SUMS)
def test_a_sum_or_a_weighed_loss_is_left_alone(name):
    assert same(learn(SUMS[name], max_epochs=1), learn(SUMS[name], make_data(scale_loss=False), max_epochs=1))


@pytest.mark.parametrize(
    "loss", [lambda m, batch: losses(m, batch).sum() / 7, lambda m, batch: losses(m, batch).sum() + mean(m, batch)]
)
def test_another_form_asks_for_true_or_false(loss):
    with pytest.raises(ValueError, match=r"scale_loss=True .* scale_loss=False"):
        learn(loss)
    assert same(learn(loss, make_data(scale_loss=True)), learn(lambda m, batch: loss(m, batch) * batch.loss_scale))


def scaler():
    return {"plugins": [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=8))]}


class Looking(pl.Callback):
    def on_train_batch_start(self, trainer, model, batch, batch_idx):
        assert batch.loss_scale


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"manual": True},
        lambda: {"accumulate_grad_batches": 2},
        lambda: {"precision": "bf16-true"},
        lambda: {"precision": "64-true", "callbacks": [Looking()]},
        scaler,
        lambda: {"data": make_data().train_dataloader()},
        lambda: {"data": make_data(Mix({"a": ROWS, "b": ROWS[:5]}))},
        lambda: {"data": make_data(batching=Packed(36))},
        lambda: {"data": make_data(streaming=True, tokenizer=vocabulary(), classes=["a", "b"], buffer_size=9)},
    ],
)
def test_a_mean_is_weighed_however_it_is_trained(options):
    assert same(learn(mean, **options()), learn(scaled, **options()))
    assert not same(
        learn(mean, **options()), learn(lambda m, batch: mean(m, batch) + 0 * batch.loss_scale, **options())
    )


def test_a_transform_may_return_anything_and_may_use_the_scale():
    expected, stream = learn(scaled), {"streaming": True, "tokenizer": vocabulary(), "classes": ["a", "b"]}
    assert same(learn(lambda m, batch: {"loss": mean(m, batch)}, make_data(transform=lambda b: {**b})), expected)
    with_scale = make_data(transform=lambda batch: {**batch, "scale": batch.loss_scale})
    assert same(learn(lambda m, batch: mean(m, batch) * batch["scale"], with_scale), expected)
    assert same(learn(mean, make_data(transform=lambda b: {**b}, **stream)), learn(scaled, make_data(**stream)))


def test_a_compiled_step_is_told_apart_too():
    for loss in mean, SUMS["a sum"]:
        assert same(learn(torch.compile(loss, backend="aot_eager", dynamic=True)), learn(loss))


def test_only_the_first_step_is_uncompiled_and_none_that_weighs_its_own_loss():
    compiled = []
    note = torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")

    def noting(model, batch):
        compiled.append(note(torch.zeros(())).item())
        return mean(model, batch)

    class Weighing(Prior):
        def training_step(self, batch, batch_idx):
            return noting(self, batch) * batch.loss_scale

    for model in Prior(noting), Weighing(None), Prior(lambda m, batch: (noting(m, batch), None)[1]):
        make_trainer(max_steps=3).fit(model, make_data())
    assert compiled == [0, 1, 1, 1, 1, 1, 0, 1, 1]


def test_a_compiled_module_is_weighed_and_logs():
    class Logging(Prior):
        def validation_step(self, batch, batch_idx):
            self.log("share", batch["labels"].float().mean())

    model, trainer = Logging(mean), make_trainer(max_epochs=2)
    trainer.fit(torch.compile(model, backend="aot_eager", dynamic=True), make_data(val=ROWS))
    assert model.bias.tolist() == learn(scaled)
    assert trainer.callback_metrics["share"] == 0.75


def test_a_datamodule_that_has_been_fitted_can_be_copied():
    learn(mean, data := make_data())
    for copied in copy.deepcopy(data), pickle.loads(pickle.dumps(data)):
        assert same(learn(mean, copied), learn(scaled))


def test_a_finders_trial_steps_are_weighed_too():
    def biases(loss):
        seen = []
        data = make_data(transform=lambda batch: {**batch} if loss is mean else batch)
        finder = LRFinder(num_steps=12, apply=False, divergence=None)
        learn(lambda m, batch: (seen.append(m.bias[0].item()), loss(m, batch))[1], data, callbacks=[finder])
        return seen

    assert biases(mean) == pytest.approx(biases(scaled), abs=1e-4)


def test_token_losses_are_weighed_by_their_tokens():
    def by_token(model, batch):
        labels = batch["labels"][:, 1:].flatten()
        return F.cross_entropy(model.bias.expand(len(labels), 2), torch.where(labels < 0, labels, labels % 2))

    data = CausalLMDataModule([{"text": text} for text in sentences(12)], text="text", batching=Packed(48))
    assert same(learn(by_token, data), learn(lambda m, batch: by_token(m, batch) * batch.loss_scale, data))


def shifted_losses(net, batch):
    logits = net(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    return F.cross_entropy(logits[:, :-1].transpose(1, 2), batch["labels"][:, 1:], reduction="none")


def masked_mean(net, batch):
    mask = batch["attention_mask"][:, 1:]
    return (shifted_losses(net, batch) * mask).sum() / mask.sum().clamp(min=1)


class Decoder(pl.LightningModule):
    def __init__(self, net, loss):
        super().__init__()
        self.net, self.loss = copy.deepcopy(net), loss

    def training_step(self, batch, batch_idx):
        return self.loss(self.net, batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


def test_an_epoch_of_a_transformers_network_has_the_gradient_of_one_batch():
    transformers, rows = pytest.importorskip("transformers"), [{"text": text} for text in sentences(12)]
    data, whole = (CausalLMDataModule(rows, text="text", batching=MaxTokens(budget)) for budget in (48, 4096))
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_key_value_heads": 1}
    config = transformers.MixtralConfig(vocab_size=99, num_hidden_layers=2, num_local_experts=4, **sizes)
    net = transformers.MixtralForCausalLM(config)

    def step(loss, data=data):
        model = Decoder(net, loss)
        make_trainer(max_epochs=1, accumulate_grad_batches=len(data.train_dataloader())).fit(model, data)
        return torch.nn.utils.parameters_to_vector(model.parameters())

    expected = step(lambda net, batch: net(**batch).loss, whole)
    for loss in lambda net, batch: net(**batch).loss, masked_mean:
        torch.testing.assert_close(step(loss), expected)
    torch.testing.assert_close(
        step(lambda net, batch: net(**batch, output_router_logits=True).loss),
        step(lambda net, batch: net(**batch, output_router_logits=True).loss * batch.loss_scale),
    )
    with pytest.raises(ValueError, match=r"mean of the rows.*batch\.num_targets"):
        step(lambda net, batch: shifted_losses(net, batch).sum(1).mean())


def test_weights_are_applied_or_refused():
    for loss in mean, SUMS["a sum"], lambda m, batch: (losses(m, batch) * batch.weights).mean():
        with pytest.raises(ValueError, match=r"rows have weights.*batch\.reduce"):
            learn(loss, make_data(weight="w"))
    by_hand = learn(lambda m, b: (losses(m, b) * b.weights).sum() / b.weights.sum(), make_data(weight="w"))
    assert same(by_hand, learn(reduced, make_data(weight="w")))
    data = make_data(class_weights="balanced")
    assert same(learn(lambda m, batch: mean(m, batch, weight=data.class_weights), data), learn(reduced, data))


def test_a_mean_over_filler_is_refused():
    rows = [row | {"label": 0.5} for row in ROWS[:15]]
    data = make_data(rows, task="regression", batching=Buckets(1, batch_size=4, static_shapes=True))
    with pytest.raises(ValueError, match="are filler"):
        learn(lambda m, batch: F.mse_loss(m.logits(batch)[:, 0], batch["labels"].flatten()), data)


def test_what_cannot_be_weighed_is_refused():
    nested = {"a": make_data().train_dataloader()}
    assert same(learn(lambda m, batches: mean(m, batches["a"]), nested), learn(scaled))
    loaders = [make_data().train_dataloader(), make_data().train_dataloader()]
    with pytest.raises(ValueError, match="several loaders"):
        learn(lambda m, batches: sum(mean(m, batch) for batch in batches), loaders)

    class Direct(Prior):
        def manual_backward(self, loss):
            loss.backward()

    with pytest.raises(ValueError, match=r"without self\.manual_backward"):
        make_trainer(max_epochs=1).fit(Direct(mean, manual=True), make_data())


def test_the_other_namespace_and_a_second_fit():
    class Other(Steps, lightning.pytorch.LightningModule):
        pass

    model = Other(mean)
    make_trainer(lightning.pytorch, max_epochs=2).fit(model, make_data())
    assert model.bias.tolist() == learn(scaled)

    trainer, data = make_trainer(max_epochs=1), make_data()
    trainer.fit(Prior(mean), data)
    assert not trainer.callbacks
    trainer.fit_loop.max_epochs = 2
    trainer.fit(trainer.lightning_module, data)
    assert trainer.lightning_module.bias.tolist() == learn(scaled)


def learn_on_ranks():
    for rows in ROWS, ROWS[:1]:  # one row leaves a rank with filler
        assert same(
            learn(mean, make_data(rows, classes=["a", "b"])), learn(scaled, make_data(rows, classes=["a", "b"]))
        )
    lone = make_data(ROWS[:1], classes=["a", "b"])
    assert same(learn(MEANS["a sum by a tensor"], lone), learn(scaled, lone))  # the count of filler is 0
    searching = {"strategy": pl.strategies.DDPStrategy(process_group_backend="cpu:gloo", find_unused_parameters=True)}
    assert same(learn(SUMS["a sum"], **searching), learn(SUMS["a sum"], make_data(scale_loss=False)))


@pytest.mark.ranks
def test_on_two_ranks():
    on_ranks(2, learn_on_ranks)
