import datetime
import re
import sys
import zipfile

import openpyxl
import pytest

from lightning_text_buckets.corpus import CorpusError, CorpusFile
from tests.corpus.reading import PAIRS, TEXT_ONLY, corpus, labelled, places, read, refusal, write

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

HEADER = ("text", "label")
ROWS = [('say "hi",\ttwice\n ', "a"), ("007", "b")]


def workbook(name="a.xlsx", **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(name)
    return name


def edit_sheet(name, pattern, replacement):
    with zipfile.ZipFile(name) as archive:
        members = {member: archive.read(member) for member in archive.namelist()}
    sheet, count = re.subn(pattern, replacement, members["xl/worksheets/sheet1.xml"].decode())
    assert count
    with zipfile.ZipFile(name, "w") as archive:
        for member, content in (members | {"xl/worksheets/sheet1.xml": sheet}).items():
            archive.writestr(member, content)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "rows",
    [
        pytest.param([HEADER, *ROWS], id="clean"),
        pytest.param([["Reviews"], [], ["TEXT ", "Label"], ROWS[0], [], [" "], ROWS[1]], id="title and blank rows"),
        pytest.param([[None, *row] for row in [[], HEADER, *ROWS]], id="from B2"),
        pytest.param([HEADER, [*ROWS[0], None, "a note"], HEADER, ROWS[1]], id="a note and the header again"),
    ],
)
def test_a_sheet_reads_as_a_table(rows, stream):
    assert read(workbook(data=rows), stream=stream) == ROWS


def test_places_are_the_rows_of_the_sheet():
    name = workbook(data=[["Title"], [], HEADER, *ROWS])
    assert places(name) == ["a.xlsx, sheet 'data', line 4", "a.xlsx, sheet 'data', line 5"]


def test_values_are_written_as_in_the_other_formats():
    values = [3, 2.0, 0.25, True, datetime.date(2024, 2, 1), datetime.datetime(2024, 2, 1, 9, 30), None, "a_x000D_"]
    texts = ["3", "2", "0.25", "true", "2024-02-01", "2024-02-01 09:30:00", "", "a\r"]
    assert read(workbook(data=[HEADER, *((value, " x\n") for value in values)])) == [(text, "x") for text in texts]


def test_headers_are_questioned_as_in_a_csv():
    assert read(workbook(data=[("Go.", "Va !"), ("Hi.", "Salut !")]), PAIRS) == [("Go.", "Va !"), ("Hi.", "Salut !")]
    assert "header=True" in refusal(workbook(data=[(0, 1), ("Go.", "Va !")]), PAIRS)
    assert read(workbook(data=[HEADER, *ROWS]), labelled(0, 1), header=True) == ROWS
    assert "line 3" in refusal(workbook(data=[HEADER, ROWS[0], HEADER[::-1]]))


def test_blank_rows_are_kept_for_prediction():
    name = workbook(data=[["text"], ["first"], [" "], [], ["last"], [""]])
    assert read(name, TEXT_ONLY, keep_blank=True) == [("first",), (" ",), ("",), ("last",)]


def test_a_sheet_is_chosen_by_name_or_position():
    name = workbook(empty=[], train=[HEADER, ROWS[0]], test=[HEADER, ROWS[1]])
    assert "'train', 'test'. Choose one with CorpusFile(..., sheet=)" in refusal(name)
    assert read(name, strict=False) == ROWS[:1]
    assert read(CorpusFile(name, sheet="test")) == read(CorpusFile(name, sheet=2)) == ROWS[1:]
    assert "'empty', 'train', 'test'" in refusal(CorpusFile(name, sheet="val"))
    assert "sheet=" in refusal(workbook("b.xlsx", notes=[["Read me"]], data=[HEADER, *ROWS]))
    assert len({corpus(CorpusFile(name, sheet=sheet)).fingerprint() for sheet in (None, 0, "train", "test")}) == 4


def test_a_formula_gives_its_saved_value():
    name = workbook(data=[(*HEADER, "unread"), ("=1+1", "a", "=A2")])
    assert "line 2: a formula here has no saved value" in refusal(name)
    edit_sheet(name, r"<f>1\+1</f><v ?(/>|></v>)", "<f>1+1</f><v>2</v>")
    assert read(name) == [("2", "a")]


def test_the_declared_size_of_a_sheet_is_not_trusted():
    name = workbook(data=[HEADER, *ROWS])
    edit_sheet(name, 'ref="A1:B3"', 'ref="A1:B2"')
    assert read(name) == ROWS
    edit_sheet(name, '<row r="3"', '<row r="2000000000"')
    assert "at most 1,048,576 rows" in refusal(name)


def test_a_huge_cell_is_refused_before_openpyxl_reads_it(monkeypatch):
    name = workbook(data=[HEADER, *ROWS])
    assert "line 2: the record is longer than 12 bytes" in refusal(CorpusFile(name, max_record_bytes=12))
    edit_sheet(name, "</sheetData>", f'<row><c t="inlineStr"><is><t>{"a" * 20_000_000}</t></is></c></row></sheetData>')
    monkeypatch.setattr(openpyxl, "load_workbook", None)
    assert "the record is longer than 16,777,216 bytes" in refusal(name)


def test_refusals(monkeypatch):
    name = workbook(data=[HEADER, *ROWS])
    assert "sheet= is for a workbook" in refusal(CorpusFile(write("a.csv", "text,label\n"), sheet=0))
    with pytest.raises(CorpusError, match="`sheet` must be"):
        CorpusFile(name, sheet=-1)
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    assert "lightning-text-buckets[xlsx]" in refusal(name)
