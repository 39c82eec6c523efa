"""From a config, typed or saved in a checkpoint, to the objects that it names."""
