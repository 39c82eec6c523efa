"""SentencePiece models, loaded or trained."""

import base64
import heapq
import io
import os
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa
import xxhash

from lightning_text_buckets.common.arguments import one_of, store_checked, whole_number
from lightning_text_buckets.common.plain import digest
from lightning_text_buckets.store.ragged import Ragged
from lightning_text_buckets.tokens.base import Ranges, Tokenizer, Trainable, training_text
from lightning_text_buckets.tokens.vocabulary import BOS, EOS, PAD, UNK

_DEFAULT_SIZE = 8000
_TRAINING_THREADS = 4  # fixed, because the model depends on how sums are divided among threads


@dataclass(frozen=True)
class SentencePiece(Trainable):
    """A SentencePiece model: the one in `model_file`, or else one trained on the training text.

    Args:
        model_file: A `.model` file. The other options are for training, and do not go with it.
        vocab_size: The most ids (8,000 unless given). A small corpus gives fewer.
        model_type: "unigram" or "bpe".
        character_coverage: The share of the text's characters that get an id.
        byte_fallback: Whether other characters become bytes, in place of `<unk>`.
        normalization: One of SentencePiece's rules, such as "nmt_nfkc". The default changes nothing.
        max_sentences: The most distinct rows to train on. They are chosen by hash, whatever their order.
    """

    model_file: str | os.PathLike[str] | None = None
    _: KW_ONLY
    vocab_size: int | None = None
    model_type: Literal["unigram", "bpe"] = "unigram"
    character_coverage: float = 1.0
    byte_fallback: bool = False
    normalization: str = "identity"
    max_sentences: int = 1_000_000

    def __post_init__(self) -> None:
        if self.model_file is not None and not isinstance(self.model_file, str | os.PathLike):
            raise TypeError(f"model_file must be a path, but got {self.model_file!r}. A size is vocab_size=.")
        if self.vocab_size is not None:
            if self.model_file is not None:
                raise ValueError("Give SentencePiece a model_file to load or a vocab_size to train, not both.")
            store_checked(self, whole_number, "vocab_size", 5)
        store_checked(self, whole_number, "max_sentences", 1)
        one_of("model_type", self.model_type, ("unigram", "bpe"))
        if not 0.98 <= self.character_coverage <= 1:
            raise ValueError(f"character_coverage must be from 0.98 to 1, but got {self.character_coverage!r}")

    @property
    def fingerprint(self) -> str:
        if self.model_file is not None:
            return Subwords.load(Path(self.model_file)).fingerprint
        return digest(["sentencepiece with every space", asdict(self)])

    def fit(self, texts: Iterable[pa.Array]) -> Tokenizer:
        if self.model_file is not None:
            return Subwords.load(Path(self.model_file))
        trainer = _library().SentencePieceTrainer
        sentences = _sample(texts, self.max_sentences)
        if not sentences:
            raise ValueError("SentencePiece cannot be trained: the training split has no text.")
        model = io.BytesIO()
        try:
            trainer.train(
                # The trainer drops the line breaks that end a sentence, which would leave them unknown.
                sentence_iterator=(text + " " * text.endswith(("\r", "\n")) for text in sentences),
                model_writer=model,
                vocab_size=self.vocab_size or _DEFAULT_SIZE,
                hard_vocab_limit=False,
                model_type=self.model_type,
                character_coverage=self.character_coverage,
                byte_fallback=self.byte_fallback,
                normalization_rule_name=self.normalization,
                remove_extra_whitespaces=self.normalization != "identity",
                max_sentence_length=1 << 30,  # longer rows would be skipped in silence
                pad_id=PAD,
                unk_id=UNK,
                bos_id=BOS,
                eos_id=EOS,
                num_threads=_TRAINING_THREADS,
                minloglevel=2,
            )
        except (RuntimeError, OSError, ValueError) as error:
            raise ValueError(f"{self} cannot be trained: {error}") from error
        return Subwords(model.getvalue())


class Subwords(Tokenizer):
    """The tokenizer for a serialized SentencePiece model."""

    _kind = "sentencepiece"

    def __init__(self, model: bytes) -> None:
        self._model = model
        self._processor = processor = _library().SentencePieceProcessor()
        processor.load_from_serialized_proto(model)
        found = processor.pad_id(), processor.bos_id(), processor.eos_id(), processor.unk_id()
        pad_id, self.bos_id, self.eos_id, self.unk_id = (None if id_ < 0 else id_ for id_ in found)
        self.pad_id = next(id_ for id_ in (pad_id, self.eos_id, self.unk_id) if id_ is not None)
        self.decoder_start_id = self.pad_id if self.bos_id is None else self.bos_id  # T5's model has no BOS

    @classmethod
    def load(cls, path: Path) -> "Subwords":
        try:
            return cls(path.expanduser().read_bytes())
        except RuntimeError as error:
            raise ValueError(f"{path} is not a SentencePiece model: {error}") from error

    @classmethod
    def restore(cls, state: Mapping[str, Any]) -> "Subwords":
        return cls(base64.b64decode(state["model"]))

    def __reduce__(self) -> tuple[type["Subwords"], tuple[bytes]]:
        return Subwords, (self._model,)

    @property
    def vocab_size(self) -> int:
        return self._processor.get_piece_size()

    def _content(self, texts: pa.Array, target: bool) -> Ragged:
        return Ragged.from_lists(self._processor.encode(texts.to_pylist()) if len(texts) else [])

    def _ranges(self, texts: pa.Array) -> tuple[Ragged, Iterable[Ranges]]:
        found = (self._processor.encode(text, return_type="offset_mapping") for text in texts.to_pylist())
        return self._content(texts, target=False), (each["offsets"] for each in found)

    def _text(self, ids: list[int]) -> str:
        return self._processor.decode(ids) if ids else ""

    def _token_id(self, token: str) -> int | None:
        id_ = self._processor.piece_to_id(token)
        return id_ if self._processor.id_to_piece(id_) == token else None

    def _state(self) -> dict[str, Any]:
        return {"model": base64.b64encode(self._model).decode()}


def _sample(texts: Iterable[pa.Array], size: int) -> list[str]:
    """The `size` distinct rows of lowest hash."""

    def lowest(rows: set[str]) -> list[str]:
        return heapq.nsmallest(size, rows, key=lambda row: xxhash.xxh3_128_digest(row.encode()))

    kept: set[str] = set()
    for block in training_text(texts):
        kept.update(filter(str.strip, block.to_pylist()))
        if len(kept) > 2 * size:
            kept = set(lowest(kept))
    return lowest(kept)


def _library() -> Any:
    try:
        import sentencepiece
    except ImportError as error:
        raise ImportError("SentencePiece needs: pip install 'lightning-text-buckets[sentencepiece]'") from error
    return sentencepiece
