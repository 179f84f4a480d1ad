"""What it means for a run to match the reference, or another run."""

import pytest
import torch

from harness.models import read_parameters, read_weights

# fp32 sums taken in another order differ by about 1e-7 a step; these leave room for that to grow
# over ten steps, and for nothing else.
LOSS_TOLERANCE = 1e-5
GRADIENT_TOLERANCE = 1e-4


def assert_metrics_match(run, expected):
    assert run.column("tokens") == expected.tokens
    assert run.column("lr") == pytest.approx(expected.lr, rel=1e-6, abs=0)
    assert run.column("loss") == pytest.approx(expected.loss, abs=LOSS_TOLERANCE)
    assert run.column("grad_norm") == pytest.approx(expected.grad_norm, rel=GRADIENT_TOLERANCE)
    assert not any(run.column("skipped"))


def assert_moved_alike(weights, expected, start):
    """Each tensor is judged by how far it moved, since weights barely move beside their size."""
    assert weights.keys() == expected.keys()
    for name, want in expected.items():
        change = (want - start[name]).abs().max().item()
        rounding = 2 * torch.finfo(torch.float32).eps * want.abs().max().item()
        assert change > 300 * rounding, f"{name} moved too little to judge: raise the learning rate"
        error = (weights[name] - want).abs().max().item()
        assert error <= GRADIENT_TOLERANCE * change + rounding, f"{name}, which moved by {change}"


def assert_weights_match(run, expected):
    assert_moved_alike(read_parameters(run.model), expected.weights, expected.start)


def assert_matches(run, expected):
    assert_metrics_match(run, expected)
    assert_weights_match(run, expected)


def assert_same_weights(folder, other):
    weights, others = read_weights(folder), read_weights(other)
    assert weights.keys() == others.keys()
    for name, tensor in weights.items():
        assert torch.equal(
            *(each.flatten().view(torch.uint8) for each in (tensor, others[name]))
        ), name


def assert_identical(run, other):
    for field in ("loss", "grad_norm"):
        assert run.column(field) == other.column(field)
    assert_same_weights(run.model, other.model)


def distance(weights, others):
    """The Euclidean distance over the tensors that `others` names."""
    return torch.cat([(weights[name] - others[name]).flatten() for name in others]).norm().item()


def assert_as_close_as_autocast(run, exact, autocast):
    """A 16-bit run's weights may stray from fp32 twice as far as PyTorch's own 16-bit run's do."""
    ours = distance(read_parameters(run.model), exact.weights)
    theirs = distance(autocast.weights, exact.weights)
    assert theirs < 0.1 * distance(exact.start, exact.weights), "too noisy a case to judge"
    assert ours <= 2 * theirs
    assert ours > theirs / 20, "so close to fp32 that nothing was stored in 16 bits"
    # A single number's error is too much a matter of luck to compare with autocast's. A mean of
    # many roundings is within one.
    rounding = torch.finfo(autocast.activation_type).eps
    assert run.column("loss") == pytest.approx(exact.loss, abs=rounding)
    assert run.column("grad_norm") == pytest.approx(exact.grad_norm, rel=rounding)
