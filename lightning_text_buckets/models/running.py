"""Runs a network of transformers so that each row gets the logits that it would have alone."""

import copy
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import MODEL_FOR_MASKED_LM_MAPPING

from lightning_text_buckets.core.chunked_loss import Targets
from lightning_text_buckets.core.objective import Objective
from lightning_text_buckets.loading.batch import IGNORED_LABEL, Places
from lightning_text_buckets.loading.host import on_host, to_device
from lightning_text_buckets.loading.shared import is_shared
from lightning_text_buckets.models import attention, output_layer, packed_inputs, positions
from lightning_text_buckets.models.first_token import only_first_token
from lightning_text_buckets.models.precision import cast_inputs
from lightning_text_buckets.models.shared_inputs import with_tree_masks
from lightning_text_buckets.models.token_ids import count_embeddings, decoder_inputs

_PROBE_TOKENS, _PROBE_PADDING = 11, 5
_TOLERANCE = 1e-4  # of the largest state; rounding in float32 stays far below it


def sharing_weights(net: Any) -> Any:
    """A copy to try inputs on, without the user's hooks. A short row ends BigBird's sparse attention for good."""
    shared: dict[int, Any] = {id(each): each for each in (*net.parameters(), *net.buffers())}
    for hooks in (hooks for part in net.modules() for hooks in (part._forward_hooks, part._forward_pre_hooks)):
        shared[id(hooks)] = {key: hook for key, hook in hooks.items() if hook is cast_inputs}
    return copy.deepcopy(net, shared).eval()


def _is_masked_lm(config: Any) -> bool:
    """Whether it is of a family such as BERT's, which ``AutoModelForCausalLM`` loads with attention in both ways."""
    is_told_otherwise = getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    return type(config) in MODEL_FOR_MASKED_LM_MAPPING and not is_told_otherwise


def _no_warning(*_: Any) -> None:
    """A function of the module, so that a network that has it can be pickled."""


class Runner:
    """Moves padding, keeps packed rows apart, and refuses a row that is longer than the network's positions.

    Attributes:
        limits: The positions of the ``"text"``, or of the ``"source"`` and the ``"target"``.
        sees_padding: Whether padding changes the network's results in spite of its mask. None until ``probe``.
        withheld_mask: The mask of padding in the last pass, if the network was not given it.
    """

    def __init__(self, net: Any, objective: Objective) -> None:
        if objective.logits_per == "next token" and _is_masked_lm(net.config):
            raise ValueError(
                f"A model of the type {net.config.model_type} is an encoder, so under the objective {objective.name!r} "
                "it would see the tokens that it must predict. Choose a decoder, or another objective."
            )
        self._objective = objective
        self.limits = positions.positions_by_field(net, objective.logits_per == "target token")
        self.sees_padding: bool | None = None
        self.withheld_mask: Tensor | None = None
        self._is_causal, self._output = attention.is_causal(net), output_layer.ChunkedOutput()
        if self._is_causal:  # GPT-2 would look for padding on the device, and warn of the mask that it does not need
            net.base_model.warn_if_padding_and_no_attention_mask = _no_warning

    def probe(self, net: Any) -> None:
        """Try an encoder on one row with and without padding. FNet mixes all places, and ConvBERT neighbours."""
        if self.sees_padding is not None:
            return
        is_encoder = not (self._objective.generates or net.config.is_encoder_decoder or attention.is_decoder(net))
        # A network that takes fused kernels has no other way between tokens, and cannot run on a CPU.
        can_try = net.config._attn_implementation in ("eager", "sdpa") and net.device.type != "meta"
        self.sees_padding = is_encoder and can_try and self._padding_changes_states(net)

    def run(
        self, net: Any, inputs: dict[str, Any], at: Any, targets: Targets | None = None, *, sharded: bool
    ) -> Tensor:
        """The logits, or those ``at`` some places, or their cross-entropy."""
        if self._objective.logits_per != "target token" or inputs.get("labels") is None:  # a decoder's inputs need them
            inputs = {key: value for key, value in inputs.items() if key not in self._objective.label_keys}
        if self._objective.generates:
            inputs["use_cache"] = False
        positions.check_batch(inputs, self.limits)
        self.withheld_mask = None
        if positions.is_packed(inputs):
            return self._packed(net, inputs, at, targets, sharded=sharded)
        if not self.sees_padding or "attention_mask" not in inputs:
            return self._padded(net, inputs, at, targets, sharded=sharded)
        if sharded:
            raise ValueError(f"A {type(net).__name__} sees its padding, so it cannot be sharded. Use strategy='ddp'.")
        logits = self._by_length(net, inputs)
        return logits if at is None else logits[at]

    def _padded(self, net: Any, inputs: dict[str, Any], at: Any, targets: Targets | None, *, sharded: bool) -> Tensor:
        mask, logits_per = inputs.get("attention_mask"), self._objective.logits_per
        if (labels := inputs.get("labels")) is not None:
            # Filler borrows the first row's labels, since mBART looks for the last label of every row.
            inputs["labels"] = torch.where((labels == IGNORED_LABEL).all(1, keepdim=True), labels[:1], labels)
            inputs = decoder_inputs(net, inputs["labels"]) | inputs
            if "decoder_input_ids" in inputs:  # or the network would take a loss of its own, from whole logits
                del inputs["labels"]
        inputs = positions.as_if_alone(inputs, net.config, self.limits)
        if self._is_causal and "input_ids" in inputs and "position_ids" not in inputs:
            self.withheld_mask = inputs.pop("attention_mask", None)  # any mask keeps SDPA from its flash kernel
        if at is not None:
            if mask is not None and logits_per != "target token":
                at = positions.places_as_if_alone(at, mask, net.config, inputs["input_ids"].shape[1])
            return self._at(net, inputs, at, targets, sharded=sharded)
        with nullcontext() if sharded else only_first_token(net):  # FSDP may do checkpointing of its own
            logits = self._objective.logits(net(**inputs))
        return positions.in_given_places(logits, mask, net.config) if logits_per in ("token", "next token") else logits

    def _packed(self, net: Any, inputs: dict[str, Any], at: Any, targets: Targets | None, *, sharded: bool) -> Tensor:
        logits_per = self._objective.logits_per
        if logits_per == "target token":
            with packed_inputs.translating(net, inputs) as given:
                return self._at(net, given, at, targets, sharded=sharded)
        first = self.limits["text"].first if self.limits else 0
        causal = logits_per == "next token" or attention.is_decoder(net)
        if is_shared(inputs):
            inputs = with_tree_masks(net, inputs, first)
        else:
            inputs = packed_inputs.for_each_token(net, inputs, first, causal=causal)
        if logits_per != "row":
            return self._at(net, inputs, at, targets, sharded=sharded)
        if at is None:
            raise ValueError("A packed batch's inputs do not tell rows from padding, so call model.logits_for(batch)")
        return packed_inputs.classify(net, inputs, at)

    def _at(
        self, net: Any, inputs: dict[str, Any], at: Places | None, targets: Targets | None, *, sharded: bool
    ) -> Tensor:
        if at is None:
            return self._objective.logits(net(**inputs))
        if (
            targets is not None
            and (losses := self._output.cross_entropy(net, inputs, at, targets, sharded=sharded)) is not None
        ):
            return losses
        if self._objective.logits_per == "next token":  # only a decoder's output layer is sure to act on each place
            logits = output_layer.logits_at(net, inputs, at)
        else:
            logits = self._objective.logits(net(**inputs))[at]
        return logits if targets is None else targets.cross_entropy(logits)

    def _by_length(self, net: Any, inputs: dict[str, Any]) -> Tensor:
        """One pass for the rows of each length, with no padding."""
        mask = inputs["attention_mask"]
        is_real = on_host(mask) != 0
        is_real |= ~is_real.any(1, keepdims=True) & is_real[:1]  # filler takes the first row's shape
        lengths, parts = is_real.sum(1), []
        for length in np.unique(lengths).tolist():
            rows = np.flatnonzero(lengths == length)
            lines, columns = (
                to_device(rows[:, None], mask.device),
                is_real[rows].nonzero()[1].reshape(len(rows), length),
            )
            places = lines, to_device(columns, mask.device)
            own = {key: value[places] for key, value in inputs.items()}
            logits = self._objective.logits(net(**own | {"attention_mask": mask.new_ones(len(rows), length)}))
            if self._objective.logits_per != "row":
                given = to_device((is_real[rows].cumsum(1) - 1).clip(min=0), mask.device)
                logits = logits.take_along_dim(given[..., None], 1)
            parts.append(logits)
        return torch.cat(parts)[to_device(lengths.argsort(kind="stable").argsort(), mask.device)]

    def _padding_changes_states(self, net: Any) -> bool:
        size = self.limits["text"].size if self.limits else _PROBE_TOKENS + _PROBE_PADDING
        length = max(min(_PROBE_TOKENS, size - _PROBE_PADDING), 1)
        with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng(devices=[]):
            stack = sharing_weights(net.base_model)
            ids = torch.arange(5, 5 + length, device=net.device)[None] % count_embeddings(net.config)
            padding = (0, min(_PROBE_PADDING, size - length))
            row = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
            padded = positions.as_if_alone({key: F.pad(each, padding) for key, each in row.items()}, net.config, {})
            with torch.autocast(net.device.type, enabled=False):
                alone, among = stack(**row)[0], stack(**padded)[0][padded["attention_mask"].bool()]
        tolerance = max(_TOLERANCE, 4 * torch.finfo(alone.dtype).eps)
        return bool((alone[0] - among).abs().max() > tolerance * alone.abs().max())
