# Your own pairs of texts whose vectors should be near. Give model.name a pretrained encoder.
defaults:
  - optional reference_model: huggingface # only a name, by which the commands choose their default model
  - optional own_tokenizer: huggingface # and their default tokenizer
  - _self_

_target_: lightning_text_buckets.EmbeddingDataModule
_convert_: all

# A split is a path, URL or glob, or a list of those; {path: ..., encoding: ...} for a CorpusFile;
# or {corpora: {name: split, ...}} for a Mix or NamedSets.
train: null
val: null
test: null
predict: null

anchor: anchor # a column, or {template: "query: {question}"}
positive: positive
negatives: null # one column or several; null takes negative, negatives, negative_1 and so on, and [] none
batch_size: 32 # the pairs of each rank in a step, which are each other's negatives
embed: anchor # or positive: what the rows to predict for are

extras: null # columns to carry into the batch and the predictions: [id], or with types, {price: float}
weight: null # the column of each row's weight
val_fraction: null
fold: null # [0, 5] validates on the first of five folds
train_fraction: null

tokenizer: ${oc.select:tokenizer,null} # or a Hub name or a path
batching: ${oc.select:batching,null} # how the texts of a step are encoded, and how many tokens at once
eval_batching: null # as for training; choose another with +batching@data.eval_batching=NAME
max_length: auto # a checkpoint's, or else the tokenizer's
min_length: 0
overlong: null # a long text is an error, unless max_length is set; or truncate, drop, error
overlap: null
truncation_side: null
header: null # files have one, unless the columns are positions
seed: ${oc.select:seed,0}
cache_dir: null
transform: null
scale_loss: null # whether a step's plain loss is a mean; null tells by its graph
streaming: false
buffer_size: 16384
steps_per_epoch: null
