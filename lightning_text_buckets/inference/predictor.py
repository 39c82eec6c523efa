"""Predictions for rows in memory, with no Trainer."""

import inspect
import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path
from threading import Lock
from typing import Any

import torch
from typing_extensions import Self

from lightning_text_buckets.callbacks.gathering import RowPart, ask_for_scores, check_scores, joined_rows, row_parts
from lightning_text_buckets.common.arguments import flag
from lightning_text_buckets.common.checkpoint_files import is_sharded
from lightning_text_buckets.datamodules.base import TextDataModule
from lightning_text_buckets.inference.checkpoints import Checkpoint
from lightning_text_buckets.inference.options import LIMITS, accepted
from lightning_text_buckets.inference.rows import as_records

log = logging.getLogger(__name__)

_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_CHECKPOINT_SUFFIXES = (".ckpt", ".pt", ".pth")

Device = str | torch.device | None


class Predictor:
    """Gives a trained model's prediction for each row, in order. It needs no Trainer, and writes no file.

    Example::

        predictor = Predictor.from_checkpoint("runs/first/last.ckpt")
        predictor.predict(["a fine film", "far too long"])

    Args:
        model: A LightningModule whose ``predict_step`` returns what ``OrderedPredictions`` takes.
        data: The DataModule that the model was trained on. None of its splits is read.
        device: Where the model runs. By default on a GPU, if there is one.
    """

    def __init__(self, model: Any, data: TextDataModule, *, device: Device = None) -> None:
        if not isinstance(data, TextDataModule):
            raise ValueError(f"data must be a text DataModule, got {data!r:.80}")
        if prepare := getattr(model, "prepare_to_predict", None):
            prepare(data)
        self.model = model.to(device or ("cuda" if torch.cuda.is_available() else "cpu")).eval()
        self.data = data
        self._lock = Lock()  # a model holds the settings of one call

    @classmethod
    def from_checkpoint(
        cls,
        path: str | os.PathLike[str],
        *,
        model: Any = None,
        data: Any = None,
        device: Device = None,
        trust_checkpoint: bool = False,
        **options: Any,
    ) -> Self:
        """Load a checkpoint, an export or a Hub model, with the tokenizer, templates, limits and classes that it has.

        Args:
            path: A checkpoint, a model's folder, or a Hub name.
            model: For a checkpoint of your own model, its class, or an instance to load the weights into.
            data: For a DataModule or a task of your own, the DataModule's class, or an instance.
            trust_checkpoint: Whether a checkpoint may import its model's class, and set options that run code.
            options: Arguments of the DataModule or the model, in place of the saved ones.
        """
        if _is_pretrained(path):
            return cls(*_from_pretrained(os.path.expanduser(path), model, data, options), device=device)  # noqa: PTH111
        checkpoint = Checkpoint(Path(path).expanduser(), trusted=flag("trust_checkpoint", trust_checkpoint))
        data = checkpoint.data_class() if data is None else data
        model = checkpoint.model_class() if model is None else model
        for_data, for_model = _divided(options, data)
        if inspect.isclass(data):
            data = checkpoint.build_data(data, for_data)
        checkpoint.restore_data(data)
        if inspect.isclass(model):
            model = checkpoint.build_model(model, for_model)
        elif for_model:
            raise TypeError(f"{list(for_model)} cannot be passed to a model or a DataModule that is already made")
        checkpoint.restore_model(model)
        return cls(model, data, device=device)

    def predict(self, rows: Any, *, scores: bool = False) -> list[Any]:
        """One prediction for each row, such as a class's name, a list of tags or a text.

        Args:
            rows: Strings, dicts with the columns of training, tuples with a value for each column, or a table.
            scores: Whether to give ``{"prediction": ..., "scores": {class: probability}}`` for each row.
        """
        if flag("scores", scores):
            check_scores(self.data)
        records = as_records(rows, self.data.text_task)
        if not len(records):
            return []
        with self._lock, torch.inference_mode():
            parts = self._run(records, scores)
        found = joined_rows(parts, range(len(records)), self.data, scores=scores)
        return [{"prediction": row.prediction, "scores": row.scores} if scores else row.prediction for row in found]

    def _run(self, records: Any, scores: bool) -> list[RowPart]:
        model, loader, parts, cut_off = self.model, self.data.loader_for(records), [], 0
        generates = getattr(getattr(model, "objective", None), "generates", False)
        ask_for_scores(model, scores)
        try:
            for number, batch in enumerate(loader):
                batch = model.on_before_batch_transfer(batch, 0)
                batch = model.on_after_batch_transfer(model.transfer_batch_to_device(batch, model.device, 0), 0)
                outputs = model.predict_step(batch, number)
                parts += row_parts(loader.batch_at(number), outputs, self.data)
                cut_off += model.count_at_limit(batch, outputs) if generates else 0
        finally:
            ask_for_scores(model, False)
        if cut_off:
            log.warning("%s predictions were cut off. For longer texts, pass a higher max_new_tokens.", f"{cut_off:,}")
        return parts


def _is_pretrained(path: str | os.PathLike[str]) -> bool:
    """A name that begins with a folder of this machine, or ends as a checkpoint does, is never sent to the Hub."""
    if (local := Path(path).expanduser()).is_dir() and not is_sharded(local):
        if not any((local / name).is_file() for name in ("config.json", "adapter_config.json")):
            raise ValueError(
                f"{path} is no checkpoint and no model. Of a run's folder, pass its last.ckpt or its model."
            )
        return True
    is_name = isinstance(path, str) and _HUB_NAME.fullmatch(path) and local.suffix not in _CHECKPOINT_SUFFIXES
    return bool(is_name) and not Path(local.parts[0]).exists()


def _from_pretrained(name: str, model: Any, data: Any, options: Mapping[str, Any]) -> tuple[Any, TextDataModule]:
    from lightning_text_buckets.models.huggingface import HuggingFaceModel  # transformers is an extra

    from lightning_text_buckets.inference.pretrained import Pretrained, quietly  # isort: skip

    if not (model is None or inspect.isclass(model)):
        raise ValueError(f"{name} is no checkpoint. To use a model that is already made, call Predictor(model, data).")
    with quietly():
        pretrained = Pretrained(name)
        data = pretrained.data_class() if data is None else data
        for_data, for_model = _divided(options, data)
        chosen = [*for_data] if inspect.isclass(data) else data.arguments().keys() - set(LIMITS)
        if inspect.isclass(data):
            arguments = pretrained.data_arguments(data, for_data, "predict") | for_data
            data = data(**arguments if "tokenizer" in arguments else arguments | {"tokenizer": pretrained.tokenizer})
        pretrained.check(data, "predict", chosen)
        kind: Any = model or HuggingFaceModel
        return kind.from_data(data, name, **pretrained.model_options(type(data)) | for_model), data


def _divided(options: Mapping[str, Any], data: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The options that the DataModule's class takes, and the rest, which are the model's."""
    for_data = accepted(data, options) if inspect.isclass(data) else {}
    return for_data, {name: value for name, value in options.items() if name not in for_data}
