import json

import numpy as np
import pyarrow as pa
import pytest
import tokenizers
from hypothesis import given, strategies as st

from lightning_text_buckets.tokens import BadRow, CharVocab, FieldEncoder, TokenIds, resolve_tokenizer
from tests.tokens.helpers import encode, rows, tiny_definition, trained

LETTERS = trained(CharVocab(), ["abcdef"])  # a is 4; BOS is 2 and EOS 3
IDS = resolve_tokenizer(TokenIds(100, bos_id=1, eos_id=2))
TINY_BERT = resolve_tokenizer(tokenizers.Tokenizer.from_str(json.dumps(tiny_definition())))
texts = st.lists(st.sampled_from("abc"), max_size=12).map(" ".join)


@given(st.lists(st.tuples(texts, texts), min_size=1, max_size=8), st.integers(5, 20))
def test_pairs_are_truncated_as_the_library_does(pairs, max_length):
    truncation = {"max_length": max_length, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    library = tokenizers.Tokenizer.from_str(json.dumps(tiny_definition(truncation=truncation)))
    expected = (library.compile() if hasattr(library, "compile") else library).encode_batch(pairs)
    encoded = encode(TINY_BERT, *zip(*pairs, strict=True), max_length=max_length)
    assert rows(encoded) == [row.ids for row in expected]
    assert rows(encoded, "type_ids") == [row.type_ids for row in expected]
    assert encoded.full_lengths.tolist() == [len(f"{a} {b}".split()) + 3 for a, b in pairs]


def test_lengths_before_and_after_truncation():
    encoded = encode(LETTERS, ["abcdef", "", "a"], max_length=3)
    assert rows(encoded) == [[4, 5, 3], [3], [4, 3]]
    assert encoded.full_lengths.tolist() == [7, 1, 2]
    assert encoded.empty.tolist() == [False, True, False]
    assert encoded.lengths.dtype == encoded.full_lengths.dtype == np.int32


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"start": "<s>"}, [2, 4, 5, 3]),
        ({"start": ["f", 2], "end": []}, [9, 2, 4, 5]),
        ({"start": 0, "end": ""}, [0, 4, 5, 6]),
        ({"reverse": True}, [6, 5, 4, 3]),
    ],
)
def test_start_end_and_reverse(options, expected):
    assert rows(encode(LETTERS, ["abcde"], max_length=4, **options)) == [expected]


def test_every_option_is_in_the_key():
    changes = [{}, {"target": True}, {"max_length": 9}, {"start": 2}, {"end": []}, {"reverse": True}]
    encoders = [FieldEncoder(LETTERS, **{"max_length": 8} | change) for change in changes]
    encoders.append(FieldEncoder(IDS, max_length=8))
    assert len({json.dumps(encoder.key) for encoder in encoders}) == len(encoders)


def test_type_ids_are_stored_only_where_they_say_something():
    assert FieldEncoder(TINY_BERT, max_length=None).has_type_ids
    assert not FieldEncoder(TINY_BERT, target=True, max_length=None).has_type_ids
    assert not encode(TINY_BERT, ["a"]).values
    assert not encode(LETTERS, ["a"], ["b"]).values


@pytest.mark.parametrize(("size", "dtype"), [(256, "uint8"), (257, "uint16"), (65536, "uint16"), (65537, "int32")])
def test_the_narrowest_type_holds_the_largest_id(size, dtype):
    encoded = encode(resolve_tokenizer(TokenIds(size)), [[size - 1]])
    assert encoded.ids.dtype == dtype
    assert rows(encoded) == [[size - 1]]


def test_ids_made_elsewhere_get_no_special_tokens_and_keep_their_own():
    column = [[1, 7, 8, 9, 2], [5, 6, 7, 8, 9], [], [1, 2], [7, 2]]
    encoded = encode(IDS, column, max_length=4)
    assert rows(encoded) == [[1, 7, 8, 2], [5, 6, 7, 8], [], [1, 2], [7, 2]]
    assert encoded.empty.tolist() == [False, False, True, True, False]
    assert rows(encode(IDS, column, max_length=4, reverse=True))[:2] == [[1, 8, 7, 2], [8, 7, 6, 5]]
    assert rows(encode(IDS, column, max_length=1)) == [[2], [5], [], [2], [2]]
    assert rows(encode(TINY_BERT, [[2, 4, 5, 6, 3]], max_length=3)) == [[2, 4, 3]]


@pytest.mark.parametrize("bad", [[100], [3, -1], [2**40], [4, None], None])
def test_a_bad_row_of_ids_is_named(bad):
    with pytest.raises(BadRow) as caught:
        encode(IDS, pa.array([[9], [5, 6], [], bad, [7]])[1:])
    assert caught.value.row == 2


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ([["a"]], {"max_length": 1}, "max_length must be at least 2.* got 1"),
        ([["a"], ["b"]], {"max_length": 3}, "max_length must be at least 4.* got 3"),
        ([["a"]], {"max_length": 2.5}, "max_length .* got 2.5"),
        ([["a"]], {"start": "<2de>"}, "start .* got '<2de>'"),
        ([["a"]], {"end": 10}, "end .* got 10"),
        ([["a"], [[4]]], {}, "same length and kind"),
    ],
)
def test_bad_options_are_named(columns, options, message):
    with pytest.raises(ValueError, match=message):
        encode(LETTERS, *columns, **options)
