"""The reference model for ``CausalLMDataModule``."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from typing_extensions import Self

from lightning_text_buckets.core.chunked_loss import Targets, linear_cross_entropy
from lightning_text_buckets.datamodules.base import TextDataModule
from lightning_text_buckets.loading.batch import Batch, Places
from lightning_text_buckets.models.base import TextModel
from lightning_text_buckets.models.layers import (
    CausalLayer,
    Embedding,
    Mask,
    check_sizes,
    positions_and_mask,
    up_to_itself,
)
from lightning_text_buckets.models.optimization import Factory
from lightning_text_buckets.models.search import beam_search, check_search, count_unended
from lightning_text_buckets.models.sharding import call_as_forward, is_sharded
from lightning_text_buckets.tasks.seq2seq.metrics import TEXT_METRICS


class TransformerDecoder(TextModel):
    """A Transformer that predicts each next token.

    Validation and test log ``loss`` per token and ``perplexity``. Where the rows have references and the Trainer has
    the DataModule to decode with, they add ``bleu``, ``chrf``, ``rouge1``, ``rouge2``, ``rougeL`` and
    ``rows_at_limit``.

    Args:
        end_ids: The tokens at which it stops generating.
        max_new_tokens, num_beams, length_penalty, text_metrics, bleu_tokenizer: As for ``TransformerSeq2Seq``.
    """

    def __init__(
        self,
        vocab_size: int,
        *,
        end_ids: Sequence[int],
        width: int = 128,
        layers: int = 2,
        heads: int = 4,
        dropout: float = 0.1,
        max_new_tokens: int | None = None,
        num_beams: int = 1,
        length_penalty: float = 1.0,
        text_metrics: Sequence[str] = TEXT_METRICS,
        bleu_tokenizer: str | None = None,
        label_smoothing: float = 0.0,
        optimizer: Factory = None,
        scheduler: Factory = None,
        lr: float | None = None,
        weight_decay: float | None = None,
    ) -> None:
        objective = {"name": "causal_lm", "text_metrics": text_metrics, "bleu_tokenizer": bleu_tokenizer}
        super().__init__(None, objective, label_smoothing, optimizer, scheduler, lr, weight_decay)
        check_sizes(width, layers)
        check_search(max_new_tokens, num_beams, length_penalty)
        self.save_hyperparameters()
        self.embedding = Embedding(vocab_size, width, dropout)
        self.layers = nn.ModuleList(CausalLayer(width, heads, dropout) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        # The embeddings also give the logits, so without this a new model would mostly repeat its input.
        self.output = nn.Linear(width, width)

    @classmethod
    def from_data(cls, data: TextDataModule, **options: Any) -> Self:
        """A model with the vocabulary size and the end tokens of ``data``."""
        cls._objective_of(data, "next token", "a CausalLMDataModule")
        if "labels" not in data.text_task.inputs(data.context()):
            raise ValueError(f"{cls.__name__} takes a CausalLMDataModule, got a {type(data).__name__}")
        options.setdefault("end_ids", getattr(data, "end_ids", []))
        model = cls(data.vocab_size, **options)
        model._follow_targets(data)
        return model

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        at: Places | None = None,
        targets: Targets | None = None,
        **_: Any,
    ) -> Tensor:
        """The logits of the token after each place, or only ``at`` some. With ``targets``, their cross-entropy."""
        positions, mask = positions_and_mask(attention_mask, position_ids, causal=True)
        states = self._states(input_ids, positions, mask, [None] * len(self.layers))[0]
        states = states if at is None else states[at]
        if targets is None:
            return self._logits(states)
        return linear_cross_entropy(states, self.embedding.weight, None, targets)

    @torch.no_grad()
    def generate(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        """What follows prompts that are padded on the left: each row's ids up to an end token, and then -100."""
        return call_as_forward(self, "_generate", input_ids, attention_mask)

    def generate_for(self, batch: Batch) -> Tensor:
        prompts = batch.prompts or batch
        return self.generate(prompts["input_ids"], prompts["attention_mask"])

    def count_at_limit(self, batch: Batch, ids: Tensor) -> int:
        return count_unended(ids, self.hparams.end_ids, self.generation_limit)

    def logits_at(self, batch: Batch, places: Places) -> Tensor:
        return self(**batch, at=places)

    def cross_entropy_at(self, batch: Batch, places: Places, targets: Targets) -> Tensor:
        if type(self).forward is not TransformerDecoder.forward:  # a subclass's forward expects logits
            return super().cross_entropy_at(batch, places, targets)
        return self(**batch, at=places, targets=targets)

    def _generate(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        def step(tokens: Tensor, state: list[Any]) -> tuple[Tensor, list[Any]]:
            mask, *pasts = state
            count = tokens.shape[1]
            states, pasts = self._states(tokens, mask.cumsum(1)[:, -count:] - 1, up_to_itself(mask, count), pasts)
            return self._logits(states[:, -1]), [F.pad(mask, (0, 1), value=1), *pasts]

        return beam_search(
            step,
            input_ids,
            [attention_mask, *[None] * len(self.layers)],
            sharded=is_sharded(self),
            max_new_tokens=self.generation_limit,
            **{name: self.hparams[name] for name in ("end_ids", "num_beams", "length_penalty")},
        )

    def _states(self, ids: Tensor, positions: Tensor, mask: Mask, pasts: list[Any]) -> tuple[Tensor, list[Any]]:
        """``ids`` are the last of the places that ``mask`` covers, and ``pasts`` holds the others."""
        states, following = self.embedding(ids, positions), []
        for layer, past in zip(self.layers, pasts, strict=True):
            states, memory = layer(states, mask, past)
            following.append(memory)
        return self.output(self.norm(states)), following

    def _logits(self, states: Tensor) -> Tensor:
        return F.linear(states, self.embedding.weight)
