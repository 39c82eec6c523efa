# Your own labelled text.
_target_: lightning_text_buckets.ClassificationDataModule
_convert_: all

# A split is a path, URL or glob, or a list of those; {path: ..., encoding: ...} for a CorpusFile;
# {text: ..., label: ...} for line-aligned files; or {corpora: {name: split, ...}} for a Mix or NamedSets.
train: null
val: null
test: null
predict: null

text: text # a name or a position, or {template: "{title} {body}"}; or a list of two for pairs
label: label # or, for multilabel, a list with a column of 0 and 1 for each class
task: null # multiclass, multilabel or regression; by default a checkpoint's, or else multiclass
classes: null # those of train, sorted
label_separator: ","
multi_hot: false # true where a row has a 0 or 1 for each class
decimal_comma: false
unlabelled: null # labels whose rows are dropped, such as [-1]
class_weights: null # balanced, or a mapping by class

extras: null # columns to carry into the batch and the predictions: [id], or with types, {price: float}
weight: null # the column of each row's weight
val_fraction: null
fold: null # [0, 5] validates on the first of five folds
train_fraction: null

tokenizer: ${oc.select:tokenizer,null} # or a Hub name, a path, or a mapping by field
batching: ${oc.select:batching,null}
eval_batching: null # as for training; choose another with +batching@data.eval_batching=NAME
max_length: auto # a checkpoint's, or else the tokenizer's; a number, or a mapping by field, as is min_length
min_length: 0
overlong: null # an error, unless max_length is set; or split, truncate, drop, error
overlap: null # the tokens that windows share
truncation_side: null # left keeps the end of a long text
header: null # files have one, unless the columns are positions
seed: ${oc.select:seed,0}
cache_dir: null
transform: null
scale_loss: null # whether a step's plain loss is a mean; null tells by its graph
streaming: false
buffer_size: 16384
steps_per_epoch: null
