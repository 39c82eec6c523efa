"""On a GPU, with its real kernels, every kind of model gives what it gives on a CPU."""

import warnings
from functools import partial
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from torch.nn.utils import parameters_to_vector

import lightning_text_buckets
from lightning_text_buckets import (
    CausalLMDataModule,
    EmbeddingDataModule,
    FixedSize,
    MaxTokens,
    OrderedPredictions,
    Packed,
    PaddingMonitor,
    PreferenceDataModule,
    QuestionAnsweringDataModule,
)
from lightning_text_buckets.models.dropout import remove_dropout
from tests.models.cases import TASKS, make_data, make_model
from tests.models.pretrained import save_tiny
from tests.models.test_output_layer import small_chunks
from tests.ranks import make_trainer
from tests.toys import prompted, sentences

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

DEVICE = "cuda"
POLICIES = {
    "padded": MaxTokens(128),
    "packed": Packed(128),
    "static": Packed(128, width=64, static_shapes=True),
    "tight": Packed(128, width="tight"),
    "shared": Packed(128, width=64, share_prefixes=True),
}
CASES = [
    *((task, "ours", policy) for task in TASKS for policy in ("padded", "tight")),
    *(
        (task, "bert", policy)
        for task in ("classes", "tags", "questions", "embedding")
        for policy in ("padded", "static")
    ),
    *(("causal", "llama", policy) for policy in POLICIES),
    *((task, "llama", policy) for task in ("dpo", "reward") for policy in ("padded", "shared")),
    ("classes", "convbert", "padded"),
    ("classes", "gpt2", "packed"),
    ("seq2seq", "bart", "padded"),
    ("seq2seq", "t5", "tight"),
    ("causal", "ours", "shared"),
    ("causal", "gpt2", "packed"),
    ("causal", "gemma2", "padded"),
    ("causal", "mistral", "shared"),
    ("lora", "llama", "shared"),
]
WIDE_HEADS = {"hidden_size": 64}  # which FlexAttention and the flash kernel need


def job(task, family, policy):
    """A model with no dropout, and its data. Plain descent keeps a rounding error small, which Adam would not."""
    options, rows = {"optimizer": partial(torch.optim.SGD, lr=0.01)}, sentences(24)
    if task == "questions":
        rows = [{"question": "w1", "context": f"{text} w3", "answers": "w3"} for text in rows]
        data = QuestionAnsweringDataModule(*[rows] * 4, tokenizer=save_tiny(family), batching=policy)
    elif task == "embedding":
        rows = [{"anchor": text, "positive": f"w1 w{row}", "negatives": ["w2", "w3"]} for row, text in enumerate(rows)]
        data = EmbeddingDataModule(rows, rows, tokenizer=save_tiny(family), batching=policy, batch_size=8)
    elif task in ("dpo", "reward"):
        rows = [{"prompt": text, "chosen": " w1 w2", "rejected": " w3"} for text in rows]
        data = PreferenceDataModule(rows, rows, tokenizer=save_tiny(family, causal=True), batching=policy)
        options["objective"] = task
    else:
        options |= {"lora": True} if task == "lora" else {}
        task = task.replace("lora", "causal")
        options |= {"max_new_tokens": 3} if task in ("causal", "seq2seq") else {}
        data = make_data(task, family, batching=policy, weight="weight")
    remove_dropout(model := make_model(task, family, data, **options))
    return model, data


def train(task, family, policy, **options):
    """What an epoch adds to the weights, the validation's metrics, and the predictions."""
    (model, data), gatherer = job(task, family, POLICIES[policy]), OrderedPredictions()
    before = parameters_to_vector(model.parameters()).detach()
    trainer = make_trainer(max_epochs=1, gradient_clip_val=1.0, callbacks=[gatherer], **options)
    with small_chunks():
        trainer.fit(model, data)
    metrics = {name: value.item() for name, value in trainer.callback_metrics.items() if name.startswith("val/")}
    if data.has_split("predict"):
        trainer.predict(model, data)
    return parameters_to_vector(model.cpu().parameters()).detach() - before, metrics, gatherer.predictions


def relative_error(found, expected):
    return float((found - expected).norm() / expected.norm())


@pytest.mark.parametrize(("task", "family", "policy"), CASES)
def test_an_epoch_is_that_of_a_cpu(task, family, policy):
    update, metrics, predictions = train(task, family, policy)
    found = train(task, family, policy, accelerator=DEVICE)
    assert relative_error(found[0], update) < 0.01
    assert found[1:] == (pytest.approx(metrics, rel=1e-3, abs=1e-5), predictions)
    for precision in "16-mixed", "bf16-mixed", "bf16-true":
        _, rounded, _ = train(task, family, policy, accelerator=DEVICE, precision=precision)
        assert rounded["val/loss"] == pytest.approx(metrics["val/loss"], rel=0.1), precision


class WarnsOfWaits(pl.Callback):
    """Has CUDA warn of each wait in the third epoch, by when the packing check has met long rows."""

    def on_train_batch_end(self, trainer, *_):
        is_watched = 2 * trainer.num_training_batches < trainer.global_step < 3 * trainer.num_training_batches
        torch.cuda.set_sync_debug_mode("warn" if is_watched else "default")
        if is_watched:
            torch.ones((), device=DEVICE).item()  # shows that a wait would be seen


@pytest.mark.parametrize(("task", "family", "policy"), CASES)
def test_none_of_our_code_waits_for_the_device(task, family, policy):
    trainer = make_trainer(
        accelerator=DEVICE,
        precision="bf16-mixed",
        max_epochs=3,
        limit_val_batches=0,
        gradient_clip_val=1.0,
        enable_progress_bar=True,
        callbacks=[WarnsOfWaits(), PaddingMonitor()],
    )
    with small_chunks(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(*job(task, family, POLICIES[policy]))
    waits = {(each.filename, each.lineno) for each in caught if "synchronizing" in str(each.message)}
    assert __file__ in dict(waits)
    assert not [wait for wait in waits if Path(lightning_text_buckets.__file__).parent in Path(wait[0]).parents]


def gradient(model, data, dtype):
    model.to(DEVICE).eval().zero_grad()
    for batch in data.train_dataloader():
        with torch.autocast(DEVICE, dtype, enabled=dtype is not torch.float32):
            loss = model.summed_loss(batch.to(DEVICE))
        loss.backward()
    return parameters_to_vector(each.grad for each in model.parameters() if each.grad is not None)


def soft_model(task, family, data, **options):
    """Large weights make attention so sharp that half precision would choose other keys."""
    model = make_model(task, family, data, **options)
    for weights in model.parameters():
        weights.data *= 0.2 if weights.ndim > 1 else 1
    return model


@pytest.mark.parametrize("kernel", ["sdpa", "flex_attention"])
@pytest.mark.parametrize(("family", "repeats"), [("llama", 1), ("llama", 150), ("mistral", 1)])
def test_shared_prefixes_have_the_gradient_of_separate_rows(family, repeats, kernel):
    rows = [row | {"completion": row["completion"] * repeats} for row in prompted(24)]
    load = partial(CausalLMDataModule, rows, tokenizer=save_tiny(family, causal=True, **WIDE_HEADS))
    alone, shared = load(batching=FixedSize(1)), load(batching=Packed(1024, width=512, share_prefixes=True))
    expected = gradient(soft_model("causal", family, alone), alone, torch.float32)
    model = soft_model("causal", family, shared, attn_implementation=kernel)
    assert relative_error(gradient(model, shared, torch.float32), expected) < 1e-5
    assert relative_error(gradient(model, shared, torch.bfloat16), expected) < 0.03


@pytest.mark.parametrize(("task", "family"), [("causal", "llama"), ("classes", "bert")])
def test_flex_attention_keeps_packed_rows_apart(task, family):
    load = partial(make_data, task, family, 60, config=WIDE_HEADS)
    alone, packed = load(batching=FixedSize(1)), load(batching=Packed(512, width=256))
    expected = gradient(soft_model(task, family, alone), alone, torch.float32)
    model = soft_model(task, family, packed, attn_implementation="flex_attention")
    assert relative_error(gradient(model, packed, torch.float32), expected) < 1e-5


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_loss_in_chunks_has_the_gradient_of_whole_logits(dtype):
    data = make_data("causal", "gemma2")
    model = soft_model("causal", "gemma2", data)
    expected = gradient(model, data, torch.float32)
    with small_chunks():
        assert relative_error(gradient(model, data, dtype), expected) < max(1e-5, 8 * torch.finfo(dtype).eps)
