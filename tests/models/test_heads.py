import shutil

import pytest
import torch

from lightning_text_buckets import ClassificationDataModule, models
from tests.models.pretrained import save_tiny
from tests.ranks import make_trainer
from tests.toys import sentences

transformers = pytest.importorskip("transformers")

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
HEAD = ["no", "maybe", "yes"]
pytestmark = pytest.mark.filterwarnings("error:The model's trained head", "error:The data lacks")


def data_with(classes, folder, **options):
    rows = [{"text": text, "label": classes[row % len(classes)]} for row, text in enumerate(sentences(12))]
    return ClassificationDataModule(rows, test=rows, predict=rows, classes=classes, tokenizer=folder, **options)


def logits(model, data):
    return model.eval()(**next(iter(data.predict_dataloader())))


def pretrained_logits(folder, data):
    net = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    return net(**next(iter(data.predict_dataloader()))).logits


def test_a_real_sentiment_model_is_right_in_either_order_and_only_with_its_tokenizer():
    moods = {"a lovely, warm film": "POSITIVE", "superb acting": "POSITIVE", "a dull, ugly mess": "NEGATIVE"}
    rows, classes = [{"text": text, "label": label} for text, label in moods.items()], ["POSITIVE", "NEGATIVE"]
    data = ClassificationDataModule(test=rows, classes=classes, tokenizer=SST2)
    (metrics,) = make_trainer().test(models.HuggingFaceModel.from_data(data, SST2), data, verbose=False)
    assert metrics["test/accuracy"] == 1
    for train in rows, None:
        with pytest.raises(ValueError, match="tokenizer="):
            models.HuggingFaceModel.from_data(ClassificationDataModule(train, test=rows, classes=classes), SST2)


@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert", "gpt2", "bart"])
@pytest.mark.parametrize("classes", [["yes", "no", "maybe"], ["YES", "No", "maybe"]])
def test_a_head_is_matched_by_name(family, classes):
    folder = save_tiny(family, head=HEAD, pad_token_id=0)
    data = data_with(classes, folder)
    model = models.HuggingFaceModel.from_data(data, folder)
    torch.testing.assert_close(logits(model, data), pretrained_logits(folder, data)[:, [2, 0, 1]])
    assert model.net.config.id2label == dict(enumerate(classes))


@pytest.mark.parametrize(
    ("head", "classes", "order", "warning"),
    [
        (["us", "US", "it"], ["it", "US", "us"], [2, 1, 0], None),
        (["LABEL_0", "LABEL_1"], ["LABEL_1", "LABEL_0"], [1, 0], None),
        (["LABEL_0", "LABEL_1"], ["0", "1"], [0, 1], None),
        (["LABEL_0", "LABEL_1"], ["spam", "ham"], [0, 1], "'spam' as 'LABEL_0'"),
        (HEAD, ["a", "b", "c"], [0, 1, 2], "'a' as 'no'.*classes="),
        (HEAD, ["unsure", "yes", "no"], [1, 2, 0], "takes 'unsure' as 'maybe'\\."),
        (["1", "2", "3"], ["0", "1", "2"], [0, 1, 2], "takes '0' as '1', '1' as '2', '2' as '3'"),
        (["0", "1", "2"], ["1", "2", "3"], [0, 1, 2], "takes '1' as '0'"),
        (["1", "2", "3"], ["3", "1", "2"], [2, 0, 1], None),
        (HEAD, ["yes", "no"], [2, 0], "lacks the model's classes \\['maybe'\\]"),
    ],
)
def test_other_heads_keep_what_they_know_and_warn_of_a_guess(head, classes, order, warning, recwarn):
    folder = save_tiny("bert", head=head)
    data = data_with(classes, folder)
    model = models.HuggingFaceModel.from_data(data, folder)
    if warning:
        with pytest.warns(UserWarning, match=warning):
            models.HuggingFaceModel.from_data(data, folder)
    else:
        assert not [each for each in recwarn if "classes=" in str(each.message)]
    torch.testing.assert_close(logits(model, data), pretrained_logits(folder, data)[:, order])
    trainer = make_trainer(max_steps=1)
    trainer.fit(model, data)
    trainer.save_checkpoint("model.ckpt")
    shutil.rmtree(folder)
    assert torch.equal(logits(models.HuggingFaceModel.load_from_checkpoint("model.ckpt"), data), logits(model, data))


@pytest.mark.parametrize(("head", "task"), [(None, "multiclass"), (None, "multilabel"), (HEAD, "multiclass")])
def test_a_new_head_is_named(head, task):
    folder = save_tiny("bert", head=head)
    model = models.HuggingFaceModel.from_data(data_with(["spam", "ham"], folder, task=task), folder)
    model.net.save_pretrained("saved")
    config = transformers.AutoConfig.from_pretrained("saved")
    assert (config.id2label, config.label2id) == ({0: "spam", 1: "ham"}, {"spam": 0, "ham": 1})


@pytest.mark.parametrize("run", ["test", "predict", "fit"])
def test_a_model_from_its_constructor_is_matched_once_by_the_trainer(run):
    folder = save_tiny("bert", head=HEAD)
    data, model = data_with(["yes", "no", "maybe"], folder), models.HuggingFaceModel(folder, num_classes=3, lr=0.0)
    for each in run, "fit", "test":
        getattr(make_trainer(max_steps=1), each)(model, data)
        torch.testing.assert_close(logits(model, data), pretrained_logits(folder, data)[:, [2, 0, 1]])
    with pytest.raises(ValueError, match="classes="):
        make_trainer().test(model, data_with(["no", "yes"], folder))


def test_rows_with_no_classes_are_predicted_as_the_models_own_numbers():
    folder = save_tiny("bert", head=HEAD)
    data = ClassificationDataModule(predict=[{"text": "w1"}], tokenizer=folder)
    (predicted,) = make_trainer().predict(models.HuggingFaceModel(folder, num_classes=3), data)
    assert torch.equal(predicted, pretrained_logits(folder, data).argmax(1))


@pytest.mark.parametrize("saved_by", ["this release", "the first release", "bare loaders"])
def test_a_checkpoints_head_is_not_reordered_again(saved_by):
    folder = save_tiny("bert", head=HEAD)
    data, trainer = data_with(["yes", "no", "maybe"], folder), make_trainer(max_steps=2, max_epochs=2)
    model = models.HuggingFaceModel(folder, num_classes=3)
    trainer.fit(model, data.train_dataloader() if saved_by == "bare loaders" else data)
    trainer.save_checkpoint("model.ckpt")
    checkpoint, expected = torch.load("model.ckpt"), logits(model, data)
    if saved_by == "the first release":  # which trained the head by position, and left its names
        config = checkpoint["hyper_parameters"]["architecture"]["model"] | {"id2label": dict(enumerate(HEAD))}
        checkpoint["hyper_parameters"]["architecture"] = {"model": config}
        torch.save(checkpoint, "model.ckpt")

    by_hand = models.HuggingFaceModel(folder, num_classes=3)
    by_hand.load_state_dict(checkpoint["state_dict"])
    for again, path in [
        (models.HuggingFaceModel.load_from_checkpoint("model.ckpt"), None),
        (models.HuggingFaceModel.from_data(data, folder), "model.ckpt"),
        (models.HuggingFaceModel(folder, num_classes=3), "model.ckpt"),
        (by_hand, None),
    ]:
        make_trainer().predict(again, data, ckpt_path=path)
        assert torch.equal(logits(again, data), expected)
