"""The command as a user meets it: help, options, plans and progress."""

import json
import os
import pty
import re
import subprocess
import termios

import pytest
from harness import programs
from harness.jobs import MPIEXEC_ALLOWANCES
from harness.programs import ROOT, SHARDLINE, flags, run, shardline
from harness.runs import small_job


@pytest.fixture
def job(tmp_path):
    return small_job(tmp_path)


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
    assert plan - train == {"--json", "--explain", "--html", "--gpu"}
    assert "--lr" in train - evaluate
    assert re.fullmatch(r"shardline \d+\.\d+\.\d+\n", run([SHARDLINE, "--version"]).stdout)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "give a command"),
        ("trian", "did you mean train?"),
        ("frobnicate", "'frobnicate'; give train, plan, eval"),
        ("finetune", "did you mean train?"),
        ("version", "did you mean --version?"),
        ("--model gpt2 train", "give a command before the options"),
        ("train run.yaml", "give it as --config run.yaml"),
        ("train --num-beams 4", "unknown option --num-beams; see shardline train --help\n"),
        ("train --port 80", "unknown option --port; see"),
        ("train --temp 1", "unknown option --temp; see"),
        ("train --stop-words a", "unknown option --stop-words; see"),
        ("train --data a.txt -lr 3", "unexpected argument '-lr'; write an option as --name"),
        ("train --lr = 3", "write --lr 3, without the ="),
        ("train --resume", "write --resume FOLDER|auto"),
        ("train --schedule", "choose from constant, linear, cosine"),
        ("train --eval-split 10%", "write 10% as 0.1"),
        ("train --checkpoint a", "give it as --resume"),
        ("train --rank 8", "give --lora-rank"),
        ("export --model a", "give --checkpoint"),
        ("train --epoch 1", "did you mean --epochs?"),
        ("train --use_pef", "did you mean --use_peft?"),
        ("train --num_gpus 2", "--num_gpus (give --ranks"),
        ("generate --do_sample", "--do_sample (give --temperature"),
        ("generate --max_length 9", "give --max-new-tokens"),
        ("eval --max_length 9", "stands for --seq-len"),
        ("eval --max_steps 9", "--max_steps; leave it out"),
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
    both = ["mpiexec", "-n", 1, *command, *first, ":", "-n", 1, *command, *second]
    message = run(both, status=2, env=MPIEXEC_ALLOWANCES).stderr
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


def output_on_a_terminal(command, columns=0):
    reader, writer = pty.openpty()
    termios.tcsetwinsize(writer, (24, columns))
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
    figures = r"epoch [01]\.\d\d +loss \d\.\d+ +lr \d\.\de-4 +[\d.,kM]+ tokens/s +\S+ left"
    plain = shardline("train", **options).stdout
    assert re.findall(rf"^step (\d)/3 +{figures}$", plain, re.M) == ["1", "2", "3"]
    assert "\x1b" not in plain
    drawn = output_on_a_terminal([SHARDLINE, "train", *flags(options)])
    assert re.search(rf"\rstep 3/3 [#█]* *{figures}", drawn)


def logged_losses(output):
    lines = re.findall(r"^step +(\d+)/.* loss (\S+)", output, re.M)
    return {int(step): float(loss) for step, loss in lines}


def test_log_every_thins_the_log_to_means_and_nothing_else(job, tmp_path):
    options = {**job, "steps": 23, "lr": 0.01, "out": tmp_path / "run"}
    options |= {"eval_data": job["data"], "eval_every": 7}
    said = shardline("train", **options, log_every=5, stop_after=12).stdout
    said += shardline("train", **options, resume="auto").stdout
    logged, metrics = logged_losses(said), programs.Run(tmp_path / "run").metrics
    assert list(logged) == [1, 5, 10, 12, 13, 15, 20, 23]
    assert re.findall(r"^Eval loss after step (\d+)", said, re.M) == ["7", "14", "21"]
    assert len(metrics) == 23
    for before, step in zip([0, *logged], logged, strict=False):
        rows = metrics[before:step]
        total = sum(row["loss"] * row["tokens"] for row in rows)
        mean = total / sum(row["tokens"] for row in rows)
        assert logged[step] == pytest.approx(mean, abs=5.1e-4)  # a line has 3 or 4 decimals
    options |= {"overwrite": True, "log_every": 5}
    drawn = output_on_a_terminal([SHARDLINE, "train", *flags(options)])
    assert len(set(re.findall(r"\rstep +(\d+)/", drawn))) == 23


def test_a_long_run_logs_every_step_if_asked(job, tmp_path):
    said = shardline("train", **job | {"steps": 201}, out=tmp_path / "run", log_every=1).stdout
    assert list(logged_losses(said)) == list(range(1, 202))


@pytest.mark.parametrize(
    ("columns", "words"),
    [
        (120, r"[#█]{8,}  epoch \S+  loss \S+  eval \S+  lr \S+  [\d,]+ tokens/s  \S+ MiB"),
        (80, r"epoch \S+ loss \S+ eval \S+ lr \S+ \S+ tok(ens)?/s"),
        (45, r"loss \S+ eval \S+"),
    ],
)
def test_the_progress_line_gives_up_what_does_not_fit(job, tmp_path, columns, words):
    options = {**job, "eval_data": job["data"], "out": tmp_path / "run"}
    drawn = output_on_a_terminal([SHARDLINE, "train", *flags(options)], columns)
    lines = re.findall(r"\r(step [^\x1b]*)", drawn)
    assert max(map(len, lines)) < columns
    assert re.fullmatch(rf"step 3/3 {words} +\S+ left", lines[-1])
