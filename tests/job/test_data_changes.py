"""Data files that change, move or vanish; who can read the token cache, and where it goes."""

import json
import os
import shutil
import signal

import numpy as np
import pytest
from harness import programs, runs


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return runs.tiny_job(tmp_path)


def save_tokens(path, seed):
    np.save(path, np.random.default_rng(seed).integers(256, size=1500, dtype=np.uint16))
    return path


def rewrite_keeping_size_and_time(path, change):
    before = path.stat()
    with path.open("r+b") as file:
        data = change(file.read())
        file.seek(0)
        file.write(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def train_disturbed(options, disturb):
    """Holds a run after its first steps, disturbs it, and lets it end."""
    with runs.training(**options) as process:
        runs.read_until(process, "step")
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        assert not (options["out"] / "model").exists(), "the run is too short for this test"
        disturb()
        process.send_signal(signal.SIGCONT)
        return runs.finish(process)


def test_a_rewritten_token_file_is_not_trained_on(job, tmp_path):
    data = save_tokens(tmp_path / "tokens.npy", 0)
    job |= {"data": data, "steps": 3000, "out": tmp_path / "run"}
    status, output = train_disturbed(
        job, lambda: rewrite_keeping_size_and_time(data, lambda old: old[:-4] + b"\1\0\1\0")
    )
    assert status == 1 and f"{data} has changed" in output, output
    save_tokens(data, 0)
    (step,) = runs.saved_steps(job["out"])
    job |= {"stop_after": step + 3}
    programs.shardline("train", **job, resume="auto")
    programs.shardline("train", **job | {"out": tmp_path / "whole"})
    resumed, whole = (runs.checkpoint(tmp_path / name, step + 3) for name in ("run", "whole"))
    assert runs.contents(resumed, "shard-*") == runs.contents(whole, "shard-*") != {}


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

    status, output = train_disturbed(job | {"out": tmp_path / "run"}, disturb)
    assert status == 0, output
    assert runs.outcome(tmp_path / "run") == runs.outcome(whole.folder)
    assert programs.Run(tmp_path / "run").metrics[-1]["eval_loss"] == whole.metrics[-1]["eval_loss"]


def test_more_files_than_may_be_open_are_read(job, tmp_path):
    files = [save_tokens(tmp_path / f"{seed}.npy", seed) for seed in range(50)]
    words = programs.flags({"model": job["model"], "data": files, "out": tmp_path / "all.npy"})
    programs.run(["prlimit", "--nofile=32", programs.SHARDLINE, "tokenize", *words])
    assert np.array_equal(np.load(tmp_path / "all.npy"), np.concatenate([*map(np.load, files)]))


@pytest.mark.parametrize("name", ["text.txt", "rows.jsonl"])
def test_a_file_of_the_same_size_and_time_is_tokenised_again(job, tmp_path, name):
    data = tmp_path / name
    data.write_text(json.dumps({"text": "an old"}))
    options = {"model": job["model"], "tokenizer": "bytes", "data": data, "show": 1}
    assert "old" in programs.shardline("tokenize", **options).stdout
    rewrite_keeping_size_and_time(data, lambda old: old.replace(b"old", b"new"))
    assert "new" in programs.shardline("tokenize", **options).stdout


@pytest.mark.parametrize("name", ["text.txt", "rows.jsonl"])
def test_only_its_owner_can_read_the_cache(job, tmp_path, name):
    data = tmp_path / name
    data.write_text(json.dumps({"text": "private"}))
    for _ in ("made", "found open"):
        programs.shardline("tokenize", model=job["model"], tokenizer="bytes", data=data, show=0)
        paths = list((tmp_path / "cache").rglob("*"))
        modes = sorted((path.is_dir(), path.stat().st_mode & 0o777) for path in paths)
        assert modes == [(False, 0o600)] * 2 + [(True, 0o700)] * 2
        programs.run(["chmod", "-R", "a+rX", tmp_path / "cache"])


@pytest.mark.parametrize("name", ["text.txt", "rows.jsonl"])
def test_a_full_cache_disk_gives_way_to_the_runs_folder(job, tmp_path, name):
    data, cache, out = tmp_path / name, tmp_path / "cache", tmp_path / "run"
    data.write_text((json.dumps({"text": "some words"}) + "\n") * 5000)
    cache.mkdir()
    mount = f'mount -t tmpfs -o size=16k none {cache} && exec "$@"'
    on_full_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if programs.run([*on_full_disk, "true"], status=None).returncode != 0:
        pytest.skip("cannot mount a small file system")
    job |= {"data": data, "ranks": 2}
    train = [*on_full_disk, programs.SHARDLINE, "train", *programs.flags(job), "--out", out]
    first = programs.run([*train, "--stop-after", 2], status=None)
    assert "No space left" in first.stdout + first.stderr
    again = programs.run([*train, "--resume", "auto"])
    assert f"reusing the tokens in {out}" in again.stdout + again.stderr
    assert (out / "token-cache").stat().st_mode & 0o777 == 0o700
    assert runs.outcome(out) == runs.outcome(programs.train(tmp_path / "whole", **job).folder)


def test_tokenize_replaces_a_file_only_on_request_and_never_an_input(job, tmp_path):
    data, other = save_tokens(tmp_path / "in.npy", 0), save_tokens(tmp_path / "other.npy", 1)
    other.chmod(0o640)
    before = other.read_bytes()
    options = {"model": job["model"], "data": data}
    assert "--overwrite" in programs.shardline("tokenize", **options, out=other, status=2).stderr
    assert other.read_bytes() == before
    (tmp_path / "soft.npy").symlink_to(data)
    (tmp_path / "hard.npy").hardlink_to(data)
    for name in ("in.npy", "soft.npy", "hard.npy"):
        out = tmp_path / name
        refusal = programs.shardline("tokenize", **options, out=out, overwrite=True, status=2)
        assert "one of the inputs" in refusal.stderr
    programs.shardline("tokenize", **options, out=other, overwrite=True)
    assert np.array_equal(np.load(other), np.load(data))
    assert other.stat().st_mode & 0o777 == 0o640
