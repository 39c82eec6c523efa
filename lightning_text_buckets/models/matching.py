"""What a model knows of the data that trained it, and how it holds new data to that."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch.utils._pytree import tree_leaves

from lightning_text_buckets.core.labels.classes import declared_classes
from lightning_text_buckets.core.objective import Objective
from lightning_text_buckets.core.task import SplitName
from lightning_text_buckets.datamodules.base import TextDataModule
from lightning_text_buckets.datamodules.migration import migrate
from lightning_text_buckets.models.heads import Head
from lightning_text_buckets.models.namespaces import LightningModule
from lightning_text_buckets.models.sharding import is_sharded
from lightning_text_buckets.tokens.vocabulary import Vocabulary

_CHECKPOINT_KEY = "ltb_model"
_LEAST_HEADROOM = 64
_LIMIT_WITHOUT_TARGETS = 512


class MatchingModule(LightningModule):
    """Keeps a model's classes, its vocabularies and the length of its targets, also in checkpoints."""

    hparams: Any

    def __init__(self, objective: Objective) -> None:
        super().__init__()
        self.objective = objective
        self._head = Head(self)
        self._fingerprints: dict[str, str] = {}
        self._longest_target = self._longest_scored_target = 0

    @property
    def classes(self) -> list[str] | None:
        """The name of each output, or None where the model has no classes or does not know them yet."""
        return self._head.classes

    @classes.setter
    def classes(self, names: Sequence[Any] | None) -> None:
        self._head.classes = None if names is None else declared_classes(names)

    @property
    def generation_limit(self) -> int:
        """The most tokens to write for a row: ``max_new_tokens``, or else half as many again as the longest target."""
        if self.hparams.get("max_new_tokens") is not None:
            return self.hparams.max_new_tokens
        longest = max(self._longest_target, self._longest_scored_target)
        return longest + max(longest // 2, _LEAST_HEADROOM) if longest else _LIMIT_WITHOUT_TARGETS

    def reset_head(self, classes: Sequence[Any]) -> None:
        """Replace the output layer by an untrained one for ``classes``, to fine-tune the model on them."""
        if not self.objective.has_classes:
            raise ValueError("reset_head needs a model that has classes")
        self._head.reset(classes)

    def match_classes(self, data: TextDataModule, split: SplitName) -> None:
        """Make ``data`` and the model number their classes alike, or raise.

        Under a Trainer, the DataModule calls this before it encodes a split, and after any checkpoint is read.
        """
        data.take_objective(self.objective)
        is_fitting = self._trainer is not None and self.trainer.state.fn == "fit"
        if self.objective.head and (split == "train" or not is_fitting):
            self._check_task(data, split)
            if data.objective().has_classes:
                self._head.match(data, split)

    def prepare_to_predict(self, data: TextDataModule) -> None:
        """The checks with which a Trainer's prediction starts, for a caller that has no Trainer."""
        self._check_vocabularies(data)
        self._learn_from(data)

    def on_fit_start(self) -> None:
        self._head.former_classes = None
        if data := self._data():
            self._start(data, "train")
            self._follow_targets(data)

    def on_train_start(self) -> None:
        for data in self._owners_of_bare_loaders("train"):
            self._start(data, "train")
            self._follow_targets(data)

    def on_validation_start(self) -> None:
        if self.trainer.state.fn != "fit":
            self._start_evaluation("val")
        else:
            for data in self._owners_of_bare_loaders("val"):
                self._start(data, "val")
                self._follow_targets(data)

    def on_test_start(self) -> None:
        self._start_evaluation("test")

    def on_predict_start(self) -> None:
        self._start_evaluation("predict")

    def teardown(self, stage: str) -> None:
        self._longest_scored_target = 0

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[_CHECKPOINT_KEY] = {
            "class": f"{type(self).__module__}.{type(self).__qualname__}",
            "classes": self.classes,
            "fingerprints": self._fingerprints,
            "longest_target": self._longest_target,
            "objective": self.objective.describe(),
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """The weights that follow have the checkpoint's classes, tokens and targets, however this model was made."""
        facts = checkpoint.get(_CHECKPOINT_KEY) or _facts_from_data_state(checkpoint)
        self._head.former_classes, self._fingerprints = None, facts.get("fingerprints", {})
        self._longest_target = facts.get("longest_target", self._longest_target)
        self._take_learned(facts.get("objective", {}))
        if self._follows_targets():
            self.hparams.max_new_tokens = checkpoint.get("hyper_parameters", {}).get("max_new_tokens")
        if self.objective.has_classes and facts.get("classes") and self._head.fits(facts["classes"]):
            self._head.name_outputs(facts["classes"])

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self._head.former_classes = None
        return super().load_state_dict(*args, **kwargs)

    @classmethod
    def _objective_of(cls, data: Any, logits_per: str | None, expected: str) -> Objective:
        """The objective of the data, if it needs the ``logits_per`` that the model gives. None stands for any."""
        if not isinstance(data, TextDataModule) or logits_per not in (None, data.objective().logits_per):
            raise ValueError(f"{cls.__name__} takes {expected}, got a {type(data).__name__}")
        return data.objective()

    def _data(self) -> TextDataModule | None:
        data = getattr(self._trainer, "datamodule", None)
        return data if isinstance(data, TextDataModule) else None

    def _loaders(self, split: SplitName) -> list[Any]:
        return tree_leaves(getattr(self.trainer, "train_dataloader" if split == "train" else f"{split}_dataloaders"))

    def _owners_of_bare_loaders(self, split: SplitName) -> list[TextDataModule]:
        """The DataModules that made the split's loaders, where the Trainer was given only the loaders."""
        owners = dict.fromkeys(getattr(loader, "datamodule", None) for loader in self._loaders(split))
        return [data for data in owners if isinstance(data, TextDataModule) and data is not self._data()]

    def _start_evaluation(self, split: SplitName) -> None:
        if former := self._head.former_classes:
            raise ValueError(
                f"The model's head was trained on the classes {former!s:.300}, and has been changed to "
                f"fit {self.classes!s:.300}, so its scores would be untrue. Train it first or, to evaluate the head "
                "as it was, make the model from a DataModule that has neither train= nor classes=."
            )
        for data in self._owners_of_bare_loaders(split) or filter(None, [self._data()]):
            self._start(data, split)
            if split != "predict" and self._follows_targets() and data.has_split(split):
                self._longest_scored_target = max(self._longest_scored_target, data.longest_target(split) or 0)

    def _start(self, data: TextDataModule, split: SplitName) -> None:
        if not self.objective.can_be_sharded and is_sharded(self):
            raise ValueError(
                f"A model for the objective {self.objective.name!r} cannot be sharded. Use strategy='ddp'."
            )
        self._check_vocabularies(data)
        self._learn_from(data)
        classes = data.known_classes if self.objective.has_classes else None
        if data is not self._data() and self.objective.head:  # its rows are encoded, so it is too late to match them
            self._check_task(data, split)
            if classes and split != "predict":
                self._head.check_numbering(classes)
        if self.classes is None and classes and self._head.fits(classes):
            self._head.name_outputs(classes)
        if split != "predict" and (split == "train" or self.trainer.state.fn != "fit"):
            self.objective.check(self.classes or classes)

    def _learn_from(self, data: TextDataModule) -> None:
        if self.objective.learned:
            data.take_objective(self.objective)
            self._take_learned(data.objective().options)

    def _take_learned(self, options: Mapping[str, Any]) -> None:
        known = {name: options[name] for name in self.objective.learned if options.get(name) is not None}
        self.objective = self.objective.with_options(known)

    def _check_task(self, data: TextDataModule, split: SplitName) -> None:
        ours, theirs = self.objective, data.objective()
        if split != "predict" and theirs.head and (ours.head, ours.logits_per) != (theirs.head, theirs.logits_per):
            raise ValueError(
                f"The model's task is {ours.name!r}, but the data's is {theirs.name!r}. Give both the same."
            )

    def _check_vocabularies(self, data: TextDataModule) -> None:
        for field, tokenizer in data.tokenizers.items():
            is_other = self._fingerprints.setdefault(field, tokenizer.fingerprint) != tokenizer.fingerprint
            # A function's fingerprint follows its code, which may change while its tokens do not.
            if is_other and isinstance(tokenizer, Vocabulary) and not tokenizer.state().get("code"):
                raise ValueError(
                    f"The vocabulary of the {field} is not the one that the model was trained with. Make the "
                    f"DataModule with {type(data).__name__}.load_from_checkpoint(path, ...), or give the Trainer's "
                    "test or predict the checkpoint as ckpt_path=."
                )

    def _follows_targets(self) -> bool:
        return self.objective.generates and self.hparams.get("max_new_tokens", 0) is None

    def _follow_targets(self, data: TextDataModule) -> None:
        """Test rows have no say in what is kept, unless there is nothing to train on."""
        splits: tuple[SplitName, ...] = ("train", "val") if data.has_split("train") else ("val", "test")
        for split in filter(data.has_split, splits if self._follows_targets() else ()):
            longest = data.longest_target(split)
            self._longest_target = max(self._longest_target, _LIMIT_WITHOUT_TARGETS if longest is None else longest)


def _facts_from_data_state(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """A checkpoint of an earlier release has them only in its DataModule's state, under the name of that class."""
    for state in checkpoint.values():
        if isinstance(state, Mapping) and {"tokenizers", "version"} <= state.keys():
            saved = migrate(state)
            fingerprints = {field: each["fingerprint"] for each in saved["tokenizers"] for field in each["fields"]}
            return {"classes": saved["learned"]["classes"], "fingerprints": fingerprints}
    return {}
