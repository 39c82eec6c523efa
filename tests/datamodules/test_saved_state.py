"""What a DataModule takes from a checkpoint, and what it keeps of its own."""

import pytest

from lightning_text_buckets import ClassificationDataModule, Field, Seq2SeqDataModule, TokenIds
from tests.tasks.test_classification import with_labels
from tests.toys import labelled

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
