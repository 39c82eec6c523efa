"""The DataModules: corpora, tokens, plans and loaders, joined to Lightning."""
