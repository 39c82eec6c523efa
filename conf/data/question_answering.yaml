# Your own questions, whose answers are spans of a context. Give model.name a pretrained encoder.
defaults:
  - optional reference_model: huggingface # only a name, by which the commands choose their default model
  - optional own_tokenizer: huggingface # and their default tokenizer
  - _self_

_target_: lightning_text_buckets.QuestionAnsweringDataModule
_convert_: all

# A split is a path, URL or glob, or a list of those; {path: ..., encoding: ...} for a CorpusFile;
# or {corpora: {name: split, ...}} for a Mix or NamedSets. JSON may be nested as SQuAD's is.
train: null
val: null
test: null
predict: null

question: question
context: context
answers: answers # as SQuAD or datasets has them, or texts alone; or two columns, [texts, starts]
no_answer: null # whether the model may answer nothing; it may if it was trained on questions without an answer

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
overlong: null # a long context is split into windows; or truncate, drop, error
overlap: null # the tokens that windows share; a quarter of max_length
truncation_side: null
header: null # files have one, unless the columns are positions
seed: ${oc.select:seed,0}
cache_dir: null
transform: null
scale_loss: null # whether a step's plain loss is a mean; null tells by its graph
streaming: false
buffer_size: 16384
steps_per_epoch: null
