"""The LightningModule that trains a network for an objective, with a weighted loss and exact metrics."""

import inspect
import logging
from collections import defaultdict
from collections.abc import Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from lightning_text_buckets.core.chunked_loss import Targets
from lightning_text_buckets.core.objective import Objective, Results
from lightning_text_buckets.core.reference import ReferenceObjective
from lightning_text_buckets.core.task import SplitName
from lightning_text_buckets.datamodules.base import TextDataModule
from lightning_text_buckets.datamodules.lightning_state import TrainerRun, logs_this_batch
from lightning_text_buckets.loading.batch import Batch, Places
from lightning_text_buckets.loading.host import Readout
from lightning_text_buckets.models.dropout import remove_dropout
from lightning_text_buckets.models.evaluation import Outcome, joined
from lightning_text_buckets.models.layers import Embedding
from lightning_text_buckets.models.matching import MatchingModule
from lightning_text_buckets.models.optimization import Factory, Optimization, gradient_norm
from lightning_text_buckets.models.reference import Reference
from lightning_text_buckets.models.sharding import is_sharded

log = logging.getLogger(__name__)

_REFERENCE_KEY = "ltb_reference"
_VOCABULARY_SIZES = ("vocab_size", "source_vocab_size")


class TextModel(MatchingModule):
    """Trains, scores and predicts with any network for any objective, with the results of one process.

    Example::

        model = TextModel(net, data.objective(), lr=1e-3)

    Args:
        net: Called as ``net(**batch)``, for logits. A subclass that has a ``forward`` of its own passes None.
        objective: The loss, the predictions and the metrics: an ``Objective``, or the name of one.
        label_smoothing: The share of a label's probability that training spreads over all classes.
        optimizer: A partial of an optimizer; AdamW by default. Norms and biases do not decay.
        scheduler: A partial of a scheduler; ``LinearSchedule`` by default. One that takes the number of steps is given
            it and follows the steps. Others follow the epochs, and ``ReduceLROnPlateau`` watches ``val/loss``.
        lr: The rate at the end of the warm-up, unless ``optimizer`` has it. By default 3e-3, and 5e-5 when pretrained.
        weight_decay: By default the optimizer's own, which for AdamW is 0.01.

    Attributes:
        predicts_scores: Whether ``predict_step`` gives each class's probability. ``OrderedPredictions`` sets it.
        details: For each split last evaluated, such as ``"test"``, what its metrics gave beside numbers:
            ``class_counts``, or the generated ``texts`` and sacreBLEU's ``signatures``.
    """

    _hparams_initial: Any
    default_lr = 3e-3
    predicts_scores = False

    def __init__(
        self,
        net: nn.Module | None,
        objective: Objective | str | Mapping[str, Any],
        label_smoothing: float = 0.0,
        optimizer: Factory = None,
        scheduler: Factory = None,
        lr: float | None = None,
        weight_decay: float | None = None,
    ) -> None:
        objective = Objective.of(objective)
        if label_smoothing and "label_smoothing" not in objective.options:
            raise ValueError(f"The objective {objective.name!r} has no labels to smooth, so leave out label_smoothing")
        super().__init__(objective.with_options({"label_smoothing": label_smoothing} if label_smoothing else {}))
        default_lr = self.default_lr * (objective.lr_factor if getattr(self, "is_pretrained", False) else 1)
        self._optimization = Optimization(optimizer, scheduler, lr, weight_decay, default_lr)
        self._reference = Reference()
        self._outcomes: defaultdict[int, list[Outcome]] = defaultdict(list)
        self._predicted_at_limit, self._shown_loss = 0, Readout()
        self.details: dict[str, dict[str, Any]] = {}
        if net is not None:
            self.net: Any = net
            self.save_hyperparameters(ignore="net")

    def save_hyperparameters(self, *args: Any, frame: Any = None, **options: Any) -> None:
        """Plain values stand for the objective and the partials, so that a checkpoint loads under ``weights_only``."""
        super().save_hyperparameters(*args, frame=frame or inspect.currentframe().f_back, **options)  # type: ignore[union-attr]
        for saved in self.hparams, self._hparams_initial:
            saved.update({name: value for name, value in self._plain_hyperparameters().items() if name in saved})

    def _plain_hyperparameters(self) -> dict[str, Any]:
        return self._optimization.hyperparameters | {"objective": self.objective.describe()}

    # The network, as an objective sees it.

    def forward(self, *args: Any, **inputs: Any) -> Tensor:
        output = self.net(*args, **inputs)
        return output if isinstance(output, Tensor) else self.objective.logits(output)

    def logits_for(self, batch: Batch) -> Tensor:
        """The model's output for a batch, whether that is padded or packed."""
        return self(**batch)

    def logits_at(self, batch: Batch, places: Places) -> Tensor:
        """The logits of only some tokens."""
        return self.logits_for(batch)[places]

    def cross_entropy_at(self, batch: Batch, places: Places, targets: Targets) -> Tensor:
        """The cross-entropy of the logits at these places."""
        return targets.cross_entropy(self.logits_at(batch, places))

    def generate_for(self, batch: Batch) -> Tensor:
        """The ids that the model writes for each row of a batch, filler included."""
        raise NotImplementedError(
            f"A {type(self).__name__} cannot generate. Give it a generate_for(batch), or its objective text_metrics=[]."
        )

    def count_at_limit(self, batch: Batch, ids: Tensor) -> int:
        """How many rows of generated ids were cut off before the model had ended them."""
        return 0

    @property
    def sharing_width(self) -> int | None:
        """Up to how many tokens a sequence of rows that share prefixes is worth filling, or None if it takes none."""
        return None

    def note(self, batch: Batch, **values: Tensor) -> None:
        """In a training step, log the mean of each of these values of the rows as ``train/<name>``."""
        if self.training and self._trainer is not None and self.trainer.training:
            for name, each in values.items():
                mean = batch.weighted_sum(each.detach().float()) / (batch.total_weight or 1)
                self.log(f"train/{name}", mean, batch_size=batch.num_rows)

    # The reference of a ReferenceObjective.

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def reference_for(self, batch: Batch) -> Tensor:
        """What the objective measured of each row under the reference's weights."""
        return self._reference.values_for(self, batch)

    @property
    def may_be_own_reference(self) -> bool:
        """Whether, for all that is known, the weights are yet to be trained for the objective."""
        return True

    def with_weights_of(self, name: str, data: TextDataModule) -> "TextModel":
        """Another model, which computes as this one does, with pretrained weights."""
        raise ValueError(f"A {type(self).__name__} cannot load {name} as its reference, so leave out reference=")

    def describe_network(self) -> Any:
        """Plain values for what decides the network's outputs, beside its weights."""
        return repr(self)

    def _prepare_reference(self, split: SplitName) -> None:
        if isinstance(self.objective, ReferenceObjective):
            for data in self._owners_of_bare_loaders(split) or filter(None, [self._data()]):
                self._reference.prepare(self, data, split)

    def on_train_start(self) -> None:
        super().on_train_start()
        if not self.objective.dropout:
            remove_dropout(self)
        self._prepare_reference("train")

    def on_validation_start(self) -> None:
        super().on_validation_start()
        self._prepare_reference("val")

    def on_test_start(self) -> None:
        super().on_test_start()
        self._prepare_reference("test")

    def teardown(self, stage: str) -> None:
        super().teardown(stage)
        self._reference.end_run()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        if self._reference.weights is not None:
            checkpoint[_REFERENCE_KEY] = self._reference.state()

    # Training.

    def summed_loss(self, batch: Batch) -> Tensor:
        """The loss of each real target times its weight, added up."""
        return self.objective.summed_loss(self, batch)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        loss = self.summed_loss(batch) / (batch.total_weight or 1)
        self.log("train/loss", loss, batch_size=batch.num_rows)
        self._show_loss(loss)
        return loss * batch.loss_scale

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _show_loss(self, loss: Tensor) -> None:
        """With ``prog_bar=True``, Lightning would wait for the device in every step."""
        if self._trainer is not None:
            self.trainer.progress_bar_metrics["train/loss"] = self._shown_loss.latest(loss)

    def configure_optimizers(self) -> Any:
        return self._optimization.configure(self)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        """The norm is that before any clipping. A step that is not logged does no work for it."""
        if self.loggers and logs_this_batch(self.trainer):
            found = {"train/lr": optimizer.param_groups[0].get("lr"), "train/grad_norm": gradient_norm(self)}
            self.log_dict({name: value for name, value in found.items() if value is not None}, batch_size=1)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """A DataModule that takes the checkpoint's vocabulary may have counted another, when this model was sized."""
        super().on_load_checkpoint(checkpoint)
        if _REFERENCE_KEY in checkpoint:
            self._reference.load_state(checkpoint[_REFERENCE_KEY])
        if (data := self._data()) is None or type(data).__qualname__ not in checkpoint:
            return
        for name, part in self.named_modules():
            saved = checkpoint.get("state_dict", {}).get(f"{name}.weight")
            if isinstance(part, Embedding) and saved is not None and len(saved) != len(part.weight):
                part.weight = torch.nn.Parameter(part.weight.new_zeros(len(saved), part.weight.shape[1]))
        sizes = checkpoint.get("hyper_parameters", {})
        self.hparams.update({name: sizes[name] for name in _VOCABULARY_SIZES if name in sizes and name in self.hparams})

    # Evaluation.

    def validation_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        if batch_idx == 0:  # an evaluation that was cut short may have left its outcomes
            self._outcomes[dataloader_idx].clear()
        if batch.num_rows:
            self._outcomes[dataloader_idx].append(Outcome.of(self._scoring_objective(), self, batch))
        elif is_sharded(self):  # the other ranks need this one's parameters for each of their forward passes
            Outcome.of(self._scoring_objective(), self, batch)

    def test_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        self.validation_step(batch, batch_idx, dataloader_idx)

    @property
    def generates_to_score(self) -> bool:
        """Whether evaluation generates texts now. The DataModule then pads its batches."""
        return self.objective.generates and bool(self._scoring_objective().options.get("text_metrics"))

    def _scoring_objective(self) -> Objective:
        return self.objective

    def metrics_of(self, results: Results) -> dict[str, Any]:
        """The scores of a whole split."""
        return self.objective.metrics(results)

    def on_validation_epoch_end(self) -> None:
        self._log_metrics("val")

    def on_test_epoch_end(self) -> None:
        self._log_metrics("test")

    def predict_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        predict = self.objective.probabilities if self.predicts_scores else self.objective.predict
        predictions = predict(self, batch)[: batch.num_rows]
        if self.objective.generates and self._trainer is not None and self.trainer.predicting:
            self._predicted_at_limit += self.count_at_limit(batch, predictions)
        return predictions

    def on_predict_end(self) -> None:
        if self.objective.generates:
            count, self._predicted_at_limit = sum(TrainerRun(self.trainer).gather(self._predicted_at_limit)), 0
            if count and not self.global_rank:
                log.warning(
                    "%s predictions were cut off, at %s new tokens or where the model's positions end. For longer "
                    "texts, give the model a higher max_new_tokens.",
                    f"{count:,}",
                    self.generation_limit,
                )

    def _log_metrics(self, split: SplitName) -> None:
        # Batches and ranks differ in size, so a mean of their metrics would be off.
        ranks = TrainerRun(self.trainer).gather(self._outcomes)
        self._outcomes, self.details = defaultdict(list), {}
        loaders = self._loaders(split)
        for index, loader in enumerate(loaders):
            name = getattr(loader, "name", None) or (index if len(loaders) > 1 else None)
            prefix = split if name is None else f"{split}/{name}"
            if outcomes := [outcome for rank in ranks for outcome in rank[index]]:
                results = joined(outcomes, self.classes, getattr(loader, "datamodule", None) or self._data())
                found = {"loss": results.loss, **self.metrics_of(results)}
                self.details[prefix] = {key: value for key, value in found.items() if not _is_number(value)}
                metrics = {f"{prefix}/{key}": float(value) for key, value in found.items() if _is_number(value)}
                self.log_dict(metrics, prog_bar=True, sync_dist=True, reduce_fx="max")  # all ranks agree already


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) or getattr(value, "ndim", None) == 0
