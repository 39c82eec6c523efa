"""A task of one's own: masked language modelling, with other masks in each epoch."""

import random
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytorch_lightning as pl
import transformers

import lightning_text_buckets as ltb
from lightning_text_buckets.models import HuggingFaceModel


@dataclass(frozen=True)
class FillMasks(ltb.Objective):
    """Its loss is the default: cross-entropy wherever there is a label."""

    auto_class = "AutoModelForMaskedLM"

    def predict(self, net, batch):
        """Padding stays padding, so that a row's text does not depend on its batch."""
        return net.logits_for(batch).argmax(-1).where(batch.segment_ids > 0, batch["input_ids"])

    def metrics(self, results):
        return {"accuracy": (results.predictions == results.references).double().mean()}


@dataclass(frozen=True)
class MaskedLM(ltb.Task):
    """Hides a share of each row's tokens as BERT's training did: 80% by the mask, 10% by a random token, 10% not."""

    text: str = "text"
    share: float = 0.15
    mask_token: str = "[MASK]"

    augmented_splits = ("train", "val", "test")  # evaluation has the same masks every time
    windows = "by default"  # a long text becomes several rows

    @property
    def token_fields(self):
        return {"text": ltb.Field(self.text)}

    def encode(self, block, context):
        windows = context.windows(context.tokenize_whole(block), block)
        words = windows.column.lengths - len(context.tokenizers["text"].encode(""))
        return windows.table("text", block, targets=self.count_masks(words))

    def inputs(self, context):
        return context.text_inputs() | {"labels": ltb.PerToken("text", "labels", pad=ltb.IGNORED_LABEL)}

    def augment(self, row, rng, context):
        ids, labels, tokenizer = row["input_ids"], row["labels"], context.tokenizers["text"]
        mask_id, specials = special_ids(tokenizer, self.mask_token)
        words = np.flatnonzero(~np.isin(ids, specials))
        chosen = rng.choice(words, self.count_masks(len(words)), replace=False)
        labels[chosen], draws = ids[chosen], rng.random(len(chosen))
        others = np.where(draws < 0.9, rng.integers(tokenizer.vocab_size, size=len(chosen)), ids[chosen])
        ids[chosen] = np.where(draws < 0.8, mask_id, others)
        return {"input_ids": ids, "labels": labels}

    def objective(self, context):
        return FillMasks()

    def count_masks(self, words):
        return np.maximum(np.rint(self.share * words), words > 0).astype(int)


@cache
def special_ids(tokenizer, mask_token):
    """The id of the mask, and those that the tokenizer puts around every text."""
    around = tokenizer.encode("")
    inside = [id_ for id_ in tokenizer.encode(mask_token) if id_ not in around]
    if len(inside) != 1 or inside[0] == tokenizer.unk_id:
        raise ValueError(f"{mask_token} is no token of the tokenizer. Give MaskedLM its mask_token, such as <mask>.")
    return inside[0], around


def save_small_bert(folder, words):
    """To go on with the pretraining of a real model, use its Hub name in place of this folder."""
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    transformers.BertTokenizer(vocab={token: id_ for id_, token in enumerate(tokens)}).save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=len(tokens), **sizes)).save_pretrained(folder)
    return str(folder)


def main(folder):
    topics, rng = [["rain", "wind", "snow"], ["bread", "soup", "rice"]], random.Random(0)
    rows = [{"text": " ".join((rng.choice(topics) * 4)[: rng.randint(4, 12)])} for _ in range(400)]
    name = save_small_bert(folder / "bert", [word for topic in topics for word in topic])

    data = ltb.TextDataModule(MaskedLM(), rows, val=rows[:50], tokenizer=name, batching=ltb.Packed(256, width=64))
    model = HuggingFaceModel.from_data(data, name, lr=0.01)
    pl.Trainer(max_epochs=6, default_root_dir=folder, log_every_n_steps=10).fit(model, data)

    model.save_pretrained(folder / "model")
    print(transformers.pipeline("fill-mask", folder / "model")("rain wind [MASK] rain wind")[0]["sequence"])


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        main(Path(folder))
