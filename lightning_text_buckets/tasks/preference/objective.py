"""What a model learns of a pair: to give the chosen answer the higher reward."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_text_buckets.common.arguments import flag, number_above, store_checked
from lightning_text_buckets.core.objective import Network, Results, SmoothedObjective, token_losses
from lightning_text_buckets.core.reference import ReferenceObjective
from lightning_text_buckets.loading.batch import Batch, widened
from lightning_text_buckets.loading.host import on_host
from lightning_text_buckets.loading.packing import PackingRefused
from lightning_text_buckets.store.ragged import Array
from lightning_text_buckets.tasks.causal_lm.objective import CausalLM
from lightning_text_buckets.tasks.classification.objective import Regression
from lightning_text_buckets.tasks.preference.answers import Answers, pair_digests


@dataclass(frozen=True)
class Preference(SmoothedObjective):
    """The loss is ``-log sigmoid(margin)``, where a pair's margin is the chosen answer's reward less the other's.

    It logs the mean ``margin``, and as ``accuracy`` the share of the pairs whose margin is above 0.

    Args:
        label_smoothing: The share of the pairs that are taken to be the wrong way round.
        share_prompts: Whether a decoder computes a pair's prompt once. False is for one that fails the packing check.
    """

    dropout = False

    share_prompts: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        store_checked(self, flag, "share_prompts")

    def margins(self, net: Network, batch: Batch) -> Tensor:
        raise NotImplementedError

    def loss(self, net: Network, batch: Batch) -> Tensor:
        margins = self.margins(net, batch)
        net.note(batch, accuracy=margins > 0, margin=margins)
        return -torch.lerp(F.logsigmoid(margins), F.logsigmoid(-margins), self.label_smoothing * net.training)

    def evaluate(self, net: Network, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        margins = self.margins(net, batch)
        return -F.logsigmoid(margins), margins[: batch.num_rows], batch.weights[: batch.num_rows]

    def metrics(self, results: Results) -> dict[str, Any]:
        margins, weights = results.predictions.double(), results.references.double()
        shares = weights / (weights.sum() or 1)
        return {"accuracy": (margins > 0).double() @ shares, "margin": margins @ shares}

    def _of_each_answer(self, net: Network, batch: Batch, compute: Callable[[Batch], Tensor]) -> Tensor:
        """As ``[pairs, 2]``, what ``compute`` gives each row of a batch of the answers."""
        answers = Answers.of(batch, net.sharing_width if self.share_prompts else None)
        try:
            return answers.by_pair(compute(answers.rows))
        except PackingRefused as error:
            raise ValueError(
                "The model gives an answer other results when it shares its prompt with the other answer. Give the "
                "model share_prompts=False. With Hydra, that is +model.share_prompts=false."
            ) from error


@dataclass(frozen=True)
class DPO(Preference, ReferenceObjective):
    """Direct preference optimization of a language model. It predicts by answering each prompt.

    Args:
        beta: An answer's reward is this times how much higher its log-probability is than under the reference.
    """

    name = "dpo"
    auto_class = CausalLM.auto_class
    logits_per = "next token"
    lr_factor = 0.1
    loss_options = ("beta", "label_smoothing", "share_prompts")

    beta: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        store_checked(self, number_above, "beta", 0)

    def measure(self, net: Network, batch: Batch) -> Tensor:
        """The log-probability of the chosen answer, less that of the rejected one."""
        losses = self._of_each_answer(net, batch, lambda rows: rows.unpack(token_losses(net, rows)).sum(1))
        return losses[:, 1] - losses[:, 0]

    def digests(self, batch: Batch) -> Array:
        return pair_digests(batch)

    def margins(self, net: Network, batch: Batch) -> Tensor:
        return self.beta * (self.measure(net, batch) - net.reference_for(batch))

    def predict(self, net: Network, batch: Batch) -> Tensor:
        return net.generate_for(batch)

    @classmethod
    def fits_config(cls, config: Any) -> bool:
        """A config tells only that its model is a language model."""
        return False


@dataclass(frozen=True)
class Reward(Preference, Regression):
    """A reward model, whose head gives each answer a score. It predicts those scores."""

    name = "reward"

    def rewards(self, net: Network, batch: Batch) -> Tensor:
        """Those of the chosen and the rejected answer, as ``[pairs, 2]``."""
        return self._of_each_answer(net, batch, lambda rows: widened(net.logits_for(rows))[:, 0])

    def margins(self, net: Network, batch: Batch) -> Tensor:
        return torch.sub(*self.rewards(net, batch).unbind(1))

    def predict(self, net: Network, batch: Batch) -> Tensor:
        """The second score is NaN for a row with one answer."""
        if (counts := batch.side.get("num_answers")) is None:
            return self.rewards(net, batch)
        if not (given := on_host(counts)[: batch.num_rows]).all():
            row = batch.indices[given.argmin()]
            raise ValueError(f"Row {row + 1} of the split has no answer to score. Give it one as its chosen")
        return self.rewards(net, batch).masked_fill(counts[:, None] <= torch.arange(2, device=counts.device), math.nan)
