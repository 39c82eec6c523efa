"""Once a run has settled, none of our code makes a training step wait for the device."""

import pytest
import pytorch_lightning as pl
import torch
from torch.nn import functional as F

from benchmarks.stand_ins import Waits, kernels_in_plain_torch
from lightning_text_buckets import (
    IGNORED_LABEL,
    Buckets,
    EmbeddingDataModule,
    FixedSize,
    MaxTokens,
    Packed,
    PaddingMonitor,
    PreferenceDataModule,
    QuestionAnsweringDataModule,
    models,
)
from lightning_text_buckets.loading.host import on_host
from tests.models.cases import make_data, make_model
from tests.models.pretrained import save_tiny
from tests.models.test_output_layer import small_chunks
from tests.ranks import make_trainer
from tests.toys import Toy, sentences

PADDED, PACKED, FLAT = MaxTokens(128), Packed(128, width=32, static_shapes=True), Packed(128, width=None)
FEW_POSITIONS = {"max_position_embeddings": 32}


class Counting(pl.Callback):
    """Counts from the end of one batch to that of another, in the third epoch, so the checks have met long rows."""

    def __init__(self):
        self.waits = Waits()

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 2 * trainer.num_training_batches + 1:
            self.waits.__enter__()
        elif trainer.global_step == 3 * trainer.num_training_batches:
            self.waits.__exit__(None, None, None)


def waits_in_fit(model, data):
    counting = Counting()
    options = {"enable_progress_bar": True, "limit_val_batches": 0, "gradient_clip_val": 1.0}
    trainer = make_trainer(
        max_epochs=3, callbacks=[counting, PaddingMonitor()], logger=pl.loggers.CSVLogger("."), **options
    )
    with small_chunks():
        trainer.fit(model, data)
    assert trainer.num_training_batches > 1
    assert not [
        line for line in counting.waits.lines if line.endswith("item") and "lightning_fabric" in line
    ]  # a logged value
    return counting.waits, trainer


@pytest.mark.parametrize(
    ("task", "family", "policy", "options"),
    [
        *((task, "ours", PACKED, {}) for task in ("classes", "tags", "seq2seq", "causal")),
        ("classes", "fnet", PADDED, {}),
        ("classes", "gpt2", PACKED, {}),
        ("tags", "bert", FLAT, {"config": FEW_POSITIONS}),
        ("classes", "bert", PACKED, {"attn_implementation": "flash_attention_2"}),
        ("seq2seq", "bart", PADDED, {}),
        ("seq2seq", "t5", PACKED, {}),
        ("causal", "mixtral", PADDED, {}),
        ("causal", "mistral", Packed(128, width=64, share_prefixes=True), {}),
    ],
)
def test_our_models_never_wait(task, family, policy, options):
    options = dict(options)
    data = make_data(task, family, 30, batching=policy, weight="weight", config=options.pop("config", None))
    with kernels_in_plain_torch():
        waits, trainer = waits_in_fit(make_model(task, family, data, **options), data)
    assert waits.ours == {}
    assert trainer.progress_bar_metrics["train/loss"] > 0


def test_the_progress_bar_has_the_loss_of_every_step():
    class Compares(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            pairs.append((trainer.progress_bar_metrics["train/loss"], trainer.callback_metrics["train/loss"].item()))

    pairs, data = [], make_data("classes", count=30, batching=FixedSize(8))
    make_trainer(max_epochs=1, limit_val_batches=0, callbacks=[Compares()]).fit(
        make_model("classes", "ours", data), data
    )
    assert [shown for shown, _ in pairs] == [logged for _, logged in pairs]
    assert len(set(pairs)) == 4


def test_a_reader_never_waits():
    rows = [{"question": "w1", "context": f"{text} w3", "answers": "w3"} for text in sentences(24)]
    data = QuestionAnsweringDataModule(rows, tokenizer=save_tiny("bert"), batching=PACKED)
    assert waits_in_fit(models.HuggingFaceModel.from_data(data, "./tiny-bert"), data)[0].ours == {}


@pytest.mark.parametrize("policy", [MaxTokens(64), Packed(64)])
def test_an_embedding_model_never_waits(policy):
    rows = [{"anchor": text, "positive": "w1", "negatives": ["w2", "w3"]} for text in sentences(24)]
    data = EmbeddingDataModule(rows, tokenizer=save_tiny("bert"), batching=policy, batch_size=4)
    assert waits_in_fit(models.HuggingFaceModel.from_data(data, "./tiny-bert"), data)[0].ours == {}


@pytest.mark.parametrize("objective", ["dpo", "reward"])
def test_a_model_of_preferences_never_waits(objective):
    rows = [{"prompt": text, "chosen": " w1 w2", "rejected": " w3"} for text in sentences(24)]
    data = PreferenceDataModule(rows, tokenizer=save_tiny("llama", causal=True), batching=PADDED)
    model = models.HuggingFaceModel.from_data(data, "./tiny-llama", objective=objective)
    assert waits_in_fit(model, data)[0].ours == {}


class Ordinary(Toy):
    def __init__(self, form):
        super().__init__()
        self.form = form

    def training_step(self, batch, _):
        logits, labels = self.head(self.embedding(batch["input_ids"]).mean(1)), batch["labels"]
        if self.form == "smoothed":
            loss = F.cross_entropy(logits, labels, label_smoothing=0.1)
        else:
            loss = F.cross_entropy(logits, labels, reduction="none").sum() / (labels != IGNORED_LABEL).sum()
        self.log("loss", loss, on_epoch=True)
        self.own_wait = bool(loss)
        return loss


@pytest.mark.parametrize("form", ["smoothed", "divided"])
@pytest.mark.parametrize("policy", [FixedSize(8), Buckets(2, max_tokens=128, static_shapes=True)])
def test_the_watcher_of_an_ordinary_step_adds_no_wait(form, policy):
    waits, trainer = waits_in_fit(Ordinary(form), make_data("classes", count=30, batching=policy))
    assert waits.ours == {}
    assert sum(count for line, count in waits.lines.items() if __file__ in line) == trainer.num_training_batches - 1


def test_a_batch_on_a_device_finds_its_labels_on_the_host_until_they_change():
    """Nothing can be read from the device "meta"."""
    (batch,) = make_data("causal").train_dataloader()
    batch["labels"][0] = IGNORED_LABEL  # as a transform may
    moved = batch.to("meta")
    assert len(moved.label_places().ids) == (batch["labels"] != IGNORED_LABEL).sum() < batch.num_targets
    assert torch.equal(torch.from_numpy(on_host(moved["input_ids"])), batch["input_ids"])
    moved["labels"][1] = IGNORED_LABEL
    batch["input_ids"][0] = 0
    for key in "labels", "input_ids":
        with pytest.raises(NotImplementedError, match="meta tensor"):
            on_host(moved[key])
