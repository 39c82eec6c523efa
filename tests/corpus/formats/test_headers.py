import pytest

from lightning_text_buckets.corpus import CorpusFile, Wanted
from tests.corpus.reading import PAIRS, TEXT_ONLY, corpus, labelled, read, refusal, write

pytestmark = pytest.mark.filterwarnings("error")

BY_POSITION = labelled(0, 1)
PAIR_ROWS = "good day,guten Tag\nthank you,danke sehr\nsee you,bis bald\n"


@pytest.mark.parametrize("wanted", [PAIRS, BY_POSITION], ids=["default columns", "positions"])
@pytest.mark.parametrize("header", ["0,1", '"0","1"', "1,2", "V1,V2", "Column 1,Column 2", "_c0,_c1"])
def test_numbered_columns_are_a_header(header, wanted):
    name = write("a.csv", f"{header}\n{PAIR_ROWS}")
    message = refusal(name, wanted)
    assert message.startswith("a.csv, line 1")
    assert "header=True" in message
    assert read(name, wanted, header=True)[0] == ("good day", "guten Tag")
    assert len(read(name, wanted, header=False)) == 4


def test_a_single_numbered_column_is_a_header():
    assert "header=" in refusal(write("a.csv", "0\nfirst\nlast\n"), labelled(0, 1, required=False))


@pytest.mark.parametrize(
    "content",
    [
        ",text,label\n0,good one,pos\n1,bad one,neg\n",
        ",The review (in full),Mood?\n17,good one,pos\n4,bad one,neg\n",
        "Unnamed: 0,review,mood\n0,good one,pos\n1,bad one,neg\n",
        ",0,1\n0,good one,pos\n1,bad one,neg\n",
        "number,review,mood\n1,good one,pos\n2,bad one,neg\n",
        "key,text,label\na,good one,pos\nb,bad one,neg\n",
    ],
)
@pytest.mark.parametrize("positions", [(0, 1), (1, 2)])
def test_a_header_is_seen_in_columns_that_are_not_read(content, positions):
    name = write("a.csv", content)
    assert "header=True" in refusal(name, labelled(*positions))
    assert read(name, labelled(1, 2), header=True) == [("good one", "pos"), ("bad one", "neg")]


@pytest.mark.parametrize("header", ["text,mood", "review,mood"])
def test_a_first_row_that_may_be_a_header_is_refused(header):
    name = write("a.csv", f"{header}\n" + "Very good!,pos\nVery bad!,neg\n" * 2)
    assert refusal(name, BY_POSITION).startswith("a.csv, line 1: this looks like a header")
    assert len(read(name, BY_POSITION, strict=False)) == 5
    assert len(read(name, BY_POSITION, header=False)) == 5


@pytest.mark.parametrize(
    "content", ["0,1\n1,2\n2,3\n", "good film,NA\nbad film,1\nfine,2\n", "the answer,pos\nbad film,neg\nfine,pos\n"]
)
def test_data_is_not_taken_for_a_header(content):
    assert len(read(write("a.csv", content), BY_POSITION)) == 3


@pytest.mark.parametrize(
    "content",
    [
        "good film,pos\nbad film,neg\n\ntext,label\nfine,pos\n",
        "good film,pos\n\ntext,label\nfine,pos\n",
        "good film,a\nbad film,b\nMore reviews\ntext,label\nfine,pos\n",
        "good film,a,\nbad film,b,\ntext,label,note\nfine,pos,\n",
    ],
)
def test_rows_above_the_header_do_not_vanish(content):
    name = write("a.csv", content)
    message = refusal(name)
    assert message.startswith("a.csv, line 1")
    assert "header=True" in message
    assert read(name, header=True) == [("fine", "pos")]


def test_one_line_that_may_be_a_row_is_refused():
    name = write("a.csv", "good film,a\n\ntext,label\nfine,pos\n")
    assert refusal(name).startswith("a.csv, line 1: this looks like a row")
    assert read(name, header=True) == read(name, strict=False) == [("fine", "pos")]
    assert read(write("b.csv", "Reviews,\nAuthor:,me\nYear:,2024\n\ntext,label\nfine,pos\n")) == [("fine", "pos")]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "content",
    [
        "text,label\ngood film,pos\nbad film,neg\nlabel,text\npos,fine\n",
        'text,label\r\ngood film,pos\r\nbad film,neg\r\n\ufeff"Label","TEXT"\r\npos,fine\r\n',
        "id\ttext\tlabel\n1\tgood film\tpos\n2\tbad film\tneg\ntext\tlabel\tannotator\nfine\tpos\tme\n",
    ],
)
def test_a_second_header_with_other_columns_is_refused(content, stream):
    assert refusal(write("a.csv", content), stream=stream).startswith("a.csv, line 4: this looks like a header")


def test_a_second_header_is_refused_in_predict_and_below_rows_without_one():
    assert "line 3" in refusal(write("a.csv", "id,text\n1,good\ntext,id\nfine,2\n"), TEXT_ONLY)
    name = write("b.csv", "Good!,pos\nBad!,neg\ntext,label\nFine!,pos\n")
    assert "line 3" in refusal(name, BY_POSITION)
    assert len(read(CorpusFile(name, header=False), BY_POSITION)) == 4


def test_a_second_header_that_is_only_spelled_otherwise_is_skipped():
    name = write("a.csv", 'my_text,label\nlabel,pos\n\ufeff"My Text", LABEL\nmy_text,pos\n')
    assert read(name, labelled("my_text")) == [("label", "pos"), ("my_text", "pos")]


@pytest.mark.parametrize("second", ["sentence,label", "Label,Review", '"text","sentiment"'])
def test_a_second_header_with_another_name_is_refused(second):
    name = write("a.csv", f"text,label\ngood film,pos\nreview,question\n{second}\nbad film,neg\n")
    assert refusal(name).startswith("a.csv, line 4: this looks like a header")
    assert len(read(name, strict=False)) == 4


def test_a_text_that_is_a_column_name_needs_header():
    name = write("a.csv", "source,target\nwater,Wasser\nsource,Quelle\n")
    assert "header=True" in refusal(name, PAIRS)
    assert read(name, PAIRS, header=True)[1] == ("source", "Quelle")


@pytest.mark.parametrize("header", ["utterance,intent", "Äußerung,Absicht", "文本,意图"])
def test_a_header_above_many_classes_is_refused_in_any_language(header):
    name = write("a.csv", f"{header}\nbook a table,booking\nwhat time is it,time\n")
    assert refusal(name, BY_POSITION).startswith("a.csv, line 1: this looks like a header")


def test_blocks_say_which_line_may_be_a_header():
    name = write("a.csv", "\nGood!,pos\nBad!,neg\n")
    found = [next(corpus(name, BY_POSITION, header=header).blocks()) for header in (None, False, True)]
    assert [block[1:].possible_header_line for block in found] == [2, None, None]


def test_a_title_directly_above_rows_without_a_header_is_refused():
    assert "a.csv, line 1" in refusal(write("a.csv", "My reviews,\nGood!,pos\nBad!,neg\n"), BY_POSITION)


def test_a_second_header_with_none_of_the_names_is_refused():
    rows = "Very good!,pos\nVery bad!,neg\n" * 2
    name = write("a.csv", f"text,label\n{rows}sentence,sentiment\n{rows}")
    assert refusal(name).startswith("a.csv, line 6: this looks like a header")
    assert len(read(name, header=True)) == len(read(write("b.csv", f"text,label\n{rows}Great,pos\n{rows}"))) == 9


def test_a_single_column_that_repeats_its_header_is_refused():
    name = write("a.csv", "text\nI see.\ntext\nGo!\n")
    assert refusal(name, TEXT_ONLY).startswith("a.csv, line 3: this looks like a header")
    assert len(read(name, TEXT_ONLY, header=True)) == 3


@pytest.mark.parametrize("header", ["Source text (English)\tTarget text (French)", "Text [en]\tText [fr]"])
def test_a_header_of_several_words_is_refused_without_a_label(header):
    name = write("a.tsv", f"{header}\nI see it now.\tJe le vois.\nGo home!\tRentre !\n")
    assert "a.tsv, line 1: this looks like a header" in refusal(name, {"source": Wanted((0,)), "target": Wanted((1,))})


def test_a_header_among_tuples_is_refused():
    rows = [("text", "label"), ("good film", "pos")]
    assert "row 0: 'text', 'label' looks like a header" in refusal(rows, BY_POSITION)
    assert read(rows, BY_POSITION, header=False) == rows
