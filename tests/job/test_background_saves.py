"""A checkpoint is written from a copy while training goes on, and is that of a run which waits."""

import contextlib
import re
import shutil
import signal

import pytest
from harness import faults, jobs, programs
from harness.files import contents, read_json, write_json
from harness.runs import WIDE_CONFIG, checkpoint, outcome, saved_steps, wide_job

MIB = 2**20
IN_BACKGROUND, WAITING = "Saves    while training goes on", "Saves    hold training up"


@pytest.fixture
def job(shared):
    return shared(wide_job) | {"lr": 1e-3}


def without_room(options):
    """The same plan, under a limit that has no room for the copy."""
    plan = programs.plan(**options)
    limit = plan["memory_bytes"] - plan["checkpoint_copy_bytes"] // 2
    return options | {"memory_limit": limit, "micro_batch": plan["options"]["micro_batch"]}


def states(out):
    return contents(out / "checkpoints", "*/shard-*")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"ranks": 3, "precision": "bf16", "offload": "all"},
        {"ranks": 4, "shard_group": 2, "sharding": "optimizer", "optimizer": "sgd"},
        {"ranks": 2, "lora_rank": 256, "precision": "bf16"},
    ],
    ids=str,
)
def test_the_checkpoints_are_those_of_a_run_that_waits(job, tmp_path, options):
    job |= options | {"steps": 6, "save_every": 1, "keep": "all"}
    copied, waited = tmp_path / "copied", tmp_path / "waited"
    assert IN_BACKGROUND in programs.shardline("train", **job, out=copied).stdout
    assert WAITING in programs.shardline("train", **without_room(job), out=waited).stdout
    assert saved_steps(copied) == [1, 2, 3, 4, 5, 6]
    assert states(copied) == states(waited)
    programs.shardline("train", resume=checkpoint(copied, 2), out=tmp_path / "resumed")
    assert outcome(tmp_path / "resumed") == outcome(waited)


def test_the_best_step_is_kept_and_exported(job, tmp_path):
    (tmp_path / "other.txt").write_text("XYZ" * 30)
    job |= {"eval_data": tmp_path / "other.txt", "keep_best": True, "eval_every": 1}
    job |= {"save_every": 3, "keep": 1, "steps": 12}
    copied, waited = tmp_path / "copied", tmp_path / "waited"
    assert IN_BACKGROUND in programs.shardline("train", **job, out=copied).stdout
    programs.train(waited, **without_room(job))
    assert len(saved_steps(copied)) == 2
    assert states(copied) == states(waited)
    assert outcome(copied) == outcome(waited)


@pytest.mark.parametrize("lr", [5e5, 1e30])
def test_weights_that_the_next_step_shows_to_have_diverged_replace_nothing(job, out, lr):
    job |= {"schedule": "constant", "warmup_steps": 0, "save_every": 1, "keep": 1}
    programs.train(out, **job, stop_after=3)
    result = programs.shardline("train", out=out, resume="auto", lr=lr, status=1)
    assert IN_BACKGROUND in result.stdout and f"--resume {checkpoint(out, 3)}" in result.stderr
    verdicts = [read_json(checkpoint(out, step) / "manifest.json") for step in saved_steps(out)]
    assert [(each["steps"], each["diverged"]) for each in verdicts] == [(3, False), (4, True)]


def test_the_plan_counts_the_copy_only_where_a_save_comes_on_the_way(job):
    plain = programs.plan(**job)
    assert plain["checkpoint_copy_bytes"] == 0
    for options in ({"save_every": 10}, {"save_every": 5, "stop_after": 5}, {"save_every": 0}):
        assert programs.plan(**job, **options)["memory_bytes"] == plain["memory_bytes"]
    for options in ({"save_every": 9}, {"steps": 10**8}):
        plan = programs.plan(**job | options)
        assert plan["checkpoint_copy_bytes"] == 12 * plan["parameters"]
        assert plan["memory_bytes"] == plain["memory_bytes"] + plan["checkpoint_copy_bytes"]
        assert plan["memory_bytes"] == plan["host_memory_bytes"] == sum(plan["memory"].values())
    on_gpu = programs.plan(**job, save_every=9, gpu="h100")
    assert on_gpu["memory"]["checkpoint_copy"] == 0 < on_gpu["checkpoint_copy_bytes"]


def test_the_peak_memory_is_the_plans_with_the_copy_and_without(tmp_path):
    config = WIDE_CONFIG | {"num_hidden_layers": 30}
    job = {"model": write_json(tmp_path / "config.json", config), "data": "random", "seq_len": 8}
    job |= {"steps": 3, "save_every": 1, "keep": 1, "out": tmp_path / "run", "overwrite": True}
    assert programs.plan(**job)["checkpoint_copy_bytes"] > 200 * MIB
    for options in (job, without_room(job)):
        peak = programs.peak_bytes([programs.SHARDLINE, "train", *programs.flags(options)])
        assert peak == pytest.approx(programs.plan(**options)["memory_bytes"], abs=80 * MIB)


@contextlib.contextmanager
def held_in_a_write(options, out):
    """Starts a run whose first save stays in its shard's first write until the gate is removed."""
    gate = out.with_suffix(".gate")
    env = {"FAULT_FOLDER": out, "FAULT_THREADS": "others", "FAULT_AT": 2, "FAULT_EFFECT": "hold"}
    env |= {"FAULT_LOG": gate, "LD_PRELOAD": faults.LIBRARY}
    if options["ranks"] > 1:
        env["FAULT_RANK"] = options["ranks"] - 1
    words = [programs.SHARDLINE, "train", *programs.flags(options | {"out": out})]
    with jobs.background(words, out, {name: str(value) for name, value in env.items()}) as running:
        running.reach(options["save_every"] + 5)
        assert gate.read_text() == "fault write\n"
        assert saved_steps(out) == []
        yield running, gate


@pytest.mark.parametrize("ranks", [1, 2])
def test_training_goes_on_during_a_write_and_a_stop_waits_for_it(job, tmp_path, out, ranks):
    job |= {"ranks": ranks, "steps": 10**6, "save_every": 20}
    with held_in_a_write(job, out) as (running, gate):
        running.command.send_signal(signal.SIGTERM)
        gate.unlink()
        status, errors = running.finish()
    assert status == 75, errors
    last = programs.Run(out).column("step")[-1]
    assert saved_steps(out)[-2:] == [(last - 1) // 20 * 20, last]
    for step in saved_steps(out):
        whole = programs.train(tmp_path / str(step), **job | {"save_every": 0}, stop_after=step)
        assert contents(checkpoint(out, step), "shard-*") == contents(
            checkpoint(whole.folder, step), "shard-*"
        )


def test_a_kill_during_a_write_leaves_nothing_that_looks_whole(job, tmp_path, out):
    job |= {"ranks": 1, "steps": 50, "save_every": 20}
    with held_in_a_write(job, out) as (running, _):
        running.command.kill()
        running.finish()
    assert saved_steps(out) == []
    programs.train(out, **job, resume="auto")
    assert outcome(out) == outcome(programs.train(tmp_path / "whole", **job).folder)
    assert sorted(path.name for path in (out / "checkpoints").iterdir()) == ["step-40", "step-50"]


def write_job(folder):
    """Few parameters, and so few writes, but enough bytes for a copy to be made."""
    job = faults.write_job(folder)
    return job | {"set": ["n_inner=11000"], "steps": 3, "save_every": 1, "keep": 1}


@pytest.mark.parametrize("effect", ["fail", "kill"])
@pytest.mark.parametrize(
    ("threads", "options"),
    [("others", {}), ("first", {}), ("others", {"keep_best": True, "eval_split": 0.3})],
    ids=["writer", "trainer", "best"],
)
def test_the_same_command_mends_a_fault_at_any_operation(
    shared, tmp_path, threads, options, effect
):
    """Each thread's operations have an order, though the two threads' together have none."""
    job = shared(write_job) | options | {"resume": "auto"}

    def train(out, **settings):
        arguments = ["train", *programs.flags(job | {"out": out})]
        return faults.shardline(arguments, folder=out, threads=threads, **settings)

    whole = train(tmp_path / "whole")
    assert whole.status == 0 and IN_BACKGROUND in whole.stdout, whole.stderr
    expected = faults.result_of(tmp_path / "whole")

    def check(case):
        at, event = case
        out = tmp_path / str(at)
        struck = train(out, at=at, effect=effect)
        assert len(struck.log) == 1, "the operation never came"
        if re.match("write|sync|rename", event) and "/checkpoints" in event:
            assert struck.status != 0 or "not removed" in struck.stdout, "it went unnoticed"
        if any(re.search(r"rename .*/step-1$|removing", event) for event in whole.log[: at - 1]):
            assert saved_steps(out), "no checkpoint is left"
        again = train(out)
        assert again.status == 0, again.stderr
        assert "damaged" not in again.stdout, again.stdout
        assert faults.result_of(out) == expected, "the result differs"
        untouched = "finished already" in again.stdout
        assert untouched or not list(out.glob("checkpoints/.*")), "a draft is left"
        shutil.rmtree(out)

    events = whole.log
    cases = [
        (at, event)
        for at, event in enumerate(events, 1)
        if "/checkpoints" in event
        and (faults.EVERY or len(set(events[max(0, at - 2) : at + 1])) > 1)
    ]
    faults.check_each(check, cases)
