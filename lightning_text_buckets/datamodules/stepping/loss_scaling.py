"""Multiplies a plain mean loss by its batch's ``loss_scale``."""

import inspect
import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from lightning_text_buckets.datamodules.stepping.loss_graph import Term, is_about, terms_of
from lightning_text_buckets.loading.batch import Batch, has_weights, unnoticed_scale, usage_of

log = logging.getLogger(__name__)

_UNLIKE = 1.01  # further apart than two counts that one number `is_about`
_REDUCE = "Compute the loss with reduction='none', and step on batch.reduce(losses)"
_LEAVE = "To leave the loss as it is, give the DataModule scale_loss=False."


class _Verdict(NamedTuple):
    """What a form of loss was found to be, on batches whose total weights span this range."""

    is_mean: bool
    least: float
    most: float

    def covers(self, weight: float) -> bool:
        """A number that has followed two unlike batches is no constant that met a batch's count by chance."""
        return self.most > _UNLIKE * self.least or self.least <= weight <= self.most


class LossScaling:
    """The rule of ``scale_loss``, for the steps of one model.

    Attributes:
        was_mean: Whether the last loss that could be judged was a mean.
    """

    def __init__(self, *, logs: bool) -> None:
        self.was_mean: bool | None = None
        self._has_to_log = logs
        self._was_hidden: bool | None = None  # by torch.compile, in the last step
        self._may_undo_mean = True  # until a step has not multiplied its mean by the batch's count
        self._loops_over_rows = False
        self._verdicts: dict[Any, _Verdict] = {}  # for each form of loss that has numbers on the device

    def wants_eager_step(self, training_step: Callable[..., Any], batch: Batch, scale_loss: bool | None) -> bool:
        """Whether to run a step uncompiled, since ``torch.compile`` would hide the form of its loss."""
        if self.was_mean is not None or scale_loss is False or (scale_loss and not has_weights(batch)):
            return False
        if self._was_hidden is not None:
            return self._was_hidden
        # Uncompiled code may need far more memory, so a step that seems to weigh its own loss is spared.
        names = getattr(getattr(inspect.unwrap(training_step), "__code__", None), "co_names", ())
        return "loss_scale" not in names and "reduce" not in names

    def end_step(self) -> None:
        """A step that gave no loss to judge is no reason to leave the later ones uncompiled."""
        self._was_hidden = bool(self._was_hidden)

    def factor(self, loss: Tensor, batches: Sequence[Batch], scale_loss: bool | None, *, alone: bool) -> float:
        """What to multiply a step's loss by. A batch is ``alone`` unless Lightning has combined it with others."""
        if scale_loss is False or loss.grad_fn is None or any(usage_of(batch).scale for batch in batches):
            self._was_hidden = False
            return 1.0
        batch = batches[0]
        if alone and not batch.total_weight:  # filler
            return 0.0
        terms = terms_of(loss, len(batch.row_mask))
        self._was_hidden = alone and any(term.is_compiled for term in terms)
        if not alone:
            if scale_loss is None and _is_bare_sum(terms):
                return 1.0
            raise ValueError(
                "training_step gets the batches of several loaders, so its loss cannot be weighed for it. Multiply "
                f"each batch's mean by its own batch.loss_scale. {_LEAVE}"
            )
        if self._was_hidden:
            is_mean = scale_loss or self.was_mean is not False
        else:
            is_mean = self.was_mean = self._judge(terms, batch, scale_loss)
            if scale_loss is None:
                _check_filler(terms, batch)
        if is_mean and self._has_to_log:
            self._has_to_log = False
            log.warning(
                "Batches differ in size, so the mean loss of training_step is multiplied by batch.loss_scale, and "
                "every target has its own weight. scale_loss=False turns this off."
            )
        return unnoticed_scale(batch) if is_mean else 1.0

    def _judge(self, terms: list[Term], batch: Batch, scale_loss: bool | None) -> bool:
        """Whether the loss is a mean. To read a divisor such as ``mask.sum()`` is to wait, so verdicts are kept."""
        rows, targets, weight = len(batch.row_mask), batch.num_targets, batch.total_weight
        traits = rows == 1, targets == 1, targets == batch.num_rows, rows == batch.num_rows, targets == weight
        form = scale_loss, usage_of(batch).weights, traits, *(term.form for term in terms)
        if (verdict := self._verdicts.get(form)) and verdict.covers(weight):
            return verdict.is_mean
        is_mean = scale_loss or self._is_mean(terms, batch)
        _check_weights(terms, batch, is_mean)
        if _has_numbers_on_device(terms):
            weights = (weight, verdict.least, verdict.most) if verdict and verdict.is_mean == is_mean else (weight,)
            self._verdicts[form] = _Verdict(is_mean, min(weights), max(weights))
        return is_mean

    def _is_mean(self, terms: list[Term], batch: Batch) -> bool:
        counts = _counts(terms, batch)
        sums = [term for term in terms if term.is_sum and not any(map(term.is_divided_by, counts))]
        if len(sums) < len(terms):
            sums = [term for term in sums if not term.sums_averages]
        if not sums and _sums_targets_of_each_row(terms, batch):
            raise _unclear(
                f"sums each row's targets and takes the mean of the rows, not of the {batch.num_targets} targets"
            )
        if not sums and self._loops_over_rows and len(batch.row_mask) == 1:
            return False
        if not sums:
            self._may_undo_mean = self._may_undo_mean and all(
                any(map(term.is_multiplied_by, counts)) or (batch.num_targets == 1 and self.was_mean is False)
                for term in terms
            )
            return not self._may_undo_mean
        if len(sums) < len(terms):
            raise _unclear("adds a sum over the batch to a mean")
        if not _is_bare_sum(terms):
            raise _unclear(f"is a sum that is scaled, but not divided by the batch's {batch.num_targets} targets")
        self._loops_over_rows = any(term.is_loop for term in terms)
        return False


def _has_numbers_on_device(terms: list[Term]) -> bool:
    counts_labels = any(term.has_class_weights or (term.is_cross_entropy and len(terms) > 1) for term in terms)
    return counts_labels or any(isinstance(each, Tensor) for term in terms for each in term.multipliers + term.divisors)


def _unclear(form: str) -> ValueError:
    return ValueError(
        f"The loss of training_step {form}, so it is not clear how to weigh batches of different sizes. Give the "
        "DataModule scale_loss=True if the loss is a mean over the batch, or scale_loss=False if it grows with "
        "the batch, as a sum over a constant does. A sum that is divided by batch.num_targets needs neither."
    )


def _sums_targets_of_each_row(terms: list[Term], batch: Batch) -> bool:
    """Such a loss is a sum over the targets that is divided by the rows."""
    shape: tuple[int, ...] = getattr(batch.get("labels"), "shape", ())
    if len(shape) != 2 or batch.num_targets == batch.num_rows:
        return False
    return all(term.is_mean_of_sums([(shape[0], shape[1]), (shape[0], shape[1] - 1)]) for term in terms)


def _counts(terms: list[Term], batch: Batch) -> set[float]:
    """What a sum over the batch may be divided by to make it a mean."""
    counts = {batch.num_targets, batch.total_weight}
    labels = batch.get("labels")
    if isinstance(labels, Tensor) and labels.is_floating_point() and batch.num_targets == batch.num_rows:
        counts.add(labels[: batch.num_rows].numel())  # a row has a label for each class
    if len(terms) > 1:  # label smoothing divides by the count of the cross-entropy beside it
        counts |= {float(term.node._saved_total_weight) for term in terms if term.is_cross_entropy}
    return counts


def _is_bare_sum(terms: list[Term]) -> bool:
    # Label smoothing shares a summed cross-entropy out between two terms.
    is_smoothed = len(terms) == 2 and sum(term.is_cross_entropy for term in terms) == 1
    is_smoothed = is_smoothed and all(len(term.multipliers) == 1 and not term.divisors for term in terms)
    return all(term.is_sum and (term.is_bare or (is_smoothed and term.is_linear)) for term in terms)


def _check_weights(terms: list[Term], batch: Batch, is_mean: bool) -> None:
    """One factor for the batch cannot weigh its rows against each other."""
    if not has_weights(batch):
        return

    def is_weighed(term: Term) -> bool:
        if term.has_class_weights:
            return is_about(float(term.node._saved_total_weight), batch.total_weight)
        return usage_of(batch).weights and (not is_mean or term.is_divided_by(batch.total_weight))

    if not any(map(is_weighed, terms)):
        raise ValueError(
            "The rows have weights, from weight=, class_weights= or windows, and the loss of training_step is not "
            f"their weighted mean or sum. {_REDUCE}. {_LEAVE}"
        )


def _check_filler(terms: list[Term], batch: Batch) -> None:
    """Filler's labels are -100 only where they are class numbers or tokens."""
    rows, labels = len(batch.row_mask), batch.get("labels")
    if batch.num_rows == rows or (isinstance(labels, Tensor) and not labels.is_floating_point()):
        return
    if any(not term.is_sum and term.covers(rows) for term in terms):
        raise ValueError(
            f"The loss of training_step is a mean over all {rows} rows of a batch, and under static_shapes "
            f"{rows - batch.num_rows} of them are filler. {_REDUCE}."
        )
