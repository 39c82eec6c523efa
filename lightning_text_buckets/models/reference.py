"""What a reference model makes of each row: measured once over all ranks, cached, and kept in checkpoints."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from tqdm.auto import tqdm

from lightning_text_buckets.common.plain import digest
from lightning_text_buckets.core.options import cache_key
from lightning_text_buckets.core.task import SplitName
from lightning_text_buckets.datamodules.base import TextDataModule
from lightning_text_buckets.datamodules.lightning_state import TrainerRun, move_batch
from lightning_text_buckets.loading.batch import Batch
from lightning_text_buckets.loading.generators import kept_generators
from lightning_text_buckets.loading.host import to_device
from lightning_text_buckets.loading.leaks import evaluating
from lightning_text_buckets.models.base_weights import plain_name
from lightning_text_buckets.store.cache import Writer
from lightning_text_buckets.store.ragged import Array

_QUIET_SECONDS = 2
_STARTS_AT_ZERO = re.compile(r"\.lora_(B|embedding_A)\.")


class Reference:
    """The values of a ``ReferenceObjective``, by the digest of each row. All ranks hold all of them.

    Attributes:
        name: The ``reference=`` that the values are from, or None for the weights that the model began with.
        weights: The digest of the reference's weights, or None while there is no reference.
    """

    def __init__(self) -> None:
        self.name: str | None = None
        self.weights: str | None = None
        self._rows, self._values = np.zeros(0, np.int64), np.zeros(0, np.float32)
        self._prepared: set[tuple[int, int, SplitName]] = set()  # with the ids of a Trainer and of the data

    def values_for(self, model: Any, batch: Batch) -> Tensor:
        """With 0 for filler."""
        rows, values = model.objective.digests(batch), np.zeros(len(batch.row_mask), np.float32)
        if self._lacking(rows).size:
            raise ValueError(
                f"The reference of {model.objective.name!r} has not measured these rows. It does as a Trainer starts "
                "on a text DataModule or its loaders, and a transform must then give a row the same tokens each time."
            )
        values[: len(rows)] = self._values[np.searchsorted(self._rows, rows)]
        return to_device(values, batch.row_mask.device)

    def prepare(self, model: Any, data: TextDataModule, split: SplitName) -> None:
        """Before a split is first used in a run, on all ranks. Training also covers the splits that will score it."""
        trainer = id(model.trainer)
        if (trainer, id(data), split) in self._prepared or not data.has_split(split):
            return
        if type(model.trainer.model).__name__ == "FullyShardedDataParallel":
            raise ValueError(
                f"{model.objective.name!r} cannot measure its reference under FSDPStrategy. Use fully_shard."
            )
        splits: tuple[SplitName, ...] = ("train", "val", "test") if split == "train" else (split,)
        with kept_generators(model.device), torch.inference_mode(False):
            self._prepared = {each for each in self._prepared if each[0] == trainer}  # an interrupted run left others
            source = None if self._prepared else self._choose(model, data)
            for name in filter(data.has_split, splits):
                source = self._cover(model, source, data, name)
                self._prepared.add((trainer, id(data), name))

    def end_run(self) -> None:
        self._prepared.clear()

    def state(self) -> dict[str, Any]:
        arrays = {"rows": torch.from_numpy(self._rows), "values": torch.from_numpy(self._values)}
        return {"name": self.name, "weights": self.weights, **arrays}

    def load_state(self, state: Mapping[str, Any]) -> None:
        self.name, self.weights, self._prepared = state["name"], state["weights"], set()
        self._rows, self._values = state["rows"].numpy(force=True), state["values"].numpy(force=True)

    def _choose(self, model: Any, data: TextDataModule) -> Any:
        """Settle which weights are the reference, and return a model that has them, if one is at hand."""
        trainer, name = model.trainer, model.objective.reference
        is_fit = trainer.state.fn == "fit"
        is_new_fit = is_fit and trainer.ckpt_path is None and not trainer.global_step
        if not (is_new_fit or self.weights is None or name not in (None, self.name)):
            return None
        if not is_fit and name is None and not (model.may_be_own_reference and data.has_split("train")):
            raise ValueError(
                f"To score a trained model for {model.objective.name!r}, evaluate its checkpoint or give it the model "
                "that it was trained from as reference=. With Hydra, that is +model.reference=."
            )
        source = model if name is None else _loaded(model, name, data)
        if (weights := _weights_digest(source)) != self.weights:
            if is_fit and not is_new_fit and self.weights is not None:
                raise ValueError(f"This run began with another reference than {name}, so leave out reference=")
            self._rows, self._values = self._rows[:0], self._values[:0]
        self.name, self.weights = name, weights
        return source

    def _cover(self, model: Any, source: Any, data: TextDataModule, split: SplitName) -> Any:
        """Add the rows of a split that are lacking. Returns ``source``, or the one that had to be found."""
        run, objective = TrainerRun(model.trainer), model.objective
        try:
            own = [objective.digests(batch) for batch in data.every_row(split, run)]
        except NotImplementedError as error:
            raise ValueError(f"{objective.name!r} measures its reference on every row first. {error}") from None
        rows = np.unique(np.concatenate(run.gather(np.concatenate(own))))
        if not self._lacking(rows).size:
            return source
        key = {"what": "reference", "weights": self.weights, "precision": model.trainer.precision}
        measuring = replace(objective, **{name: getattr(type(objective), name) for name in objective.loss_options})
        key |= {"network": model.describe_network(), "name": self.name}
        key |= {"objective": cache_key(measuring), "rows": xxhash.xxh3_128_hexdigest(rows.tobytes())}
        values = next((each for each in run.gather_from_processes(_cached(data, key)) if each is not None), None)
        if values is None:
            source = source or self._first_model(model, data, split)
            found = _measure(model, source, data, split, len(own))
            digests, measured = map(np.concatenate, zip(*run.gather(found), strict=True))
            values = measured[np.unique(digests, return_index=True)[1]]
            _cached(data, key, values)
        self._rows, firsts = np.unique(np.concatenate([self._rows, rows]), return_index=True)
        self._values = np.concatenate([self._values, values])[firsts]
        return source

    def _first_model(self, model: Any, data: TextDataModule, split: SplitName) -> Any:
        """The model, if its weights are still the reference's. Otherwise it is loaded again, for this pass alone."""
        if _weights_digest(model) == self.weights:
            return model
        if name := self.name or model.hparams.get("name"):
            with suppress(OSError):
                if _weights_digest(source := _loaded(model, name, data)) == self.weights:
                    return source
        raise ValueError(
            f"The reference has not measured the rows of {split}, and its weights are not at hand. Give the DataModule "
            "those rows before training begins or, to evaluate, give the model the reference's name as reference=."
        )

    def _lacking(self, rows: Array) -> Array:
        return rows[np.searchsorted(self._rows, rows) == np.searchsorted(self._rows, rows, "right")]


def _loaded(model: Any, name: str, data: TextDataModule) -> Any:
    return model.trainer.precision_plugin.convert_module(model.with_weights_of(name, data)).to(model.device)


def _measure(model: Any, source: Any, data: TextDataModule, split: SplitName, steps: int) -> tuple[Array, Array]:
    """The digests of this rank's rows, and their values."""
    trainer, objective, digests, values = model.trainer, model.objective, [], []
    is_quiet = not (trainer.is_global_zero and trainer.progress_bar_callback)
    batches = data.every_row(split, TrainerRun(trainer))
    with evaluating(source), torch.no_grad(), trainer.precision_plugin.val_step_context():
        for batch in tqdm(batches, f"{split}: reference", steps, disable=is_quiet, delay=_QUIET_SECONDS):
            digests.append(objective.digests(batch))
            values.append(objective.measure(source, move_batch(trainer, batch))[: batch.num_rows].float())
    return np.concatenate(digests), torch.cat(values).numpy(force=True)


def _cached(data: TextDataModule, key: Any, values: Array | None = None) -> Array | None:
    """The cache's values, after storing any that are given. Training does without a cache that cannot be written."""

    def build(writer: Writer) -> None:
        if values is None:
            raise FileNotFoundError("the entry is damaged, and only all ranks together can build it again")
        writer.append("values", values)

    with suppress(OSError):
        if values is not None or data.cache.holds(key):
            return np.array(data.cache.entry(key, build, description="reference").arrays["values"])
    return None


def _weights_digest(model: nn.Module) -> str:
    """New adapters are random but add nothing, so they are left out."""
    weights = model.state_dict()
    if not any(_bytes_of(each).any() for name, each in weights.items() if _STARTS_AT_ZERO.search(name)):
        weights = {name: each for name, each in weights.items() if ".lora_" not in name}
    return digest({plain_name(name): xxhash.xxh3_128_hexdigest(_bytes_of(each).data) for name, each in weights.items()})


def _bytes_of(weights: Tensor) -> Array:
    whole = getattr(weights, "full_tensor", weights.detach)()  # under fully_shard, every rank must ask
    return whole.cpu().flatten().contiguous().view(torch.uint8).numpy()
