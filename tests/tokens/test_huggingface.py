import json
import pickle
from pathlib import Path

import pytest
import tokenizers
from huggingface_hub import hf_hub_download
from hypothesis import given, strategies as st

from lightning_text_buckets.tokens import Cache, FieldEncoder, memo, resolve_tokenizer, restore_tokenizer
from tests.tokens.helpers import (
    BART,
    BERT,
    SENTENCES,
    T5,
    any_character,
    encode,
    hub_tokenizer,
    needs_transformers,
    python,
    rows,
    tiny_definition,
    write_json,
)

TEXTS = [*SENTENCES, "", " ", " two  spaces ", "a [MASK] <mask> </s> <extra_id_0> b<|endoftext|>", "é \u0301 ΟΔΟΣ ﬁ"]
OTHERS = ["distilbert/distilbert-base-uncased", "openai-community/gpt2", "FacebookAI/xlm-roberta-base"]


def assert_same(ours, theirs, texts=TEXTS):
    for columns, limit in [([texts], None), ([texts], 8), ([texts, texts[::-1]], 12), ([texts, texts[::-1]], 13)]:
        expected = theirs(*columns, truncation=limit is not None, max_length=limit)
        encoded = encode(ours, *columns, max_length=limit)
        assert rows(encoded) == expected["input_ids"]
        if "token_type_ids" in expected and len(columns) == 2:
            assert rows(encoded, "type_ids") == expected["token_type_ids"]
    assert rows(encode(ours, texts, target=True)) == theirs(text_target=texts)["input_ids"]
    assert FieldEncoder(ours, max_length=None).has_type_ids == ("token_type_ids" in expected)
    assert (ours.bos_id, ours.eos_id, ours.unk_id) == (theirs.bos_token_id, theirs.eos_token_id, theirs.unk_token_id)
    assert ours.pad_id == (theirs.pad_token_id if theirs.pad_token else theirs.eos_token_id)
    assert (ours.vocab_size, ours.padding_side, ours.decoder_start_id) == (len(theirs), theirs.padding_side, None)
    ids = theirs(texts[0])["input_ids"]
    assert ours.decode([*ids, -100]) == theirs.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def auto(name, **options):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name, **options)


@pytest.fixture
def folder(tmp_path):
    write_json(tmp_path / "tiny/tokenizer.json", tiny_definition())
    write_json(tmp_path / "tiny/tokenizer_config.json", {"tokenizer_class": "BertTokenizer", "mask_token": None})
    return tmp_path / "tiny"


@needs_transformers
@pytest.mark.parametrize("name", [BERT, T5, BART, *OTHERS])
def test_a_hub_name_equals_auto_tokenizer(name):
    assert_same(hub_tokenizer(name), auto(name))


@needs_transformers
@pytest.mark.parametrize(
    "config",
    [
        {"tokenizer_class": "BertTokenizer", "mask_token": None},
        {"tokenizer_class": "BertTokenizerFast", "do_lower_case": False, "mask_token": None},
        {"tokenizer_class": "DistilBertTokenizer", "mask_token": None},
        {"tokenizer_class": "BertTokenizer", "padding_side": "left", "truncation_side": "left", "mask_token": None},
        {"tokenizer_class": "BertTokenizer", "split_special_tokens": True, "mask_token": None},
        {"tokenizer_class": "BertTokenizer", "additional_special_tokens": ["<new>"]},
        {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "[PAD]"},
    ],
)
def test_a_folder_and_an_object_follow_their_configuration(folder, config):
    write_json(folder / "tokenizer_config.json", config)
    theirs = auto(folder)
    for spec in (folder, folder / "tokenizer.json", theirs):
        assert_same(resolve_tokenizer(spec), theirs, ["A a bs [SEP] <new> c b a c b a", "c", "b a " * 5])


@needs_transformers
def test_an_object_is_not_changed_and_its_calls_do_not_change_the_fingerprint(folder):
    theirs = auto(folder)
    fresh = resolve_tokenizer(theirs).fingerprint
    theirs(["a", "a b c a b c"], padding=True, truncation=True, max_length=4)
    before = theirs.backend_tokenizer.to_str()
    ours = resolve_tokenizer(theirs)
    assert (ours.fingerprint, len(ours.encode("a b c a b c"))) == (fresh, 8)
    assert theirs.backend_tokenizer.to_str() == before
    theirs.add_tokens(["new"])
    assert resolve_tokenizer(theirs).fingerprint != fresh


@needs_transformers
def test_a_target_gets_its_own_language_token():
    from transformers import MBart50Tokenizer

    vocab = [(piece, 0.0) for piece in ["<s>", "<pad>", "</s>", "<unk>", "▁a", "▁b"]]
    theirs = MBart50Tokenizer(vocab=vocab, src_lang="en_XX", tgt_lang="de_DE")
    ours = resolve_tokenizer(theirs)
    assert rows(encode(ours, ["a b"], target=True)) != rows(encode(ours, ["a b"]))
    assert_same(ours, theirs, ["a b", "b"])


@needs_transformers
def test_a_tokenizer_written_in_python():
    from transformers import ByT5Tokenizer

    theirs = ByT5Tokenizer()
    ours = resolve_tokenizer(theirs)
    assert rows(encode(ours, SENTENCES, max_length=20)) == theirs(SENTENCES, truncation=True, max_length=20).input_ids
    assert ours.decode(ours.encode(SENTENCES[0])) == SENTENCES[0]
    assert restore_tokenizer(ours.state(), like=ByT5Tokenizer()).fingerprint == ours.fingerprint


pieces = st.sampled_from([" ", " ", " ", "a", "the", "'s", ".", "1", "é", "я", "Σ", "΄", "中", "\u0301", "\u0600"])
pieces |= st.sampled_from(["\t", "\n", "\u00a0", "\u200d", "\0", "▁", "</s>", "<mask>", "[SEP]", "<extra_id_0>"])


@pytest.mark.parametrize("name", [BERT, T5, BART])
@given(st.lists(st.lists(pieces | any_character).map("".join), min_size=8))
def test_remembering_words_changes_no_id(name, texts):
    tokenizer = hub_tokenizer(name)
    assert tokenizer._memo is not None
    assert rows(encode(tokenizer, texts, start=[], end=[])) == list(tokenizer._backend.content(texts))


def test_the_memory_of_words_is_bounded(folder, monkeypatch):
    monkeypatch.setattr(memo, "_MOST_WORDS", 2)
    tokenizer = resolve_tokenizer(folder)
    for _ in range(2):
        assert tokenizer.encode("a b c as bs cs") == [2, 4, 5, 6, 4, 7, 5, 7, 6, 7, 3]
    assert tokenizer.encode("c") == [2, 6, 3]
    assert len(tokenizer._memo._places) == 1


@pytest.mark.parametrize("case", ["normalizer", "added token", "no pre-tokenizer"])
def test_a_tokenizer_that_looks_across_spaces_sees_whole_texts(tmp_path, case):
    added = tiny_definition()["added_tokens"]
    changes, expected = {
        "normalizer": ({"normalizer": {"type": "Replace", "pattern": {"String": "a b"}, "content": "c"}}, 6),
        "added token": ({"added_tokens": [*added, added[0] | {"id": 9, "content": "a b"}]}, 9),
        "no pre-tokenizer": ({"pre_tokenizer": None}, 1),
    }[case]
    path = write_json(tmp_path / "t.json", tiny_definition(**changes))
    assert resolve_tokenizer(path).encode("a b") == [2, expected, 3]


def test_the_fingerprint_is_the_same_on_every_version_of_tokenizers(folder):
    # CI runs this on both. A change here refuses every user's checkpoint.
    assert resolve_tokenizer(folder).fingerprint == "96c59f6f3159c34660e06f89f36b0416"


def test_state_and_pickle_keep_ids_and_fingerprint():
    tokenizer = hub_tokenizer(BERT)
    stored = json.dumps(tokenizer.state())
    assert len(stored) < Path(hf_hub_download(BERT, "tokenizer.json")).stat().st_size
    for copy in (restore_tokenizer(json.loads(stored)), pickle.loads(pickle.dumps(tokenizer))):
        assert (copy.fingerprint, copy.encode(TEXTS[0])) == (tokenizer.fingerprint, tokenizer.encode(TEXTS[0]))


def test_objects_of_the_tokenizers_library():
    library = tokenizers.Tokenizer.from_str(json.dumps(tiny_definition()))
    for spec in [library, library.compile()] if hasattr(library, "compile") else [library]:
        tokenizer = resolve_tokenizer(spec)
        assert (tokenizer.encode("as z"), tokenizer.pad_id, tokenizer.unk_id) == ([2, 4, 7, 1, 3], 0, 1)


def test_a_hub_name_needs_no_transformers_and_then_no_http_client():
    resolve = f"from lightning_text_buckets.tokens import *; print(resolve_tokenizer({T5!r}, Cache()).encode('a b'))"
    heavy = "; import sys; print([name for name in ('transformers', 'torch', '{}') if name in sys.modules])"
    expected = f"{hub_tokenizer(T5).encode('a b')}\n[]"
    assert python(resolve + heavy.format("sentencepiece")) == expected
    assert python(resolve + heavy.format("huggingface_hub.file_download")) == expected


def test_an_edited_folder_is_read_again(folder):
    assert resolve_tokenizer(folder, Cache()).encode("A") == [2, 4, 3]
    config = {"tokenizer_class": "BertTokenizer", "do_lower_case": False}
    write_json(folder / "tokenizer_config.json", config)
    assert resolve_tokenizer(folder, Cache()).encode("A") == [2, 8, 3]


def test_a_broken_file_in_a_folder_is_named(folder):
    (folder / "tokenizer_config.json").write_text("{")
    with pytest.raises(ValueError, match=r"tokenizer_config\.json is not valid JSON"):
        resolve_tokenizer(folder, Cache())


def test_an_unknown_hub_name_is_a_clear_error(tmp_path):
    code = """
from lightning_text_buckets.tokens import resolve_tokenizer
try:
    resolve_tokenizer("some/model")
except ValueError as error:
    print(error)
"""
    printed = python(code, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path))
    assert printed.startswith("tokenizer='some/model' is not a file or folder")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("missing.json", None, "no such file"),
        ("./missing", None, "no such file"),
        (".", None, "has no tokenizer.json"),
        ("vocab.txt", "a\nb\n", "vocab.txt is not a tokenizer.json"),
        ("other.json", "[]", "other.json is not a tokenizer.json"),
        ("bad.model", "text", "bad.model is not a SentencePiece model"),
    ],
)
def test_a_wrong_path_is_a_clear_error(name, content, message):
    if content is not None:
        Path(name).write_text(content)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        resolve_tokenizer(name)
