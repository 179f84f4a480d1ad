"""Muon gives what torch.optim.Muon with AdamW beside it gives, however the work is divided.

PyTorch iterates in bf16, so its own result is only near the formula's. The same optimizer with an
fp64 iteration says how near, and that distance is what the comparisons here allow.
"""

import itertools
import re

import numpy as np
import pytest
import shardline
import torch
from harness import compare, programs, reference, runs
from harness.checkpoints import read_manifest, read_state
from harness.models import read_weights

# Adam's epsilon is large for the reason given in tests/job/test_training.py.
MUON = {"optimizer": "muon", "lr": 3e-3, "adam_eps": 1e-3, "weight_decay": 0.5, "clip": 0.5}
ODD_LLAMA = {"hidden_size": 30, "head_dim": 6, "num_attention_heads": 3, "num_key_value_heads": 1}


def assert_matches_pytorch(run, weights, **maths):
    theirs = reference.train(**maths)
    exact = reference.train(**maths, exact_iteration=True)
    compare.assert_metrics_match(run, exact)
    assert weights.keys() == exact.weights.keys()
    for name, weight in weights.items():
        allowed = (theirs.weights[name] - exact.weights[name]).norm()
        if reference.is_muons(name, weight):
            assert (weight - theirs.weights[name]).norm() < 1.1 * allowed, name
            assert (weight - exact.weights[name]).norm() < 0.1 * allowed, name
        else:
            compare.assert_moved_alike({name: weight}, {name: exact.weights[name]}, exact.start)


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_five_steps_match_pytorch(train, sgd_case, family, ranks):
    maths = sgd_case(family) | MUON
    run = train(**maths, shuffle="off", ranks=ranks)
    assert_matches_pytorch(run, read_weights(run.model), **maths)


@pytest.mark.parametrize(("family", "ranks"), [("llama", 3), ("gpt2", 1)])
def test_five_steps_of_lora_match_pytorch(train, sgd_case, family, ranks):
    maths = sgd_case(family) | MUON
    start = train(**maths | {"lr": 0, "steps": 1}, lora_rank=4).folder / "adapter"
    run = train(**maths, lora_rank=4, shuffle="off", ranks=ranks)
    assert_matches_pytorch(run, read_weights(run.folder / "adapter"), **maths, adapter=start)


def replay(start, gradients, lr, exact_iteration=True, **keywords):
    """The change that PyTorch makes to a matrix, given its gradient in each step."""
    weight = start.clone()
    optimizer = reference.make_muon([weight], lr, 0.0, **keywords)
    for weight.grad in gradients:
        with reference.muon_iteration(exact_iteration):
            optimizer.step()
    return weight - start


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_the_16_bit_iteration_is_as_close_as_pytorchs_and_no_mistake_is(
    model_folder, built_library, precision
):
    """The library gives its gradients to PyTorch's optimizer, so that only the updates differ."""
    lr, dice = 3e-3, np.random.default_rng(0)
    options = {"seq_len": 32, "batch_size": 8, "clip": 0, "precision": precision}
    with shardline.Trainer(model_folder("llama"), optimizer="muon", **options) as trainer:
        names = [name for name in trainer.parameter_names() if "_proj" in name]

        def read(function):
            return {name: torch.tensor(function(name)) for name in names}

        start, steps = read(trainer.parameter), []
        for _ in range(5):
            assert not trainer.step(dice.integers(300, size=(8, 32)), lr=lr).skipped
            steps.append(read(trainer.gradient))
        end = read(trainer.parameter)

    def changes(scale=1, **keywords):
        each = [replay(start[n], [s[n] for s in steps], lr * scale, **keywords) for n in names]
        return dict(zip(names, each, strict=True))

    exact = changes()
    allowed = compare.distance(changes(exact_iteration=False), exact)
    # Both round the direction twice and each matmul's result once, so their errors are two draws
    # of one size.
    ours = {name: end[name] - start[name] for name in names}
    assert compare.distance(ours, exact) < 1.25 * allowed

    qkv = [f"model.layers.0.self_attn.{part}_proj.weight" for part in "qkv"]
    first, *gradients = (torch.cat([each[name] for name in qkv]) for each in (start, *steps))
    fused = replay(first, gradients, lr).split([len(start[name]) for name in qkv])
    mistakes = [changes(scale=1.05), changes(momentum=0.9), changes(nesterov=False)]
    for mistake in [*mistakes, exact | dict(zip(qkv, fused, strict=True))]:
        assert compare.distance(mistake, exact) > 2 * allowed


@pytest.mark.parametrize(
    ("common", "change"),
    [
        ({"ranks": 3}, {"wrap": "root", "offload": "all", "recompute": "reentrant"}),
        ({"ranks": 2, "precision": "bf16", "sharding": "optimizer"}, {"wrap": "*.mlp"}),
        ({"precision": "fp16", "threads": 2}, {"wrap": "root", "offload": "optimizer"}),
    ],
    ids=str,
)
def test_the_schedule_changes_no_bit(train, sgd_case, common, change):
    """Here k and v begin at no multiple of a vector's length."""
    options = sgd_case("llama", **ODD_LLAMA) | MUON | common | {"micro_batch": 1}
    compare.assert_identical(train(**options), train(**options, **change, paranoid=True))


def test_a_frozen_part_of_a_fused_matrix_stays_and_the_rest_train_apart(train, sgd_case):
    options = sgd_case("llama") | MUON | {"steps": 1, "clip": 0}
    whole = read_weights(train(**options).model)
    part = read_weights(train(**options, freeze="*.k_proj.*", ranks=2).model)
    start = read_weights(options["model"])
    for name, weight in part.items():
        moved = (whole[name] - start[name]).norm()
        if "k_proj" in name:
            assert torch.equal(weight, start[name])
        else:  # the iteration magnifies the rounding in small singular values by up to 500
            assert (weight - whole[name]).norm() < 1e-3 * moved, name


def test_an_overflow_changes_neither_weights_nor_momentum(train, sgd_case, token_file):
    options = sgd_case() | MUON | {"data": token_file(6 * 19 + 1, 211), "shuffle": "off"}
    options |= {"schedule": "constant", "precision": "fp16", "ranks": 2}
    run = train(**options | {"steps": 12}, loss_scale=2**24)
    skips = run.column("skipped").index(False)
    assert skips > 2
    undelayed = train(**options | {"steps": 12 - skips}, loss_scale=2 ** (24 - skips))
    compare.assert_same_weights(run.model, undelayed.model)


def test_it_resumes_to_the_bit_and_on_other_ranks(shared, train):
    job = shared(runs.tiny_job) | MUON | {"ranks": 2}
    whole, stopped = train(**job), train(**job, stop_after=4)
    saved = runs.checkpoint(stopped.folder, 4)
    moved = train(resume=saved, ranks=3, wrap="root")
    assert moved.column("loss")[-6:] == pytest.approx(
        whole.column("loss")[4:], abs=compare.LOSS_TOLERANCE
    )
    assert read_manifest(saved)["version"] == 2
    state = read_state(saved)
    for name, weight in read_weights(whole.model).items():
        assert f"first_moment/{name}" in state
        assert (f"second_moment/{name}" in state) != reference.is_muons(name, weight)
    programs.train(stopped.folder, resume="auto")
    assert runs.outcome(stopped.folder) == runs.outcome(whole.folder)


@pytest.mark.parametrize(("saver", "loader"), [("muon", "adamw"), ("adamw", "muon")])
def test_the_library_resumes_with_no_other_optimizer(
    tiny_config, built_library, tmp_path, saver, loader
):
    options = {"seq_len": 8, "batch_size": 2}
    with shardline.Trainer(tiny_config, optimizer=saver, **options) as trainer:
        trainer.step(runs.IDS)
        trainer.save(tmp_path / "saved")
        expected = trainer.step(runs.IDS), trainer.step(runs.IDS)
        trainer.resume(tmp_path / "saved")
        assert (trainer.step(runs.IDS), trainer.step(runs.IDS)) == expected
    with shardline.Trainer(tiny_config, optimizer=loader, **options) as trainer:
        with pytest.raises(ValueError, match=f"trained with .*{saver}. .not {loader}"):
            trainer.resume(tmp_path / "saved")
        assert not trainer.step(runs.IDS).skipped


def test_the_plan_lists_each_matrix_with_its_owner():
    options = {"model": "gpt2", "from_scratch": True, "optimizer": "muon", "ranks": 4}
    text = programs.shardline("plan", **options, explain=True).stdout
    owners = re.findall(r"h\.\d+\.(\S+)\.weight \[\d+, \d+\]: rank (\d)", text)
    layers = ["attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"]
    assert sorted(layer for layer, _ in owners) == sorted(layers * 12)
    assert sorted(rank for _, rank in owners) == sorted("0123" * 12)
    for verb, number in itertools.product(["to_owners", "orthogonalise", "from_owners"], "012"):
        assert f"{verb} round {number}" in text
