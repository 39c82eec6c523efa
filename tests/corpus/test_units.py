"""The units of a file have its rows, its places and its errors."""

import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings, strategies as st

from lightning_text_buckets.corpus import CorpusError, CorpusFile, Wanted
from tests.corpus.reading import LABELLED, TEXT_ONLY, corpus, refusal, rows_of, write

ROWS = [{"text": f"größe {number} of them", "label": "abc"[number % 3]} for number in range(400)]
JSONL = [json.dumps(row, ensure_ascii=False) for row in ROWS]
TEXTS = {
    "jsonl": (JSONL, {"path": "a.jsonl"}, LABELLED),
    "filtered": (JSONL, {"path": "a.json", "where": {"label": "b"}}, LABELLED),
    "lines": ([row["text"] for row in ROWS], {"path": "a.txt", "header": True}, {"text": Wanted(("text",))}),
    "fasttext": ([f"__label__{row['label']} {row['text']}" for row in ROWS], {"path": "a.txt"}, TEXT_ONLY),
    "plain table": (
        ["text\tlabel", *(f'"{row["text"]}\t{row["label"]}' for row in ROWS)],
        {"path": "a.tsv", "quoting": False},
        LABELLED,
    ),
}


def placed(blocks):
    blocks = list(blocks)
    return rows_of(blocks), [block.locate(row) for block in blocks for row in range(len(block))]


def by_units(opened, size=2000):
    return placed(block for unit in opened.units_of(0, size) for block in opened.blocks_of_unit(unit))


@pytest.mark.parametrize("kind", TEXTS)
@settings(max_examples=6)
@given(
    size=st.integers(1500, 3000),
    end=st.sampled_from(["\n", "\r\n"]),
    blank_every=st.integers(2, 30),
    last=st.sampled_from(["", "\n", "\n\n\n"]),
    options=st.fixed_dictionaries({"keep_blank": st.booleans(), "stream": st.booleans()}),
)
def test_the_units_of_a_text_have_its_rows_and_lines(kind, size, end, blank_every, last, options):
    lines, file, wanted = TEXTS[kind]
    text = end.join(line + 2 * end * (number % blank_every == 1) for number, line in enumerate(lines))
    write(file["path"], f"\ufeff{text}{last}")
    opened = corpus(CorpusFile(**file), wanted, **options)
    assert len(opened.units_of(0, size)) > 2
    assert by_units(opened, size) == placed(opened.blocks())


def test_parquet_is_split_between_row_groups():
    pq.write_table(pa.Table.from_pylist(ROWS), "a.parquet", row_group_size=150)
    opened = corpus("a.parquet")
    assert [unit.span for unit in opened.units_of(0, 10)] == [range(1), range(1, 2), range(2, 3)]
    assert by_units(opened, 10) == placed(opened.blocks())


@pytest.mark.parametrize("line", [b'{"text": ', b'{"label": "a"}', b'{"text": "\xff", "label": "a"}'])
def test_an_error_in_a_later_unit_names_the_line_in_the_file(line):
    write("a.jsonl", "\n".join(JSONL).encode().replace(JSONL[333].encode(), line))
    with pytest.raises(CorpusError, match="line 334") as raised:
        by_units(corpus("a.jsonl"))
    assert str(raised.value) == refusal("a.jsonl")


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.csv", "text,label\n" + '"one\ntwo",a\n' * 400, {}),
        ("a.json", "[\n" + ",\n".join(JSONL) + "\n]", {}),
        ("a.jsonl.gz", gzip.compress("\n".join(JSONL).encode()), {}),
        ("a.jsonl", "\n".join(JSONL).encode("utf-16"), {"encoding": "utf-16"}),
    ],
    ids=["quoted", "array", "compressed", "utf-16"],
)
def test_a_file_in_which_a_line_break_need_not_end_a_row_is_one_unit(name, content, options):
    (unit,) = corpus(CorpusFile(write(name, content), **options)).units_of(0, 100)
    assert (unit.is_whole, len(rows_of(unit.blocks()))) == (True, 400)
