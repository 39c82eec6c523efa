"""Callbacks that tune a run, watch it, and gather its predictions."""
