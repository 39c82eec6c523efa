"""Runs in each Python that a test starts. Collecting garbage takes half the time of importing Lightning and exiting."""

import atexit
import gc

gc.set_threshold(1_000_000)
atexit.register(gc.freeze)
