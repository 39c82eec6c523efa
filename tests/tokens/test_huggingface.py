import json
import pickle
import shutil
from functools import cache
from pathlib import Path

import pytest
import tokenizers
from huggingface_hub import hf_hub_download
from hypothesis import given, strategies as st

from lightning_text_buckets.tokens import Cache, FieldEncoder, memo, pretrained, resolve_tokenizer, restore_tokenizer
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


@cache
def hub_file(name):
    """From a model's tokenizer.json alone, which needs no transformers."""
    return resolve_tokenizer(shutil.copy(hf_hub_download(name, "tokenizer.json"), "alone.json"))


def auto(name, **options):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name, **options)


@pytest.fixture
def folder(tmp_path):
    write_json(tmp_path / "tiny/tokenizer.json", tiny_definition())
    write_json(tmp_path / "tiny/tokenizer_config.json", {"tokenizer_class": "BertTokenizer", "mask_token": None})
    return tmp_path / "tiny"


@pytest.mark.network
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
@pytest.mark.parametrize("model_type", ["granite", "olmo2", "phi3"])
def test_a_model_that_names_the_class_of_gpt2_keeps_its_own_pre_tokenizer(tmp_path, model_type):
    steps = tokenizers.pre_tokenizers
    library = tokenizers.Tokenizer(tokenizers.models.BPE({"1": 0, "2": 1, "12": 2, "<|endoftext|>": 3}, [("1", "2")]))
    library.pre_tokenizer = steps.Sequence([steps.Digits(True), steps.ByteLevel(False, use_regex=False)])
    write_json(tmp_path / "model/tokenizer.json", json.loads(library.to_str()))
    write_json(tmp_path / "model/tokenizer_config.json", {"tokenizer_class": "GPT2Tokenizer"})
    write_json(tmp_path / "model/config.json", {"model_type": model_type})
    assert resolve_tokenizer("model").encode("12") == auto("model").encode("12") == [0, 1]
    ours = resolve_tokenizer("model")
    assert ours.encodes_like(resolve_tokenizer(auto("model")))
    library.pre_tokenizer = steps.ByteLevel(False)
    assert not ours.encodes_like(resolve_tokenizer(library))


def test_without_transformers_only_a_file_that_stands_as_it_is_is_read(folder, monkeypatch):
    monkeypatch.setattr(pretrained, "transformers_runs", lambda: False)
    with pytest.raises(ImportError, match=r"lightning-text-buckets\[hf\]"):
        resolve_tokenizer(folder)
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "[SEP]"})
    assert (resolve_tokenizer(folder).encode("A a"), resolve_tokenizer(folder).pad_id) == ([2, 8, 4, 3], 3)


@needs_transformers
def test_a_model_that_was_saved_without_its_tokenizer_is_refused(tmp_path):
    write_json(tmp_path / "model/config.json", {"model_type": "bert"})
    with pytest.raises(ValueError, match=r"has no tokenizer\.json or other vocabulary"):
        resolve_tokenizer("model")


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


@pytest.mark.network
@pytest.mark.parametrize("name", [BERT, T5, BART])
@given(st.lists(st.lists(pieces | any_character).map("".join), min_size=8))
def test_remembering_words_changes_no_id(name, texts):
    tokenizer = hub_tokenizer(name) if pretrained.transformers_runs() else hub_file(name)
    assert tokenizer._memo is not None
    assert rows(encode(tokenizer, texts, start=[], end=[])) == list(tokenizer._backend.content(texts))


def test_the_memory_of_words_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(memo, "_MOST_WORDS", 2)
    tokenizer = resolve_tokenizer(write_json(tmp_path / "t.json", tiny_definition()))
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


def test_the_fingerprint_of_a_file_is_the_same_on_every_version_of_tokenizers(tmp_path):
    # CI runs this on both. A change here refuses the checkpoints that were trained with a file.
    assert (
        resolve_tokenizer(write_json(tmp_path / "t.json", tiny_definition())).fingerprint
        == "2532d8c9aef7b1ed28887cc1dc536673"
    )


@pytest.mark.network
def test_state_and_pickle_keep_ids_and_fingerprint():
    tokenizer = hub_file(BERT)
    stored = json.dumps(tokenizer.state())
    assert len(stored) < Path(hf_hub_download(BERT, "tokenizer.json")).stat().st_size
    for copy in (restore_tokenizer(json.loads(stored)), pickle.loads(pickle.dumps(tokenizer))):
        assert (copy.fingerprint, copy.encode(TEXTS[0])) == (tokenizer.fingerprint, tokenizer.encode(TEXTS[0]))


def test_objects_of_the_tokenizers_library():
    library = tokenizers.Tokenizer.from_str(json.dumps(tiny_definition()))
    for spec in [library, library.compile()] if hasattr(library, "compile") else [library]:
        tokenizer = resolve_tokenizer(spec)
        assert (tokenizer.encode("as z"), tokenizer.pad_id, tokenizer.unk_id) == ([2, 4, 7, 1, 3], 0, 1)


@pytest.mark.network
@needs_transformers
def test_a_hub_name_that_was_loaded_once_needs_neither_transformers_nor_an_http_client():
    expected = resolve_tokenizer(T5, Cache()).encode("a b")
    code = f"from lightning_text_buckets.tokens import *; print(resolve_tokenizer({T5!r}, Cache()).encode('a b'))"
    code += "; import sys; print({'transformers', 'torch', 'huggingface_hub.file_download'} & set(sys.modules))"
    assert python(code) == f"{expected}\nset()"


@needs_transformers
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
