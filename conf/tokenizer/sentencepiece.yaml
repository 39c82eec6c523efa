# Subwords: loaded from model_file, or else trained on the training split. Needs the sentencepiece extra.
_target_: lightning_text_buckets.SentencePiece
model_file: null
vocab_size: null # 8000 when training
model_type: unigram # or bpe
character_coverage: 1.0
byte_fallback: false
normalization: identity # or a rule of SentencePiece's, such as nmt_nfkc
max_sentences: 1000000
