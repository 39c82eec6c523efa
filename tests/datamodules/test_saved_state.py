"""What a DataModule takes from a checkpoint, and what it keeps of its own."""

import pytest

from lightning_text_buckets import ClassificationDataModule, Field, Seq2SeqDataModule, TokenIds
from tests.ranks import make_trainer
from tests.tasks.test_classification import with_labels
from tests.toys import Toy, labelled

LONG = [{"text": " ".join(["word"] * 40), "label": "a"}]


def restored(state, **options):
    data = ClassificationDataModule(**options)
    data.load_state_dict(state)
    return data


@pytest.mark.parametrize(
    ("options", "width"), [({}, 8), ({"max_length": 512}, 41), ({"max_length": {"text": 512}}, 41)]
)
def test_a_given_max_length_is_kept(options, width):
    data = restored(ClassificationDataModule(LONG, max_length=8).state_dict(), predict=LONG, **options)
    assert next(iter(data.predict_dataloader()))["input_ids"].shape == (1, width)


@pytest.mark.parametrize(("saved", "given"), [("multiclass", "multilabel"), ("regression", "multiclass")])
def test_a_given_task_is_never_replaced(saved, given):
    state = ClassificationDataModule(with_labels(1, 2), task=saved).state_dict()
    assert restored(state).task == saved
    with pytest.raises(ValueError, match=rf"have changed: the task \(pass task='{saved}'"):
        restored(state, task=given)


@pytest.mark.parametrize(("source", "expected"), [(Field(0), "b a"), (Field(0, reverse=False), "a b")])
def test_a_given_option_of_a_field_is_kept(source, expected):
    data = Seq2SeqDataModule(predict=[("a b",)], source=source)
    data.load_state_dict(Seq2SeqDataModule([("a b", "c")], source=Field(reverse=True)).state_dict())
    assert data.decode(next(iter(data.predict_dataloader()))["input_ids"][0]) == expected


def test_ids_of_another_size_are_still_refused():
    state = ClassificationDataModule(labelled(9), tokenizer=TokenIds(9, encode=lambda text: [1])).state_dict()
    with pytest.raises(ValueError, match="have changed: the tokenizer of text"):
        restored(state, tokenizer=TokenIds(10, encode=lambda text: [2]))


def test_predictions_go_through_what_a_subclass_overrides():
    class Shouting(Seq2SeqDataModule):
        def decode(self, ids):
            return super().decode(ids).upper()

    class Renamed(ClassificationDataModule):
        classes = property(lambda self: [f"class {name}" for name in super().classes])

    shouting = Shouting([("a b", "c")])
    assert shouting.read_prediction(shouting.tokenizers["target"].encode("a c")) == "A C"
    assert Renamed(labelled(3)).read_prediction(1) == "class b"


def test_a_checkpoint_is_validated_only_on_the_rows_that_it_held_out():
    rows, trainer = labelled(30), make_trainer(max_steps=1)
    trainer.fit(Toy(), ClassificationDataModule(rows, val_fraction=0.2, seed=3))
    trainer.save_checkpoint("a.ckpt")
    same = {"train": rows, "val_fraction": 0.2, "seed": 3}
    for change in {"seed": 0}, {"val_fraction": 0.4}, {"val_fraction": None, "fold": (0, 5)}, {"train": rows[::-1]}:
        with pytest.raises(ValueError, match=r"would be scored.*val_fraction=0.2 and seed=3"):
            make_trainer().validate(Toy(), ClassificationDataModule(**same | change), ckpt_path="a.ckpt")
    make_trainer().validate(Toy(), ClassificationDataModule(**same), ckpt_path="a.ckpt")
    # To train on, the DataModule may take the vocabulary and hold out other rows.
    make_trainer(max_steps=1).fit(Toy(), ClassificationDataModule.load_from_checkpoint("a.ckpt", **same | {"seed": 0}))
