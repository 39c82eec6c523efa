"""Loads a network of transformers by its name, or builds one from the config that a checkpoint holds."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils.hub import cached_file, extract_commit_hash

from lightning_text_buckets.common.arguments import one_of
from lightning_text_buckets.common.plain import plain
from lightning_text_buckets.common.pretrained_options import is_harmless_option

_DTYPES = ("float32", "bfloat16", "float16", "float64", "auto")
_ACCESS = ("token", "cache_dir", "local_files_only", "proxies")
_OWN_ARGUMENTS = {"dtype": "dtype", "torch_dtype": "dtype", "attn_implementation": "attn_implementation"}


def dtype_name(dtype: str | torch.dtype | None) -> str | None:
    return None if dtype is None else one_of("dtype", str(dtype).removeprefix("torch."), _DTYPES)


def storable(options: Mapping[str, Any] | None) -> dict[str, Any]:
    """The options that a checkpoint keeps, in plain values. A token is never among them."""
    kept = {name: value for name, value in (options or {}).items() if is_harmless_option(name, value)}
    return plain({name: value.to_dict() if hasattr(value, "to_dict") else value for name, value in kept.items()})


def describe_config(config: Any) -> dict[str, Any]:
    return json.loads(config.to_json_string(use_diff=False))


class NetLoader:
    """Knows how a model's user wants its network loaded.

    Args:
        options: For ``from_pretrained``.
        saved: A checkpoint's ``architecture``. It may be a stranger's, so only its harmless options count.
    """

    def __init__(
        self,
        auto_class: str,
        dtype: str | None,
        attn_implementation: str | None,
        options: Mapping[str, Any] | None,
        saved: Mapping[str, Any],
    ) -> None:
        if not isinstance(options, Mapping | None):
            raise ValueError("pretrained_options must be a mapping, such as {'revision': 'main'}")
        for name in _OWN_ARGUMENTS.keys() & (options or {}).keys():
            raise ValueError(f"pretrained_options may not set {name}. Give the model {_OWN_ARGUMENTS[name]}= instead.")
        self._auto, self._saved = getattr(transformers, auto_class), saved
        self.options = storable(saved.get("options")) | dict(options or {})
        self.dtype, self._attention = dtype, attn_implementation
        self._trust = {"trust_remote_code": self.options.get("trust_remote_code", False)}

    @property
    def access(self) -> dict[str, Any]:
        """The options by which any file of the Hub is reached."""
        return {name: self.options[name] for name in _ACCESS if name in self.options}

    def files_of(self, revision: str | None) -> dict[str, Any]:
        """The options that find the model's own files."""
        return self.access | {"revision": revision, "subfolder": self.options.get("subfolder", "")}

    def folder_of(self, name: str) -> str:
        """The folder that a relative path starts from: this one, or that of the checkpoint's run. Else it is empty."""
        folders = [] if Path(name).is_absolute() else [Path.cwd(), (self._saved.get("base") or {}).get("folder") or ""]
        return next((str(folder) for folder in folders if Path(folder, name).is_dir()), "")

    def revision(self, name: str, default: str | None = None) -> str | None:
        """The commit of a Hub model: the checkpoint's, unless the user asks for another. A folder has none."""
        asked, trained = self.options.get("revision"), (self._saved.get("base") or {}).get("revision")
        revision = trained if trained and asked == storable(self._saved.get("options")).get("revision") else asked
        if Path(name).is_dir():
            return None
        file = cached_file(name, "config.json", **self.files_of(revision or default))
        return extract_commit_hash(file, None) or revision or default

    def own_config(self, name: str, revision: str | None) -> Any:
        return transformers.AutoConfig.from_pretrained(name, **self.files_of(revision), **self._trust)

    def load(
        self, name: str, revision: str | None, config: Mapping[str, Any] | None, **more: Any
    ) -> tuple[Any, set[str]]:
        """The network, under ``config`` or else its own, and the names of the weights that its files did not give."""
        options = self.options | more | self._trust | {"revision": revision, "attn_implementation": self._attention}
        if config is not None:
            own, made = self.own_config(name, revision), self._config(name, config)
            options = {key: value for key, value in options.items() if not hasattr(made, key)}  # it has them already
            if quantized := getattr(own, "quantization_config", None):  # which tells how the files are stored
                made.quantization_config = quantized
            options |= {"config": made, "ignore_mismatched_sizes": True}  # a new head, or added tokens
        verbosity = transformers.logging.get_verbosity()
        if config is not None:  # it would call weights new that the checkpoint or the adapter is about to bring
            transformers.logging.set_verbosity_error()
        try:
            net, found = self._auto.from_pretrained(name, dtype=self._chosen_dtype, output_loading_info=True, **options)
        finally:
            transformers.logging.set_verbosity(verbosity)
        return net.train(), {*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])}

    def build(self, name: str) -> Any:
        """The checkpoint's network, with random weights and no download."""
        config = self._config(name, self._saved["model"])
        options = {"dtype": self._chosen_dtype, "attn_implementation": self._attention} | self._trust
        net = self._auto.from_config(config, **options)
        if (kind := self._saved.get("class") or type(net).__name__) != type(net).__name__:
            raise ValueError(f"The checkpoint holds a {kind!a:.80}, which no config builds. Pass one as name=.")
        return net

    def check_ready(self, net: Any) -> None:
        """Raise unless a network that the user has made can serve as it is."""
        if hasattr(net, "peft_config"):
            raise ValueError("The network already has adapters. Pass it without them, and their options as lora=.")
        expected = self._auto._model_mapping.get(type(getattr(net, "config", None)), transformers.PreTrainedModel)
        if not isinstance(net, expected):
            raise ValueError(f"The task needs a network that {self._auto.__name__} makes, got a {type(net).__name__}")
        if not self._saved and (self.options or self.dtype or self._attention):
            raise ValueError(
                "A ready network is used as it is: leave out dtype, attn_implementation, pretrained_options"
            )

    @property
    def _chosen_dtype(self) -> str:
        saved = self._saved.get("model", {}).get("dtype")
        return saved if saved and self.dtype in (None, "auto") else self.dtype or "float32"

    def _config(self, name: str, values: Mapping[str, Any]) -> Any:
        values = {key: value for key, value in values.items() if key != "quantization_config"}
        if self._trust["trust_remote_code"]:
            return type(self.own_config(name, self.revision(name))).from_dict(values)
        return transformers.AutoConfig.for_model(**values)
