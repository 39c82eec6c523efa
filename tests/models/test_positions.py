from pathlib import Path

import pytest
import torch

from lightning_text_buckets import (
    Buckets,
    ClassificationDataModule,
    FixedSize,
    MaxTokens,
    OrderedPredictions,
    Seq2SeqDataModule,
    models,
)
from tests.cli.running import classification, ltb
from tests.models.cases import make_data, make_model
from tests.models.pretrained import save_tiny, tiny_tokenizer
from tests.ranks import make_trainer
from tests.toys import labelled, pairs, write_csv

transformers = pytest.importorskip("transformers")


def words(tokens):
    """A text of this many tokens, with its end token."""
    return " ".join(["w1"] * (tokens - 1))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert", "gpt2", "llama", "xlnet", "bart"])
def test_a_rows_logits_are_those_that_it_has_alone(family, side):
    folder = save_tiny(family, head="abc", tokenizer=tiny_tokenizer(padding_side=side), pad_token_id=3)
    data = ClassificationDataModule(labelled(9), tokenizer=folder)
    (batch,) = data.train_dataloader()
    before = {key: value.clone() for key, value in batch.items()}
    net = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    rows = zip(batch["input_ids"], batch["attention_mask"], strict=True)
    alone = torch.cat([net(input_ids=ids[mask == 1][None]).logits for ids, mask in rows])
    torch.testing.assert_close(
        models.HuggingFaceModel.from_data(data, folder).eval()(**batch), alone, atol=1e-4, rtol=0
    )
    torch.testing.assert_close(batch.inputs, before)


@pytest.mark.parametrize("pad_id", [None, -1])
def test_a_model_with_no_pad_id_takes_the_datas(pad_id):
    folder = save_tiny("gpt2", head="abc", pad_token_id=pad_id)
    results = []
    for size in 1, 9:
        data = ClassificationDataModule(
            test=labelled(9), classes=list("abc"), tokenizer=folder, batching=FixedSize(size)
        )
        results += make_trainer().test(models.HuggingFaceModel(folder, num_classes=3), data, verbose=False)
    assert results[1] == pytest.approx(results[0], abs=1e-5)


@pytest.mark.parametrize(("family", "options"), [("bart", {}), ("bart", {"pad_token_id": 9}), ("mbart", {})])
def test_what_is_generated_for_a_row_does_not_depend_on_its_batch(family, options):
    folder = save_tiny(family, tokenizer=tiny_tokenizer(padding_side="left"), tie_word_embeddings=False, **options)
    results = []
    for batching in FixedSize(1), Buckets(1, batch_size=16, static_shapes=True):
        data = Seq2SeqDataModule(test=pairs(12), predict=pairs(12), tokenizer=folder, batching=batching)
        model, gatherer = models.HuggingFaceModel.from_data(data, folder, max_new_tokens=5), OrderedPredictions()
        generated = model.eval().predict_step(
            next(iter(Seq2SeqDataModule(pairs(1), tokenizer=folder).train_dataloader())), 0
        )
        model.net.generation_config.eos_token_id = int(generated[0, 1])  # so that rows end at different times
        trainer = make_trainer(callbacks=[gatherer], precision="64-true")
        trainer.predict(model, data)
        results.append((gatherer.predictions, trainer.test(model, data, verbose=False)[0]["test/loss"]))
    assert len({len(text.split()) for text in results[0][0]}) > 1
    assert results[1] == (results[0][0], pytest.approx(results[0][1]))


@pytest.mark.parametrize(("family", "limit"), [("bert", 12), ("roberta", 11), ("gpt2", 12), ("bart", 12)])
@pytest.mark.parametrize("split", ["train", "val"])
def test_a_row_beyond_the_positions_is_refused_before_training(family, limit, split):
    folder = save_tiny(family, head="abc", max_position_embeddings=12)

    def fit(tokens, trainer):
        rows = labelled(3, longest=5)
        long = write_csv("long.csv", [*rows, {"text": words(tokens), "label": "a"}])
        splits = {"train": rows, "val": rows, split: long}
        data = ClassificationDataModule(**splits, tokenizer=folder, batching=MaxTokens(64, width_multiple=8))
        trainer.fit(models.HuggingFaceModel.from_data(data, folder), data)

    fit(limit, make_trainer(max_epochs=1))  # though its padding is wider
    trainer = make_trainer(max_epochs=1, num_sanity_val_steps=0)
    with pytest.raises(ValueError, match=rf"long\.csv.*5: the text has {limit + 1} tokens.*max_length={limit} "):
        fit(limit + 1, trainer)
    assert trainer.global_step == 0


@pytest.mark.parametrize("field", ["source", "target"])
@pytest.mark.parametrize("streaming", [False, True])
def test_either_side_of_a_pair_is_refused_in_a_stream_too(field, streaming):
    folder = save_tiny("bart", max_position_embeddings=12)
    rows = [*pairs(3, longest=5), {"source": "w1", "target": "w1", field: words(13)}]
    data = Seq2SeqDataModule(write_csv("long.csv", rows), tokenizer=folder, streaming=streaming)
    with pytest.raises(ValueError, match=f"{'Row 4 ' if streaming else '5'}.*the {field} has 13 tokens.*max_length=12"):
        make_trainer(max_epochs=1).fit(models.HuggingFaceModel.from_data(data, folder), data)


def test_generation_stops_at_the_decoders_positions():
    folder = save_tiny("bart", max_position_embeddings=12)
    rows = [{"source": words(12), "target": words(12)}]
    data = Seq2SeqDataModule(test=rows, predict=rows, tokenizer=folder, batching=MaxTokens(64, width_multiple=8))
    model = models.HuggingFaceModel.from_data(data, folder)
    model.net.generation_config.suppress_tokens = [1]
    assert make_trainer().predict(model, data)[0].shape == (1, 13)
    make_trainer().test(model, data, verbose=False)


def test_a_model_that_can_compute_on_longer_rows_does():
    folder = save_tiny("llama", max_position_embeddings=12)
    data = ClassificationDataModule(labelled(9), tokenizer=folder)
    with pytest.warns(UserWarning, match="max_length=12"):
        make_trainer(max_steps=1).fit(models.HuggingFaceModel.from_data(data, folder), data)
    folder = save_tiny("t5", n_positions=12)
    data = Seq2SeqDataModule(pairs(9), tokenizer=folder)
    make_trainer(max_steps=1).fit(models.HuggingFaceModel.from_data(data, folder), data)


def test_the_command_refuses_a_long_test_row_before_it_trains():
    folder = save_tiny("bert", max_position_embeddings=32)
    overrides = classification()
    write_csv("test.csv", [{"text": words(40), "label": "a"}])
    with pytest.raises(SystemExit, match=r"test\.csv, line 2"):
        ltb("train", *overrides, "model=huggingface", f"model.name={folder}", "trainer=cpu", "hydra.run.dir=run")
    assert not Path("run/last.ckpt").exists()


@pytest.mark.parametrize(("task", "family"), [("classes", "fnet"), ("tags", "convbert")])
def test_a_network_that_sees_its_padding_gets_none(task, family):
    save_tiny(family)
    static, tokenizer = Buckets(1, batch_size=12, static_shapes=True), tiny_tokenizer(padding_side="left")
    data = make_data(task, count=9, tokenizer=tokenizer, batching=static)
    model, (batch,) = make_model(task, family, data).eval(), data.train_dataloader()
    for ids, mask, logits in zip(batch["input_ids"][:9], batch["attention_mask"], model(**batch), strict=False):
        alone = model.net(input_ids=ids[mask == 1][None]).logits[0]
        torch.testing.assert_close(logits[mask == 1] if task == "tags" else logits, alone)
