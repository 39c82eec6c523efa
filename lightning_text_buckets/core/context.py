"""What a task is given to work on one split."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from lightning_text_buckets.core.learned import Learned
from lightning_text_buckets.core.limits import Limits
from lightning_text_buckets.core.windows import Windows
from lightning_text_buckets.corpus import Block, CorpusError
from lightning_text_buckets.loading.inputs import PerToken, Tokens
from lightning_text_buckets.store.columns import TokenColumn
from lightning_text_buckets.store.ragged import Array
from lightning_text_buckets.tokens import BadRow, FieldEncoder, Tokenizer

if TYPE_CHECKING:
    from lightning_text_buckets.core.task import Task

SplitName = Literal["train", "val", "test", "predict"]


class Tokenizers(Mapping[str, Tokenizer]):
    """The tokenizer of each field."""

    def given(self, field: str) -> Any:
        """What the user passed as the field's ``tokenizer``."""
        raise NotImplementedError


@dataclass(frozen=True)
class Context:
    """All that decides how a task encodes a split, beside its own options. The cache's key covers it.

    Attributes:
        split: ``"train"``, ``"val"``, ``"test"`` or ``"predict"``.
        tokenizers: The tokenizer of each field.
        limits: The lengths that the fields may have, as in ``limits.max_length[field]``.
        learned: The ``classes``, and the ``facts`` that the task's ``learn`` returned.
    """

    task: "Task"
    split: SplitName
    tokenizers: Tokenizers
    limits: Limits
    learned: Learned

    @cached_property
    def encoders(self) -> dict[str, FieldEncoder]:
        """What truncates each field and adds its special tokens. Prediction has no target fields."""
        return {
            name: FieldEncoder(
                self.tokenizers[name],
                max_length=self.limits.max_length[name],
                target=field.target,
                start=field.start,
                end=field.end,
                truncation_side=self.limits.sides.get(name),
                reverse=bool(field.reverse),
            )
            for name, field in self.task.token_fields.items()
            if self.split != "predict" or not field.target
        }

    def tokenize(self, block: Block) -> dict[str, TokenColumn]:
        """The ids of each field of a block, from the task's ``texts``."""
        columns = {}
        for name, encoder in self.encoders.items():
            with _naming_the_row(block, name):
                columns[name] = encoder.encode(self.task.texts(block, name))
        return columns

    def tokenize_whole(self, block: Block, field: str = "text", *, offsets: bool = False) -> TokenColumn:
        """All the ids of a field, for ``windows``. ``offsets`` adds the values ``char_starts`` and ``char_ends``."""
        with _naming_the_row(block, field):
            return self.encoders[field].encode_whole(self.task.texts(block, field), offsets=offsets)

    def windows(
        self,
        whole: TokenColumn,
        block: Block,
        field: str = "text",
        breaks: Array | None = None,
        least_overlap: int = 0,
    ) -> Windows:
        """Split whole rows as the limits say. Where those say to truncate, each row has one window.

        Args:
            breaks: A mask of the tokens at which a window may begin, such as the first of each word.
            least_overlap: What the windows must share, whatever the user's ``overlap``.
        """
        limits = self.limits
        side = None if limits.splits else limits.sides.get(field) or self.tokenizers[field]._truncation_side
        with _naming_the_row(block, field):
            return Windows.cut(whole, limits.max_length[field], max(limits.overlap, least_overlap), breaks, side)

    def tokens(self, field: str) -> Tokens:
        """A field padded as its tokenizer asks. All but the first have ``<field>_mask`` for ``attention_mask``."""
        tokenizer, fields = self.tokenizers[field], self.task.token_fields
        left = tokenizer.padding_side == "left" and not fields[field].target
        if field == next(iter(fields)):
            return Tokens(field, tokenizer.pad_id, left=left)
        return Tokens(field, tokenizer.pad_id, mask=f"{field}_mask", positions=f"{field}_position_ids", left=left)

    def text_inputs(self) -> dict[str, Tokens | PerToken]:
        """The first field as ``input_ids``, with any ``token_type_ids``, and the others as ``<field>_ids``."""
        first, *others = self.encoders
        type_ids = PerToken(first, "type_ids", optional=not self.encoders[first].has_type_ids)
        further = {f"{name}_ids": self.tokens(name) for name in others}
        return {"input_ids": self.tokens(first), "token_type_ids": type_ids, **further}

    def cache_key(self) -> list[Any]:
        """Class weights are left out, since they are applied to the table, and prediction reads no classes."""
        learned, is_scored = self.learned.state(), self.split in ("val", "test")
        classes = None if self.split == "predict" else [learned["classes"], learned["numbered"]]
        fields = [[name, each.key, is_scored and each.tokenizer.decoding_key] for name, each in self.encoders.items()]
        windows = [self.limits.splits, self.limits.overlap, self.limits.overlong is None]
        return [self.split, fields, dict(self.limits.sides), windows, classes, learned["facts"]]


@contextmanager
def _naming_the_row(block: Block, field: str) -> Iterator[None]:
    try:
        yield
    except BadRow as error:
        raise CorpusError(f"{block.locate(error.row)}: in the {field}, {error}") from None
