"""What ``ltb-test`` writes beside its metrics, for each set that it scored."""

import json
import re
from pathlib import Path
from typing import Any

from lightning_text_buckets.callbacks.prediction_files import write_json_lines
from lightning_text_buckets.cli.commands.class_scores import write_class_scores
from lightning_text_buckets.cli.namespaces import Callback
from lightning_text_buckets.common.atomic import atomic_write


class WriteDetails(Callback):
    """It is a callback since, under ``ddp_spawn``, only the ranks have the model's ``details``."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def on_test_end(self, trainer: Any, pl_module: Any) -> None:
        by_set = getattr(pl_module, "details", None)
        if not (trainer.is_global_zero and isinstance(by_set, dict)):
            return
        signatures, suffixes = dict[str, str](), set[str]()
        for prefix, details in by_set.items():
            suffix = re.sub(r"[^\w.-]", "-", prefix.removeprefix("test"))
            while suffix.casefold() in suffixes:  # two sets may differ only in what a file's name cannot hold
                suffix += "-"
            suffixes.add(suffix.casefold())
            if "class_counts" in details:
                write_class_scores(self._folder, suffix, trainer.datamodule.classes, details["class_counts"])
            if "texts" in details:
                records = (
                    {"index": each["row"], **{key: each[key] for key in ("prediction", "references")}}
                    for each in details["texts"]
                )
                write_json_lines(self._folder / f"texts{suffix}.jsonl", records)
            signatures |= {f"{prefix}/{metric}": text for metric, text in details.get("signatures", {}).items()}
        if signatures:
            with atomic_write(self._folder / "signatures.json") as file:
                file.write_text(json.dumps(signatures, indent=2) + "\n", encoding="utf-8")
