from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings, strategies as st

from lightning_text_buckets import CharVocab, SentencePiece, TokenIds, WordVocab
from lightning_text_buckets.core.windows import Windows
from lightning_text_buckets.store.ragged import Ragged
from lightning_text_buckets.tokens import BadRow, FieldEncoder, Trainable, resolve_tokenizer
from tests.tokens.helpers import BERT, SENTENCES, any_character, needs_transformers
from tests.toys import sentences

LETTERS = FieldEncoder(CharVocab().fit([pa.array(["ab"])]), max_length=None, start="<s>")


def by_window(windows, values):
    return [each.tolist() for each in np.split(values, windows.column.starts[1:])]


@given(
    st.lists(st.tuples(st.integers(0, 40), st.integers(0, 40)), min_size=1, max_size=4),
    st.booleans(),
    st.integers(5, 20),
    st.integers(0, 19),
    st.none() | st.randoms(use_true_random=False),
)
def test_windows_fit_and_each_token_is_new_once_and_central_once(lengths, is_pair, max_length, overlap, random):
    whole = LETTERS.encode_whole([pa.array(["a" * row[side] for row in lengths]) for side in range(1 + is_pair)])
    breaks = random and np.array([random.random() < 0.3 for _ in whole.ids])
    windows, parts = Windows.cut(whole, max_length, overlap, breaks), whole.values["parts"]
    assert windows.column.lengths.max() <= max_length
    assert not windows.column.truncated.any()
    assert windows.sums(windows.column.values["parts"] == 0).tolist() == [2 + is_pair] * len(windows.rows)
    for mask in windows.first, windows.central:
        assert sorted(windows.sources[mask]) == np.flatnonzero(parts).tolist()
    assert (windows.counts == 1).tolist() == (whole.lengths <= max_length)[windows.rows].tolist()
    row_of_token = np.repeat(np.arange(len(lengths)), whole.lengths)
    assert (row_of_token[windows.sources] == np.repeat(windows.rows, windows.column.lengths)).all()


@given(st.integers(1, 60), st.integers(3, 14), st.data())
def test_a_token_is_central_where_it_has_most_context(length, max_length, data):
    overlap = data.draw(st.integers(0, max_length - 3))
    windows = Windows.cut(LETTERS.encode_whole([pa.array(["a" * length])]), max_length, overlap)
    sources, central = ([row[1:-1] for row in by_window(windows, each)] for each in (windows.sources, windows.central))
    assert all(before[len(before) - overlap :] == after[:overlap] for before, after in pairwise(sources))
    context = [{token: min(token - row[0], row[-1] - token) for token in row} for row in sources]
    for own, mask in zip(context, central, strict=True):
        for token in np.array(list(own))[mask]:
            assert own[token] == max(each.get(token, 0) for each in context)


def test_windows_begin_at_breaks_and_a_word_that_cannot_fit_goes_on_in_the_next():
    words = Ragged.from_lists([[4, 4], [5, 5], [4], [5] * 7, [4, 4]])
    whole = LETTERS.wrap(words.merge(np.array([5])))
    windows = Windows.cut(whole, 7, overlap=1, breaks=np.isin(np.arange(len(whole.ids)), words.starts + 1))
    assert [row[1:-1] for row in by_window(windows, windows.column.ids)] == [[4, 4, 5, 5, 4], [5] * 5, [5, 5, 4, 4]]


@pytest.mark.network
@needs_transformers
def test_the_windows_of_a_question_and_its_passage_are_those_of_transformers():
    theirs = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(BERT)
    texts = [["who is it?", "why"], sentences(2, longest=60)]
    whole = FieldEncoder(resolve_tokenizer(theirs), max_length=24).encode_whole(
        list(map(pa.array, texts)), offsets=True
    )
    windows = Windows.cut(whole.with_values(parts=whole.values["parts"] // 2), 24, overlap=5)
    options = {"max_length": 24, "stride": 5, "return_overflowing_tokens": True, "return_offsets_mapping": True}
    expected = theirs(*texts, truncation="only_second", **options)
    assert len(windows.rows) > 4
    assert windows.rows.tolist() == expected["overflow_to_sample_mapping"]
    assert by_window(windows, windows.column.ids) == expected["input_ids"]
    assert by_window(windows, windows.column.values["type_ids"]) == expected["token_type_ids"]
    offsets = np.stack([windows.column.values[name].clip(0) for name in ("char_starts", "char_ends")], axis=1)
    assert by_window(windows, offsets) == [list(map(list, row)) for row in expected["offset_mapping"]]


def ready(spec):
    found = resolve_tokenizer(spec)
    return found.fit([pa.array(SENTENCES)]) if isinstance(found, Trainable) else found


@pytest.mark.parametrize(
    "spec", [WordVocab(), WordVocab(lowercase=True), CharVocab(), SentencePiece(vocab_size=120), str.split], ids=str
)
def test_offsets_cover_the_text_in_order(spec):
    tokenizer = ready(spec)

    @settings(max_examples=20)
    @given(st.lists(st.sampled_from(SENTENCES) | st.text(any_character | st.sampled_from(" \n▁İΣ")), max_size=3))
    def check(texts):
        column = pa.array(texts, pa.string())
        ids, starts, ends = tokenizer.offsets(column)
        assert ids.values.tolist() == tokenizer._content(column, target=False).values.tolist()
        for text, first, count in zip(texts, ids.starts, ids.lengths, strict=True):
            pieces = [text[starts[at] : ends[at]] for at in range(first, first + count)]
            assert all(piece == piece.strip() for piece in pieces)
            assert "".join("".join(pieces).replace("▁", "").split()) == "".join(text.replace("▁", "").split())

    check()


@needs_transformers
def test_tokenizers_in_python_have_offsets_too():
    tokenizer = ready(pytest.importorskip("transformers").ByT5Tokenizer())
    _, starts, ends = tokenizer.offsets(pa.array(["é a"]))
    assert list(zip(starts, ends, strict=True)) == [(0, 1), (0, 1), (2, 2), (2, 3)]


def test_offsets_that_cannot_be_known_are_refused():
    with pytest.raises(BadRow, match="'NUMBER' is not spelled so") as caught:
        ready(lambda text: text.replace("7", "NUMBER").split()).offsets(pa.array(["a", "a 7"]))
    assert caught.value.row == 1
    with pytest.raises(ValueError, match="gives only ids"):
        ready(TokenIds(300, encode=lambda text: list(text.encode()))).offsets(pa.array(["a"]))
