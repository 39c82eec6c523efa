"""A module that is given `data.tokenizers[field]` pickles it into its checkpoints, as a hyperparameter."""

import pickle
from pathlib import Path

from lightning_text_buckets import ClassificationDataModule

# The tokenizers that 7d2ede9 made of `str.split`, trained on "a b" and "c", and of `TokenIds(256, encode=str.encode)`.
PICKLED = Path(__file__).parents[1] / "fixtures/7d2ede9/function_tokenizers.pkl"


def test_tokenizers_that_are_functions_open_and_encode():
    for tokenizer, ids in zip(pickle.loads(PICKLED.read_bytes()), ([4, 5, 3], [97, 32, 98]), strict=True):
        (batch,) = ClassificationDataModule([{"text": "a b", "label": "x"}], tokenizer=tokenizer).train_dataloader()
        assert batch["input_ids"].tolist() == [ids]
        assert isinstance(tokenizer.state()["code"], str)
