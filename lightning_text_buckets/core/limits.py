"""Limits on the length of each field, special tokens included, and what becomes of a row over them."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

from lightning_text_buckets.common.arguments import one_of, whole_number
from lightning_text_buckets.core.field import per_field
from lightning_text_buckets.tokens.base import Side

MinLength = int | Mapping[str, int]
MaxLength = int | Literal["auto"] | Mapping[str, int | Literal["auto"] | None] | None
Overlong = Literal["split", "truncate", "drop", "error"]
TruncationSide = Side | Mapping[str, Side | None] | None
WindowUse = Literal["never", "on request", "by default", "always"]

USUAL_MAX_LENGTH = 4096


@dataclass(frozen=True)
class Limits:
    """No token is cut off unless the user chose that, by ``max_length`` or ``overlong``.

    Attributes:
        min_length, max_length, sides: By field. ``max_length`` lacks the fields that wait for ``completed``, and
            ``sides`` has those whose ``truncation_side`` was chosen.
        overlong, chosen_overlap: As the user gave them, or None.
        unset: The fields whose ``max_length`` nobody gave.
        windows, default_overlap: The task's.
    """

    min_length: Mapping[str, int]
    max_length: Mapping[str, int | None]
    overlong: Overlong | None
    sides: Mapping[str, Side]
    unset: Collection[str]
    chosen_overlap: int | None = None
    windows: WindowUse = "never"
    default_overlap: float = 0.0

    @classmethod
    def of(
        cls,
        task: Any,
        min_length: MinLength,
        max_length: MaxLength,
        overlong: Overlong | None,
        truncation_side: TruncationSide,
        overlap: int | None = None,
    ) -> "Limits":
        """From the user's arguments. The lengths and the side are for all fields of the task, or by field."""
        fields = task.token_fields
        sides: Any = per_field("truncation_side", truncation_side, fields, None)
        sides = {name: one_of("truncation_side", side, get_args(Side)) for name, side in sides.items() if side}
        shortest = per_field("min_length", min_length, fields, 0)
        shortest = {name: whole_number("min_length", length, 0) for name, length in shortest.items()}
        given: dict[str, Any] = per_field("max_length", max_length, fields, "auto")
        longest = {
            name: None if length is None else whole_number("max_length", length, max(shortest[name], 1))
            for name, length in given.items()
            if length != "auto"
        }
        overlong = None if overlong is None else one_of("overlong", overlong, get_args(Overlong))
        overlap = None if overlap is None else whole_number("overlap", overlap, 0)
        unset = [name for name in fields if name not in longest]
        limits = cls(shortest, longest, overlong, sides, unset, overlap, task.windows, task.default_overlap)
        if task.windows == "never" and (overlong == "split" or overlap):
            raise ValueError(
                f"{type(task).__name__} cannot split a row into windows, so it takes neither overlong='split' nor "
                "overlap. Raise max_length, or pass overlong='truncate' or 'drop'"
            )
        if overlap and not limits.splits:
            raise ValueError("overlap is what windows have in common, so it needs overlong='split'")
        return limits._checked()

    def completed(self, own_limit: Callable[[str], int | None], budgets: Mapping[str, int]) -> "Limits":
        """With a ``max_length`` for every field: its tokenizer's own, within the longest row that its budget holds."""

        def limit(name: str) -> int:
            own = own_limit(name) or USUAL_MAX_LENGTH
            return min(own, USUAL_MAX_LENGTH if self.splits else own, budgets.get(name, own))

        known = self.max_length
        longest = {name: known[name] if name in known else limit(name) for name in self.min_length}
        return replace(self, max_length=longest)._checked()

    @property
    def splits(self) -> bool:
        """Whether a long row becomes windows."""
        if self.windows in ("never", "always"):
            return self.windows == "always"
        return self.overlong == "split" or (self.overlong is None and self.windows == "by default")

    @property
    def overlap(self) -> int:
        """The tokens that one window shares with the next."""
        if self.chosen_overlap is not None or not self.splits:
            return (self.chosen_overlap or 0) * self.splits
        return int(self.default_overlap * min(filter(None, self.max_length.values()), default=0))

    def may_cut(self, field: str) -> bool:
        """Whether the user chose that a field may lose tokens."""
        return self.overlong in ("truncate", "drop") or (self.overlong != "error" and field not in self.unset)

    def settings(self) -> dict[str, object]:
        """What decides the rows of training, in one spelling."""
        lengths = {"min_length": self.min_length, "max_length": self.max_length, "overlap": self.overlap}
        overlong = self.overlong or ("split" if self.splits else "truncate")
        return lengths | {"overlong": overlong, "truncation_side": self.sides or None}

    def arguments(self) -> dict[str, Any]:
        """What a DataModule takes to cut rows in this way."""
        longest = {name: "auto" if name in self.unset else length for name, length in self.max_length.items()}
        chosen = {"overlong": self.overlong, "overlap": self.chosen_overlap, "truncation_side": self.sides or None}
        return {"max_length": longest, **chosen}

    def state(self) -> dict[str, Any]:
        windows = {"overlong": self.overlong, "overlap": self.chosen_overlap}
        return {"max_length": self.max_length, "unset": self.unset, "truncation_side": self.sides, **windows}

    def inherit(self, state: Mapping[str, Any]) -> "Limits":
        """With a checkpoint's choice wherever the user made none."""
        kept = {name: state["max_length"][name] for name in self.unset if name in state["max_length"]}
        longest = {**self.max_length, **kept}
        overlong = None if state["overlong"] == "split" and self.windows == "never" else state["overlong"]
        fits = all(length is None or length > (state["overlap"] or 0) for length in longest.values())
        return replace(
            self,
            max_length=longest,
            unset=[name for name in self.unset if name not in kept or name in state["unset"]],
            sides={**state["truncation_side"], **self.sides},
            overlong=self.overlong or overlong,
            chosen_overlap=state["overlap"] if self.chosen_overlap is None and fits else self.chosen_overlap,
        )

    def _checked(self) -> "Limits":
        for length in filter(None, self.max_length.values()):
            if self.overlap >= length:
                raise ValueError(f"overlap must be less than max_length, which is {length}, got {self.overlap}")
        return self
