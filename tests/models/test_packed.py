"""Packed rows give the loss and the gradients that padded rows do, or the model is refused."""

import copy
from types import SimpleNamespace

import pytest
import torch
from pytorch_lightning.loggers import CSVLogger
from torch._dynamo.testing import CompileCounter
from torch.nn import functional as F

from lightning_text_buckets import (
    BudgetFinder,
    CausalLMDataModule,
    ClassificationDataModule,
    FixedSize,
    LRFinder,
    MaxTokens,
    Packed,
    PaddingMonitor,
    TokenIds,
    check_packing,
    models,
)
from tests.models.cases import TASKS, make_data, make_model
from tests.models.pretrained import save_tiny, tiny_tokenizer
from tests.models.test_shared import Own
from tests.ranks import make_trainer

OURS = [(task, "ours") for task in TASKS]
PRETRAINED = [
    *(("classes", family) for family in ("bert", "roberta", "distilbert", "gpt2", "llama")),
    *(("causal", family) for family in ("gpt2", "llama", "opt", "mistral")),
    ("tags", "bert"),
    ("tags", "roberta"),
    ("seq2seq", "t5"),
]


def loss_and_gradients(model, data):
    model.zero_grad()
    batches = list(data.train_dataloader())
    loss = sum(model.summed_loss(batch) for batch in batches) / sum(batch.total_weight for batch in batches)
    loss.backward()
    return loss, {name: weights.grad for name, weights in model.named_parameters() if weights.grad is not None}


@pytest.mark.parametrize(("task", "family"), OURS + PRETRAINED)
def test_the_loss_and_the_gradients_are_those_of_rows_alone(task, family):
    alone = make_data(task, family, batching=FixedSize(1), weight="weight")
    for options in [{}] if family == "ours" else [{"attn_implementation": name} for name in ("sdpa", "eager")]:
        model = make_model(task, family, alone, **options).eval()
        expected = loss_and_gradients(model, alone)
        for policy in Packed(128), Packed(100, width=None), Packed(256, width=64, static_shapes=True):
            packed = make_data(task, family, batching=policy, weight="weight")
            torch.testing.assert_close(loss_and_gradients(model, packed), expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("family", ["ours", "gpt2", "llama"])
def test_a_decoders_loss_is_that_of_each_next_token(family):
    data = make_data("causal", family)
    model, (batch,) = make_model("causal", family, data).eval(), data.train_dataloader()
    logits = model(**batch) if family == "ours" else model.net(**batch).logits
    expected = F.cross_entropy(logits[:, :-1].transpose(1, 2), batch["labels"][:, 1:], reduction="sum")
    torch.testing.assert_close(model.summed_loss(batch), expected)


def test_a_decoder_classifies_by_its_last_token_that_is_no_pad():
    options = {"config": {"pad_token_id": 1}}  # which is the end token
    alone, packed = (make_data("classes", "gpt2", batching=each, **options) for each in (FixedSize(1), Packed(128)))
    model = make_model("classes", "gpt2", alone).eval()
    torch.testing.assert_close(loss_and_gradients(model, packed)[0], loss_and_gradients(model, alone)[0])


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("policy", [Packed(1024), Packed(1024, width=None)])
def test_a_decoder_of_transformers_takes_the_batch_as_it_stands(family, attention, policy):
    data = make_data("causal", family, batching=policy)
    net = make_model("causal", family, data, attn_implementation=attention).net.eval()
    (packed,), (padded,) = data.train_dataloader(), make_data("causal", family).train_dataloader()
    torch.testing.assert_close(net(**packed).loss, net(**padded).loss)
    assert check_packing(net, packed) < 1e-5
    packed.pop("use_cache")
    with pytest.raises(ValueError, match="Its rows see each other"):
        check_packing(net, packed)


@pytest.mark.parametrize(
    ("task", "family"), [("causal", "mamba"), ("causal", "rwkv"), ("seq2seq", "bart"), ("classes", "xlnet")]
)
def test_a_model_that_would_mix_rows_takes_no_step(task, family):
    data = make_data(task, family, batching=Packed(128))
    trainer = make_trainer(max_epochs=1, limit_val_batches=0)
    with pytest.raises(ValueError, match="Use a policy that pads"):
        trainer.fit(make_model(task, family, data), data)
    assert trainer.global_step == 0


def packed_batch(lengths, policy, tokenizer):
    rows = [{"text": " ".join(f"w{at}" for at in range(length)), "label": n % 2} for n, length in enumerate(lengths)]
    data = ClassificationDataModule(rows, tokenizer=tokenizer, batching=policy)
    (batch,) = data.train_dataloader()
    return data, batch


@pytest.mark.parametrize("lengths", [[13, 1, 2, 2, 2, 2, 2], [15, 15]], ids=["beside short rows", "with no neighbour"])
def test_a_model_that_goes_wrong_only_for_long_rows_is_stopped_at_the_first_of_them(lengths):
    """ModernBERT takes a mask that keeps rows apart in place of its window."""
    folder, policy = save_tiny("modernbert"), Packed(32, width=16, static_shapes=True, sort_by="text")
    data, short = packed_batch([2, 2, 2], policy, folder)
    model = make_model("classes", "modernbert", data)
    model.summed_loss(short)
    with pytest.raises(ValueError, match="other results than it gives the row alone"):
        model.summed_loss(packed_batch(lengths, policy, folder)[1])


def test_the_check_finds_a_model_that_goes_wrong_only_far_into_a_sequence():
    batch = packed_batch([9, 5, 1, 1, 1], Packed(32, width=16, sort_by="text"), tiny_tokenizer())[1]
    model = torch.nn.Embedding(64, 4)

    def run(batch):
        ids = batch["input_ids"]
        return model(ids * (torch.arange(ids.shape[1]) < 10))

    with pytest.raises(ValueError, match="other results"):
        check_packing(model, batch, run)


def test_a_recurrent_model_is_stopped_at_the_first_batch_with_two_rows_in_a_sequence():
    folder, policy = save_tiny("rwkv", causal=True), Packed(16, width=8, static_shapes=True)
    apart, together = (
        CausalLMDataModule([{"text": "w1 " * length}] * 2, text="text", tokenizer=folder, batching=policy)
        for length in (7, 3)
    )
    model = make_model("causal", "rwkv", apart)
    model.summed_loss(*apart.train_dataloader())
    with pytest.raises(ValueError, match="Its rows see each other"):
        model.summed_loss(*together.train_dataloader())


def test_a_batch_like_one_that_passed_is_not_checked_and_a_diverged_model_is_not_blamed():
    data, calls = make_data("causal", "llama", batching=Packed(128)), []
    model, batch = make_model("causal", "llama", data), next(iter(data.train_dataloader()))
    diverged = copy.deepcopy(model)
    model.summed_loss(batch)
    model.net.register_forward_pre_hook(lambda *_: calls.append(1))
    model.summed_loss(batch)
    assert len(calls) == 1
    diverged.net.lm_head.weight.data.fill_(torch.nan)
    assert diverged.summed_loss(batch).isnan()
    with pytest.raises(ValueError, match="not finite"):
        check_packing(diverged.net, batch)


def test_the_check_leaves_autocast_on_for_a_kernel_that_needs_half_precision():
    data = make_data("causal", "llama", batching=Packed(128))
    net, batch = make_model("causal", "llama", data).net, next(iter(data.train_dataloader()))
    kinds = []
    net.lm_head.register_forward_hook(lambda _, __, output: kinds.append(output.dtype))
    for kernel, expected in ("sdpa", torch.float32), ("flash_attention_2", torch.bfloat16):
        net.lm_head.config = SimpleNamespace(_attn_implementation=kernel)  # the real one needs a GPU
        with torch.autocast("cpu", torch.bfloat16):
            check_packing(net, batch)
        assert kinds[-1] == expected


def test_the_check_serves_a_model_of_the_users_and_leaves_it_as_it_was():
    model = torch.nn.ModuleList([torch.nn.Embedding(64, 4), torch.nn.GRU(4, 4, batch_first=True), torch.nn.Dropout()])
    batch = next(iter(make_data("classes", batching=Packed(128)).train_dataloader()))

    def rows_apart(batch):
        return model[2](model[1](model[0](batch.unpack(batch["input_ids"])))[0][:, 0])

    assert check_packing(model, batch, rows_apart) < 1e-5
    assert model[2].training
    shared = torch.nn.Dropout()
    model.extend([torch.nn.Sequential(shared), torch.nn.Sequential(shared)])
    model[4].eval()
    model[3].train()
    modes = [part.training for part in model.modules()]
    check_packing(model, batch, rows_apart)
    assert [part.training for part in model.modules()] == modes
    with pytest.raises(ValueError, match="as in a recurrent model"):
        check_packing(model, batch, lambda batch: model[1](model[0](batch["input_ids"]))[0])
    with pytest.raises(ValueError, match="needs a batch under Packed"):
        check_packing(model, batch.alone(0))


@pytest.mark.parametrize("family", ["ours", "bert"])
def test_a_classifier_says_how_to_give_it_a_packed_batch(family):
    data = make_data("classes", family, batching=Packed(128))
    with pytest.raises(ValueError, match=r"model.logits_for\(batch\)"):
        make_model("classes", family, data)(**next(iter(data.train_dataloader())))


@pytest.mark.parametrize("task", ["classes", "tags"])
def test_packed_evaluation_gives_the_metrics_of_padded(task):
    padded, packed = make_data(task), make_data(task, eval_batching=Packed(128))
    model = make_model(task, "ours", padded)
    assert all(batch.packed for batch in packed.test_dataloader())
    first, second = (make_trainer().test(model, data, verbose=False)[0] for data in (padded, packed))
    assert second == pytest.approx(first)


def test_a_row_without_tokens_does_not_get_the_result_of_another():
    rows = [{"text": text, "label": number % 2} for number, text in enumerate([[5, 6], [], [7], []])]
    ids = TokenIds(44)
    padded, packed = (
        ClassificationDataModule(rows, test=rows, tokenizer=ids, eval_batching=p) for p in (None, Packed(64))
    )
    model = models.HuggingFaceModel.from_data(padded, save_tiny("gpt2"))
    first, second = (make_trainer().test(model, data, verbose=False)[0] for data in (padded, packed))
    assert second == pytest.approx(first)


@pytest.mark.parametrize(("task", "family"), [("causal", "llama"), ("classes", "bert")])
def test_with_static_shapes_a_compiled_network_compiles_once(task, family):
    data = make_data(task, family, 60, batching=Packed(128, width=64, static_shapes=True))
    model, counter, compiled = make_model(task, family, data).eval(), CompileCounter(), []
    batches = list(data.train_dataloader())
    expected = [model.summed_loss(batch) for batch in batches]
    torch.compiler.reset()
    model.net.forward = torch.compile(model.net.forward, backend=counter)
    for batch, loss in zip(batches, expected, strict=True):
        torch.testing.assert_close(model.summed_loss(batch), loss)
        compiled.append(counter.frame_count)
    assert len(batches) > 2
    assert compiled[0] == compiled[-1] > 0


def test_the_callbacks_and_the_report_take_packed_batches():
    data = make_data("causal", count=60, batching=Packed(64, width=None))
    finders = BudgetFinder(search=True, limit=128), LRFinder(num_steps=20)
    trainer = make_trainer(max_epochs=1, callbacks=[*finders, PaddingMonitor()], logger=CSVLogger("."))
    trainer.fit(make_model("causal", "ours", data, text_metrics=[]), data)
    assert data.batching == Packed(128, width=None)
    assert trainer.callback_metrics["val/perplexity"] == pytest.approx(trainer.callback_metrics["val/loss"].exp())
    assert data.report(2).policies[0].step_efficiency > 0.98


@pytest.mark.parametrize(("task", "family"), [("causal", "llama"), ("classes", "bert"), ("seq2seq", "t5")])
def test_half_precision_hides_no_leak(task, family):
    data = make_data(task, family, batching=Packed(128))
    model, batch = make_model(task, family, data).bfloat16(), next(iter(data.train_dataloader()))
    check_packing(model, batch, model._logits)

    def leaking(batch):
        logits, ids = model._logits(batch), batch["input_ids"]
        return logits * (1 + 0.04 * (ids.sum() % 7 - 3) / 3)

    with pytest.raises(ValueError, match="when its neighbours have other tokens"):
        check_packing(model, batch, leaking)


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="torch has had the switch since 2.9")
def test_the_check_leaves_torchs_newer_switch_for_tf32_working():
    data = make_data("causal", "llama", batching=Packed(128))
    net, batch = make_model("causal", "llama", data).net, next(iter(data.train_dataloader()))
    torch.backends.cuda.matmul.fp32_precision = "none"
    for precision in "none", "tf32", "none":
        torch.backends.fp32_precision = precision
        check_packing(net, batch)
        assert torch.backends.cuda.matmul.fp32_precision == precision


def test_a_network_has_its_kernels_for_training_back_after_a_check_a_finder_and_a_validation():
    """transformers chooses them in `train()` and `eval()`. On a GPU, those for inference may have no gradient."""
    data = make_data("causal", "llama", batching=Packed(128))
    model, seen = make_model("causal", "llama", data, text_metrics=[]), set()
    if (for_training := getattr(model.net, "kernels_mode", None)) is None:
        pytest.skip("this release of transformers takes no kernels unasked")
    check_packing(model.net, next(iter(data.train_dataloader())))
    assert model.net.kernels_mode == for_training
    model.training_step = lambda batch, batch_idx: model.net(**batch).loss
    model.net.register_forward_pre_hook(lambda net, _: seen.add((torch.is_grad_enabled(), net.kernels_mode)))
    make_trainer(max_epochs=2, callbacks=[LRFinder(num_steps=20, val_batches=1)]).fit(model, data)
    assert {mode for has_gradients, mode in seen if has_gradients} == {for_training}


def test_a_users_own_module_has_the_kernels_for_training_back_after_a_validation():
    data = make_data("causal", "llama", batching=MaxTokens(128))
    net, seen = make_model("causal", "llama", data).net, set()
    if (for_training := getattr(net, "kernels_mode", None)) is None:
        pytest.skip("this release of transformers takes no kernels unasked")
    net.register_forward_pre_hook(lambda net, _: seen.add((torch.is_grad_enabled(), net.kernels_mode)))
    make_trainer(max_epochs=2).fit(Own(net), data)
    assert {mode for has_gradients, mode in seen if has_gradients} == {for_training}
