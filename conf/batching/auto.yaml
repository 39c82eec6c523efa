# max_tokens, in whose place ltb-train packs for an encoder-decoder that keeps packed rows apart.
defaults:
  - max_tokens
