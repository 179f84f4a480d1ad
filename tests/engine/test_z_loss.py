"""--z-loss is part of the training loss and its gradient, and of nothing else."""

import numpy as np
import pytest
from harness import compare, programs, reference, runs
from harness.checkpoints import read_manifest

Z_LOSS = {"z_loss": 0.02}  # about a tenth of the loss


@pytest.mark.parametrize(
    ("family", "layout"), [("gpt2", {}), ("llama", {"ranks": 3, "micro_batch": 1})]
)
def test_loss_and_weights_match_pytorch(check_parity, sgd_case, family, layout):
    check_parity(sgd_case(family) | Z_LOSS, **layout)


def test_its_gradient_is_scaled_with_the_rest_in_fp16(train, sgd_case):
    maths = sgd_case("llama") | Z_LOSS | {"steps": 1, "lr": 1}
    run = train(**maths, shuffle="off", precision="fp16")
    autocast = reference.train(**maths, precision="fp16", loss_scale=65536)
    compare.assert_as_close_as_autocast(run, reference.train(**maths), autocast)


def test_eval_losses_leave_it_out(train, sgd_case):
    options = sgd_case() | Z_LOSS
    run = train(**options, eval_data=options["data"])
    expected, _ = reference.evaluate(run.model, np.load(options["data"]), options["seq_len"])
    assert run.metrics[-1]["eval_loss"] == pytest.approx(expected, abs=compare.LOSS_TOLERANCE)


def test_divergence_is_judged_without_it(shared, out):
    job = shared(runs.tiny_job) | {"out": out, "z_loss": 1}
    run = programs.train(**job)
    first_loss = read_manifest(runs.checkpoint(out, 10))["first_loss"]
    assert run.metrics[0]["loss"] > 30
    assert first_loss == pytest.approx(5.55, abs=0.1)  # guessing among 257 tokens
    result = programs.shardline("train", **job, lr=3, overwrite=True, status=1)
    assert "diverged" in result.stderr


def test_only_a_run_with_it_needs_version_2_and_it_resumes_with_it(shared, train):
    job = shared(runs.tiny_job)
    plain, whole = train(**job, z_loss=0), train(**job, **Z_LOSS)
    stopped = train(**job, **Z_LOSS, stop_after=4)
    programs.train(stopped.folder, resume="auto")
    assert runs.outcome(stopped.folder) == runs.outcome(whole.folder)
    assert read_manifest(runs.checkpoint(plain.folder, 10))["version"] == 1
    assert read_manifest(runs.checkpoint(whole.folder, 10))["version"] == 2
