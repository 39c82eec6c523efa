"""DPO beside TRL's `DPOTrainer`, on dpo_demo: the same loss and gradient, and the CPU time of an epoch.

The model has SmolLM2-135M's layers, with random weights. With fewer than its 30, the vocabulary shrinks in proportion,
so that attention, the other layers and the output layer keep their shares of the work. Each token of SmolLM2's then
stands as its id modulo that size, so the pairs keep their lengths. Both sides pay for the reference's pass.
"""

import argparse
import contextlib
import copy
import io
import json
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import datasets
import pytorch_lightning as pl
import tokenizers
import torch
import transformers
import trl

from benchmarks import side_by_side
from lightning_text_buckets import FixedSize, MaxTokens, PreferenceDataModule
from lightning_text_buckets.models import HuggingFaceModel

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROLES = {"human": "user", "gpt": "assistant", "system": "system"}
LR = 1e-5
QUIET = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
AT_ITS_BEST = {"max_length": None, "gradient_checkpointing": False, "bf16": False}


def as_texts(record, tokenizer):
    """What TRL is given. From messages, it would also score the line break that follows an answer's end token."""
    messages = [{"role": ROLES[each["from"]], "content": each["value"]} for each in record["conversations"]]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return {"prompt": prompt, "chosen": record["chosen"]["value"], "rejected": record["rejected"]["value"]}


def new_network(seed, **sizes):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.from_pretrained(NAME, **sizes)
    config.name_or_path = ""  # or the model would expect SmolLM2's tokenizer
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def compare_gradients(records, tokenizer):
    """Both sides take their reference from one set of weights, and then the gradient of all pairs at another."""
    sizes = {"hidden_size": 48, "head_dim": 16, "num_attention_heads": 3, "num_key_value_heads": 1}
    first, moved = (new_network(seed, num_hidden_layers=2, intermediate_size=64, **sizes) for seed in (0, 1))
    found = {}

    def note(side, net, loss):
        found[side] = float(loss.detach()), torch.cat([each.grad.flatten() for each in net.parameters()])

    with tempfile.TemporaryDirectory() as folder:
        data = PreferenceDataModule(records, tokenizer=tokenizer, batching=FixedSize(len(records)), cache_dir=folder)
        model, losses = HuggingFaceModel.from_data(data, copy.deepcopy(first), objective="dpo"), []
        callback = pl.callbacks.LambdaCallback(
            on_train_batch_start=lambda *_: model.net.load_state_dict(moved.state_dict()),
            on_before_backward=lambda trainer, module, loss: losses.append(loss),
            on_after_backward=lambda *_: note("ours", model.net, *losses),
        )
        pl.Trainer(accelerator="cpu", max_steps=1, callbacks=callback, **QUIET).fit(model, data)

        pairs = datasets.Dataset.from_list([as_texts(record, tokenizer) for record in records])
        config = trl.DPOConfig(folder, use_cpu=True, report_to="none", **AT_ITS_BEST)
        peer = trl.DPOTrainer(moved, first, config, train_dataset=pairs, processing_class=tokenizer)
        loss = peer.compute_loss(peer.model.train(), peer.data_collator(list(peer.train_dataset)))
        loss.backward()
        note("TRL", peer.model, loss)
    (ours, our_gradient), (theirs, their_gradient) = found.values()
    error = float((our_gradient - their_gradient).norm() / their_gradient.norm())
    print(f"On {len(records)} pairs, the loss is {ours:.7f}, and TRL's {theirs:.7f}.")
    print(f"The gradients differ by {error:.1e} of their norm.\n")


def with_smaller_vocabulary(pairs, tokenizer, size):
    """The pairs with a word for each token, and a tokenizer of these words. The first two pad and end a row."""
    words = ["<pad>", "<end>", *(f"t{number}" for number in range(size - 2))]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, "<pad>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()

    def respelled(text):
        return "".join(f" t{id_ % (size - 2)}" for id_ in tokenizer(text)["input_ids"])

    smaller = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="<end>")
    smaller.model_max_length = tokenizer.model_max_length
    return [{key: respelled(text) for key, text in pair.items()} for pair in pairs], smaller


def ours(job, batch_size, seed, after_step, batching=None, **options):
    pairs, tokenizer, make_net, step_size = job
    with tempfile.TemporaryDirectory() as empty_cache:
        policy = batching or FixedSize(batch_size)
        data = PreferenceDataModule(pairs, tokenizer=tokenizer, batching=policy, cache_dir=empty_cache)
        model = HuggingFaceModel.from_data(data, make_net(seed), objective="dpo", lr=LR, weight_decay=0.0, **options)
        data.setup("fit")
        trainer = pl.Trainer(
            accelerator="cpu",
            max_epochs=1,
            accumulate_grad_batches=step_size // batch_size,
            gradient_clip_val=side_by_side.MAX_GRAD_NORM,
            callbacks=pl.callbacks.LambdaCallback(on_before_optimizer_step=after_step),
            **QUIET,
        )
        began = time.thread_time()
        trainer.fit(model, data)
        return side_by_side.Trained(model.net, trainer.global_step, time.thread_time() - began)


def theirs(job, batch_size, seed, after_step, **options):
    """TRL computes a reference that it is told to precompute as it is made, so that time is added."""
    pairs, tokenizer, make_net, step_size = job
    options |= {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": step_size // batch_size}
    seconds = []

    class Timed(trl.DPOTrainer):
        def _precompute_ref_logps(self, *args, **kwargs):
            began = time.thread_time()
            dataset = super()._precompute_ref_logps(*args, **kwargs)
            seconds.append(time.thread_time() - began)
            return dataset

    def new_trainer(**arguments):
        config = trl.DPOConfig(**arguments, **AT_ITS_BEST, **options)
        reference = None if config.precompute_ref_log_probs else make_net(seed)
        dataset = datasets.Dataset.from_list(pairs)
        with contextlib.redirect_stderr(io.StringIO()):  # its progress bar
            return Timed(make_net(seed), reference, config, train_dataset=dataset, processing_class=tokenizer)

    trained = side_by_side.train(new_trainer, after_step, epochs=1, lr=LR, seed=seed)
    return replace(trained, seconds=trained.seconds + sum(seconds))


SIDES = {
    # By default the budget holds the longest of all 300 pairs. A sample of them would get a smaller one.
    "default": ("Ours, by default", ours, None, {"batching": MaxTokens(4608)}),
    "ours": ("Ours, a pair at a time", ours, 1, {}),
    "ours-whole": ("Ours, a step's pairs at once", ours, None, {}),
    "ours-padded": ("Ours, a pair at a time, `share_prompts=False`", ours, 1, {"share_prompts": False}),
    "trl": ("TRL, a pair at a time", theirs, 1, {}),
    "trl-precomputed": ("TRL, a pair at a time, precomputed", theirs, 1, {"precompute_ref_log_probs": True}),
    "trl-whole": ("TRL, a step's pairs at once", theirs, None, {}),
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.preference", description=__doc__)
    parser.add_argument("--data", default="../shared", help="the folder that holds corpora/")
    parser.add_argument("--layers", type=int, default=1)
    parser.add_argument("--every", type=int, default=5, help="train on every so-manyth pair")
    parser.add_argument("--step-size", type=int, default=5, help="the pairs of an optimizer step")
    parser.add_argument("--exact-pairs", type=int, default=2, help="the pairs on which gradients are compared")
    parser.add_argument("--sides", nargs="*", choices=SIDES, default=["default", "ours", "trl", "trl-precomputed"])
    parser.add_argument("--seeds", type=int, default=1)
    options = parser.parse_args()
    side_by_side.quiet_on_one_thread()
    records = json.loads(Path(options.data, "corpora/dpo_demo/dpo_en_demo.json").read_text(encoding="utf-8"))
    records = [record for record in records if record["chosen"] != record["rejected"]][:: options.every]
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    if options.exact_pairs:
        compare_gradients(records[: options.exact_pairs], tokenizer)

    size = len(tokenizer) * options.layers // 30
    pairs, smaller = with_smaller_vocabulary([as_texts(record, tokenizer) for record in records], tokenizer, size)
    make_net = partial(new_network, num_hidden_layers=options.layers, vocab_size=size, pad_token_id=0, eos_token_id=1)
    job, sides = (pairs, smaller, make_net, options.step_size), {}
    for name, side, batch_size, settings in map(SIDES.get, options.sides):
        sides[name] = partial(side, job, batch_size or options.step_size, **settings)
    if sides:
        print(f"{len(pairs)} pairs, {options.layers} layers, a vocabulary of {size:,}")
        side_by_side.compare(sides, lambda net: {}, options.seeds, in_turns=True)


if __name__ == "__main__":
    main()
