"""What a checkpoint holds of a ``HuggingFaceModel``."""

from collections.abc import Mapping
from typing import Any

from lightning_text_buckets.models import token_ids
from lightning_text_buckets.models.base_weights import FINGERPRINT
from lightning_text_buckets.models.pretrained_net import describe_config
from lightning_text_buckets.models.pretrained_steps import PretrainedSteps
from lightning_text_buckets.models.sharding import is_sharded
from lightning_text_buckets.models.weights import NetWeights


class PretrainedCheckpoints(PretrainedSteps):
    """Saves and restores the network's architecture, and what it has learned of its data."""

    untrained_weights: list[str]
    _weights: NetWeights
    _is_downloaded: bool  # and has been neither trained nor loaded since
    _vocabulary: dict[str, int] | None  # the id of each token that the weights know; None is unknown
    _has_new_tokens: bool
    _tokenizer_options: dict[str, Any] | None
    _trained_on: dict[str, Any] | None

    def describe_architecture(self) -> None:
        """Note in the hyperparameters all that building the model again takes."""
        configs = {"model": self.net.config}
        if self.objective.generates:
            configs["generation"] = self.net.generation_config
        self.hparams.architecture = {key: describe_config(each) for key, each in configs.items()} | {
            **self._weights.describe(),
            "classes": self.classes,
            "positive_class": self._head.positive_class,
            "vocabulary": self._vocabulary and token_ids.sample(self._vocabulary),
            "has_new_tokens": self._has_new_tokens,
            "end_ids": self._end_ids,
            "own_end_ids": self._own_end_ids,
            "tokenizer_options": self._tokenizer_options,
            "trained_on": self._trained_on,
        }

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        # A sharded strategy and Lightning's WeightAveraging load the weights in their own way, and need them all.
        if not (is_sharded(self) or self.device_mesh is not None or "current_model_state" in checkpoint):
            checkpoint["state_dict"] = self._weights.without_base(checkpoint["state_dict"])

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if saved := checkpoint.get("hyper_parameters", {}).get("architecture"):
            self._read_facts(saved | {key: each for key, each in self._facts_of_data().items() if each is not None})
            if self.objective.head:
                if (width := len(saved["model"]["id2label"])) != self.net.config.num_labels:
                    self._head.renew(width)
                if self.classes:
                    self._head.name_outputs(self.classes)
            if (size := saved["model"].get("vocab_size")) != getattr(self.net.config, "vocab_size", size):
                self.net.resize_token_embeddings(size, mean_resizing=False)
            self._weights.follow(saved)
            self.describe_architecture()
        self.untrained_weights, self._is_downloaded = [], False
        super().on_load_checkpoint(checkpoint)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """The weights may be those of a checkpoint that leaves out the base's, which must then be in place."""
        if FINGERPRINT in state_dict:
            self._weights.check_base(self.state_dict(), state_dict)
        self._head.forget_unmatched_classes()
        self.untrained_weights, self._is_downloaded = [], False
        if FINGERPRINT not in state_dict:
            return super().load_state_dict(state_dict, strict, assign)
        trained = {name: each for name, each in state_dict.items() if name != FINGERPRINT}
        return super().load_state_dict(trained, False, assign)._replace(missing_keys=[])

    def _read_facts(self, architecture: Mapping[str, Any]) -> None:
        self._head.classes, self._head.positive_class = architecture.get("classes"), architecture.get("positive_class")
        self._head.awaits_classes = False
        self._vocabulary = architecture.get("vocabulary")
        self._has_new_tokens = bool(architecture.get("has_new_tokens"))
        self._end_ids = architecture.get("end_ids")
        self._own_end_ids = architecture.get("own_end_ids")
        self._tokenizer_options = architecture.get("tokenizer_options")
        self._trained_on = architecture.get("trained_on")

    def _facts_of_data(self) -> dict[str, Any]:
        """What a checkpoint does not replace, since the DataModule that the model has met gave it."""
        return {"end_ids": self._end_ids, "tokenizer_options": self._tokenizer_options}
