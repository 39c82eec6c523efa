"""What a model knows of the data that trained it, and how it holds new data to that."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import pytorch_lightning as pl
from torch import nn

from lightning_text_buckets.core.labels.classes import declared_classes
from lightning_text_buckets.core.task import SplitName
from lightning_text_buckets.datamodules.base import TextDataModule
from lightning_text_buckets.models import heads
from lightning_text_buckets.models.classifying import ClassTask
from lightning_text_buckets.tasks.token_classification.tag_schemes import tag_scheme
from lightning_text_buckets.tokens.vocabulary import Vocabulary

log = logging.getLogger(__name__)

_CHECKPOINT_KEY = "ltb_model"
_LEAST_HEADROOM = 64
_LIMIT_WITHOUT_TARGETS = 512


class MatchingModule(pl.LightningModule):
    """Keeps a model's classes, its vocabularies and the length of its targets, also in checkpoints."""

    hparams: Any

    def __init__(self) -> None:
        super().__init__()
        self._classes: list[str] | None = None  # the name of each output; None is unknown
        self._former_classes: list[str] | None = None  # those of a trained head that was changed, until it is trained
        self._fingerprints: dict[str, str] = {}
        self._longest_target = self._longest_scored_target = 0

    @property
    def class_task(self) -> ClassTask | None:
        """What the logits mean, or None for a model that generates."""
        return None

    @property
    def generation_limit(self) -> int:
        """The most tokens to write for a row: ``max_new_tokens``, or else half as many again as the longest target."""
        if self.hparams.max_new_tokens is not None:
            return self.hparams.max_new_tokens
        longest = max(self._longest_target, self._longest_scored_target)
        return longest + max(longest // 2, _LEAST_HEADROOM) if longest else _LIMIT_WITHOUT_TARGETS

    def reset_head(self, classes: Sequence[Any]) -> None:
        """Replace the output layer by an untrained one for ``classes``, to fine-tune the model on them."""
        if self.class_task in (None, "regression"):
            raise ValueError("reset_head needs a model that has classes")
        names = declared_classes(classes)
        heads.renew_outputs(self._output_layer(), len(names))
        self._former_classes = self._former_classes or self._classes
        self._name_outputs(names)

    def match_classes(self, data: TextDataModule, split: SplitName) -> None:
        """Make ``data`` and the model number their classes alike, or raise.

        Under a Trainer, the DataModule calls this before it encodes a split, and after any checkpoint is read.
        """
        is_fitting = self._trainer is not None and self.trainer.state.fn == "fit"
        if self.class_task is None or not hasattr(type(data), "classes") or (is_fitting and split != "train"):
            return
        if (task := getattr(data, "task", "token_classification")) != self.class_task and split != "predict":
            raise ValueError(
                f"The model's task is {self.class_task!r}, but the data's is {task!r}. Give both the same."
            )
        if (names := self._classes) is None or task == "regression":
            return
        fixed = data.fixed_classes
        if data.known_classes == names and (fixed or data.has_split("train")):
            self._name_outputs(names)
            return
        classes = fixed or data.label_names(split)
        outputs = self._outputs_of(classes, in_order=bool(fixed))
        if len(outputs) < len(classes) or (fixed and len(fixed) < len(names)):
            raise self._other_classes(classes)
        # Training keeps the data's order, so that a run resumes alike however its model is made.
        own = getattr(data, "classes", []) if len(classes) == len(names) and (fixed or split == "train") else []
        if own and set(own) == outputs.keys():
            self._keep_classes({name: outputs[name] for name in own})
        else:
            self._name_outputs(spelled := heads.respelled(names, outputs))
            data.take_classes(spelled)

    def on_fit_start(self) -> None:
        self._former_classes = None
        if data := self._data():
            self._start(data)
            self._follow_targets(data)

    def on_validation_start(self) -> None:
        if self.trainer.state.fn != "fit":
            self._start_evaluation("val")

    def on_test_start(self) -> None:
        self._start_evaluation("test")

    def on_predict_start(self) -> None:
        self._start_evaluation("predict")

    def teardown(self, stage: str) -> None:
        self._longest_scored_target = 0

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        facts = {"classes": self._classes, "fingerprints": self._fingerprints, "longest_target": self._longest_target}
        checkpoint[_CHECKPOINT_KEY] = facts

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """The weights that follow have the checkpoint's classes, tokens and targets, however this model was made."""
        facts = checkpoint.get(_CHECKPOINT_KEY) or _facts_from_data_state(checkpoint)
        self._former_classes, self._fingerprints = None, facts.get("fingerprints", {})
        self._longest_target = facts.get("longest_target", self._longest_target)
        if self.class_task is None and self.hparams.get("max_new_tokens", 0) is None:
            self.hparams.max_new_tokens = checkpoint.get("hyper_parameters", {}).get("max_new_tokens")
        if self.class_task is not None and facts.get("classes") and self._fits(facts["classes"]):
            self._name_outputs(facts["classes"])

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self._former_classes = None
        return super().load_state_dict(*args, **kwargs)

    def _data(self) -> TextDataModule | None:
        data = getattr(self._trainer, "datamodule", None)
        return data if isinstance(data, TextDataModule) else None

    def _start_evaluation(self, split: SplitName) -> None:
        if self._former_classes:
            raise ValueError(
                f"The model's head was trained on the classes {self._former_classes!s:.300}, and has been changed to "
                f"fit {self._classes!s:.300}, so its scores would be untrue. Train it first or, to evaluate the head "
                "as it was, make the model from a DataModule that has neither train= nor classes=."
            )
        if data := self._data():
            self._start(data)
            if split != "predict" and self._follows_targets() and data.has_split(split):
                self._longest_scored_target = data.longest_target(split) or 0

    def _start(self, data: TextDataModule) -> None:
        self._check_vocabularies(data)
        if self.class_task is None:
            return
        if self._classes is None and (classes := data.known_classes) and self._fits(classes):
            self._name_outputs(classes)
        is_tagger = self.class_task == "token_classification" and self.trainer.state.fn != "predict"
        if is_tagger and not self.global_rank and tag_scheme(self._classes or []) is None:
            log.warning(
                "No entity F1 is logged, since the tags %.200s mark no entities, as B-PER or PER beside an O would. "
                "If they are the numbers of such tags, give the DataModule their names as classes=.",
                data.known_classes,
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
        return self.class_task is None and self.hparams.get("max_new_tokens", 0) is None

    def _follow_targets(self, data: TextDataModule) -> None:
        """Test rows have no say in what is kept, unless there is nothing to train on."""
        splits: tuple[SplitName, ...] = ("train", "val") if data.has_split("train") else ("val", "test")
        for split in filter(data.has_split, splits if self._follows_targets() else ()):
            longest = data.longest_target(split)
            self._longest_target = max(self._longest_target, _LIMIT_WITHOUT_TARGETS if longest is None else longest)

    def _output_layer(self) -> nn.Linear:
        return self.head  # type: ignore[return-value]

    def _fits(self, classes: Sequence[str]) -> bool:
        head = getattr(self, "head", None)
        return len(classes) == getattr(head, "out_features", None)

    def _name_outputs(self, classes: Sequence[str]) -> None:
        self._classes = list(classes)

    def _outputs_of(self, classes: Sequence[str], *, in_order: bool) -> dict[str, int]:
        return heads.outputs_by_name(self._classes or [], classes)

    def _keep_classes(self, outputs: Mapping[str, int]) -> None:
        """Leave the head with the output of each of these classes, in their order."""
        if (order := list(outputs.values())) != list(range(len(self._classes or ()))):
            heads.keep_outputs(self._output_layer(), order)
        self._name_outputs(list(outputs))

    def _other_classes(self, classes: Sequence[str], remedy: str | None = None) -> ValueError:
        names = self._classes or []
        if len(heads.outputs_by_name(names, classes)) == len(classes):
            as_it_is = "To use the head as it is, leave out the DataModule's classes=, or list them all."
        elif all(map(str.isdigit, classes)):
            as_it_is = f"If the labels number the model's classes from 0, give the DataModule classes={names!s:.300}."
        else:
            as_it_is = "To use the head as it is, the labels must have its names."
        remedy = remedy or "To fine-tune on other classes, first call model.reset_head(data.classes)."
        return ValueError(
            f"The model's classes are {names!s:.300}, but the data's are {list(classes)!s:.300}. {as_it_is} {remedy}"
        )


def _facts_from_data_state(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """A checkpoint of an earlier release has them only in its DataModule's state, under the name of that class."""
    for state in checkpoint.values():
        if isinstance(state, Mapping) and {"tokenizers", "fields"} <= state.keys():
            fingerprints = {field: each["fingerprint"] for each in state["tokenizers"] for field in each["fields"]}
            return {"classes": state.get("classes"), "fingerprints": fingerprints}
    return {}
