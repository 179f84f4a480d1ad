"""Importing this hides all existing objects from the garbage collector.

PyTorch and transformers leave a million that never die. Without this, each full collection walks
them, and in a forked process it also copies their pages.
"""

import gc

gc.freeze()
