"""Fast, exact length-aware batching for text models in PyTorch Lightning."""

import lazy_loader

from lightning_text_buckets.common.moved import find_moved_classes

find_moved_classes()

# The names in __init__.pyi are imported on first use, so that the sampler brings in no Lightning, nor a policy torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
