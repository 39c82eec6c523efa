# A pretrained model with its own tokenizer, for any kind of data. Needs the hf extra.
defaults:
  - optional own_tokenizer: huggingface # only a name, by which the commands choose their default tokenizer
  - _self_

_target_: lightning_text_buckets.models.HuggingFaceModel.from_data
name: ??? # a Hub name, or the folder of a model or of adapters
head_classes: null # the data's name for each class of a trained head, in the head's order
new_head: false # true trains a new head, in place of a trained one
max_new_tokens: null # follows the longest target
num_beams: 1 # one is greedy decoding
length_penalty: 1.0 # above 1 favours long texts among the beams
text_metrics: [bleu, chrf, rouge] # with [], evaluation generates nothing
generation: {} # other options of transformers, as in +model.generation.no_repeat_ngram_size=3
bleu_tokenizer: null # one of sacreBLEU's; by default it fits each row's script
generate_in_validation: true # with false, only the test and a monitor of val/bleu or the like generate
lora: null # true, or options of peft such as {r: 16}. Needs the lora extra
dtype: null # float32 by default; bfloat16 halves the frozen weights under lora, and auto is the model's own
gradient_checkpointing: false # true saves memory, and computes each layer twice
pretrained_options: {} # other options of from_pretrained, as in +model.pretrained_options.revision=v2
attn_implementation: null
label_smoothing: 0.0
optimizer: ${oc.select:optimizer,null} # null is AdamW
scheduler: ${oc.select:scheduler,null} # null is the linear one
weight_decay: null # the optimizer's: 0.01 for AdamW
lr: null # found by LRFinder, or else the model's default
max_suggested_lr: null # the most that LRFinder may suggest; by default 1e-4, and 1e-3 with lora
architecture: null # filled in from a checkpoint
