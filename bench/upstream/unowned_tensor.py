"""Shows PyTorch 2.0.0 losing track of a saved view under a non-reentrant checkpoint.

It takes one process and no sharding. The controls change the kind of checkpoint or give the first
block a residual, and must give the gradients of plain ops without a checkpoint.
"""

import argparse
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

ROWS, POSITIONS, WIDTH, LAYERS = 2, 4, 8, 2
DROPOUT = 0.0  # with dropout the op makes a new tensor, and saves no view
EPSILON = 1e-5
TOLERANCE = 1e-12  # fp64, by another formula
SYMPTOM = "No grad accumulator for a saved leaf"
MATCH = "gradients match"

Pair = tuple[torch.Tensor, torch.Tensor]
Norm = Callable[[torch.Tensor, torch.Tensor | None], Pair]


def inverse_rms(rows: torch.Tensor) -> torch.Tensor:
    return (rows.square().mean(-1, keepdim=True) + EPSILON).rsqrt()


def plain_norm(hidden: torch.Tensor, residual: torch.Tensor | None) -> Pair:
    total = functional.dropout(hidden, DROPOUT) + (0 if residual is None else residual)
    return total * inverse_rms(total), total


class FusedNorm(torch.autograd.Function):  # type: ignore[misc]
    """Dropout, the residual sum and RMSNorm as one op, which works on a matrix of rows."""

    @staticmethod
    def forward(context: Any, hidden: torch.Tensor, residual: torch.Tensor | None) -> Pair:
        total, context.mask = hidden.view(-1, WIDTH), 1.0
        if DROPOUT:
            context.mask = functional.dropout(torch.ones_like(total), DROPOUT)
            total = total * context.mask
        if residual is not None:
            total = total + residual.view(-1, WIDTH)
        context.has_residual = residual is not None
        context.save_for_backward(total)  # with nothing to drop or add, still a view of the input
        return (total * inverse_rms(total)).view_as(hidden), total.view_as(hidden)

    @staticmethod
    def backward(context: Any, from_norm: torch.Tensor, from_total: torch.Tensor) -> Pair:
        total = context.saved_tensors[0].view_as(from_norm)
        scale = inverse_rms(total)
        along_total = (from_norm * total).mean(-1, keepdim=True) * scale.square()
        gradient = from_total + scale * (from_norm - total * along_total)
        to_hidden = (gradient.reshape(-1, WIDTH) * context.mask).view_as(gradient)
        return to_hidden, gradient if context.has_residual else None


def block(
    norm: Norm, weight: torch.Tensor, hidden: torch.Tensor, residual: torch.Tensor | None
) -> Pair:
    normed, total = norm(hidden, residual)
    return functional.silu(normed @ weight), total


def gradients(norm: Norm, reentrant: bool | None, first_residual: bool = False) -> torch.Tensor:
    """All gradients in one vector. With `reentrant` None, there is no checkpoint."""
    torch.manual_seed(0)
    table = torch.randn(POSITIONS, WIDTH, dtype=torch.float64, requires_grad=True)
    weights = torch.randn(LAYERS, WIDTH, WIDTH, dtype=torch.float64, requires_grad=True)
    hidden = table[torch.randint(POSITIONS, (ROWS, POSITIONS))]
    residual = torch.zeros_like(hidden) if first_residual else None
    for layer in range(LAYERS):
        inputs = (norm, weights[layer], hidden, residual)
        if reentrant is None:
            hidden, residual = block(*inputs)
        else:
            hidden, residual = checkpoint(block, *inputs, use_reentrant=reentrant)
    (hidden + residual).square().mean().backward()
    return torch.cat([table.grad.flatten(), weights.grad.flatten()])


def attempt(name: str, reentrant: bool, first_residual: bool = False) -> str:
    expected = gradients(plain_norm, reentrant=None)
    try:
        error = float((gradients(FusedNorm.apply, reentrant, first_residual) - expected).norm())
        close = error <= TOLERANCE * float(expected.norm())
        outcome = MATCH if close else f"gradients differ by {error:.3g}"
    except RuntimeError as failure:
        outcome = str(failure).splitlines()[0]
    print(f"{name}: {outcome}")
    return outcome


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fixed", action="store_true", help="expect this PyTorch to have the fix")
    fixed = parser.parse_args().fixed

    print(f"Unowned tensor, on PyTorch {torch.__version__}")
    controls = [
        attempt("reentrant", reentrant=True),
        attempt("non-reentrant, with a first residual", reentrant=False, first_residual=True),
    ]
    outcome = attempt("non-reentrant", reentrant=False)
    if any(control != MATCH for control in controls):
        sys.exit("NOT reproduced: a control failed")
    if fixed and outcome != MATCH:
        sys.exit("NOT fixed")
    if not fixed and SYMPTOM not in outcome:
        sys.exit("NOT reproduced")
    print("fixed, as expected" if fixed else "reproduced")


if __name__ == "__main__":
    main()
