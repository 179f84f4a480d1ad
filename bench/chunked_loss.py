"""A head and its loss in plain PyTorch that never hold all the logits, as Shardline's do not.

Each chunk of tokens makes its gradients at once, and torch.compile fuses its cross entropy.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutput

CHUNK_TOKENS = 2048
NO_TARGET = -100
Chunk = Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]


def one_chunk(
    hidden: Tensor, weight: Tensor, targets: Tensor, scale: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Gives the chunk's part of the loss, and its gradients for `hidden` and `weight`."""
    logits = (hidden @ weight.T).float()
    scales = (targets != NO_TARGET)[:, None] * scale
    wanted = torch.arange(len(weight), device=weight.device) == targets[:, None]
    log_sums = logits.logsumexp(1, keepdim=True)
    losses = log_sums - logits.gather(1, targets.clamp(min=0)[:, None])
    dlogits = (((logits - log_sums).exp() - wanted.float()) * scales).to(weight.dtype)
    return (losses * scales).sum(), dlogits @ weight, dlogits.T @ hidden


class HeadLoss(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor, targets: Tensor, run: Chunk) -> Any:
        scale = 1 / (targets != NO_TARGET).sum()
        loss, dhidden, dweight = torch.zeros_like(scale), [], torch.zeros_like(weight)
        for rows, ids in zip(hidden.split(CHUNK_TOKENS), targets.split(CHUNK_TOKENS), strict=True):
            part, drows, term = run(rows.detach(), weight.detach(), ids, scale)
            loss += part
            dhidden.append(drows)
            dweight += term
        context.save_for_backward(torch.cat(dhidden), dweight)
        return loss

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        dhidden, dweight = context.saved_tensors
        return dhidden * gradients[0], dweight * gradients[0], None, None


def use_chunked_loss(model: Any, compiled: bool) -> None:
    """Replaces a transformers model's forward pass with one that gives only the loss."""
    run: Chunk = torch.compile(one_chunk) if compiled else one_chunk
    head_loss: Any = HeadLoss

    def forward(input_ids: Tensor, labels: Tensor) -> Any:
        hidden = model.base_model(input_ids).last_hidden_state.flatten(0, 1)
        targets = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=NO_TARGET).flatten()
        return CausalLMOutput(loss=head_loss.apply(hidden, model.lm_head.weight, targets, run))

    model.forward = forward
