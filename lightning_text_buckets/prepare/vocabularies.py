"""Each field's tokenizer: loaded, trained on the training split, or restored from a checkpoint."""

import inspect
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from lightning_text_buckets.common.plain import digest
from lightning_text_buckets.core.context import Tokenizers
from lightning_text_buckets.core.field import Field, per_field
from lightning_text_buckets.prepare.splits import Split
from lightning_text_buckets.store.cache import Cache
from lightning_text_buckets.tokens import Tokenizer, Trainable, WordVocab, resolve_tokenizer, restore_tokenizer
from lightning_text_buckets.tokens.functions import digest_tokens
from lightning_text_buckets.tokens.huggingface import HuggingFace

Saved = Mapping[str, Any]


@dataclass(eq=False)
class _Group:
    """Fields that were given one object, and so share a vocabulary."""

    spec: Any
    fields: list[str]
    cache: Cache
    tokenizer: Tokenizer | None = None

    @property
    def name(self) -> str | None:
        return os.fspath(self.spec) if isinstance(self.spec, str | os.PathLike) else None

    @cached_property
    def resolved(self) -> Tokenizer | Trainable:
        return resolve_tokenizer(self.spec, self.cache)

    @property
    def recipe(self) -> str | None:
        return self.spec.fingerprint if isinstance(self.spec, Trainable) else None


def tokenizer_of_each_field(given: Any, fields: Mapping[str, Field]) -> dict[str, Any]:
    """Spread the user's ``tokenizer``. A field that has none uses that of the first input, or of the first target."""
    chosen, firsts = per_field("tokenizer", WordVocab() if given is None else given, fields, None), dict[bool, Any]()
    for name, field in fields.items():
        first = firsts.setdefault(field.target, chosen[name])
        chosen[name] = first if chosen[name] is None else chosen[name]
    return chosen


class _ReadyTokenizers(dict[str, Tokenizer], Tokenizers):
    specs: dict[str, Any]

    def given(self, field: str) -> Any:
        return self.specs[field]


class FieldTokenizers(Tokenizers):
    """The tokenizer of each field, made ready when it is first asked for.

    Attributes:
        resumed: Whether training goes on from a checkpoint, so that the tokenizers can no longer be chosen.
    """

    def __init__(
        self,
        specs: Mapping[str, Any],
        cache: Cache,
        train: Callable[[Trainable, Sequence[str]], Tokenizer],
        sample: Callable[[Split, str], list[str]] = lambda split, field: [],
    ) -> None:
        """``specs`` has what the user gave for each field, and ``train`` fits a vocabulary to some fields.

        ``sample`` gives the texts of a field by which a tokenizer that is a function is known.
        """
        groups: dict[int, _Group] = {}
        self._group_of = {}
        for name, spec in specs.items():
            if spec is None:
                raise ValueError(f"tokenizer is a mapping by field, and has none for {name!r}")
            self._group_of[name] = group = groups.setdefault(id(spec), _Group(spec, [], cache))
            group.fields.append(name)
        self._train, self._sample = train, sample
        self._sampled: dict[tuple[str, str], list[str]] = {}
        self.resumed = False

    def __getitem__(self, field: str) -> Tokenizer:
        group = self._group_of[field]
        if group.tokenizer is None:
            found = group.resolved
            group.tokenizer = self._train(found, group.fields) if isinstance(found, Trainable) else found
        return group.tokenizer

    def __iter__(self) -> Iterator[str]:
        return iter(self._group_of)

    def __len__(self) -> int:
        return len(self._group_of)

    def given(self, field: str) -> Any:
        return self._group_of[field].spec

    def ready(self) -> Tokenizers:
        """The tokenizers that need no training, for another process."""
        found = {field: group.tokenizer or group.resolved for field, group in self._group_of.items()}
        ready = _ReadyTokenizers({field: each for field, each in found.items() if isinstance(each, Tokenizer)})
        ready.specs = {field: self.given(field) for field in self}
        return ready

    def own_limit(self, field: str) -> int | None:
        """The ``max_length`` of a field's tokenizer. No vocabulary is trained to find it."""
        group = self._group_of[field]
        return getattr(group.tokenizer or group.resolved, "max_length", None)

    def functions_key(self, split: Split) -> dict[str, Any]:
        """For the cache: each tokenizer that is a function, by its tokens for a sample of the split and its source."""
        key = {}
        for field, group in self._group_of.items():
            if function := (group.tokenizer or group.resolved)._function:
                key[field] = self._digests(split, field)
                with suppress(OSError, TypeError):  # a built-in or an object has no source
                    key[field] = [*key[field], inspect.getsource(function)]
        return key

    def state(self, train: Split | None = None) -> list[dict[str, Any]]:
        fields_of: dict[_Group, list[str]] = {}
        for field, group in self._group_of.items():
            fields_of.setdefault(group, []).append(field)
        return [
            {
                "fields": fields,
                "name": group.name,
                "recipe": group.recipe,
                "fingerprint": self[fields[0]].fingerprint,
                "state": self[fields[0]].state(),
                "compare_code": True,
                "samples": {name: self._digests(train, name) for name in fields if train and self[name]._function},
            }
            for group, fields in fields_of.items()
        ]

    def load_state(self, state: Sequence[Saved], *, resuming: bool = False) -> bool:
        """Take a checkpoint's tokenizers wherever these would be trained, or are the same pretrained ones.

        Any other stays, so that `changes` can name it. Returns whether ids may now differ from those given so far.
        """
        self.resumed, changed = resuming, False
        for saved in state:
            fields = [name for name in saved["fields"] if name in self._group_of]
            if not fields:
                continue
            group = self._group_of[fields[0]]
            in_use = [each for name in fields if (each := self._group_of[name].tokenizer)]
            differs = any(each.fingerprint != _fingerprint(saved, each) for each in in_use)
            changed |= differs
            if restored := self._restore(group, saved, resuming):
                # The checkpoint's grouping wins too: it may hold separate vocabularies where the default is one.
                self._group_of |= dict.fromkeys(fields, _Group(group.spec, fields, group.cache, restored))
            elif differs:
                group.tokenizer = None  # it may have been trained on other rows than the checkpoint's split has
        return changed

    def changes(self, state: Sequence[Saved], train: Split | None) -> Iterator[str]:
        """Name each tokenizer that is not a checkpoint's. ``train`` is the split that training goes on with, if any."""
        for saved in state:
            fields = [name for name in saved["fields"] if name in self._group_of]
            if changed := [name for name in fields if self._differs(name, saved, train)]:
                yield f"the tokenizer of {' and '.join(changed)}" + (
                    f" (it was {saved['name']})" if saved["name"] else ""
                )

    def _differs(self, field: str, saved: Saved, train: Split | None) -> bool:
        if self[field].fingerprint != _fingerprint(saved, self[field]):
            return True
        if train is None or field not in saved["samples"]:
            return False
        (texts, tokens), (saved_texts, saved_tokens) = self._digests(train, field), saved["samples"][field]
        return texts == saved_texts and tokens != saved_tokens

    def _digests(self, split: Split, field: str) -> list[str]:
        """Digests of the field's sample of a split, and of the tokens that the field's function gives for it."""
        if (key := (split.title, field)) not in self._sampled:
            group, texts = self._group_of[field], self._sample(split, field)
            function = (group.tokenizer or group.resolved)._function
            assert function is not None
            self._sampled[key] = [digest(texts), digest_tokens(function, texts)]
        return self._sampled[key]

    def _restore(self, group: _Group, saved: Saved, resuming: bool) -> Tokenizer | None:
        state = saved["state"]
        if group.name is not None and group.name == saved["name"]:
            return restore_tokenizer(state)
        if isinstance(given := group.resolved, Trainable):
            # On a resume, other options or a function are trained again, which shows whether they give other tokens.
            is_kept = not resuming or (group.recipe and saved["recipe"] in (group.recipe, "any"))
            return restore_tokenizer(state, like=given) if is_kept else None
        restored = restore_tokenizer(state) if isinstance(given, HuggingFace) else None
        return restored if isinstance(restored, HuggingFace) and restored.has_vocabulary_of(given) else None


def _fingerprint(saved: Saved, now: Tokenizer) -> str:
    """The fingerprint that ``now`` has if it is the saved tokenizer, but for a digest of code that is not compared."""
    code = not saved["compare_code"] and saved["state"].get("code") and now.state().get("code")
    return digest({**saved["state"], "code": code}) if code else saved["fingerprint"]
