"""Teach a tiny Llama by DPO to prefer a kind answer to a curt one. Needs the `hf` extra."""

import pytorch_lightning as pl
from transformers import LlamaConfig, LlamaForCausalLM

from lightning_text_buckets import MaxTokens, Predictor, PreferenceDataModule
from lightning_text_buckets.models import HuggingFaceModel

THINGS = ["salt", "pepper", "bread", "butter", "water", "milk", "cheese", "soup", "rice", "tea"]
PAIRS = [
    {"prompt": f"{opening} the {thing}", "chosen": "with pleasure", "rejected": "get it yourself"}
    for opening in ("pass me", "may I have", "please bring")
    for thing in THINGS
]

if __name__ == "__main__":
    data = PreferenceDataModule(PAIRS, val_fraction=0.2, batching=MaxTokens(64))
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    net = LlamaForCausalLM(LlamaConfig(vocab_size=data.vocab_size, **sizes))  # or the name of a pretrained one
    model = HuggingFaceModel.from_data(data, net, objective="dpo", beta=0.1, lr=1e-2, max_new_tokens=2)
    trainer = pl.Trainer(max_epochs=4, logger=False, enable_checkpointing=False)
    trainer.fit(model, data)
    print(
        f"accuracy {trainer.callback_metrics['val/accuracy']:.0%}, margin {trainer.callback_metrics['val/margin']:.1f}"
    )
    print(Predictor(model, data).predict(["pass me the tea"]))
