import pytest
from hypothesis import given, strategies as st

from lightning_text_buckets import CharVocab, ClassificationDataModule, Field, Seq2SeqDataModule, Template, TokenIds
from tests.toys import write_csv

ROWS = [{"title": "one two", "body": "a b c d e f g h", "label": "x"}]


def only_batch(data):
    (batch,) = data.train_dataloader()
    return batch


@pytest.mark.parametrize(
    ("template", "options", "expected"),
    [
        ("say {title} then {body} end", {}, "say one two then a b c d e f g h end"),
        ("say {title} then {body} end", {"max_length": 9}, "say one two then a b c end"),
        ("say {title} then {body} end", {"max_length": 6}, "say one then a end"),
        ("say {title} then {body} end", {"max_length": 9, "truncation_side": "left"}, "say one two then f g h end"),
        ("{body}", {"max_length": 3, "truncation_side": {"text": "left"}}, "g h"),
    ],
)
def test_truncation_spares_the_fixed_text_and_the_short_column(template, options, expected):
    data = ClassificationDataModule(write_csv("train.csv", ROWS), text=Template(template), **options)
    assert data.decode(only_batch(data)) == [expected]


@given(st.text("ab", max_size=12), st.text("cd", max_size=12), st.integers(6, 20), st.sampled_from(["left", "right"]))
def test_a_row_is_the_template_of_its_shortened_columns(first, second, limit, side):
    def encode(text):
        return [1, *text.encode(), 2]

    ids = TokenIds(128, bos_id=1, eos_id=2, encode=encode, decode=lambda ids: bytes(ids).decode())
    options = {"text": Template("<{0}|{1}>"), "label": 2, "max_length": limit, "truncation_side": side}
    data = ClassificationDataModule([(first, second, "x"), ("a", "", "x")], tokenizer=ids, **options)
    batch = only_batch(data)
    row = batch.indices.tolist().index(0)
    assert batch.lengths["text"][row] == min(limit, len(first + second) + 5)
    assert batch["input_ids"][row, [0, batch.lengths["text"][row] - 1]].tolist() == [1, 2]
    text = data.decode(batch)[row]
    assert (text[0], text[-1]) == ("<", ">")
    for whole, kept in zip((first, second), text[1:-1].split("|"), strict=True):
        assert whole.endswith(kept) if side == "left" else whole.startswith(kept)


@pytest.mark.network
@pytest.mark.parametrize("name", ["google-t5/t5-small", "openai-community/gpt2"])
def test_the_ids_are_those_of_the_joined_text(name):
    theirs = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(name)
    rows = [{"article": "Long rivers wind slowly through the plain", "target": "Rivers"}]
    for kept, side in (rows[0]["article"], None), ("Long rivers", "right"), ("the plain", "left"):
        expected = theirs(f"summarize: {kept}\nTL;DR:")["input_ids"]
        source = {"template": "summarize: {article}\nTL;DR:"}
        data = Seq2SeqDataModule(rows, source=source, tokenizer=name, max_length=len(expected), truncation_side=side)
        assert only_batch(data)["input_ids"].tolist() == [expected]


def test_it_stands_for_one_side_of_a_pair_a_target_and_a_reference():
    pair = ClassificationDataModule(ROWS, text=["title", Template("{{{title}}} {title}")], tokenizer=CharVocab())
    assert pair.decode(only_batch(pair)) == ["one two{one two} one two"]
    target = Field(Template("{title}!"), reverse=True)
    for references, expected in (None, "one two!"), (Template("{label}: {title}"), "x: one two"):
        data = Seq2SeqDataModule(ROWS, ROWS, source="body", target=target, references=references, tokenizer=CharVocab())
        (batch,) = data.val_dataloader()
        assert (data.decode(batch), batch.references) == (["!owt eno"], [[expected]])


def test_a_row_with_nothing_but_fixed_text_is_empty(caplog):
    rows = [{"source": "a", "target": "b"}, {"source": " ", "target": "b"}]
    assert only_batch(Seq2SeqDataModule(rows, source=Template("say: {source}"))).num_rows == 1
    assert "1 dropped for an empty source" in caplog.text


def test_other_fixed_text_is_not_taken_from_the_cache():
    ClassificationDataModule(ROWS, text="body").tokenizers["text"].save("words.json")
    for word in "ab":
        data = ClassificationDataModule(ROWS, text=Template(word + " {body}"), tokenizer="words.json")
        assert data.decode(only_batch(data)) == [f"{word} a b c d e f g h"]


def test_a_checkpoint_brings_the_side_of_truncation():
    later = ClassificationDataModule(test=ROWS, text="body")
    later.load_state_dict(
        ClassificationDataModule(ROWS, text="body", max_length=3, truncation_side="left").state_dict()
    )
    assert later.decode(next(iter(later.test_dataloader()))) == ["g h"]


@pytest.mark.parametrize(
    ("trained", "given"),
    [
        (Template("say {title}"), "title"),
        (Template("say {title}"), Template("tell {title}")),
        ("title", Template("say {title}")),
    ],
)
def test_evaluation_stops_without_the_checkpoints_template(trained, given):
    state = ClassificationDataModule(ROWS, text=trained).state_dict()
    with pytest.raises(ValueError, match=r"the Template of text \(pass text=(Template\('say {column}'\)|'column')"):
        ClassificationDataModule(test=ROWS, text=given).load_state_dict(state)
    for meant in trained, Template("{body}"):
        ClassificationDataModule(test=ROWS, text=meant).load_state_dict(state)


def test_prediction_needs_no_template_of_a_target():
    state = Seq2SeqDataModule(ROWS, source="body", target=Template("is {title}")).state_dict()
    Seq2SeqDataModule(predict=ROWS, source="body").load_state_dict(state)
    with pytest.raises(ValueError, match="the Template of target"):
        Seq2SeqDataModule(test=ROWS, source="body", target="title").load_state_dict(state)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("no column", "needs a column in braces"),
        ("{title} }", "encloses no column"),
        ("{title.__class__}", r"no column 'title\.__class__'"),
        ("{title!r:>9}", "no column 'title!r:>9'"),
        ("far too many fixed words {title}", r"line 2: in the text, max_length leaves no room"),
    ],
)
def test_refusals(template, message):
    with pytest.raises(ValueError, match=message):
        ClassificationDataModule(write_csv("train.csv", ROWS), text=Template(template), max_length=6).setup("fit")
