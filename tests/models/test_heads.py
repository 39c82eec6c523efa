import shutil

import pytest
import torch
from torch.nn import functional as F

from lightning_text_buckets import ClassificationDataModule, OrderedPredictions, models
from tests.models.cases import TASKS, make_model
from tests.models.pretrained import save_tiny
from tests.ranks import make_trainer
from tests.toys import labelled, sentences

transformers = pytest.importorskip("transformers")

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
HEAD = ["no", "maybe", "yes"]


def data_with(classes, folder, **options):
    rows = [{"text": text, "label": classes[row % len(classes)]} for row, text in enumerate(sentences(12))]
    return ClassificationDataModule(rows, test=rows, predict=rows, classes=classes, tokenizer=folder, **options)


def logits(model, data):
    return model.eval()(**next(iter(data.predict_dataloader())))


def pretrained_logits(folder, data):
    net = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    return net(**next(iter(data.predict_dataloader()))).logits


@pytest.mark.network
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
    ("head", "classes", "order", "head_classes"),
    [
        (["us", "US", "it"], ["it", "US", "us"], [2, 1, 0], None),
        (["LABEL_0", "LABEL_1"], ["LABEL_1", "LABEL_0"], [1, 0], None),
        (["LABEL_0", "LABEL_1"], ["0", "1"], [0, 1], None),
        (["LABEL_0", "LABEL_1"], ["spam", "ham"], [0, 1], ["spam", "ham"]),
        (["POSITIVE", "NEGATIVE"], ["neg", "pos"], [1, 0], ["pos", "neg"]),
        (HEAD, ["unsure", "yes", "no"], [1, 2, 0], ["no", "unsure", "yes"]),
        (["1", "2", "3"], ["0", "1", "2"], [0, 1, 2], [0, 1, 2]),
        (["1", "2", "3"], ["3", "1", "2"], [2, 0, 1], None),
        (HEAD, ["yes", "no"], [2, 0], None),
    ],
)
def test_other_heads_keep_what_they_know_and_nothing_is_guessed(head, classes, order, head_classes):
    folder = save_tiny("bert", head=head)
    data = data_with(classes, folder)
    if head_classes:
        with pytest.raises(ValueError, match=r"head_classes=.*new_head=True"):
            models.HuggingFaceModel.from_data(data, folder)
        with pytest.raises(ValueError, match=r"head_classes=.*new_head=True"):
            make_trainer(max_steps=1).fit(models.HuggingFaceModel(folder), data)
        renewed = models.HuggingFaceModel.from_data(data, folder, new_head=True)
        assert renewed.net.classifier.weight.abs().max() < 0.2
    model = models.HuggingFaceModel.from_data(data, folder, head_classes=head_classes)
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


def test_rows_with_no_classes_are_predicted_as_the_models_own():
    folder = save_tiny("bert", head=HEAD)
    data = ClassificationDataModule(predict=[{"text": "w1"}], tokenizer=folder)
    (predicted,) = make_trainer().predict(models.HuggingFaceModel(folder, num_classes=3), data)
    assert torch.equal(predicted, pretrained_logits(folder, data).argmax(1))
    assert data.classes == HEAD


@pytest.mark.parametrize("classes", [["yes", "no"], ["a", "b"]])
def test_a_head_that_was_cut_or_replaced_is_not_scored_until_it_is_trained(classes):
    folder = save_tiny("bert", head=HEAD)
    data = data_with(classes, folder)
    model = models.HuggingFaceModel.from_data(data, folder)
    with pytest.raises(ValueError, match="Train it first"):
        make_trainer().test(model, data)
    make_trainer(max_steps=1).fit(model, data)
    assert make_trainer().test(model, data, verbose=False)


def accuracy(model, data):
    return make_trainer().test(model, data, verbose=False)[0]["test/accuracy"]


@pytest.mark.parametrize("family", ["ours", "bert"])
@pytest.mark.parametrize("task", ["classes", "tags"])
def test_a_loaded_model_is_scored_on_its_own_classes(task, family):
    module, folder = TASKS[task][0], save_tiny("bert")
    keys, names = (("text", "label"), "abc") if task == "classes" else (("words", "tags"), ["O", "B-X", "B-Y"])
    rows = [
        dict(zip(keys, (f"w{n} w{n}", name if task == "classes" else f"{name} {name}"), strict=True))
        for n, name in enumerate(names)
    ] * 2
    data, trainer = module(rows, test=rows, tokenizer=folder), make_trainer(max_epochs=25)
    model = make_model(task, family, data, lr=0.05)
    trainer.fit(model, data)
    trainer.save_checkpoint("model.ckpt")
    old = torch.load("model.ckpt")
    del old["ltb_model"]
    torch.save(old, "old.ckpt")
    lacking = [row for row in rows if "w0" not in row[keys[0]]]
    loaders = [
        lambda _: type(model).load_from_checkpoint("model.ckpt"),
        lambda _: type(model).load_from_checkpoint("old.ckpt"),
    ]
    if family != "ours":
        model.save_pretrained("model")
        loaders += [
            lambda data: type(model).from_data(data, "model"),
            lambda _: type(model)("model", task=model.objective.name),
        ]
    for load in loaders:
        for options in {"test": lacking}, {"test": rows, "classes": list(names)[::-1]}:
            new = module(tokenizer=folder, **options)
            assert accuracy(load(new), new) == 1
    assert accuracy(loaders[0](None), module(lacking, test=lacking, tokenizer=folder)) == 1

    other = [row | {keys[1]: row[keys[1]].replace(names[2], "B-Z")} for row in rows]
    data, loaded = module(other, test=other, tokenizer=folder), loaders[0](None)
    for run in "test", "fit":
        with pytest.raises(ValueError, match=r"B-Z.*reset_head"):
            getattr(make_trainer(max_steps=1), run)(loaded, data)
    loaded.reset_head(data.classes)
    make_trainer(max_epochs=25).fit(loaded, data)
    assert accuracy(loaded, data) == 1


def test_a_loaded_model_refuses_another_vocabulary_and_a_checkpoint_brings_its_own():
    rows, trainer = labelled(12), make_trainer(max_steps=1)
    data = ClassificationDataModule(rows, test=rows)
    trainer.fit(model := make_model("classes", "ours", data), data)
    trainer.save_checkpoint("model.ckpt")
    other = ClassificationDataModule([row | {"text": "w1"} for row in rows], test=rows)
    with pytest.raises(ValueError, match=r"vocabulary.*load_from_checkpoint"):
        accuracy(type(model).load_from_checkpoint("model.ckpt"), other)
    found = make_trainer().test(make_model("classes", "ours", other), other, ckpt_path="model.ckpt", verbose=False)
    assert found == make_trainer().test(model, data, verbose=False)


@pytest.mark.parametrize(
    ("labels", "classes", "positive"),
    [([0, 1], None, "1"), (["yes", "no"], ["yes", "no"], "yes"), (["match", "other"], ["other", "match"], "match")],
)
def test_a_head_of_one_logit_is_kept_for_two_classes(labels, classes, positive):
    folder = save_tiny("bert", head=["LABEL_0"])
    rows = [{"text": text, "label": labels[row % 2]} for row, text in enumerate(sentences(6))]
    texts, gatherer = [row["text"] for row in rows], OrderedPredictions(scores=True)

    def check(model, source, data):
        expected = torch.tensor([each["score"] for each in transformers.pipeline("text-classification", source)(texts)])
        true, trainer = (
            torch.tensor([str(row["label"]) == positive for row in rows]),
            make_trainer(callbacks=[gatherer]),
        )
        (found,) = trainer.test(model, data, verbose=False)
        assert found["test/loss"] == pytest.approx(F.binary_cross_entropy(expected, true.float()).item(), abs=1e-5)
        assert found["test/accuracy"] == pytest.approx(((expected > 0.5) == true).float().mean().item())
        trainer.predict(model, data)
        assert gatherer.scores[positive] == pytest.approx(expected.tolist(), abs=1e-5)

    data = ClassificationDataModule(rows, test=rows, predict=rows, classes=classes, tokenizer=folder)
    model, trainer = models.HuggingFaceModel.from_data(data, folder, lr=0.01), make_trainer(max_steps=1)
    check(model, folder, data)
    trainer.fit(model, data)
    trainer.save_checkpoint("model.ckpt")
    loaded = models.HuggingFaceModel.load_from_checkpoint("model.ckpt")
    loaded.save_pretrained("model")
    assert transformers.AutoConfig.from_pretrained("model").id2label == {0: positive}
    data = ClassificationDataModule(test=rows, predict=rows, tokenizer=folder)
    check(models.HuggingFaceModel.from_data(data, "model"), "model", data)
    check(loaded, "model", data)


def test_the_class_of_a_high_logit_is_not_guessed():
    folder = save_tiny("bert", head=["LABEL_0"])
    data = ClassificationDataModule([{"text": "w1", "label": name} for name in ("match", "other")], tokenizer=folder)
    with pytest.raises(ValueError, match=r"head_classes=.*\[negative, positive\]"):
        models.HuggingFaceModel.from_data(data, folder)
    model = models.HuggingFaceModel.from_data(data, folder, head_classes=["other", "match"])
    assert model.net.config.id2label == {0: "match"}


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


def test_bare_loaders_are_scored_with_the_models_classes_or_refused():
    folder = save_tiny("bert", head=HEAD)
    model = models.HuggingFaceModel.from_data(data := data_with(HEAD, folder), folder)
    expected = make_trainer().test(model, data, verbose=False)
    assert make_trainer().test(model, data.test_dataloader(), verbose=False) == expected
    for run in make_trainer().test, make_trainer(max_steps=1).fit:
        with pytest.raises(ValueError, match="datamodule="):
            run(model, data_with(HEAD[::-1], folder).test_dataloader())


@pytest.mark.parametrize(
    ("options", "error"),
    [({}, "would be random"), ({"head": HEAD, "problem_type": "multi_label_classification"}, "as task=")],
)
def test_a_download_that_is_not_for_the_task_is_not_scored(options, error):
    folder = save_tiny("bert", **options)
    data = ClassificationDataModule(test=[{"text": "w1", "label": "no"}], classes=HEAD, tokenizer=folder)
    with pytest.raises(ValueError, match=error):
        make_trainer().test(models.HuggingFaceModel.from_data(data, folder), data)
