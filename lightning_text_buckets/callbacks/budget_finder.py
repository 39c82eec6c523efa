"""Tries the worst batches before training, and can search for the largest budget that fits."""

import itertools
import warnings
from dataclasses import is_dataclass
from functools import partial

import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities import rank_zero_info
from pytorch_lightning.utilities.memory import garbage_collection_cuda, is_oom_error

from lightning_text_buckets.callbacks.budget_search import Verdict, largest_budget
from lightning_text_buckets.callbacks.trial import Trial, trial_run, why_unsupported
from lightning_text_buckets.callbacks.trial_batches import transformed
from lightning_text_buckets.common.arguments import flag, fraction, whole_number
from lightning_text_buckets.datamodules import lightning_state
from lightning_text_buckets.datamodules.hooks import FeedDataModule
from lightning_text_buckets.datamodules.lightning_state import CallbackWithFindings, TrainerRun
from lightning_text_buckets.loading.generators import kept_generators
from lightning_text_buckets.loading.loader import TextLoader

# Lightning's own test misses these. The second is what MPS says of one tensor that is too large.
_OUT_OF_MEMORY = ("MPS backend out of memory", "Invalid buffer size", "_STATUS_ALLOC_FAILED")


class BudgetFinder(CallbackWithFindings):
    """Before training, takes a step on each of the worst batches, so that memory runs out at once or not at all.

    Those are the widest in each field, the one with most rows, and the largest. The steps are then undone.

    Args:
        search: Train with the largest ``max_tokens`` that fits on every rank, in place of the policy's own. It is
            kept in checkpoints, and a resumed run does not search again.
        limit: The largest budget that the search tries.
        headroom: The share that the search takes off a budget at the edge of memory, for fragmentation and for
            the batches of later epochs.

    Attributes:
        max_tokens: The budget that the search chose, or None.
    """

    def __init__(self, *, search: bool = False, limit: int = 65_536, headroom: float = 0.1) -> None:
        self._search = flag("search", search)
        self._limit = whole_number("limit", limit)
        self._headroom = fraction("headroom", headroom)
        self.max_tokens: int | None = None

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.fast_dev_run or not trainer.limit_train_batches:  # type: ignore[attr-defined]
            return
        if reason := why_unsupported(trainer):
            warnings.warn(f"BudgetFinder is skipped: {reason}.", stacklevel=2)
            return
        # Another budget in the middle of a run would leave its schedule with the wrong length.
        steps_taken = lightning_state.loaded_checkpoint(trainer).get("global_step", trainer.global_step)
        searching = self._search and not steps_taken
        was_loaded = trainer.train_dataloader is not None
        with trial_run(trainer, shared_gradients=False) as trial:
            loader = lightning_state.load_train_loader(trainer)
            if not isinstance(loader, TextLoader):
                raise ValueError(f"BudgetFinder needs the training loader of a text DataModule, got {loader!r}")
            if searching:
                self._find(trainer, trial)
            elif failure := _first_failure(trainer, trial, loader):
                raise torch.OutOfMemoryError(
                    f"Training would run out of memory. Lower max_tokens or max_length, or use "
                    f"BudgetFinder(search=True). {failure}"
                )
        _free_memory(trainer)
        if searching or not was_loaded:
            lightning_state.forget_loaders(trainer)
        if searching:
            # The schedule may have been sized by the number of steps, which is now another.
            with kept_generators(trainer.strategy.root_device):
                lightning_state.renew_optimizers(trainer)

    def findings(self) -> int | None:
        return self.max_tokens

    def adopt(self, trainer: pl.Trainer, findings: int | None) -> None:
        self.max_tokens, data = findings, trainer.datamodule  # type: ignore[attr-defined]
        if findings is not None and trainer.state.fn == "fit" and isinstance(data, FeedDataModule):
            data.use_budget(findings)

    def _find(self, trainer: pl.Trainer, trial: Trial) -> None:
        data = trainer.datamodule  # type: ignore[attr-defined]
        if not isinstance(data, FeedDataModule):
            raise ValueError("BudgetFinder(search=True) needs the DataModule itself: call fit(model, datamodule)")
        given = getattr(data.batching, "max_tokens", None)
        if given is None or not is_dataclass(data.batching):
            raise ValueError(f"BudgetFinder(search=True) needs a policy with max_tokens, got {data.batching!r}")
        failures: list[str] = []
        found = None
        try:
            attempt = partial(_attempt, trainer, trial, data, given, failures)
            found = largest_budget(attempt, given, self._limit, self._headroom)
        finally:
            data.use_budget(found)
        if found is None and not failures:
            raise ValueError(f"BudgetFinder's limit must hold the longest row, got {self._limit}")
        if found is None:
            raise torch.OutOfMemoryError(
                f"No max_tokens that holds the longest row fits in memory. Lower max_length. {failures[-1]}"
            )
        self.max_tokens = found
        rank_zero_info(f"BudgetFinder chose max_tokens={found}; {given} was configured.")


def _attempt(
    trainer: pl.Trainer, trial: Trial, data: FeedDataModule, given: int, failures: list[str], budget: int
) -> Verdict:
    data.use_budget(budget)
    # Evaluation shares the budget, and a test row must not be refused after hours of training.
    if budget < given and not data.budget_holds_every_row(budget):
        return Verdict.ROW_TOO_LONG
    loader = data.train_dataloader()
    if failure := _first_failure(trainer, trial, loader):
        failures.append(failure)
        return Verdict.OUT_OF_MEMORY
    return Verdict.FITS


def _first_failure(trainer: pl.Trainer, trial: Trial, loader: TextLoader) -> str | None:
    """Where memory ran out, on any rank; or None. All ranks get the same answer."""
    run, batches, failure = TrainerRun(trainer), loader.sampler.worst_batches(), None
    trial.start(fit_started=False)
    # The first batch comes twice: only after a step are there gradients and optimizer state beside it.
    steps = max(run.gather(len(batches))) + 1  # the ranks of a stream each have batches of their own
    for batch in itertools.islice(itertools.cycle(batches[:1] + batches), steps):
        try:
            trial.step([transformed(loader, batch).batch for _ in range(min(trainer.accumulate_grad_batches, 2))])
            _allocate_skipped_state(trainer)
        except RuntimeError as error:
            if not _is_out_of_memory(error):
                raise
            shapes = ", ".join(f"{key} {list(each.shape)}" for key, each in batch.items() if hasattr(each, "shape"))
            failure = f"On rank {run.rank}, a batch with {shapes} gave: {error}"
        if failure:
            trial.undo()
            _free_memory(trainer)
        trial.stop_if_told()
        if failure := next(filter(None, run.gather(failure)), None):
            break
    return failure


def _is_out_of_memory(error: RuntimeError) -> bool:
    says_so = any(words in str(error) for words in _OUT_OF_MEMORY)
    return says_so or isinstance(error, torch.OutOfMemoryError) or is_oom_error(error)


def _free_memory(trainer: pl.Trainer) -> None:
    garbage_collection_cuda()
    if trainer.strategy.root_device.type == "mps":
        torch.mps.empty_cache()


def _allocate_skipped_state(trainer: pl.Trainer) -> None:
    """In float16 the first steps overflow and are skipped, which would leave the optimizer's state out of the count."""
    if lightning_state.gradient_scaler(trainer) is not None:
        for optimizer in trainer.optimizers:
            if not optimizer.state:
                optimizer.zero_grad(set_to_none=False)
                optimizer.step()
