"""Turns a loss that is written in PyTorch into a weight for each target."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardline._batch import Batch
from shardline._errors import InputError

LossFunction = Callable[[Any], Any]


def differentiate(
    function: LossFunction, logprobs: NDArray[np.float32], batch: Batch
) -> tuple[float, NDArray[np.float32]]:
    """This rank's term of the loss, and the weights that give the step its gradient."""
    import torch  # only a caller who has it gets here

    with torch.inference_mode(False), torch.enable_grad():
        leaf = torch.from_numpy(logprobs).to(batch.device).requires_grad_()
        loss = function(leaf.clone())  # which may be changed in place
        if not isinstance(loss, torch.Tensor) and not logprobs.size:
            return 0.0, logprobs
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            found = f"the shape {tuple(loss.shape)}" if hasattr(loss, "shape") else repr(type(loss))
            raise InputError(f"loss must return a tensor of one number, not {found}")
        if loss.requires_grad:
            torch.autograd.backward(loss)
    term = float(loss.detach())
    if not math.isfinite(term):
        raise InputError(f"loss returned {term}; it must be finite")
    if not logprobs.size:
        return term, logprobs
    if leaf.grad is None:
        raise InputError("loss returned a tensor that has no gradient by the log-probabilities")
    weights = np.where(batch.targets(), -leaf.grad.cpu().numpy(), np.float32(0))
    if not np.isfinite(weights).all():
        row, position = np.argwhere(~np.isfinite(weights))[0]
        raise InputError(f"row {row}, position {position}: the gradient of loss is not finite")
    return term, weights
