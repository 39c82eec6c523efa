"""What a model on the Hub or in a folder says of the data that it takes. Needs the ``hf`` extra."""

import inspect
import json
import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers.utils import logging
from transformers.utils.hub import cached_file

from lightning_text_buckets.common.states import check_version
from lightning_text_buckets.core.labels.classes import NUMBER
from lightning_text_buckets.core.options import options_of
from lightning_text_buckets.core.task import SplitName
from lightning_text_buckets.corpus import CorpusError
from lightning_text_buckets.datamodules.base import TextDataModule
from lightning_text_buckets.inference.checkpoints import Checkpoint
from lightning_text_buckets.inference.migration import checkpoint_beside, may_be_earlier_export, refuse_unknown_template
from lightning_text_buckets.inference.options import (
    LIMITS,
    named_datamodules,
    options_that_run_code,
    refuse_other_texts,
    task_arguments,
)
from lightning_text_buckets.models.export import DESCRIPTION, objective_of
from lightning_text_buckets.models.huggingface import HuggingFaceModel
from lightning_text_buckets.models.token_ids import load_tokenizer

_VERSION = 1
_MODEL_OPTIONS = ("max_new_tokens", "num_beams", "length_penalty", "generation", "text_metrics", "bleu_tokenizer")


class Pretrained:
    """A Hub model or an export. It loads no weights, and runs no code that comes with the model."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.name = os.fspath(name)
        self._description = self._describe()
        if refused := list(options_that_run_code([self._description.get("arguments"), self.model_options()])):
            raise ValueError(f"The ltb.json of {self.name} sets {refused!a:.200}, which would run code")

    @cached_property
    def tokenizer(self) -> Any:
        if (tokenizer := load_tokenizer(self.name)) is None:
            raise ValueError(
                f"{self.name} comes without a tokenizer. Give the data the one it was trained with as tokenizer=."
            )
        return tokenizer

    def model_options(self, kind: Any = None) -> dict[str, Any]:
        """How an export generated and was scored and, unless data of this ``kind`` has another task, its objective."""
        saved, fields = (self._description.get(key) or {} for key in ("model", "objective"))
        if inspect.isclass(kind) and not issubclass(
            kind, named_datamodules().get(self._description.get("data", ""), kind)
        ):
            fields = {}
        chosen = {"objective": fields["name"]} if fields.get("name") in getattr(kind, "objectives", ()) else {}
        reserved = inspect.signature(HuggingFaceModel).parameters  # such as name and label_smoothing
        fields = {name: value for name, value in fields.items() if name not in reserved and not name.startswith("_")}
        return chosen | fields | {name: value for name, value in saved.items() if name in _MODEL_OPTIONS}

    def data_class(self) -> Any:
        """The DataModule that an export was trained with, or else the one in the folder of the model's objective."""
        if trained_with := self._description.get("data"):
            kind = named_datamodules().get(trained_with)
        else:
            folder = type(objective_of(self.name)).__module__.rpartition(".")[0] + "."
            kind = next((each for each in named_datamodules().values() if each.__module__.startswith(folder)), None)
        if kind is None:
            raise ValueError(
                f"{self.name} was trained with a task or a DataModule of your own. Choose that with data=."
            )
        return kind

    def data_arguments(self, kind: Any, given: Collection[str], split: SplitName) -> dict[str, Any]:
        """The arguments with which ``kind`` encodes rows as the model knows them, but for those that are ``given``."""
        if (arguments := self._description.get("arguments")) is None:
            arguments = {}
            task = inspect.signature(kind).parameters.get("task")
            if "task" not in given and task and task.default is None:  # it serves several objectives
                arguments["task"] = objective_of(self.name).name
            if split == "predict" and "words" in inspect.signature(kind).parameters and "words" not in given:
                arguments["text"] = "text"  # nobody knows how its corpus was cut into words, so it takes raw text
        return {name: value for name, value in task_arguments(kind, arguments).items() if name not in given}

    @property
    def may_be_binary(self) -> bool:
        """Whether the model has one logit of no stated kind, as a reranker has: a score, or one of two classes."""
        if self._description or self._read("config.json").get("problem_type"):
            return False
        return objective_of(self.name).head == "score"

    @staticmethod
    def has_binary_labels(data: TextDataModule, split: SplitName) -> bool:
        """Whether a split that is read as classes has at most two, and those are no scores such as 1 and 4.5."""
        try:
            names = data.label_names(split)
        except CorpusError:  # reading it as scores has the last word
            return False
        return len(names) <= 2 and all(float(name) in (-1, 0, 1) for name in names if re.match(NUMBER, name))

    def check(self, data: TextDataModule, split: SplitName, given: Collection[str]) -> None:
        """Raise if ``data`` would give an export other texts than in training, but for limits that are ``given``."""
        if not self._description and may_be_earlier_export(self._read):
            refuse_unknown_template(self.name, data, given)
        saved, now = self._description.get("arguments") or {}, data.arguments()
        kept = [name for name in LIMITS if name not in given]
        if (kind := named_datamodules().get(self._description.get("data", ""))) is not None:
            free = now.keys() - options_of(data.text_task, "compared").keys() - set(LIMITS)  # no part of training
            arguments = task_arguments(kind, saved | {name: now[name] for name in free})
            refuse_other_texts(kind(**arguments, tokenizer=self.name), data, split)
        else:  # a task of the user's, which cannot be built here
            kept += [name for name in saved if "'template':" in repr(saved[name])]
        if changed := [f"{name}={saved[name]!r}" for name in kept if name in saved and saved[name] != now.get(name)]:
            raise ValueError(f"{self.name} was trained with {' and '.join(changed)}. Give the data the same.")

    def _read(self, name: str) -> dict[str, Any]:
        """One of the model's JSON files, or nothing if it has no such file."""
        if not (file := cached_file(self.name, name, _raise_exceptions_for_missing_entries=False)):
            return {}
        try:
            if not (isinstance(content := json.loads(Path(file).read_bytes()), dict) and content):
                raise ValueError("it holds no settings")
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{file} is damaged, so it is not known how the model was trained: {error}") from error
        return content

    def _describe(self) -> dict[str, Any]:
        if description := self._read(DESCRIPTION):
            check_version(description, _VERSION, f"{DESCRIPTION} of {self.name}")
            return description
        if (path := checkpoint_beside(self.name)) is None:
            return {}
        checkpoint = Checkpoint(path)
        return {"data": checkpoint.data_name, "arguments": checkpoint.arguments, "model": checkpoint.hyperparameters}


@contextmanager
def quietly() -> Iterator[None]:
    """Without transformers' bars and its report on the weights. The model itself refuses any that are missing."""
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
