"""Hydra configs, shipped as ``lightning_text_buckets.conf``."""
