"""A run never trains on a data file that has changed, and outlives one that moves or vanishes."""

import shutil

import pytest
from harness import programs, runs
from harness.files import contents, rewrite_keeping_size_and_time
from harness.runs import save_tokens


@pytest.fixture
def job(tmp_path):
    return runs.tiny_job(tmp_path)


def test_a_rewritten_token_file_is_not_trained_on(job, tmp_path):
    data = save_tokens(tmp_path / "tokens.npy", 0)
    job |= {"data": data, "steps": 3000, "out": tmp_path / "run"}
    status, output = runs.train_disturbed(
        job, lambda: rewrite_keeping_size_and_time(data, lambda old: old[:-4] + b"\1\0\1\0")
    )
    assert status == 1 and f"{data} has changed" in output, output
    save_tokens(data, 0)
    (step,) = runs.saved_steps(job["out"])
    job |= {"stop_after": step + 3}
    programs.shardline("train", **job, resume="auto")
    programs.shardline("train", **job | {"out": tmp_path / "whole"})
    resumed, whole = (runs.checkpoint(tmp_path / name, step + 3) for name in ("run", "whole"))
    assert contents(resumed, "shard-*") == contents(whole, "shard-*") != {}


def test_a_run_goes_on_without_its_files_and_its_cache(job, tmp_path):
    data = tmp_path / "data"
    data.mkdir()
    files = [save_tokens(data / f"{seed}.npy", seed) for seed in range(4)]
    job |= {"data": [files[0], job["data"], files[1]], "eval_data": files[2:], "steps": 1000}
    whole = programs.train(tmp_path / "whole", **job)

    def disturb():
        files[0].unlink()
        files[1].touch()
        files[2].rename(tmp_path / "moved.npy")
        job["data"][1].write_text("other")
        shutil.rmtree(tmp_path / "cache")

    status, output = runs.train_disturbed(job | {"out": tmp_path / "run"}, disturb)
    assert status == 0, output
    assert runs.outcome(tmp_path / "run") == runs.outcome(whole.folder)
    assert programs.Run(tmp_path / "run").metrics[-1]["eval_loss"] == whole.metrics[-1]["eval_loss"]
