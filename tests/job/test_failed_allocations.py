"""Whichever allocation fails, a command gives the right result or a clean error, and leaks nothing.

Allocations from the same place, with the same callers, fail alike, so only the first from each
place is tried. SHARDLINE_EVERY_FAULT=1 tries them all, which takes some minutes.
"""

import json
import shutil

import pyarrow
import pytest
from harness import faults, helper, programs
from harness.chosen_files import lay_out
from harness.examples import byte_model, write_rows
from harness.files import contents, read_json, write_json
from harness.hub import REPOSITORY, MockDataHub


@pytest.fixture
def job(shared):
    return shared(faults.write_job)


@pytest.fixture
def stopped(shared, job):
    """A run that stopped after the first of two steps."""
    return shared(faults.train_unharmed, **job, steps=2, stop_after=1)


@pytest.fixture(scope="module")
def tried():
    """The places that earlier tests here have tried."""
    return set()


@pytest.fixture
def sweep(tmp_path, tried):
    """sweep(prepare, result): prepare(out) gives a command, and result(out, outcome) its result."""

    def run(prepare, result, typed=None):
        whole = faults.shardline(prepare(tmp_path / "00000"), typed)
        assert (whole.status, whole.log[-1]) == (0, "leaked 0"), whole.stderr
        expected = result(tmp_path / "00000", whole)
        assert expected, "there is no result to compare"
        plots = faults.plots_of(tmp_path / "00000")
        cases = []
        for at, site in enumerate(whole.log[:-1], 1):
            if faults.EVERY or site not in tried:
                cases.append((at, site))
            tried.add(site)

        def check(case):
            out = tmp_path / f"{case[0]:05}"
            outcome = faults.shardline(prepare(out), typed, at=case[0])
            assert outcome.status in (0, 1, 2), f"status {outcome.status}: {outcome.stderr}"
            assert outcome.log == ["fault allocate", "leaked 0"], outcome.log
            if outcome.status == 0:
                assert result(out, outcome) == expected, "the result is wrong"
                faults.assert_plots_are_whole_or_noted(out, outcome, plots)
            else:
                assert "memory" in outcome.stderr.splitlines()[-1], outcome.stderr
            shutil.rmtree(out, ignore_errors=True)

        faults.check_each(check, cases)

    return run


def test_training_and_saving(sweep, job):
    options = job | {"steps": 2, "offload": "all", "eval_data": job["data"] / "1*.txt"}
    sweep(
        lambda out: ["train", *programs.flags(options), "--out", out],
        lambda out, _: faults.result_of(out),
    )


def test_training_a_multimodal_model(sweep, sgd_case):
    """Its RoPE is the family's usual one, and its files decide whether it is tied."""
    options = sgd_case("mistral3", text="ministral3", head_dim=8) | {"steps": 1, "threads": 1}

    def prepare(out):
        model = shutil.copytree(options["model"], out.with_suffix(".model"))
        config = read_json(model / "config.json")
        del config["text_config"]["rope_parameters"]
        write_json(model / "config.json", config)
        return ["train", *programs.flags(options | {"model": model, "batch_size": 1, "out": out})]

    sweep(prepare, lambda out, _: contents(out / "model", "[!.]*"))


def test_resuming(sweep, job, stopped):
    def prepare(out):
        shutil.copytree(stopped, out)
        return ["train", *programs.flags(job | {"resume": "auto", "lr": 0.01, "out": out})]

    def result(out, _):
        """A valid checkpoint must not be passed over as damaged."""
        kept = [path for path in out.glob("[!.]*/*") if path.parent.name != "tensorboard"]
        return faults.result_of(out), sorted(path.name for path in kept)

    sweep(prepare, result)


def test_qlora_with_a_frozen_shard_to_mend(sweep, job, tmp_path):
    """A merged model that cannot be evaluated is still the run's result."""
    options = job | {"lora_rank": 1, "quantize": "nf4", "state_precision": "bf16", "steps": 2}
    options |= {"eval_data": job["data"] / "1*.txt", "eval_rows": 1}
    first = programs.train(tmp_path / "first", **options, stop_after=1).folder
    (first / "checkpoints" / "step-1" / "shard-frozen.safetensors").unlink()

    def prepare(out):
        shutil.copytree(first, out)
        return ["train", "--resume", "auto", "--out", out]

    sweep(prepare, lambda out, _: contents(out / "model", "[!.]*"))


def test_a_dpo_run_that_is_made_longer(sweep, job, tmp_path):
    job = job | faults.dpo_options(tmp_path)
    begun = faults.train_unharmed(tmp_path / "begun", **job, steps=1)

    def prepare(out):
        shutil.copytree(begun, out)
        return ["train", *programs.flags({"resume": "auto", "steps": 2, "out": out})]

    sweep(prepare, lambda out, _: faults.result_of(out))


def test_branching_with_the_best_step(sweep, job, tmp_path):
    """Without updates, no step is better than the first."""
    options = {"eval_data": job["data"] / "1*.txt", "keep_best": True, "steps": 3, "lr": 0}
    trunk = faults.train_unharmed(tmp_path / "trunk", **job, **options, stop_after=2)
    flags = programs.flags({"resume": trunk / "checkpoints/step-2", "keep": 1, "eval_rows": 1})
    sweep(
        lambda out: ["train", *flags, "--out", out],
        lambda out, _: (faults.result_of(out), (out / "checkpoints/step-1").exists()),
    )


def test_exporting_to_several_files(sweep, stopped):
    options = {"checkpoint": stopped / "checkpoints/step-1", "max_file_size": "1KiB"}
    sweep(
        lambda out: ["export", *programs.flags(options), "--out", out],
        lambda out, _: contents(out),
    )


def test_evaluating_a_model_in_several_files(sweep, job, stopped, tmp_path):
    model = tmp_path / "model"
    programs.shardline(
        "export", checkpoint=stopped / "checkpoints/step-1", out=model, max_file_size="1KiB"
    )
    options = job | {"model": model, "from_scratch": None, "json": True}
    sweep(lambda _: ["eval", *programs.flags(options)], lambda _, outcome: outcome.stdout)


def test_going_on_from_an_adapter_with_more_tokens(sweep, job, stopped, tmp_path):
    """The base's last two rows are equal, so the end token's is trained unasked."""
    programs.shardline("export", checkpoint=stopped / "checkpoints/step-1", out=tmp_path / "model")
    job = job | {"model": tmp_path / "model", "from_scratch": None, "steps": 1}
    base = programs.train(tmp_path / "base", **job, lr=0, train_tokens=["<1>", "<2>", "<3>", "<4>"])
    job |= {"model": base.model}
    first = programs.train(tmp_path / "first", **job, lora_rank=1, train_tokens="a")
    job |= {"adapter": first.folder / "adapter", "train_tokens": "<5>", "end_token": "<4>"}

    def result(out, _):
        config = json.loads((out / "adapter/adapter_config.json").read_text())
        assert config["trainable_token_indices"] == [0, 10, 11]
        return faults.result_of(out), contents(out / "adapter")

    sweep(lambda out: ["train", *programs.flags(job), "--out", out], result)


def test_planning_from_a_config_file(sweep, job, tmp_path):
    config = tmp_path / "options.json"
    config.write_text(
        json.dumps({"model": str(job["model"]), "recompute": "selective", "ranks": 2})
    )
    sweep(
        lambda _: ["plan", "--json", "--config", config, "--memory-limit", "1GiB"],
        lambda _, outcome: outcome.stdout,
    )


def test_planning_from_yaml_with_trls_names(sweep, job, tmp_path):
    config = tmp_path / "options.yaml"
    config.write_text(
        f"model: {job['model']}\nuse_peft: true\nlora_r: &r 2\nlora_alpha: *r\n"
        "lora_target_modules: [all-linear]\nfsdp_config: {}\nout: ~/run\n"
    )
    sweep(
        lambda _: ["plan", "--json", "--config", config, "--memory-limit", "1GiB"],
        lambda _, outcome: outcome.stdout,
    )


def test_choosing_files_here_and_on_the_hub(sweep, tmp_path, monkeypatch):
    lay_out(tmp_path / "d", "train-1.txt", "valid.txt", "saved/train/a.txt")
    (tmp_path / "d/saved/dataset_dict.json").write_text('{"splits": ["a", "train"]}')
    (tmp_path / "d/train-3.txt.zst").write_bytes(pyarrow.compress(b"packed", "zstd", asbytes=True))
    address = f"hf://datasets/{REPOSITORY}"
    data = [tmp_path / "d", tmp_path / "d/**/*.zst", address, address + "/*/test.txt"]
    options = byte_model(tmp_path) | {"data": data, "eval_data": tmp_path / "d/valid.txt"}
    flags = programs.flags(options | {"seq_len": 1, "batch_size": 1, "memory_limit": "1GiB"})
    with MockDataHub({"a/train.txt": b"one", "a/test.txt": b"two", "README.md": b"none"}) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.endpoint)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        programs.shardline("plan", **options)  # so that every try finds the same cache
        sweep(lambda _: ["plan", "--json", *flags], lambda _, outcome: outcome.stdout)


def test_reading_chats_tables_and_bad_rows(sweep, job, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDLINE_PYTHON", str(helper.write_mock(tmp_path / "python")))
    monkeypatch.setenv("FAULT_ALONE", "1")
    data = tmp_path / "data"
    data.mkdir()
    (data / "a.parquet").write_text("PAR1")
    (data / "b.csv").write_text("instruction,context,output,system,note\na,b,ab,b,a\n")
    write_rows(data / "c.jsonl", [{"text": "a b a b a b"}, {"text": None}])
    ids = {"input_ids": [1, 2, 3], "loss_mask": [0, 1, 1], "position_ids": [0, 1, 2]}
    write_rows(data / "d.jsonl", [ids])
    (tmp_path / "a.jinja").write_text("{{ eos_token }}")
    options = {"model": job["model"], "data": data, "chat_template": tmp_path / "a.jinja"}
    options |= {"bad_rows": "skip", "ignore_fields": "note"}

    def prepare(out):
        out.mkdir()
        return ["tokenize", *programs.flags(options), "--out", out / "a.jsonl"]

    sweep(prepare, lambda out, _: (out / "a.jsonl").read_text())


@pytest.mark.parametrize("objective", ["dpo", "classify"])
def test_reading_pairs_and_classes(sweep, job, tmp_path, objective):
    data = tmp_path / "rows.csv"
    pairs = "prompt,chosen,rejected\na,b,a\n,ab,b\na,b,b\n"
    data.write_text(pairs if objective == "dpo" else "text,label\na,1\nb,0\n")
    options = {"model": job["model"], "data": data, "objective": objective, "memory_limit": "1GiB"}
    sweep(lambda _: ["plan", "--json", *programs.flags(options)], lambda _, outcome: outcome.stdout)


def test_drawing_a_plan(sweep, job):
    def prepare(out):
        out.mkdir()
        return ["plan", "--model", job["model"], "--memory-limit", "1GiB", "--html", out / "a.html"]

    sweep(prepare, lambda out, _: (out / "a.html").read_text())


def test_generating(sweep, stopped, tmp_path):
    programs.shardline("export", checkpoint=stopped / "checkpoints/step-1", out=tmp_path / "model")
    options = {"model": tmp_path / "model", "prompt": "a", "max_new_tokens": 3, "threads": 1}
    sweep(
        lambda _: ["generate", "--json", *programs.flags(options)],
        lambda _, outcome: outcome.stdout,
    )


def test_chatting(sweep, job, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDLINE_PYTHON", str(helper.write_mock(tmp_path / "python")))
    monkeypatch.setenv("FAULT_ALONE", "1")
    options = {"model": job["model"], "from_scratch": True, "chat": True, "system": "a"}
    sweep(
        lambda _: ["generate", "--json", *programs.flags(options), "--top-k", 3],
        lambda _, outcome: outcome.stdout,
        typed="a\nb\n",
    )


@pytest.fixture
def classifier(job, stopped, tmp_path):
    """A run's folder, and the options that trained it with LoRA."""
    programs.shardline("export", checkpoint=stopped / "checkpoints/step-1", out=tmp_path / "model")
    (tmp_path / "rows.csv").write_text("text,label\na,yes\nb,no\n")
    job = job | {"model": tmp_path / "model", "from_scratch": None, "steps": 1}
    job |= {"data": tmp_path / "rows.csv", "objective": "classify"}
    return programs.train(tmp_path / "first", **job, lora_rank=1).folder, job


def test_exporting_a_classifier(sweep, classifier):
    checkpoint = classifier[0] / "checkpoints/step-1"
    sweep(
        lambda out: ["export", "--checkpoint", checkpoint, "--out", out, "--merge", "off"],
        lambda out, _: contents(out),
    )


def test_evaluating_a_classifiers_adapter(sweep, classifier):
    folder, job = classifier
    options = {"adapter": folder / "adapter", "data": job["data"], "threads": 1}
    sweep(lambda _: ["eval", "--json", *programs.flags(options)], lambda _, outcome: outcome.stdout)
