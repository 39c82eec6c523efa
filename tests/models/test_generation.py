import itertools
import json
from pathlib import Path

import pytest
import torch
from pytorch_lightning.plugins import HalfPrecision

from lightning_text_buckets import FixedSize, OrderedPredictions, Seq2SeqDataModule
from lightning_text_buckets.models.search import beam_search
from tests.models.cases import TASKS, make_data, make_model
from tests.models.pretrained import save_tiny
from tests.ranks import make_trainer

GENERATORS = [("seq2seq", "ours"), ("causal", "ours"), ("seq2seq", "t5"), ("causal", "gpt2"), ("causal", "llama")]


def texts(model, data):
    gatherer = OrderedPredictions()
    make_trainer(callbacks=[gatherer]).predict(model, data)
    return gatherer.predictions


def varied(model):
    for weights in model.parameters():
        if weights.ndim > 1:
            weights.data.normal_(std=0.4)
    return model.double().eval()


@pytest.mark.parametrize("length_penalty", [0.0, 1.0, 2.0])
def test_enough_beams_find_the_best_of_all_sequences(length_penalty):
    table = torch.randn(6, 6, 3, generator=torch.Generator().manual_seed(0)).log_softmax(2)  # by row and last token

    def score(row, ids):
        return sum(table[row, a, b] for a, b in zip([3, *ids], ids, strict=False)) / len(ids) ** length_penalty

    whole = itertools.product(range(3), repeat=4)
    sequences = {ids[: ids.index(0) + 1] if 0 in ids else ids for ids in whole}
    found = beam_search(
        lambda tokens, rows: (table[rows, tokens[:, 0]], rows),
        torch.full((6, 1), 3),
        torch.arange(6),
        end_ids=[0],
        max_new_tokens=4,
        num_beams=40,
        length_penalty=length_penalty,
        sharded=False,
    )
    for row, ids in enumerate(found.tolist()):
        best = max(score(row, each) for each in sequences)
        assert score(row, [token for token in ids if token != -100]) == pytest.approx(best)


@pytest.mark.parametrize(("task", "family"), GENERATORS)
def test_a_row_gets_the_text_that_it_gets_alone_with_any_beams(task, family):
    together, alone, found = make_data(task, family, 8), make_data(task, family, 8, batching=FixedSize(1)), []
    for beams in 1, 3:
        model = varied(make_model(task, family, together, max_new_tokens=6, num_beams=beams))
        found.append(texts(model, together))
        assert found[-1] == texts(model, alone)
    assert found[0] != found[1]


@pytest.mark.parametrize("family", ["ours", "gpt2"])
def test_one_beam_is_the_likeliest_token_each_time_whatever_the_models_own_settings(family):
    data = make_data("causal", family, 8, batching=FixedSize(1))
    model = varied(make_model("causal", family, data, max_new_tokens=5))
    if family != "ours":
        model.net.generation_config.update(min_length=50, no_repeat_ngram_size=1, do_sample=True, num_beams=2)
    for batch in data.predict_dataloader():
        ids, expected = batch["input_ids"], []
        while len(expected) < 5 and expected[-1:] != data.end_ids:
            expected.append(int(model(input_ids=ids, attention_mask=torch.ones_like(ids))[0, -1].argmax()))
            ids = torch.cat([ids, torch.tensor([expected[-1:]])], 1)
        assert [token for token in model.predict_step(batch, 0)[0].tolist() if token > 0] == [*filter(None, expected)]


@pytest.mark.parametrize(("task", "family"), [("seq2seq", "ours"), ("causal", "ours"), ("seq2seq", "t5")])
def test_a_higher_length_penalty_gives_longer_texts(task, family):
    data, words = make_data(task, family, 8), []
    for penalty in -5.0, 5.0:
        model = varied(make_model(task, family, data, max_new_tokens=3, num_beams=30, length_penalty=penalty))
        words.append(len(" ".join(texts(model, data)).split()))
    assert words[0] < words[1]


def test_a_models_min_length_holds_only_where_it_is_asked_for():
    data = make_data("seq2seq", "bart", 4, config={"forced_eos_token_id": 1})
    for generation, words in (None, 0), ({"min_new_tokens": 3, "suppress_tokens": [0, 2, 3]}, 3):
        model = make_model("seq2seq", "bart", data, generation=generation)
        model.net.final_logits_bias[0, 1] = 100  # the end token
        model.net.generation_config.min_length = 9
        assert {len(text.split()) for text in texts(model, data)} == {words}


def test_each_row_stops_where_the_models_positions_end():
    together = make_data("causal", "gpt2", 8, config={"n_positions": 14}, max_length=14)
    model = varied(make_model("causal", "gpt2", together, generation={"suppress_tokens": [0, 1, 2, 3]}))
    assert make_trainer().test(model, together, verbose=False)[0]["test/rows_at_limit"] == 8
    prompts = [row["source"] for row in together.given_splits()["predict"]]
    assert {len(f"{prompt} {text}".split()) for prompt, text in zip(prompts, texts(model, together), strict=True)} == {
        15
    }


@pytest.mark.parametrize(("task", "family"), GENERATORS[:4])
def test_the_default_length_follows_the_targets_and_is_kept(task, family):
    module, _, columns, _ = TASKS[task]
    short, long = ([{"source": "w1 ", "target": " ".join(["w2"] * words)}] for words in (3, 299))
    options = columns | ({} if family == "ours" else {"tokenizer": save_tiny(family, causal=task == "causal")})
    assert make_model(task, family, module(short, **options)).generation_limit == 4 + 64
    data, trainer = module(long, **options), make_trainer(max_steps=1)
    model = make_model(task, family, data)
    trainer.fit(model, data)
    trainer.save_checkpoint("model.ckpt")
    loaded = type(model).load_from_checkpoint("model.ckpt")
    assert model.generation_limit == loaded.generation_limit == 450
    if family != "ours":
        loaded.save_pretrained("model")
        assert json.loads(Path("model/generation_config.json").read_text())["max_new_tokens"] == 450

    checkpoint = torch.load("model.ckpt")
    del checkpoint["ltb_model"]
    checkpoint["hyper_parameters"]["max_new_tokens"] = 200  # as the releases had it
    model.on_load_checkpoint(checkpoint)
    assert model.generation_limit == 200


def test_the_default_length_holds_a_streams_targets_and_long_references():
    short, long = ([{"source": "w1", "target": " w2" * words}] for words in (3, 99))
    folder = save_tiny("t5")
    stream = Seq2SeqDataModule(short, streaming=True, tokenizer=folder, max_length=300)
    assert make_model("seq2seq", "t5", stream).generation_limit == 450
    data = Seq2SeqDataModule(short, test=long, tokenizer=folder, max_length=8)
    model = make_model("seq2seq", "t5", data, generation={"suppress_tokens": [i for i in range(44) if i != 6]})
    (found,) = make_trainer().test(model, data, verbose=False)
    assert found["test/rouge1"] == pytest.approx(2 * 99 / (99 + 164))


@pytest.mark.parametrize(("task", "family"), [*GENERATORS[:4], ("seq2seq", "bart")])
def test_rows_that_are_cut_off_are_counted(task, family, caplog):
    rows = [{"source": f"w{n}", "target": " w9" * words} for n, words in enumerate([1, 2, 6, 7, 8])]
    module, _, columns, _ = TASKS[task]
    if family != "ours":
        config = {"forced_eos_token_id": 1} if family == "bart" else {}
        columns = columns | {"tokenizer": save_tiny(family, causal=task == "causal", **config)}
    data = module(rows, test=rows, predict=rows, **columns)
    model = make_model(task, family, data, max_new_tokens=3)
    end = data.tokenizers["text" if task == "causal" else "target"].eos_id
    start = [end] if task == "seq2seq" and family != "ours" else []
    written = [[5, end, 0], [5, 5, end], [5, 5, end if family == "bart" else 5], [end, 0, 0], [end, 0, 0]]
    model.generate_for = lambda batch: torch.tensor([start + ids for ids in written])
    expected = 2 if family == "bart" else 1  # BART ends its last place by force
    assert make_trainer().test(model, data, verbose=False)[0]["test/rows_at_limit"] == expected
    texts(model, data)
    assert f"{expected} predictions were cut off" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_beams": 0}, "num_beams"),
        ({"text_metrics": "bleu"}, "text_metrics must be a list"),
        ({"generation": {"beams": 2}}, "'beams', which is no option"),
        ({"generation": {"num_return_sequences": 2}}, "each row gets one text"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        make_model("seq2seq", "t5", make_data("seq2seq", "t5"), **options)


def test_bfloat16_neither_ends_a_text_at_256_tokens_nor_merges_positions():
    data = make_data("causal", count=1)
    model = make_model("causal", "ours", data, end_ids=[], max_new_tokens=260, width=8, layers=1, dropout=0.0)
    precision = HalfPrecision("bf16-true")
    precision.convert_module(model)
    with precision.forward_context():
        assert model.generate_for(next(iter(data.predict_dataloader()))).shape == (1, 260)
        vectors = model.embedding(torch.zeros(1000, dtype=torch.long), torch.arange(1000))
    assert len(vectors.unique(dim=0)) == 1000
