import pytest

from lightning_text_buckets.corpus import CorpusFile, Wanted
from tests.corpus.reading import read, refusal, write

SENTENCE = [(["Ada", "wrote"], ["B-PER", "O"])]
REST = "\t_" * 6


def tagged(words=None, tags=None):
    return {
        "words": Wanted(("words",), "words", position=0) if words is None else Wanted((words,), "words"),
        "tags": Wanted(("tags",), "label", position=1) if tags is None else Wanted((tags,), "label"),
    }


@pytest.mark.parametrize(
    "content", ["Ada NNP B-PER\nwrote VBD O\n", "Ada NNP B-NP B-PER\nwrote VBD B-VP O\n", "Ada O B-PER\nwrote O O\n"]
)
def test_the_last_column_has_the_tags(content):
    assert read(write("a.conll", content), tagged()) == SENTENCE


@pytest.mark.parametrize("last", [("NNP", "VBD"), ("B-LOC", "O"), ("O", "O"), ("B-NP", "B-VP")])
def test_entities_in_another_column_need_tags(last):
    name = write("a.conll", "Ada B-PER {}\nwrote O {}\n".format(*last))
    assert "tags=1 or tags=2" in refusal(name, tagged())
    assert read(name, tagged(tags=1)) == SENTENCE
    assert read(name, tagged(), strict=False) == read(name, tagged(tags=2)) == [(["Ada", "wrote"], list(last))]


@pytest.mark.parametrize("first", ["", f"0.1\tit\t_\tPRON{REST}\n", f"1-2\tAdawrote\t_\t_{REST}\n"])
def test_conll_u_may_begin_with_no_word(first):
    name = write("a.conllu", f"# text = Ada wrote\n{first}1\tAda\tada\tPROPN{REST}\n2\twrote\twrite\tVERB{REST}\n")
    assert read(name, tagged()) == [(["Ada", "wrote"], ["PROPN", "VERB"])]
    assert read(name, tagged("LEMMA", "upos")) == [(["ada", "write"], ["PROPN", "VERB"])]


def test_conll_u_plus_declares_its_columns():
    words = "1\tAda\tPROPN\tB-PER\n2\twrote\tVERB\tO\n2.1\tit\tPRON\tO\n"
    name = write("a.conllu", f"# global.columns = ID FORM UPOS NE\n{words}")
    assert read(name, tagged()) == read(name, tagged("FORM", "NE")) == read(name, tagged(1, 3)) == SENTENCE
    assert read(name, tagged(), strict=False)[0][0] == ["1", "2", "2.1"]
    assert "words=1" in refusal(write("b.conllu", words), tagged())


def test_a_header_in_any_language_is_not_a_word():
    name = write("a.conll", "Wort Klasse\nAda B-PER\nwrote O\n")
    assert "may be a header" in refusal(name, tagged())
    assert read(name, tagged(), header=True) == SENTENCE


def test_a_comment_with_the_shape_of_a_word_is_refused():
    name = write("a.conll", "a O\n\n# two\nb O\n")
    assert "line 3: this is read as the word #" in refusal(name, tagged())
    assert read(CorpusFile(name, delimiter=" "), tagged())[1] == (["#", "b"], ["two", "O"])


@pytest.mark.parametrize(
    "content", ["1 Ada B-PER\n2 ran O\n1 Bob B-PER\n", "1 Ada B-PER\n1 ran O\n2 Bob B-PER\n", "_ Ada B-PER\n" * 301]
)
def test_sentences_without_blank_lines_are_not_one(content):
    assert "no blank line ends a sentence" in refusal(write("a.conll", content), tagged(1))
    assert len(read(CorpusFile("a.conll", format="conll"), tagged(1))) == 1


def test_entity_tags_are_found_in_lower_case():
    assert "tags=1 or tags=2" in refusal(write("a.conll", "Ada b-per NNP\nwrote o VBD\n"), tagged())


def test_fields_are_known_by_their_kinds():
    wanted = {"tokens": Wanted(("tokens",), "words", position=0), "roles": Wanted(("roles",), "label", position=1)}
    assert read(write("a.conll", "Ada B-PER\nwrote O\n"), wanted) == SENTENCE
    assert "roles=1 or roles=2" in refusal(write("b.conll", "Ada B-PER NNP\nwrote O VBD\n"), wanted)
