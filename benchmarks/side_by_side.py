"""What the benchmarks against a peer share: one way to train on each side, one way to score, and the table."""

import contextlib
import io
import logging
import tempfile
import threading
import time
import warnings
from bisect import bisect_left
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import datasets
import numpy as np
import pytorch_lightning as pl
import torch
import transformers

from lightning_text_buckets.models.schedules import WARM_UP_SHARE

MAX_GRAD_NORM = 1.0


@dataclass(frozen=True)
class Trained:
    net: Any
    steps: int
    seconds: float


def quiet_on_one_thread():
    torch.set_num_threads(1)
    torch.backends.cuda.enable_cudnn_sdp(False)  # on both sides, since it would plan each new shape
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()


def least_setting(steps_at, settings, steps):
    """The first of some ascending batch sizes or budgets under which an epoch takes at most `steps` steps."""
    return settings[bisect_left(settings, True, key=lambda setting: steps_at(setting) <= steps)]


def clock(device):
    """A thread's CPU time, or the time by which a GPU has done all that it was given."""
    if device == "cpu":
        return time.thread_time()
    torch.cuda.synchronize()
    return time.perf_counter()


def add_device_option(parser):
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")


def fit(model, data, after_step, *, epochs, precision="32-true", device="cpu"):
    """Train one of our models under Lightning. Like the peers' rows, its own are tokenized before the clock starts."""
    data.setup("fit")
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = pl.Trainer(
        accelerator=device,
        devices=1,
        max_epochs=epochs,
        precision=precision,
        gradient_clip_val=MAX_GRAD_NORM,
        callbacks=pl.callbacks.LambdaCallback(on_train_batch_end=after_step),
        **quiet,
    )
    began = clock(device)
    trainer.fit(model, data)
    return Trained(model.net, trainer.global_step, clock(device) - began)


def train(new_trainer, after_step, *, epochs, lr, seed, device="cpu"):
    """Train under transformers' `Trainer`, made from the arguments that give it our optimizer and schedule."""
    with tempfile.TemporaryDirectory() as folder:
        trainer = new_trainer(
            output_dir=folder,
            num_train_epochs=epochs,
            learning_rate=lr,
            warmup_steps=WARM_UP_SHARE,
            weight_decay=0.0,
            max_grad_norm=MAX_GRAD_NORM,
            seed=seed,
            use_cpu=device == "cpu",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer.add_callback(callback := transformers.TrainerCallback())
        callback.on_step_end = after_step
        began = clock(device)
        trainer.train()
        seconds = clock(device) - began
    net = trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)  # or it would be scored in bfloat16
    return Trained(net, trainer.state.global_step, seconds)


class Turns:
    """Lets trainings take one step each in turn, so that a machine whose speed drifts slows them all alike."""

    def __init__(self, count):
        self._running, self._round = threading.Lock(), threading.Barrier(count)

    def run(self, side, seed):
        with self._running:
            transformers.set_seed(seed)
            try:
                return side(seed, self._end_turn)
            finally:
                self._round.abort()  # the others must not wait for a side that has ended

    def _end_turn(self, *_, **__):
        state = torch.get_rng_state()
        self._running.release()
        with contextlib.suppress(threading.BrokenBarrierError):
            self._round.wait()
        self._running.acquire()
        torch.set_rng_state(state)


def train_all(sides, seed, in_turns):
    with contextlib.redirect_stdout(io.StringIO()):  # Trainer prints its log
        if not in_turns:
            return [Turns(1).run(side, seed) for side in sides]
        with ThreadPoolExecutor(len(sides)) as threads:
            return list(threads.map(Turns(len(sides)).run, sides, [seed] * len(sides)))


def compare(sides, score, seeds, *, in_turns):
    """Train every side with each seed, and print a table.

    Args:
        sides: For each name, a function of a seed and of what to call after each step, which returns a `Trained`.
        score: Gives a trained network's figures by name.
        in_turns: Whether the sides alternate by the step, or else by the whole run.
    """
    runs = {name: [] for name in sides}
    for seed in range(seeds):
        for name, trained in zip(sides, train_all(sides.values(), seed, in_turns), strict=True):
            with torch.no_grad():
                figures = {"Steps": trained.steps, "Seconds": trained.seconds} | score(trained.net.eval())
            runs[name].append(figures)
            print(
                f"seed {seed}, {name}:", ", ".join(f"{key} {value:.4g}" for key, value in figures.items()), flush=True
            )

    print(f"\nCPU time on one thread; mean (s.d.) of {seeds} seed(s):\n")
    print(f"| Setting | {' | '.join(figures)} | Time ÷ that of the first line |\n|---{'|---:' * (len(figures) + 1)}|")
    seconds = {name: np.mean([run["Seconds"] for run in results]) for name, results in runs.items()}
    for name, results in runs.items():
        cells = " | ".join(_mean_and_spread([run[key] for run in results]) for key in figures)
        print(f"| {name} | {cells} | {seconds[name] / next(iter(seconds.values())):.2f} |")


def _mean_and_spread(values):
    return f"{np.mean(values):.4g}" + (f" ({np.std(values, ddof=1):.2g})" if len(set(values)) > 1 else "")
