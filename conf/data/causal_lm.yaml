# Your own prompts and completions, chats, or plain text.
defaults:
  - optional reference_model: decoder # only a name, by which the commands choose their default model
  - _self_

_target_: lightning_text_buckets.CausalLMDataModule
_convert_: all

# A split is a path, URL or glob, or a list of those; {path: ..., encoding: ...} for a CorpusFile;
# {prompt: ..., completion: ...} for line-aligned files; or {corpora: {name: split, ...}} for a Mix or NamedSets.
train: null
val: null
test: null
predict: null

# Set prompt and completion, or messages, or text. With none, the columns prompt and completion are read.
prompt: null # a name or a position, several as [instruction, input], or {template: "Question: {question} Answer:"}
completion: null
chat: false # true makes a chat of the prompt and the completion
messages: null # the column of chats
chat_template: null # Jinja or its path, in place of the tokenizer's
tools: null # the column of a chat's tools: by default tools, where rows have it; false leaves them out
system: null # likewise, the column of its system turn
roles: null # further names for roles: 'data.roles={customer: user, agent: assistant}'
text: null # the column of texts that are learned whole, or of token ids
labels: null # for token ids, the column with a label for each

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
overlong: null # plain text is split, and the rest is an error unless max_length is set; or truncate, drop, error
overlap: null # the tokens that windows share
truncation_side: null # right keeps the start of a long prompt, and left the end of a plain text
header: null # files have one, unless the columns are positions
seed: ${oc.select:seed,0}
cache_dir: null
transform: null
scale_loss: null # whether a step's plain loss is a mean; null tells by its graph
streaming: false
buffer_size: 16384
steps_per_epoch: null
