"""Rows that share their beginnings give the loss and the gradients of separate rows, or the model is refused."""

from unittest.mock import Mock

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from torch.nn import functional as F

from lightning_text_buckets import CausalLMDataModule, FixedSize, Packed, check_packing, models
from lightning_text_buckets.batching import PlannedBatch
from tests.models.pretrained import ENCODER, VOCABULARY, tiny_tokenizer
from tests.ranks import make_trainer, on_ranks
from tests.toys import sentences

transformers = pytest.importorskip("transformers")

GROUPED = ENCODER | {"num_hidden_layers": 2, "num_key_value_heads": 1, "head_dim": 4}
WINDOW = {"sliding_window": 5}
CONFIGS = {
    "gpt2": {"n_embd": 8, "n_layer": 2, "n_head": 2, "attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0},
    "llama": GROUPED,
    "qwen2": GROUPED,
    "qwen3": GROUPED,
    "mistral": GROUPED | WINDOW,
    "gemma3_text": GROUPED | WINDOW | {"layer_types": ["sliding_attention", "full_attention"]},
    "mamba": {"hidden_size": 8, "num_hidden_layers": 1, "state_size": 2},
}
SHARING = Packed(96, width=48, share_prefixes=True)
ONE_BATCH = Packed(192, width=48, share_prefixes=True)
POLICIES = (
    SHARING,
    Packed(64, width=None, share_prefixes=True),
    Packed(96, width=48, static_shapes=True, share_prefixes=True),
)


def load(batching, **options):
    """Among the rows are equal ones, one that begins another, and one that shares nothing."""
    beginnings = ["w1 w2 w3 w4 w5 w6 w7", "w1 w2 w3 w9 w8"]
    rows = [(f"{beginnings[n % 2]} {text}", f" w{n} w{n % 3}") for n, text in enumerate(sentences(10, longest=4))]
    rows += [rows[0], rows[0], ("".join(rows[1]) + " </s> w7", " w8"), ("w30", " w31")]
    rows = [{"prompt": row[0], "completion": row[1], "weight": n % 3 + 1} for n, row in enumerate(rows)]
    return CausalLMDataModule(rows, rows, tokenizer=tiny_tokenizer(), batching=batching, **options)


def network(family, kernel="sdpa", **options):
    special = {"vocab_size": len(VOCABULARY), "pad_token_id": 0, "bos_token_id": 3, "eos_token_id": 1}
    config = transformers.AutoConfig.for_model(family, initializer_range=0.3, **special | CONFIGS[family] | options)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=kernel)


def loss_and_gradients(model, data, summed_loss):
    model.zero_grad()
    batches = list(data.train_dataloader())
    loss = sum(map(summed_loss, batches)) / sum(batch.total_weight for batch in batches)
    loss.backward()
    return loss, {name: weights.grad for name, weights in model.named_parameters()}


def assert_as_separate_rows(model, summed_loss, policies=POLICIES, **options):
    expected = loss_and_gradients(model, load(FixedSize(1), **options), summed_loss)
    for policy in policies:
        data = load(policy, **options)
        assert any(batch.shared_lengths.max() > 5 for batch in data.train_dataloader())
        torch.testing.assert_close(loss_and_gradients(model, data, summed_loss), expected, atol=1e-5, rtol=1e-5)


class Own(pl.LightningModule):
    def __init__(self, net, without=None):
        super().__init__()
        self.net, self.without = net, without

    def training_step(self, batch, batch_idx):
        return self.net(**{key: value for key, value in batch.items() if key != self.without}).loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.training_step(batch, batch_idx)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.mark.parametrize("kernel", ["sdpa", "eager"])
@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen2", "qwen3"])
def test_a_decoders_own_loss_is_that_of_separate_rows(family, kernel):
    net = network(family, kernel)
    assert_as_separate_rows(net, lambda batch: net(**batch).loss * batch.num_targets)


@pytest.mark.parametrize("by_row", [False, True])
def test_losses_of_labels_or_of_rows_get_the_rows_weights(by_row):
    net = network("llama")

    def summed_loss(batch):
        logits, labels = net(**batch).logits, batch["labels"]
        if by_row:
            logits, labels = batch.unpack(logits), batch.unpack(labels, fill=-100) if batch.packed else labels
        losses = F.cross_entropy(logits[:, :-1].mT, labels[:, 1:], reduction="none")
        return batch.weighted_sum(losses.sum(1) / (labels != -100).sum(1).clamp(min=1) if by_row else losses)

    assert_as_separate_rows(net, summed_loss, weight="weight")


@pytest.mark.parametrize("family", ["ours", "gpt2", "llama", "qwen3", "mistral", "gemma3_text"])
def test_our_models_are_exact_with_weights_and_windows(family):
    data = load(SHARING)
    for kernel in ["sdpa"] if family == "ours" else ["sdpa", "eager"]:
        if family == "ours":
            model = models.TransformerDecoder.from_data(data, width=16, heads=2, dropout=0)
        else:
            model = models.HuggingFaceModel.from_data(data, network(family, kernel))
        assert_as_separate_rows(model, model.summed_loss, weight="weight")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_an_ordinary_step_makes_the_update_of_separate_rows(dtype):
    found = []
    for policy in FixedSize(14), ONE_BATCH:
        model, trainer = Own(network("llama").to(dtype)), make_trainer(max_epochs=2, limit_val_batches=0)
        trainer.fit(model, load(policy))
        found.append((trainer.global_step, model.state_dict()))
    torch.testing.assert_close(*found, atol=1e-5, rtol=1e-5)


class Descends(models.HuggingFaceModel):
    configure_optimizers = Own.configure_optimizers


def after_two_epochs(policy):
    """The weights of an ordinary module, those of ours on rows with weights, and its validation loss."""
    weighted = load(policy, weight="weight")
    own, ours = Own(network("llama")), Descends.from_data(weighted, network("mistral"), text_metrics=[])
    for model, data in (own, load(policy)), (ours, weighted):
        (trainer := make_trainer(max_epochs=2)).fit(model, data)
        assert trainer.global_step == 2
    weights = [torch.nn.utils.parameters_to_vector(model.parameters()).detach().numpy() for model in (own, ours)]
    return *weights, trainer.callback_metrics["val/loss"].item()


@pytest.mark.ranks
def test_two_ranks_train_and_validate_as_one_process_does_on_separate_rows():
    expected = after_two_epochs(FixedSize(14))
    for found in on_ranks(2, after_two_epochs, ONE_BATCH):
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_half_precision_trains_and_passes_the_check(precision):
    data = load(SHARING)
    for model in Own(network("llama")), models.HuggingFaceModel.from_data(data, network("gemma3_text")):
        make_trainer(max_epochs=1, limit_val_batches=0, precision=precision).fit(model, data)
        assert all(weights.isfinite().all() for weights in model.parameters())


@pytest.mark.parametrize(
    ("family", "without", "precision", "match"),
    [
        ("llama", "attention_mask", "32-true", "other results.*batch's own position_ids and attention_mask"),
        ("gpt2", "position_ids", "32-true", "other results"),
        ("mistral", None, "bf16-true", "window of 5 tokens.*HuggingFaceModel"),
        ("gemma3_text", None, "32-true", "window of 5 tokens"),
        ("mamba", None, "32-true", "cannot take|other results"),
    ],
)
def test_an_ordinary_step_that_would_be_wrong_is_refused(family, without, precision, match):
    trainer = make_trainer(max_epochs=1, limit_val_batches=0, precision=precision)
    with pytest.raises(ValueError, match=match):
        trainer.fit(Own(network(family, "eager"), without), load(SHARING))
    assert trainer.global_step == 0


def test_a_validation_step_that_is_right_does_not_vouch_for_the_training_step():
    class RightInValidation(Own):
        def validation_step(self, batch, batch_idx):
            self.net(**batch)

    trainer = make_trainer(max_epochs=1, num_sanity_val_steps=1)
    with pytest.raises(ValueError, match="other results"):
        trainer.fit(RightInValidation(network("llama"), "attention_mask"), load(ONE_BATCH))
    assert trainer.global_step == 0


class Generates(Own):
    """It generates for one row at a time, before it takes the loss."""

    def validation_step(self, batch, batch_idx):
        for row, number in enumerate(batch.indices.tolist()):
            ids = self.net.generate(**self.prompt_of(batch, row), max_new_tokens=2, min_new_tokens=2)
            self.written[number] = ids[0, -2:].tolist()
        super().validation_step(batch, batch_idx)

    def prompt_of(self, batch, row):
        return {key: each[row : row + 1] for key, each in batch.prompts.items()}

    def validate(self, policy=ONE_BATCH):
        self.written = {}
        make_trainer().validate(self, load(policy), verbose=False)
        return self.written


def test_an_ordinary_step_generates_from_the_prompts_of_a_shared_batch_and_is_still_checked():
    assert Generates(network("llama")).validate() == Generates(network("llama")).validate(FixedSize(1))
    with pytest.raises(ValueError, match="other results"):
        Generates(network("llama"), without="attention_mask").validate()


def test_a_step_that_cannot_generate_for_a_shared_batch_is_told_the_way_on():
    model = Generates(network("llama"))
    model.prompt_of = lambda batch, row: {"input_ids": batch["input_ids"][:1, :5]}
    with pytest.raises(ValueError, match=r"batch\.prompts.*eval_batching=MaxTokens"):
        model.validate()
    model = Generates(network("llama"))
    model.net.generate = Mock(side_effect=torch.OutOfMemoryError)
    with pytest.raises(torch.OutOfMemoryError, match=r"14 prompts.*eval_batching=MaxTokens"):
        model.validate()


def test_the_check_takes_a_window_only_as_far_as_the_rows_fit_it():
    (batch,) = load(ONE_BATCH).train_dataloader()
    longest = int(batch.lengths["text"].max())
    assert check_packing(network("mistral", sliding_window=longest), batch) < 1e-5
    net = network("mistral", sliding_window=longest - 1).bfloat16()
    with pytest.raises(ValueError, match=f"^Your MistralForCausalLM attends within a window of {longest - 1} "):
        check_packing(net, batch)


def test_a_row_that_outgrows_a_window_late_is_refused_though_the_network_has_passed():
    rows = [{"prompt": "w1 w2 w3" + " w4" * (n > 3), "completion": " w5"} for n in range(5)]
    loaders = [
        CausalLMDataModule(part, tokenizer=tiny_tokenizer(), batching=SHARING).train_dataloader()
        for part in (rows[:4], rows[3:])
    ]
    (short,), (long,) = loaders
    model, trainer = Own(network("mistral", sliding_window=int(short.lengths["text"].max()))), make_trainer()
    check_packing(model.net, short)
    with pytest.raises(ValueError, match=f"for a row of {long.lengths['text'].max()}"):
        trainer.validate(model, loaders)


def test_long_branches_are_exact_and_run_under_autocast():
    rows = [{"prompt": "w1 w2 w3", "completion": f" w{n} w9" * 80} for n in range(3)]
    policies = FixedSize(3), Packed(512, width=None, share_prefixes=True)
    alone, shared = (CausalLMDataModule(rows, tokenizer=tiny_tokenizer(), batching=policy) for policy in policies)
    model = models.HuggingFaceModel.from_data(shared, network("llama"))
    expected = loss_and_gradients(model, alone, model.summed_loss)
    torch.testing.assert_close(loss_and_gradients(model, shared, model.summed_loss), expected, atol=1e-5, rtol=1e-5)
    with torch.autocast("cpu"):
        assert loss_and_gradients(model, shared, model.summed_loss)[0].item() == pytest.approx(expected[0].item(), 0.02)


def test_evaluation_shares_too_and_gives_the_loss_of_separate_rows():
    losses = []
    for policy in FixedSize(4), SHARING:
        data = load(policy, weight="weight")
        model = models.HuggingFaceModel.from_data(data, network("mistral"), text_metrics=[])
        losses += make_trainer().validate(model, data, verbose=False)
    assert all(batch.packed for batch in data.val_dataloader())
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_a_batch_of_filler_alone_has_a_finite_loss_and_no_weight():
    feed = load(POLICIES[2]).train_dataloader().sampler
    nothing = np.zeros(0, np.int64)
    batch = feed._source.load(PlannedBatch(nothing, 2, (48,), nothing, nothing), 0, 1.0)
    assert network("llama")(**batch).loss.isfinite()
    assert batch.loss_scale == batch.num_rows == 0


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_long_branches_keep_their_dropout_under_gradient_checkpointing(family):
    rows = [{"prompt": "w1 w2 w3", "completion": f" w{n} w9" * 80} for n in range(3)]
    data = CausalLMDataModule(rows, tokenizer=tiny_tokenizer(), batching=Packed(512, width=None, share_prefixes=True))
    found = []
    for checkpointing in False, True:
        net = network(family, **{"attn_pdrop" if family == "gpt2" else "attention_dropout": 0.3})
        model = models.HuggingFaceModel.from_data(data, net, gradient_checkpointing=checkpointing).train()
        torch.manual_seed(0)
        found.append(loss_and_gradients(model, data, model.summed_loss))
    torch.testing.assert_close(*found)
