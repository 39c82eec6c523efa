"""Runs the CUDA tests, then trains on one GPU under each way of batching: speed, waiting and memory.

BERT-base, a Llama of that size and BART-base are made from configs, so it needs no network. They train in mixed
precision on 100,000 random rows of log-normal length (median 64, at most 512), under a budget of 8,192 tokens. Batches
of a fixed size get the mean rows of ``MaxTokens``. A line is timed for 6 seconds after 20 steps, or from its last new
shape if compiled, and none starts after 10 minutes. "Waiting" is the loop's time in getting a batch, during which the
GPU may be busy. BART has no packed line, since it numbers its own positions.

The table "step" trains `HuggingFaceModel` under each kernel, with and without the mask of padding and the chunked loss.
Its rows that begin alike have 256 tokens in common, which count for each row. "Waits" are the calls in a usual step
that wait for the device: ours, and those of Lightning and transformers. At toy size the kernels are plain torch.
"""

import argparse
import gc
import logging
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytorch_lightning as pl
import torch
import transformers
from pytorch_lightning.profilers import Profiler
from torch.nn import functional as F
from transformers.trainer_pt_utils import LengthGroupedSampler

from benchmarks.stand_ins import Waits, kernels_in_plain_torch
from benchmarks.step import whole_logits
from lightning_text_buckets import (
    BatchingPolicy,
    Buckets,
    CausalLMDataModule,
    ClassificationDataModule,
    FixedSize,
    MaxTokens,
    Packed,
    Seq2SeqDataModule,
    SortedPool,
    TokenIds,
)
from lightning_text_buckets.loading.batch import count_tokens
from lightning_text_buckets.models import HuggingFaceModel, attention, packed_inputs

ROOT = Path(__file__).parents[1]
LAST_START_SECONDS = 10 * 60


@dataclass(frozen=True)
class Size:
    rows: int
    longest: int
    max_tokens: int
    vocab_size: int
    width: int
    layers: int
    heads: int
    static_buckets: int
    warm_up_steps: int
    seconds: float
    compiler: str


FULL = Size(100_000, 512, 8192, 30_000, 768, 12, 12, 4, warm_up_steps=20, seconds=6, compiler="inductor")
TOY = Size(200, 32, 64, 50, 8, 2, 1, 1, warm_up_steps=1, seconds=0.02, compiler="eager")


@dataclass
class GroupByLength(BatchingPolicy):
    """The sampler of transformers' `Trainer`, as a policy."""

    batch_size: int

    def group(self, lengths, rng):
        generator = torch.Generator().manual_seed(int(rng.integers(2**31)))
        rows = list(LengthGroupedSampler(self.batch_size, lengths=lengths.sum(axis=1).tolist(), generator=generator))
        return [rows[start : start + self.batch_size] for start in range(0, len(rows), self.batch_size)]


def write_corpus(path, size):
    """Sources whose median length is an eighth of the longest, and targets of about their length."""
    rng = np.random.default_rng(0)
    source = rng.lognormal(np.log(size.longest / 8), 0.8, size.rows)
    columns = {"label": rng.integers(2, size=size.rows)}
    for name, lengths in {"source": source, "target": source * rng.lognormal(0, 0.2, size.rows)}.items():
        offsets = np.cumsum([0, *lengths.clip(2, size.longest - 1).astype(int)])
        columns[name] = pa.ListArray.from_arrays(offsets, rng.integers(3, size.vocab_size, size=offsets[-1]))
    common = rng.integers(3, size.vocab_size, size=size.longest // 2).tolist()
    quarter = size.longest // 4 - 1
    columns["prompt"] = [common + row[:quarter] for row in columns["source"].to_pylist()]
    columns["completion"] = [row[:quarter] for row in columns["target"].to_pylist()]
    pq.write_table(pa.table(columns), path)


def bert(size, **options):
    config = transformers.BertConfig(
        **options,
        vocab_size=size.vocab_size,
        hidden_size=size.width,
        intermediate_size=4 * size.width,
        num_hidden_layers=size.layers,
        num_attention_heads=size.heads,
    )
    network = transformers.BertForSequenceClassification(config)
    return network, network.bert.encoder.layer


def bart(size):
    side = {"layers": size.layers // 2, "attention_heads": size.heads, "ffn_dim": 4 * size.width}
    sides = {f"{name}_{key}": value for name in ("encoder", "decoder") for key, value in side.items()}
    config = transformers.BartConfig(vocab_size=size.vocab_size, d_model=size.width, use_cache=False, **sides)
    network = transformers.BartForConditionalGeneration(config)
    return network, [*network.model.encoder.layers, *network.model.decoder.layers]


def llama(size, **options):
    config = transformers.LlamaConfig(
        **options,
        vocab_size=size.vocab_size,
        hidden_size=size.width,
        intermediate_size=8 * size.width // 3,
        num_hidden_layers=size.layers,
        num_attention_heads=size.heads,
        use_cache=False,
    )
    network = transformers.LlamaForCausalLM(config)
    return network, network.model.layers


# For each model: what makes it and lists its layers, its DataModule, the columns that it reads, and which titles of
# lines it skips. BART numbers positions by itself, so it cannot be packed. Llama skips some lines to save time.
MODELS = {
    "bert": (bert, ClassificationDataModule, {"text": "source"}, ("`Packed`, static",)),
    "llama": (llama, CausalLMDataModule, {"text": "source"}, ("`SortedPool`", "`Buckets`", "`MaxTokens`, multiples")),
    "bart": (bart, Seq2SeqDataModule, {}, ("`Packed`",)),
}


class LoaderClock(Profiler):
    """Adds up the time for which the training loop waits for its next batch."""

    seconds = 0.0

    def start(self, action_name):
        if action_name.endswith("train_dataloader_next"):
            self._began = time.perf_counter()

    def stop(self, action_name):
        if action_name.endswith("train_dataloader_next"):
            self.seconds += time.perf_counter() - self._began


class Ordinary(pl.LightningModule):
    """Trains on a network's own loss."""

    def __init__(self, network):
        super().__init__()
        self.network = network

    def training_step(self, batch, _):
        if not batch.packed or self.network.can_generate():
            return self.network(**batch).loss * batch.loss_scale
        # A packed classifier's head must be shown where each row starts, which is what HuggingFaceModel does.
        inputs = {key: batch[key] for key in batch.keys() - {"labels"}}
        inputs = packed_inputs.for_each_token(self.network, inputs, 0, causal=False)
        logits = packed_inputs.classify(self.network, inputs, packed_inputs.read_places(self.network, batch))
        return batch.reduce(F.cross_entropy(logits, batch["labels"], reduction="none"))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-5, fused=self.device.type == "cuda")


class Timer(pl.Callback):
    """Ends a fit that has been timed for long enough. The clock starts after the warm-up and the last compilation."""

    def __init__(self, size, compiled):
        self.size, self.compiled = size, compiled
        self.shapes, self.counts = set(), []

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step <= self.size.warm_up_steps and not self.compiled:
            self.counts.append(Waits().__enter__())

    def on_train_batch_end(self, trainer, _, __, batch, ___):
        last_warm_up = self.size.warm_up_steps + 1
        if trainer.global_step <= last_warm_up and not self.compiled:
            self.counts[-1].__exit__(None, None, None)
        shape = tuple(value.shape for value in batch.values() if torch.is_tensor(value) and value.ndim == 2)
        is_warming_up = trainer.global_step <= last_warm_up or (self.compiled and shape not in self.shapes)
        self.shapes.add(shape)
        if is_warming_up:
            self.tokens, trainer.profiler.seconds, self.began = np.zeros(3), 0.0, self.clock(trainer)
            return
        self.tokens += (*count_tokens(batch), batch._facts.shared)
        if time.perf_counter() - self.began > self.size.seconds:
            self.seconds, trainer.should_stop = self.clock(trainer) - self.began, True

    def clock(self, trainer):
        if trainer.strategy.root_device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()


class Measured(NamedTuple):
    tokens_a_second: float
    padding: float
    waiting: float
    memory: str
    shapes: int
    counts: list[Waits]


def measure(model, data, size, device, compiled=False):
    precision = "32-true"
    if device == "cuda":
        precision = "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"
        gc.collect()  # a Trainer and its model refer to each other
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    timer, waiting = Timer(size, compiled), LoaderClock()
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    options = {"precision": precision, "max_epochs": -1, "limit_val_batches": 0, "profiler": waiting, **quiet}
    with torch._dynamo.config.patch(cache_size_limit=64):
        pl.Trainer(accelerator=device, devices=1, callbacks=[timer], **options).fit(model, data)
    real, padded, shared = timer.tokens
    memory = f"{torch.cuda.max_memory_allocated() / 1e9:.1f}" if device == "cuda" else "-"
    shares = 1 - real / padded, waiting.seconds / timer.seconds
    return Measured((real + shared) / timer.seconds, *shares, memory, len(timer.shapes), timer.counts)


def load(datamodule, columns, corpus, size, policy):
    ids = TokenIds(size.vocab_size, bos_id=1, eos_id=2)
    return datamodule(corpus, **columns, tokenizer=ids, batching=policy, cache_dir=corpus.parent)


def print_table(columns, titles, run, cells, last_start):
    """``run`` measures the line of a title. A speed-up is over the first line."""
    columns = ["Real tokens a second", "Speed-up", *columns]
    print(f"| Batches | {' | '.join(columns)} |\n|---{'|---:' * len(columns)}|")
    speeds = []
    for title in titles:
        if time.monotonic() > last_start:
            print(f"| {title} | not run, for lack of time |")
            continue
        torch.manual_seed(0)
        try:
            found = run(title)
        except (torch.OutOfMemoryError, ImportError) as error:  # FlashAttention is a package of its own
            print(f"| {title} | {'not installed' if isinstance(error, ImportError) else 'out of memory'} |", flush=True)
            continue
        speeds.append(found.tokens_a_second)
        print(f"| {title} | {speeds[-1]:,.0f} | {speeds[-1] / speeds[0]:.2f} | {cells(found)} |", flush=True)


def compare(name, corpus, size, device, last_start):
    make_network, datamodule, columns, skipped = MODELS[name]
    budget = size.max_tokens
    batch_size = round(size.rows / len(load(datamodule, columns, corpus, size, MaxTokens(budget)).train_dataloader()))
    static = Buckets(size.static_buckets, max_tokens=budget, static_shapes=True)
    policies = {
        "random (`FixedSize`)": FixedSize(batch_size),
        "transformers `group_by_length`": GroupByLength(batch_size),
        "`SortedPool`": SortedPool(max_tokens=budget),
        "`Buckets`": Buckets(max_tokens=budget),
        "`MaxTokens`": MaxTokens(budget),
        "`MaxTokens`, multiples of 8": MaxTokens(budget, row_multiple=8, width_multiple=8),
        "`Buckets`, static shapes": static,
        "`Buckets`, static shapes, compiled": static,
        "`Packed`": Packed(budget),
        "`Packed`, static shapes, compiled": Packed(budget, static_shapes=True),
    }
    policies = {title: policy for title, policy in policies.items() if not title.startswith(skipped)}

    def run(title):
        (network, layers), compiled = make_network(size), title.endswith("compiled")
        for layer in (
            layers if compiled else ()
        ):  # like layers share their code, which compiles sooner than a whole model
            layer.compile(dynamic=False, backend=size.compiler)
        return measure(
            Ordinary(network), load(datamodule, columns, corpus, size, policies[title]), size, device, compiled
        )

    def cells(found):
        return f"{found.padding:.1%} | {found.waiting:.2%} | {found.memory} | {found.shapes}"

    print(f"\n{name}, {budget} tokens or {batch_size} rows a batch:\n")
    print_table(["Padding", "Waiting", "Peak GB", "Shapes"], policies, run, cells, last_start)


class Step(NamedTuple):
    policy: BatchingPolicy
    kernel: str = "sdpa"
    keeps_mask: bool = False
    whole_logits: bool = False


def compare_steps(corpus, size, device, last_start):
    padded, packed = MaxTokens(size.max_tokens), Packed(size.max_tokens)
    shared = Packed(size.max_tokens, width=2 * size.longest, share_prefixes=True)
    by_kernel = {f"`Packed`, `{name}`": Step(packed, name) for name in ("sdpa", "flash_attention_2", "flex_attention")}
    of_decoder = {
        "`MaxTokens`, a mask, whole logits": Step(padded, keeps_mask=True, whole_logits=True),
        "`MaxTokens`, no mask, whole logits": Step(padded, whole_logits=True),
        "`MaxTokens`, no mask, chunks": Step(padded),
    }
    of_prefixes = {"`MaxTokens`": Step(padded)}
    of_prefixes |= {f"Shared prefixes, `{name}`": Step(shared, name) for name in ("sdpa", "flex_attention")}
    tables = [
        ("llama", "", {"text": "source"}, of_decoder | by_kernel),
        ("llama", " on rows that begin alike", {}, of_prefixes),
        ("bert", "", {"text": "source"}, by_kernel),
    ]

    def run(name, columns, steps, title):
        (make_network, datamodule, *_), step = MODELS[name], steps[title]
        data = load(datamodule, columns, corpus, size, step.policy)
        # FlexAttention has no dropout.
        network, _ = make_network(size, attn_implementation=step.kernel, attention_probs_dropout_prob=0.0)
        with patch.object(attention, "is_causal", lambda _: False) if step.keeps_mask else nullcontext():
            model = HuggingFaceModel.from_data(
                data, network, optimizer=partial(torch.optim.AdamW, fused=device == "cuda")
            )
        with whole_logits() if step.whole_logits else nullcontext():
            return measure(model, data, size, device)

    def cells(found):
        waits = min(found.counts, key=lambda waits: waits.lines.total())  # other steps also check the packing
        ours = sum(waits.ours.values())
        return f"{found.memory} | {ours} | {waits.lines.total() - ours}"

    for name, rows, columns, steps in tables:
        print(f"\nstep of {name}{rows}, {size.max_tokens} tokens a batch:\n")
        with nullcontext() if device == "cuda" else kernels_in_plain_torch():
            print_table(
                ["Peak GB", "Our waits", "Others' waits"], steps, partial(run, name, columns, steps), cells, last_start
            )


def run_cuda_tests():
    return subprocess.call([sys.executable, "-m", "pytest", "-q", *ROOT.glob("tests/**/test_*cuda*.py")], cwd=ROOT)


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--toy", action="store_true", help="tiny models on the CPU, which only shows that it runs")
    parser.add_argument("--models", nargs="+", choices=["step", *MODELS], default=["step", *MODELS])
    parser.add_argument("--cudnn-attention", action="store_true", help="allow it, though it plans each shape anew")
    options = parser.parse_args(arguments)
    if not (options.toy or torch.cuda.is_available()):
        parser.error("there is no CUDA device. --toy runs at toy size on the CPU.")

    last_start = time.monotonic() + LAST_START_SECONDS
    size, device, status = (TOY, "cpu", 0) if options.toy else (FULL, "cuda", run_cuda_tests())
    if device == "cuda" and not options.cudnn_attention:
        torch.backends.cuda.enable_cudnn_sdp(False)
    hardware = "CPU at toy size, without the CUDA tests" if options.toy else torch.cuda.get_device_name()
    print(f"{hardware}; torch {torch.__version__}, transformers {transformers.__version__}")
    with tempfile.TemporaryDirectory() as folder:
        write_corpus(corpus := Path(folder, "rows.parquet"), size)
        for name in options.models:
            (compare_steps if name == "step" else partial(compare, name))(corpus, size, device, last_start)
    if status:
        sys.exit("The CUDA tests failed; see above.")


if __name__ == "__main__":
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", r".*isinstance\(treespec, LeafSpec\)")
    main()
