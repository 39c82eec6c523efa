# Your own pairs of a chosen and a rejected answer. They train model.name by DPO, or with +model.objective=reward.
defaults:
  - optional reference_model: huggingface # only a name, by which the commands choose their default model
  - optional own_tokenizer: huggingface # and their default tokenizer
  - _self_

_target_: lightning_text_buckets.PreferenceDataModule
_convert_: all

# A split is a path, URL or glob, or a list of those; {path: ..., encoding: ...} for a CorpusFile;
# {prompt: ..., chosen: ..., rejected: ...} for line-aligned files; or {corpora: {name: split, ...}} for a Mix or NamedSets.
train: null
val: null
test: null
predict: null

prompt: null # by default prompt, conversations or messages, or else what the answers begin with
chosen: chosen # a text, a message or a list of messages
rejected: rejected
chat: false # true makes chats of plain texts
chat_template: null # Jinja or its path, in place of the tokenizer's
tools: null # the column of a chat's tools: by default tools, where rows have it; false leaves them out
system: null # likewise, the column of its system turn
roles: null # further names for roles: 'data.roles={customer: user, agent: assistant}'

extras: null # columns to carry into the batch and the predictions: [id], or with types, {price: float}
weight: null # the column of each row's weight
val_fraction: null
fold: null # [0, 5] validates on the first of five folds
train_fraction: null

tokenizer: ${oc.select:tokenizer,null} # or a Hub name or a path
batching: ${oc.select:batching,null}
eval_batching: null # as for training; choose another with +batching@data.eval_batching=NAME
max_length: auto # of the prompt with either answer: a checkpoint's, or else the tokenizer's
min_length: 0
overlong: null # an error unless max_length is set; or truncate, drop, error
overlap: null # pairs have no windows
truncation_side: null # right keeps the start of a long prompt
header: null # files have one, unless the columns are positions
seed: ${oc.select:seed,0}
cache_dir: null
transform: null
scale_loss: null # whether a step's plain loss is a mean; null tells by its graph
streaming: false # only for a reward model
buffer_size: 16384
steps_per_epoch: null
