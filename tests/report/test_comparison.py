"""`shardline report`, on real runs and on metrics that are written here."""

import fcntl
import json
import os
import re
import resource
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from harness import faults, programs
from harness.files import contents
from harness.pages import HEIGHT, WIDTH, Page
from harness.programs import ROOT, SHARDLINE
from harness.runs import small_job

NONE = "\N{EN DASH}"


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def job(tmp_path):
    job = small_job(tmp_path)
    return job | {"eval_data": job["data"], "eval_every": 2, "steps": 6, "threads": 1}


def report(*words, status=0):
    done = programs.run([SHARDLINE, "report", *words], status=status)
    return done.stderr if status else done.stdout


def page_of(*words):
    assert report(*words).endswith("The report is in report.html\n")
    return Page(Path("report.html"))


def write_run(name, losses, extras=None, **each):
    """`extras` has more members for the lines of some steps."""
    Path(name).mkdir(parents=True)
    usual = {"grad_norm": 1.0, "lr": 0.1, "tokens": 100, "step_seconds": 0.5} | each
    with Path(name, "metrics.jsonl").open("w") as file:
        for step, loss in enumerate(losses, 1):
            print(
                json.dumps({"step": step, "loss": loss} | usual | (extras or {}).get(step, {})),
                file=file,
            )
    return name


def test_real_runs_have_their_results_and_the_options_that_differ(job):
    runs = {
        "finished": programs.train(Path("finished"), **job, lr=0.01, save_every=2, keep="all"),
        "unsaved": programs.train(Path("unsaved"), **job, lr=0.02, save_every=0),
        "stopped": programs.train(Path("stopped"), **job, lr=0.03, stop_after=3),
        "branch": programs.train(Path("branch"), resume="finished/checkpoints/step-2", lr=0.04),
    }
    for name in runs:  # so that the options must come from what the run saved
        Path(name, "report.html").unlink()
    before = {name: contents(Path(name)) for name in runs}
    page = page_of(*runs)
    assert {name: contents(Path(name)) for name in runs} == before

    for row, (name, run) in zip(page.table("results")[1:], runs.items(), strict=True):
        evaluated = {line["step"]: line["eval_loss"] for line in run.metrics if "eval_loss" in line}
        best = min(evaluated, key=evaluated.get)
        losses = run.column("loss")[-1], evaluated[max(evaluated)], evaluated[best]
        steps = "3 of 6" if name == "stopped" else "6"
        assert row[:3] == [name, steps, str(sum(run.column("tokens")))]
        assert row[5:] == [f"{loss:.4g}" for loss in losses] + [str(best)]
    assert {row[0]: row[1:] for row in page.table("options")} == {
        "Option": list(runs),
        "--lr": ["0.01", "0.02", "0.03", "0.04"],
        "--save-every": ["2", "0", "auto", "2"],
        "--keep": ["all", "2", "2", "all"],
        "--resume": [NONE, NONE, NONE, "finished/checkpoints/step-2"],
        "--stop-after": ["auto", "auto", "3", "auto"],
    }
    by_tokens, _ = page.lines("loss")
    assert by_tokens["branch"][:3] == by_tokens["finished"][:3]
    assert by_tokens["branch"][3:] != by_tokens["finished"][3:]


def test_a_run_that_has_not_saved_has_the_options_of_its_own_report(job, tmp_path):
    model = tmp_path / "--><script>alert('a\")&amp;\udcff.json"
    shutil.copy(job["model"], model)
    name = "<img src=x onerror='a'>\"é\udcff"
    programs.train(Path("saved"), **job)
    programs.train(Path(name), **job | {"model": model})
    Page(Path(name, "report.html"))
    shutil.rmtree(Path(name, "checkpoints"))
    write_run("bare", [])
    lock = os.open(name, os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_EX)
    page = page_of("saved", name, "bare")
    os.close(lock)
    assert page.table("options") == [
        ["Run", "--model"],
        ["saved", str(job["model"])],
        [name.replace("\udcff", r"\xff"), str(model).replace("\udcff", r"\xff")],
        ["bare", "not known"],
    ]
    assert page.table("results")[3] == ["bare", "0", *[NONE] * 7]


def test_a_run_that_is_replacing_another_does_not_take_its_options(job):
    programs.train(Path("old"), **job, lr=0.01)
    programs.train(Path("new"), **job, lr=0.02)
    shutil.rmtree("new/checkpoints")
    shutil.copytree("old/checkpoints", "new/checkpoints")
    assert not page_of("old", "new").table("options")
    shutil.copy("old/metrics.jsonl", "new/.shardline-earlier-metrics.jsonl")
    assert page_of("old", "new").table("options")[1:] == [["old", "0.01"], ["new", "0.02"]]


def test_a_checkpoint_of_the_first_release_gives_its_options(job):
    (manifest,) = (ROOT / "tests/fixtures/checkpoint-v1").rglob("manifest.json")
    saved = json.loads(manifest.read_text())["run"]["options"]
    shutil.copytree(manifest.parent, Path(write_run("old", [3, 2]), "checkpoints/step-2"))
    programs.train(Path("new"), **job, lr=0.125)
    assert ["--lr", f"{saved['lr']:.12g}", "0.125"] in page_of("old", "new").table("options")


def test_curves_lie_by_tokens_and_by_time():
    evaluations = {
        1: {"initial_eval_loss": 6, "initial_eval_losses": {"<a>": 7, "b": 5}},
        2: {"eval_loss": 3, "eval_losses": {"<a>": 4, "b": 2}},
        4: {"eval_loss": 3.5, "eval_losses": {"<a>": 3, "b": 4}, "new_phase": True},
    }
    write_run("sweep/slow", [5, 4, 3, 2], evaluations, step_seconds=2, input_tokens=150)
    other = {2: {"eval_loss": 2, "eval_losses": {"b": 2.5}}}
    write_run("sweep/quick", [5, 3], other, tokens=400, step_seconds=1)
    page = page_of("sweep/slow/", "sweep/quick")
    assert page.table("results")[1:] == [
        ["slow", "4", "400", "8 s", "75", "2", "3.5", "3.5", "4"],  # the best of its new phase
        ["quick", "2", "800", "2 s", "400", "3", "2", "2", "2"],
    ]
    by_tokens, by_time = page.lines("loss")
    assert [x * 800 / WIDTH for x, _ in by_tokens["slow"]] == [100, 200, 300, 400]
    assert [x * 800 / WIDTH for x, _ in by_tokens["quick"]] == [400, 800]
    assert [x * 8 / WIDTH for x, _ in by_time["slow"]] == [2, 4, 6, 8]
    assert [x * 8 / WIDTH for x, _ in by_time["quick"]] == [1, 2]
    heights = [y for _, y in by_tokens["slow"]]
    assert np.diff(heights) == pytest.approx([0.3 * HEIGHT] * 3, abs=5)
    assert [y for _, y in by_time["quick"]] == heights[::2]
    assert [x for x, _ in page.lines("eval")[1]["slow"]] == [0, WIDTH / 2, WIDTH]
    assert page.texts("h2", "source-1") == ["Eval loss of <a>"]
    assert page.texts("li", "source-2") == ["slow 4", "quick 2.5", "new phase"]
    marks = [line["x1"] for line in page.find("line", "loss") if "phase" in line.get("class", "")]
    assert marks == ["37.50%", "75.00%"]
    assert all(len(page.lines(section)) == 2 for section in ("lr", "norm", "speed"))


def test_a_diverged_run_does_not_flatten_the_others():
    page = page_of(write_run("good", [5, 4, 3, 2, 1]), write_run("bad", [5, 900, 1e30, None, None]))
    lines, _ = page.lines("loss")
    assert lines["good"][-1][1] - lines["good"][0][1] > 0.8 * HEIGHT
    assert [y for _, y in lines["bad"]] == [lines["good"][0][1], 0, 0]
    assert "not finite from here on" in page.texts("li", "loss")
    assert page.table("results")[2][5] == "not finite"
    assert page_of(write_run("void", [None] * 3, step_seconds=None)).lines("loss")[0] == {
        "void": []
    }


def test_a_long_line_is_smoothed_and_a_far_start_is_left_out():
    evaluations = {step: {"eval_loss": 4 - step / 300} for step in (100, 200, 300)}
    page = page_of(write_run("run", [1, 2, 6] * 100, evaluations | {1: {"initial_eval_loss": 11}}))
    smooth = page.lines("loss")[0]["run"]
    assert (len(smooth), len({y for _, y in smooth})) == (100, 1)
    first, _, last = page.lines("eval")[0]["run"]
    assert last[1] - first[1] > 0.8 * HEIGHT
    assert "The loss before training lies above the chart." in page.texts("p", "eval")


def test_forty_runs_each_have_their_own_line_and_more_are_refused():
    runs = [write_run(f"run-{index}", [3, 2]) for index in range(41)]
    page = page_of(*runs[:40], "./run-0/")
    keys = [key["class"].split()[1:] for key in page.find("li", "loss")]
    colours = dict(re.findall(r"\.(l\d+)\{--c:(#\w+)", page.texts("style")[0]))
    assert len({colours[key[0]] for key in keys[:20]}) == 20
    assert len({tuple(key) for key in keys}) == len(keys) == 40
    assert "run-40 is one more" in report(*runs, status=2)


def test_sources_beyond_the_limits_are_said_to_be_left_out():
    losses = {step: {f"{step}-{index}": 1.0 for index in range(256)} for step in range(1, 7)}
    extras = {step: {"eval_loss": 1, "eval_losses": each} for step, each in losses.items()}
    page = page_of(write_run("run", [1] * 6, extras))
    assert sum(title.startswith("Eval loss of") for title in page.texts("h2")) == 40
    assert any(text.startswith("Only the first 40 sources") for text in page.texts("p"))


def test_a_long_run_takes_little_memory_and_a_small_page():
    steps = 300_000
    Path("run").mkdir()
    with open("run/metrics.jsonl", "w") as file:
        line = '{"step": %d, "loss": 2, "tokens": 10, "eval_loss": 1, "eval_losses": {"a": 1}}\n'
        file.writelines(line % step for step in range(1, steps + 1))

    def limit():  # the file has 25 MB
        resource.setrlimit(resource.RLIMIT_DATA, (16 << 20, 16 << 20))

    subprocess.run([SHARDLINE, "report", "run"], preexec_fn=limit, check=True)
    assert Page(Path("report.html")).table("results")[1][:3] == ["run", str(steps), "3M"]
    assert Path("report.html").stat().st_size < 100_000


def test_lines_that_cannot_be_used_are_counted():
    path = Path(write_run("run", [4, 3, 2, 1], tokens=100.0), "metrics.jsonl")
    lines = path.read_bytes().splitlines()
    path.write_bytes(b"\r\n".join([lines[0], b"\0" * 99, b"", lines[2], lines[3][:20]]))
    assert "Left out 2 lines of run/metrics.jsonl" in report("run")
    assert Page(Path("report.html")).table("results")[1][:3] == ["run", "3", "200"]
    path.write_text("step,loss\n1,2\n")
    assert "no line of run/metrics.jsonl is a step" in report("run", status=2)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("", "report needs the folder of a run"),
        ("all/run absent", "cannot open the run 'absent': No such file"),
        ("empty", "empty has no metrics.jsonl; give the folder that was train's --out"),
        ("all", "give all/*/"),
        ("all/run/checkpoints/step-1", "only a part of a run; give the run's folder"),
        ("all/run/model", "only a part of a run; give the run's folder"),
        ("all/run/metrics.jsonl", "only a part of a run; give the run's folder"),
        ("all/run mine.html", "mine.html is a file"),
        ("all/run -o a.html", "unexpected argument '-o'"),
        ("all/run --lr 3", "--lr"),
        ("all/run --out empty --overwrite", "empty is a folder"),
        ("all/run --out mine.html", "not a page that shardline report wrote"),
        ("all/run --out all/run/metrics.jsonl --overwrite", "a part of the run all/run"),
        ("all/run --out link --overwrite", "a part of the run all/run"),
        ("all/run --out all/run/model/new/a.html", "a part of the run all/run"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(words, said, tmp_path):
    write_run("all/run", [1])
    for folder in "empty", "all/run/checkpoints/step-1", "all/run/model":
        Path(folder).mkdir(parents=True)
    Path("mine.html").write_text("mine")
    Path("link").symlink_to("all/run/metrics.jsonl")
    before = contents(tmp_path)
    assert said in report(*words.split(), status=2)
    assert contents(tmp_path) == before


def test_only_a_comparison_is_replaced_without_overwrite(job, monkeypatch):
    programs.train(Path("run"), **job)
    programs.plan(model=job["model"], html="plan.html")
    for _ in range(2):
        assert "The report is in new/a.html" in report("--out", "new/a.html", "run")
    assert "--overwrite" in report("run", "--out", "plan.html", status=2)
    report("--overwrite", "run", "--out", "plan.html")
    monkeypatch.chdir("run")
    own = Path("report.html").read_bytes()
    assert "is a run's report" in report(".", status=2)
    assert Path("report.html").read_bytes() == own
    assert page_of(".", "--overwrite").table("results")


def test_whichever_allocation_fails_the_page_is_right_or_memory_is_blamed(job):
    programs.train(Path("saved"), **job)
    programs.train(Path("marked"), **job, save_every=0)
    write_run("early", [2, 1], {2: {"eval_loss": 1, "eval_losses": {"a": 1}}})
    shutil.copy("saved/report.html", "early")
    words = ["report", "saved", "marked", "early", "--out"]
    whole = faults.shardline([*words, "00000.html"])
    assert (whole.status, whole.log[-1]) == (0, "leaked 0"), whole.stderr

    def check(at):
        outcome = faults.shardline([*words, f"{at:05}.html"], at=at)
        assert outcome.log == ["fault allocate", "leaked 0"], outcome.log
        if outcome.status == 0:
            assert Path(f"{at:05}.html").read_text() == Path("00000.html").read_text()
        else:
            assert outcome.status in (1, 2)
            assert "memory" in outcome.stderr, outcome.stderr

    sites = whole.log[:-1]
    faults.check_each(check, [sites.index(site) + 1 for site in set(sites)])
