"""Eval loss is transformers' mean over all targets, on any number of ranks."""

import math
import re

import numpy as np
import pytest
from harness import compare, programs, reference


def expected_loss(model, data):
    loss, _ = reference.evaluate(model, np.load(data), 19)
    return pytest.approx(loss, abs=compare.LOSS_TOLERANCE)


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_loss_weighs_rows_by_their_targets_and_ignores_dropout(model_folder, token_file, ranks):
    model = model_folder(embd_pdrop=0.1, attn_pdrop=0.1, resid_pdrop=0.1)
    data = token_file(6 * 19 + 1 + 1, 211)
    result = programs.evaluate(model=model, data=data, seq_len=19, ranks=ranks)
    assert result["tokens"] == 6 * 19 + 1
    assert result["loss"] == expected_loss(model, data)
    assert result["perplexity"] == pytest.approx(math.exp(result["loss"]))


@pytest.mark.parametrize("rows", [5, 1])
def test_a_run_evaluates_before_and_after_when_ranks_run_out_of_rows(
    sgd_case, token_file, tmp_path, rows
):
    run = programs.Run(tmp_path / "run")
    eval_data = token_file(rows * 19 + 1, 211, seed=1)
    options = sgd_case() | {"dropout": 0.1, "ranks": 3, "micro_batch": 2}
    result = programs.shardline("train", **options, eval_data=eval_data, out=run.folder)
    shown = re.search(r"before training: ([\d.]+)", result.stdout + result.stderr)
    before, _ = reference.evaluate(options["model"], np.load(eval_data), 19)
    assert float(shown[1]) == pytest.approx(before, abs=1e-4)  # four decimals are shown
    assert run.metrics[-1]["eval_loss"] == expected_loss(run.model, eval_data)


def test_evaluating_between_steps_changes_nothing(train, sgd_case, token_file):
    options = sgd_case() | {"dropout": 0.1, "ranks": 2}
    eval_data = token_file(5 * 19 + 1, 211, seed=1)
    run = train(**options, eval_data=eval_data, eval_every=2, eval_rows=2)
    compare.assert_identical(run, train(**options))
    losses = {record["step"]: record.get("eval_loss") for record in run.metrics}
    assert [step for step in range(2, 6) if losses[step]] == [2, 4, 5]
    loss, _ = reference.evaluate(run.model, np.load(eval_data)[: 2 * 19 + 1], 19)
    assert losses[5] == pytest.approx(loss, abs=compare.LOSS_TOLERANCE)
