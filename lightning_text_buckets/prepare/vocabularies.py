"""Each field's tokenizer: loaded, trained on the training split, or restored from a checkpoint."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lightning_text_buckets.store.cache import Cache
from lightning_text_buckets.tokens import Tokenizer, Trainable, resolve_tokenizer, restore_tokenizer


@dataclass(eq=False)
class _Group:
    """Fields that were given one object, and so share a vocabulary."""

    spec: Any
    fields: list[str]
    tokenizer: Tokenizer | None = None

    @property
    def name(self) -> str | None:
        return os.fspath(self.spec) if isinstance(self.spec, str | os.PathLike) else None


class FieldTokenizers(Mapping[str, Tokenizer]):
    """The tokenizer of each field, made ready when it is first asked for."""

    def __init__(
        self, specs: Mapping[str, Any], cache: Cache, train: Callable[[Trainable, Sequence[str]], Tokenizer]
    ) -> None:
        """``specs`` has what the user gave for each field, and ``train`` fits a vocabulary to some fields."""
        groups: dict[int, _Group] = {}
        self._group_of = {}
        for name, spec in specs.items():
            if spec is None:
                raise ValueError(f"tokenizer is a mapping by field, and has none for {name!r}")
            self._group_of[name] = group = groups.setdefault(id(spec), _Group(spec, []))
            group.fields.append(name)
        self._cache = cache
        self._train = train

    def __getitem__(self, field: str) -> Tokenizer:
        group = self._group_of[field]
        if group.tokenizer is None:
            found = resolve_tokenizer(group.spec, self._cache)
            group.tokenizer = self._train(found, group.fields) if isinstance(found, Trainable) else found
        return group.tokenizer

    def __iter__(self) -> Iterator[str]:
        return iter(self._group_of)

    def __len__(self) -> int:
        return len(self._group_of)

    def given(self, field: str) -> Any:
        return self._group_of[field].spec

    def state(self) -> list[dict[str, Any]]:
        fields_of: dict[_Group, list[str]] = {}
        for field, group in self._group_of.items():
            fields_of.setdefault(group, []).append(field)
        return [
            {
                "fields": fields,
                "name": group.name,
                "fingerprint": self[fields[0]].fingerprint,
                "state": self[fields[0]].state(),
            }
            for group, fields in fields_of.items()
        ]

    def load_state(self, state: Sequence[Mapping[str, Any]]) -> None:
        """Take a checkpoint's tokenizers wherever these would be trained, or loaded by the same name.

        A tokenizer that was given ready stays, so that a caller can tell that it differs.
        """
        for saved in state:
            fields = [name for name in saved["fields"] if name in self._group_of]
            if fields and (restored := self._restore(self._group_of[fields[0]], saved)):
                # The checkpoint's grouping wins too: it may hold separate vocabularies where the default is one.
                spec = self._group_of[fields[0]].spec
                self._group_of |= dict.fromkeys(fields, _Group(spec, fields, restored))

    def _restore(self, group: _Group, saved: Mapping[str, Any]) -> Tokenizer | None:
        if group.name is not None:
            return restore_tokenizer(saved["state"]) if group.name == saved["name"] else None
        given = resolve_tokenizer(group.spec, self._cache)
        return restore_tokenizer(saved["state"], like=given) if isinstance(given, Trainable) else None
