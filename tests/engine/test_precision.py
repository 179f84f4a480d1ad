"""16-bit training stays near fp32, and a step that overflows changes nothing on any rank."""

import shutil

import pytest
import torch
from harness import compare, programs, reference, runs
from safetensors.torch import save_file


@pytest.mark.parametrize(("precision", "loss_scale"), [("bf16", 1), ("fp16", 65536)])
@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen3"])
def test_gradients_are_as_close_to_fp32_as_autocasts(
    train, sgd_case, family, precision, loss_scale
):
    # One SGD step at learning rate 1 subtracts the gradient itself.
    maths = sgd_case(family) | {"steps": 1, "lr": 1}
    run = train(**maths, shuffle="off", precision=precision, ranks=2, micro_batch=2)
    autocast = reference.train(**maths, precision=precision, loss_scale=loss_scale)
    compare.assert_as_close_as_autocast(run, reference.train(**maths), autocast)


def test_attention_on_bf16_pairs_is_as_close_too_and_repeats_under_recomputation(
    train, sgd_case, monkeypatch
):
    maths = sgd_case("llama") | {"steps": 1, "lr": 1}
    options = maths | {"shuffle": "off", "precision": "bf16"}
    monkeypatch.setenv("SHARDLINE_CPU_KERNELS", "baseline")
    plain = train(**options)
    monkeypatch.setenv("SHARDLINE_CPU_KERNELS", "emulated-bf16")
    paired = train(**options)
    assert paired.column("grad_norm") != plain.column("grad_norm")
    autocast = reference.train(**maths, precision="bf16", loss_scale=1)
    compare.assert_as_close_as_autocast(paired, reference.train(**maths), autocast)
    compare.assert_same_weights(paired.model, train(**options, recompute="reentrant").model)


def test_reducing_in_bf16_costs_a_rounding_or_two(train, sgd_case):
    maths = sgd_case("llama") | {"steps": 1, "lr": 1}
    run = train(**maths, shuffle="off", reduce_precision="bf16", ranks=2)
    exact = reference.train(**maths)
    error = compare.distance(compare.read_weights(run.model), exact.weights)
    rounding = torch.finfo(torch.bfloat16).eps * compare.distance(exact.start, exact.weights)
    assert rounding / 20 < error < rounding


def test_determinism_may_change_on_resuming_and_changes_no_bit_on_a_cpu(shared, tmp_path, out):
    job = shared(runs.tiny_job) | {"precision": "bf16"}
    whole = programs.train(tmp_path / "whole", **job)
    programs.train(out, **job, deterministic="off", stop_after=3)
    assert "Changed" not in programs.shardline("train", out=out, resume="auto", stop_after=6).stdout
    said = programs.shardline("train", out=out, resume="auto", deterministic="on").stdout
    assert "Changed  --deterministic from off to on" in said
    assert runs.outcome(out) == runs.outcome(whole.folder)


@pytest.mark.parametrize("offload", ["none", "optimizer"])
def test_an_overflow_halves_the_scale_and_changes_nothing_else(
    train, sgd_case, token_file, offload
):
    # Every step reads the same rows, so skipped steps can only delay the run.
    options = sgd_case() | {"data": token_file(6 * 19 + 1, 211), "shuffle": "off", "ranks": 2}
    options |= {"optimizer": "adamw", "lr": 1e-4, "weight_decay": 0.1, "clip": 1}
    options |= {"schedule": "constant", "warmup_steps": 3, "precision": "fp16", "offload": offload}
    run = train(**options | {"steps": 30}, loss_scale=2**40)

    skips = run.column("skipped").index(False)
    assert skips > 10
    assert not any(run.column("skipped")[skips:])
    assert run.column("grad_norm")[:skips] == [None] * skips
    assert run.column("loss_scale")[: skips + 1] == [2 ** (40 - n) for n in range(skips + 1)]

    undelayed = train(**options | {"steps": 30 - skips}, loss_scale=2 ** (40 - skips))
    assert run.column("lr")[skips:] == undelayed.column("lr")
    compare.assert_same_weights(run.model, undelayed.model)


def test_a_weight_that_is_not_a_number_is_named(sgd_case, tmp_path):
    options = sgd_case("llama") | {"precision": "bf16", "ranks": 2, "out": tmp_path / "run"}
    name = "model.layers.1.mlp.down_proj.weight"
    weights = compare.read_weights(options["model"])
    weights[name][-1, -1] = torch.nan
    options["model"] = shutil.copytree(options["model"], tmp_path / "model")
    save_file(weights, options["model"] / "model.safetensors")
    assert name in programs.shardline("train", status=2, **options).stderr


def test_a_run_that_keeps_skipping_logs_each_skip_and_fails(sgd_case, tmp_path):
    run = programs.Run(tmp_path / "run")
    options = sgd_case("llama") | {"lr": 1e30, "steps": 500, "precision": "bf16", "ranks": 2}
    result = programs.shardline("train", status=1, out=run.folder, **options)
    assert "--lr" in result.stderr
    skipped = run.column("skipped")
    assert len(skipped) < 500
    assert skipped[-3:] == [True] * 3
    assert not run.model.exists()


def test_updates_too_small_for_bf16_still_move_the_norm_weights(train, sgd_case):
    options = sgd_case("llama") | {"from_scratch": True, "optimizer": "adamw", "lr": 1e-5}
    options |= {"steps": 200, "export_precision": "fp32", "threads": 1}
    low, exact = (
        compare.read_weights(train(**options, precision=p).model) for p in ("bf16", "fp32")
    )
    norm_weights = [name for name in exact if "norm" in name]
    assert len(norm_weights) == 5
    for name in norm_weights:
        change = exact[name] - 1
        assert 0 < change.abs().max() < torch.finfo(torch.bfloat16).eps / 4
        assert (low[name] - exact[name]).norm() < 0.05 * change.norm()
