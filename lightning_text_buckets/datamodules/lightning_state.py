"""The uses of Lightning's private state by the DataModules and the callbacks.

``tests/datamodules/test_lightning_facts.py`` pins the facts that they rely on. The commands' uses are in
``lightning_cluster_state.py``.

Reading a name that Lightning has dropped raises, but writing one would do nothing. So each write is checked first.
"""

import copy
import gc
import inspect
import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytorch_lightning as pl
from lightning_fabric.utilities.data import sized_len

from lightning_text_buckets.loading.feed import Feed, Position, Run
from lightning_text_buckets.loading.loader import TextLoader


def _has_lightning_package() -> bool:
    """Whether ``import lightning`` would give Lightning. A user's module of that name must not even be run."""
    folders = getattr(find_spec("lightning"), "submodule_search_locations", None) or ()
    return any(Path(folder, "pytorch", "core", "datamodule.py").is_file() for folder in folders)


if TYPE_CHECKING or not _has_lightning_package():
    from pytorch_lightning import Callback, LightningDataModule
else:
    # Lightning ships under two names, and the Trainer of each rejects the other's classes.
    import lightning.pytorch

    class LightningDataModule(pl.LightningDataModule, lightning.pytorch.LightningDataModule):
        pass

    class Callback(pl.Callback, lightning.pytorch.Callback):
        pass


__all__ = ["Callback", "LightningDataModule"]


def _unsupported(fault: str) -> RuntimeError:
    return RuntimeError(
        f"This version of Lightning {fault}, so lightning-text-buckets cannot be exact with it. "
        "Install Lightning 2.6, or upgrade lightning-text-buckets."
    )


def _write(owner: object, **values: object) -> None:
    for name, value in values.items():
        if not hasattr(owner, name):
            raise _unsupported(f"has no {type(owner).__name__}.{name}")
        setattr(owner, name, value)


def _write_state(saved: dict[str, Any], values: Mapping[str, Any], known: Mapping[str, Any]) -> None:
    """Update a loop's nested state, with only such keys as the running Lightning has in ``known``."""
    for key, value in values.items():
        if key not in known:
            raise _unsupported(f"keeps no {key!r} in the state of its loops")
        if isinstance(value, Mapping):
            saved[key] = dict(saved.get(key, {}))
            _write_state(saved[key], value, known[key])
        else:
            saved[key] = value


@dataclass(frozen=True)
class Progress:
    """How far training has come, whichever hook a checkpoint is saved from.

    Attributes:
        position: The first batch whose gradient is not in the weights.
        batches: The number of batches before it, over all epochs.
        validation_pending: Whether the validation that follows the previous batch has yet to finish.
        is_last_batch: Whether nothing else is left of the epoch.
    """

    position: Position
    batches: int
    validation_pending: bool = False
    is_last_batch: bool = False


class TrainerRun(Run):
    """A run under a Trainer."""

    def __init__(self, trainer: pl.Trainer) -> None:
        self.trainer = trainer
        # A stream is first read before Lightning has restored its counters, so the position cannot come from them.
        self._resumed: Progress | None = None
        self._checkpoint: dict[str, Any] = {}  # the one that is resumed, until its first batch
        self._counters_checked = self._epoch_started = False

    @property
    def rank(self) -> int:
        return (self.trainer.distributed_sampler_kwargs or {}).get("rank", 0)

    @property
    def world_size(self) -> int:
        ranks = (self.trainer.distributed_sampler_kwargs or {}).get("num_replicas", 1)
        if ranks > self.processes:  # Lightning lets this pass, and the rows of the missing ranks would be lost
            raise ValueError(
                f"The Trainer is set for {ranks} ranks, but {self.processes} were started. "
                "Under SLURM, ask for one task for each device with --ntasks-per-node, and start them with srun."
            )
        return ranks

    @property
    def processes(self) -> int:
        return self.trainer.world_size

    @property
    def pins(self) -> bool:
        return self.trainer.strategy.root_device.type == "cuda"

    def start(self) -> Position:
        # `current_epoch` counts completed epochs, and lags this one after some resumes.
        trainer: Any = self.trainer
        position = Position(trainer.fit_loop.epoch_progress.current.processed, 0)
        if self._resumed is not None and position.epoch <= self._resumed.position.epoch:
            position = self._resumed.position
        return position._replace(epoch=0) if trainer.overfit_batches else position

    def resume(self, progress: Progress) -> None:
        """Make the Trainer go on from ``progress``, by the checkpoint that it is loading or else by its own loop."""
        self._resumed, loop = progress, self.trainer.fit_loop
        if checkpoint := loaded_checkpoint(self.trainer):
            _write_progress(self.trainer, progress, checkpoint["loops"]["fit_loop"], checkpoint["global_step"])
            if self._checkpoint:
                _write(loop, run=self._run_from_first_checkpoint)
            self._checkpoint = self._checkpoint or checkpoint
        else:
            _load_progress(self.trainer, progress)
        # Batches may have been fetched before the checkpoint was read, as by `estimated_stepping_batches` under FSDP.
        if (fetcher := loop._data_fetcher) is not None:
            iter(fetcher)

    def _run_from_first_checkpoint(self) -> None:
        """Lightning's own finder loads a second checkpoint, and so drops the first before its optimizers are read."""
        loop, connector = self.trainer.fit_loop, self.trainer._checkpoint_connector
        del loop.run
        _write(connector, _loaded_checkpoint=self._checkpoint)
        connector.restore_training_state()
        _write(connector, _loaded_checkpoint={})
        loop.run()

    def on_iter(self, loader: Any) -> None:
        """Resume from the loaders' own states, where no DataModule has taken its progress from the checkpoint."""
        loop = calling_fit_loop("setup_data")
        if loop is None or self._resumed is not None or not loader.sampler.training:
            return
        feeds = [each.sampler for each in train_loaders(self.trainer) if isinstance(each, TextLoader)]
        if not feeds or loader.sampler is not feeds[0]:
            return
        if calling_fit_loop("run") is None:
            # Lightning restores loaders only as it sets them up, and `estimated_stepping_batches` does that before
            # the loop is restored. No hook lies between that and the loop's decision whether any epoch is left.
            _write(loop, run=self._run_with_restored_loaders)
        elif loop.is_resuming:
            try:
                self._resumed = _resume_from_loaders(self.trainer, feeds)
            except Exception:
                _write(loop, _data_fetcher=None)  # half made, it would fail in teardown and hide this error
                raise

    def _run_with_restored_loaders(self) -> None:
        loop = self.trainer.fit_loop
        del loop.run
        if loop.is_resuming and self._resumed is None:
            forget_loaders(self.trainer)
        loop.run()

    def on_epoch_start(self) -> None:
        self._epoch_started = True
        if self._resumed is not None:
            settle_restart(self.trainer.fit_loop)

    def on_next_batch(self) -> None:
        """At the first batch after a resume, check that Lightning has taken the counters that it was given."""
        if self._resumed is None or self._counters_checked or not self._epoch_started:
            return
        if loaded_checkpoint(self.trainer):  # a callback, such as Lightning's own finder, trains before the restore
            return
        self._counters_checked, self._checkpoint = True, {}
        loop: Any = self.trainer.fit_loop
        (epoch, step), batches = self._resumed.position, loop.epoch_loop.batch_progress
        found = Position(loop.epoch_progress.current.processed, batches.current.processed)
        may_be_over = self._resumed.is_last_batch or not step < self.trainer.num_training_batches < math.inf
        is_next = found == (epoch, step) or (may_be_over and found.epoch == epoch + 1)
        if not is_next or batches.total.processed != self._resumed.batches:
            raise _unsupported(f"resumes at {found} after {batches.total.processed} batches, not at {self._resumed}")


def calling_trainer() -> pl.Trainer | None:
    """The Trainer that has led to this call by running or saving, if any. Lightning does not tell a loader."""
    return _caller("pytorch_lightning.trainer.trainer", "_run", "save_checkpoint")


def calling_fit_loop(method: str) -> Any:
    """The fit loop whose ``method`` has led to this call, or None."""
    return _caller("pytorch_lightning.loops.fit_loop", method)


def _caller(module: str, *methods: str) -> Any:
    modules, frame = (module, module.replace("pytorch_lightning", "lightning.pytorch")), inspect.currentframe()
    while frame is not None and not (frame.f_code.co_name in methods and frame.f_globals.get("__name__") in modules):
        frame = frame.f_back
    return None if frame is None else frame.f_locals["self"]


def settle_restart(fit_loop: Any) -> None:
    """At the start of a resumed epoch, undo what Lightning would get wrong in it."""
    epoch_loop = fit_loop.epoch_loop
    if not (fit_loop.restarting and epoch_loop.restarting) or fit_loop._data_fetcher is None:
        return
    # Left set, this would make a plateau scheduler miss the end of the resumed epoch.
    _write(fit_loop, _restarting=False)
    # Where validation is due, a restart runs the loop once with no batch, and loggers would count that as a step.
    if epoch_loop._should_check_val_fx(fit_loop._data_fetcher):
        epoch_loop._batches_that_stepped -= not epoch_loop._should_accumulate()
    elif epoch_loop.batch_progress.is_last_batch:  # it would fetch one more, from a loader that is limited or cycled
        _write(fit_loop._data_fetcher, done=True)


def _resume_from_loaders(trainer: pl.Trainer, feeds: list[Feed]) -> Progress:
    """Bring the restored counters and the feeds to the first batch whose gradient is not in the weights."""
    loop: Any = trainer.fit_loop
    # These are left where Lightning takes the epoch for finished.
    loop._combined_loader._load_state_dicts(loop._combined_loader_states_to_load)
    progress = read_progress(trainer, lambda _: 0, restored=True)
    ahead = loop.epoch_loop.batch_progress.current.ready - progress.position.step
    for feed in feeds:
        feed.next, feed.reached = _go_back(feed, progress.position, ahead), None
    if len(train_loaders(trainer)) == 1:  # its position moves with the number of ranks or the policy
        position = feeds[0].next
        progress = replace(progress, position=position) if position.step else Progress(position, progress.batches)
    _load_progress(trainer, progress)
    return progress


def _go_back(feed: Feed, position: Position, ahead: int) -> Position:
    """Where a restored feed has the batch that was at ``position``. It had handed out ``ahead`` batches from there."""
    epoch, step = position
    if not step or sized_len(feed) is None:
        return position
    if feed.next.epoch < epoch or (feed.next == (epoch, 0) and not ahead):  # it has no state of this epoch
        return Position(epoch, 0)
    if feed.next.epoch > epoch or feed.next.step - ahead < feed.earliest_step(epoch):
        raise ValueError(
            f"This checkpoint holds only the loader's state, which cannot go back to batch {step} of epoch {epoch}. "
            "Resume with the ranks, batching and loaders that saved it. To be free of that, pass the DataModule "
            "itself in the run that saves and in the one that resumes: trainer.fit(model, data, ckpt_path=...)."
        )
    return Position(epoch, feed.next.step - ahead)


def read_progress(trainer: pl.Trainer, earliest_step: Callable[[int], int], *, restored: bool = False) -> Progress:
    """Tell from Lightning's counters where to resume. ``earliest_step(epoch)`` bounds how far back.

    ``restored`` counters have just been loaded from a checkpoint.
    """
    loop: Any = trainer.fit_loop
    epochs, batches = loop.epoch_progress.current, loop.epoch_loop.batch_progress
    step, total = batches.current.processed, batches.total.processed
    inside_epoch = epochs.started > epochs.processed
    if epochs.ready > epochs.started or not (inside_epoch or step):
        return Progress(Position(epochs.processed, 0), total)

    # Lightning counts an epoch as done when max_steps or a Timer cuts it short. We finish it.
    epoch = epochs.processed if inside_epoch else epochs.processed - 1
    between_batches = batches.current.ready == step
    pending = inside_epoch and between_batches and _validation_is_pending(trainer, restored)
    if step >= trainer.num_training_batches or (batches.is_last_batch and between_batches):
        if pending:
            return Progress(Position(epoch, step), total, validation_pending=True, is_last_batch=True)
        return Progress(Position(epoch + 1, 0), total)

    # Gradients are not saved, so batches since the last optimizer step are run again.
    stepped = max(step - step % trainer.accumulate_grad_batches, earliest_step(epoch))
    return Progress(Position(epoch, stepped), total - (step - stepped), pending and stepped == step)


def _validation_is_pending(trainer: pl.Trainer, restored: bool) -> bool:
    loop: Any = trainer.fit_loop.epoch_loop
    seen = loop.val_loop.batch_progress
    unfinished = not (seen.is_last_batch and seen.current.completed == seen.current.ready)
    in_batch_end = loop.batch_progress.current.completed < loop.batch_progress.current.processed
    if restored:  # whether one is due is not known yet, and Lightning runs none that is not
        return unfinished or in_batch_end
    if trainer.validating:
        return unfinished
    return in_batch_end and loop._should_check_val_fx(trainer.fit_loop._data_fetcher)


def loaded_checkpoint(trainer: pl.Trainer) -> dict[str, Any]:
    """The checkpoint that is being restored, or an empty dict."""
    return trainer._checkpoint_connector._loaded_checkpoint


def _load_progress(trainer: pl.Trainer, progress: Progress) -> None:
    saved = trainer.fit_loop.state_dict()
    _write_progress(trainer, progress, saved, trainer.global_step)
    trainer.fit_loop.load_state_dict(saved)


def _write_progress(trainer: pl.Trainer, progress: Progress, saved: dict[str, Any], global_step: int) -> None:
    """Rewrite the counters in the saved state of a fit loop, before Lightning reads them.

    Lightning guesses from them which hook saved it, and for some hooks skips batches, validation or a
    whole epoch. They are reduced here to two cases that it gets right: before an epoch, or between batches.
    """
    epoch, step = progress.position
    begun = epoch + bool(step)
    epochs = {"ready": begun, "started": begun, "processed": epoch, "completed": epoch}
    # One validation batch begun and not finished makes Lightning validate, from the first batch.
    validating = int(progress.validation_pending)
    automatic = trainer.lightning_module.automatic_optimization
    counters = {
        "epoch_progress": {"total": epochs, "current": epochs},
        "epoch_loop.batch_progress": {
            "total": dict.fromkeys(epochs, progress.batches),
            "current": dict.fromkeys(epochs, step),
            "is_last_batch": progress.is_last_batch,
        },
        "epoch_loop.val_loop.batch_progress": {
            "total": {"ready": validating, "started": validating, "processed": 0, "completed": 0},
            "current": dict.fromkeys(epochs, 0),
            "is_last_batch": False,
        },
        "epoch_loop.state_dict": {"_batches_that_stepped": global_step if automatic else progress.batches},
    }
    _write_state(saved, counters, trainer.fit_loop.state_dict())
    saved["state_dict"].pop("combined_loader", None)


def has_validation_step(trainer: pl.Trainer) -> bool:
    model = trainer.lightning_module
    return model is None or type(model).validation_step.__qualname__ != "LightningModule.validation_step"


def forgo_validation(trainer: pl.Trainer) -> None:
    """Make ``fit`` look to the model for a validation loader, as if the DataModule had no such hook."""
    _write(trainer.fit_loop.epoch_loop.val_loop._data_source, instance=trainer.lightning_module)


# For the watcher of steps.


def intercept(owner: object, method: str, wrapper: Callable[..., Any]) -> None:
    """Send one object's calls of a method to ``wrapper``, which is given that method before their arguments."""
    if not hasattr(type(owner), method):
        raise _unsupported(f"has no {type(owner).__name__}.{method}")
    original = vars(owner).get(method) or partial(_call_by_class, owner, method)
    vars(owner)[method] = partial(wrapper, original)


def _call_by_class(owner: object, method: str, /, *args: Any, **kwargs: Any) -> Any:
    """By name, since some of Lightning's methods cannot be pickled, and a Trainer can."""
    return getattr(type(owner), method)(owner, *args, **kwargs)


def batches_done(trainer: pl.Trainer) -> tuple[int, int]:
    """The training batches so far, in all and in this epoch."""
    batches: Any = trainer.fit_loop.epoch_loop.batch_progress
    return batches.total.processed, batches.current.processed


def batch_pulled_by_step(trainer: pl.Trainer) -> Any:
    """What a ``training_step(dataloader_iter)`` has last taken from its loader. For any other step, None."""
    return getattr(trainer.fit_loop._data_fetcher, "_batch", None)


def plateau_steps_due(trainer: pl.Trainer, progress: Progress) -> dict[int, float]:
    """The value for each plateau scheduler that has yet to step for an epoch which a resume takes for finished."""
    completed, metrics = trainer.fit_loop.epoch_progress.current.completed, trainer._logger_connector._callback_metrics
    if progress.position.epoch <= completed or not trainer.lightning_module.automatic_optimization:
        return {}
    return {
        number: float(metrics[config.monitor])
        for number, config in enumerate(trainer.lr_scheduler_configs)
        if config.reduce_on_plateau and config.interval == "epoch" and not (completed + 1) % config.frequency
        if config.monitor is not None and config.monitor in metrics
    }


def saved_loader_states(checkpoint: dict[str, Any]) -> list[dict[str, Any]]:
    """The states of our training loaders in a checkpoint."""
    states = checkpoint["loops"]["fit_loop"]["state_dict"].get("combined_loader", [])
    return [state for state in states if "legs" in state or "mark" in state]


def results_of_loops(trainer: pl.Trainer) -> list[Any]:
    """What ``self.log`` writes to, in each loop."""
    epoch_loop = trainer.fit_loop.epoch_loop
    return [loop._results for loop in (epoch_loop, epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop)]


def logged_metric(results: Any, hook: str, name: str, options: Mapping[str, Any]) -> Any:
    """What Lightning keeps of a logged name for the current loader, or None."""
    is_numbered = options["add_dataloader_idx"] and results.dataloader_idx is not None
    return results.get(f"{hook}.{name}" + f".{results.dataloader_idx}" * is_numbered)


def log_alone(results: Any, hook: str, name: str, value: Any, options: Mapping[str, Any], strategy: Any) -> None:
    """Log on one rank as the others have, without waiting for them."""
    type(results).log(results, hook, name, value, **{**options, "sync_dist": False, "sync_dist_fn": strategy.reduce})
    logged_metric(results, hook, name, options).meta.sync.should = options["sync_dist"]


def set_epoch_value(metric: Any, value: Any) -> None:
    """Give a logged name its value for the epoch, so that Lightning computes none."""
    _write(metric, _computed=value)


# For the callbacks, which take training steps of their own and log beside Lightning.


@contextmanager
def hidden_from_run(trainer: pl.Trainer, loggers: list[Any], *, unwrapped: bool) -> Iterator[None]:
    """Take steps with no callbacks and other loggers. An ``unwrapped`` model shares no gradients between ranks."""
    before = {name: getattr(trainer, name) for name in ("callbacks", "loggers", "should_stop")}
    model = trainer.strategy.model
    try:
        _write(trainer, callbacks=[], loggers=loggers, should_stop=False)
        _write(trainer.strategy, model=trainer.lightning_module if unwrapped else model)
        yield
    finally:
        _write(trainer, **before)
        _write(trainer.strategy, model=model)


def gradient_scaler(trainer: pl.Trainer) -> Any:
    """The scaler of float16 training, or None."""
    return getattr(trainer.precision_plugin, "scaler", None)


def load_train_loader(trainer: pl.Trainer) -> Any:
    """The training loader, also where the loop has yet to ask for it."""
    trainer.fit_loop.setup_data()
    return trainer.train_dataloader


def renew_optimizers(trainer: pl.Trainer) -> None:
    trainer.strategy.setup_optimizers(trainer)
    trainer.strategy.setup_precision_plugin()


def step_arguments(trainer: pl.Trainer, batch: Any, batch_idx: int) -> tuple[Any, ...]:
    """What ``training_step`` is called with: it may leave out ``batch_idx``."""
    return tuple(trainer.fit_loop.epoch_loop._build_kwargs(OrderedDict(), batch, batch_idx).values())


def move_batch(trainer: pl.Trainer, batch: Any) -> Any:
    """Take a batch from a loader to the device, through the casts and hooks that the training loop uses."""
    batch = trainer.precision_plugin.convert_input(batch)
    return trainer.strategy.batch_to_device(trainer.lightning_module._on_before_batch_transfer(batch))


def train_loaders(trainer: pl.Trainer) -> list[Any]:
    """The training loaders in a flat list, however they were nested."""
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else combined.flattened


def combine_like_train_loaders(trainer: pl.Trainer, copies: list[Iterable[Any]]) -> Iterator[Any]:
    """One epoch of batches from a copy of each training loader, nested and limited as those are."""
    combined: Any = copy.copy(trainer.fit_loop._combined_loader)
    _write(combined, flattened=copies, _iterator=None)
    return (batch for batch, _, _ in combined)


def first_val_loader(trainer: pl.Trainer) -> Any:
    """The first validation loader, also where the loop has yet to ask for it; or None."""
    loop = trainer.fit_loop.epoch_loop.val_loop
    if loop._combined_loader is not None:
        loaders = loop._combined_loader.flattened
    else:
        loaders = loop._data_source.dataloader() if loop._data_source.is_defined() else []
    return next(iter(loaders), None) if isinstance(loaders, list) else loaders


def forget_loaders(trainer: pl.Trainer) -> None:
    """Make the loops ask for their loaders again, and count their batches anew."""
    fit_loop = trainer.fit_loop
    if fit_loop._data_fetcher is not None:
        fit_loop._data_fetcher.teardown()
    _write(fit_loop, _combined_loader=None, _data_fetcher=None)
    _write(fit_loop.epoch_loop.val_loop, _combined_loader=None)


def communication_states(trainer: pl.Trainer) -> list[Any]:
    """What DDP's communication hook, and the averaging that goes with one, carry from step to step."""
    states = [state for _, state in getattr(trainer.strategy.model, "_comm_hooks", ())]
    return [*states, getattr(trainer.strategy, "_model_averager", None)]


def renew_ddp(trainer: pl.Trainer) -> None:
    """Wrap the model in a new ``DistributedDataParallel``.

    One that has run has laid out its buckets anew, which changes the order in which three or more ranks' gradients
    are added. It also remembers which parameters were used.
    """
    strategy: Any = trainer.strategy
    hooks = strategy.model._comm_hooks
    strategy.model._remove_autograd_hooks()
    _write(strategy, model=trainer.lightning_module, _pl_static_graph_delay_done=False)
    gc.collect()  # the old buckets are as large as the model
    strategy.configure_ddp()
    for hook, state in () if strategy.model._comm_hooks else hooks:  # one that the user, not the strategy, registered
        strategy.model.register_comm_hook(state, hook)


def logs_this_batch(trainer: pl.Trainer) -> bool:
    """Whether Lightning gives the loggers its step metrics after the batch that is under way."""
    return trainer._logger_connector.should_update_logs and not trainer.fit_loop._should_accumulate()


def logger_step(trainer: pl.Trainer) -> int:
    """The step under which Lightning logs the batch that is under way, or the next."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped
