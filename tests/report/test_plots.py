"""TensorBoard events, `plan --html` and a run's report.html."""

import json
import math
import re
import shutil

import numpy as np
import pytest
from harness import programs
from harness.files import write_json
from harness.pages import HEIGHT, Page
from harness.programs import shardline
from harness.runs import LLAMA_405B
from tensorboard.backend.event_processing import plugin_event_accumulator
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

TAGS = {
    "train/loss": "loss",
    "train/grad_norm": "grad_norm",
    "train/lr": "lr",
    "train/epoch": "epoch",
    "train/loss_scale": "loss_scale",
    "eval/loss": "eval_loss",
    "system/tokens_per_second": "tokens_per_second",
    "system/peak_rss_bytes": "peak_rss_bytes",
}


def heights(path):
    return [HEIGHT - int(y) for y in re.findall(r"V(\d+)", path["d"])]


def assert_events_match(run):
    """TensorBoard's reader finds every step's metrics, and the files hold each step once."""
    folder = run.folder / "tensorboard"
    reader = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    lines = run.metrics
    if "initial_eval_loss" in lines[0]:
        lines.insert(0, {"step": 0, "eval_loss": lines[0]["initial_eval_loss"]})
    for tag, field in TAGS.items():
        rows = [row for row in lines if field in row]
        events = reader.Scalars(tag) if tag in reader.Tags()["scalars"] else []
        assert [event.step for event in events] == [row["step"] for row in rows]
        wanted = [math.nan if row[field] is None else row[field] for row in rows]
        np.testing.assert_array_equal([event.value for event in events], np.float32(wanted))
    (path,) = (path for path in folder.glob("*.shardline") if path.stat().st_size)
    events = LegacyEventFileLoader(str(path)).Load()
    steps = [event.step for event in events if event.HasField("summary")]
    assert steps == [row["step"] for row in lines]


@pytest.fixture
def job(tmp_path):
    config = tmp_path / "tiny.json"
    shape = {"n_layer": 2, "n_embd": 16, "n_head": 2, "n_positions": 16, "vocab_size": 64}
    config.write_text(json.dumps({"model_type": "gpt2", **shape}))
    return {"model": config, "data": "random", "batch_size": 2, "steps": 6, "threads": 1}


def test_plots_hold_each_step_once_after_resuming_and_overwriting(job, tmp_path):
    out = tmp_path / "run"
    np.save(tmp_path / "held.npy", np.arange(64, dtype=np.uint16))
    job |= {"eval_data": tmp_path / "held.npy", "eval_every": 2, "save_every": 2, "keep": 3}
    job |= {"data": tmp_path / "held.npy", "precision": "fp16", "ranks": 2}
    assert_events_match(programs.train(out, **job, stop_after=5))
    assert "After step 5 of 6" in Page(out / "report.html").texts("p")

    (ours,) = (out / "tensorboard").iterdir()
    ours.rename(ours.with_name("events.out.tfevents.1.shardline"))
    theirs = ours.with_name("events.out.tfevents.1.elsewhere")
    theirs.touch()
    run = programs.train(out, **job, resume=out / "checkpoints/step-4")
    assert run.column("step") == [1, 2, 3, 4, 5, 6]
    assert all(field in run.metrics[1] for field in TAGS.values())
    assert_events_match(run)
    page = Page(out / "report.html")
    for section, field in ("loss", "loss"), ("lr", "lr"), ("norm", "grad_norm"):
        wanted = [f"step {row['step']}: {row[field]:.4g}" for row in run.metrics]
        assert page.texts("rect", section) == wanted
    losses = {row["step"]: row["eval_loss"] for row in run.metrics[1::2]}
    before = run.metrics[0]["initial_eval_loss"]
    assert page.texts("circle") == [
        f"eval, step {step}: {loss:.4g}" for step, loss in ({0: before} | losses).items()
    ]
    assert f"best step {min(losses, key=losses.get)}" in page.texts("li", "loss")
    assert (
        dict(zip(page.texts("dt"), page.texts("dd"), strict=True))["Eval loss before"]
        == f"{before:.4g}"
    )
    assert page.find("path", "speed")
    assert page.find("path", "memory")

    # Without a checkpoint, only the end of the run writes the report.
    assert_events_match(programs.train(out, **job | {"steps": 3, "save_every": 0}, overwrite=True))
    assert len(Page(out / "report.html").find("rect", "loss")) == 3
    assert theirs.exists()


def test_a_tensorboard_that_stays_open_follows_resuming_and_overwriting(job, tmp_path):
    out = tmp_path / "run"
    job |= {"save_every": 2, "keep": 9}
    reader = plugin_event_accumulator.EventAccumulator(str(out / "tensorboard"))  # the server's
    for change, steps in [
        ({"stop_after": 3}, 3),
        ({"stop_after": 5, "resume": "auto"}, 5),
        ({"stop_after": 3, "resume": out / "checkpoints/step-2"}, 3),
        ({"steps": 2, "seed": 7, "overwrite": True}, 2),
    ]:
        run = programs.train(out, **job | change)
        shown = reader.Reload().Tensors("train/loss")
        assert [event.step for event in shown] == list(range(1, steps + 1))
        losses = [event.tensor_proto.float_val[0] for event in shown]
        np.testing.assert_array_equal(losses, np.float32(run.column("loss")))
        assert_events_match(run)
        _, start, *_ = LegacyEventFileLoader(str(max((out / "tensorboard").iterdir()))).Load()
        assert start.session_log.status == SessionLog.START


def test_another_writers_events_stay_though_its_host_is_called_shardline(job, tmp_path):
    theirs = tmp_path / "run/tensorboard/events.out.tfevents.9000000000.shardline"
    theirs.parent.mkdir(parents=True)
    with theirs.open("wb") as file:
        start = Event(wall_time=1, session_log=SessionLog(status=SessionLog.START))
        for event in Event(wall_time=1, file_version="brain.Event:2"), start, start:
            RecordWriter(file).write(event.SerializeToString())
    before = theirs.read_bytes()
    programs.train(tmp_path / "run", **job, overwrite=True)
    assert theirs.read_bytes() == before
    assert max(theirs.parent.iterdir()) != theirs  # TensorBoard follows only the last name


def test_a_run_that_diverges_still_has_its_plots(job, tmp_path):
    out = tmp_path / "run"
    shardline("train", out=out, **job | {"steps": 20}, optimizer="sgd", lr=1e30, clip=0, status=1)
    run = programs.Run(out)
    failures = run.column("loss").count(None)
    assert failures > 0
    assert f"not finite {failures}" in Page(out / "report.html").texts("li", "loss")
    assert_events_match(run)


def test_a_long_history_is_thinned_and_keeps_its_spike(job, tmp_path):
    out, steps = tmp_path / "run", 900
    run = programs.train(out, **job | {"steps": steps}, stop_after=steps - 1)
    rows = run.metrics
    rows[500] |= {"loss": 1000.0, "peak_rss_bytes": 300 * 2**30}
    lines = [json.dumps(row) + "\n" for row in rows]
    lines[7] = '{"step": 8, damaged}\n'
    (out / "metrics.jsonl").write_text("".join(lines))
    programs.train(out, **job | {"steps": steps}, resume="auto")
    page = Page(out / "report.html")
    strips = page.texts("rect", "loss")
    assert len(strips) == steps / 4
    assert "300 GiB" in page.texts("dd")
    assert strips[125] == f"step 501 to 504: {np.mean([row['loss'] for row in rows[500:504]]):.4g}"
    assert strips[-1].startswith("step 897 to 900")
    band = page.find("path", "loss")[0]
    assert min(int(y) for y in re.findall(r" (\d+)", band["d"])) < HEIGHT / 10


def test_sources_and_phases_are_in_the_report_and_the_events(job, tmp_path):
    out, web, code = tmp_path / "run", "<b>web</b>/" + "w" * 200, 'co"de'
    rows = programs.train(out, **job, stop_after=4).metrics
    for step, row in enumerate(rows, 1):
        names = [web] if step < 3 else [code]
        row["sources"] = {name: {"tokens": 100 * step, "epochs": step / 4} for name in names}
        if step % 2 == 0:
            row |= {"eval_loss": 5.0, "eval_losses": {web: 9 - step, "held": 8 - step / 2}}
    rows[0] |= {"initial_eval_loss": 9.0, "initial_eval_losses": {web: 9.0, "held": 8.0}}
    rows[2]["new_phase"] = True
    (out / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    programs.train(out, **job, resume="auto", stop_after=4)

    page = Page(out / "report.html")
    assert page.table("sources")[1:] == [
        [f"{web} until step 2", "200", "0.5", "9", "5"],
        ["held", "\N{EN DASH}", "\N{EN DASH}", "8", "6"],
        [code, "400", "1", "\N{EN DASH}", "\N{EN DASH}"],
    ]
    (lines,) = page.lines("source-losses")
    assert [x for x, _ in lines[web]] == [0, 250, 500]
    assert lines[web][0][1] < lines["held"][0][1] < lines["held"][2][1] < lines[web][2][1]
    for section in "loss", "source-losses", "speed":
        (mark,) = [line for line in page.find("line", section) if line.get("class") == "phase"]
        assert 50 <= float(mark["x1"].rstrip("%")) <= 60

    reader = EventAccumulator(str(out / "tensorboard")).Reload()
    for tag, wanted in {
        f"eval/loss/{web}": {0: 9, 2: 7, 4: 5},
        f"source_tokens/{web}": {1: 100, 2: 200},
        f"source_epochs/{code}": {3: 0.75, 4: 1},
    }.items():
        assert {event.step: event.value for event in reader.Scalars(tag)} == wanted


def test_plots_that_cannot_be_written_cost_nothing_else(job, tmp_path):
    out = tmp_path / "run"
    out.mkdir()
    for name in "report.html", "tensorboard":
        (out / name).write_text("mine")
    said = shardline("train", out=out, **job, save_every=2).stdout
    assert said.count("The report was not written") == 1
    assert said.count("without TensorBoard events") == 1
    assert (out / "model/model.safetensors").exists()
    assert (out / "report.html").read_text() == (out / "tensorboard").read_text() == "mine"


@pytest.mark.parametrize(
    ("layout", "lanes"),
    [
        ({"ranks": 1, "recompute": "none", "micro_batch": 8}, {"forward", "backward", "update"}),
        (
            {"ranks": 2, "recompute": "non-reentrant", "micro_batch": 1, "offload": "optimizer"},
            {"recomputed", "gather", "reduce", "load", "store"},
        ),
    ],
)
def test_the_drawn_peak_is_the_plans(layout, lanes, tmp_path):
    path = tmp_path / "plan.html"
    plan = programs.plan(model="gpt2", batch_size=8, html=path, offload_dir=tmp_path, **layout)
    page = Page(path)
    (reserved,) = [line for line in page.find("line", "memory") if line.get("class") == "mark"]
    scale = (HEIGHT - int(reserved["y1"])) / plan["memory_bytes"]
    layers = page.find("path", "memory")
    top = heights(layers[0])
    # The line and the layers are each rounded to whole units.
    used = plan["memory_bytes"] - plan["memory"]["unused"]
    assert max(top) == pytest.approx(used * scale, abs=1)
    assert min(top[:-1]) < 0.95 * max(top)
    assert {layer["text"].split(":")[0] for layer in layers} >= {
        kind for kind, size in plan["memory"].items() if size and kind != "unused"
    }
    assert {key.split()[0] for key in page.texts("li", "streams")} >= lanes
    bars = page.find("rect", "streams")
    assert len({bar["y"] for bar in bars}) == 3 or layout["ranks"] == 1
    assert 499 <= max(float(bar["x"]) + float(bar["width"]) for bar in bars) <= 501


def test_a_huge_plan_is_a_small_page(tmp_path):
    config, path = write_json(tmp_path / "405b.json", LLAMA_405B), tmp_path / "plan.html"
    layout = {"ranks": 512, "batch_size": 2048, "micro_batch": 1, "recompute": "non-reentrant"}
    programs.plan(model=config, html=path, memory_limit="1000GiB", **layout)
    assert {"405.9B", "1000 GiB"} <= set(Page(path).texts("dd"))
    assert path.stat().st_size < 250_000


def test_users_text_stays_text(job, tmp_path):
    model = tmp_path / "<img src=x onerror='a'>&amp;\"é\x1b\udcff.json"
    shutil.copy(job["model"], model)
    shardline("plan", model=model, html=tmp_path / "plan.html")
    page = Page(tmp_path / "plan.html")
    shown = str(model).replace("\x1b", r"\x1b").replace("\udcff", r"\xff")
    assert page.texts("h1") == [shown]
    assert shown in page.texts("dd", "options")


def test_html_replaces_only_an_earlier_page(job, tmp_path):
    config, page, link = job["model"], tmp_path / "plan.html", tmp_path / "link.html"
    before = config.read_bytes()
    link.symlink_to(config)
    for path in config, link, tmp_path:
        assert "is not a page" in shardline("plan", model=config, html=path, status=2).stderr
    assert config.read_bytes() == before
    assert "--html" in shardline("plan", model=config, html=tmp_path / "no/a", status=2).stderr
    for ranks in 1, 2:
        shardline("plan", model=config, html=page, ranks=ranks)
    assert any("for 2 ranks" in text for text in Page(page).texts("p"))


def test_html_replaces_a_runs_report_or_a_users_file_only_with_overwrite(job, tmp_path):
    config, mine = job["model"], tmp_path / "mine.html"
    report = programs.train(tmp_path / "run", **job).folder / "report.html"
    mine.write_text("mine")
    for path in report, mine:
        before = path.read_bytes()
        shardline("plan", model=config, html=path, status=2)
        assert path.read_bytes() == before
        shardline("plan", model=config, html=path, overwrite=True)
        assert not Page(path).find("path", "loss")
    shardline("plan", model=config, html=config, overwrite=True, status=2)
    assert json.loads(config.read_text())
