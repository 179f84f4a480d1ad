"""Only a run's own work is replaced without --overwrite, and never with wider permissions."""

import json
import os
import shutil
import signal
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
import shardline as library
from harness import programs
from harness.files import contents
from harness.programs import shardline
from harness.python_jobs import python
from harness.runs import IDS, checkpoint, read_until, saved_steps, tiny_job, training

pytestmark = pytest.mark.usefixtures("built_library")


@pytest.fixture
def job(tmp_path):
    return tiny_job(tmp_path)


@pytest.fixture
def run(job, train):
    """Finished, with checkpoints 5 and 10."""
    return train(**job, save_every=5).folder


def export(run, step, out, **options):
    return shardline("export", checkpoint=checkpoint(run, step), out=out, **options)


@pytest.mark.parametrize("change", [{"seed": 1}, {"lr": 0.01}, {"steps": 12}])
def test_export_replaces_another_runs_model_only_when_told_to(job, run, train, change):
    other = train(**job | change, save_every=5).folder
    before = contents(run)
    assert "--overwrite" in export(other, 10, run / "model", status=2).stderr
    assert contents(run) == before
    export(other, 10, run / "model", overwrite=True)
    assert contents(run / "model")["model.safetensors"] != before["model/model.safetensors"]
    assert set(os.listdir(run)) == programs.RUN_FILES


def test_runs_that_differ_only_in_their_base_are_told_apart(model_folder, train):
    runs = [train(model=model_folder(seed=seed), data="random", steps=1) for seed in (0, 1)]
    export(runs[0].folder, 1, runs[1].model, status=2)


def test_a_run_that_had_other_options_before_is_another_run(job, run, train):
    other = train(**job, lr=0.01, stop_after=5).folder
    shardline("train", out=other, resume="auto", lr=6e-4)
    export(other, 10, run / "model", status=2)


def test_only_the_runs_own_checkpoints_are_pruned_whatever_its_options_were(job, run, train):
    out = train(**job, seed=1, save_every=3, stop_after=6).folder
    shutil.copytree(checkpoint(run, 5), checkpoint(out, 5))
    shardline("train", out=out, resume="auto", lr=1e-4, keep=9, stop_after=8)
    shardline("train", out=out, resume="auto", lr=2e-4, keep=1)
    assert saved_steps(out) == [5, 10]


def test_an_earlier_step_does_not_delete_a_later_one(run, tmp_path):
    for step in (5, 10):
        export(run, step, tmp_path / "all/model")
    assert os.listdir(tmp_path / "all") == ["model"]
    export(run, 5, tmp_path / "all/model")
    assert contents(tmp_path / "all/model.previous-1") == contents(run / "model")


def test_a_trainer_does_not_delete_the_later_work_of_a_run_that_it_resumed(job, run):
    model = contents(run / "model")
    with library.Trainer(job["model"], seq_len=8, batch_size=2) as trainer:
        trainer.resume(checkpoint(run, 5))
        for _ in range(6):
            trainer.step(IDS, lr=0.01)
        trainer.export(run / "model")
    assert contents(run / "model.previous-1") == model


@pytest.mark.parametrize("merge", ["on", "off"])
def test_an_adapter_names_no_base_but_its_own(job, run, tmp_path, merge):
    base = contents(run / "model")
    tuning = job | {"model": run / "model", "lora_rank": 2, "merge": merge}
    shardline("train", **tuning, out=run, overwrite=True, stop_after=2)
    shardline("train", out=run, resume="auto")
    export(run, 10, tmp_path / "adapter", merge="off")
    export(run, 10, tmp_path / "adapter", status=2)
    for folder in (run / "adapter", tmp_path / "adapter"):
        config = json.loads((folder / "adapter_config.json").read_text())
        assert ("base_model_name_or_path" in config) == (contents(run / "model") == base)


def test_a_failed_overwrite_leaves_a_finished_run_finished(job, train):
    out = train(**job, save_every=0).folder
    shardline("train", **job, out=out, overwrite=True, lr=5e5, save_every=0, status=1)
    assert "finished already" in shardline("train", **job, out=out, resume="auto").stdout


def test_an_adapter_never_replaces_its_base(job, run, train):
    base = run / "model"
    before = contents(run)
    tuned = train(**job | {"model": base}, lora_rank=2).folder
    assert "base" in export(tuned, 10, base, merge="off", status=2).stderr
    export(tuned, 10, base, merge="off", overwrite=True, status=2)
    with (
        library.Trainer(base, seq_len=8, lora_rank=2, merge=False) as trainer,
        pytest.raises(library.InputError, match="base"),
    ):
        trainer.export(base)
    assert contents(run) == before


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_an_edit_that_keeps_the_size_and_the_time_is_kept(run, name):
    path = run / "model" / name
    edited, facts = path.read_bytes()[:-1] + b" ", path.stat()
    path.write_bytes(edited)
    os.utime(path, ns=(facts.st_atime_ns, facts.st_mtime_ns))
    assert "model.previous-1" in export(run, 10, run / "model").stdout
    assert (run / "model.previous-1" / name).read_bytes() == edited


def access(path):
    facts = path.stat()
    return stat.S_IMODE(facts.st_mode), facts.st_gid


def restrict(folder):
    """To a group, which is another than the usual one if this user may choose."""
    group = 4321 if os.geteuid() == 0 else os.getgroups()[-1]
    for path in [folder, *folder.rglob("*")]:
        os.chown(path, -1, group)
        path.chmod(0o2770 if path.is_dir() else 0o660)
    return {path.name: access(path) for path in [folder, *folder.iterdir()]}


def test_a_folder_that_a_group_shares_stays_so(run):
    shared = restrict(run / "model")
    export(run, 5, run / "model", max_file_size="50KB")
    assert access(run / "model") == shared["model"]
    assert {access(path) for path in (run / "model").iterdir()} == {shared["config.json"]}


def test_resuming_widens_nothing(job, run):
    private = restrict(run)
    run.chmod(0o755)
    shardline("train", **job, out=run, resume=checkpoint(run, 5))
    for folder in (run, run / "set-aside-1"):
        assert access(folder / "metrics.jsonl") == private["metrics.jsonl"]
        assert access(folder / "checkpoints") == private["checkpoints"]
        assert access(folder / "model") == private["model"]
        assert access(folder / "model/config.json") == private["metrics.jsonl"]


def test_metrics_of_another_program_are_set_aside(job, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/metrics.jsonl").write_text('{"accuracy": 0.9}\n')
    shardline("train", **job, out=tmp_path / "out", resume="auto")
    assert (tmp_path / "out/set-aside-1/metrics.jsonl").read_text() == '{"accuracy": 0.9}\n'


def test_resuming_drops_only_the_lines_of_metrics_that_a_crash_filled_with_zeros(job, tmp_path):
    options = job | {"out": tmp_path / "out", "steps": 5}
    shardline("train", **options, stop_after=4)
    path = tmp_path / "out/metrics.jsonl"
    lines = path.read_text().splitlines(keepends=True)
    lines[1] = '{"step": 2}' + "\0" * 40_000 + "}\n"  # longer than the reader's buffer
    lines[2] = lines[2].replace("loss", "\0" * 4)
    path.write_text("".join(lines))
    shardline("train", **options, resume="auto")
    kept = path.read_text().splitlines(keepends=True)
    assert kept[:2] == [lines[0], lines[3]]
    assert len(kept) == 3
    assert kept[2].startswith('{"step": 5,')


def test_overwrite_keeps_the_earlier_run_until_the_new_one_has_saved(job, run):
    earlier = contents(run)
    fresh = job | {"out": run, "steps": 10**9, "save_every": 0}
    with training(**fresh, overwrite=True) as process:
        read_until(process, "step")
        process.send_signal(signal.SIGKILL)
    assert "--overwrite" in shardline("train", **fresh, resume="auto", status=2).stderr
    failing = job | {"lr": 1e30, "warmup_steps": 0, "save_every": 1}
    shardline("train", **failing, out=run, overwrite=True, status=1)
    assert saved_steps(run) == [5, 10]

    shardline("train", out=run, resume="auto")
    for pattern in ("checkpoints/*/*", "model/*", "metrics.jsonl"):
        assert contents(run, pattern).items() <= earlier.items()
    assert saved_steps(run) == [5, 10]


@pytest.mark.parametrize(("save_every", "left"), [(5, [5, 7]), (0, [])])
def test_overwrite_leaves_nothing_of_the_earlier_run(job, run, save_every, left):
    shardline("train", **job | {"steps": 7}, out=run, overwrite=True, save_every=save_every)
    assert saved_steps(run) == left
    assert set(os.listdir(run)) - {".shardline-finished.json"} == programs.RUN_FILES


@pytest.mark.parametrize("write", ["save", "export"])
def test_a_trainer_deletes_only_its_own(job, tmp_path, write):
    def script(lr, **options):
        with library.Trainer(job["model"], seq_len=8, batch_size=2, **options) as trainer:
            for _ in range(2):
                trainer.step(IDS, lr=lr)
                getattr(trainer, write)(tmp_path / "all/out")
        return sorted(os.listdir(tmp_path / "all"))

    assert script(0.01) == ["out"]
    first, shared = contents(tmp_path / "all/out"), restrict(tmp_path / "all/out")
    assert script(0.02) == ["out", "out.previous-1"]
    assert contents(tmp_path / "all/out.previous-1") == first
    shutil.rmtree(tmp_path / "all/out.previous-1")
    assert script(0.03, overwrite=True) == ["out"]
    assert access(tmp_path / "all/out") == shared["out"]
    assert access(tmp_path / "all/out/config.json") == shared["config.json"]


def test_a_resumed_trainer_replaces_the_checkpoint_that_it_came_from(job, tmp_path):
    for start in range(2):
        with library.Trainer(job["model"], seq_len=8, batch_size=2) as trainer:
            if start:
                trainer.resume(tmp_path / "all/out")
            trainer.step(IDS, lr=0.01)
            trainer.save(tmp_path / "all/out")
    assert os.listdir(tmp_path / "all") == ["out"]


SAVER = """
import sys, time, pathlib, shardline
model, folder, seed = sys.argv[1], pathlib.Path(sys.argv[2]), sys.argv[3]
with shardline.Trainer(model, seq_len=8, seed=seed, threads=1) as trainer:
    for round in range(25):
        (folder / f"ready-{round}-{seed}").touch()
        while len(list(folder.glob(f"ready-{round}-*"))) < 2 and not (folder / "failed").exists():
            time.sleep(0.0005)
        try:
            trainer.save(folder / f"round-{round}")
        except shardline.Error:
            (folder / "failed").touch()
            raise
"""


def test_processes_that_save_to_one_place_take_turns(job, tmp_path):
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda seed: python("-c", SAVER, job["model"], tmp_path, seed), (1, 2)))
    saved = list(tmp_path.glob("round-*"))
    assert len(saved) == 50
    with library.Trainer(job["model"], seq_len=8) as trainer:
        for folder in saved:
            trainer.resume(folder)
    assert not list(tmp_path.glob(".shardline-*"))
