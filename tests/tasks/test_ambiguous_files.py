"""What could be meant in two ways is an error with its line, and an option says which."""

import json
from pathlib import Path

import pytest

from lightning_text_buckets import (
    CausalLMDataModule,
    ClassificationDataModule,
    CorpusError,
    TokenClassificationDataModule,
    TokenIds,
)
from lightning_text_buckets.core.labels.ambiguous import MOST_CLASSES
from tests.prepare.test_equal_inputs import chat_options
from tests.ranks import make_trainer, on_ranks
from tests.tasks.test_classification import labels_by_row, with_labels
from tests.toys import Toy, rows_in, write_csv

LETTERS = TokenIds(256, encode=lambda text: list(text.encode()), eos_id=2)
SCORES = "text,label\ndull,1\nfair,2.5\ngrand,4\n"


def saved(text, name="a.csv"):
    Path(name).write_text(text, encoding="utf-8")
    return name


def refuses(message, module, *splits, **options):
    """On a cold cache, and on what the first try left there."""
    for _ in range(2):
        with pytest.raises(CorpusError, match=message):
            list(module(*splits, **options).train_dataloader())


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    "ending", ["Total,7.5", "合計,7.5", ",7.5", "Average:,2.5", "SUM,7.5\nlate,3", ",2.5", "Count,3"]
)
def test_a_total_is_refused(ending, streaming):
    options = {"task": "regression", "streaming": streaming, "tokenizer": LETTERS}
    refuses(r"a.csv, line 5: .*total.*unlabelled=\[", ClassificationDataModule, saved(SCORES + ending), **options)


def test_a_total_can_be_dropped_and_a_row_that_is_only_called_so_is_data():
    dropped = ClassificationDataModule(saved(SCORES + "Total,7.5"), task="regression", unlabelled=["7.5"])
    assert labels_by_row(dropped.train_dataloader()) == [1, 2.5, 4]
    kept = ClassificationDataModule(saved(SCORES + "average,2.5\ntotal,3\n"), task="regression")
    assert len(labels_by_row(kept.train_dataloader())) == 5


def test_a_total_below_zeros_and_ones_is_refused():
    refuses("line 6: .*total", ClassificationDataModule, saved("text,label\na,1\nb,0\nc,1\nd,0\nTotal,2\n"))


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["bad", "good", "Bad", "good."], "line 4: .*'bad' is also 'Bad', and 'good' is also 'good.'"),
        (["not spam", "spam", "not_spam"], "line 4: .*spelled in two ways"),
        (["caf\u00e9", "cafe\u0301"], "line 3: .*spelled in two ways"),
        (["yes", "no", "no\u200b"], "line 4: .*spelled in two ways"),
        (["1", "0.5", "2.25"], "line 3: .*task='regression'"),
        (["1", "2,5"], "line 3: .*task='regression'"),
        (["pos", "neg", "Label", "pos"], "line 4: .*header"),
    ],
)
def test_labels_that_may_be_no_classes_are_refused_until_they_are_listed(labels, message):
    path, classes = write_csv("a.csv", with_labels(*labels)), list(dict.fromkeys(labels))
    assert list(ClassificationDataModule(path, classes=classes).class_counts) == classes
    refuses(f"a.csv, {message}", ClassificationDataModule, path)


@pytest.mark.parametrize(
    ("labels", "option"),
    [
        (["joy", "joy,love", "fear"], ""),
        (["a,b", "b,c", "c,a"], ""),
        (["['a']", "['a', 'b']"], ""),
        (["1|4", "4", "2"], r", label_separator='\|'"),
        (["a", "b", "a b"], ", label_separator=' '"),
    ],
)
def test_several_labels_are_not_taken_for_one_class_unless_that_is_said(labels, option):
    refuses(f"looks like several. Pass task='multilabel'{option} if", ClassificationDataModule, with_labels(*labels))
    assert ClassificationDataModule(with_labels(*labels), task="multiclass").num_classes == len(labels)


def test_a_class_may_have_a_separator_in_its_name():
    labels = ["Paris, France", "Lyon, France", "Sci/Tech", "spam", "not spam", "[other]"]
    assert ClassificationDataModule(with_labels(*labels)).classes == sorted(labels)


def test_a_comma_after_a_fasttext_label_is_refused():
    path = saved("__label__rice, __label__beans how long\n__label__corn which pan\n", "a.txt")
    refuses("a.txt, line 1: .*'rice,'", ClassificationDataModule, path, task="multilabel")


def test_a_first_row_whose_label_no_other_has_may_be_a_header():
    path, columns = saved("Was man sagt\tUrteil\n" + "so so\tgut\nna ja\tmies\n" * 2, "a.tsv"), {"text": 0, "label": 1}
    refuses("a.tsv, line 1: .*header=True.*header=False", ClassificationDataModule, path, **columns)
    refuses("a.tsv, line 1: .*header=True", ClassificationDataModule, [path, path], **columns)
    assert ClassificationDataModule(path, header=True, **columns).num_classes == 2
    assert ClassificationDataModule(path, header=False, **columns).num_classes == 3


def lenient(state):
    state["learned"]["rules"]["refuse_ambiguous"] = False
    return state


def fit_on_two_spellings():
    model, rows = Toy(), with_labels("a", "A")
    with pytest.raises(CorpusError, match="spelled in two ways"):
        make_trainer(max_steps=1).fit(model, ClassificationDataModule(rows))
    assert not model.seen
    old = ClassificationDataModule(rows, classes=["a", "A"])
    old.load_state_dict(lenient(old.state_dict()))
    trainer = make_trainer(max_steps=1)
    trainer.fit(model, old)
    trainer.save_checkpoint("a.ckpt")
    data = ClassificationDataModule(rows)
    make_trainer(max_steps=2).fit(Toy(), data, ckpt_path="a.ckpt")
    return data.classes


@pytest.mark.ranks
def test_ranks_refuse_a_file_before_the_first_step_unless_an_older_checkpoint_has_its_classes():
    assert on_ranks(2, fit_on_two_spellings) == [["a", "A"]] * 2


def test_what_an_older_checkpoint_cached_is_not_served_to_a_new_run():
    options = {"task": "regression", "tokenizer": LETTERS}
    state = lenient(ClassificationDataModule(with_labels(1), **options).state_dict()) | {"training": None}
    old = ClassificationDataModule(saved(SCORES + "Total,7.5"), **options)
    old.load_state_dict(state)
    assert rows_in(old.train_dataloader()) == [0, 1, 2, 3]
    refuses("total", ClassificationDataModule, "a.csv", **options)


def test_without_train_the_classes_must_be_given_unless_they_are_their_own_numbers():
    assert ClassificationDataModule(test=with_labels(1, 0)).classes == ["0", "1"]
    for labels in ("neg", "pos"), (0, 2):
        with pytest.raises(ValueError, match=r"There is no train split.*classes="):
            ClassificationDataModule(test=with_labels(*labels)).setup()


def test_the_number_of_classes_has_a_limit():
    rows = with_labels(*range(MOST_CLASSES + 1))
    assert ClassificationDataModule(rows[:-1]).num_classes == MOST_CLASSES
    refuses("row 10000: .*at most 10,000 classes.*classes=", ClassificationDataModule, rows)


@pytest.mark.parametrize(
    ("tag", "message"), [("0", "'0' .*does not fit"), ("B-per", "two ways"), ("I-per", "two ways")]
)
def test_a_tag_outside_the_scheme_is_refused_until_it_is_listed(tag, message):
    path = saved(f"Kim B-PER\nran O\n\nto {tag}\nOslo B-LOC\n", "a.conll")
    refuses(f"a.conll, line 4: .*{message}", TokenClassificationDataModule, path)
    TokenClassificationDataModule(path, classes=["O", "B-PER", "B-LOC", tag]).setup()


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    ("name", "text"), [("a.csv", "words,tags\nKim,B-PER\nran,O\noff,O\n"), ("a.conll", "Kim B-PER\n\nran O\n\n" * 5)]
)
def test_one_word_a_row_is_refused(name, text, streaming):
    options = {"classes": ["O", "B-PER"], "tokenizer": TokenIds(9, encode=lambda word: [1]), "streaming": streaming}
    refuses(f"{name}, line .: each row has one word", TokenClassificationDataModule, saved(text, name), **options)


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({"completion_mask": [0, 0, 1, 1]}, {}),
        ({"assistant_masks": [0, 0, 1, 1]}, {}),
        ({"loss_mask": [0, 0, 1, 1]}, {}),
        ({"learned": [0, 0, 1, 1]}, {"labels": "learned"}),
        ({"completion_mask": [1, 0, 1, 1], "labels": [-100, 6, 7, 2]}, {}),
    ],
)
def test_a_mask_beside_token_ids_says_what_is_learned(columns, options):
    rows = [{"input_ids": [5, 6, 7, 2]} | columns, {"input_ids": [5, 6, 8, 2]} | dict.fromkeys(columns)]
    path = saved("\n".join(map(json.dumps, rows)), "a.jsonl")
    data = CausalLMDataModule(path, text="input_ids", tokenizer=LETTERS, **options)
    assert labels_by_row(data.train_dataloader()) == [[-100, -100, 7, 2], [5, 6, 8, 2]]


@pytest.mark.parametrize("depth", [101, 100_000])
def test_deep_lists_in_a_cell_are_refused(depth):
    deep = "[" * depth + "]" * depth
    refuses("row 0: .*no flat list", ClassificationDataModule, with_labels(deep), task="multilabel")
    refuses("row 0: .*no flat list", TokenClassificationDataModule, [{"words": f'["a", {deep}, "b"]', "tags": "O O"}])
    for path in saved(f"messages\n{deep}\n"), saved(json.dumps({"messages": deep}), "a.jsonl"):
        refuses("line .: .*100 levels", CausalLMDataModule, path, messages="messages", **chat_options())
    path = saved(f'{{"text": "a", "label": "b", "more": {deep}}}', "b.jsonl")
    refuses("b.jsonl, line 1", ClassificationDataModule, path, extras="more")


@pytest.mark.parametrize("first", [{}, {"w": None}])
def test_a_weight_that_only_some_rows_of_test_have_is_refused(first):
    rows = [{"text": "a", "label": "x"} | first, {"text": "b", "label": "x", "w": 2}]
    with pytest.raises(CorpusError, match=r"a.jsonl, line [12]: .*(weight|'w')"):
        ClassificationDataModule(rows[1:], test=saved("\n".join(map(json.dumps, rows)), "a.jsonl"), weight="w").setup()
