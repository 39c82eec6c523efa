from .batching import (
    BatchingPolicy as BatchingPolicy,
    Buckets as Buckets,
    FixedSize as FixedSize,
    MaxTokens as MaxTokens,
    Packed as Packed,
    SortedPool as SortedPool,
)
from .callbacks.budget_finder import BudgetFinder as BudgetFinder
from .callbacks.lr_finder import LRFinder as LRFinder
from .callbacks.ordered_predictions import OrderedPredictions as OrderedPredictions
from .callbacks.padding_monitor import PaddingMonitor as PaddingMonitor
from .core.context import Context as Context
from .core.field import Field as Field
from .core.labels.labels import Labels as Labels
from .core.objective import Network as Network, Objective as Objective, Results as Results
from .core.parts import Part as Part, parts_of as parts_of
from .core.task import Task as Task
from .core.template import Template as Template
from .core.windows import Windows as Windows
from .corpus import CorpusError as CorpusError, CorpusFile as CorpusFile, Wanted as Wanted
from .corpus.sets import Mix as Mix, NamedSets as NamedSets
from .datamodules.base import TextDataModule as TextDataModule
from .datamodules.dataset import DatasetDataModule as DatasetDataModule
from .inference.predictor import Predictor as Predictor
from .loading.batch import IGNORED_LABEL as IGNORED_LABEL, Batch as Batch
from .loading.inputs import Derived as Derived, PerRow as PerRow, PerToken as PerToken, Tokens as Tokens
from .loading.leaks import check_packing as check_packing
from .loading.padding import PadCollate as PadCollate
from .loading.sampler import LengthBatchSampler as LengthBatchSampler
from .report.report import Report as Report
from .store.table import ExampleTable as ExampleTable
from .tasks.causal_lm.datamodule import CausalLMDataModule as CausalLMDataModule
from .tasks.classification.datamodule import ClassificationDataModule as ClassificationDataModule
from .tasks.embedding.datamodule import EmbeddingDataModule as EmbeddingDataModule
from .tasks.preference.datamodule import PreferenceDataModule as PreferenceDataModule
from .tasks.question_answering.datamodule import QuestionAnsweringDataModule as QuestionAnsweringDataModule
from .tasks.seq2seq.datamodule import Seq2SeqDataModule as Seq2SeqDataModule
from .tasks.token_classification.datamodule import TokenClassificationDataModule as TokenClassificationDataModule
from .tokens import (
    CharVocab as CharVocab,
    SentencePiece as SentencePiece,
    TokenIds as TokenIds,
    Tokenizer as Tokenizer,
    WordVocab as WordVocab,
)
