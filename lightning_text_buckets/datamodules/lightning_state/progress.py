"""Reads from a fit loop's counters where to resume, and writes them so that it does."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import pytorch_lightning as pl
from lightning_fabric.utilities.data import sized_len

from lightning_text_buckets.datamodules.lightning_state.edits import write, write_state
from lightning_text_buckets.datamodules.lightning_state.loaders import train_loaders
from lightning_text_buckets.loading.feed import Feed, Position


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


def loaded_checkpoint(trainer: pl.Trainer) -> dict[str, Any]:
    """The checkpoint that is being restored, or an empty dict."""
    return trainer._checkpoint_connector._loaded_checkpoint


def batches_done(trainer: pl.Trainer) -> tuple[int, int]:
    """The training batches so far, in all and in this epoch."""
    batches: Any = trainer.fit_loop.epoch_loop.batch_progress
    return batches.total.processed, batches.current.processed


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
    return [state for state in states if "legs" in state or {"epoch", "step", "settings"} <= state.keys()]


def load_progress(trainer: pl.Trainer, progress: Progress) -> None:
    saved = trainer.fit_loop.state_dict()
    write_progress(trainer, progress, saved, trainer.global_step)
    trainer.fit_loop.load_state_dict(saved)


def write_progress(trainer: pl.Trainer, progress: Progress, saved: dict[str, Any], global_step: int) -> None:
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
    write_state(saved, counters, trainer.fit_loop.state_dict())
    saved["state_dict"].pop("combined_loader", None)


def settle_restart(fit_loop: Any) -> None:
    """At the start of a resumed epoch, undo what Lightning would get wrong in it."""
    epoch_loop = fit_loop.epoch_loop
    if not (fit_loop.restarting and epoch_loop.restarting) or fit_loop._data_fetcher is None:
        return
    # Left set, this would make a plateau scheduler miss the end of the resumed epoch.
    write(fit_loop, _restarting=False)
    # Where validation is due, a restart runs the loop once with no batch, and loggers would count that as a step.
    if epoch_loop._should_check_val_fx(fit_loop._data_fetcher):
        epoch_loop._batches_that_stepped -= not epoch_loop._should_accumulate()
    elif epoch_loop.batch_progress.is_last_batch:  # it would fetch one more, from a loader that is limited or cycled
        write(fit_loop._data_fetcher, done=True)


def resume_from_loaders(trainer: pl.Trainer, feeds: list[Feed]) -> Progress:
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
    load_progress(trainer, progress)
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
