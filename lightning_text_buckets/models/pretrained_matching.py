"""How a ``HuggingFaceModel`` takes to the data of a run, or refuses it."""

import torch

from lightning_text_buckets.core.task import SplitName
from lightning_text_buckets.datamodules.base import TextDataModule
from lightning_text_buckets.models import export, positions, token_ids
from lightning_text_buckets.models.pretrained_checkpoints import PretrainedCheckpoints
from lightning_text_buckets.models.unused_weights import allow_unused_weights
from lightning_text_buckets.tokens.encoder import LACKS_LANGUAGES


class PretrainedMatching(PretrainedCheckpoints):
    """Holds the data to the network's tokens and positions, and takes its added tokens, pad id and language."""

    _encoding: export.Encoding | None

    def check_lengths(self, data: TextDataModule, *splits: SplitName) -> None:
        """Refuse a row of these splits that is longer than the model's positions."""
        limits = self._runner.limits
        for split in filter(data.has_split, splits if limits else ()):
            for field, (length, locate) in data.longest_rows(split).items():
                limit = limits.get(field if self._has_two_sides else "text")
                if limit and length > limit.size:
                    limit.refuse(field, length, locate())

    def prepare_to_predict(self, data: TextDataModule) -> None:
        self._start_run(data, "predict")
        self._learn_from(data)
        self._check_trained()

    def setup(self, stage: str) -> None:
        self._probe()  # before any sharding
        # Training needs the final weights for its optimizer. Other runs wait for the checkpoint, which may bring
        # the tokenizer and the classes.
        if stage == "fit":
            if data := self._data():
                self._start_run(data)
                if self._head.awaits_classes:
                    self.match_classes(data, "train")
            self._head.forget_unmatched_classes()
            self.untrained_weights, self._is_downloaded = [], False
            self._weights.check_trainable(self.trainer.precision)
            allow_unused_weights(self.trainer, self.net)

    def on_fit_start(self) -> None:
        if data := self._data():  # only now has a checkpoint given it the limit of its run
            self.check_lengths(data, "train")
            if self.trainer.limit_val_batches:
                self.check_lengths(data, "val")
        super().on_fit_start()

    def _start_evaluation(self, split: SplitName) -> None:
        for data in self._owners_of_bare_loaders(split) or filter(None, [self._data()]):
            self._start_run(data, split)
            if not data.has_split("train"):
                self._check_trained()
        super()._start_evaluation(split)

    def _check_trained(self) -> None:
        """With nothing to train on, the model is meant to be used as it was downloaded."""
        config, name = self.net.config, self.hparams.name
        if self.untrained_weights and not self._head.former_classes:
            raise ValueError(
                f"{name} has no trained {', '.join(self.untrained_weights[:3])} for the task {self.objective.name!r}, "
                "so its results would be random. Fine-tune it first, or name a model that was trained for this task."
            )
        is_as_loaded = self._is_downloaded and self.objective.head and self._head.positive_class is None
        if is_as_loaded and getattr(config, "problem_type", None) and not self.objective.fits_config(config):
            raise ValueError(
                f"{name} was trained for {config.problem_type}, but the task is {self.objective.name!r}. Give the "
                "DataModule the model's own as task=."
            )

    def _check_vocabularies(self, data: TextDataModule) -> None:
        """Refuse a tokenizer that is not the model's, by the tokens themselves. It may have further tokens."""
        if self._vocabulary is None:
            return
        embeddings = token_ids.count_embeddings(self.net.config)
        found = {
            key: token_ids.difference(data.tokenizers[key], self._vocabulary, embeddings) for key in self._fields(data)
        }
        wrong = [(field, difference) for field, difference in found.items() if difference]
        # A model that was joined from two has a vocabulary for each side, and comes with one of them.
        if len(wrong) > hasattr(self.net.config, "decoder"):
            remedy = f"tokenizer={self.hparams.name!r}" if self._vocabulary else "the model's own as tokenizer="
            raise ValueError(
                f"The tokenizer of the {wrong[0][0]} is not that of {self.hparams.name}: {wrong[0][1]}. "
                f"Give the DataModule {remedy}."
            )

    def _start_run(self, data: TextDataModule, *splits: SplitName) -> None:
        with torch.inference_mode(False):  # new weights must stay trainable after a test
            self._match(data)
        if self._has_two_sides and "predict" in splits and data.encoder("target").lacks_languages:
            raise ValueError(LACKS_LANGUAGES)
        self.check_lengths(data, *splits)

    def _match(self, data: TextDataModule) -> None:
        """Take the data's added tokens, its pad id and its language."""
        self._check_vocabularies(data)
        fields = self._fields(data)
        for field in () if hasattr(self.net.config, "decoder") else fields:
            is_own = bool(self._vocabulary)
            self._has_new_tokens |= token_ids.add_embeddings(self.net, data.tokenizers[field], is_own=is_own)
        if self._has_new_tokens:
            self._weights.train_new_tokens()
        exported = fields[0] if self._has_two_sides else export.field_with_most_room(data.context().encoders)
        encoder = data.encoder(exported)
        self._encoding = export.Encoding(data.given_tokenizer(exported), encoder)
        self._tokenizer_options = export.tokenizer_options(encoder, getattr(data, "chat_template", None))
        self._end_ids = getattr(data, "end_ids", None)
        if data.has_split("train"):
            self._trained_on = {"data": type(data).__qualname__, "arguments": data.arguments()}
        self.hparams.pad_id = data.pad_id
        if not positions.has_pad_id(self.net.config):
            self.net.config.pad_token_id = data.pad_id
        if self._has_two_sides and not (target := data.encoder("target")).lacks_languages:
            token_ids.start_in_language(self.net, target, getattr(data, "decoder_start_id", None))
        self.describe_architecture()

    def _fields(self, data: TextDataModule) -> list[str]:
        return ["source", "target"] if self._has_two_sides else list(data.tokenizers)
