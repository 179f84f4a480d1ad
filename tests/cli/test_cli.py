"""The command as a user meets it: help, options, plans, the run's folder and its progress."""

import json
import os
import pty
import re
import subprocess

import pytest
from harness import programs
from harness.programs import ROOT, RUN_FILES, SHARDLINE, Run, flags, run, shardline

CONFIG = {
    "model_type": "gpt2",
    "vocab_size": 257,
    "n_positions": 16,
    "n_embd": 16,
    "n_layer": 2,
    "n_head": 2,
}


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def job(tmp_path):
    """Options for a tiny model and a text of 20 rows: 3 steps an epoch."""
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    (tmp_path / "text.txt").write_text("to be or not to " * 20)
    return {"model": tmp_path / "config.json", "data": tmp_path / "text.txt", "tokenizer": "bytes"}


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


def test_the_reference_page_is_current():
    page = run([SHARDLINE, "help", "--markdown"]).stdout
    assert page == (ROOT / "docs/options.md").read_text(), (
        "run: build/shardline help --markdown > docs/options.md"
    )


def test_help_lists_what_each_command_takes():
    train, plan, evaluate = (
        set(re.findall(r"^  (--[\w-]+)", run([SHARDLINE, command, "--help"]).stdout, re.M))
        for command in ("train", "plan", "eval")
    )
    assert plan - train == {"--json", "--explain", "--html"}
    assert "--lr" in train - evaluate
    assert re.fullmatch(r"shardline \d+\.\d+\.\d+\n", run([SHARDLINE, "--version"]).stdout)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "give a command"),
        ("trian", "did you mean train?"),
        ("generate --model gpt2", "generate needs --prompt"),
        ("plan --model gpt2 --tokenizer /", "has no tokenizer.json"),
        ("plan --model", "--model needs a value"),
        ("plan --model gpt2 extra", "unexpected argument 'extra'"),
        ("train --ranks 2 --model gpt2 --data random --steps 1", "needs --out"),
        ("train --ranks 2 --shardign full", "did you mean --sharding?"),
    ],
)
def test_a_bad_command_line_is_refused_in_one_line(arguments, words):
    result = run([SHARDLINE, *arguments.split()], status=2)
    assert result.stdout == ""
    assert words in result.stderr
    assert result.stderr.count("\n") == 1


def test_flags_override_a_config_wherever_they_stand(job, tmp_path):
    config = tmp_path / "options.json"
    config.write_text('{"batch-size": 2, "lr": 0.5, "steps": 99, "data": ["missing.txt"]}')
    arguments = ["--batch_size=4", "--config", config, "--epochs", 2, *flags(job)]
    options = json.loads(run([SHARDLINE, "plan", "--json", *arguments]).stdout)["options"]
    assert (options["batch_size"], options["lr"], options["steps"]) == (4, 0.5, 10)
    assert options["data"] == [str(job["data"])]


@pytest.mark.parametrize(
    "options",
    [
        {"model": "distilgpt2", "ranks": 2, "memory_limit": "1GiB"},
        {"model": "distilgpt2", "ranks": 4, "shard_group": 2, "recompute_modules": "*.mlp"},
        {"model": "gpt2-xl", "ranks": 1 << 20},
    ],
)
def test_a_plans_options_repeat_it(options, tmp_path):
    plan = programs.plan(**options)
    assert sum(plan["memory"].values()) == plan["memory_bytes"]
    (tmp_path / "chosen.json").write_text(json.dumps(plan["options"]))
    assert programs.plan(config=tmp_path / "chosen.json") == plan


def test_the_printed_choice_repeats_the_plan():
    arguments = [SHARDLINE, "plan", "--model", "distilgpt2", "--ranks", 2]
    table = run([*arguments, "--memory-limit", "1GiB"]).stdout
    choice = re.search(r"^Plan +(.*)", table, re.M)[1].split()
    repeated = json.loads(run([*arguments, *choice, "--memory-limit", "1TiB", "--json"]).stdout)
    chosen = programs.plan(model="distilgpt2", ranks=2, memory_limit="1GiB")
    assert repeated["memory"] == chosen["memory"]


def test_a_model_too_large_for_the_machine_is_still_planned():
    assert "exceeds" in shardline("plan", model="gpt2-xl", ranks=1 << 20).stdout


def test_metrics_follow_the_epochs_and_the_evaluations(job, train):
    result = train(**job, epochs=2, eval_data=job["data"], eval_every=4, ranks=2)
    assert result.column("step") == [1, 2, 3, 4, 5, 6]
    assert result.column("tokens") == [128, 128, 64] * 2
    assert [line["step"] for line in result.metrics if "eval_loss" in line] == [4, 6]
    assert set(result.metrics[0]) == {
        *("step", "loss", "grad_norm", "lr", "tokens", "skipped"),
        *("step_seconds", "tokens_per_second", "peak_rss_bytes"),
    }
    evaluation = programs.evaluate(**job | {"model": result.model}, ranks=2)
    assert evaluation["tokens"] == 320
    assert evaluation["loss"] == pytest.approx(result.metrics[-1]["eval_loss"], rel=1e-6)


def test_a_run_is_replaced_only_on_request_and_other_files_stay(job, tmp_path):
    out = tmp_path / "run"
    first = programs.train(out, **job)
    before = weights(first.model)
    (out / "notes.txt").write_text("mine")

    assert "--overwrite" in shardline("train", out=out, **job, status=2).stderr
    shardline("train", out=out, **job | {"data": "missing.txt"}, overwrite=True, status=2)
    own = shardline(
        "train", out=out, **job | {"data": out / "metrics.jsonl"}, overwrite=True, status=2
    )
    assert "is an input" in own.stderr
    assert (len(first.metrics), weights(first.model)) == (3, before)

    second = programs.train(out, **job, steps=1, overwrite=True)
    assert len(second.metrics) == 1
    assert weights(second.model) != before
    assert set(os.listdir(out)) == RUN_FILES | {"notes.txt"}


def test_training_a_runs_own_model_further_keeps_that_model(job, tmp_path):
    out = tmp_path / "run"
    model = programs.train(out, **job).model
    before = weights(model)
    programs.train(out, **job | {"model": model}, overwrite=True)
    assert weights(model) != before
    assert weights(out / "model.previous-1") == before


def test_a_trace_never_replaces_another_file(job, tmp_path):
    result = shardline("train", out=tmp_path / "run", **job, trace=job["data"], status=2)
    assert "not a trace" in result.stderr
    assert job["data"].read_text().startswith("to be")
    assert not (tmp_path / "run").exists()


def test_a_trace_has_every_rank_and_offloading_leaves_no_folder(job, tmp_path):
    out = tmp_path / "run"
    programs.train(out, **job, ranks=2, offload="all", trace=out / "trace.json")
    spans = [event for event in json.loads((out / "trace.json").read_text()) if event["ph"] == "X"]
    assert {(span["pid"], span["tid"]) for span in spans} == {
        (rank, stream) for rank in range(2) for stream in range(3)
    }
    assert all(span["ts"] >= 0 and span["dur"] >= 0 for span in spans)
    assert set(os.listdir(out)) == RUN_FILES | {"trace.json"}


def test_a_skipped_step_lowers_the_scale_and_does_not_advance_the_schedule(job, train):
    result = train(**job, precision="fp16", loss_scale=2**40, steps=40, lr=0.04)
    skips = result.column("skipped").index(False)
    assert skips > 10
    assert result.column("loss_scale")[: skips + 1] == [2 ** (40 - n) for n in range(skips + 1)]
    assert result.column("grad_norm")[:skips] == [None] * skips
    assert result.column("lr")[: skips + 2] == pytest.approx([0.04] * (skips + 1) + [0.039])


@pytest.mark.parametrize(
    ("options", "words", "steps_taken"),
    [
        ({"precision": "fp16", "loss_scale": 2**40, "steps": 3}, "every step was skipped", 3),
        ({"lr": 1e30, "steps": 100, "ranks": 2}, "diverged", 11),
        ({"lr": 1e30, "steps": 4}, "diverged", 4),
    ],
)
def test_a_run_that_only_skips_fails_and_writes_no_model(
    job, tmp_path, options, words, steps_taken
):
    out = Run(tmp_path / "run")
    result = shardline("train", out=out.folder, **job, **options, status=1)
    assert result.stderr.count(words) == 1
    assert len(out.metrics) == steps_taken
    assert result.stdout.count("skipped") == sum(out.column("skipped"))
    assert not out.model.exists()


def test_a_failed_export_hangs_no_rank_and_keeps_the_old_model(job, tmp_path):
    model = programs.train(tmp_path / "run", **job).model
    before = weights(model)
    overflowing = {"lr": 3e38, "steps": 1, "ranks": 3}
    overflowing["save_every"] = 0
    result = shardline("train", out=model.parent, **job, **overflowing, overwrite=True, status=1)
    assert result.stderr.count("is not finite") == 1
    assert weights(model) == before
    assert set(os.listdir(model.parent)) == RUN_FILES


def test_a_failure_on_one_rank_ends_the_job(job, tmp_path):
    """With one row a step, only one of the ranks finds that the tokens have gone."""
    options = {**job, "ranks": 2, "batch_size": 1, "steps": 10**9, "out": tmp_path / "run"}
    command = [SHARDLINE, "train", *flags(options)]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            next(line for line in process.stdout if line.startswith("step"))
            (tokens,) = (tmp_path / "cache").rglob("*.npy")
            tokens.write_bytes(b"")
            _, stderr = process.communicate(timeout=programs.TIMEOUT_SECONDS)
        finally:
            process.terminate()
    assert process.returncode == 1
    assert re.fullmatch(r"shardline: rank \d: step \d+: .* is cut off.*\n", stderr)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ([], ["--lr", 1]),
        (["--freeze", "*.0.ln_1.*"], ["--freeze", "*.1.ln_1.*"]),
        (["--end-token", "a" * 300 + "b"], ["--end-token", "a" * 300 + "c"]),
    ],
    ids=["number", "list", "long text"],
)
def test_ranks_with_different_options_are_refused(job, tmp_path, first, second):
    command = [SHARDLINE, "train", *flags(job), "--out", tmp_path / "run"]
    permissions = {
        "OMPI_ALLOW_RUN_AS_ROOT": 1,
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1,
        "OMPI_MCA_rmaps_base_oversubscribe": 1,
    }
    both = ["mpiexec", "-n", 1, *command, *first, ":", "-n", 1, *command, *second]
    message = run(both, status=2, env=permissions).stderr
    assert message.count(f"different values of {second[0]}") == 1


@pytest.mark.parametrize("command", ["eval", "tokenize"])
def test_a_write_beyond_the_file_size_limit_is_reported(job, tmp_path, command):
    job["data"].write_text("to be or not to " * 1000)
    out = ["--out", tmp_path / "tokens.npy"] if command == "tokenize" else []
    limited = ["sh", "-c", 'ulimit -c 0; ulimit -f 8; exec "$@"', "sh", SHARDLINE, command]
    assert "File too large" in run([*limited, *flags(job), *out], status=2).stderr
    assert list(tmp_path.rglob("*.tmp")) == []


def test_text_is_tokenised_even_without_a_cache_folder(job, tmp_path):
    unusable = {"XDG_CACHE_HOME": job["data"], "TMPDIR": tmp_path}
    assert json.loads(shardline("eval", **job, json=True, env=unusable).stdout)["tokens"] == 320


def output_on_a_terminal(command):
    reader, writer = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, stdout=writer, stderr=writer, env=environment) as process:
        os.close(writer)
        output = b""
        try:
            while chunk := os.read(reader, 4096):
                output += chunk
        except OSError:  # how Linux reports that the last writer has gone
            pass
    os.close(reader)
    assert process.returncode == 0, output
    return output.decode()


@pytest.mark.parametrize("ranks", [1, 2])
def test_progress_is_a_bar_on_a_terminal_and_lines_elsewhere(job, tmp_path, ranks):
    options = {**job, "ranks": ranks, "out": tmp_path / "run", "overwrite": True}
    figures = r"loss \d\.\d+  [\d,]+ tokens/s  [\d.]+ MiB  \S+ left"
    plain = shardline("train", **options).stdout
    assert re.findall(rf"^step (\d)/3  {figures}$", plain, re.M) == ["1", "2", "3"]
    assert "\x1b" not in plain
    drawn = output_on_a_terminal([SHARDLINE, "train", *flags(options)])
    assert re.search(rf"\rstep 3/3 [#█]+  {figures}", drawn)
