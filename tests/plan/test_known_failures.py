"""The two set-ups in examples/, which break hook-driven trainers, give PyTorch's unsharded answer.

Not crashing proves nothing: upstream, one workaround trains on with most gradients missing.
"""

import json

import pytest
from harness import compare, programs, reference

FREED_WEIGHTS = programs.ROOT / "examples/freed-weights.json"
UNOWNED_TENSOR = programs.ROOT / "examples/unowned-tensor.json"


@pytest.fixture(params=[FREED_WEIGHTS, UNOWNED_TENSOR], ids=lambda path: path.stem)
def example(request):
    return request.param


@pytest.fixture
def layout(example):
    """The example's options, but starting from the weights that the reference has."""
    return {"config": example, "from_scratch": False}


@pytest.fixture
def small(example, sgd_case):
    """Options that shrink the example's model and batch, and leave how it is run."""
    if example == FREED_WEIGHTS:
        maths = sgd_case(n_layer=4) | {"dropout": 0.1}
    else:
        maths = sgd_case("llama", num_hidden_layers=3)
    return maths | {"batch_size": 16, "steps": 3, "schedule": "constant", "lr": 0.2}


@pytest.mark.parametrize("paranoid", [False, True], ids=["plain", "paranoid"])
@pytest.mark.parametrize("ranks", [2, 8])
def test_in_fp32_every_weight_matches(check_parity, layout, small, ranks, paranoid):
    check_parity(small, **layout, precision="fp32", ranks=ranks, paranoid=paranoid)


def test_in_fp32_adam_matches(check_parity, layout, small):
    maths = small | {"optimizer": "adamw", "lr": 3e-3, "adam_eps": 1e-3}
    check_parity(maths, **layout, precision="fp32", ranks=2)


@pytest.mark.parametrize("ranks", [2, 8])
def test_in_16_bits_it_is_as_close_as_autocast(train, example, layout, small, ranks):
    precision = json.loads(example.read_text())["precision"]
    exact = reference.train(**small)
    autocast = reference.train(**small, precision=precision, loss_scale=65536)
    options = small | layout | {"shuffle": "off", "ranks": ranks}
    run = train(**options)
    assert run.column("loss_scale") == [65536] * 3
    compare.assert_as_close_as_autocast(run, exact, autocast)
    compare.assert_identical(train(**options, paranoid=True), run)


def test_the_first_plans_and_verifies_at_full_size_on_80_gib_devices():
    plan = programs.plan(config=FREED_WEIGHTS, memory_limit="80GiB")
    assert plan["parameters"] == 354_823_168
    # One unit that stays whole is gathered once a step, in 16 bits, replays or not.
    assert plan["gathered_bytes"] < 1.01 * 2 * plan["parameters"]


def test_the_second_plans_and_verifies_as_written(monkeypatch):
    monkeypatch.chdir(programs.ROOT)
    assert programs.plan(config=UNOWNED_TENSOR)["options"]["recompute"] == "non-reentrant"
