"""Follows a Trainer's steps, and knows which of our batches each one has.

It is no callback. The finders' trial steps hide those, and a callback sees neither a batch as it was before its
transform, nor what a step logs.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any
from weakref import WeakSet

import pytorch_lightning as pl
import torch
from torch import Tensor
from torchmetrics import MeanMetric

from lightning_text_buckets.datamodules import lightning_state
from lightning_text_buckets.datamodules.lightning_state import Progress, TrainerRun, intercept
from lightning_text_buckets.datamodules.stepping.filler import kept_metrics, zero_gradients
from lightning_text_buckets.datamodules.stepping.logged_means import EpochMeans, log_in_batch, weighed_updates
from lightning_text_buckets.datamodules.stepping.loss_scaling import LossScaling
from lightning_text_buckets.datamodules.stepping.rank_states import RankStates
from lightning_text_buckets.loading.batch import Batch, usage_of
from lightning_text_buckets.loading.host import on_all_ranks
from lightning_text_buckets.loading.leaks import networks_in
from lightning_text_buckets.loading.loader import TextLoader
from lightning_text_buckets.loading.network_calls import CallGuard, explaining_memory, match_mask_type
from lightning_text_buckets.loading.packing import without_unused_bounds

Method = Callable[..., Any]
CHECKPOINT_KEY = "ltb_run"


class WatchedRun(TrainerRun):
    """A run under a Trainer, whose steps are watched from the first use of a loader."""

    def resume(self, progress: Progress) -> None:
        if checkpoint := lightning_state.loaded_checkpoint(self.trainer):
            StepWatcher.of(self.trainer).to_restore = checkpoint.get(CHECKPOINT_KEY, {})
        super().resume(progress)

    def on_iter(self, loader: TextLoader) -> None:
        watcher, before = StepWatcher.of(self.trainer), self._resumed
        watcher.watch(loader)
        super().on_iter(loader)
        if self._resumed is not before:  # from the loader's own state
            watcher.to_restore = loader.loaded_state.get(CHECKPOINT_KEY, {})

    def adapt(self, batch: Batch) -> Batch:
        return without_unused_bounds(batch, self.trainer.lightning_module)


class StepWatcher:
    """There is one for each Trainer. It does nothing in a step that has none of our batches.

    Attributes:
        to_restore: What a checkpoint holds under ``CHECKPOINT_KEY``, until training goes on from it.
    """

    def __init__(self, trainer: pl.Trainer) -> None:
        self._trainer, self._run = trainer, TrainerRun(trainer)
        self._means = EpochMeans(self._run)
        self._ranks = RankStates(self._run, self._means)
        self.to_restore: dict[str, Any] | None = None
        self._forget()
        strategy, fit_loop = trainer.strategy, trainer.fit_loop
        intercept(trainer.precision_plugin, "convert_input", self._convert_input)
        intercept(strategy, "batch_to_device", self._batch_to_device)
        intercept(strategy, "training_step", self._training_step)
        intercept(strategy, "backward", self._backward)
        for step in "validation_step", "test_step", "predict_step":
            intercept(strategy, step, self._evaluation_step)
        for results in lightning_state.results_of_loops(trainer):
            intercept(results, "log", self._log)
        intercept(trainer._logger_connector, "epoch_end_reached", self._end_loader)
        intercept(fit_loop, "on_advance_start", self._start_epoch)
        intercept(fit_loop.epoch_loop, "advance", self._advance)
        intercept(fit_loop.epoch_loop.val_loop, "run", self._validate)
        intercept(fit_loop, "on_run_end", self._end_fit)
        intercept(trainer._checkpoint_connector, "dump_checkpoint", self._dump_checkpoint)

    @classmethod
    def of(cls, trainer: pl.Trainer) -> "StepWatcher":
        if "_ltb_watcher" not in vars(trainer):
            vars(trainer)["_ltb_watcher"] = cls(trainer)
        return vars(trainer)["_ltb_watcher"]

    @property
    def loss_is_sum(self) -> bool:
        """Whether the last loss that was judged was left alone as a sum."""
        return self._scaling.was_mean is False

    def watch(self, loader: TextLoader) -> None:
        if self._module is not self._trainer.lightning_module:
            self._forget()
        self._loaders.add(loader)
        self._mean_metrics: list[MeanMetric] = [each for each in self._module.modules() if type(each) is MeanMetric]
        self._networks: list[Any] = list(networks_in(self._module))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_loaders": set(), "_train_loader": None, "_module": None, "_batches": [], "_networks": []}

    def _forget(self) -> None:
        self._module: Any = self._trainer.lightning_module
        self._loaders: WeakSet[TextLoader] = WeakSet()
        self._train_loader: TextLoader | None = None
        self._mean_metrics, self._networks = [], []
        self._scaling = LossScaling(logs=self._trainer.is_global_zero)
        self._guards = defaultdict[Any, CallGuard](CallGuard)  # by stage, since each step makes calls of its own
        self._stages: set[Any] = set()  # those that have had a batch of ours since their loader began
        self._batches: list[Batch] = []
        self._scale_loss: bool | None = None
        self._alone, self._in_step, self._has_seen_backward = True, False, False
        self._factor = 1.0
        self._scale_was_used: list[bool] = []

    # Which batches a step has.

    def _convert_input(self, convert: Method, given: Any) -> Any:
        """The first thing that Lightning does with what a loader has handed out."""
        self._take(given)
        return convert(given)

    def _take(self, given: Any) -> None:
        parts = list(self._parts(given))
        self._batches = [batch for batch, _ in parts]
        is_combined = self._trainer.training and len(lightning_state.train_loaders(self._trainer)) > 1
        self._alone = len(parts) == 1 and not is_combined
        options = {loader.scale_loss for _, loader in parts if loader is not None}
        self._scale_loss = options.pop() if len(options) == 1 else None
        if self._batches and not options:  # the user's own iterable has made it from one of our batches
            self._scale_loss = next((each.scale_loss for each in self._loaders if each.sampler.training), None)
        if self._batches:
            self._stages.add(self._trainer.state.stage)

    def _parts(self, given: Any) -> Iterator[tuple[Batch, TextLoader | None]]:
        """Lightning puts the batches of several loaders into lists and dicts."""
        for loader in self._loaders:
            if (batch := loader.batch_behind(given)) is not None:
                yield given if isinstance(given, Batch) else batch, loader
                return
        if isinstance(given, Batch):
            yield given, None
        elif isinstance(given, list | tuple | dict):
            for part in given.values() if isinstance(given, dict) else given:
                yield from self._parts(part)

    def _batch_to_device(self, move: Method, *args: Any, **kwargs: Any) -> Any:
        moved = move(*args, **kwargs)
        match_mask_type(moved, self._trainer.lightning_module)
        self._scale_was_used = [usage_of(batch).scale for batch in self._batches]
        return moved

    def _choose_training_kernels(self) -> None:
        """Lightning ends a validation without ``train()``, in which transformers chooses kernels with gradients."""
        for net in self._networks:
            if net.training and (mode := getattr(net, "kernels_mode", None)) is not None:
                net.kernels_mode = type(mode).TRAINING

    # The loss.

    def _training_step(self, step: Method, *args: Any, **kwargs: Any) -> Any:
        self._choose_training_kernels()
        # A callback may have looked at loss_scale since the batch was moved, which is no use of it by the step.
        for batch, was_used in zip(self._batches, self._scale_was_used, strict=False):
            usage_of(batch).scale = was_used
        self._scale_was_used, self._factor, steps = [], 1.0, self._trainer.global_step
        own_step = self._trainer.lightning_module.training_step
        with self._checking(
            eager=any(self._scaling.wants_eager_step(own_step, each, self._scale_loss) for each in self._batches)
        ):
            self._in_step = True
            try:
                output = step(*args, **kwargs)
            finally:
                self._in_step = False
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if not self._trainer.lightning_module.automatic_optimization:
            if self._trainer.global_step > steps and not self._has_seen_backward:
                self._refuse_unseen_backward()
        elif isinstance(loss, Tensor):
            self._factor = self._factor_for(loss)
        if any(batch.total_weight for batch in self._batches):
            self._scaling.end_step()
        return output

    def _backward(self, backward: Method, loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        """This is before a GradScaler's factor, and after the Trainer has taken the loss that it reports."""
        self._has_seen_backward = True
        factor = self._factor_for(loss) if self._in_step else self._factor
        with nullcontext() if factor else zero_gradients(self._trainer.lightning_module):
            return backward(loss if factor == 1 else loss * factor, *args, **kwargs)

    def _factor_for(self, loss: Tensor) -> float:
        if (pulled := lightning_state.batch_pulled_by_step(self._trainer)) is not None:
            self._take(pulled)
        return self._scaling.factor(loss, self._batches, self._scale_loss, alone=self._alone) if self._batches else 1.0

    def _refuse_unseen_backward(self) -> None:
        if self._batches and self._scale_loss is not False and not any(usage_of(b).scale for b in self._batches):
            raise ValueError(
                "training_step has stepped an optimizer without self.manual_backward(loss), so its loss cannot be "
                "weighed for it. Call that, or multiply a mean loss by batch.loss_scale. To leave the loss as it is, "
                "give the DataModule scale_loss=False."
            )

    # Packed rows, filler and torchmetrics.

    def _evaluation_step(self, step: Method, *args: Any, **kwargs: Any) -> Any:
        with self._checking(eager=False):
            return step(*args, **kwargs)

    @contextmanager
    def _checking(self, *, eager: bool) -> Iterator[None]:
        """Compiled code shows neither the form of its loss nor its calls of a network."""
        with ExitStack() as stack:
            if len(self._batches) == 1 and (batch := self._batches[0]).packed:
                guard = self._guards[self._trainer.state.stage]
                stack.enter_context(explaining_memory(batch))
                if networks := guard.networks_to_check(self._trainer.lightning_module, batch, self._on_any_rank):
                    stack.enter_context(guard.checking(networks, batch))
                    eager = True
            if self._batches and self._alone and not self._batches[0].num_rows:
                stack.enter_context(kept_metrics(self._trainer.lightning_module))
            elif self._batches and self._alone and self._mean_metrics:
                stack.enter_context(weighed_updates(self._mean_metrics, self._batches[0]))
            if eager:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            yield

    def _on_any_rank(self, condition: bool) -> bool:
        """The ranks of a sharded model must make the same passes. Those of DDP need not."""
        if self._run.processes == 1 or isinstance(self._trainer.model, torch.nn.parallel.DistributedDataParallel):
            return condition
        return not on_all_ranks(not condition)

    # What is logged.

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _log(self, log: Method, hook: str, name: str, value: Any, **options: Any) -> None:
        results: Any = self._trainer._results
        if results.batch is not None and self._alone and self._batches:
            log_in_batch(log, results, self._batches[0], hook, name, value, options)
        else:
            log(hook, name, value, **options)

    def _end_loader(self, end: Method) -> None:
        if (stage := self._trainer.state.stage) in self._stages:
            self._stages.remove(stage)
            self._means.settle(self._trainer._results)
        end()

    # What a resume needs beside the position.

    def _start_epoch(self, start: Method) -> None:
        loaders = lightning_state.train_loaders(self._trainer)
        self._train_loader = next((each for each in loaders if isinstance(each, TextLoader)), None)
        batches, in_epoch = lightning_state.batches_done(self._trainer)
        self._means.resume([])
        # Lightning's own finder trains while the checkpoint is still being read.
        if self.to_restore is not None and not lightning_state.loaded_checkpoint(self._trainer):
            saved, self.to_restore = self.to_restore, None
            self._ranks.restore(saved.get("generators", []), batches, in_epoch=bool(in_epoch))
            for number, value in saved.get("plateau_steps", {}).items():
                self._trainer.lr_scheduler_configs[number].scheduler.step(value)
        self._ranks.mark(batches)
        start()

    def _advance(self, advance: Method, *args: Any) -> None:
        batches, in_epoch = lightning_state.batches_done(self._trainer)
        if self._train_loader is not None and in_epoch and not in_epoch % self._trainer.accumulate_grad_batches:
            self._ranks.mark(batches)
        self._batches = []
        advance(*args)

    def _validate(self, validate: Method) -> Any:
        self._ranks.mark_validation(lightning_state.batches_done(self._trainer)[0])
        self._batches = []
        return validate()

    def _end_fit(self, end: Method) -> None:
        self._ranks.mark_end(lightning_state.batches_done(self._trainer)[0])
        end()

    def _dump_checkpoint(self, dump: Method, *args: Any, **kwargs: Any) -> dict[str, Any]:
        with lightning_state.saving(self._trainer):
            checkpoint = dump(*args, **kwargs)
        loaders = [self._train_loader, *lightning_state.train_loaders(self._trainer)]
        loader = next((each for each in loaders if isinstance(each, TextLoader)), None)
        if loader is not None and "optimizer_states" in checkpoint:
            progress = lightning_state.read_progress(self._trainer, loader.sampler.earliest_step)
            saved = self.to_restore
            if saved is None:
                saved = {
                    "generators": self._ranks.collect(progress),
                    "plateau_steps": lightning_state.plateau_steps_due(self._trainer, progress),
                }
            # A bare loader is given nothing but its own state.
            for state in checkpoint, *lightning_state.saved_loader_states(checkpoint):
                state[CHECKPOINT_KEY] = saved
        return checkpoint
