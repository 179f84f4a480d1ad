"""A run's checkpoints share one file of frozen weights, and each still stands alone."""

import os
import shutil

import pytest
import shardline
import torch
from harness import adapters, preferences, programs, runs
from harness.checkpoints import assert_same_tensors, read_manifest, read_state
from harness.files import cut_off, flip_a_bit

FROZEN = "shard-frozen.safetensors"
# The runtime holds the originals, holds them rounded to 16 bits, or holds 4 bits.
each_holding = pytest.mark.parametrize(
    "holding", [{}, {"precision": "bf16"}, {"quantize": "nf4"}], ids=["exact", "bf16", "nf4"]
)


@pytest.fixture
def job(shared, tmp_path):
    base = shutil.copytree(shared(adapters.make_base), tmp_path / "base")
    options = {"model": base, "data": shared(adapters.make_data), "lora_rank": 2, "steps": 4}
    return adapters.LOOP | options | {"optimizer": "adamw", "lr": 0.01, "save_every": 1, "keep": 9}


def files_of(out, name=FROZEN):
    """The distinct files that have this name in a run's checkpoints."""
    return {(runs.checkpoint(out, step) / name).stat().st_ino for step in runs.saved_steps(out)}


@each_holding
def test_one_file_serves_every_checkpoint_on_any_ranks(holding, job, models, out):
    programs.train(out, **job, **holding, ranks=2, stop_after=2)
    programs.train(out, resume="auto", ranks=3, wrap="root")
    assert runs.saved_steps(out) == [1, 2, 3, 4]
    assert len(files_of(out)) == 1
    last = runs.checkpoint(out, 4)
    assert read_manifest(last)["version"] == (4 if "quantize" in holding else 1)
    state, originals = read_state(last), models.read_weights(job["model"])
    assert_same_tensors({name: state[f"weights/{name}"] for name in originals}, originals)


@each_holding
def test_a_copy_resumes_when_all_else_is_gone(holding, job, train, out, tmp_path):
    unbroken = train(**job, **holding)
    expected = runs.outcome(unbroken.folder)[1]
    copy = shutil.copytree(runs.checkpoint(unbroken.folder, 2), tmp_path / "copy")
    shutil.rmtree(unbroken.folder)
    shutil.rmtree(job["model"])
    programs.train(out, resume=copy)
    assert runs.outcome(out)[1] == expected


def test_pruning_removes_only_a_name(job, out):
    programs.train(out, **job | {"keep": 1})
    assert [path.name for path in (out / "checkpoints").iterdir()] == ["step-4"]
    assert (runs.checkpoint(out, 4) / FROZEN).stat().st_nlink == 1
    read_manifest(runs.checkpoint(out, 4))


@each_holding
@pytest.mark.parametrize("damage", [flip_a_bit, cut_off])
def test_damage_to_it_is_mended_from_the_model(holding, damage, job, train, out):
    programs.train(out, **job, **holding, ranks=2, stop_after=3)
    damage(runs.checkpoint(out, 3) / FROZEN)
    printed = programs.shardline("train", out=out, resume="auto").stdout
    assert "has been made again" in printed
    assert runs.outcome(out) == runs.outcome(train(**job, **holding, ranks=2).folder)
    assert len(files_of(out)) == 1
    read_manifest(runs.checkpoint(out, 1))


def test_other_weights_mend_nothing_and_the_checkpoints_stay(job, models, out):
    programs.train(out, **job, stop_after=2)
    flip_a_bit(runs.checkpoint(out, 2) / FROZEN)
    damaged = (runs.checkpoint(out, 2) / FROZEN).read_bytes()
    flip_a_bit(job["model"] / "model.safetensors", at=-4)
    refusal = programs.shardline("train", out=out, resume="auto", status=2).stderr
    assert f"{FROZEN} is damaged, and cannot be made again" in refusal
    assert (runs.checkpoint(out, 2) / FROZEN).read_bytes() == damaged
    assert runs.saved_steps(out) == [1, 2]


def test_the_best_step_is_mended_from_the_runs_own_file(job, train, out, tmp_path):
    other = runs.save_tokens(tmp_path / "other.npy", 1)
    options = job | {"eval_data": other, "eval_every": 1, "keep_best": True}
    options |= {"quantize": "nf4", "lr": 0.3, "steps": 12}
    expected = train(**options)
    losses = expected.column("eval_loss")
    best = losses.index(min(losses)) + 1
    assert best < 11
    programs.train(out, **options, stop_after=11)
    (runs.checkpoint(out, best) / FROZEN).unlink()
    shutil.rmtree(job["model"])
    programs.train(out, resume="auto")
    assert runs.outcome(out) == runs.outcome(expected.folder)


def test_mending_needs_no_adapter_that_the_run_began_from(job, train, out):
    adapter = train(**job, lora_targets="down_proj").folder / "adapter"
    programs.train(out, **job, adapter=adapter, stop_after=1)
    shutil.rmtree(adapter)
    cut_off(runs.checkpoint(out, 1) / FROZEN)
    programs.train(out, resume="auto")
    read_manifest(runs.checkpoint(out, 1))


def test_a_frozen_score_head_is_mended_too(shared, out, tmp_path):
    rows = preferences.write_rows(tmp_path / "rows.jsonl", preferences.labelled())
    options = {"model": shared(preferences.make_model), "data": rows, "objective": "classify"}
    programs.train(out, **options, freeze="score.*", steps=2, stop_after=1)
    cut_off(runs.checkpoint(out, 1) / FROZEN)
    programs.train(out, resume="auto")
    read_manifest(runs.checkpoint(out, 1))


def test_a_disk_without_room_for_it_is_refused_by_size(job, out):
    out.mkdir()
    train = [programs.SHARDLINE, "train", *programs.flags(job | {"out": out, "quantize": "nf4"})]
    refusal = programs.in_own_mounts(f"mount -t tmpfs -o size=100k tmpfs {out}", *train, status=2)
    assert "for the frozen weights as they came" in refusal.stderr


def test_a_checkpoint_that_has_lost_its_link_is_passed_over(job, train, out):
    programs.train(out, **job, stop_after=3)
    expected = runs.outcome(train(**job).folder)
    (runs.checkpoint(out, 3) / FROZEN).unlink()
    shutil.rmtree(job["model"])
    programs.train(out, resume="auto")
    assert runs.outcome(out) == expected


@each_holding
@pytest.mark.parametrize("mishap", ["removed", "touched", "overwritten", "decayed"])
def test_a_trainer_saves_and_exports_whatever_befell_its_last_checkpoint(
    holding, mishap, built_library, job, models, tmp_path
):
    first, second, third = (tmp_path / name for name in ("first", "second", "third"))
    with shardline.Trainer(job["model"], seq_len=8, lora_rank=2, **holding) as trainer:
        trainer.save(first)
        expected = read_state(first)
        if mishap == "removed":
            shutil.rmtree(first)
        else:
            facts = (first / FROZEN).stat()
            if mishap != "touched":
                flip_a_bit(first / FROZEN, at=-4)
            later = 0 if mishap == "decayed" and holding else 10**9  # only an export reads it
            os.utime(first / FROZEN, ns=(facts.st_atime_ns, facts.st_mtime_ns + later))
        if mishap in ("removed", "touched"):
            shutil.rmtree(job["model"])
        trainer.export(tmp_path / "model")
        trainer.save(second)
        trainer.save(third)
    assert_same_tensors(read_state(second), expected)
    assert (second / FROZEN).samefile(third / FROZEN)
    assert mishap == "removed" or (first / FROZEN).samefile(third / FROZEN)
    for name, tensor in models.read_weights(tmp_path / "model").items():
        assert torch.equal(tensor, expected[f"weights/{name}"])


def test_checkpoints_on_another_disk_share_one_copy(job, out):
    (out / "checkpoints").mkdir(parents=True)
    train = [programs.SHARDLINE, "train", *programs.flags(job | {"out": out, "quantize": "nf4"})]
    inodes = f'"$@" >/dev/null && stat -c %i {out}/checkpoints/*/{FROZEN}'
    found = programs.in_own_mounts(
        f"mount -t tmpfs tmpfs {out}/checkpoints", "sh", "-c", inodes, "sh", *train
    ).stdout.split()
    assert len(found) == 4
    assert len(set(found)) == 1


def test_a_vision_tower_is_shared_too(sgd_case, out):
    programs.train(out, **sgd_case("mistral3"), save_every=1, keep=9)
    assert len(files_of(out, "carried.safetensors")) == 1
    read_manifest(runs.checkpoint(out, 5))
