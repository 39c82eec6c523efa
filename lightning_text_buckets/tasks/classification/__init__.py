"""Texts, or pairs of texts, with a class, several classes or a score each."""
