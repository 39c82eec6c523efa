"""The reference model for ``Seq2SeqDataModule``."""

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
from lightning_text_buckets.models.layers import DecoderLayer, Embedding, Encoder, Mask, attend
from lightning_text_buckets.models.optimization import Factory
from lightning_text_buckets.models.row_attention import WithinRows
from lightning_text_buckets.models.search import beam_search, check_search, count_unended
from lightning_text_buckets.models.sharding import call_as_forward, is_sharded
from lightning_text_buckets.tasks.seq2seq.metrics import TEXT_METRICS


class TransformerSeq2Seq(TextModel):
    """A Transformer encoder-decoder with a pointer that lets it copy from the source.

    Validation and test log ``loss`` per token and, where the Trainer has the DataModule to decode with, ``bleu``,
    ``chrf``, ``rouge1``, ``rouge2``, ``rougeL`` and ``rows_at_limit``.

    Args:
        vocab_size: That of the target.
        start_id, eos_id: The decoder's first input, and the token at which it stops.
        source_vocab_size: None where the source has the target's vocabulary; the two then share their vectors.
        max_new_tokens: The most tokens to generate for a row. By default it follows the longest target.
        num_beams: The hypotheses kept for each row. One is greedy decoding.
        length_penalty: A hypothesis ranks by its log-probability over its length to this power.
        text_metrics: Which of ``"bleu"``, ``"chrf"`` and ``"rouge"`` to log. With none, evaluation generates nothing.
        bleu_tokenizer: How sacreBLEU finds words, such as ``"ja-mecab"``. By default it fits each row's script.
    """

    def __init__(
        self,
        vocab_size: int,
        *,
        start_id: int,
        eos_id: int,
        source_vocab_size: int | None = None,
        width: int = 128,
        layers: int = 1,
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
        objective = {"name": "seq2seq", "text_metrics": text_metrics, "bleu_tokenizer": bleu_tokenizer}
        super().__init__(None, objective, label_smoothing, optimizer, scheduler, lr, weight_decay)
        check_search(max_new_tokens, num_beams, length_penalty)
        self.save_hyperparameters()
        self.encoder = Encoder(source_vocab_size or vocab_size, width, layers, heads, dropout)
        self.embedding = Embedding(vocab_size, width, dropout) if source_vocab_size else self.encoder.embedding
        self.layers: Any = nn.ModuleList(DecoderLayer(width, heads, dropout) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.pointer = nn.Linear(width, width)

    @classmethod
    def from_data(cls, data: TextDataModule, **options: Any) -> Self:
        """A model with the vocabulary sizes and the special tokens of ``data``."""
        cls._objective_of(data, "target token", "a Seq2SeqDataModule")
        start_id = getattr(data, "decoder_start_id", None)
        source, target = data.tokenizers["source"], data.tokenizers["target"]
        found: dict[str, Any] = {
            "start_id": data.pad_id if start_id is None else start_id,
            "eos_id": target.eos_id,
            "source_vocab_size": None if source.fingerprint == target.fingerprint else source.vocab_size,
        } | options
        if found["eos_id"] is None:
            raise ValueError("the target's tokenizer has no EOS; pass eos_id=, the token that ends each target")
        model = cls(data.vocab_size, **found)
        model._follow_targets(data)
        return model

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        position_ids: Tensor | None = None,
        decoder_position_ids: Tensor | None = None,
        **_: Any,
    ) -> Tensor:
        """For each label, the vector that is compared with the target's tokens: ``[rows, positions, width]``."""
        if labels is None:
            raise ValueError("forward needs labels; without them, call generate")
        source, source_tokens = self._encode(input_ids, attention_mask, position_ids)
        mask: Mask
        if attention_mask is not None:
            mask, own_mask, positions = attention_mask, None, torch.arange(labels.shape[1], device=labels.device)
        else:
            assert position_ids is not None
            assert decoder_position_ids is not None
            positions = decoder_position_ids
            mask, own_mask = WithinRows(positions, position_ids), WithinRows(positions, positions, causal=True)
        previous = labels.roll(1, 1).clamp(min=0).masked_fill(positions == 0, self.hparams.start_id)
        states = self.embedding(previous, positions)
        for layer in self.layers:
            states = layer(states, source, mask, None, own_mask)[0]
        return self._output(states, source_tokens, mask)

    @torch.no_grad()
    def generate(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        """Each row's ids up to EOS, and then -100. All ranks of a sharded model must call it."""
        return call_as_forward(self, "_generate", input_ids, attention_mask)

    def generate_for(self, batch: Batch) -> Tensor:
        return self.generate(batch["input_ids"], batch["attention_mask"])

    def count_at_limit(self, batch: Batch, ids: Tensor) -> int:
        return count_unended(ids, [self.hparams.eos_id], self.generation_limit)

    def logits_for(self, batch: Batch) -> Tensor:
        return call_as_forward(self, "_logits", self(**batch))

    def logits_at(self, batch: Batch, places: Places) -> Tensor:
        return call_as_forward(self, "_logits", self(**batch)[places])

    def cross_entropy_at(self, batch: Batch, places: Places, targets: Targets) -> Tensor:
        return call_as_forward(self, "_cross_entropy", self(**batch)[places], targets)

    def _generate(self, input_ids: Tensor, mask: Tensor) -> Tensor:
        source, source_tokens = self._encode(input_ids, mask)

        def step(tokens: Tensor, state: list[Any]) -> tuple[Tensor, list[Any]]:
            positions, mask, pointed_at, *pasts = state
            states = self.embedding(tokens, positions)
            for index, layer in enumerate(self.layers):
                states, pasts[index] = layer(states, source, mask, pasts[index])
            logits = F.linear(self._output(states, pointed_at, mask)[:, 0], self.embedding.weight)
            return logits, [positions + 1, mask, pointed_at, *pasts]

        positions = input_ids.new_zeros(len(input_ids), 1)
        return beam_search(
            step,
            positions + self.hparams.start_id,
            [positions, mask, source_tokens, *[None] * len(self.layers)],
            end_ids=[self.hparams.eos_id],
            sharded=is_sharded(self),
            max_new_tokens=self.generation_limit,
            **{name: self.hparams[name] for name in ("num_beams", "length_penalty")},
        )

    def _encode(self, ids: Tensor, mask: Tensor | None, position_ids: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The source, as the decoder's layers take it and as the pointer attends to it."""
        states = self.encoder(ids, mask, position_ids)
        return states, torch.cat([states, self.encoder.embedding.vectors(ids)], dim=-1)

    def _output(self, states: Tensor, tokens: Tensor, mask: Mask) -> Tensor:
        """Add the vectors of the source tokens pointed at, so that a rare name can be copied."""
        states = self.norm(states)
        return states + attend(self.pointer(states), tokens, mask, heads=1)

    def _cross_entropy(self, states: Tensor, targets: Targets) -> Tensor:
        return linear_cross_entropy(states, self.embedding.weight, None, targets)

    def _logits(self, states: Tensor) -> Tensor:
        return F.linear(states, self.embedding.weight)
