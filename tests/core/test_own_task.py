"""Tasks as a user writes them, with exported names alone."""

import inspect
import pickle
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from pytorch_lightning.loggers import CSVLogger

from lightning_text_buckets import (
    IGNORED_LABEL,
    ExampleTable,
    Field,
    FixedSize,
    MaxTokens,
    Mix,
    Packed,
    PerToken,
    Task,
    TextDataModule,
    Tokens,
)
from lightning_text_buckets.datamodules.options import SharedOptions
from tests.ranks import make_trainer, on_ranks
from tests.releases.cases import OneWeight
from tests.toys import labelled, pairs

ROWS = labelled(24)


@dataclass(frozen=True)
class Hiding(Task):
    """Hides each token by chance, and learns those."""

    share: float = 0.5

    def encode(self, block, context):
        fields = context.tokenize(block)
        return ExampleTable(fields, np.ceil(self.share * fields["text"].lengths).astype(int), {}, block.locate)

    def inputs(self, context):
        return {"input_ids": context.tokens("text"), "labels": PerToken("text", "labels", pad=IGNORED_LABEL)}

    def augment(self, row, rng, context):
        ids = row["input_ids"]
        hidden = rng.random(len(ids)) < self.share
        return {"input_ids": np.where(hidden, 0, ids), "labels": np.where(hidden, ids, IGNORED_LABEL)}


@dataclass(frozen=True)
class BothSides(Task):
    """Two fields, each with labels, and a number for each token that the model does not get."""

    shift: int = 0

    @property
    def token_fields(self):
        return {"chosen": Field("source"), "rejected": Field("target")}

    def encode(self, block, context):
        fields = {
            name: each.with_values(labels=each.ids.astype(int) + self.shift, half=each.ids / 2)
            for name, each in context.tokenize(block).items()
        }
        return ExampleTable(fields, fields["rejected"].lengths, {}, block.locate)

    def inputs(self, context):
        labels = {f"{name}_labels": PerToken(name, "labels", pad=IGNORED_LABEL) for name in self.token_fields}
        return context.text_inputs() | labels | {"references": PerToken("rejected", "half", to_model=False)}


def vocabulary():
    return TextDataModule(Hiding(), ROWS).tokenizers["text"]


def labels_of(batch):
    labels = batch.unpack(batch["labels"])
    rows = zip(batch.indices.tolist(), labels.tolist(), batch.lengths["text"].tolist(), strict=False)
    found = {number: row[:length] for number, row, length in rows}
    assert batch.num_targets == sum(label != IGNORED_LABEL for row in found.values() for label in row)
    return found


def two_epochs(train=ROWS, **options):
    loader = TextDataModule(Hiding(), train, tokenizer=vocabulary(), **options).train_dataloader()
    return [{row: labels for batch in loader for row, labels in labels_of(batch).items()} for _ in range(2)]


@pytest.mark.parametrize(
    "options",
    [
        {"batching": MaxTokens(64)},
        {"batching": Packed(64)},
        {"batching": Packed(128, width=64, static_shapes=True)},
        {"streaming": True, "buffer_size": 7, "batching": Packed(64, width=None)},
        {"train": Mix({"a": ROWS[:12], "b": ROWS[12:]}, weights=[1, 1])},
    ],
)
def test_a_row_is_augmented_by_seed_epoch_and_row_alone(options):
    assert two_epochs(**options) == two_epochs(batching=FixedSize(1))


def test_each_epoch_and_each_seed_augments_anew_and_validation_is_left_alone():
    first, second = two_epochs()
    assert first != second
    assert first != two_epochs(seed=1)[0]
    loader = TextDataModule(Hiding(), ROWS, ROWS).val_dataloader()
    assert all((batch["labels"] == IGNORED_LABEL).all() for batch in loader)


class Recorder(OneWeight):
    def __init__(self):
        super().__init__()
        self.seen = {}

    def training_step(self, batch, batch_idx):
        self.seen |= {(self.current_epoch, row): labels for row, labels in labels_of(batch).items()}
        return super().training_step(batch, batch_idx)


def fit(checkpoint, limits, task=None):
    model, trainer = Recorder(), make_trainer(**limits)
    data = TextDataModule(task or Hiding(), ROWS, batching=MaxTokens(40))
    trainer.fit(model, data, ckpt_path=checkpoint, weights_only=True)
    trainer.save_checkpoint("a.ckpt", weights_only=False)
    return model.seen


@pytest.mark.ranks
def test_a_run_that_resumes_on_other_ranks_augments_as_an_unbroken_one():
    first, second = on_ranks(2, fit, None, {"max_steps": 2})
    expected = {(epoch, row): labels for epoch, rows in enumerate(two_epochs()) for row, labels in rows.items()}
    assert first | second | fit("a.ckpt", {"max_epochs": 2}) == expected


def test_a_resume_names_the_option_that_changed():
    fit(None, {"max_steps": 1})
    with pytest.raises(ValueError, match=r"share \(it was 0.5, and is now 0.2\)"):
        fit("a.ckpt", {"max_steps": 2}, Hiding(0.2))


def test_augment_cannot_change_a_length():
    class Cutting(Hiding):
        def augment(self, row, rng, context):
            return {"input_ids": row["input_ids"][:1]}

    with pytest.raises(ValueError, match="neither keys nor lengths"):
        list(TextDataModule(Cutting(), ROWS).train_dataloader())


@pytest.mark.parametrize("batching", [MaxTokens(64), Packed(64)])
def test_each_field_has_its_own_labels_and_no_key_is_reserved(batching):
    rows = [row | {"weight": number % 3 + 1} for number, row in enumerate(pairs(9))]
    for shift in 0, 1:  # the second must not be served what the first has cached
        loader = TextDataModule(BothSides(shift), rows, batching=batching, weight="weight").train_dataloader()
        for batch in pickle.loads(pickle.dumps(loader)):
            for ids, labels in ("input_ids", "chosen_labels"), ("rejected_ids", "rejected_labels"):
                real = batch[labels] != IGNORED_LABEL
                assert real.sum() == batch.lengths[labels.removesuffix("_labels")].sum()
                assert torch.equal(batch[labels][real], batch[ids][real] + shift)
            assert "references" not in batch
            assert torch.equal(batch.side["references"][real], batch["rejected_ids"][real] / 2)
            assert batch.weighted_sum(torch.ones(real.shape), "rejected_labels") == batch.total_weight


def test_an_edited_method_is_not_served_what_the_old_one_cached():
    class Edited(Hiding):
        def encode(self, block, context):
            return ExampleTable(context.tokenize(block), np.full(len(block), 1), {}, block.locate)

    before = Edited

    class Edited(Hiding):
        def encode(self, block, context):
            return ExampleTable(context.tokenize(block), np.full(len(block), 2), {}, block.locate)

    for task, targets in (before, 1), (Edited, 2):
        batch = next(iter(TextDataModule(task(), ROWS, ROWS).val_dataloader()))
        assert batch.num_targets == targets * batch.num_rows


def test_an_edited_function_that_a_method_calls_is_noticed():
    source = """
import numpy as np
from lightning_text_buckets import ExampleTable, Task
MOST = {}
def count(block):
    return np.full(len(block), min(MOST, {}))
class Own(Task):
    def encode(self, block, context):
        return ExampleTable(context.tokenize(block), count(block), {{}}, block.locate)
"""
    for most, other in (1, 2), (9, 2), (9, 3):
        (path := Path(f"task_{most}_{other}.py").resolve()).write_text(source.format(most, other))
        exec(compile(path.read_text(), path, "exec"), names := {"__name__": "own"})
        batch = next(iter(TextDataModule(names["Own"](), ROWS, ROWS).val_dataloader()))
        assert batch.num_targets == min(most, other) * batch.num_rows


def test_an_option_that_the_cache_could_not_know_is_refused():
    class Unlisted(Hiding):
        def __init__(self, column):
            self.column = column

    with pytest.raises(ValueError, match=r"\['column'\], which are no fields"):
        TextDataModule(Unlisted("text"))
    with pytest.raises(ValueError, match=r"Hiding.share is a function"):
        TextDataModule(Hiding(lambda: 0.5))


def test_two_fields_cannot_share_a_key():
    class Clashing(BothSides):
        def inputs(self, context):
            return {"a": Tokens("chosen", 0), "b": Tokens("rejected", 0)}

    with pytest.raises(ValueError, match=r"attention_mask.* twice"):
        TextDataModule(Clashing(), pairs(3)).train_dataloader()


class Counting(Hiding):
    def learn(self, blocks, tokenizers):
        return Counter(text for block in blocks for text in block.fields["text"][0].to_pylist())


def test_a_task_learns_from_the_rows_to_train_on_and_a_checkpoint_keeps_that():
    data, later = TextDataModule(Counting(), ROWS, val_fraction=0.25), TextDataModule(Counting())
    trained_on = Counter(ROWS[row]["text"] for batch in data.train_dataloader() for row in batch.indices)
    with pytest.raises(ValueError, match=r"Counting.learn takes a train split"):
        later.context()
    later.load_state_dict(data.state_dict())
    assert later.context().learned.facts == trained_on


class Data(TextDataModule):
    def __init__(self, task):
        super().__init__(task, ROWS)
        self.save_hyperparameters()


def test_a_task_is_logged_and_comes_back_with_weights_only():
    logger = CSVLogger(".")
    trainer = make_trainer(max_steps=1, logger=logger)
    trainer.fit(OneWeight(), Data(Hiding(0.3)))
    trainer.save_checkpoint("a.ckpt")
    assert yaml.safe_load(Path(logger.log_dir, "hparams.yaml").read_text()) == {"task": {"share": 0.3}}
    assert Data.load_from_checkpoint("a.ckpt", weights_only=True).text_task == Hiding(0.3)


def test_type_checkers_are_told_the_options_that_are_shared():
    parameters = inspect.signature(TextDataModule).parameters.values()
    assert SharedOptions.__annotations__ == {p.name: p.annotation for p in parameters if p.kind is p.KEYWORD_ONLY}
