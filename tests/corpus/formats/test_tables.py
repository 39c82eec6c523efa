import csv
import io

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings, strategies as st

from lightning_text_buckets.corpus import CorpusFile, Wanted
from lightning_text_buckets.corpus.formats.records import Dialect, Records
from lightning_text_buckets.corpus.formats.text import Lines
from tests.corpus.reading import LABELLED, PAIRS, TEXT_ONLY, corpus, labelled, places, read, refusal, write

CLEAN = 'text,label\n"Hello, wörld",a\nplain,b\n"say ""hi""",a\n'
ROWS = [("Hello, wörld", "a"), ("plain", "b"), ('say "hi"', "a")]
BOTH = {"text": Wanted((0, 1))}
FILLER = "an ordinary sentence of no interest at all, written to fill the file\tx\n" * 20_000


def written(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(CLEAN, id="clean"),
        pytest.param("\ufeff" + CLEAN, id="BOM"),
        pytest.param(CLEAN.replace("\n", "\r\n"), id="CRLF"),
        pytest.param(CLEAN.replace("\n", "\r\r\n"), id="CRCRLF"),
        pytest.param(CLEAN.replace("\n", "\r"), id="CR"),
        pytest.param(CLEAN.rstrip(), id="no final newline"),
        pytest.param("\n" + CLEAN.replace("\n", "\n\n  \n,\n"), id="blank rows"),
        pytest.param("My reviews\n" + CLEAN, id="title"),
        pytest.param("My reviews,\n,\n" + CLEAN, id="title from a spreadsheet"),
        pytest.param("Exported:,today\n\n" + CLEAN, id="details above"),
        pytest.param("sep=,\n" + CLEAN, id="sep line"),
        pytest.param(CLEAN.replace("text,label", "TEXT , Label "), id="header case and spaces"),
        pytest.param(CLEAN.replace("\n", ",\n"), id="trailing delimiter"),
        pytest.param(CLEAN.replace(",b", ", b "), id="spaces around a label"),
        pytest.param(CLEAN.replace("plain", "\ufefftext,label\nplain"), id="joined with cat"),
        pytest.param('label, text\na, "Hello, wörld"\nb, plain\na, "say ""hi"""\n', id="padded"),
        *(
            pytest.param(written([("text", "label"), *ROWS], delimiter=mark, quoting=quoting), id=f"{mark}{quoting}")
            for mark in ";\t|"
            for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_ALL)
        ),
    ],
)
def test_untidy_files_read_as_the_clean_one(content):
    assert read(write("a.csv", content)) == ROWS


def test_values_stay_text():
    values = ["NA", "null", "007", "1e5", "True", "2024-01-01"]
    content = "text,label\n" + "".join(f"{value},{value}\n" for value in values)
    assert read(write("a.csv", content)) == [(value, value) for value in values]


def test_large_fields_cross_blocks_and_keep_their_lines():
    rows = [("한" * 400_000, "a"), ("line\n" * 500_000, "b"), ("last", "c")]
    name = write("a.csv", written([("text", "label"), *rows]))
    assert read(name) == rows
    assert places(name) == ["a.csv, line 2", "a.csv, line 3", "a.csv, line 500004"]


def test_places_are_physical_lines():
    name = write("a.csv", 'Title\n\ntext,label\n"one\ntwo",a\n\nthree,b\n')
    assert places(name) == ["a.csv, line 4", "a.csv, line 7"]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.tuples(*[st.text('ab é",\t\r\n', max_size=6)] * 2), min_size=1, max_size=8),
    st.sampled_from(",\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_the_csv_module_writes_comes_back(rows, delimiter, quoting):
    rows = [(first, f"{second}a") for first, second in rows]
    name = write("a.csv", written(rows, delimiter=delimiter, quoting=quoting))
    assert read(CorpusFile(name, delimiter=delimiter, quoting=True, header=False), BOTH) == rows


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(*[st.text('a" ', min_size=1, max_size=5).filter(str.strip)] * 2), min_size=1, max_size=8))
def test_quoting_never_swallows_a_row_of_a_tsv(rows):
    name = write("a.tsv", "".join(f"{first}\t{second}\n" for first, second in rows))
    try:
        found = read(name, BOTH, header=False)
    except ValueError as error:
        found = read(CorpusFile(name, quoting=False), BOTH, header=False) if "quoting=" in str(error) else []
    assert len(found) == len(rows)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "texts",
    [
        ['"never closed', "b", "c"],
        ['"opens', "between", 'closes"'],
        ['"Quoted" and more', 'a 5" nail', '"wrapped"'],
        ['"Just a quotation"', "b", "c"],
        ["a lone\rCR", "b"],
    ],
)
def test_stray_quotes_in_a_tsv_stay(texts, stream):
    rows = [(text, "x") for text in texts]
    for order in (slice(None), slice(None, None, -1)):
        content = "".join("\t".join(row[order]) + "\n" for row in [("text", "label"), *rows])
        assert read(write("a.tsv", content), stream=stream) == rows


@pytest.mark.parametrize("text", ['say "hi"', "a\ttab", "two\nlines"])
def test_a_tsv_with_csv_quoting_is_unquoted(text):
    rows = [("first", "a"), (text, "b"), ("last", "c")]
    assert read(write("a.tsv", written([("text", "label"), *rows], delimiter="\t"))) == rows


@pytest.mark.parametrize(
    "content", ['"text"\t"label"\n"one, two"\t1\n"three"\t2\n', 'text\tlabel\n"one, two"\t1\nthree\t2\n']
)
def test_quotes_that_r_and_spreadsheets_add_to_a_tsv_are_removed(content):
    assert read(write("a.tsv", content)) == [("one, two", "1"), ("three", "2")]


def test_late_evidence_decides_how_early_rows_are_read():
    early = 'text\tlabel\n"wrapped"\tx\n'
    quoted = write("quoted.tsv", early + FILLER + '"say ""hi"""\tx\n')
    raw = write("raw.tsv", early + FILLER + '"Hi" he said\tx\n')
    assert read(quoted)[0] == ("wrapped", "x")
    assert read(raw)[0] == ('"wrapped"', "x")
    assert read(raw, stream=True) == read(raw)
    assert "already been streamed" in refusal(quoted, stream=True)
    assert read(CorpusFile(quoted, quoting=True), stream=True) == read(quoted)


def test_a_stream_waits_for_the_first_quote_to_decide():
    name = write("a.tsv", "text\tlabel\n" + FILLER + '"say ""hi"""\tx\n')
    assert read(name, stream=True)[-1] == ('say "hi"', "x")


def test_an_open_quote_in_a_tsv_is_not_held_to_the_size_limit():
    name = write("a.tsv", 'text\tlabel\n"open\tx\n' + FILLER)
    assert len(read(CorpusFile(name, max_record_bytes=1000))) == 20_001


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.tsv", 'text\tlabel\n"say ""hi"""\ta\n"open\tb\n', ["a.tsv, line 3", "line 2", "quoting="]),
        ("a.csv", 'text,label\nok,a\n"Hi" he said,b\n', ["a.csv, line 3", "quoting=False"]),
        ("a.csv", 'text,label\nok,a\n"cut, sho', ["a.csv, line 3", "never closed"]),
        ("a.csv", 'text,label\n"opens,a\nmiddle,b\ncloses",c\n', ["a.csv, line 2", "quoting=False"]),
        ("a.csv", 'text,label\n"x\ny",a\none, two,b\n', ["a.csv, line 4", "expected 2", "found 3"]),
        ("a.tsv", "text\tlabel\nok\ta\nshort\n", ["a.tsv, line 3", "expected 2", "found 1"]),
        ("a.csv", "Title\nsentence,tag\nok,a\n", ["a.csv, line 2", "'sentence', 'tag'", "text="]),
        ("a.csv", "text,text,label\na,b,c\n", ["a.csv, line 1", "[0, 1]", "header=True"]),
        ("a.csv", "shuffled,a\ntext,label\nok,b\n", ["a.csv, line 1", "line 2", "header=True"]),
        ("a.csv", "text,label\nok,a\ncafé,b\n".encode("latin-1"), ["a.csv, line 3", "encoding="]),
        ("a.csv", "text,label\nok,é".encode()[:-1], ["a.csv, line 2", "encoding="]),
        ("a.csv", "text,label\n", ["a.csv holds no rows"]),
        ("a.csv", "", ["a.csv holds no rows"]),
        ("a.xlsx", "PK", ["a.xlsx", "save it as CSV"]),
    ],
)
def test_refusals_name_the_place_and_the_remedy(name, content, words):
    message = refusal(write(name, content))
    assert all(word in message for word in words), message


def test_the_remedies_work():
    joined = write("a.csv", 'text,label\n"opens,a\ncloses",c\n')
    assert read(CorpusFile(joined, quoting=False)) == [('"opens', "a"), ('closes"', "c")]
    assert read(CorpusFile(joined, quoting=True)) == [("opens,a\ncloses", "c")]
    assert read(write("b.csv", "Reviews,2024\ntext,label\nok,b\n"), header=True) == [("ok", "b")]


def test_prose_with_a_comma_and_a_line_break_is_one_field():
    assert read(write("a.csv", 'text,label\n"Well, yes\nand no",a\n')) == [("Well, yes\nand no", "a")]


def test_a_quote_inside_an_unquoted_csv_field_is_text():
    assert read(write("a.csv", 'text,label\na 5" nail,a\n"b, c",b\n')) == [('a 5" nail', "a"), ("b, c", "b")]


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16", "utf-8-sig", "gb18030"])
def test_encodings(encoding):
    assert read(CorpusFile(write("a.csv", CLEAN.encode(encoding)), encoding=encoding)) == ROWS


def test_a_bad_byte_far_into_a_file_has_its_line():
    assert "line 20002" in refusal(write("a.tsv", f"text\tlabel\n{FILLER}".encode() + b"\xff\tx\n"))


@pytest.mark.parametrize("field", ["x" * 2000, '"' + "x\n" * 1000 + '"', '"' + "x\n" * 1000])
def test_a_record_past_the_limit_is_refused(field):
    message = refusal(CorpusFile(write("a.csv", f"text,label\nok,a\n{field},b\n"), max_record_bytes=1000))
    assert "a.csv, line 3" in message
    assert "max_record_bytes=" in message


def test_positions_mean_no_header():
    news = write("a.csv", '"3","Title","Body, long"\n"1","Other","Text"\n')
    assert read(news, labelled((1, 2), 0)) == [("Title", "Body, long", "3"), ("Other", "Text", "1")]
    assert read(news, labelled(1, 0), header=True) == [("Other", "1")]
    assert "from 0 to 2" in refusal(news, labelled(3, 0))


def test_positions_on_a_plain_header_are_questioned():
    name = write("a.csv", "Title\n" + CLEAN)
    assert read(name, labelled(0, 1), header=True) == ROWS
    name = write("a.csv", CLEAN)
    assert "header=True" in refusal(name, labelled(0, 1))
    assert read(name, labelled(0, 1), header=False) == [("text", "label"), *ROWS]


def test_the_delimiter_of_a_file_without_a_header():
    assert read(write("a.csv", "one, two;a\nthree;b\n"), labelled(0, 1)) == [("one, two", "a"), ("three", "b")]
    unclear = write("b.csv", "one;0,5\ntwo;1,5\n")
    assert "delimiter=" in refusal(unclear, labelled(0, 1))
    assert read(CorpusFile(unclear, delimiter=";"), labelled(0, 1)) == [("one", "0,5"), ("two", "1,5")]


@pytest.mark.parametrize("name", ["a.tsv", "a.txt", "a.csv"])
@pytest.mark.parametrize(
    "rows",
    [
        [("Go.", "Va !"), ("Yes, I see.", "Oui, je vois.")],
        [("a cat", "un chat"), ("dog", "chien"), ("a bird", "un oiseau")],
        [("a b c", "c b a"), ("1 2", "2 1")],
    ],
)
def test_two_columns_need_no_names(name, rows):
    content = written(rows, delimiter="," if name == "a.csv" else "\t")
    if name == "a.csv" and rows[0][0] == "a b c":
        assert "header=False" in refusal(write(name, content), PAIRS)
    else:
        assert read(write(name, content), PAIRS) == rows


@pytest.mark.parametrize("header", ["mr,ref", "en\tde", "English\tFrench", "source,Translated text (fr)", "q,a"])
def test_a_header_with_other_names_is_not_taken_for_data(header):
    mark = "," if "," in header else "\t"
    name = write("a.csv" if mark == "," else "a.tsv", f"{header}\nI see.{mark}Je vois.\nGo!{mark}Va !\n")
    message = refusal(name, PAIRS)
    assert repr(header.split(mark)[0]) in message
    assert "header=False" in message


@pytest.mark.parametrize("first", [("cat", "chat"), ("en", "fr")])
def test_single_words_above_single_words_need_header(first):
    rows = [first, ("dog", "chien"), ("bird", "oiseau")]
    name = write("a.tsv", written(rows, delimiter="\t"))
    assert "header=False" in refusal(name, PAIRS)
    assert read(name, PAIRS, header=False) == read(name, BOTH) == rows


@pytest.mark.parametrize("mark", ";,\t")
def test_fields_that_apostrophes_wrap(mark):
    rows = [(f"A draw{mark} it's over", "sport"), ('say "hi"', "talk")]
    name = write("a.csv", written([("text", "label"), *rows], delimiter=mark, quotechar="'"))
    assert """quote="'\"""" in refusal(name)
    assert read(CorpusFile(name, quote="'")) == rows
    assert corpus(name).fingerprint() != corpus(CorpusFile(name, quote="'")).fingerprint()


@pytest.mark.parametrize("header", ["text,label", "'text','label'"])
def test_apostrophes_around_every_text_do_not_become_text(header):
    name = write("a.csv", f"{header}\n'one',a\n'two',b\n")
    assert """quote="'\"""" in refusal(name)
    assert read(CorpusFile(name, quote="'")) == [("one", "a"), ("two", "b")]


def test_errors_says_what_becomes_of_bad_bytes():
    name = write("a.csv", b"text,label\ncut \xe2\x82,a\n")
    assert "errors='replace'" in refusal(name)
    assert read(CorpusFile(name, errors="replace")) == [("cut \ufffd", "a")]
    assert read(CorpusFile(name, errors="ignore")) == [("cut ", "a")]
    for split in (lambda file: file), (lambda file: {"text": file, "label": file}):
        assert len({corpus(split(CorpusFile(name, errors=how))).fingerprint() for how in ("strict", "ignore")}) == 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("inch", ["", '"'], ids=["parsed by Arrow", "parsed by csv"])
def test_a_row_is_in_the_block_in_which_it_ends(encoding, inch):
    rows = [f'"é {n}\n{"." * (n % 900)}\nend",5{inch}\n' for n in range(3000)]
    name = write("a.csv", "".join(["text,label\n", *rows]).encode(encoding))
    ends = [len(text.encode(encoding)) - len("".encode(encoding)) for text in rows]
    ends = np.cumsum(ends) + len("text,label\n".encode(encoding)) - 1
    found = [len(block) for block in corpus(CorpusFile(name, encoding=encoding), stream=True).blocks()]
    assert found == np.bincount(ends >> 20).tolist()


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=300)
@given(st.text('a",\r\n\0 ', max_size=14), st.sampled_from(['"', None]), st.integers(1, 2))
def test_both_parsers_give_the_same_records(text, quote, width):
    data = f"{text}\n".encode()
    lines = Lines(data, np.flatnonzero(np.frombuffer(data, np.uint8) == 10), 1)
    fast, strict = (Records(lines, Dialect(",", quote), width=each) for each in (width, 0))
    assert fast.line_numbers.tolist() == strict.line_numbers.tolist()
    assert fast.malformed.tolist() == strict.malformed.tolist()
    assert all(fast.cells(at) == strict.cells(at) for at in range(len(fast.widths)))


def test_default_positions_need_the_exact_number_of_columns():
    tatoeba = write("fra.txt", "Go.\tVa !\tCC-BY 2.0\nHi.\tSalut !\tCC-BY 2.0\n")
    assert "give positions" in refusal(tatoeba, PAIRS)
    assert read(tatoeba, {"source": Wanted((0,)), "target": Wanted((1,))})[1] == ("Hi.", "Salut !")


def test_an_optional_field_is_left_out():
    assert read(write("a.csv", "id,text\n1,hello\n"), TEXT_ONLY) == [("hello",)]
    assert read(write("b.csv", 'text\nhello\n\n""\n'), TEXT_ONLY) == [("hello",), ("",)]
    assert "'label'" in refusal("a.csv", LABELLED)


@pytest.mark.parametrize("above", ["My reviews,\n,\n", "sep=,\n"])
def test_a_title_above_rows_without_a_header_is_not_taken_for_data(above):
    assert "a.csv, line 1: this looks like a title" in refusal(write("a.csv", f"{above}one,a\n"), labelled(0, 1))
