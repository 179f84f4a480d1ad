"""Sharding, prefetch and offload options reach the run, and leave its answer alone."""

import pytest
from harness import compare, programs


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_hard_clipping_of_a_tied_model_matches_pytorch(check_parity, sgd_case, stage, ranks):
    maths = sgd_case("llama", tie_word_embeddings=True) | {"clip": 0.01, "lr": 20}
    check_parity(maths, sharding=stage, ranks=ranks, micro_batch=1)


@pytest.mark.parametrize("sharding", ["optimizer", "gradients", "full"])
def test_sharding_within_groups_matches_pytorch(check_parity, sgd_case, sharding):
    maths = sgd_case("llama") | {"clip": 0.5, "lr": 0.4}
    check_parity(maths, sharding=sharding, ranks=4, shard_group=2, micro_batch=1)


def test_recomputing_gathers_no_more_bytes(sgd_case):
    options = sgd_case("llama", num_hidden_layers=4) | {"ranks": 2, "reshard_after_forward": "on"}
    stored = programs.plan(**options, recompute="none")
    for mode in ("reentrant", "non-reentrant", "selective"):
        plan = programs.plan(**options, recompute=mode)
        assert 0 < plan["gathered_bytes"] <= stored["gathered_bytes"]
        assert plan["reduced_bytes"] == stored["reduced_bytes"]
        assert mode == "selective" or plan["flops"] > stored["flops"]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_layout_options_change_no_bit(train, sgd_case, precision):
    options = sgd_case("llama", num_hidden_layers=4) | {"optimizer": "adamw", "lr": 1e-3}
    options |= {"clip": 1, "dropout": 0.1, "precision": precision, "ranks": 2, "micro_batch": 2}
    plain = train(**options, recompute="none", offload="none")
    for layout in [
        {"recompute": "non-reentrant", "reshard_after_forward": "on", "forward_prefetch": 2},
        {"recompute": "reentrant", "recompute_group": 3, "wrap": "size:5000", "paranoid": True},
        {"recompute": "selective", "recompute_modules": 3, "backward_prefetch": "post"},
        {"recompute_modules": "*.layers.[13]", "wrap": "*.mlp", "backward_prefetch": "off"},
        {"offload": "all", "paranoid": True},
        {"offload": "activations", "recompute": "non-reentrant", "wrap": "root"},
    ]:
        compare.assert_identical(train(**options, **layout), plain)
