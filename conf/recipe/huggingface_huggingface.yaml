# @package _global_
# Preferences, embeddings and question answering fine-tune a pretrained model, which overfits within a few epochs.
trainer:
  max_epochs: 3
