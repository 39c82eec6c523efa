import json

import pandas as pd
import pyarrow as pa
import pytest

from lightning_text_buckets.corpus import CorpusFile, Wanted
from lightning_text_buckets.corpus.values import parse_json, value_of
from tests.corpus.reading import LABELLED, PAIRS, TEXT_ONLY, corpus, labelled, places, read, refusal, write

RECORDS = [{"text": "a\u2028é 😀", "label": 1, "other": {"x": [1]}}, {"label": 0, "text": "2024-01-01"}]
ROWS = [("a\u2028é 😀", "1"), ("2024-01-01", "0")]


def as_lines(records, end="\n", **options):
    return "".join(json.dumps(record, **options) + end for record in records)


@pytest.mark.parametrize("name", ["a.json", "a.JSONL", "a.txt"])
@pytest.mark.parametrize(
    "content",
    [
        as_lines(RECORDS),
        "\ufeff" + as_lines(RECORDS, "\r\n\r\n", ensure_ascii=False).rstrip(),
        as_lines(RECORDS, indent=2),
        json.dumps(RECORDS),
        json.dumps(RECORDS, indent=2),
    ],
    ids=["lines", "untidy lines", "indented records", "array", "indented array"],
)
def test_every_layout_under_every_name(name, content):
    assert read(write(name, content)) == ROWS


def test_numbers_and_booleans_are_text_as_written():
    values = ["1", "2.50", "1e5", "true", "12345678901234567890123"]
    content = "".join(f'{{"text": {value}, "label": {value}}}\n' for value in [*values, "null", "NaN"])
    assert read(write("a.jsonl", content)) == [(value, value) for value in [*values, "", ""]]


@pytest.mark.parametrize("blank", ["", "\n"], ids=["parsed by Arrow", "parsed by Python"])
def test_lists(blank):
    records = [
        {"text": ["One.", "Two."], "ids": [5, 6], "label": [0, 2], "flag": True},
        {"text": [], "ids": [], "label": [], "flag": False},
    ]
    wanted = {"text": Wanted(("text", "ids")), "label": Wanted(("label", "flag"), "label")}
    expected = [(["One.", "Two."], [5, 6], ["0", "2"], "true"), ([], [], [], "false")]
    assert read(write("a.jsonl", as_lines(records) + blank), wanted) == expected


def test_a_lone_value_among_lists_is_a_list_of_one():
    records = [{"text": "a", "label": ["x", "y"]}, {"text": "b", "label": "word"}, {"text": "c", "label": None}]
    assert [row[1] for row in read(write("a.jsonl", as_lines(records)))] == [["x", "y"], ["word"], []]


def test_nested_keys_and_rows_that_are_lists():
    nested = write("a.jsonl", as_lines([{"translation": {"en": "cat", "de": "Katze"}}]))
    wanted = {"source": Wanted(("translation.en",)), "target": Wanted(("translation.de",))}
    assert read(nested, wanted) == [("cat", "Katze")]
    assert "'translation.en', 'translation.de'" in refusal(nested, PAIRS)
    assert read(write("b.jsonl", '["a", "b"]\n["c", "d"]\n'), PAIRS) == [("a", "b"), ("c", "d")]
    assert read(write("c.json", '[["a", "b"], ["c", "d"]]'), PAIRS) == [("a", "b"), ("c", "d")]


@pytest.mark.parametrize("as_array", [False, True])
def test_a_large_file_comes_in_blocks(as_array):
    records = [{"text": f"{n} é " * 20, "label": n} for n in range(15_000)]
    records[7000]["text"] = "long " * 500_000
    content = "[" + as_lines(records, ",\n").rstrip(",\n") + "]" if as_array else as_lines(records)
    name = write("a.json", content)
    assert len(list(corpus(name).blocks())) > 2
    assert read(name) == [(record["text"], str(record["label"])) for record in records]
    assert places(name)[-1] == "a.json, line 15000"


GOOD = '{"text": "a", "label": 1}'


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        ('{"text": "a"}', "the key 'label' is missing"),
        ('{"text": "a", "label": 1,}', "not valid JSON"),
        ('{"text": {"a": 1}, "label": 1}', "`text` must be"),
        ('{"text": [0.5], "label": 1}', "`text` must be"),
        ('{"text": [1, 2], "label": 1}', "`text` must be"),
        ('{"text": "\\udc00", "label": 1}', "valid Unicode"),
        ("null", "a row must hold"),
        ('["a", 1]', "as in the first row"),
        pytest.param('{"text": "a", "label": 1, "x": ' + "[" * 200_000 + "]" * 200_000 + "}", "too deeply", id="deep"),
        pytest.param('{"text": "' + "a" * 3_000_000 + '", "label": 1}', "max_record_bytes=", id="large"),
    ],
)
@pytest.mark.parametrize("template", ["{good}\n{bad}\n{good}\n", "[{good},\n{bad},\n{good}]"])
def test_refusals_name_the_line(template, bad, words):
    message = refusal(CorpusFile(write("a.json", template.format(good=GOOD, bad=bad)), max_record_bytes=500_000))
    assert message.startswith("a.json, line 2: ")
    assert words in message


@pytest.mark.parametrize("content", [f"[{GOOD}, {GOOD}", f"[{GOOD},", f"[{GOOD}] {GOOD}", f"{GOOD}\n{GOOD[:-5]}"])
def test_a_file_that_is_cut_short_or_runs_on_is_refused(content):
    assert "not valid JSON" in refusal(write("a.json", content))


COLUMNS = {"source": ["good day", "thank you", "see you"], "target": ["guten Tag", "danke", "bis bald"]}
NUMBERED = {key: dict(enumerate(column)) for key, column in COLUMNS.items()}


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    ("table", "wanted"),
    [
        (COLUMNS, PAIRS),
        (COLUMNS, labelled("source", required=False)),
        (NUMBERED, PAIRS),
        (NUMBERED, labelled(0, 1)),
        (dict(enumerate(RECORDS)), labelled(0, 1)),
    ],
)
def test_an_object_of_columns_is_not_one_row(table, wanted, indent):
    assert "pandas.read_json" in refusal(write("a.json", json.dumps(table, indent=indent)), wanted)


def test_one_row_of_lists_can_still_be_read(recwarn):
    row = [tuple(COLUMNS.values())]
    assert read(CorpusFile(write("a.json", json.dumps(COLUMNS)), format="jsonl"), PAIRS) == row
    assert read(write("b.json", json.dumps([COLUMNS])), PAIRS) == row
    assert read(write("c.jsonl", as_lines([COLUMNS] * 2)), PAIRS) == row * 2
    assert not recwarn
    assert "format='jsonl'" in refusal(write("d.jsonl", as_lines([COLUMNS])), PAIRS)
    assert read(write("e.jsonl", '{"text": [1, 2]}'), TEXT_ONLY) == [([1, 2],)]


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a.txt"])
@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    ("document", "key", "wanted"),
    [
        ({"train": ROWS, "test": [["set an alarm", "alarm"]]}, "train", labelled(0, 1)),
        ({"version": 1.1, "tags": ["x"], "none": {}, "data": RECORDS, "more": None}, "data", LABELLED),
        ({"splits": {"test": [], "train": RECORDS}}, "splits.train", LABELLED),
        ({"v1.0": RECORDS}, "v1.0", LABELLED),
    ],
)
def test_records_names_the_key_that_holds_the_rows(document, key, wanted, indent, name):
    write(name, json.dumps(document, indent=indent))
    assert read(CorpusFile(name, records=key), wanted) == ROWS
    assert "records=" in refusal(name, wanted)


def test_records_are_read_a_few_at_a_time_from_each_object():
    page = {"skipped": RECORDS * 50, "rows": RECORDS * 50}
    name = write("a.json", as_lines([page, page]))
    assert read(CorpusFile(name, records="rows", max_record_bytes=200)) == ROWS * 100
    assert "records=" in refusal(CorpusFile(write("b.json", json.dumps(page)), max_record_bytes=200))
    assert len({corpus(CorpusFile(name, records=key)).fingerprint() for key in (None, "rows", "skipped")}) == 3


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ('{"train": [], "a": {"b": []}, "rows": 1}', "'train', 'a.b'"),
        (f'{{"rows": [{GOOD}], "rows": []}}', "twice"),
        (f'{{"rows": [{GOOD}], "other": [1, ', "not valid JSON"),
        (f'{{"rows": [{GOOD}]', "not valid JSON"),
        (f'{{"rows": [{GOOD}], 1: 2}}', "not valid JSON"),
        (f"[{GOOD}]", "no list under 'rows'"),
        ("[1]", "no object"),
    ],
)
def test_records_that_cannot_be_found_or_trusted(content, words):
    assert words in refusal(CorpusFile(write("a.json", content), records="rows"), TEXT_ONLY)


def test_records_is_refused_for_other_formats():
    assert "records= is for JSON" in refusal(CorpusFile(write("a.csv", "text,label\n"), records="rows"))
    assert "records=" in refusal({"text": CorpusFile("a.csv", records="rows")}, TEXT_ONLY)


@pytest.mark.parametrize("indent", [None, 1])
def test_records_enters_lists_and_gives_each_row_the_keys_of_its_parents(indent):
    passages = [{"qas": [{"q": "a"}, {"q": "b", "title": "own"}], "context": "one"}, {"context": "none", "qas": []}]
    articles = [
        {"passages": passages, "title": "A"},
        {"title": "B", "passages": [{"context": "two", "qas": [{"q": "c"}]}]},
    ]
    name = write("a.json", json.dumps({"data": articles, "version": 2}, indent=indent))
    wanted = {"text": Wanted(("q", "context", "title", "version"))}
    rows = [("a", "one", "A", "2"), ("b", "one", "own", "2"), ("c", "two", "B", "2")]
    assert read(CorpusFile(name, records="data.passages.qas"), wanted) == rows
    write(name, as_lines(passages))
    assert read(CorpusFile(name, records="qas"), {"text": Wanted(("q", "context"))}) == [("a", "one"), ("b", "one")]


def test_xquad(corpora):
    file = CorpusFile(corpora / "xquad/xquad.en.json", records="data.paragraphs.qas")
    rows = read(file, {"text": Wanted(("context", "answers.0.text"))})
    assert (len(rows), len({context for context, _ in rows})) == (1190, 240)
    assert all(answer in context for context, answer in rows)


def in_a_file(records):
    return write("a.jsonl", as_lines(records))


@pytest.mark.parametrize("container", [in_a_file, list, pa.Table.from_pylist, pd.DataFrame])
def test_dots_enter_lists(container):
    records = [{"Items": [{"Out": "a"}, {"Out": "b"}], "word": "xy"}, {"Items": [{"Out": "c"}], "word": "z"}]
    assert read(container(records), {"text": Wanted(("Items.0.Out",))}) == [("a",), ("c",)]
    assert "'Items.1.out' is missing" in refusal(container(records), {"text": Wanted(("items.1.out",))})
    assert "is missing" in refusal(container(records), {"text": Wanted(("word.0",))})


@pytest.mark.parametrize("key", ["references", "References"])
@pytest.mark.parametrize("before", [1, 3000], ids=["the same block", "a later block"])
@pytest.mark.parametrize("container", [in_a_file, list, lambda records: write("a.json", json.dumps(records))])
def test_an_optional_key_that_the_first_record_lacks_is_refused(container, before, key):
    plain = {"source": "a" * 400, "target": "b"}
    split = container([plain] * before + [plain | {key: "c"}])
    assert "'references', which the first record lacks" in refusal(split, PAIRS)
    assert len(read(split, PAIRS, strict=False)) == before + 1


def test_a_null_or_an_unread_label_may_come_late():
    assert len(read([{"source": "a", "target": "b"}, {"source": "a", "target": "b", "references": None}], PAIRS)) == 2
    assert read([{"text": "a"}, {"text": "b", "label": 1}], TEXT_ONLY) == [("a",), ("b",)]


def test_an_optional_column_in_one_file_of_several_is_refused_in_any_order():
    files = [write("1.csv", "source,target\na,b\n"), write("2.csv", "source,target,references\na,b,c\n")]
    shards = corpus(files, PAIRS, stream=True)
    list(shards.blocks_of(1))
    with pytest.raises(ValueError, match=r"2.csv gives 'references'.* 1.csv gives 'source'"):
        list(shards.blocks_of(0))


def test_half_an_emoji():
    name = in_a_file([{"text": "cut \ud83d", "label": "😀", "chat": [{"content": "\ude00!"}]}] * 2)
    assert "errors='replace'" in refusal(name)
    assert read(CorpusFile(name, errors="replace"))[0] == ("cut \ufffd", "😀")
    block = next(corpus(CorpusFile(name, errors="ignore"), {"chat": Wanted(("chat",), "value")}).blocks())
    assert value_of(block.fields["chat"][0][0].as_py()) == [{"content": "!"}]


@pytest.mark.parametrize("depth", [101, 100_000])
def test_the_limit_on_depth(depth):
    deep, wanted = "[" * depth + "]" * depth, {"chat": Wanted(("chat",), "value")}
    assert "the limit is 100 levels" in refusal(write("a.jsonl", f'{{"chat": {deep}}}'), wanted)
    with pytest.raises(ValueError, match="the limit is 100 levels"):
        parse_json(deep)
    allowed = "[" * 100 + "]" * 100
    assert json.dumps(parse_json(allowed)) == allowed
    assert next(corpus(write("a.jsonl", f'{{"chat": {allowed}}}'), wanted).blocks())


def test_a_header_among_arrays_is_refused():
    name = write("a.json", '[["source", "target"], ["a", "b"]]')
    assert "'source', 'target' looks like a header" in refusal(name, PAIRS)
    assert len(read(name, PAIRS, header=False)) == 2


def test_where_refuses_a_value_that_misses_by_case():
    name = in_a_file([{"text": part, "part": part} for part in ("dev", "test", "Dev")])

    def kept(values, **options):
        return [text for (text,) in read(CorpusFile(name, where={"part": values}), TEXT_ONLY, **options)]

    assert refusal(CorpusFile(name, where={"part": "dev"}), TEXT_ONLY).startswith("a.jsonl, line 3: where= leaves out")
    assert kept(["dev", "Dev"]) == ["dev", "Dev"]
    assert kept({"dev": True, "Dev": False}) == kept("dev", strict=False) == ["dev"]


NESTED = {"text": Wanted(("text",), within=("data", "posts")), "value": Wanted(("meta",), "value")}
POSTS = [{"text": "a", "meta": {"n": [1]}}, {"text": "b", "meta": {"n": []}}]


@pytest.mark.parametrize(
    "content",
    [
        json.dumps({"version": 1, "data": [{"posts": []}, {"posts": POSTS}]}, indent=1),
        json.dumps({"data": POSTS}),
        as_lines({"posts": [post]} for post in POSTS),
        as_lines({"data": [{"x": 1}, {"x": 2}]} | post for post in POSTS),
        pd.DataFrame(POSTS).to_parquet(),
    ],
    ids=["both lists", "the outer list", "the inner list", "no nesting", "parquet"],
)
def test_records_are_found_in_the_lists_that_a_field_names_and_a_value_may_be_an_object(content):
    name = write("a.parquet" if isinstance(content, bytes) else "a.json", content)
    (block,) = corpus(name, NESTED).blocks()
    assert block.fields["text"][0].to_pylist() == ["a", "b"]
    assert list(map(value_of, block.fields["value"][0].to_pylist())) == [post["meta"] for post in POSTS]
