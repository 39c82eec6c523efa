"""A model's loss in chunks is that of its network's own logits, which are never all held."""

from unittest.mock import patch

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lightning_text_buckets import FixedSize, Packed, models
from lightning_text_buckets.core import chunked_loss
from lightning_text_buckets.core.objective import token_losses
from lightning_text_buckets.models.experts import balancing_losses
from tests.models.cases import make_data, make_model
from tests.models.pretrained import VOCABULARY
from tests.models.test_sharded import fsdp, parallel_trainer
from tests.ranks import make_trainer, on_ranks

CHUNK = 9


def small_chunks():
    return patch.multiple(chunked_loss, CHUNK_LOGITS=0, LEAST_CHUNK_LABELS=CHUNK)


class MostLogits(TorchDispatchMode):
    """The most lines of any tensor that is as wide as the vocabulary."""

    def __init__(self, vocabulary):
        super().__init__()
        self.vocabulary, self.lines = vocabulary, 0

    def __torch_dispatch__(self, operation, _, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        for each in tree_leaves(result):
            if getattr(each, "shape", ())[-1:] == (self.vocabulary,):
                self.lines = max(self.lines, each.numel() // self.vocabulary)
        return result


def with_gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return loss, {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


def whole_loss(model, batch, is_causal):
    logits = model.net(**batch).logits if hasattr(model, "net") else model.logits_for(batch)
    labels = F.pad(batch["labels"][:, 1:], (0, 1), value=-100) if is_causal else batch["labels"]
    losses = F.cross_entropy(logits.transpose(1, 2), labels, reduction="none", label_smoothing=0.1)
    return (losses.sum(1) * batch.weights).sum()


@pytest.mark.parametrize(
    ("task", "family", "options"),
    [
        *(("causal", family, {}) for family in ("ours", "gpt2", "gemma2", "granite", "cohere")),
        *(("seq2seq", family, {}) for family in ("ours", "t5", "bart", "m2m_100")),
        ("causal", "llama", {"lora": {"init_lora_weights": False}}),
        ("causal", "gemma2", {"lora": {"target_modules": ["q_proj", "lm_head"], "init_lora_weights": False}}),
    ],
)
def test_with_caps_scales_smoothing_and_weights_it_is_exact(task, family, options):
    data = make_data(task, family, weight="weight")
    small = {"width": 8} if family == "ours" else {}
    model, (batch,) = (
        make_model(task, family, data, label_smoothing=0.1, **options | small).eval(),
        data.train_dataloader(),
    )
    model.training = True  # which smooths the labels, with no dropout
    if family == "bart":
        model.net.final_logits_bias.normal_()
    expected = with_gradients(model, whole_loss(model, batch, task == "causal"))
    with small_chunks(), MostLogits(data.vocab_size) as most:
        summed = with_gradients(model, model.summed_loss(batch))
        by_label = with_gradients(model, batch.weighted_sum(token_losses(model, batch, 0.1)))
    assert most.lines == CHUNK
    torch.testing.assert_close([summed, by_label], [expected] * 2, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("change", ["squares", "learns a scale", "subclass"])
def test_a_network_that_does_anything_else_to_its_logits_keeps_them_whole(change):
    data = make_data("causal", "gpt2")
    model, (batch,) = make_model("causal", "gpt2", data), data.train_dataloader()
    forward, model.scale = model.net.forward, torch.nn.Parameter(torch.tensor(0.5))

    def changed(**inputs):
        output = forward(**inputs)
        output["logits"] = output.logits * (output.logits if change == "squares" else model.scale)
        return output

    class Cooled(models.HuggingFaceModel):
        def forward(self, **inputs):
            return super().forward(**inputs) / 2

    if change == "subclass":
        model.__class__ = Cooled
    else:
        model.net.forward = changed
    torch.manual_seed(0)
    with small_chunks():
        found = with_gradients(model, model.summed_loss(batch))
    torch.manual_seed(0)
    torch.testing.assert_close(found, with_gradients(model, model.summed_loss(batch)))


def test_a_hook_on_the_network_sees_its_logits():
    data = make_data("causal", "gpt2")
    model, (batch,), seen = make_model("causal", "gpt2", data).eval(), data.train_dataloader(), []
    model.net.register_forward_hook(lambda net, args, output: seen.append(output.logits))
    with small_chunks():
        model.summed_loss(batch)
    model.summed_loss(batch)
    torch.testing.assert_close(*seen)


def test_the_hook_that_balances_experts_keeps_the_loss_in_chunks():
    data = make_data("causal", "mixtral")
    model, (batch,) = make_model("causal", "mixtral", data), data.train_dataloader()
    with small_chunks(), MostLogits(data.vocab_size) as most, balancing_losses(model.net, lambda: None) as losses:
        model.train().summed_loss(batch)
    assert (most.lines, len(losses)) == (CHUNK, 1)


@pytest.mark.parametrize(("task", "family"), [("causal", "llama"), ("seq2seq", "t5")])
def test_packed_rows_under_autocast_and_checkpointing_train_as_with_whole_logits(task, family):
    data = make_data(task, family, batching=Packed(256))
    model, batch = make_model(task, family, data, gradient_checkpointing=True), next(iter(data.train_dataloader()))

    def step():
        torch.manual_seed(0)
        with torch.autocast("cpu", torch.bfloat16):
            loss = model.summed_loss(batch)
        loss, gradients = with_gradients(model, loss)
        return loss, torch.cat([each.flatten() for each in gradients.values()])

    loss, gradients = step()
    with small_chunks():
        chunked_loss, chunked_gradients = step()
    torch.testing.assert_close(chunked_loss, loss)
    assert 0 < (chunked_gradients - gradients).norm() < 0.02 * gradients.norm()


def test_other_labels_compile_nothing_again():
    data = make_data("causal", "llama", 60, batching=Packed(128, width=64, static_shapes=True))
    model, counter, compiled = make_model("causal", "llama", data).eval(), CompileCounter(), []
    batches = list(data.train_dataloader())
    expected = [model.summed_loss(batch) for batch in batches]
    torch.compiler.reset()
    model.net.compile(backend=counter)
    with small_chunks():
        for batch, loss in zip(batches, expected, strict=True):
            torch.testing.assert_close(model.summed_loss(batch), loss)
            compiled.append(counter.frame_count)
    assert compiled[len(batches) // 2] == compiled[-1] > 0, compiled


class Sharded(models.HuggingFaceModel):
    units = ()

    def configure_model(self):
        for name in self.units if self.device_mesh is not None else ():
            if not isinstance(part := self.get_submodule(name), fsdp.FSDPModule):
                fsdp.fully_shard(part, mesh=self.device_mesh["data_parallel"], reshard_after_forward=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def training_step(self, batch, batch_idx):
        with MostLogits(len(VOCABULARY)) as self.most:
            return super().training_step(batch, batch_idx)


def after_a_step(rows_a_batch, units=()):
    data = make_data("causal", "ours", 6, tokenizer="./tiny-gemma2", batching=FixedSize(rows_a_batch))
    model = Sharded.from_data(data, "./tiny-gemma2", text_metrics=[])
    model.units = units
    trainer = (parallel_trainer if units else make_trainer)(max_epochs=1, num_sanity_val_steps=0)
    trainer.fit(model, data)
    return trainer.callback_metrics["val/loss"].item(), model.most.lines


def in_chunks():
    """Under DDP, and with the output layer sharded with the network, by itself, and with the LightningModule."""
    with small_chunks():
        return [after_a_step(3, units) for units in ((), ["net"], ["net.lm_head", "net"], [""])]


@pytest.mark.ranks
def test_on_two_ranks_it_trains_as_one_process_does_with_whole_logits():
    make_data("causal", "gemma2", config={"tie_word_embeddings": False})
    expected, lines = after_a_step(6)
    assert lines > CHUNK
    for found in on_ranks(2, in_chunks, timeout=120):
        assert found == [(pytest.approx(expected, rel=1e-5), CHUNK)] * 4
