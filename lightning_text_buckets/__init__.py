"""Length-aware batching for text models in PyTorch Lightning."""
