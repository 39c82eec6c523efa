"""Questions with answers in their context: how they are read, labelled, decoded and scored."""

import json
import logging
import random
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest
import pytorch_lightning as pl
import tokenizers
import torch
from hypothesis import given, settings, strategies as st
from torchmetrics.functional.text.squad import _normalize_text, squad

from lightning_text_buckets import (
    CorpusError,
    FixedSize,
    MaxTokens,
    OrderedPredictions,
    Packed,
    Predictor,
    QuestionAnsweringDataModule,
)
from lightning_text_buckets.models import TextModel
from lightning_text_buckets.tasks.question_answering.metrics import answer_metrics, in_latin_script
from tests.cli.running import ltb, metrics_in
from tests.models.pretrained import save_tiny, tiny_tokenizer
from tests.ranks import make_trainer, on_ranks

transformers = pytest.importorskip("transformers")
from lightning_text_buckets.models import HuggingFaceModel  # noqa: E402

QUIET = "trainer.enable_progress_bar=false"
ANSWER = "w7 w8"


def row_of(question, context, *answers):
    starts = [context.index(text) for text in answers]
    return {"question": question, "context": context, "answers": {"text": list(answers), "answer_start": starts}}


def questions(count, unanswerable=False, seed=0):
    """The answer is always w7 w8, among other words. Every third question may lack it."""
    rng, rows = random.Random(seed), []
    for row in range(count):
        words = [f"w{rng.randrange(10, 40)}" for _ in range(rng.randint(2, 30))]
        answers = [] if unanswerable and row % 3 == 2 else [ANSWER]
        words.insert(rng.randint(0, len(words)), " ".join(answers))
        rows.append(row_of("w1 w2"[: 2 + row % 2 * 3], " ".join(words), *answers))
    return rows


def pair_tokenizer(**options):
    tokenizer = tiny_tokenizer(**options)
    layouts = "<s> $A </s>", "<s> $A </s> $B </s>", [("<s>", 3), ("</s>", 1)]
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(*layouts)
    return tokenizer


def byte_tokenizer():
    """Each byte is a token, and there is no special token."""
    alphabet = ["<end>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({byte: id_ for id_, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", padding_side="left")


def labelled_spans(data, loader):
    """For each question, the decoded tokens that its windows are labelled with."""
    found = {}
    for batch in loader:
        ids = batch.unpack(batch["input_ids"])
        for at, row in enumerate(batch.indices.tolist()):
            start, end = batch["start_positions"][at], batch["end_positions"][at]
            is_first = end == batch.unpack(batch.segment_ids)[at].nonzero()[0]
            found.setdefault(row, set()).update(() if is_first else [data.decode(ids[at, start : end + 1])])
    return [found[row] for row in sorted(found)]


ROWS = [
    row_of("w1", "w3 w4 w5 w4", "w4 w5", "w5"),
    {"question": "w2", "context": "w3 w4 w5 w4", "answers": {"text": ["w4"], "answer_start": [9]}},
    row_of("w1 w2", "w6 w7"),
]


def as_squad(rows):
    def record(row):
        answers = [{"text": text, "answer_start": at} for text, at in zip(*row["answers"].values(), strict=True)]
        return {"question": row["question"], "answers": answers, "is_impossible": not answers}

    paragraphs = [{"qas": [record(row)], "context": row["context"]} for row in rows]
    return {"version": "v2.0", "data": [{"title": "A", "paragraphs": paragraphs}]}


def written(name, text):
    Path(name).write_text(text, encoding="utf-8")
    return {"test": name}


def as_dataset():
    return pytest.importorskip("datasets").Dataset.from_list(ROWS)


LAYOUTS = {
    "SQuAD": lambda: written("a.json", json.dumps(as_squad(ROWS), indent=1)),
    "SQuAD on one line": lambda: written("a.json", json.dumps(as_squad(ROWS))),
    "paragraphs": lambda: written("a.json", json.dumps(as_squad(ROWS)["data"][0]["paragraphs"])),
    "flat rows under data": lambda: written("a.json", json.dumps({"data": ROWS})),
    "JSON Lines": lambda: written("a.jsonl", "\n".join(map(json.dumps, ROWS))),
    "Parquet": lambda: pd.DataFrame(ROWS).to_parquet("a.parquet") or {"test": "a.parquet"},
    "Dataset": lambda: {"test": as_dataset()},
    "DataFrame": lambda: {"test": pa.Table.from_pylist(ROWS).to_pandas()},
    "CSV of dicts": lambda: written("a.csv", pd.DataFrame(ROWS).to_csv()),
    "CSV of arrays": lambda: written("a.csv", pa.Table.from_pylist(ROWS).to_pandas().to_csv()),
    "two columns": lambda: (
        written("a.csv", pd.json_normalize(ROWS).to_csv()) | {"answers": ["answers.text", "answers.answer_start"]}
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_batch(layout):
    data = QuestionAnsweringDataModule(**LAYOUTS[layout](), tokenizer=pair_tokenizer(), batching=FixedSize(1))
    batches = sorted(data.test_dataloader(), key=lambda batch: batch.indices.item())
    assert [(each["start_positions"].item(), each["end_positions"].item()) for each in batches] == [
        (4, 5),
        (6, 6),
        (0, 0),
    ]
    assert [each.references for each in batches] == [[["w4 w5", "w5"]], [["w4"]], [[]]]


def test_an_answer_that_misses_its_place_is_found_and_counted(caplog):
    answers = [{"text": " w4", "answer_start": 11}, {"text": "w4", "answer_start": 3}, "w4", ["w9", "w5"], "4 w"]
    rows = [{"question": "w1", "context": "w41 w4 w5 w4", "answers": each} for each in answers]
    data = QuestionAnsweringDataModule(rows, tokenizer=pair_tokenizer(), batching=FixedSize(1, shuffle=False))
    with caplog.at_level(logging.WARNING):
        found = [(each["start_positions"].item(), each["end_positions"].item()) for each in data.train_dataloader()]
    assert found == [(6, 6), (4, 4), (4, 4), (5, 5), (4, 5)]
    counts = "2 with an answer moved", "1 with an answer that has no start", "1 with an answer widened", "1 with one of"
    for count in counts:
        assert count in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"answers": {"text": ["w9"], "answer_start": [0]}}, "'w9' does not stand in the context"),
        ({"answers": {"text": ["w3"], "answer_start": [0, 3]}}, "must be written as"),
        ({"answers": {"answer": "w3"}}, "must be written as"),
        ({"question": " "}, "the question is empty"),
        (row_of("Total", ""), "the context is empty"),
        ({"question": "w1 " * 9}, "no room"),
        (row_of("w1", "w3 " * 20, "w3 " * 8 + "w3"), "the answer has 9 tokens"),
    ],
)
def test_a_row_that_cannot_be_learned_is_refused_by_its_line(change, message):
    written("a.jsonl", "\n".join(map(json.dumps, [ROWS[0], ROWS[0] | change])))
    with pytest.raises(CorpusError, match=f"a.jsonl, line 2: .*{message}"):
        QuestionAnsweringDataModule("a.jsonl", tokenizer=pair_tokenizer(), max_length=12).train_dataloader()


def test_windows_are_those_of_transformers_and_each_has_its_questions_weight():
    rows, tokenizer = questions(12), pair_tokenizer()
    options = {"max_length": 16, "overlap": 3, "weight": "weight", "batching": MaxTokens(64)}
    data = QuestionAnsweringDataModule([row | {"weight": 2} for row in rows], tokenizer=tokenizer, **options)
    windows, weights = [[] for _ in rows], set()
    for batch in data.train_dataloader():
        for at, row in enumerate(batch.indices.tolist()):
            windows[row].append(batch["input_ids"][at][batch["attention_mask"][at] == 1].tolist())
            weights.add(batch.weights[at].item())
    options = {"max_length": 16, "stride": 3, "truncation": "only_second", "return_overflowing_tokens": True}
    expected = [tokenizer(row["question"], row["context"], **options)["input_ids"] for row in rows]
    assert list(map(sorted, windows)) == list(map(sorted, expected))
    assert weights == {2}


def test_a_row_whose_answer_the_user_chose_to_cut_off_is_not_trained_on():
    rows = [row_of("w1", "w7 " + "w3 " * 9, "w7"), row_of("w1", "w3 " * 9 + "w7", "w7")]
    data = QuestionAnsweringDataModule(rows, tokenizer=pair_tokenizer(), max_length=8, overlong="truncate")
    assert labelled_spans(data, data.train_dataloader()) == [{"w7"}]
    assert data.tokens_lost() == {"train": 6 + 14}
    with pytest.raises(CorpusError, match="row 1: the text has 14 tokens, over max_length=8"):
        QuestionAnsweringDataModule(
            [ROWS[2], rows[1]], tokenizer=pair_tokenizer(), max_length=8, overlong="error"
        ).setup()


def test_questions_on_one_context_stay_on_one_side_of_a_validation_split():
    rows = [row | {"question": f"w{number}"} for row in questions(20) for number in range(3)]
    data = QuestionAnsweringDataModule(rows, val_fraction=0.25, tokenizer=pair_tokenizer(), max_length=16)
    train, val = (
        {row for batch in loader for row in batch.indices.tolist()}
        for loader in (data.train_dataloader(), data.val_dataloader())
    )
    assert (len(train), len(val)) == (45, 15)
    assert not {row // 3 for row in train} & {row // 3 for row in val}


class Oracle(TextModel):
    """Its logits are highest at the positions that a window is labelled with."""

    def logits_for(self, batch):
        positions = torch.stack([batch["start_positions"], batch["end_positions"]], 1)
        places = batch["position_ids"] if batch.packed else torch.arange(batch["input_ids"].shape[1])
        rows = (batch.segment_ids - 1).clamp(min=0)
        return 9.0 * (places[..., None] == positions[rows])


WORDS = ["Ada", "café", "北京", "大学", "ที่นี่", "كِتَابٌ", "😀", "(1843)", " ", " ", "\r\n"]


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(WORDS), min_size=4, max_size=30), st.integers(0, 29), st.booleans())
def test_an_answer_in_any_script_comes_back_from_its_bytes(words, at, packed):
    at %= len(words) - 1
    before, answer, context = "".join(words[:at]), "".join(words[at : at + 2]), "".join(words)
    rows = [{"question": "谁?", "context": context, "answers": {"text": answer, "answer_start": len(before)}}]
    rows.append(row_of("Who?", "No one."))
    options = {"tokenizer": byte_tokenizer(), "max_length": 48, "batching": Packed(192) if packed else MaxTokens(192)}
    data = QuestionAnsweringDataModule(rows, overlap=0, **options)
    assert labelled_spans(data, data.train_dataloader()) == [{answer.strip()} - {""}, set()]
    data, model = QuestionAnsweringDataModule(test=rows, overlap=42, **options), Oracle(None, "question_answering")
    assert make_trainer().test(model, data, verbose=False)[0]["test/exact_match"] == 100
    assert [each["prediction"] for each in model.details["test"]["texts"]] == [answer.strip(), ""]


def naive_reading(net, tokenizer, row):
    """The losses of a question and its best span, from transformers' own windows and loss."""
    options = {"max_length": 16, "stride": 4, "truncation": "only_second", "return_overflowing_tokens": True}
    windows, losses, spans = tokenizer(row["question"], row["context"], **options).encodings, [], []
    for window in windows:
        ids = window.ids
        start = next((at for at in range(len(ids)) if ids[at : at + 2] == [11, 12]), 0)
        labels = {"start_positions": torch.tensor([start]), "end_positions": torch.tensor([start + (start > 0)])}
        output = net(input_ids=torch.tensor([ids]), **labels)
        losses.append(output.loss)
        inside = [at for at, text in enumerate(window.sequence_ids) if text == 1]
        spans += [
            ((output.start_logits[0, a] + output.end_logits[0, b]).item(), window.offsets[a][0], window.offsets[b][1])
            for a in inside
            for b in inside
            if a <= b
        ]
    return losses, max(spans)[1:]


def mean_of(losses):
    return torch.stack([each for row in losses for each in row]).mean()


def evaluate(name, batching):
    rows = questions(11)
    data = QuestionAnsweringDataModule(test=rows, predict=rows, tokenizer=name, max_length=16, batching=batching)
    model, gatherer = HuggingFaceModel.from_data(data, name), OrderedPredictions()
    trainer = make_trainer(callbacks=[gatherer])
    (metrics,) = trainer.test(model, data, verbose=False)
    trainer.predict(model, data)
    return metrics, [each["prediction"] for each in model.details["test"]["texts"]], gatherer.predictions


def save_reader(family="bert", **options):
    name = save_tiny(family, tokenizer=pair_tokenizer(**options))
    net = transformers.AutoModelForQuestionAnswering.from_pretrained(name)
    net.qa_outputs.weight.data.normal_()
    net.save_pretrained(name)
    return name, net.eval()


@pytest.mark.parametrize(
    ("family", "side", "batching", "world_size"),
    [
        ("bert", "right", MaxTokens(64, row_multiple=3), 1),
        ("gpt2", "left", MaxTokens(64), 1),
        ("roberta", "left", Packed(96, width=48, static_shapes=True), 1),
        pytest.param("bert", "right", Packed(48, width=None), 2, marks=pytest.mark.ranks),
    ],
)
def test_loss_and_answers_are_those_of_each_window_alone(family, side, batching, world_size):
    name, net = save_reader(family, padding_side=side)
    rows = questions(11)
    losses, spans = zip(*(naive_reading(net, pair_tokenizer(), row) for row in rows), strict=True)
    texts = [row["context"][start:end] for row, (start, end) in zip(rows, spans, strict=True)]
    metrics, scored, predictions = on_ranks(world_size, evaluate, name, batching)[0]
    assert metrics["test/loss"] == pytest.approx(mean_of(losses).item(), rel=1e-4)
    assert [(each["start"], each["end"]) for each in predictions] == list(spans)
    assert [each["text"] for each in predictions] == scored == texts
    assert metrics["test/f1"] == pytest.approx(answer_metrics(texts, [[ANSWER]] * 11, [True] * 11)["f1"])


class OrdinaryReader(pl.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def training_step(self, batch, batch_idx):
        return self.net(**batch).loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


@pytest.mark.filterwarnings("ignore:Found .* in eval mode")
@pytest.mark.parametrize("streaming", [False, True])
def test_an_ordinary_step_follows_the_mean_loss_of_all_windows(streaming):
    name, net = save_reader()
    rows = [row_of("w1", "w3 " * at + ANSWER + " w4" * (18 - at), ANSWER) for at in (0, 5, 16)]  # two full windows
    rows.append(row_of("w1", "w3 " * 10 + ANSWER, ANSWER))
    mean_of(naive_reading(net, pair_tokenizer(), row)[0] for row in rows).backward()
    expected = (net.qa_outputs.weight - net.qa_outputs.weight.grad).detach()
    data = QuestionAnsweringDataModule(rows, tokenizer=name, max_length=16, batching=MaxTokens(80), streaming=streaming)
    make_trainer(max_epochs=1, accumulate_grad_batches=2).fit(OrdinaryReader(net), data)
    torch.testing.assert_close(net.qa_outputs.weight, expected)


@pytest.mark.parametrize(("unanswerable", "streaming"), [(False, False), (True, True)])
def test_a_model_answers_nothing_only_if_it_was_trained_to(unanswerable, streaming):
    name, new = save_tiny("bert", tokenizer=pair_tokenizer()), questions(6, True, seed=1)
    options = {"tokenizer": name, "max_length": 16, "streaming": streaming, "batching": MaxTokens(512)}
    data = QuestionAnsweringDataModule(questions(60, unanswerable), **options)
    torch.manual_seed(0)
    model = HuggingFaceModel(name, task="question_answering", lr=0.05)
    trainer = make_trainer(max_epochs=15)
    trainer.fit(model, data)
    trainer.save_checkpoint("model.ckpt")
    model.save_pretrained("export")

    fresh = QuestionAnsweringDataModule(tokenizer=name, max_length=16)
    for predictor in (
        Predictor.from_checkpoint("model.ckpt"),
        Predictor.from_checkpoint("export"),
        Predictor(HuggingFaceModel.load_from_checkpoint("model.ckpt"), fresh),
        Predictor(HuggingFaceModel.from_data(fresh, "export"), fresh),
    ):
        texts = [each["text"] for each in predictor.predict(new)]
        assert texts[:2] + texts[3:5] == [ANSWER] * 4
        assert [text == "" for text in texts[2::3]] == [unanswerable] * 2
    texts = [each["text"] for each in Predictor.from_checkpoint("export", no_answer=False).predict(new)]
    assert all(texts)


@pytest.mark.network
def test_a_trained_reader_answers_xquad_in_windows(corpora):
    articles = json.loads((corpora / "xquad/xquad.en.json").read_bytes())["data"]
    paragraphs = [paragraph for article in articles for paragraph in article["paragraphs"]]
    rows = [each | {"context": paragraph["context"]} for paragraph in paragraphs for each in paragraph["qas"]]
    name = "distilbert/distilbert-base-cased-distilled-squad"
    data = QuestionAnsweringDataModule(test=rows[::12], tokenizer=name, max_length=96, overlap=32)
    assert make_trainer().test(HuggingFaceModel.from_data(data, name), data)[0]["test/exact_match"] >= 59


def test_a_stream_stops_at_an_unanswerable_question_that_its_start_did_not_announce():
    written("a.jsonl", "\n".join(map(json.dumps, questions(4))))
    written("b.jsonl", "\n".join(map(json.dumps, questions(4, True))))
    options = {"train": ["a.jsonl", "b.jsonl"], "streaming": True, "tokenizer": pair_tokenizer()}
    with pytest.raises(CorpusError, match=r"b\.jsonl, line 3.*no_answer=True"):
        list(QuestionAnsweringDataModule(**options).train_dataloader())
    assert sum(each.num_rows for each in QuestionAnsweringDataModule(**options, no_answer=True).train_dataloader()) == 8


def test_the_commands_train_score_and_predict():
    name = save_tiny("bert", tokenizer=pair_tokenizer())
    written("train.json", json.dumps(as_squad(questions(60, True))))
    written("test.json", json.dumps(as_squad(rows := questions(6, True, seed=1))))
    data = ["data=question_answering", "data.train=train.json", "data.max_length=16", QUIET]
    training = ["model.lr=0.05", "batching.max_tokens=256", "trainer.max_epochs=8"]
    with pytest.raises(SystemExit, match=r"add model\.name="):
        ltb("train", *data)
    ltb("train", *data, f"model.name={name}", *training, "hydra.run.dir=run")
    ltb("test", "model.name=run/model", "data.test=test.json", "hydra.run.dir=scored", QUIET)
    assert metrics_in("scored")["test/exact_match"] == 100
    ltb("predict", "ckpt_path=run/last.ckpt", "data.predict=test.json", "output=out.jsonl", QUIET)
    found = [json.loads(line)["prediction"] for line in Path("out.jsonl").read_text().splitlines()]
    assert [row["context"][each["start"] : each["end"]] for row, each in zip(rows, found, strict=True)] == [
        "".join(row["answers"]["text"]) for row in rows
    ]


ENGLISH = st.lists(
    st.sampled_from(["The", "a", "an", "Ada", "23–16", "it's", "“x”", "元", "É", ".", " ", " ", "-", "$5"])
)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(ENGLISH.map("".join), st.lists(ENGLISH.map("".join), max_size=3))
def test_scores_in_the_latin_script_are_squads(text, references):
    def peer(*true):
        found = squad({"prediction_text": text, "id": "0"}, {"answers": {"text": list(true)}, "id": "0"})
        return {name: value.item() for name, value in found.items()}

    expected = peer(*[each for each in references if _normalize_text(each)] or [""])  # as SQuAD 2.0 leaves those out
    assert answer_metrics([text], [references], [True]) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("context", "text", "reference", "exact_match", "f1"),
    [
        ("黑豹队的防守只丢了 308分，在NFL联赛中排名第六。", "308。", "308", 100, 100),
        ("他在北京大学读书", "《北京》", "北京大学", 0, 200 / 3),
        ("胡萝卜含有丰富的维生素A和其他物质", "维生素", "维生素A", 0, 600 / 7),
        ("เขาอยู่ที่นี่", "ที่", "ที่นี่", 0, 200 / 3),
        ("ولد في مدينة القاهرة، مصر", "القاهرة،", "القاهرة", 100, 100),
        ("ولد في مدينة القاهرة، مصر", "القاهرة", "مدينة القاهرة", 0, 200 / 3),
        ("वह भारत में है।", "भारत।", "भारत", 100, 100),
        ("The Yuan dynasty (元朝) was founded by Kublai Khan.", "元", "元朝", 0, 0),
    ],
)
def test_scores_in_other_scripts(context, text, reference, exact_match, f1):
    found = answer_metrics([text], [[reference]], in_latin_script(pa.array([context])))
    assert found == pytest.approx({"exact_match": exact_match, "f1": f1})
