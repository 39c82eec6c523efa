"""Models come from sentence-transformers, and go back to it, with the same vectors."""

import json
from pathlib import Path

import numpy as np
import pytest

from lightning_text_buckets import EmbeddingDataModule, Predictor, Template
from tests.cli.running import ltb, metrics_in
from tests.models.pretrained import save_tiny
from tests.ranks import make_trainer
from tests.toys import pairs, sentences, write_csv

peer = pytest.importorskip("sentence_transformers")
modules = peer.sentence_transformer.modules

from lightning_text_buckets.models import HuggingFaceModel  # noqa: E402

TEXTS = sentences(9)
ROWS = [{"anchor": row["source"], "positive": row["target"]} for row in pairs(8)]


def save_peer(pooling="mean", further=(), include_prompt=True, **options):
    parts = [modules.Transformer(save_tiny("bert")), modules.Pooling(8, pooling, include_prompt), *further]
    peer.SentenceTransformer(modules=parts, **options).save("peer", create_model_card=False)
    return "peer"


def assert_same(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize(
    ("pooling", "normalize"),
    [("cls", True), (("max", "mean", "weightedmean"), False), (("lasttoken", "mean_sqrt_len_tokens"), True)],
)
def test_a_model_keeps_its_pooling_through_a_checkpoint_and_an_export(pooling, normalize):
    name = save_peer(pooling, [modules.Normalize()] * normalize)
    before = peer.SentenceTransformer(name).encode(TEXTS)
    assert_same(Predictor.from_checkpoint(name).predict(TEXTS), before)
    data, trainer = EmbeddingDataModule(ROWS, tokenizer=name), make_trainer(max_epochs=2)
    trainer.fit(model := HuggingFaceModel.from_data(data, name, lr=0.01), data)
    trainer.save_checkpoint("last.ckpt", weights_only=False)
    Path("export").mkdir()
    Path("export/notes.txt").write_text("mine")
    for _ in range(2):  # the second replaces the first
        model.save_pretrained("export")
    after = peer.SentenceTransformer("export").encode(TEXTS)
    assert np.abs(after - before).max() > 1e-3
    Path("peer/modules.json").unlink()
    for path in "last.ckpt", "export":
        assert_same(Predictor.from_checkpoint(path).predict(TEXTS), after)


@pytest.mark.parametrize(("family", "causal"), [("bert", False), ("llama", True)])
def test_a_plain_model_is_pooled_as_the_peer_pools_it_unless_told_otherwise(family, causal):
    name = save_tiny(family, causal=causal)
    data = EmbeddingDataModule(ROWS, tokenizer=name)
    ours = Predictor(HuggingFaceModel.from_data(data, name), data).predict(TEXTS)
    assert_same(ours, peer.SentenceTransformer(name).encode(TEXTS))
    HuggingFaceModel.from_data(data, name, pooling="max").save_pretrained("export")
    assert peer.SentenceTransformer("export")[1].pooling_mode == "max"
    assert HuggingFaceModel.from_data(data, "export", pooling="cls").objective.pooling == "cls"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"further": [modules.Dense(8, 4)]}, "'Dense'"),
        (lambda: {"include_prompt": False}, "include_prompt"),
        (lambda: {"truncate_dim": 4}, "truncate_dim"),
        (lambda: {"prompts": {"query": "w1 "}}, r"anchor=Template\('w1 {anchor}'\), with"),
        (lambda: {"prompts": {"any": "w1 "}, "default_prompt_name": "any"}, r"and positive=Template\('w1 {positive}"),
    ],
)
def test_what_would_give_other_vectors_is_refused_by_name(options, message):
    name = save_peer(**options())
    with pytest.raises(ValueError, match=message):
        HuggingFaceModel.from_data(EmbeddingDataModule(ROWS, tokenizer=name), name)


def test_adapters_and_their_merged_export_keep_the_prompts_and_the_longer_limit():
    pytest.importorskip("peft")
    name = save_peer("cls", prompts={"query": "w1 ", "other": "w2 "})
    limits = {"anchor": 8, "positive": 64, "negative": 8}
    data = EmbeddingDataModule(ROWS, anchor=Template("w3 {anchor}"), tokenizer=name, max_length=limits)
    model = HuggingFaceModel.from_data(data, name, lora=True, lr=0.01)
    make_trainer(max_epochs=2).fit(model, data)
    model.save_pretrained("merged")
    model.save_adapter("adapter")
    merged = peer.SentenceTransformer("merged")
    assert (merged.prompts["query"], merged.prompts["other"], merged.max_seq_length) == ("w3 ", "w2 ", 64)
    for path in "merged", "adapter":
        assert_same(Predictor.from_checkpoint(path, embed="positive").predict(TEXTS), merged.encode_document(TEXTS))
    assert_same(peer.SentenceTransformer("adapter").encode(TEXTS), merged.encode(TEXTS))


def test_the_commands_train_score_and_write_vectors():
    name, quiet = save_peer("cls", [modules.Normalize()]), ["trainer=cpu", "trainer.enable_progress_bar=false"]
    write_csv("pairs.csv", [row | {"negative": text} for row, text in zip(ROWS, TEXTS, strict=False)])
    files = [
        "data.train=pairs.csv",
        "data.test=pairs.csv",
        "data.anchor={template: 'w1 {anchor}'}",
        "data.batch_size=4",
    ]
    training = ["trainer.max_epochs=1", "model.lr=0.01", "+model.scale=10", "hydra.run.dir=run"]
    ltb("train", "data=embedding", f"model.name={name}", *files, *training, *quiet)
    exported = peer.SentenceTransformer("run/model")
    for source, side in ("ckpt_path=run/last.ckpt", "anchor"), ("model.name=run/model", "positive"):
        ltb("test", source, "data.test=pairs.csv", f"hydra.run.dir={side}", *quiet)
        for metric in "test/loss", "test/mrr":
            assert metrics_in(side)[metric] == pytest.approx(metrics_in("run")[metric], abs=1e-5)
        ltb("predict", source, "data.predict=pairs.csv", f"data.embed={side}", "output=vectors.jsonl", *quiet)
        vectors = [json.loads(line)["prediction"] for line in Path("vectors.jsonl").read_text().splitlines()]
        encode = exported.encode_query if side == "anchor" else exported.encode_document
        assert_same(vectors, encode([row[side] for row in ROWS]))
