import json
import pickle

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings, strategies as st

from lightning_text_buckets.tokens import (
    CharVocab,
    SentencePiece,
    TokenIds,
    WordVocab,
    resolve_tokenizer,
    restore_tokenizer,
)
from tests.tokens.helpers import SENTENCES, any_character, encode, rows, trained

SPECS = [WordVocab(), CharVocab(), SentencePiece(vocab_size=120), SentencePiece(vocab_size=120, model_type="bpe")]


@pytest.mark.parametrize("spec", SPECS, ids=["word", "char", "unigram", "bpe"])
class TestEveryTrainedKind:
    def test_decodes_text_as_it_was_written(self, spec):
        tokenizer = trained(spec)
        assert [tokenizer.decode(ids) for ids in rows(encode(tokenizer, SENTENCES))] == SENTENCES

    def test_keeps_white_space(self, spec):
        texts = ["def f(x):\n    return  X\n", " a\tb\r\n", "\u0e31a"]
        tokenizer = trained(spec, texts)
        assert [tokenizer.decode(ids) for ids in rows(encode(tokenizer, texts))] == texts

    def test_ends_each_text_with_eos_and_starts_decoding_from_bos(self, spec):
        tokenizer = trained(spec)
        first, second = map(tokenizer.encode, SENTENCES[:2])
        assert first[-1] == tokenizer.eos_id == 3
        assert tokenizer.decoder_start_id == tokenizer.bos_id == 2
        assert rows(encode(tokenizer, SENTENCES[:1], SENTENCES[1:2])) == [first + second]

    def test_ignores_the_order_of_rows_and_blocks(self, spec):
        shuffled = spec.fit(pa.array([text]) for text in reversed(SENTENCES))
        assert shuffled.fingerprint == trained(spec).fingerprint != trained(spec, SENTENCES[1:]).fingerprint

    def test_survives_json_a_file_and_pickle(self, spec, tmp_path):
        tokenizer = trained(spec)
        tokenizer.save(tmp_path / "saved.json")
        copies = (
            restore_tokenizer(json.loads(json.dumps(tokenizer.state()))),
            resolve_tokenizer("saved.json"),
            pickle.loads(pickle.dumps(tokenizer)),
        )
        for copy in copies:
            assert copy.fingerprint == tokenizer.fingerprint
            assert rows(encode(copy, SENTENCES)) == rows(encode(tokenizer, SENTENCES))

    def test_takes_blocks_with_no_rows_and_slices(self, spec):
        tokenizer = trained(spec)
        assert rows(encode(tokenizer, pa.array([], pa.string()))) == []
        assert rows(encode(tokenizer, pa.array(SENTENCES)[2:4])) == rows(encode(tokenizer, SENTENCES[2:4]))

    def test_refuses_to_train_on_ids(self, spec):
        with pytest.raises(ValueError, match="TokenIds"):
            spec.fit([pa.array([[1, 2]])])


odd_texts = st.lists(
    st.sampled_from("ab1    \t\r\n\x1c\x85\u00a0\u2028\u3000▁,，-'中あก\u0301\u0e31😀\u200d\0") | any_character
).map("".join)


@settings(max_examples=150)
@given(st.lists(odd_texts, min_size=1, max_size=4))
def test_words_give_any_text_back(texts):
    tokenizer = trained(WordVocab(), texts)
    encoded = rows(encode(tokenizer, texts))
    assert [tokenizer.decode(ids) for ids in encoded] == ["" if text.isspace() else text for text in texts]
    assert not any(tokenizer.unk_id in ids for ids in encoded)


@given(odd_texts)
def test_a_text_with_single_spaces_has_the_tokens_of_the_first_rule(text):
    texts = [" ".join(text.replace("▁", " ").split()), "a\n"]
    tokenizer = trained(WordVocab(), texts)
    first_rule = restore_tokenizer(tokenizer.state() | {"split": "words"})
    assert rows(encode(tokenizer, texts))[0] == first_rule.encode(texts[0])
    assert first_rule.decode(first_rule.encode(" a\n\na ")) == "a a"


def test_white_space_that_training_lacked_is_a_plain_space():
    tokenizer = trained(WordVocab(), ["a, b\nc"])
    assert tokenizer.encode(" a,\tb\nc  ") == tokenizer.encode("a, b\nc")


@given(st.lists(st.integers(0, 127).map(chr)).map("".join))
def test_words_do_not_depend_on_the_other_rows_of_a_block(text):
    tokenizer = trained(WordVocab(), [text])
    assert rows(encode(tokenizer, [text, "é 中"]))[0] == tokenizer.encode(text)


def test_a_word_has_one_id_wherever_it_stands():
    tokenizer = trained(WordVocab(), ["river", "(river), the river-side river."])
    assert tokenizer.encode("(river), the river-side river.").count(tokenizer.encode("river")[0]) == 3


@pytest.mark.parametrize(("text", "tokens"), [("我爱中文", 4), ("नमस्ते दुनिया", 2), ("안녕 하세요", 2), ("می‌خواهم", 1)])
def test_words_suit_the_script(text, tokens):
    assert len(trained(WordVocab(), [text]).encode(text)) == tokens + 1


@pytest.mark.parametrize(
    ("spec", "kept"),
    [
        (WordVocab(), ["b", "c", "B", "a"]),
        (WordVocab(min_count=2), ["b", "c"]),
        (WordVocab(max_size=7), ["b", "c", "B"]),
        (WordVocab(lowercase=True), ["b", "c", "a"]),
    ],
)
def test_word_options(spec, kept):
    tokenizer = trained(spec, ["c b a", "b c B", ""])
    assert tokenizer.vocab_size == 4 + len(kept)
    assert tokenizer.encode(" ".join([*kept, "unseen"])) == [*range(4, 4 + len(kept)), tokenizer.unk_id, 3]


def test_the_name_of_a_special_token_in_a_text_stays_text():
    tokenizer = trained(str.split, ["a </s> b"])
    assert tokenizer.decode(tokenizer.encode("a </s> b")) == "a </s> b"


def test_decode_takes_arrays_and_skips_what_is_not_text():
    tokenizer = trained(WordVocab(), ["a b"])
    assert tokenizer.decode(np.array([2, 4, 1, 5, 3, 0, -100, 99])) == "a b"
    with pytest.raises(TypeError, match="one sequence"):
        tokenizer.decode(np.array([[4, 5]]))


def test_the_first_stored_format_still_opens():
    state = {"format": "lightning-text-buckets tokenizer", "version": 1, "kind": "vocabulary"}
    state |= {"split": "words", "lowercase": True, "tokens": ["it", "'", "s", ". ", "▁", "中"]}
    assert restore_tokenizer(state).encode("It's 中.") == [4, 5, 6, 8, 9, 7, 3]
    with pytest.raises(ValueError, match="Upgrade"):
        restore_tokenizer(state | {"version": 2})


def test_a_sentencepiece_model_loads_from_a_file_or_an_object(tmp_path):
    import sentencepiece

    options = {"model_prefix": "m", "vocab_size": 120, "hard_vocab_limit": False, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(SENTENCES), **options)
    theirs = sentencepiece.SentencePieceProcessor("m.model")
    for spec in ("m.model", SentencePiece(tmp_path / "m.model"), theirs):
        ours = resolve_tokenizer(spec)
        assert ours.encode(SENTENCES[0]) == theirs.encode(SENTENCES[0], add_eos=True)
        assert ours.pad_id == theirs.eos_id()


def test_sentencepiece_samples_the_same_rows_in_any_order():
    texts = [f"row {number} of {number * 7919}" for number in range(200)]
    spec = SentencePiece(vocab_size=40, max_sentences=20)
    in_blocks = spec.fit(pa.array(texts[start : start + 10]) for start in range(190, -1, -10))
    assert in_blocks.fingerprint == trained(spec, texts).fingerprint


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: WordVocab(min_count=0), "min_count .* got 0"),
        (lambda: WordVocab(max_size=4), "max_size .* got 4"),
        (lambda: SentencePiece("m.model", vocab_size=100), "not both"),
        (lambda: SentencePiece(8000), "vocab_size="),
        (lambda: trained(SentencePiece(vocab_size=6)), "vocab_size=6"),
        (lambda: trained(SentencePiece(), [" "]), "no text"),
        (lambda: TokenIds(10, eos_id=10), "eos_id .* got 10"),
        (lambda: resolve_tokenizer(WordVocab), r"WordVocab\(\)"),
        (lambda: resolve_tokenizer(7), "got 7"),
    ],
)
def test_bad_options_are_named(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
