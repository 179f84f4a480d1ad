"""Training GPT-2 gives what unsharded PyTorch gives, however the work is divided."""

import numpy as np
import pytest
from harness import compare, programs, reference

# With the usual epsilon, Adam blows up the rounding noise in a gradient that is really zero (that
# of the keys' bias), so weights can be compared only under a larger one.
ADAMW = {"optimizer": "adamw", "lr": 3e-3, "adam_eps": 1e-3}


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_sgd_matches_pytorch_in_every_weight(check_parity, sgd_case, ranks):
    check_parity(sgd_case() | {"steps": 10}, ranks=ranks, recompute="non-reentrant")


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_adamw_with_its_defaults_matches_pytorch(train, sgd_case, ranks):
    maths = {name: sgd_case()[name] for name in ("model", "data", "seq_len")}
    maths |= {"steps": 10, "lr": 1e-3}
    run = train(**maths, shuffle="off", ranks=ranks)
    compare.assert_metrics_match(run, reference.train(**maths))


@pytest.mark.parametrize(
    "options",
    [
        {"schedule": "constant", "warmup_steps": 2},
        {"schedule": "linear", "warmup_steps": 2},
        {"schedule": "linear", "min_lr_ratio": 0.25},
        {"schedule": "cosine"},
        {"schedule": "cosine", "warmup_steps": 1, "min_lr_ratio": 0.1},
        {"clip": 0.5},
        {"clip": 1000},
        {"weight_decay": 0.1},
        ADAMW | {"weight_decay": 0.5, "clip": 1},
        ADAMW | {"beta1": 0.6, "beta2": 0.8},
    ],
    ids=str,
)
def test_optimizer_options_match_pytorch(check_parity, sgd_case, options):
    check_parity(sgd_case() | options)


def test_weight_decay_spares_biases_and_norms_in_every_shard(check_parity, sgd_case):
    check_parity(sgd_case() | ADAMW | {"weight_decay": 0.5}, ranks=3, wrap="root")


@pytest.mark.parametrize(("ranks", "micro_batch"), [(1, 4), (1, 1), (2, 1), (4, 1)])
def test_loss_is_a_mean_over_the_whole_batchs_targets(
    check_parity, sgd_case, token_file, ranks, micro_batch
):
    three_rows_and_two_targets = token_file(3 * 19 + 2 + 1, 211)
    maths = sgd_case() | {"data": three_rows_and_two_targets, "batch_size": 4}
    run = check_parity(maths, ranks=ranks, micro_batch=micro_batch)
    assert run.column("tokens") == [59] * 5


@pytest.mark.parametrize(("ranks", "micro_batch"), [(1, 2), (2, 2), (3, 1), (3, 2)])
def test_uneven_batches_and_short_last_steps_use_every_row_once_an_epoch(
    check_parity, sgd_case, token_file, ranks, micro_batch
):
    maths = sgd_case() | {"data": token_file(7 * 19 + 4 + 1, 211), "batch_size": 7}
    maths |= {"steps": None, "epochs": 2}
    run = check_parity(maths, ranks=ranks, micro_batch=micro_batch)
    assert run.column("tokens") == [7 * 19, 4] * 2


def test_threads_and_rows_of_several_attention_tiles_match_pytorch(
    check_parity, sgd_case, token_file
):
    maths = sgd_case(n_positions=300) | {"data": token_file(1000, 211), "seq_len": 300}
    check_parity(maths | {"batch_size": 2, "steps": 2, "dropout": 0.1}, threads=3)


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_a_tied_embedding_gets_both_gradients_and_counts_once(check_parity, sgd_case, ranks):
    maths = sgd_case()
    run = check_parity(maths, ranks=ranks, wrap="block", recompute="reentrant")
    expected = reference.train(**maths)

    # Only the head can have moved the rows of tokens that the data lacks.
    absent = np.setdiff1d(np.arange(211), np.load(maths["data"]))
    name = "transformer.wte.weight"
    start = expected.start[name][absent]
    moved = compare.read_weights(run.model)[name][absent] - start
    want = expected.weights[name][absent] - start
    assert (moved - want).norm() < 1e-3 * want.norm()

    parameters = sum(tensor.numel() for tensor in expected.weights.values())
    assert programs.plan(**maths, ranks=ranks)["parameters"] == parameters


def test_shuffling_reorders_each_epoch_by_the_seed_alone(train, sgd_case, token_file):
    # Nothing is learnt, and a step is one row, so a loss tells which row it was.
    options = sgd_case() | {"data": token_file(8 * 19 + 1, 211), "batch_size": 1, "lr": 0}
    options |= {"steps": 16}
    in_order = train(**options, shuffle="off").column("loss")[:8]
    losses = train(**options).column("loss")
    assert sorted(losses[:8]) == sorted(losses[8:]) == sorted(in_order)
    assert in_order != losses[:8] != losses[8:]
    assert train(**options, ranks=2).column("loss") == pytest.approx(losses, abs=1e-5)
    assert train(**options, seed=1).column("loss") != losses


def test_random_weights_and_data_do_not_depend_on_the_ranks(train, sgd_case):
    options = sgd_case() | {"from_scratch": True, "data": "random"}
    alone, together = train(**options), train(**options, ranks=3)
    assert together.column("loss") == pytest.approx(alone.column("loss"), abs=1e-5)
    assert together.column("grad_norm") == pytest.approx(alone.column("grad_norm"), rel=1e-4)
