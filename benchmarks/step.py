"""Measures the memory and the time of a language model's loss, with whole logits and in chunks.

The network is SmolLM2-135M's embeddings and output layer with no layer between them, so the loss is all that it does.
A line is a forward and a backward pass of `HuggingFaceModel` in a process of its own. Memory is what they add to that
process's peak, with the weights' gradient, and time is CPU time on one thread.
"""

import argparse
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import transformers

from lightning_text_buckets import CausalLMDataModule, FixedSize, TokenIds
from lightning_text_buckets.core import chunked_loss
from lightning_text_buckets.core.objective import token_losses
from lightning_text_buckets.models import HuggingFaceModel

ROWS = 16


class Case(NamedTuple):
    cap: float | None = None
    smoothing: float = 0.0
    autocast: bool = False
    is_frozen: bool = False
    by_label: bool = False


CASES = {
    "float32": Case(),
    "A soft cap and label smoothing": Case(cap=30.0, smoothing=0.1),
    "bfloat16 autocast": Case(autocast=True),
    "A frozen layer, as under LoRA": Case(is_frozen=True, by_label=True),
    "A loss for each label, as in DPO": Case(by_label=True),
}


def whole_logits():
    return patch.object(chunked_loss, "CHUNK_LOGITS", 2**62)


def measure(case, is_whole, labels, vocabulary, width):
    """Megabytes, seconds and the loss."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    ids = np.random.default_rng(0).integers(3, vocabulary, size=(ROWS, labels // ROWS + 1))
    rows, tokenizer = [{"text": row} for row in ids.tolist()], TokenIds(vocabulary, eos_id=2)
    data = CausalLMDataModule(rows, text="text", tokenizer=tokenizer, batching=FixedSize(ROWS))
    sizes = {"vocab_size": vocabulary, "hidden_size": width, "num_hidden_layers": 0}
    net = transformers.Gemma2ForCausalLM(transformers.Gemma2Config(**sizes, final_logit_softcapping=case.cap))
    model, (batch,) = HuggingFaceModel.from_data(data, net, label_smoothing=case.smoothing), data.train_dataloader()
    net.lm_head.requires_grad_(not case.is_frozen)
    assert batch.num_targets == labels, batch.num_targets

    Path("/proc/self/clear_refs").write_text("5")  # Linux then forgets the peak of making the network
    before, began = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    with whole_logits() if is_whole else nullcontext(), torch.autocast("cpu", enabled=case.autocast):
        loss = token_losses(model, batch).sum() if case.by_label else model.summed_loss(batch)
    loss.backward()
    added = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return added * 1024 / 1e6, time.process_time() - began, loss.item() / labels


def in_new_process(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(measure, *arguments).result()


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.step", description=__doc__)
    parser.add_argument("--labels", type=int, default=4096)
    parser.add_argument("--vocabulary", type=int, default=49_152)
    parser.add_argument("--width", type=int, default=576)
    parser.add_argument("--repeats", type=int, default=3, help="of each side, in turns; the median counts")
    parser.add_argument("--cases", type=int, nargs="+", default=range(len(CASES)), help="the lines, from 0")
    options = parser.parse_args()
    sizes = options.labels, options.vocabulary, options.width
    print("| Loss | Whole, MB | Chunks, MB | Whole, s | Time of chunks ÷ whole |\n|---|---:|---:|---:|---:|")
    for title, case in map(list(CASES.items()).__getitem__, options.cases):
        runs = [[in_new_process(case, is_whole, *sizes) for is_whole in (True, False)] for _ in range(options.repeats)]
        (whole_memory, whole_time, whole_loss), (memory, seconds, loss) = np.median(runs, axis=0)
        np.testing.assert_allclose(loss, whole_loss, rtol=1e-5)
        cells = f"{whole_memory:,.0f} | {memory:,.0f} | {whole_time:.1f} | {seconds / whole_time:.2f}"
        print(f"| {title} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
