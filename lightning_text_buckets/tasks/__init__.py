"""A folder for each kind of corpus, with its task, its objective, its metrics and its DataModule."""
