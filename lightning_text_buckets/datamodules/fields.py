"""Checkpoints that pickled a ``Field`` among their hyperparameters name this module."""

from lightning_text_buckets.tasks.field import Field as Field
