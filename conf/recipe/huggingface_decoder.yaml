# @package _global_
# A pretrained decoder overfits within a few epochs, and generating costs it many times what the loss does.
trainer:
  max_epochs: 3
model:
  generate_in_validation: false
