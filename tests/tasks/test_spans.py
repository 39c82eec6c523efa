"""Raw text with character spans: as tools export it, for every kind of tokenizer, and from training to entities."""

import json
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings, strategies as st

from lightning_text_buckets import (
    CharVocab,
    OrderedPredictions,
    Packed,
    Predictor,
    SentencePiece,
    TokenClassificationDataModule,
    WordVocab,
)
from lightning_text_buckets.corpus import CorpusError
from lightning_text_buckets.models import TextModel, TransformerTagger
from lightning_text_buckets.tokens import resolve_tokenizer
from tests.cli.running import QUICK, ltb, metrics_in
from tests.models.pretrained import save_tiny
from tests.ranks import make_trainer, on_ranks
from tests.toys import write_csv

TEXT, OTHER, UNREAD = "🙂 Ada left (New\nYork).", "Nothing here.", "Bob left."
SPANS = [[2, 5, "PER"], [12, 20, "LOC"]]
CLASSES = ["O", "B-LOC", "B-PER", "I-LOC", "I-PER"]


def tagged_spans(data, split="test"):
    """The spans that the labels of the batches stand for, by the number of the row."""
    parts = {}
    for batch in getattr(data, f"{split}_dataloader")():
        for part in data.prediction_parts(batch, batch.unpack(batch["labels"])[: batch.num_rows].tolist()):
            parts.setdefault(part.row, []).append(part._replace(side=part.side | {"text": []}))
    found = {row: data.read_prediction(data.join_prediction(own)) for row, own in sorted(parts.items())}
    return {row: [[each["start"], each["end"], each["label"]] for each in own] for row, own in found.items()}


def records(*keys, **more):
    return [dict(zip(keys, span, strict=True)) | more for span in SPANS]


# Label Studio counts UTF-16 units, and escapes a line break in a quote.
REGIONS = [
    {"start": 3, "end": 6, "text": "Ada", "labels": ["PER"]},
    {"start": 13, "end": 21, "text": "New\\nYork", "labels": ["LOC"]},
]
RESULT = [
    *({"value": each, "from_name": "label", "type": "labels"} for each in REGIONS),
    {"value": {"choices": ["good"]}, "from_name": "mood", "type": "choices"},
    {"from_id": "a", "to_id": "b", "type": "relation", "labels": ["in"]},
]
CANCELLED = {"result": [], "was_cancelled": True}
LABEL_STUDIO = [
    {"data": {"text": OTHER}, "annotations": [{"result": [], "was_cancelled": False}]},
    {"data": {"text": TEXT}, "annotations": [{"result": RESULT, "ground_truth": True}, {"result": []}, CANCELLED]},
    {"data": {"text": UNREAD}, "annotations": [CANCELLED]},
    {"data": {"text": UNREAD}, "annotations": []},
]
JSON_MIN = [
    {"text": OTHER, "annotation_id": 1},
    {"text": TEXT, "label": REGIONS, "annotation_id": 2},
    {"text": UNREAD, "annotation_id": None},
]
PRODIGY = [
    {"text": OTHER, "answer": "accept"},
    {
        "text": TEXT,
        "spans": [*records("start", "end", "label"), {"start": 2, "end": 9, "label": "X", "answer": "reject"}],
        "answer": "accept",
    },
    {"text": UNREAD, "spans": [{"start": 0, "end": 99, "label": "X"}], "answer": "reject"},
    {"text": UNREAD, "answer": "ignore"},
]


def two_rows(spans, key="spans"):
    return [{"text": OTHER, key: []}, {"text": TEXT, key: spans}]


EXPORTS = {
    "prodigy.jsonl": (PRODIGY, {"text": "text"}),
    "doccano.jsonl": (two_rows(SPANS, "label"), {"spans": "label"}),
    "relations.jsonl": (two_rows(records("start_offset", "end_offset", "label"), "entities"), {"spans": "entities"}),
    "full.json": (LABEL_STUDIO, {"text": "data.text", "spans": "annotations"}),
    "first.json": (LABEL_STUDIO, {"text": "data.text", "spans": "annotations.0.result"}),
    "min.json": (JSON_MIN, {"spans": "label"}),
    "min.csv": (
        [row | {"label": json.dumps(row["label"]) if "label" in row else ""} for row in JSON_MIN],
        {"spans": "label"},
    ),
    "pandas.csv": (two_rows(list(map(tuple, SPANS))), {"text": "text"}),
    "types.jsonl": (two_rows([{"span": span[:2], "type": span[2]} for span in SPANS]), {"text": "text"}),
    "datasets.jsonl": (
        [
            {"text": OTHER, "spans": {"start": [], "end": [], "label": []}},
            {"text": TEXT, "spans": {"start": [2, 12], "end": [5, 20], "label": ["PER", "LOC"]}},
        ],
        {"text": "text"},
    ),
    "untidy.jsonl": (two_rows([[12.0, "20", "LOC "], [1, 6, "PER"], [2, 5, "PER"]]), {"text": "text"}),
}


def write(name, rows):
    if name.endswith(".csv"):
        return write_csv(name, rows)
    Path(name).write_text(json.dumps(rows) if name.endswith(".json") else "\n".join(map(json.dumps, rows)))
    return name


@pytest.mark.parametrize("name", EXPORTS)
def test_every_export_gives_the_same_spans(name):
    rows, options = EXPORTS[name]
    data = TokenClassificationDataModule(write(name, rows), test=name, **options)
    assert data.classes == CLASSES
    assert tagged_spans(data) == {0: [], 1: SPANS}


@pytest.mark.parametrize(
    ("spans", "message"),
    [
        ([[2, 10, "PER"], [6, 15, "LOC"]], r"\[2, 10, 'PER'\] \('Ada left'\) and \[6, 15, 'LOC'\].* overlap"),
        ([{"start": 2, "end": 5, "labels": ["PER", "LOC"]}], "overlap"),
        ([{"start": 2, "end": 5, "text": "Eve", "label": "PER"}], "'Eve', which stands nowhere"),
        ([[20, 23, "PER"]], "which has 22 characters"),
        ([[-3, 5, "PER"]], "no part of the text"),
        ([[5, 6, "PER"]], "nothing but white space"),
        ([{"start": 2, "end": 5}], "is no span"),
        ([[2.5, 5, "PER"]], "is no span"),
        (["O", "B-PER"], "is no span"),
        ("PER", "must be a list"),
        ({"start": [2, 12], "end": [5], "label": ["PER", "LOC"]}, "must be a list"),
        ([{"result": RESULT}, {"result": []}], "2 annotations, which differ"),
        ([[2, 5, "PER"], [12, 20, "per"]], "per"),
    ],
)
def test_bad_spans_are_refused_with_their_line(spans, message):
    with pytest.raises(CorpusError, match=f"bad.jsonl, line 2: .*{message}"):
        TokenClassificationDataModule(write("bad.jsonl", two_rows(spans)), text="text").train_dataloader()


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (two_rows(SPANS, "label"), {"classes": CLASSES}, "no record has the key 'spans'"),
        (two_rows([]), {}, "nor any other has a span"),
        (two_rows(SPANS), {"classes": ["PER", "LOC"]}, "the classes are tags"),
        (two_rows(SPANS), {"classes": CLASSES[:-1]}, "row 1: the label 'PER' needs the tags B-PER and I-PER"),
        ([{"text": ["Ada"], "spans": []}], {}, "Pass lists of words as words="),
    ],
)
def test_a_corpus_that_would_teach_the_wrong_thing_is_refused(rows, options, message):
    with pytest.raises(ValueError, match=message):
        TokenClassificationDataModule(rows, text="text", **options).train_dataloader()


def test_a_quote_is_found_in_the_texts_own_normal_form():
    rows = [{"text": "Zoe\u0308 left", "spans": [{"start": 0, "end": 3, "text": "Zo\u00eb", "label": "PER"}]}]
    assert tagged_spans(TokenClassificationDataModule(rows, test=rows, text="text")) == {0: [[0, 4, "PER"]]}


def test_the_classes_may_follow_another_scheme():
    classes = ["S-PER", "B-LOC", "I-LOC", "E-LOC", "O"]
    data = TokenClassificationDataModule(
        [{"text": "Ada in New York City", "spans": [[0, 3, "PER"], [7, 20, "LOC"]]}], text="text", classes=classes
    )
    (batch,) = data.train_dataloader()
    assert batch["labels"].tolist() == [[0, 4, 1, 2, 3, -100]]


def test_the_log_counts_what_was_changed(caplog):
    rows = [{"text": "Adas", "spans": [[0, 2, "PER"], [2, 4, "LOC"]]}, {"text": TEXT, "spans": REGIONS}, *PRODIGY]
    data = TokenClassificationDataModule(rows, test=rows, text="text", max_length=4)
    assert tagged_spans(data)[0] == [[0, 4, "PER"]]
    for count in "2 dropped for being rejected", "2 of the spans moved", "2 of the spans widened":
        assert count in caplog.text
    assert "1 of the spans left with no token" in caplog.text


SCRIPTS = [
    "«Ada» left («London») for «Berlin»/«Munich».",
    "  «Ada»«.» \t\n «New  York» ",
    "我喜欢«北京»和«李明»。",
    "«東京»で«田中»さんに会った",
    "👩‍👩‍👧 «Ada» 🙂 «🇫🇷» ok",
    "«Jose\u0301» and «Zoe\u0308», «Mu\u0308ller»",
    "«भारत» में «ﬁfth» «İzmir»",
]


def marked(line):
    """A row with a span for each stretch in guillemets."""
    text, spans = "", []
    for number, piece in enumerate(line.replace("»", "«").split("«")):
        spans += [[len(text), len(text) + len(piece), "X"]] * (number % 2)
        text += piece
    return {"text": text, "spans": spans}


@pytest.mark.filterwarnings("ignore:.*unknown to the tokenizer")
@pytest.mark.parametrize(
    "tokenizer",
    [
        WordVocab(lowercase=True),
        CharVocab(),
        SentencePiece(vocab_size=400, byte_fallback=True),
        *(
            pytest.param(name, marks=pytest.mark.network)
            for name in ("google-bert/bert-base-uncased", "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base")
        ),
    ],
)
def test_tags_give_the_spans_back_in_any_script(tokenizer):
    rows = list(map(marked, SCRIPTS))
    tokenizer = resolve_tokenizer(tokenizer) if isinstance(tokenizer, str) else tokenizer  # loaded once for both units
    for unit in "token", "word":
        options = {"tokenizer": tokenizer, "unit": unit, "max_length": 12, "batching": Packed(64)}
        data = TokenClassificationDataModule(rows, test=rows, text="text", **options)
        assert list(tagged_spans(data).values()) == [row["spans"] for row in rows], unit


@settings(max_examples=30)
@given(
    st.lists(st.lists(st.text("ab 北🙂.\n", max_size=6), min_size=2, max_size=9), min_size=1, max_size=3),
    st.integers(2, 9),
)
def test_windows_lose_no_span(pieces, limit):
    rows = [marked("«".join(f"x{piece}x" for piece in own)) for own in pieces]
    data = TokenClassificationDataModule(rows, test=rows, text="text", tokenizer=CharVocab(), max_length=limit)
    assert list(tagged_spans(data).values()) == [row["spans"] for row in rows]


class Capitals(torch.nn.Module):
    """Begins an entity at each capitalized word."""

    def __init__(self, data):
        super().__init__()
        self.tags = torch.tensor([int(data.decode([token]).istitle()) for token in range(data.vocab_size)])
        self.scale = torch.nn.Parameter(torch.tensor(20.0))

    def forward(self, input_ids, **_):
        return torch.eye(3)[self.tags[input_ids]] * self.scale


def evaluate_capitals():
    rows = [marked("«Ada» met «Bob»s at («Rome») and «home» with Eve. " * count) for count in (1, 3, 2)]
    rows.append({"text": " ", "spans": []})
    options = {"text": "text", "max_length": 6, "batching": Packed(12)}
    data = TokenClassificationDataModule(rows, test=rows, predict=rows, **options)
    model, found = TextModel(Capitals(data), data.objective()), OrderedPredictions("found.txt")
    trainer = make_trainer(callbacks=[found])
    trainer.predict(model, data)
    return trainer.test(model, data, verbose=False)[0], found.predictions


@pytest.mark.parametrize("world_size", [1, pytest.param(2, marks=pytest.mark.ranks)])
def test_f1_is_scored_against_the_files_own_spans(world_size):
    for metrics, predictions in on_ranks(world_size, evaluate_capitals):
        # "Bobs" has the right tag, but is not the file's "Bob".
        assert [metrics[f"test/entity_{name}"] for name in ("precision", "recall", "f1")] == [0.5] * 3
        assert [each["text"] for each in predictions[1]] == ["Ada", "Bobs", "Rome", "Eve"] * 3
        assert predictions[0][2] == {"start": 17, "end": 21, "label": "X", "text": "Rome"}
        assert predictions[3] == []
    assert json.loads(Path("found.txt").read_text().splitlines()[1]) == predictions[1]


def test_the_commands_and_the_predictor_find_spans_inside_words():
    rows = [marked(line) for line in ("«서울»에서 왔다", "나는 «부산»으로 간다", "«부산»에서 «서울»으로")] * 8
    data = (
        "data=token_classification",
        f"data.train={write('rows.jsonl', rows)}",
        "data.val=rows.jsonl",
        "data.spans=spans",
    )
    fit = "tokenizer=char", "model.width=16", "model.dropout=0", "model.lr=0.03", "trainer.max_epochs=20"
    ltb(
        "train",
        *data,
        *(each for each in QUICK if not each.startswith(("model.width", "trainer.max"))),
        *fit,
        "hydra.run.dir=run",
    )
    ltb("test", "ckpt_path=run/last.ckpt", "data.test=rows.jsonl", "hydra.run.dir=test")
    assert metrics_in("test")["test/entity_f1"] == 1
    Path("new.txt").write_text(f"{rows[1]['text']}\n", encoding="utf-8")
    ltb("predict", "ckpt_path=run/last.ckpt", "data.predict=new.txt", "output=out.jsonl")
    expected = [{"start": 3, "end": 5, "label": "X", "text": "부산"}]
    assert json.loads(Path("out.jsonl").read_text(encoding="utf-8"))["prediction"] == expected
    (found,) = Predictor.from_checkpoint("run/last.ckpt").predict([rows[1]["text"]], scores=True)
    assert found["prediction"] == expected
    assert found["scores"] == {"O": [pytest.approx(0, abs=0.2)], "X": [pytest.approx(1, abs=0.2)]}


@pytest.mark.parametrize("tokenizer", [WordVocab(), CharVocab()])
def test_a_model_that_was_trained_on_words_gets_raw_text_as_words(tokenizer):
    rows = [{"words": "Ada left ( London ) . 北 京", "tags": "B-PER O O B-LOC O O B-LOC I-LOC"}] * 4
    data = TokenClassificationDataModule(rows, tokenizer=tokenizer)
    torch.manual_seed(0)
    model, trainer = TransformerTagger.from_data(data, width=16, dropout=0, lr=0.03), make_trainer(max_epochs=30)
    trainer.fit(model, data)
    trainer.save_checkpoint("model.ckpt")
    raw = TokenClassificationDataModule(text="text", tokenizer=data.tokenizers["text"], classes=data.classes)
    for predictor in Predictor.from_checkpoint("model.ckpt", text="text"), Predictor(model, raw):
        (found,) = predictor.predict(["Ada left (London).北京"])
        assert [(each["text"], each["label"]) for each in found] == [("Ada", "PER"), ("London", "LOC"), ("北京", "LOC")]


@pytest.mark.network
@pytest.mark.parametrize("on_spans", [True, False])
def test_an_export_cuts_raw_text_as_its_training_did(on_spans):
    transformers = pytest.importorskip("transformers")
    from lightning_text_buckets.models import HuggingFaceModel

    tokenizer = transformers.AutoTokenizer.from_pretrained("FacebookAI/roberta-base")
    name = save_tiny("roberta", tokenizer=tokenizer, vocab_size=len(tokenizer))
    row = marked("«Paris»is (big)") if on_spans else {"words": "Parisis ( big )", "tags": "B-X O O O"}
    data = TokenClassificationDataModule([row], text="text" if on_spans else None, tokenizer=name)
    HuggingFaceModel.from_data(data, name).save_pretrained("export")
    (batch,) = data.train_dataloader()
    raw = TokenClassificationDataModule(text="text", tokenizer=name if on_spans else "export")
    for predictor in (
        Predictor.from_checkpoint("export", text="text"),
        Predictor(HuggingFaceModel.from_data(raw, "export"), raw),
    ):
        (found,) = predictor.data.loader_for([{"text": "Parisis (big)"}])
        assert found["input_ids"].equal(batch["input_ids"])
    assert transformers.AutoTokenizer.from_pretrained("export").add_prefix_space != on_spans


def test_fashion_brands_gives_its_238_spans(corpora):
    path = corpora / "fashion_brands/fashion_brands_eval.jsonl"
    rows = map(json.loads, path.read_text(encoding="utf-8").splitlines())
    expected = [sorted([span["start"], span["end"], span["label"]] for span in row["spans"]) for row in rows]
    found = tagged_spans(TokenClassificationDataModule(path, test=path, text="text"))
    assert list(found.values()) == expected
    assert sum(map(len, expected)) == 238


@pytest.mark.network
def test_a_hub_tagger_finds_the_entities_of_the_pipeline():
    name = "dslim/bert-base-NER"
    texts = [
        "Ada Lovelace left (London) for Berlin/Munich.",
        "🙂 Wolfgang Schäuble's aide flew to Ouagadougou, not 北京.",
    ]
    pipeline = pytest.importorskip("transformers").pipeline("ner", name, aggregation_strategy="first")
    expected = [[(each["start"], each["end"], each["entity_group"]) for each in own] for own in pipeline(texts)]
    found = Predictor.from_checkpoint(name).predict(texts)
    assert [[(each["start"], each["end"], each["label"]) for each in own] for own in found] == expected
    assert found[0][1] == {"start": 19, "end": 25, "label": "LOC", "text": "London"}
