"""What an embedding model learns: to put an anchor nearer to its positive than to any other candidate."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_text_buckets.common.arguments import flag, one_of
from lightning_text_buckets.common.plain import plain
from lightning_text_buckets.core.objective import Network, Objective, ReadJson, Results
from lightning_text_buckets.loading.batch import Batch, widened
from lightning_text_buckets.loading.host import on_host
from lightning_text_buckets.store.ragged import Array, Ragged
from lightning_text_buckets.tasks.embedding import folder as files
from lightning_text_buckets.tasks.embedding.contrast import Encoded, contrastive_loss
from lightning_text_buckets.tasks.embedding.metrics import retrieval_metrics
from lightning_text_buckets.tasks.embedding.pooling import POOLINGS, pooled

_ARGUMENTS = {"query": "anchor", "document": "positive"}


@dataclass(frozen=True)
class Contrastive(Objective):
    """Cross-entropy over cosines. It logs ``recall_at_1``, ``recall_at_5``, ``recall_at_10`` and ``mrr``.

    The network gives a state for each token, or a vector for each text.

    Args:
        scale: What the cosines are multiplied by: one over the temperature.
        pooling: One of sentence-transformers' modes, or several. By default the model's own, or else ``"mean"``.
        normalize: Whether predictions have length 1. By default they have if the model's own have.
        prompts: The model's own, by name.
        templates: The fixed texts of the data's templates, for the ``"query"`` and the ``"document"``.
    """

    name = "embedding"
    label_keys = ()
    learned = ("pooling", "normalize", "prompts", "templates")
    own_files = (files.MODULES, files.POOLING_FOLDER, files.SETTINGS, files.ENCODER_SETTINGS)
    can_be_sharded = False

    scale: float = 20.0
    pooling: str | Sequence[str] | None = None
    normalize: bool | None = None
    prompts: Mapping[str, str] | None = None
    templates: Mapping[str, Sequence[str]] | None = None

    def __post_init__(self) -> None:
        vars(self).update({name: plain(getattr(self, name)) for name in self.learned})
        if isinstance(self.scale, bool) or not (isinstance(self.scale, int | float) and 0 < self.scale < np.inf):
            raise ValueError(f"scale must be a number above 0, got {self.scale!r}")
        for mode in self._modes:
            one_of("pooling", mode, tuple(POOLINGS))
        if self.normalize is not None:
            flag("normalize", self.normalize)
        if self.prompts and self.templates is not None:
            _refuse_unused_prompts(self.prompts, self.templates)

    def logits(self, output: Any) -> Tensor:
        return output.last_hidden_state

    def loss(self, net: Network, batch: Batch) -> Tensor:
        """In training every rank must call this, also with a batch that is all filler."""
        losses = contrastive_loss(self._encoded(net, batch), self.scale, gather=batch.split == "train")
        return F.pad(losses, (0, len(batch.row_mask) - len(losses)))

    def predict(self, net: Network, batch: Batch) -> Tensor:
        vectors = self._embed(net, batch)
        return F.normalize(vectors) if self.normalize else vectors

    def evaluate(self, net: Network, batch: Batch) -> tuple[Tensor, list[Encoded], Tensor]:
        """A row's loss waits for ``metrics``, where its negatives are the whole split and not whatever it came with."""
        anchors, candidates, *keys = self._encoded(net, batch)
        encoded = Encoded(anchors.cpu(), candidates.cpu(), *keys)
        return torch.zeros_like(batch.weights), [encoded], batch.weights[: batch.num_rows]

    def metrics(self, results: Results) -> dict[str, Any]:
        return retrieval_metrics(results.predictions, results.references, self.scale)

    def for_pretrained(self, read: ReadJson, config: Any) -> Objective:
        found = files.read_options(read, config)
        return replace(self, **{name: each for name, each in found.items() if getattr(self, name) is None})

    def export(self, net: Any, tokenizer: Any, folder: Path) -> None:
        """A template that only puts text before its column becomes a prompt."""
        super().export(net, tokenizer, folder)
        trained = {role: fixed[0] if fixed[1:] == [""] else "" for role, fixed in (self.templates or {}).items()}
        prompts = {**(self.prompts or {}), **trained}
        files.write(folder, net.config.hidden_size, self._modes, prompts, normalize=bool(self.normalize))

    @classmethod
    def fits_config(cls, config: Any) -> bool:
        return False  # a bare encoder may never have been trained to give vectors

    @classmethod
    def fits_files(cls, read: ReadJson) -> bool:
        return "Pooling" in files.module_names(read)

    @property
    def _modes(self) -> list[str]:
        return self.pooling if isinstance(self.pooling, list) and self.pooling else [str(self.pooling or "mean")]

    def _embed(self, net: Network, batch: Batch) -> Tensor:
        """A vector for each row of a batch of one field."""
        states, (lengths,) = widened(net.logits_for(batch)), batch.lengths.values()
        return states if states.ndim == 2 else pooled(batch.unpack(states), lengths, self._modes)

    def _encoded(self, net: Network, batch: Batch) -> Encoded:
        """The real rows. Where there are none, one of filler is encoded, so that every weight has a gradient."""
        keys, rows = on_host(batch.side["text_keys"])[: batch.num_rows or 1].T, batch.num_rows
        ids, lengths = [], []
        for (padded, mask), is_there in zip(_columns(batch), keys != 0, strict=False):
            is_real = mask[is_there.nonzero()] != 0
            ids.append(padded[is_there.nonzero()][is_real])
            lengths.append(is_real.sum(1))
        texts = Ragged(np.concatenate(ids), np.concatenate(lengths))
        vectors = F.normalize(batch.side["encoding"].vectors(texts, partial(self._embed, net), batch))
        keys, end = keys[keys != 0], len(vectors) if rows else 0
        return Encoded(vectors[:rows], vectors[rows:end], keys[:rows], keys[rows:end])


def _columns(batch: Batch) -> Iterator[tuple[Array, Array]]:
    """The ids and the mask of the texts that each column of ``text_keys`` stands for."""
    yield on_host(batch["input_ids"]), on_host(batch["attention_mask"])
    yield on_host(batch["positive_ids"]), on_host(batch["positive_mask"])
    if others := batch.side.get("other_negatives"):
        yield on_host(batch["negative_ids"]), on_host(batch["negative_mask"])
        yield from zip(*(on_host(others[key]).swapaxes(0, 1) for key in ("input_ids", "attention_mask")), strict=True)


def _refuse_unused_prompts(prompts: Mapping[str, str], templates: Mapping[str, Any]) -> None:
    unused = {name: prompts[role] for role, name in _ARGUMENTS.items() if prompts.get(role) and role not in templates}
    if unused:
        escaped = {name: prompt.replace("{", "{{").replace("}", "}}") for name, prompt in unused.items()}
        arguments = " and ".join(f"{name}=Template({f'{prompt}{{{name}}}'!r:.300})" for name, prompt in escaped.items())
        raise ValueError(
            f"The model puts a prompt before its texts, and the data does not. Give the DataModule {arguments}, with "
            "your own columns in the braces. A Template of a column alone leaves the prompt out."
        )
