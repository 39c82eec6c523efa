"""The steps of a ``HuggingFaceModel``, and its network as an objective sees it."""

import re
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_text_buckets.core.chunked_loss import Targets
from lightning_text_buckets.core.objective import Objective
from lightning_text_buckets.loading.batch import Batch, Places
from lightning_text_buckets.loading.host import on_all_ranks, on_host
from lightning_text_buckets.loading.leaks import PackingGuard
from lightning_text_buckets.loading.packing import PackedBatch
from lightning_text_buckets.models import generation as generating, packed_inputs, positions
from lightning_text_buckets.models.base import TextModel
from lightning_text_buckets.models.experts import balancing_losses
from lightning_text_buckets.models.pretrained_head import PretrainedHead
from lightning_text_buckets.models.running import Runner
from lightning_text_buckets.models.search import count_unended
from lightning_text_buckets.models.sharding import call_as_forward, is_sharded
from lightning_text_buckets.models.shared_inputs import sharing_width
from lightning_text_buckets.tasks.seq2seq.metrics import TEXT_METRICS

_OF_GENERATED_TEXTS = re.compile("|".join([*TEXT_METRICS, "rows_at_limit"]))


class PretrainedSteps(TextModel):
    """Runs a network of transformers on a batch, once it is sure that each row gets the results it would have alone."""

    _head: PretrainedHead
    _runner: Runner
    _packing_guard: PackingGuard
    _end_ids: list[int] | None  # the data's
    _own_end_ids: list[int] | None

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        with balancing_losses(self.net, lambda: self._runner.withheld_mask) as losses:
            loss = super().training_step(batch, batch_idx)
        return loss + torch.stack(losses).mean() * batch.loss_scale if losses else loss

    @property
    def defers_generation(self) -> bool:
        """Whether the validations of a fit leave out the metrics of generated texts."""
        monitors = " ".join(str(getattr(each, "monitor", "")) for each in getattr(self._trainer, "callbacks", ()))
        is_wanted = self.hparams.generate_in_validation or _OF_GENERATED_TEXTS.search(monitors)
        return bool(self.objective.options.get("text_metrics")) and not is_wanted

    def _scoring_objective(self) -> Objective:
        is_deferred = self._trainer is not None and self.trainer.state.fn == "fit" and self.defers_generation
        return self.objective.with_options({"text_metrics": ()}) if is_deferred else self.objective

    # The network, as an objective sees it.

    def forward(self, *, at: Places | Tensor | None = None, targets: Targets | None = None, **inputs: Any) -> Tensor:
        """The logits: of each row for classification, of each label for seq2seq, or else of each token.

        Args:
            at: For a language model, the only places to give logits for. For a packed classifier, the place that its
                head reads in each row. ``logits_at`` and ``logits_for`` pass it.
            targets: Gives the cross-entropy of those logits in their place, for ``cross_entropy_at``.
        """
        if not torch.compiler.is_compiling():
            self._probe()
        return self._runner.run(self.net, inputs, at, targets, sharded=is_sharded(self))

    def logits_for(self, batch: Batch) -> Tensor:
        self._check(batch)
        logits, positive = self._logits(batch), self._head.positive_class
        # Beside a logit of 0, a softmax is the sigmoid, and cross-entropy is binary cross-entropy.
        return logits if positive is None else F.pad(logits, (positive, 1 - positive))

    def logits_at(self, batch: Batch, places: Places) -> Tensor:
        if self.objective.logits_per != "next token":
            return super().logits_at(batch, places)
        self._check(batch)
        return self(**batch, at=places.nonzero(as_tuple=True) if isinstance(places, Tensor) else places)

    def cross_entropy_at(self, batch: Batch, places: Places, targets: Targets) -> Tensor:
        expects_logits = type(self).forward is not PretrainedSteps.forward or (
            self._forward_hooks and not is_sharded(self)
        )
        if expects_logits or not self.objective.generates:
            return super().cross_entropy_at(batch, places, targets)
        self._check(batch)
        return self(**batch, at=places, targets=targets)

    @property
    def sharing_width(self) -> int | None:
        return sharing_width(self.net)

    def generate_for(self, batch: Batch) -> Tensor:
        inputs = {key: (batch.prompts or batch)[key] for key in ("input_ids", "attention_mask")}
        positions.check_batch(inputs, self._runner.limits, batch.indices.tolist())
        return call_as_forward(self, "_generate", inputs)  # either this module or the network may be the sharded one

    def count_at_limit(self, batch: Batch, ids: Tensor) -> int:
        config = self._generation_config()
        limits, ends = config.max_new_tokens, config.eos_token_id
        if self._has_two_sides:
            ids = ids[..., 1:]  # the decoder's first input, which may be the end token
        else:
            lengths = (batch.prompts or batch)["attention_mask"].sum(1)[: len(ids)]
            limits = generating.room_after(lengths, limits, self._written_positions())
        is_forced = config.forced_eos_token_id is not None  # the last place then has an end token in any case
        return count_unended(ids, [ends] if isinstance(ends, int) else ends or [], limits - int(is_forced))

    @property
    def _has_two_sides(self) -> bool:
        return self.objective.logits_per == "target token"

    def _probe(self) -> None:
        if self._runner.sees_padding is None and not is_sharded(self):
            self._runner.probe(self.net)

    def _logits(self, batch: Batch) -> Tensor:
        if batch.packed and self.objective.logits_per == "row":
            return self(**batch, at=packed_inputs.read_places(self.net, batch))
        return self(**batch)

    def _check(self, batch: Batch) -> None:
        """Refuse a row that is too long, and a network that mixes packed rows."""
        positions.check_batch(batch, self._runner.limits, on_host(batch.indices))
        if isinstance(batch, PackedBatch):
            is_known = not self._packing_guard.is_new(batch)
            if not (on_all_ranks(is_known) if is_sharded(self) else is_known):
                self._packing_guard.check(self, batch, self._logits, is_sharded(self))

    def _written_positions(self) -> int | None:
        limit = self._runner.limits.get("target" if self._has_two_sides else "text")
        return limit.size if limit and limit.has_table else None

    def _generation_config(self) -> Any:
        end_ids = self._end_ids and generating.all_end_ids(self._own_end_ids, self._end_ids)
        config = generating.settings(self.net, self.hparams, self.generation_limit, end_ids)
        config.max_new_tokens = min(config.max_new_tokens, self._written_positions() or config.max_new_tokens)
        return config

    def _generate(self, inputs: dict[str, Tensor]) -> Tensor:
        config, sharded = self._generation_config(), is_sharded(self)
        if not self._has_two_sides:
            return generating.complete(self.net, inputs, config, self._written_positions(), sharded=sharded)
        inputs = positions.as_if_alone(inputs, self.net.config, self._runner.limits)
        return generating.generate(self.net, inputs, config, sharded=sharded)
