"""A trained model with its DataModule, from a checkpoint, an export or the Hub."""
