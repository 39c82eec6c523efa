"""`val_fraction` and `fold` keep equal inputs on one side."""

import numpy as np
import pytest
from hypothesis import given, strategies as st

from lightning_text_buckets import (
    CausalLMDataModule,
    ClassificationDataModule,
    Mix,
    Seq2SeqDataModule,
    TokenClassificationDataModule,
)
from lightning_text_buckets.prepare.subsets import Subsets, linked_groups
from lightning_text_buckets.store.ragged import Ragged
from tests.models.pretrained import tiny_tokenizer
from tests.ranks import make_trainer
from tests.toys import Toy, rows_in

INPUTS = 20
ROWS = [
    {"text": f"say w{row % INPUTS}", "other": f"t{row}", "label": "ab"[row // 7 % 2], "score": row % 7 / 2}
    | {"tags": ["O O", "O B-X"][row // INPUTS % 2], "empty": ""}
    for row in range(3 * INPUTS)
]
MODULES = {
    "classes": lambda rows, **options: ClassificationDataModule(rows, **options),
    "pairs": lambda rows, **options: ClassificationDataModule(rows, text=["text", "text"], **options),
    "scores": lambda rows, **options: ClassificationDataModule(rows, label="score", task="regression", **options),
    "sources": lambda rows, **options: Seq2SeqDataModule(rows, source="text", target="other", **options),
    "prompts": lambda rows, **options: CausalLMDataModule(rows, prompt="text", completion="other", **options),
    "no prompts": lambda rows, **options: CausalLMDataModule(rows, prompt="empty", completion="text", **options),
    "texts": lambda rows, **options: CausalLMDataModule(rows, text="text", **options),
    "sentences": lambda rows, **options: TokenClassificationDataModule(rows, words="text", **options),
}


def chat_options():
    tokenizer = tiny_tokenizer(["<pad>", "</s>", "<unk>", "say", *(f"{a}{row}" for a in "wt" for row in range(60))])
    return {"tokenizer": tokenizer, "chat_template": "{% for m in messages %}{{ m.content }} </s> {% endfor %}"}


def sides(data):
    return rows_in(data.train_dataloader()), rows_in(data.val_dataloader())


def shared_inputs(data):
    train, val = sides(data)
    return {row % INPUTS for row in train} & {row % INPUTS for row in val}


@pytest.mark.parametrize("option", [{"val_fraction": 0.25}, {"fold": (1, 4)}])
@pytest.mark.parametrize("task", MODULES)
def test_no_input_is_on_both_sides_of_a_mix(task, option):
    data = MODULES[task](Mix({"a": ROWS[:25], "b": ROWS[25:]}), **option)
    assert not shared_inputs(data)
    assert list(map(len, sides(data))) == [45, 15]


@pytest.mark.parametrize(
    ("task", "share", "fold"),
    [
        ("classes", [2, 8, 9, 16, 19], [3, 5, 6, 10, 12]),
        ("scores", [9, 13, 14, 17, 18], [4, 7, 8, 10, 12]),
        ("sources", [2, 4, 7, 12, 16], [5, 6, 11, 15, 17]),
    ],
)
def test_where_no_input_repeats_the_rows_are_those_that_7d2ede9_held_out(task, share, fold):
    assert sides(MODULES[task](ROWS[:INPUTS], val_fraction=0.25))[1] == share
    assert sides(MODULES[task](ROWS[:INPUTS], fold=(1, 4)))[1] == fold


def test_a_pair_is_equal_only_in_both_texts():
    assert shared_inputs(ClassificationDataModule(ROWS, text=["text", "other"], val_fraction=0.25))


def test_chats_are_equal_if_all_before_their_last_answer_is():
    rows = [
        {"messages": [{"role": "user", "content": row["text"]}, {"role": "assistant", "content": row["other"]}]}
        for row in ROWS
    ]
    assert not shared_inputs(CausalLMDataModule(rows, messages="messages", val_fraction=0.25, **chat_options()))


@given(st.lists(st.integers(1, 6), min_size=60, max_size=90), st.integers(0, 9))
def test_groups_are_whole_stratified_and_near_their_share(sizes, seed):
    inputs = np.repeat(np.arange(len(sizes)), sizes)
    strata = inputs % 3
    folds = [Subsets(seed, fold=(number, 4)).masks(strata, inputs).val for number in range(4)]
    assert (np.sum(folds, axis=0) == 1).all()
    for val in *folds, Subsets(seed, val_fraction=0.25).masks(strata, inputs).val:
        assert not set(inputs[val]) & set(inputs[~val])
        assert abs(val.sum() - len(val) / 4) <= max(sizes)
        assert (abs(np.bincount(strata[val]) - np.bincount(strata) / 4) <= 2 * max(sizes)).all()


@pytest.mark.parametrize("seed", range(5))
def test_one_input_in_half_of_the_rows_is_trained_on(seed):
    inputs = np.arange(200).clip(max=100)
    val = Subsets(seed, val_fraction=0.1).masks(np.zeros(200, int), inputs).val
    assert (val[:100].sum(), val[100:].sum()) == (20, 0)


def test_too_few_different_inputs_are_refused():
    with pytest.raises(ValueError, match=r"9 rows with 1 different inputs leaves none to validate on.*pass val="):
        ClassificationDataModule(ROWS[:1] * 9, val_fraction=0.5).setup()


def state_that_holds_out_rows():
    state = ClassificationDataModule(ROWS, val_fraction=0.25).state_dict()
    state["learned"]["rules"]["group_equal_inputs"] = False
    return state


def test_an_older_checkpoint_keeps_its_split_but_gives_none_to_another_corpus():
    same, other = (ClassificationDataModule(rows, val_fraction=0.25) for rows in (ROWS, ROWS[:-1]))
    for data in same, other:
        data.load_state_dict(state_that_holds_out_rows())
    assert shared_inputs(same)
    assert not shared_inputs(other)


def test_a_model_made_for_another_vocabulary_than_an_older_checkpoints_is_told_the_way():
    old = ClassificationDataModule(ROWS, val_fraction=0.25)
    old.load_state_dict(
        state_that_holds_out_rows() | {"tokenizers": ClassificationDataModule(ROWS).state_dict()["tokenizers"]}
    )
    trainer = make_trainer(max_steps=1)
    trainer.fit(Toy(old.vocab_size), old)
    trainer.save_checkpoint("a.ckpt")
    data = ClassificationDataModule(ROWS, val_fraction=0.25)
    with pytest.raises(ValueError, match=r"Before you make the model, call data.load_state_dict"):
        make_trainer(max_steps=2).fit(Toy(data.vocab_size), data, ckpt_path="a.ckpt")


@given(st.lists(st.tuples(st.integers(0, 30), st.lists(st.integers(0, 30), max_size=2)), min_size=1, max_size=30))
def test_rows_are_in_one_group_exactly_if_identities_and_links_connect_them(rows):
    identities, links = zip(*rows, strict=True)
    connected = np.array([[one[0] == other[0] or bool({*one[1]} & {*other[1]}) for other in rows] for one in rows])
    groups = linked_groups(np.array(identities), Ragged.from_lists(links))
    assert ((groups[:, None] == groups) == np.linalg.matrix_power(connected, len(rows))).all()
