import os
import sqlite3
import sys
import threading
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from lightning_text_buckets.tokens import (
    BadRow,
    Cache,
    FieldEncoder,
    TokenIds,
    processes,
    resolve_tokenizer,
    restore_tokenizer,
)
from tests.tokens.helpers import encode, python, rows, trained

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


def test_a_function_is_not_called_again_to_learn_its_kind(capsys):
    for _ in range(2):
        assert resolve_tokenizer(lambda text: print("called") or [1], Cache()).pad_id == 0
    assert capsys.readouterr().out == "called\n"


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
    numbers, processes = zip(*rows(encode(slow(lambda text: [int(text), os.getpid()]), NUMERALS)), strict=True)
    assert numbers == tuple(range(len(NUMERALS)))
    assert len(set(processes)) > 1


@several_cores
def test_an_error_in_another_process_names_its_row():
    with pytest.raises(BadRow, match="raised ValueError") as caught:
        encode(slow(lambda text: [int(text)]), [*NUMERALS, "x"])
    assert caught.value.row == len(NUMERALS)


@several_cores
def test_a_process_that_dies_loses_no_row():
    parent = os.getpid()
    tokenizer = slow(lambda text: [int(text)] if os.getpid() == parent else os._exit(1))
    assert encode(tokenizer, NUMERALS).ids.tolist() == list(range(len(NUMERALS)))


PROGRAM = """
import dataclasses, functools, re, threading
STOP = {"a", "the", "of", "and"}
PATTERN = re.compile("[a-z]+")
def helper(word): return word.strip("!")
@functools.cache
def stem(word): return word[:5]
@dataclasses.dataclass
class Cutter:
    limit: int
    def __post_init__(self): self.lock = threading.RLock()
    def __call__(self, words): return words[: self.limit]
def make(suffix, cut=Cutter(9)):
    return lambda text, case="lower": cut([
        stem(helper(word)) + suffix for word in PATTERN.findall(getattr(text, case)()) if word not in STOP
    ])
function = make("_")
"""


def fingerprint(program):
    namespace = {"__name__": "__main__"}
    exec(program, namespace)
    return resolve_tokenizer(namespace["function"]).fingerprint


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"of"', '"or"'),
        ("[a-z]", "[a-y]"),
        ('"!"', '"?"'),
        (":5", ":6"),
        ("[: self.limit]", "[self.limit :]"),
        ("Cutter(9)", "Cutter(8)"),
        ('"lower"', '"upper"'),
        ("not in", "in"),
        ('make("_")', 'make("-")'),
    ],
)
def test_the_fingerprint_follows_code_and_captured_values(old, new):
    assert fingerprint(PROGRAM) == fingerprint("\n# moved\n" + PROGRAM) != fingerprint(PROGRAM.replace(old, new))


def test_the_fingerprint_is_the_same_in_every_process():
    code = PROGRAM + "from lightning_text_buckets.tokens import *; print(resolve_tokenizer(function).fingerprint)"
    assert python(code, PYTHONHASHSEED="1") == python(code, PYTHONHASHSEED="2")


@pytest.mark.parametrize(
    "program",
    [
        "import users_rules\nfunction = lambda text: users_rules.split(text)",
        "def function(text):\n    from users_rules import split\n    return split(text)",
    ],
)
def test_the_fingerprint_follows_the_users_modules(program, tmp_path, monkeypatch):
    Path("users_rules.py").write_text("SEPARATOR = ' '\ndef split(text): return text.split(SEPARATOR)")
    monkeypatch.syspath_prepend(tmp_path)
    before = fingerprint(program)
    sys.modules["users_rules"].SEPARATOR = ","
    after = fingerprint(program)
    del sys.modules["users_rules"]
    assert before != after


def test_a_function_that_cannot_be_read_never_hits_the_cache():
    with closing(sqlite3.connect(":memory:")) as database:

        def function(text):
            return database.execute("select ?", [text]).fetchone()

        with pytest.warns(UserWarning, match="cannot be fingerprinted"):
            recipes = [resolve_tokenizer(function) for _ in range(2)]
        first, second = (trained(recipe) for recipe in recipes)
    assert recipes[0].fingerprint != recipes[1].fingerprint
    assert first.fingerprint == second.fingerprint  # so a checkpoint still resumes
    assert FieldEncoder(first, max_length=9).key != FieldEncoder(second, max_length=9).key


def test_an_error_in_one_share_does_not_wait_for_the_workers():
    def fail_here_and_hang_there(text):
        if text == "mine":
            raise KeyError(text)
        threading.Event().wait()

    with pytest.raises(BadRow, match="KeyError"):
        processes._in_forks(fail_here_and_hang_there, ["mine", "theirs"], [range(1), range(1, 2)])
