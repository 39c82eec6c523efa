# A small Transformer encoder-decoder, for data=seq2seq.
_target_: lightning_text_buckets.models.TransformerSeq2Seq.from_data
width: 128
layers: 1
heads: 4
dropout: 0.1
max_new_tokens: null # follows the longest target
num_beams: 1 # one is greedy decoding
length_penalty: 1.0 # above 1 favours long texts among the beams
text_metrics: [bleu, chrf, rouge] # with [], evaluation generates nothing
bleu_tokenizer: null # one of sacreBLEU's; by default it fits each row's script
label_smoothing: 0.0
optimizer: ${oc.select:optimizer,null} # null is AdamW
scheduler: ${oc.select:scheduler,null} # null is the linear one
weight_decay: null # the optimizer's: 0.01 for AdamW
lr: null # found by LRFinder, or else the model's default
max_suggested_lr: null # the most that LRFinder may suggest
