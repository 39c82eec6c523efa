"""Small tools that every layer may use, and that know nothing of corpora, batches or models."""
