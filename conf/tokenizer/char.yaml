# Characters, counted from the training split.
_target_: lightning_text_buckets.CharVocab
