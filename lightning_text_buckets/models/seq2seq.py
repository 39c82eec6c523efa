"""The reference model for ``Seq2SeqDataModule``."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from typing_extensions import Self

from lightning_text_buckets.datamodules.seq2seq import Seq2SeqDataModule
from lightning_text_buckets.loading.batch import IGNORED_LABEL, Batch
from lightning_text_buckets.models.base import ReferenceModel
from lightning_text_buckets.models.layers import DecoderLayer, Embedding, Encoder, attend
from lightning_text_buckets.models.metrics import check_bleu_tokenizer, token_loss
from lightning_text_buckets.models.sharding import call_as_forward, is_sharded, on_all_ranks


class TransformerSeq2Seq(ReferenceModel):
    """A Transformer encoder-decoder with greedy decoding, and a pointer that lets it copy from the source.

    Validation and test log ``loss`` per token and, where the Trainer has the DataModule to decode with, ``bleu``.

    Args:
        vocab_size: That of the target.
        start_id, eos_id: The decoder's first input, and the token at which it stops.
        source_vocab_size: None where the source has the target's vocabulary; the two then share their vectors.
        max_new_tokens: The most tokens to generate for a row.
        bleu_tokenizer: How sacreBLEU finds words, such as ``"zh"`` or ``"char"``. By default, as ``"13a"`` does.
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
        max_new_tokens: int = 200,
        bleu_tokenizer: str | None = None,
        lr: float = 3e-3,
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__()
        check_bleu_tokenizer(bleu_tokenizer)
        self.save_hyperparameters()
        self.encoder = Encoder(source_vocab_size or vocab_size, width, layers, heads, dropout)
        self.embedding = Embedding(vocab_size, width, dropout) if source_vocab_size else self.encoder.embedding
        self.layers: Any = nn.ModuleList(DecoderLayer(width, heads, dropout) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.pointer = nn.Linear(width, width)

    @classmethod
    def from_data(cls, data: Seq2SeqDataModule, **options: Any) -> Self:
        """A model with the vocabulary sizes and the special tokens of ``data``."""
        if not isinstance(data, Seq2SeqDataModule):
            raise ValueError(f"{cls.__name__} takes a Seq2SeqDataModule, got a {type(data).__name__}")
        source, target = data.tokenizers["source"], data.tokenizers["target"]
        found: dict[str, Any] = {
            "start_id": data.pad_id if data.decoder_start_id is None else data.decoder_start_id,
            "eos_id": target.eos_id,
            "source_vocab_size": None if source.fingerprint == target.fingerprint else source.vocab_size,
        } | options
        if found["eos_id"] is None:
            raise ValueError("the target's tokenizer has no EOS; pass eos_id=, the token that ends each target")
        return cls(data.vocab_size, **found)

    def forward(self, input_ids: Tensor, attention_mask: Tensor, labels: Tensor, **_: Tensor) -> Tensor:
        """For each label, the vector that is compared with the target's tokens: ``[rows, positions, width]``."""
        source, source_tokens = self._encode(input_ids, attention_mask)
        previous = F.pad(labels[:, :-1].clamp(min=0), (1, 0), value=self.hparams.start_id)
        states = self.embedding(previous, torch.arange(previous.shape[1], device=previous.device))
        for layer in self.layers:
            states = layer(states, source, attention_mask, None)[0]
        return self._output(states, source_tokens, attention_mask)

    @torch.no_grad()
    def generate(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        """Decode greedily. Each row has its ids up to EOS, and then -100. All ranks of a sharded model must call it."""
        return call_as_forward(self, "_generate", input_ids, attention_mask)

    def summed_loss(self, batch: Batch) -> Tensor:
        scored = (batch["labels"] != IGNORED_LABEL) & batch.row_mask[:, None]
        return token_loss(call_as_forward(self, "_logits", self(**batch)[scored]), batch["labels"][scored])

    def predict_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        return self.generate(batch["input_ids"], batch["attention_mask"])[: batch.num_rows]

    def _generate(self, input_ids: Tensor, mask: Tensor) -> Tensor:
        rows, device, sharded = len(input_ids), input_ids.device, is_sharded(self)
        output = torch.full((rows, self.hparams.max_new_tokens), IGNORED_LABEL, device=device)
        unfinished = torch.arange(rows, device=device)
        tokens = torch.full_like(unfinished, self.hparams.start_id)
        source, source_tokens = self._encode(input_ids, mask)
        pasts: list[Any] = [None] * len(self.layers)
        width, finished = 0, False
        for position in range(output.shape[1]):
            states = self.embedding(tokens[:, None], torch.tensor([position], device=device))
            for index, layer in enumerate(self.layers):
                states, pasts[index] = layer(states, source, mask, pasts[index])
            tokens = F.linear(self._output(states, source_tokens, mask)[:, 0], self.embedding.weight).argmax(1)
            if not finished:
                output[unfinished, position], width = tokens, position + 1
                going = tokens != self.hparams.eos_id
                finished = not going.any()
                if not finished and not going.all():  # finished rows leave, so that one long row costs little
                    unfinished, tokens, mask = unfinished[going], tokens[going], mask[going]
                    source_tokens, pasts = source_tokens[going], [[part[going] for part in past] for past in pasts]
            # A rank that has finished goes on while others need its share of the parameters.
            if on_all_ranks(finished, device) if sharded else finished:
                break
        return output[:, :width]

    def _encode(self, input_ids: Tensor, attention_mask: Tensor) -> tuple[Tensor, Tensor]:
        """The source, as the decoder's layers take it and as the pointer attends to it."""
        states = self.encoder(input_ids, attention_mask)
        return states, torch.cat([states, self.encoder.embedding.vectors(input_ids)], dim=-1)

    def _output(self, states: Tensor, tokens: Tensor, mask: Tensor) -> Tensor:
        """Add the vectors of the source tokens pointed at, so that a rare name can be copied."""
        states = self.norm(states)
        return states + attend(self.pointer(states), tokens, mask, heads=1)

    def _logits(self, states: Tensor) -> Tensor:
        return F.linear(states, self.embedding.weight)
