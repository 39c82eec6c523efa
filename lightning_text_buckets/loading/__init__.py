"""From a plan and a token store to batches: sampler, collate, loader and streams. Needs no Lightning."""
