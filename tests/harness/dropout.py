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


# A block's sites are its norms, its bare residual sums and its attention, in order. Each entry has
# their count, and those at which transformers calls dropout. A norm's site masks what joins the
# residual just before it, so the last of a block's may be the next block's first.
BLOCK_SITES = {
    "gpt2": (3, [1, 2, 3]),
    "gpt_neox": (3, [1, 2, 3]),
    "parallel gpt_neox": (4, [1, 3, 4]),
    "phi3": (3, [1, 2, 3]),
    "cohere2": (3, [1]),
    "gemma2": (5, [1]),
    "gemma3_text": (5, [1]),
    "glm4": (5, [1]),
    "olmo2": (7, [3]),
    "olmo3": (7, [3]),
    "olmoe": (5, [3]),
    "gemma4_text": (8, [1]),  # with per-layer embeddings
}


def dropout_sites(config):
    family = config.model_type
    parallel = getattr(config, "use_parallel_residual", False)
    count, within = BLOCK_SITES.get("parallel " * parallel + family, (3, [1]))
    if family in ("gpt2", "gpt_neox"):
        yield 0  # the embedding's
    if family.startswith("qwen3_5"):  # a delta net has no site
        first = 0
        for kind in config.get_text_config().layer_types:
            attends = kind == "full_attention"
            yield from [first + 1] * attends
            first += 2 + attends
    for first in itertools.count(0, count):
        yield from (first + site for site in within)


def shardline_masks(config, seed, step):
    """A context in which one forward pass of a transformers model draws Shardline's masks."""
    sites = dropout_sites(config)

    def dropout(x, p, training, inplace=False):
        site = next(sites)
        if p == 0 or not training:
            return x
        shape = x.shape if x.ndim == 4 else (x.shape[0], 1, *x.shape[1:])
        return x * torch.from_numpy(kept(seed, step, site, p, shape)).view(x.shape) / (1 - p)

    return mock.patch("torch.nn.functional.dropout", dropout)
