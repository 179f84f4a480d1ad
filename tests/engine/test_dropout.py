"""A dropout mask depends on what it masks, not on who computes it or how often."""

import itertools

import pytest
from harness import compare, dropout


def test_the_references_philox_gives_the_published_answer():
    # From Random123's known-answer vectors; the inputs are the digits of pi.
    words = dropout.philox(0x299F31D0A4093822, 0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344)
    assert [int(word) for word in words] == [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]


@pytest.mark.parametrize(("ranks", "micro_batch"), [(1, 6), (2, 2), (3, 1)])
def test_gradients_match_pytorch_given_the_same_masks(check_parity, sgd_case, ranks, micro_batch):
    maths = sgd_case() | {"dropout": 0.1, "seed": 2**40 + 7}
    check_parity(maths, ranks=ranks, micro_batch=micro_batch, wrap="root", recompute="reentrant")


def test_each_of_the_configs_rates_applies_in_its_own_place(check_parity, sgd_case):
    check_parity(sgd_case(embd_pdrop=0.05, attn_pdrop=0.3, resid_pdrop=0.15))


@pytest.mark.parametrize("rate", [0.1, 0.3])
def test_recomputing_and_wrapping_change_no_bit(train, sgd_case, rate):
    options = sgd_case() | {"optimizer": "adamw", "lr": 1e-3, "clip": 1, "steps": 10}
    options |= {"ranks": 2, "micro_batch": 2}
    modes = ["none", "reentrant", "non-reentrant", "selective"]
    layouts = itertools.product(modes, ["block", "root"] if rate == 0.1 else ["block"])
    first, *others = (
        train(**options, dropout=rate, recompute=mode, wrap=wrap) for mode, wrap in layouts
    )
    for run in others:
        compare.assert_identical(run, first)
    assert train(**options, dropout=0).column("loss")[0] != first.column("loss")[0]
