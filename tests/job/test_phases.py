"""A run's length in tokens, branches from its checkpoints, and new phases."""

import json
import shutil

import numpy as np
import pytest
from harness import programs
from harness.examples import write_rows
from harness.files import contents, write_json
from harness.runs import (
    CONFIG,
    NARROW_LLAMA,
    checkpoint,
    outcome,
    save_tokens,
    saved_steps,
    tiny_job,
)
from harness.tokenizer_kinds import byte_tokenizer


def trunk_job(folder):
    np.save(folder / "a.npy", np.random.default_rng(0).integers(256, size=188 * 8 + 1))
    job = tiny_job(folder) | {"data": folder / "a.npy", "lr": 0.01}
    return job | {"schedule": "constant", "warmup_steps": 2, "save_every": 4, "keep": "all"}


@pytest.fixture
def job(shared):
    return shared(trunk_job)


@pytest.fixture
def trunk(shared, job):
    """A finished run of 10 steps of 32 tokens, with checkpoints 4, 8 and 10."""
    return shared(programs.train, **job).folder


def go_on(trunk, out, step=4, status=0, **options):
    result = programs.shardline(
        "train", resume=checkpoint(trunk, step), out=out, status=status, **options
    )
    return result.stderr if status else result.stdout


def result(out):
    """An export's other files say which run it came from."""
    metrics, model = outcome(out)
    return metrics, model["model.safetensors"]


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"tokens": 64}, 2),
        ({"tokens": 65}, 3),
        ({"tokens": "0.1k", "data": "random"}, 4),
        ({"tokens": 1499 * 2}, 47 * 2),  # each epoch ends with a short row
        ({"tokens": 1499 * 2 + 1}, 47 * 2 + 1),
    ],
)
def test_tokens_are_rounded_up_to_steps(job, tmp_path, train, options, steps):
    job |= {"data": save_tokens(tmp_path / "1499.npy", 0)}
    run = train(**job | {"steps": None, "save_every": 0} | options)
    assert len(run.metrics) == steps
    asked = 100 if options["tokens"] == "0.1k" else options["tokens"]
    assert sum(run.column("tokens")[:-1]) < asked <= sum(run.column("tokens"))


@pytest.mark.parametrize(
    ("tokens", "count"),
    [("2.5B", 2.5e9), ("500m", 5e8), ("1e9", 1e9), ("1_024K", 1024e3), ("2T", 2e12)],
)
def test_plan_counts_steps_from_tokens(tokens, count):
    plan = programs.plan(model="gpt2", tokens=tokens, batch_size=10, seq_len=1000)
    assert plan["options"]["steps"] == -(-count // 10_000)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"tokens": "1k"}, "give --steps or --tokens, not both"),
        ({"tokens": "2.5 billion"}, "takes a count such as"),
        ({"tokens": "9T", "steps": None}, "too many"),
        ({"decay_steps": 3}, "--decay-steps needs --schedule wsd"),
        ({"new_phase": True}, "--new-phase needs --resume"),
        ({"new_phase": True, "resume": "auto"}, "--new-phase needs a checkpoint"),
    ],
)
def test_a_course_that_makes_no_sense_is_refused(job, out, options, complaint):
    assert complaint in programs.shardline("train", **job | options, out=out, status=2).stderr
    assert not out.exists()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"schedule": "wsd", "steps": 100, "stop_after": 9, "ranks": 2, "min_lr_ratio": 0.1},
        {"data_weights": [1], "precision": "bf16", "z_loss": 1e-3},
    ],
    ids=str,
)
def test_a_branch_that_cools_down_is_the_run_that_was_planned_so(job, tmp_path, train, options):
    job |= options
    trunk = train(**job).folder
    before = contents(trunk)
    ending = {"schedule": "wsd", "steps": 9, "decay_steps": 5}
    planned = train(**job | ending | {"stop_after": None})
    assert "would have begun" not in go_on(trunk, tmp_path / "branch", **ending)
    assert result(tmp_path / "branch") == result(planned.folder)
    assert contents(checkpoint(tmp_path / "branch", 9), "shard-*") == contents(
        checkpoint(planned.folder, 9), "shard-*"
    )
    assert contents(trunk) == before
    floor = options.get("min_lr_ratio", 0)
    factors = [0, 0.5] + [floor + (1 - floor) * min(1, (9 - i) / 5) for i in range(2, 9)]
    assert planned.column("lr") == pytest.approx([0.01 * factor for factor in factors], rel=1e-14)


def test_a_decay_that_began_before_the_checkpoint_is_pointed_out(trunk, out):
    assert "--decay-steps 2 begins it here" in go_on(
        trunk, out, schedule="wsd", steps=6, decay_steps=5
    )


def test_a_phase_on_other_data_matches_pytorch(model_folder, tmp_path, out):
    import torch
    from harness import models

    folder = model_folder("llama")
    streams = [np.random.default_rng(seed).integers(200, size=200) for seed in (0, 1)]
    for number, stream in enumerate(streams):
        np.save(tmp_path / f"{number}.npy", stream)
    job = {"model": folder, "lr": 1e-3, "adam_eps": 1e-4, "schedule": "constant", "clip": 0}
    programs.train(
        out, **job, data=tmp_path / "0.npy", seq_len=4, batch_size=2, steps=2, shuffle="off"
    )
    phase = {"data": tmp_path / "1.npy", "seq_len": 8, "batch_size": 3, "steps": 4, "ranks": 2}
    run = programs.train(out, resume="auto", new_phase=True, **phase)

    model = models.transformers.AutoModelForCausalLM.from_pretrained(folder)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-4, weight_decay=0)
    losses = []
    for stream, length, batch in zip(streams, (4, 8), (2, 3), strict=True):
        for rows in torch.tensor(stream).unfold(0, length + 1, length).split(batch)[:2]:
            logits = model(rows[:, :-1]).logits
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    assert run.column("loss") == pytest.approx(losses, abs=1e-5)
    trained = models.transformers.AutoModelForCausalLM.from_pretrained(run.model).state_dict()
    for name, wanted in model.state_dict().items():
        # A step moves a weight by about 1e-3, and fresh moments would move it by as much again.
        torch.testing.assert_close(trained[name], wanted, atol=1e-5, rtol=0)
    assert [line.get("new_phase") for line in run.metrics] == [None, None, True, None]


def test_a_phase_resumes_to_the_bit_by_its_own_command_or_none(job, trunk, tmp_path, out):
    np.save(tmp_path / "b.npy", np.load(job["data"])[::-1])
    data = [job["data"], tmp_path / "b.npy"]
    phase = {"new_phase": True, "data": data, "data_weights": [1, 3], "batch_size": 6}
    phase |= {"tokens": 4 * 32 + 8 * 48}
    assert "1 of its 2 sources were read before" in go_on(trunk, tmp_path / "whole", **phase)
    go_on(trunk, out, **phase, stop_after=4)
    again = programs.shardline("train", out=out, resume="auto", **phase, stop_after=7)
    assert "phase begins" not in again.stdout
    run = programs.train(out, resume="auto")
    assert result(out) == result(tmp_path / "whole")
    assert run.metrics[:4] == programs.Run(trunk).metrics[:4]
    assert run.column("tokens") == [32] * 4 + [48] * 8
    tokens = [use["tokens"] for use in run.metrics[-1]["sources"].values()]
    assert tokens == [4 * 32 + 12 * 8, 36 * 8]


@pytest.mark.parametrize(
    ("shuffle", "change"),
    [("on", {"batch_size": 8}), ("off", {"batch_size": 2, "seq_len": 16, "data": "moved.npy"})],
)
def test_a_source_goes_on_where_it_was(job, tmp_path, train, monkeypatch, shuffle, change):
    """At a learning rate of 0, a step's loss tells which rows it had."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(job["data"], "moved.npy")
    job |= {"lr": 0, "dropout": 0, "shuffle": shuffle}
    from_the_start = train(**job | change)
    go_on(train(**job).folder, tmp_path / "phase", new_phase=True, **change)
    first = 4 * 32 // from_the_start.metrics[0]["tokens"]
    losses = programs.Run(tmp_path / "phase").column("loss")[4:]
    assert losses == from_the_start.column("loss")[first : first + 6]


def test_shuffled_rows_of_another_length_begin_the_next_epoch(trunk, out):
    go_on(trunk, out, new_phase=True, seq_len=16, epochs=1)
    run = programs.Run(out)
    assert sum(run.column("tokens")[4:]) == 188 * 8
    assert run.metrics[-1]["epoch"] == 2


def test_a_phase_may_go_from_examples_to_a_stream(job, tmp_path, train, out):
    rows = write_rows(tmp_path / "rows.jsonl", [{"q": "Why?", "text": "Because it is so."}] * 9)
    job |= {"data": rows, "prompt_field": "q", "completion_field": "text", "overlong": "truncate"}
    go_on(train(**job).folder, out, new_phase=True, stream=True, steps=5)
    assert programs.Run(out).column("tokens")[-1] == 4 * 8


def test_a_length_in_tokens_outlasts_a_larger_batch(job, train, out):
    trunk = train(**job | {"steps": None, "tokens": 12 * 32}).folder
    go_on(trunk, out, new_phase=True, batch_size=8)
    assert programs.Run(out).column("tokens") == [32] * 4 + [64] * 4


@pytest.mark.parametrize("schedule", ["linear", "cosine", "wsd"])
@pytest.mark.parametrize("batch_size", [2, 8])
def test_a_schedule_over_tokens_goes_on_through_another_batch_size(
    job, train, out, schedule, batch_size
):
    job |= {"steps": None, "tokens": 20 * 32, "schedule": schedule, "warmup_steps": 4}
    trunk = train(**job, stop_after=8).folder
    go_on(trunk, out, step=8, new_phase=True, batch_size=batch_size)
    planned = train(**job | {"batch_size": batch_size, "warmup_steps": 16 // batch_size})
    assert programs.Run(out).column("lr")[8:] == planned.column("lr")[32 // batch_size :]


def test_epochs_of_a_phase_end_where_its_data_does(trunk, tmp_path, out):
    (tmp_path / "b.txt").write_text("x" * 3 * 32)
    phase = {"data": tmp_path / "b.txt", "eval_data": tmp_path / "b.txt", "steps": 11}
    go_on(trunk, out, new_phase=True, **phase, save_every="epoch", eval_every="epoch", stop_after=8)
    run = programs.train(out, resume="auto")
    assert [line["step"] for line in run.metrics if "eval_losses" in line] == [4, 7, 10, 11]
    assert saved_steps(out) == [7, 8, 10, 11]


def test_longer_rows_keep_the_held_out_ones(job, train, out):
    trunk = train(**job, eval_split=0.2, eval_every=4)
    go_on(trunk.folder, out, new_phase=True, seq_len=20, lr=0, steps=6, stop_after=5)
    run = programs.train(out, resume="auto")
    assert run.metrics[-1]["eval_loss"] == pytest.approx(trunk.metrics[3]["eval_loss"], rel=1e-6)


@pytest.mark.parametrize("change", [{"eval_split": 0.3}, {"data": "more"}])
def test_a_split_of_rows_that_were_trained_on_decides_nothing(job, tmp_path, train, out, change):
    trunk = train(**job, eval_split=0.2).folder
    if "data" in change:
        change = {"data": [job["data"], save_tokens(tmp_path / "b.npy", 1)]}
    words = "hold out rows that the run has trained on"
    assert words in go_on(trunk, out, new_phase=True, **change, keep_best=True, status=2)
    assert words in go_on(trunk, out, new_phase=True, **change)
    assert words not in go_on(trunk, tmp_path / "other", new_phase=True, batch_size=6)


def test_the_best_step_is_one_of_the_config_that_is_exported(job, tmp_path, train, out):
    job |= {"model": write_json(tmp_path / "llama.json", NARROW_LLAMA), "eval_data": job["data"]}
    trunk = train(**job, keep_best=True, eval_every=2)
    phase = {"new_phase": True, "set": "rope_theta=2", "lr": 0, "steps": 12}
    go_on(trunk.folder, out, step=10, **phase)
    record = json.loads((checkpoint(out, 12) / "manifest.json").read_text())["run"]["evaluations"]
    exported = programs.evaluate(model=out / "model", data=job["data"], seq_len=8)["loss"]
    assert record["best_loss"] == pytest.approx(exported, rel=1e-7)
    assert record["best_loss"] != pytest.approx(trunk.metrics[-1]["eval_loss"], rel=1e-7)


def test_a_phase_may_lengthen_the_models_reach(job, tmp_path, train, out):
    job |= {"model": write_json(tmp_path / "llama.json", NARROW_LLAMA)}
    trunk = train(**job).folder
    phase = {"new_phase": True, "seq_len": 32}
    assert "--set max_position_embeddings" in go_on(trunk, out, status=2, **phase)
    phase |= {"set": ["max_position_embeddings=32", "rope_theta=50000"], "model": job["model"]}
    go_on(trunk, out, **phase, stop_after=6)
    programs.train(out, resume="auto")
    go_on(trunk, tmp_path / "whole", **phase)
    assert result(out) == result(tmp_path / "whole")
    config = json.loads((out / "model/config.json").read_text())
    assert (config["max_position_embeddings"], config["rope_theta"]) == (32, 50000)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"model": "other.json"}, "--model other.json has another shape"),
        ({"set": "n_layer=3"}, "--set n_layer=3 is not what"),
        ({"set": "max_position_embeddings=128"}, "transformer.wpe.weight"),
        ({"tokenizer": "tokenizer.json"}, "--tokenizer tokenizer.json is not what"),
        ({"optimizer": "sgd"}, "--optimizer adamw"),
        ({"seed": 1}, "--seed 0"),
        ({"steps": 4}, "would have no steps"),
        (
            {"new_phase": False},
            "(not 6), which cannot change on resuming; give the same, or add --new-phase",
        ),
        ({"new_phase": False, "batch_size": 4, "data": "other.json"}, "other.json"),
        ({"new_phase": False, "batch_size": 4, "data_weights": [1]}, "other --data-weights"),
    ],
)
def test_a_phase_keeps_the_model_and_nothing_changes_if_it_cannot(
    trunk, tmp_path, out, monkeypatch, options, complaint
):
    monkeypatch.chdir(tmp_path)
    write_json(tmp_path / "other.json", CONFIG | {"n_layer": 3})
    byte_tokenizer("<|endoftext|>").save("tokenizer.json")
    shutil.copytree(trunk, out)
    options = {"new_phase": True, "batch_size": 6} | options
    assert complaint in go_on(out, out, status=2, **options)
    assert contents(out) == contents(trunk)
