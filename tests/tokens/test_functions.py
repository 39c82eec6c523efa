import os
import sys
import time

import numpy as np
import pytest
import torch

from lightning_text_buckets.tokens import (
    BadRow,
    TokenIds,
    resolve_tokenizer,
    restore_tokenizer,
)
from tests.tokens.helpers import encode, rows, trained

NUMERALS = [str(number) for number in range(80)]

several_cores = pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs Linux and two cores"
)


def test_string_tokens_get_a_vocabulary_that_is_restored_with_the_function():
    def split(text):
        return text.split("|")

    tokenizer = trained(split, ["b|a", "b"])
    assert tokenizer.encode("a|b|c") == [5, 4, 1, 3]
    assert restore_tokenizer(tokenizer.state()) is None
    for like in (split, resolve_tokenizer(split)):
        assert restore_tokenizer(tokenizer.state(), like=like).fingerprint == tokenizer.fingerprint
    assert restore_tokenizer(tokenizer.state(), like=str.split).fingerprint != tokenizer.fingerprint


def test_a_bare_function_of_ids_has_no_vocab_size():
    tokenizer = resolve_tokenizer(lambda text: np.frombuffer(text.encode(), np.uint8))
    assert (tokenizer.encode("ab"), tokenizer.pad_id) == ([97, 98], 0)
    assert restore_tokenizer(tokenizer.state()) is None
    with pytest.raises(ValueError, match="TokenIds"):
        _ = tokenizer.vocab_size


def test_a_function_that_takes_only_the_corpus_shows_its_kind_there():
    def parse(text):
        return map(int, text.split())

    tokenizer = trained(parse, ["", "7 8"])
    assert restore_tokenizer(tokenizer.state(), like=parse).encode("7 8") == [7, 8]


def test_declared_ids():
    spec = TokenIds(128, eos_id=1, encode=lambda text: [*text.encode(), 1], decode=lambda ids: bytes(ids).decode())
    tokenizer = resolve_tokenizer(spec)
    assert rows(encode(tokenizer, ["abcd"], max_length=3)) == [[97, 98, 1]]
    assert tokenizer.decode([97, 98, 1, 0]) == "ab"
    with pytest.raises(BadRow, match="0 to 127") as caught:
        encode(tokenizer, ["a", "é"])
    assert caught.value.row == 1


def test_ids_with_no_function_are_restored_and_refuse_text():
    tokenizer = restore_tokenizer(resolve_tokenizer(TokenIds(9, pad_id=8)).state())
    assert (tokenizer.vocab_size, tokenizer.pad_id, tokenizer.decode([1, 2, 8])) == (9, 8, "1 2")
    with pytest.raises(ValueError, match="encode="):
        tokenizer.encode("text")


@pytest.mark.parametrize("result", ["text", None, {"input_ids": [1]}, [1.5], [1, "a"], [[1]]])
def test_a_wrong_result_names_its_row(result):
    tokenizer = resolve_tokenizer(lambda text: result if text == "bad" else [1])
    with pytest.raises(BadRow, match="must return") as caught:
        encode(tokenizer, ["fine", "bad"])
    assert caught.value.row == 1


def slow(function):
    return resolve_tokenizer(TokenIds(2**31, encode=lambda text: time.sleep(0.005) or function(text)))


@several_cores
def test_a_slow_lambda_runs_on_several_processes_in_order():
    random_state = torch.get_rng_state()
    numbers, processes = zip(*rows(encode(slow(lambda text: [int(text), os.getpid()]), NUMERALS)), strict=True)
    assert numbers == tuple(range(len(NUMERALS)))
    assert len(set(processes)) > 1
    assert torch.equal(torch.get_rng_state(), random_state)


@several_cores
def test_an_error_in_another_process_names_its_row():
    with pytest.raises(BadRow, match="raised ValueError") as caught:
        encode(slow(lambda text: [int(text)]), [*NUMERALS, "x"])
    assert caught.value.row == len(NUMERALS)


def test_a_function_is_known_by_its_tokens_and_not_by_its_code():
    same = [resolve_tokenizer(function).fingerprint for function in (str.split, lambda text: tuple(text.split()))]
    assert same[0] == same[1] != resolve_tokenizer(lambda text: text.lower().split()).fingerprint


def test_a_function_that_samples_its_tokens_is_refused():
    draw = np.random.default_rng(0).random
    with pytest.raises(ValueError, match="other tokens each time"):
        resolve_tokenizer(lambda text: [word for word in text.split() if draw() < 0.5])
