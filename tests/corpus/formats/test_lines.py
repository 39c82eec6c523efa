import pytest

from lightning_text_buckets import ClassificationDataModule
from lightning_text_buckets.corpus import CorpusFile, Wanted
from lightning_text_buckets.corpus.block import BLOCK_BYTES
from tests.corpus.reading import PAIRS, TEXT_ONLY, corpus, labelled, places, read, refusal, write


def test_only_lf_and_crlf_end_a_line():
    texts = ["a\rb", "c\x0b\x0cd", "e\x1c\x85f", "g\u2028\u2029h", "", ' "i\tj\x00 ']
    source = write("a.en", "\ufeff" + "\r\n".join(texts))
    target = write("a.de", "".join(f"{number}\n" for number in range(6)))
    assert read({"source": source, "target": target}, PAIRS) == [(text, str(n)) for n, text in enumerate(texts)]


def test_files_stay_aligned_across_blocks():
    count = 30_000
    split = {
        "source": write("a.en", "".join(f"{n} {'long ' * 20}\n" for n in range(count))),
        "target": write("a.de", "".join(f"{n}\n" for n in range(count))),
    }
    blocks = list(corpus(split, PAIRS).blocks())
    assert len(blocks) > 2
    assert blocks[-1].locate(len(blocks[-1]) - 1) == f"a.en + a.de, line {count}"
    assert [(source.split()[0], target) for source, target in read(split, PAIRS)] == [
        (str(n), str(n)) for n in range(count)
    ]


def test_unequal_files_are_refused_with_both_counts():
    message = refusal({"source": write("a.en", "a\nb\n\n"), "target": write("a.de", "a\nb\n")}, PAIRS)
    assert "a.en has 3, a.de has 2" in message


def test_labels_in_a_file_of_their_own():
    labels = CorpusFile(write("y", "label\n1 \né\n".encode("latin-1")), encoding="latin-1", header=True)
    assert read({"label": labels, "text": write("x", "a\nb\n")}) == [("a", "1"), ("b", "é")]


def test_lists_and_globs_of_references():
    source, _, _ = write("dev.en", "s\n"), write("dev.de.0", "r0\n"), write("dev.de.1", "r1\n")
    wanted = {"source": Wanted(("source",)), "references": Wanted((), required=False)}
    for references in (["dev.de.0", "dev.de.1"], "dev.de.*"):
        assert read({"source": source, "references": references}, wanted) == [("s", "r0", "r1")]


def test_aligned_globs_are_shards():
    for shard in (1, 2, 10):
        write(f"{shard}.en", f"en {shard}\n")
        write(f"{shard}.de", f"de {shard}\n")
    split = {"source": "*.en", "target": "*.de"}
    assert len(corpus(split, PAIRS).parts) == 3
    assert read(split, PAIRS) == [(f"en {shard}", f"de {shard}") for shard in (1, 2, 10)]
    write("3.de", "extra\n")
    assert "`source` matches 3 and `target` matches 4" in refusal(split, PAIRS)


@pytest.mark.parametrize(
    ("split", "words"),
    [
        ({"source": "a", "traget": "a"}, "unknown 'traget'"),
        ({"source": "a"}, "lacks 'target'"),
        ({"source": "a", "target": [1, 2]}, "`target` must be mapped to a file"),
        ({"source": "a", "target": CorpusFile("a", format="csv")}, "takes no format="),
        ({"source": "a", "target": "mac"}, "CR alone"),
    ],
)
def test_bad_mappings(split, words):
    write("a", "text\n")
    write("mac", "one\rtwo\r")
    assert words in refusal(split, PAIRS)


def test_a_plain_file_of_texts_keeps_every_line():
    texts = ["Well, yes", "", '"No, never', "{braces}, too", "  "]
    name = write("a.txt", "".join(f"{text}\n" for text in texts))
    assert read(name, TEXT_ONLY) == [(text,) for text in texts]
    assert read(name, labelled(0, 1, required=False)) == [(text,) for text in texts]
    assert places(name, TEXT_ONLY)[2] == "a.txt, line 3"
    assert "one column" in refusal(CorpusFile(name, format="lines"))


def test_a_table_named_txt_is_not_read_as_texts():
    assert read(write("a.txt", "id\ttext\n1\thello\n"), TEXT_ONLY) == [("hello",)]
    assert "format='lines'" in refusal(write("b.txt", "1\thello\n2\tthere\n"), TEXT_ONLY)
    assert read(CorpusFile("b.txt", format="lines"), TEXT_ONLY) == [("1\thello",), ("2\tthere",)]


def test_a_first_line_that_may_be_a_header():
    name = write("a.txt", "text\nhello\n")
    assert "header=True or header=False" in refusal(name, TEXT_ONLY)
    assert read(name, TEXT_ONLY, header=True) == [("hello",)]
    assert read(name, TEXT_ONLY, header=False) == [("text",), ("hello",)]


def test_fasttext():
    name = write("a.train", "__label__a __label__é\tTwo  spaces\n\nat the end __label__007\r\n__label__c\n")
    expected = [("Two  spaces", ["a", "é"]), ("at the end", ["007"]), ("", ["c"])]
    assert read(name, labelled("sentence", "tags")) == expected
    assert places(name) == ["a.train, line 1", "a.train, line 3", "a.train, line 4"]


def test_a_fasttext_line_needs_a_label_except_to_predict():
    name = write("a.txt", "__label__a one\ntwo\n")
    assert "a.txt, line 2" in refusal(name)
    assert read(name, TEXT_ONLY) == [("one", ["a"]), ("two", [])]
    assert "one text" in refusal(name, labelled(("a", "b")))


LABEL_FIRST = "3 a warm , funny film\n0 dull and far too long\n4 the best of the year\n"


def test_label_text():
    name = write("a.txt", "3 a warm ,  funny film \r\n\n DESC:manner\tHow?\n0\n1\u3000良い\n")
    file = CorpusFile(name, format="label_text")
    assert read(file) == [("a warm ,  funny film ", "3"), ("How?", "DESC:manner"), ("", "0"), ("良い", "1")]
    assert places(file) == ["a.txt, line 1", "a.txt, line 3", "a.txt, line 4", "a.txt, line 5"]
    assert read(file, header=True) == read(file)[1:]
    assert "one text" in refusal(file, PAIRS)


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a"])
@pytest.mark.parametrize("wanted", [labelled(), labelled(1, 0)], ids=["names", "positions"])
@pytest.mark.parametrize("content", [LABEL_FIRST, "pos warm , funny\nneg dull , long\npos the best\n"])
def test_a_label_before_each_text_names_its_format(content, wanted, name):
    assert "format='label_text'" in refusal(write(name, content), wanted)


def test_a_number_before_each_text_to_predict_is_refused():
    assert "format='label_text'" in refusal(write("a.txt", LABEL_FIRST), TEXT_ONLY)
    assert read(CorpusFile("a.txt", format="lines"), TEXT_ONLY)[0] == ("3 a warm , funny film",)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.sgm", '<srcset setid="t">\n<doc docid="1">\n<seg id="1">good day</seg>\n</doc>\n</srcset>\n'),
        ("a.en", '\n<doc docid="1" genre="lectures">\ngood day\n'),
        ("a.txt", '\ufeff<?xml version="1.0"?><texts><text>good day</text></texts>\n'),
        ("a.txt", "<texts>\n  <text>good day</text>\n</texts>\n"),
        ("a", '<seg id="1">good day</seg>\n<seg id="2">see you</seg>\n'),
        ("a.txt", "<!-- exported today -->\n<texts>\n<text>good day</text>\n</texts>\n"),
        ("a.xml", "<texts><text>good day</text></texts>\n"),
    ],
)
def test_markup_is_not_read_as_text(name, content):
    write(name, content)
    for split, wanted in (name, TEXT_ONLY), (name, PAIRS), ({"source": name, "target": name}, PAIRS):
        message = refusal(split, wanted)
        assert f"{name} is XML or SGML" in message
        assert "format='lines'" in message
    file = CorpusFile(name, format="lines")
    assert len(read(file, TEXT_ONLY)) == len(read({"source": file, "target": file}, PAIRS)) == content.count("\n")


@pytest.mark.parametrize("first", ["<2de> good day", "<s> good day </s>", "<unk>", '<a href="x">This</a> is it', "<3"])
def test_a_text_may_begin_with_a_tag(first):
    assert read(write("a.txt", f"{first}\nsee you\n"), TEXT_ONLY) == [(first,), ("see you",)]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize(
    ("name", "content"),
    [("a.txt", "good day\n"), ("a.txt", "да\nнет\n"), ("a.csv", "text\nhi\n"), ("a.jsonl", '{"text": "hi"}\n')],
)
def test_text_full_of_nuls_names_the_encoding(name, content, encoding):
    write(name, content.encode(encoding))
    message = refusal(name, TEXT_ONLY)
    assert message.startswith(f"{name}, line ")
    assert "encoding=" in message
    assert read(CorpusFile(name, encoding=encoding), TEXT_ONLY)[-1][0] in ("good day", "нет", "hi")


def test_utf16_that_was_appended_is_refused_and_a_stray_nul_is_kept():
    start = b"good day\n" * 1000
    assert "line 1001" in refusal(write("a.txt", start + "see you\n".encode("utf-16-le")), TEXT_ONLY)
    assert read(write("b.txt", start + b"see\0you\n"), TEXT_ONLY)[-1] == ("see\0you",)


def test_the_marks_of_joined_files_are_dropped():
    name = write("a.txt", "\ufeff__label__a one\n\ufeff__label__b two\n")
    assert read(name) == [("one", ["a"]), ("two", ["b"])]
    name = write("b.txt", "a" * (BLOCK_BYTES - 1) + "\n\ufeffsecond\n")
    assert read(name, TEXT_ONLY)[1] == ("second",)
    assert read(name, TEXT_ONLY, strict=False)[1] == ("\ufeffsecond",)


@pytest.mark.parametrize(("name", "content"), [("a.csv", 'one\n"two, three"\n'), ("a.jsonl", '{"text": "one"}\n' * 2)])
def test_an_aligned_file_in_another_format_is_refused(name, content):
    labels = write("y.csv", "0\n1\n")
    assert "format='lines'" in refusal({"text": write(name, content), "label": labels})
    assert len(read({"text": CorpusFile(name, format="lines"), "label": labels})) == 2


def test_a_header_in_aligned_files_is_not_a_row():
    split = {"source": write("a.en", "Source\none\n"), "target": write("a.de", "Target\neins\n")}
    assert refusal(split, PAIRS).startswith("a.en, line 1: 'Source' may be a header")
    assert read({field: CorpusFile(name, header=True) for field, name in split.items()}, PAIRS) == [("one", "eins")]
    split = {"text": write("x", "review\na\nb\nc\nd\n"), "label": write("y", "mood\npos\nneg\npos\nneg\n")}
    with pytest.raises(ValueError, match="line 1: this looks like a header"):
        ClassificationDataModule(split).setup("fit")
    assert ClassificationDataModule(split | {"label": CorpusFile("y", header=False)}).num_classes == 3


@pytest.mark.parametrize("space", ["\xa0", "\u3000"])
def test_a_fasttext_label_does_not_swallow_its_text(space):
    name = write("a.txt", f"__label__a one{space}more\n__label__b{space}two\n")
    assert refusal(name).startswith("a.txt, line 2: a label has a wide or no-break space")
    assert read(CorpusFile(name, format="fasttext"))[1] == ("", [f"b{space}two"])
