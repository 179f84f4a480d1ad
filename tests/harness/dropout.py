"""Shardline's dropout masks, computed in NumPy from their definition and handed to PyTorch."""

import itertools
from unittest import mock

import numpy as np
import torch

LOW_HALF = 0xFFFFFFFF
RANDOM_DROPOUT = 0


def philox(key, *counter):
    """Philox4x32-10 (Salmon et al., 2011) of four broadcast counter words."""
    a, b, c, d = (np.array(word, np.uint64) for word in np.broadcast_arrays(*counter))
    low_key, high_key = key & LOW_HALF, key >> 32
    for _ in range(10):
        first, second = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        a, b, c, d = (
            second >> 32 ^ b ^ low_key,
            second & LOW_HALF,
            first >> 32 ^ d ^ high_key,
            first & LOW_HALF,
        )
        low_key, high_key = (low_key + 0x9E3779B9) & LOW_HALF, (high_key + 0xBB67AE85) & LOW_HALF
    return a, b, c, d


def kept(seed, step, site, rate, shape):
    """Which elements of an [examples, heads, positions, columns] tensor survive."""
    low, high, _, _ = philox(seed, step, 0, RANDOM_DROPOUT, 0)
    example, head, position, column = np.indices(shape)
    words = philox(int(high) << 32 | int(low), column // 8, position, example, site << 16 | head)
    bits = np.choose(column % 8 // 2, words).astype(np.int64) >> (column % 2 * 16) & 0xFFFF
    return bits >= int(rate * 65536 + 0.5)


def shardline_masks(family, seed, step):
    """A context in which one forward pass of a transformers model draws Shardline's masks.

    A block has three sites: its first norm, attention, its second norm. A norm's site masks what
    joins the residual just before it. So GPT-2 calls dropout once a site, in order, while the
    Llama family calls it in attention only.
    """
    sites = itertools.count() if family == "gpt2" else itertools.count(1, 3)

    def dropout(x, p, training, inplace=False):
        site = next(sites)
        if p == 0 or not training:
            return x
        shape = x.shape if x.ndim == 4 else (x.shape[0], 1, *x.shape[1:])
        return x * torch.from_numpy(kept(seed, step, site, p, shape)).view(x.shape) / (1 - p)

    return mock.patch("torch.nn.functional.dropout", dropout)
