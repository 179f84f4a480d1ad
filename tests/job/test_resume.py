"""A run that is stopped and resumed ends as an unbroken one does, or says what has changed."""

import json
import shutil

import pytest
from harness import programs
from harness.files import contents, cut_off, flip_a_bit
from harness.runs import CONFIG, checkpoint, outcome, saved_steps, tiny_job
from harness.tokenizer_kinds import byte_tokenizer


@pytest.fixture
def job(shared):
    return shared(tiny_job)


@pytest.fixture
def unbroken(shared, job):
    """A finished run with checkpoints 5 and 10."""
    return shared(programs.train, **job, save_every=5).folder


@pytest.fixture
def halfway(job, out):
    programs.train(out, **job, stop_after=5)
    return out


def resume(out, *, status=0, **options):
    result = programs.shardline("train", out=out, status=status, **{"resume": "auto"} | options)
    return result.stderr if status else result.stdout


@pytest.mark.parametrize(
    ("options", "stops"),
    [
        ({"ranks": 2, "steps": None, "epochs": 3}, [3, 6, 8]),
        ({"precision": "fp16", "loss_scale": 2**20, "offload": "all"}, [0, 1, 6, 7]),
        ({"precision": "bf16", "lr": 1e-5, "micro_batch": 3}, [5]),
        ({"optimizer": "sgd", "data": "random"}, [2]),
    ],
)
def test_stopping_changes_no_bit(job, out, train, options, stops):
    options = job | options
    whole = train(**options)
    for step in stops:
        resume(out, **options, stop_after=step, keep=1)
        assert saved_steps(out) == [step]
        assert not (out / "model").exists()
    assert "Changed" not in resume(out, **options)
    assert outcome(out) == outcome(whole.folder)
    last = whole.column("step")[-1]
    states = [contents(checkpoint(run, last), "**/*.safetensors") for run in (out, whole.folder)]
    assert states[0] == states[1] != {}
    if "loss_scale" in options:
        assert set(whole.column("skipped")) == {True, False}


def test_other_layouts_continue_to_rounding(model_folder, token_file, out, train):
    from harness import compare, reference

    maths = {"model": model_folder("llama"), "data": token_file(48 * 9 + 1, 211), "seq_len": 9}
    maths |= {"batch_size": 12, "steps": 8, "lr": 1e-3, "adam_eps": 1e-4, "warmup_steps": 6}
    expected = reference.train(**maths)
    programs.train(out, **maths, shuffle="off", ranks=2, stop_after=5)
    for layout in (
        {"ranks": 1, "micro_batch": 5},
        {"ranks": 3, "wrap": "root", "sharding": "optimizer"},
        {"ranks": 4, "shard_group": 2},
    ):
        run = train(**maths, shuffle="off", **layout, resume=checkpoint(out, 5))
        compare.assert_matches(run, expected)


def test_a_checkpoint_saved_again_by_other_ranks_is_the_same(job, halfway, train):
    wide = train(**job, resume=checkpoint(halfway, 5), stop_after=5, ranks=3).folder
    back = train(**job, resume=checkpoint(wide, 5), stop_after=5, ranks=1).folder
    states = [contents(checkpoint(run, 5), "**/*.safetensors") for run in (halfway, back)]
    assert states[0] == states[1] != {}


def test_changes_that_would_misread_the_state_are_refused_by_name(job, halfway, tmp_path):
    (tmp_path / "other.txt").write_text("other words " * 20)
    (tmp_path / "deeper.json").write_text(json.dumps(CONFIG | {"n_layer": 3}))
    before = contents(halfway)
    for name, value in {
        "model": tmp_path / "deeper.json",
        "data": tmp_path / "other.txt",
        "seq_len": 4,
        "batch_size": 6,
        "seed": 1,
        "shuffle": "off",
        "optimizer": "sgd",
        "steps": 4,
    }.items():
        assert "--" + name.replace("_", "-") in resume(halfway, **job | {name: value}, status=2)
    assert "give one" in resume(halfway, **job, overwrite=True, status=2)
    assert contents(halfway) == before


def test_other_changes_are_stated_and_take_effect(job, halfway):
    changes = {"steps": 12, "lr": 0.001, "schedule": "constant", "precision": "fp16"}
    output = resume(halfway, **job | changes)
    assert "--steps from 10 to 12" in output
    assert "--lr from 0.0006 to 0.001" in output
    assert "--schedule from cosine to constant" in output
    assert "--loss-scale from 0 to 65536" in output
    records = programs.Run(halfway).metrics[5:]
    assert [record["lr"] for record in records] == [0.001] * 7
    assert records[0]["loss_scale"] == 65536


def test_the_model_may_be_gone_and_its_defaults_stay(job, unbroken, out, tmp_path):
    options = job | {"model": shutil.copy(job["model"], tmp_path)}
    programs.train(out, **options, stop_after=3)
    (tmp_path / "tiny.json").unlink()
    resume(out, **options, save_every=1, keep=1)
    assert outcome(out) == outcome(unbroken)


def test_the_tokenizer_comes_from_the_checkpoint(job, out, tmp_path, train):
    tokenizer = byte_tokenizer("<end>")
    tokenizer.save(str(tmp_path / "bytes.json"))
    options = job | {"tokenizer": tmp_path / "bytes.json", "end_token": "<end>"}
    whole = train(**options)
    programs.train(out, **options, stop_after=3)
    (tmp_path / "bytes.json").unlink()
    resume(out, **options, save_every=2, keep=1)
    assert outcome(out) == outcome(whole.folder)
    assert (out / "model" / "tokenizer.json").exists()


def test_saved_plan_choices_are_kept_where_they_fit(job, out, train):
    programs.train(out, **job, micro_batch=3, recompute="selective", stop_after=5)
    output = resume(out, **job)
    assert "--micro-batch 3" in output
    assert "--recompute selective" in output

    large = job | {"data": "random", "seq_len": 64, "batch_size": 256, "steps": 1}
    first = train(**large, micro_batch=256, stop_after=0).folder
    limit = programs.plan(**large, micro_batch=4)["memory_bytes"]
    assert "--micro-batch 256 no longer fits" in resume(first, **large, memory_limit=limit)


def test_an_earlier_checkpoint_moves_later_work_aside(job, unbroken, out):
    shutil.copytree(unbroken, out)
    resume(out, **job, resume=checkpoint(out, 5), stop_after=7)
    assert saved_steps(out) == [5, 7]
    assert not (out / "model").exists()
    assert programs.Run(out).column("step") == [1, 2, 3, 4, 5, 6, 7]
    assert saved_steps(out / "set-aside-1") == [10]
    assert outcome(out / "set-aside-1") == outcome(unbroken)


def test_metrics_end_with_each_step_once(job, out, train):
    options = job | {"steps": 150}  # more lines than are copied at once
    whole = train(**options)
    programs.train(out, **options, stop_after=140)
    with (out / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 141, "loss": 1.0}\n{"step": 14')
    resume(out, **options)
    assert outcome(out) == outcome(whole.folder)


def test_a_finished_run_completes_its_export(job, unbroken, out):
    shutil.copytree(unbroken, out, ignore=shutil.ignore_patterns("model"))
    for _ in range(2):
        assert "loss" not in resume(out, **job)
        assert outcome(out) == outcome(unbroken)
    assert {path.name for path in out.iterdir()} == programs.RUN_FILES


def test_a_run_without_checkpoints_saves_when_stopped_and_knows_when_it_is_done(job, unbroken, out):
    resume(out, **job, save_every=0, stop_after=4)
    resume(out, **job, save_every=0)
    assert saved_steps(out) == [4]
    before = contents(out)
    assert "finished already" in resume(out, **job, save_every=0)
    assert "cannot go on" in resume(out, **job | {"steps": 20}, status=2)
    assert contents(out) == before
    assert outcome(out) == outcome(unbroken)


def test_a_run_killed_before_its_first_checkpoint_starts_afresh(job, unbroken, out):
    out.mkdir()
    (out / "metrics.jsonl").write_text('{"step": 1, "loss": 9.0}\n')
    assert "starts at step 1" in resume(out, **job)
    assert outcome(out) == outcome(unbroken)


def flip_near_the_end(path):
    flip_a_bit(path, -9)


@pytest.mark.parametrize("damage", [flip_near_the_end, cut_off, lambda path: path.unlink()])
@pytest.mark.parametrize("pattern", ["*.safetensors", "manifest.json"])
def test_damage_is_named_and_passed_over(job, unbroken, out, damage, pattern):
    shutil.copytree(unbroken, out)
    victim = next(checkpoint(out, 10).rglob(pattern))
    damage(victim)
    assert str(victim) in resume(out, **job, resume=checkpoint(out, 10), status=2)
    output = resume(out, **job)
    assert str(victim) in output
    assert "Resuming after step 5" in output
    assert outcome(out) == outcome(unbroken)
    assert "Resuming after step 10" in resume(out, **job)


def test_with_no_valid_checkpoint_nothing_starts(job, unbroken, out):
    shutil.copytree(unbroken, out)
    for step in (5, 10):
        flip_near_the_end(next(checkpoint(out, step).rglob("*.safetensors")))
    before = contents(out)
    assert "no checkpoint in" in resume(out, **job, ranks=2, status=2)
    assert "not a checkpoint's folder" in resume(out, **job, resume=out, status=2)
    assert contents(out) == before
