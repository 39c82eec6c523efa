"""A plain pre-norm Transformer. Torch's own layers have no key-value cache."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_text_buckets.models.row_attention import RowGroups, WithinRows

Mask = Tensor | WithinRows


class Embedding(nn.Module):
    """Token vectors plus sinusoids, which put no limit on the length."""

    def __init__(self, vocab_size: int, width: int, dropout: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(vocab_size, width) * width**-0.5)
        self.dropout = nn.Dropout(dropout)

    def forward(self, ids: Tensor, positions: Tensor) -> Tensor:
        width = self.weight.shape[1]
        exact = torch.promote_types(self.weight.dtype, torch.float32)  # bfloat16 counts only to 256
        angles = positions[..., None] * 10_000 ** (-torch.arange(0, width, 2, dtype=exact, device=ids.device) / width)
        waves = torch.cat([angles.sin(), angles.cos()], dim=-1)[..., :width]
        return self.dropout(self.vectors(ids) + waves.to(self.weight))

    def vectors(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.weight) * self.weight.shape[1] ** 0.5


def positions_and_mask(
    attention_mask: Tensor | None, position_ids: Tensor | None, *, causal: bool = False
) -> tuple[Tensor, Mask]:
    """From the mask of a padded batch, the positions of a packed one, or both where rows share prefixes."""
    if attention_mask is not None and attention_mask.ndim == 4 and position_ids is not None:
        return position_ids, (attention_mask == 0).tril() if causal else attention_mask == 0
    if attention_mask is not None:
        mask = up_to_itself(attention_mask, attention_mask.shape[1]) if causal else attention_mask
        return attention_mask.cumsum(1) - 1, mask  # so padding on either side changes nothing
    if position_ids is None:
        raise ValueError("The model needs attention_mask or, for a packed batch, position_ids")
    return position_ids, WithinRows(position_ids, position_ids, causal=causal)


def up_to_itself(attention_mask: Tensor, queries: int) -> Tensor:
    """Which real keys each of the last places sees in a decoder."""
    return attention_mask.bool()[:, None, None].expand(-1, -1, queries, -1).tril(attention_mask.shape[1] - queries)


def attend(queries: Tensor, memory: Tensor, mask: Mask | None, heads: int, causal: bool = False) -> Tensor:
    """Attend to a memory: keys and values in one tensor, ``[rows, positions, 2 * width]``.

    ``mask`` says which keys are real or, as ``[rows, 1, queries, keys]``, which of them each query sees. Packed
    rows bring ``WithinRows`` in its place.
    """
    form = mask.form() if isinstance(mask, WithinRows) else mask
    if isinstance(form, RowGroups):
        return form.attend(queries, memory, partial(attend, heads=heads))
    parts = queries, *memory.chunk(2, dim=-1)
    queries, keys, values = (part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in parts)
    visible = form if form is None or form.ndim == 4 else form.bool()[:, None, None]
    return F.scaled_dot_product_attention(queries, keys, values, visible, is_causal=causal).transpose(1, 2).flatten(2)


class Attention(nn.Module):
    """``remember`` turns states into the memory that ``forward`` attends to, which a decoder can keep."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        if heads < 1 or width % heads:
            raise ValueError(f"width must be a multiple of heads, got width={width}, heads={heads}")
        self.heads = heads
        self.query = nn.Linear(width, width)
        self.remember = nn.Linear(width, 2 * width)
        self.output = nn.Linear(width, width)

    def forward(self, states: Tensor, memory: Tensor, mask: Mask | None = None, causal: bool = False) -> Tensor:
        return self.output(attend(self.query(states), memory, mask, self.heads, causal))


class EncoderLayer(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.attention = Attention(width, heads)
        self.feed_forward = _feed_forward(width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, states: Tensor, mask: Mask) -> Tensor:
        normed = self.norm(states)
        states = states + self.dropout(self.attention(normed, self.attention.remember(normed), mask))
        return states + self.dropout(self.feed_forward(states))


class CausalLayer(EncoderLayer):
    def forward(self, states: Tensor, mask: Mask, past: Tensor | None = None) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """Take the positions that follow ``past``. Return the states, and the next ``past``."""
        normed = self.norm(states)
        memory = self.attention.remember(normed)
        memory = memory if past is None else torch.cat([past, memory], dim=1)
        states = states + self.dropout(self.attention(normed, memory, mask))
        return states + self.dropout(self.feed_forward(states)), memory


class DecoderLayer(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.norm, self.source_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention, self.source_attention = Attention(width, heads), Attention(width, heads)
        self.feed_forward = _feed_forward(width)
        self.dropout = nn.Dropout(dropout)

    def forward(
        self, states: Tensor, source: Tensor, mask: Mask, past: list[Tensor] | None, own_mask: Mask | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        """Take a target from its start, or one position after ``past``. Return the states, and the next ``past``."""
        normed = self.norm(states)
        memory = self.attention.remember(normed)
        if past is None:
            source_memory = self.source_attention.remember(source)
        else:
            memory, source_memory = torch.cat([past[0], memory], dim=1), past[1]
        states = states + self.dropout(self.attention(normed, memory, own_mask, past is None and own_mask is None))
        states = states + self.dropout(self.source_attention(self.source_norm(states), source_memory, mask))
        return states + self.dropout(self.feed_forward(states)), [memory, source_memory]


class Encoder(nn.Module):
    def __init__(self, vocab_size: int, width: int, layers: int, heads: int, dropout: float) -> None:
        super().__init__()
        check_sizes(width, layers)
        self.embedding = Embedding(vocab_size, width, dropout)
        self.layers = nn.ModuleList(EncoderLayer(width, heads, dropout) for _ in range(layers))
        self.norm = nn.LayerNorm(width)

    def forward(self, ids: Tensor, mask: Tensor | None, position_ids: Tensor | None = None) -> Tensor:
        positions, visible = positions_and_mask(mask, position_ids)
        states = self.embedding(ids, positions)
        for layer in self.layers:
            states = layer(states, visible)
        return self.norm(states)


def check_sizes(width: int, layers: int) -> None:
    if width < 1 or layers < 1:
        raise ValueError(f"width and layers must be at least 1, got width={width}, layers={layers}")


def _feed_forward(width: int) -> nn.Module:
    return nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width))
