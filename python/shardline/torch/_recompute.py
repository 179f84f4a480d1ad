"""Puts blocks under PyTorch's checkpoints. Sharding needs to know nothing of it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from shardline._errors import InputError
from shardline.torch._autograd import ANCHOR, tensors_in
from shardline.torch._blocks import find_blocks

KEPT_OPS = (
    "mm",
    "addmm",
    "bmm",
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
)


def reentrant_checkpoint(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """PyTorch's sees only tensors that are positional arguments, and gives the weights no
    gradients unless one of those needs a gradient."""

    def stays_whole(value: Any) -> bool:  # so that the block can fill a list that it is given
        plain = not any(tensor.requires_grad for tensor in tensors_in(value))
        return plain and isinstance(value, list | dict) and value is not kwargs

    leaves, structure = pytree.tree_flatten((args, kwargs), stays_whole)
    shapes = []

    def flat(_anchor: torch.Tensor, *leaves: Any) -> tuple[Any, ...]:
        args, kwargs = pytree.tree_unflatten(leaves, structure)
        outputs, shape = pytree.tree_flatten(function(*args, **kwargs))
        shapes.append(shape)
        return tuple(outputs)

    outputs = checkpoint(flat, ANCHOR, *leaves, use_reentrant=True)
    return pytree.tree_unflatten(outputs, shapes[0])


def checkpointing(mode: str) -> Callable[..., Any]:
    if mode == "reentrant":
        return reentrant_checkpoint
    if mode == "selective":
        kept = [getattr(torch.ops.aten, name).default for name in KEPT_OPS]
        contexts = partial(create_selective_checkpoint_contexts, kept)
        return partial(checkpoint, use_reentrant=False, context_fn=contexts)
    return partial(checkpoint, use_reentrant=False)


def plan_recomputation(model: nn.Module, mode: str) -> tuple[list[Any], list[nn.Module]]:
    """transformers' models, which must turn their caches off for it, and the other blocks."""
    if mode == "none":
        return [], []
    able: list[Any] = []
    covered: set[nn.Module] = set()
    for module in model.modules():
        if module not in covered and getattr(
            type(module), "supports_gradient_checkpointing", False
        ):
            able.append(module)
            covered.update(module.modules())
    blocks = [block for block in find_blocks(model) if block not in covered]
    if not able and not blocks:
        raise InputError(
            f"recompute finds no repeated blocks in this {type(model).__name__}; "
            "use torch.utils.checkpoint in its forward instead"
        )
    return able, blocks


def is_cache(value: Any) -> bool:
    return hasattr(type(value), "get_seq_length")


def recompute(able: list[Any], blocks: list[nn.Module], mode: str) -> None:
    function = checkpointing(mode)
    for model in able:
        model._set_gradient_checkpointing(enable=True, gradient_checkpointing_func=function)

    def forward(block: nn.Module, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # A replay would add to a KV cache again. Training does without one, as in transformers.
        caches = [each for each in (*args, *kwargs.values()) if is_cache(each)]
        needs_cache = any(not block.training or cache.get_seq_length() for cache in caches)
        if needs_cache or not torch.is_grad_enabled():
            return inner(*args, **kwargs)
        args = tuple(None if is_cache(each) else each for each in args)
        kwargs = {name: None if is_cache(each) else each for name, each in kwargs.items()}
        return function(inner, *args, **kwargs)

    for block in blocks:
        block.forward = partial(forward, block, block.forward)
