# Your own sentences with a tag for each word, or raw text with spans.
defaults:
  - optional reference_model: tagger # only a name, by which the commands choose their default model
  - _self_

_target_: lightning_text_buckets.TokenClassificationDataModule
_convert_: all

# A split is a path, URL or glob, or a list of those; {path: ..., encoding: ...} for a CorpusFile;
# {words: ..., tags: ...} for line-aligned files; or {corpora: {name: split, ...}} for a Mix or NamedSets.
train: null
val: null
test: null
predict: null

words: null # a name or a position; by default the column words or, in CoNLL, the first
tags: null # by default the column tags or, in CoNLL, the last
text: null # in place of words, a column of raw text; predictions are then entities with their offsets
spans: null # in place of tags, a column of character spans; with text, by default the column spans
unit: null # what gets a tag in raw text: token or word; by default a token, or what the model was trained on
classes: null # those of train: O, and then the rest sorted
class_weights: null # balanced, or a mapping by tag such as {O: 0.2}

extras: null # columns to carry into the batch and the predictions: [id], or with types, {price: float}
weight: null # the column of each row's weight
val_fraction: null
fold: null # [0, 5] validates on the first of five folds
train_fraction: null

tokenizer: ${oc.select:tokenizer,null} # or a Hub name or a path
batching: ${oc.select:batching,null}
eval_batching: null # as for training; choose another with +batching@data.eval_batching=NAME
max_length: auto # a checkpoint's, or else the tokenizer's
min_length: 0
overlong: null # a long sentence is split into windows; or drop, error
overlap: null # the tokens that windows share; by default a quarter of max_length
header: null # files have one, unless the columns are positions
seed: ${oc.select:seed,0}
cache_dir: null
transform: null
scale_loss: null # whether a step's plain loss is a mean; null tells by its graph
streaming: false
buffer_size: 16384
steps_per_epoch: null
