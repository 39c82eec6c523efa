"""Encoded rows as flat arrays, and the cache that keeps them on disk."""
