"""The DataModule for training and using text embeddings."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from typing_extensions import Unpack

from lightning_text_buckets.batching import MaxTokens, Packed
from lightning_text_buckets.batching.no_repeats import NoRepeats
from lightning_text_buckets.common.arguments import whole_number
from lightning_text_buckets.core.context import SplitName
from lightning_text_buckets.core.field import TextColumn
from lightning_text_buckets.datamodules.base import TextDataModule
from lightning_text_buckets.datamodules.options import SharedOptions, shows_shared_options
from lightning_text_buckets.loading.feed import Feed
from lightning_text_buckets.tasks.embedding.task import SIDES, EmbeddingTask


class EmbeddingDataModule(TextDataModule):
    """Pairs of texts whose vectors should be near, such as questions and their passages.

    Example::

        data = EmbeddingDataModule("pairs.jsonl", anchor="question", positive="passage", tokenizer=name)

    The rows of a step, on all ranks, are each other's negatives. So they are drawn at random, with no text twice, and
    ``batching`` says only how their texts are encoded: in which parts, and with how many tokens held at once. A batch
    has the anchors as ``input_ids``, then ``positive_ids`` and any ``negative_ids``, each with its mask. The fields are
    ``anchor``, ``positive`` and ``negative``.

    Args:
        train, val, test, predict: A path, URL or glob; a ``CorpusFile``; or rows in memory. ``train`` may be a ``Mix``,
            ``val`` and ``test`` ``NamedSets``.
        anchor, positive: Their columns: names, positions from 0, or a ``Template``. A list of positives gives a pair
            for each.
        negatives: One column of hard negatives or several, each with a text or a list. By default ``negative``,
            ``negatives``, ``negative_1`` and so on, where the first rows have them. They get the positives' template.
        batch_size: The pairs that each rank has in a step.
        embed: What the rows to predict for are, and so which column and ``Template`` they have.

    The other arguments are those of every DataModule, and ``help()`` describes them under ``__init__``.
    """

    @shows_shared_options
    def __init__(
        self,
        train: Any = None,
        val: Any = None,
        test: Any = None,
        predict: Any = None,
        *,
        anchor: TextColumn = "anchor",
        positive: TextColumn = "positive",
        negatives: TextColumn | Sequence[TextColumn] | None = None,
        batch_size: int = 32,
        embed: Literal["anchor", "positive"] = "anchor",
        **shared: Unpack[SharedOptions],
    ) -> None:
        parts = MaxTokens() if shared.get("batching") is None else shared["batching"]
        if not isinstance(parts, MaxTokens | Packed):
            raise ValueError(
                f"batching must be MaxTokens or Packed, got {parts!r:.80}. It says only how the texts of a step are "
                "encoded. For the number of rows, give the DataModule batch_size=."
            )
        if isinstance(parts, Packed) and parts.share_prefixes:
            raise ValueError("Embeddings cannot share prefixes, since a token's state may depend on those after it")
        if isinstance(by_field := shared.get("tokenizer"), Mapping) and len(set(map(id, by_field.values()))) > 1:
            raise ValueError("One network encodes all the texts, so tokenizer must be one for all fields")
        if isinstance(parts, MaxTokens) and (parts.field is not None or parts.per_field or parts.sort_by is not None):
            raise ValueError("The texts of all fields are encoded together, so batching may not name a field")
        steps = NoRepeats(whole_number("batch_size", batch_size), shuffle=parts.shuffle, drop_last=parts.drop_last)
        scored = parts if shared.get("eval_batching") is None else shared["eval_batching"]
        shared |= {"batching": steps, "eval_batching": scored.padded() if isinstance(scored, Packed) else scored}
        if not isinstance(shortest := shared.get("min_length", 0), Mapping):  # a row may have no negative
            shared["min_length"] = dict.fromkeys(SIDES, shortest)
        task = EmbeddingTask(anchor, positive, negatives, embed=embed, parts=parts)
        super().__init__(task, train, val, test, predict, **shared)
        self._rows_per_rank = steps.batch_size

    def _make_feeds(self, name: SplitName) -> list[Feed]:
        is_alone = self._running_trainer() is not None and self._rows_per_rank * self._run.world_size == 1
        if name == "train" and is_alone and not self.text_task.negatives:
            raise ValueError(
                "batch_size=1 leaves an anchor no negative, so nothing would be learned. Raise it, and save memory "
                "with a smaller budget, as in batching=MaxTokens(2048)."
            )
        return super()._make_feeds(name)
