"""What becomes of a row over the limit: windows, a cut that was asked for, or an error."""

import json
import math
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from lightning_text_buckets import (
    CausalLMDataModule,
    ClassificationDataModule,
    CorpusError,
    MaxTokens,
    Mix,
    OrderedPredictions,
    Packed,
    Predictor,
    Seq2SeqDataModule,
    Template,
    TokenIds,
    models,
)
from tests.cli.running import ltb
from tests.models.pretrained import save_tiny, tiny_tokenizer
from tests.ranks import make_trainer, on_ranks
from tests.releases.cases import OneWeight
from tests.toys import labelled, pairs, sentences, write_csv


def words(count):
    return " ".join(f"w{word % 40}" for word in range(count))


def of_words(*counts):
    return [{"text": words(count), "label": "ab"[row % 2]} for row, count in enumerate(counts)]


def rows_of(batch, key="input_ids"):
    rows = zip(batch.unpack(batch[key]).tolist(), batch.lengths["text"].tolist()[: batch.num_rows], strict=False)
    return [row[:length] for row, length in rows]


# Limits.


@pytest.mark.parametrize(
    ("own", "options", "expected"),
    [
        (9000, {}, 9000),
        (None, {}, 4096),
        (9000, {"overlong": "split"}, 4096),
        (77, {"overlong": "split"}, 77),
        (77, {"batching": MaxTokens(60, width_multiple=8)}, 56),
        (77, {"batching": Packed(128, width=32)}, 32),
        (77, {"eval_batching": MaxTokens(20)}, 20),
        (77, {"max_length": 100, "batching": MaxTokens(60)}, 100),
    ],
)
def test_a_limit_that_nobody_set(own, options, expected):
    tiny_tokenizer(**{"model_max_length": own} if own else {}).save_pretrained("tokenizer")
    for _ in "read", "cached":
        data = ClassificationDataModule(of_words(2, 3), tokenizer="./tokenizer", **options)
        assert data.context().limits.max_length == {"text": expected}


def test_the_default_budget_holds_a_long_row_and_a_stream_does_not_take_the_far_limit_for_it():
    options = {"tokenizer": tiny_tokenizer(model_max_length=131_072), "classes": ["a", "b"]}
    for streaming in False, True:
        batches = list(
            ClassificationDataModule(of_words(5000, 3000, 9), streaming=streaming, **options).train_dataloader()
        )
        assert max(batch["input_ids"].numel() for batch in batches) == 5001


@pytest.mark.parametrize("split", ["train", "val", "test", "predict", "stream"])
@pytest.mark.parametrize("options", [{}, {"max_length": 10, "overlong": "error"}])
def test_a_long_row_is_an_error_in_every_split(split, options):
    path = write_csv("rows.csv", of_words(9, 29, 9))
    given = {"train": path, "streaming": True} if split == "stream" else {split: path}
    tokenizer = tiny_tokenizer(model_max_length=10)
    data = ClassificationDataModule(**given, **options, tokenizer=tokenizer, classes=["a", "b"])
    with pytest.raises(
        CorpusError, match=r"rows.csv.* has 30 tokens, over max_length=10.*lose 20 tokens, 40%.*'split'"
    ):
        list(getattr(data, f"{split.replace('stream', 'train')}_dataloader")())


def test_a_limit_for_one_field_allows_no_cut_in_another():
    rows, tokenizer = [(words(30), words(30))], tiny_tokenizer(model_max_length=10)
    with pytest.raises(CorpusError, match="the target has 31 tokens"):
        Seq2SeqDataModule(rows, tokenizer=tokenizer, max_length={"source": 8}).setup()


@pytest.mark.parametrize(
    ("module", "options", "message"),
    [
        (Seq2SeqDataModule, {"overlong": "split"}, "Seq2SeqTask cannot split"),
        (ClassificationDataModule, {"overlap": 4}, "needs overlong='split'"),
        (ClassificationDataModule, {"overlong": "split", "overlap": 8, "max_length": 8}, "less than max_length"),
        (ClassificationDataModule, {"overlong": "split", "overlap": -1}, "overlap"),
    ],
)
def test_options_that_do_not_fit_are_named(module, options, message):
    with pytest.raises(ValueError, match=message):
        module(**options)


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(("overlong", "lost"), [(None, 20), ("drop", 30)])
def test_a_cut_is_counted_in_tokens(caplog, overlong, lost, streaming):
    options = {"tokenizer": tiny_tokenizer(), "classes": ["a", "b"], "streaming": streaming, "buffer_size": 2}
    data = ClassificationDataModule(of_words(9, 29, 9), max_length=10, overlong=overlong, **options)
    make_trainer(max_epochs=2).fit(OneWeight(), data)
    assert f"{lost} tokens of the text lost" in caplog.text
    assert data.tokens_lost() == {"train": lost}


def test_the_command_writes_the_tokens_lost():
    path = write_csv("rows.csv", of_words(9, 29, 9))
    given = [f"data.{split}={path}" for split in ("train", "val", "test")]
    ltb(
        "train",
        "data=classification",
        *given,
        "data.max_length=10",
        "trainer.max_epochs=1",
        "model.lr=0.01",
        "hydra.run.dir=run",
    )
    metrics = json.loads(Path("run/metrics.json").read_text())
    assert [metrics[f"{split}/tokens_lost"] for split in ("train", "val", "test")] == [20] * 3


@pytest.mark.parametrize("options", [{}, {"overlong": "truncate"}, {"overlong": "split"}])
def test_the_report_shows_lengths_before_the_cut(options):
    report = ClassificationDataModule(
        of_words(3, 29), tokenizer=tiny_tokenizer(model_max_length=10), **options
    ).report()
    assert (report.rows, np.flatnonzero(report.fields["text"].histogram).tolist()) == (2, [4, 30])


@pytest.mark.parametrize("as_ids", [False, True])
def test_a_cut_target_has_no_end_token(as_ids):
    tokenizer = tiny_tokenizer()
    texts = [tokenizer.encode(words(count)) if as_ids else words(count) for count in (3, 4, 9)]
    (batch,) = Seq2SeqDataModule([(text, text) for text in texts], tokenizer=tokenizer, max_length=4).train_dataloader()
    assert batch["input_ids"].tolist() == [[4, 5, 6, 1]] * 3
    assert batch["labels"][batch.indices.argsort()].tolist() == [[4, 5, 6, 1], [4, 5, 6, 7], [4, 5, 6, 7]]


def test_a_checkpoint_keeps_its_limits_and_whether_a_cut_was_chosen():
    def state_of(**options):
        return ClassificationDataModule(of_words(3, 4), **options).state_dict()

    def windows_under(state):
        data = ClassificationDataModule(predict=[{"text": "w1 " * 19}])
        data.load_state_dict(state)
        return [len(row) for batch in data.predict_dataloader() for row in rows_of(batch)]

    assert windows_under(state_of(max_length=8)) == [8]
    assert sorted(windows_under(state_of(max_length=12, overlong="split", overlap=2))) == [11, 12]
    with pytest.raises(CorpusError, match="over max_length=16"):
        windows_under(state_of(batching=MaxTokens(16)))


def test_a_predictor_names_the_way_forward_for_a_long_row():
    name = save_tiny("bert", head=["a", "b"], tokenizer=tiny_tokenizer(model_max_length=10))
    with pytest.raises(CorpusError, match="overlong='split'"):
        Predictor.from_checkpoint(name).predict([words(50)])
    for overlong in "split", "truncate":
        assert Predictor.from_checkpoint(name, overlong=overlong).predict([words(50), "w1"])[0] in "ab"


# Plain text.

DOCUMENTS = [{"text": text} for text in sentences(12, longest=60)]
MODES = {
    "indexed": {},
    "streamed": {"streaming": True, "buffer_size": 5},
    "packed": {"batching": Packed(48, width=24)},
    "packed stream": {"streaming": True, "buffer_size": 5, "batching": Packed(48, width=None)},
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("overlap", [None, 5])
@pytest.mark.parametrize("start", [[], [3]])
def test_every_token_of_plain_text_is_a_target_once(start, overlap, mode):
    ids = [[*start, *(int(word[1:]) + 4 for word in row["text"].split()), 1] for row in DOCUMENTS]
    tokenizer = TokenIds(44, eos_id=1, bos_id=3 if start else None)
    options = {"text": "ids", "tokenizer": tokenizer, "max_length": 12, "overlap": overlap} | MODES[mode]
    found, targets = Counter(), 0
    for batch in CausalLMDataModule([{"ids": row} for row in ids], **options).train_dataloader():
        targets += batch.num_targets
        for number, row, labels in zip(batch.indices.tolist(), rows_of(batch), rows_of(batch, "labels"), strict=True):
            assert row[: len(start)] == start
            found.update((number, row[at - 1], label) for at, label in enumerate(labels) if at and label != -100)
    assert found == Counter((number, *row[at : at + 2]) for number, row in enumerate(ids) for at in range(len(row) - 1))
    assert targets == found.total()


def test_each_window_opens_with_the_start_token_and_only_the_last_ends():
    data = CausalLMDataModule([{"text": "a b c d e"}], text="text", max_length=4, batching=MaxTokens(4, shuffle=False))
    found = {data.tokenizers["text"].spell(row) for batch in data.train_dataloader() for row in rows_of(batch)}
    assert found == {"<bos> a b c", "<bos> d e <eos>"}


def test_ids_with_a_prompt_are_not_parted_from_it():
    rows = [{"input_ids": list(range(4, 24)), "labels": [-100] * 15 + list(range(19, 24))}]
    options = {"text": "input_ids", "tokenizer": TokenIds(44, eos_id=1), "batching": MaxTokens(12)}
    with pytest.raises(CorpusError, match="20 tokens, over max_length=12"):
        CausalLMDataModule(rows, **options).setup()
    (batch,) = CausalLMDataModule(rows, max_length=12, **options).train_dataloader()
    assert rows_of(batch) == [list(range(12, 24))]


def test_asking_for_windows_allows_no_cut_in_a_prompt():
    options = {"text": "text", "tokenizer": tiny_tokenizer(model_max_length=10), "overlong": "split"}
    with pytest.raises(CorpusError, match=r"over max_length=10.*pass overlong='truncate'"):
        CausalLMDataModule(predict=of_words(29), **options).predict_dataloader()


@pytest.mark.network
def test_wikitext2_gives_every_token_as_a_target(corpora):
    articles = re.split(r"(?m)^(?= = [^=].* = $)", (corpora / "wikitext2/valid.txt").read_text())[1:]
    data = CausalLMDataModule([{"text": text} for text in articles], text="text", tokenizer="openai-community/gpt2")
    expected = sum(len(data.tokenizers["text"].encode(text)) for text in articles)  # less a first token, with an end
    assert (len(articles), sum(batch.num_targets for batch in data.train_dataloader())) == (60, expected)


def perplexities(name):
    found = []
    for options in {}, {"overlap": 7}, {"overlap": 7, "eval_batching": Packed(48, width=24)}:
        data = CausalLMDataModule(test=DOCUMENTS, text="text", tokenizer=name, **{"batching": MaxTokens(48)} | options)
        model = models.HuggingFaceModel.from_data(data, name)
        found.append(make_trainer().test(model, data, verbose=False)[0]["test/perplexity"])
    return found


def naive_perplexity(net, documents, width, overlap):
    total = count = 0
    for ids in map(torch.tensor, documents):
        start, done = 0, 1
        while done < len(ids):
            window = ids[start : start + width]
            losses = F.cross_entropy(net(window[None]).logits[0, :-1], window[1:], reduction="none")[done - start - 1 :]
            total, count, done = total + losses.sum().item(), count + len(losses), start + len(window)
            start = done - max(overlap, 1)
    return math.exp(total / count)


@pytest.mark.parametrize("world_size", [1, pytest.param(2, marks=pytest.mark.ranks)])
def test_perplexity_is_that_of_a_naive_loop(world_size):
    tokenizer = tiny_tokenizer(model_max_length=12)
    name = save_tiny("gpt2", causal=True, tokenizer=tokenizer, n_positions=12)
    net = pytest.importorskip("transformers").AutoModelForCausalLM.from_pretrained(name).eval()
    documents = [tokenizer.encode(row["text"]) for row in DOCUMENTS]
    expected = [naive_perplexity(net, documents, 12, overlap) for overlap in (0, 7, 7)]
    found = on_ranks(world_size, perplexities, name) if world_size > 1 else [perplexities(name)]
    assert found == [pytest.approx(expected, rel=1e-4)] * world_size


# Classification.


@pytest.mark.parametrize("text", [["source", "target"], Template("w0 {source} w1 w1 {target} w2")], ids=str)
def test_every_window_of_a_pair_has_some_of_both_texts(text):
    rows = [row | {"label": "a"} for row in pairs(20, longest=40)]
    options = {"text": text, "tokenizer": ClassificationDataModule(labelled(99)).tokenizers["text"]}
    whole, split = (
        [each for batch in data.train_dataloader() for each in zip(batch.indices.tolist(), rows_of(batch), strict=True)]
        for data in (
            ClassificationDataModule(rows, **options),
            ClassificationDataModule(rows, overlong="split", max_length=16, **options),
        )
    )
    assert len(split) > 2 * len(whole)
    for number, ids in whole:
        windows = [window for row, window in split if row == number]
        assert Counter(ids) <= sum(map(Counter, windows), Counter())
        assert all(len(window) <= 16 and window[-1] == ids[-1] for window in windows)
        assert isinstance(text, list) or all((window[0], window[-2]) == (ids[0], ids[-2]) for window in windows)


class Weigher(OneWeight):
    def __init__(self):
        super().__init__()
        self.steps = []

    def training_step(self, batch, batch_idx):
        facts = batch.indices, batch.weights, batch.extras["id"]
        self.steps.append([*zip(*(each.tolist() for each in facts), rows_of(batch), strict=False)])
        return super().training_step(batch, batch_idx)


def weigh_windows(mode):
    rows = [row | {"id": number, "weight": number + 1} for number, row in enumerate(labelled(24, longest=50))]
    options = {"tokenizer": "words.json", "classes": list("abc"), "batching": MaxTokens(40), "extras": "id"}
    train = Mix({"only": rows}) if mode == "mixed" else rows
    options |= {"overlong": "split", "max_length": 10, "overlap": 2, "weight": "weight"} | MODES.get(mode, {})
    unbroken, first, second = Weigher(), Weigher(), Weigher()
    make_trainer(max_epochs=1).fit(unbroken, ClassificationDataModule(train, **options))
    (stopped := make_trainer(max_steps=3)).fit(first, ClassificationDataModule(train, **options))
    stopped.save_checkpoint(f"{mode}.ckpt")
    make_trainer(max_epochs=1).fit(second, ClassificationDataModule(train, **options), ckpt_path=f"{mode}.ckpt")
    assert first.steps + second.steps == unbroken.steps
    return [window for step in unbroken.steps for window in step]


def weigh_in_every_mode():
    return [weigh_windows(mode) for mode in ("indexed", "mixed", "packed stream")]


@pytest.mark.parametrize("world_size", [1, pytest.param(2, marks=pytest.mark.ranks)])
def test_the_windows_of_a_document_share_its_weight_in_every_mode_and_resume(world_size):
    ClassificationDataModule(labelled(99)).tokenizers["text"].save("words.json")
    ranks = on_ranks(world_size, weigh_in_every_mode) if world_size > 1 else [weigh_in_every_mode()]
    for mode in zip(*ranks, strict=True):
        rows, weights, ids, _ = zip(*(window for rank in mode for window in rank), strict=True)
        assert (rows, len(rows) > 48) == (ids, True)
        assert np.bincount(rows, weights).tolist() == pytest.approx(range(1, 25))


def test_documents_and_not_windows_are_held_out_counted_and_filtered():
    options = {"overlong": "split", "max_length": 6, "min_length": 5, "class_weights": "balanced"}
    data = ClassificationDataModule(of_words(*range(5, 45)), val_fraction=0.25, **options)
    train, val = ({row for batch in loader for row in batch.indices.tolist()} for loader in data_loaders(data))
    assert (len(val), train | val, train & val) == (10, set(range(40)), set())
    assert (data.class_counts, data.class_weights.tolist()) == ({"a": 15, "b": 15}, pytest.approx([1, 1]))


def data_loaders(data):
    return data.train_dataloader(), data.val_dataloader()


def with_evidence_at_the_end(count, seed):
    texts = [f"{words(20)} {text}" for text in sentences(count, seed, longest=30)]
    return [{"text": f"{text} {['no', 'yes'][row % 2]}", "label": "ab"[row % 2]} for row, text in enumerate(texts)]


def test_a_classifier_finds_evidence_at_the_end_of_long_documents():
    train, test = with_evidence_at_the_end(200, 0), with_evidence_at_the_end(50, 1)
    data = ClassificationDataModule(train, test=test, overlong="split", max_length=16, batching=MaxTokens(512))
    torch.manual_seed(0)
    model, trainer = (
        models.TransformerClassifier.from_data(data, width=16, heads=2, lr=0.01),
        make_trainer(max_epochs=3),
    )
    trainer.fit(model, data)
    assert trainer.test(model, data, verbose=False)[0]["test/accuracy"] > 0.9
    assert int(model.details["test"]["class_counts"].true.sum()) == 50


KINDS = {"multiclass": lambda row: "abc"[row % 3], "multilabel": lambda row: "a,c,b"[: row % 6], "regression": float}


def score_documents():
    """For each kind: the metric, the predictions, and what a loop over the windows gives for both."""
    found = []
    for kind, label in KINDS.items():
        rows = [{"text": text, "label": label(row)} for row, text in enumerate(sentences(15, longest=50))]
        options = {"task": kind, "overlong": "split", "max_length": 8, "batching": MaxTokens(24)}
        data = ClassificationDataModule(rows, test=rows, predict=rows, eval_batching=Packed(24, width=None), **options)
        torch.manual_seed(0)
        model = models.TransformerClassifier.from_data(data, width=16, heads=2).eval()
        logits = [[] for _ in rows]
        for batch in data.loader_for(rows):
            for row, each in zip(batch.indices, model.logits_for(batch).detach(), strict=False):
                logits[row].append(each)
        merged = torch.stack(
            [torch.stack(each).amax(0) if kind == "multilabel" else sum(each) / len(each) for each in logits]
        )
        trainer = make_trainer(callbacks=[written := OrderedPredictions()])
        (metrics,) = trainer.test(model, data, verbose=False)
        trainer.predict(model, data, return_predictions=False)
        found.append((metrics, written.predictions, merged.numpy(), [row["label"] for row in rows]))
    return found


@pytest.mark.parametrize("world_size", [1, pytest.param(2, marks=pytest.mark.ranks)])
def test_metrics_and_predictions_are_per_document(world_size):
    for one, several, score in on_ranks(world_size, score_documents) if world_size > 1 else [score_documents()]:
        metrics, predictions, logits, labels = one
        assert predictions == ["abc"[best] for best in logits.argmax(1)]
        assert metrics["test/accuracy"] == pytest.approx(np.mean(np.equal(predictions, labels)))
        metrics, predictions, logits, labels = several
        assert predictions == [[name for name, logit in zip("abc", row, strict=True) if logit > 0] for row in logits]
        true = np.array([[name in row for name in "abc"] for row in labels])
        assert metrics["test/micro_f1"] == pytest.approx(
            2 * (true & (logits > 0)).sum() / (true.sum() + (logits > 0).sum())
        )
        metrics, predictions, logits, labels = score
        assert predictions == pytest.approx(logits[:, 0].tolist(), abs=1e-5)
        assert metrics["test/pearson"] == pytest.approx(np.corrcoef(predictions, labels)[0, 1], abs=1e-4)
