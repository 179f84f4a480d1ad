"""DPO and rewards train as TRL does, and classes as transformers does."""

import copy
import math

import peft
import pytest
import torch
import transformers
from harness import compare, models, preferences, programs, runs
from harness.preferences import LOOP, labelled, pairs, write_rows

LR = 0.2
LAYOUTS = [
    {"ranks": 1, "packing": "off"},
    {"ranks": 3, "micro_batch": 1, "recompute": "non-reentrant", "paranoid": True},
]


def weights_of(model):
    return {name: each.detach().clone() for name, each in model.named_parameters()}


def assert_same_lines(run, lines):
    for found, wanted in zip(run.metrics, lines, strict=True):
        assert found["loss"] == pytest.approx(wanted["loss"], abs=compare.LOSS_TOLERANCE)
        norm = pytest.approx(wanted["grad_norm"], rel=compare.GRADIENT_TOLERANCE)
        assert found["grad_norm"] == norm
        assert found["accuracy"] == pytest.approx(wanted["accuracy"])


def scorer(folder):
    return transformers.AutoModelForSequenceClassification.from_pretrained(folder)


@pytest.mark.parametrize(("family", "chat"), [("llama", False), ("llama", True), ("gpt2", False)])
def test_dpo_equals_trl(shared, train, tmp_path, family, chat):
    """GPT-2 has dropout in its config, which both turn off."""
    fields = {"resid_pdrop": 0.1} if family == "gpt2" else {}
    folder, rows = shared(preferences.make_model, family, **fields), pairs(chat)
    model = models.load_model(folder)
    start = weights_of(model)
    trainer = preferences.trl_trainer("dpo", model, folder, rows, tmp_path, beta=0.25)
    lines = preferences.take_steps(model, lambda some: preferences.trl_loss(trainer, some), LR)
    data = write_rows(tmp_path / "pairs.jsonl", rows)
    for layout in LAYOUTS:
        run = train(model=folder, data=data, objective="dpo", dpo_beta=0.25, lr=LR, **LOOP | layout)
        assert_same_lines(run, lines)
        assert run.metrics[0]["loss"] == pytest.approx(math.log(2), abs=1e-7)
        compare.assert_moved_alike(models.read_weights(run.model), weights_of(model), start)


def test_dpo_with_lora_equals_trl(shared, train, tmp_path):
    folder, rows = shared(preferences.make_model), pairs()
    options = {"model": folder, "data": write_rows(tmp_path / "pairs.jsonl", rows), "lr": 2.0}
    options |= LOOP | {"objective": "dpo", "lora_rank": 4, "lora_targets": "all-linear"}
    first = train(**options | {"steps": 0}).folder / "adapter"
    model = peft.PeftModel.from_pretrained(models.load_model(folder), first, is_trainable=True)
    trainer = preferences.trl_trainer("dpo", model, folder, rows, tmp_path)
    for name, parameter in model.named_parameters():  # TRL has added a copy, as the reference
        parameter.requires_grad_("lora_" in name and ".default." in name)
    lines = preferences.take_steps(model, lambda some: preferences.trl_loss(trainer, some), 2.0)
    for layout in LAYOUTS:
        assert_same_lines(train(**options | layout), lines)


@pytest.mark.parametrize(("family", "chat"), [("llama", False), ("llama", True), ("gpt2", False)])
def test_a_reward_model_equals_trl(shared, train, tmp_path, family, chat):
    folder, rows = shared(preferences.make_model, family), pairs(chat)
    options = {"model": folder, "data": write_rows(tmp_path / "pairs.jsonl", rows), "lr": LR}
    options |= LOOP | {"objective": "reward"}
    first = train(**options | {"steps": 0}).model
    model = scorer(first)
    start = weights_of(model)
    trainer = preferences.trl_trainer("reward", model, first, rows, tmp_path)
    lines = preferences.take_steps(model, lambda some: preferences.trl_loss(trainer, some), LR)
    trained = weights_of(model)
    trained.pop("transformer.ln_f.bias", None)  # it adds the same to both sides' scores
    for layout in LAYOUTS:
        run = train(**options | layout)
        assert_same_lines(run, lines)
        found = models.read_weights(run.model)
        compare.assert_moved_alike({name: found[name] for name in trained}, trained, start)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_classifier_equals_transformers(shared, train, tmp_path, family):
    folder, rows = shared(preferences.make_model, family), labelled()
    options = {"model": folder, "data": write_rows(tmp_path / "texts.jsonl", rows), "lr": LR}
    options |= LOOP | {"objective": "classify"}
    first = train(**options | {"steps": 0}).model
    model, tokenizer = scorer(first), transformers.AutoTokenizer.from_pretrained(first)
    start = weights_of(model)

    def loss_of(some):
        batch = tokenizer([rows[row]["text"] for row in some], padding=True, return_tensors="pt")
        labels = torch.tensor([rows[row]["label"] for row in some])
        result = model(batch.input_ids, attention_mask=batch.attention_mask, labels=labels)
        return result.loss, (result.logits.argmax(1) == labels).float().mean().item()

    lines = preferences.take_steps(model, loss_of, LR)
    loss, accuracy = loss_of(range(len(rows)))
    for layout in LAYOUTS:
        run = train(**options | layout, eval_data=options["data"])
        assert_same_lines(run, lines)
        compare.assert_moved_alike(models.read_weights(run.model), weights_of(model), start)
        assert run.metrics[-1]["eval_loss"] == pytest.approx(loss.item(), abs=1e-5)
        assert run.metrics[-1]["eval_accuracy"] == pytest.approx(accuracy)
    again = programs.evaluate(model=run.model, data=options["data"], objective="classify")
    assert (again["accuracy"], again["rows"]) == (pytest.approx(accuracy), len(rows))
    assert 'id="eval-accuracy"' in (run.folder / "report.html").read_text()


def test_dpo_evaluates_against_the_starting_model(shared, train, tmp_path):
    folder, held = shared(preferences.make_model), pairs(seed=1, count=7)
    paths = [write_rows(tmp_path / "a.jsonl", held[:3]), write_rows(tmp_path / "b.jsonl", held[3:])]
    data = write_rows(tmp_path / "pairs.jsonl", pairs())
    run = train(model=folder, data=data, eval_data=paths, objective="dpo", lr=LR, ranks=2, **LOOP)
    trainer = preferences.trl_trainer("dpo", models.load_model(run.model), folder, held, tmp_path)
    loss, accuracy = preferences.trl_loss(trainer, range(7))
    last = run.metrics[-1]
    assert last["eval_loss"] == pytest.approx(loss.item(), abs=compare.LOSS_TOLERANCE)
    assert last["eval_accuracy"] == pytest.approx(accuracy)
    second = preferences.trl_loss(trainer, range(3, 7))[0].item()
    assert last["eval_losses"][str(paths[1])] == pytest.approx(second, abs=compare.LOSS_TOLERANCE)
    assert run.metrics[0]["initial_eval_loss"] == math.log(2)


@pytest.mark.parametrize("objective", ["dpo", "reward", "classify"])
@pytest.mark.parametrize(
    "more",
    [
        {"optimizer": "muon", "precision": "bf16", "dropout": 0.1, "offload": "all"},
        {"lora_rank": 2, "lora_dropout": 0.1, "eval_split": 0.2, "keep_best": True},
    ],
    ids=["muon", "lora"],
)
def test_a_stopped_run_resumes_to_the_bit(shared, train, tmp_path, objective, more):
    make = labelled if objective == "classify" else pairs
    data = [write_rows(tmp_path / f"{seed}.jsonl", make(seed=seed)) for seed in (0, 1)]
    options = {"model": shared(preferences.make_model), "data": data, "data_weights": [2, 1]}
    options |= {"objective": objective, "steps": 7, "batch_size": 3, "lr": 1e-2, "ranks": 2} | more
    whole, parts = train(**options), train(**options, stop_after=2)
    programs.train(parts.folder, resume="auto", ranks=2)
    assert runs.outcome(parts.folder) == runs.outcome(whole.folder)
    assert parts.column("accuracy") == whole.column("accuracy")


def test_a_run_keeps_its_objective(shared, train, tmp_path):
    data = write_rows(tmp_path / "pairs.jsonl", pairs())
    run = train(model=shared(preferences.make_model), data=data, objective="dpo", steps=1)
    before = copy.copy(run.metrics)
    done = programs.shardline(
        "train", out=run.folder, resume="auto", objective="reward", new_phase=True, status=2
    )
    assert "--objective dpo (not reward)" in done.stderr
    assert run.metrics == before


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"objective": "dpo", "z_loss": 1e-4}, "--z-loss does not apply to --objective dpo"),
        ({"objective": "reward", "stream": "on"}, "--stream on does not apply"),
        ({"objective": "classify", "data": "random", "steps": 1}, "--data random does not apply"),
        ({"objective": "reward", "text_field": "x"}, "--text-field does not apply"),
        ({"objective": "dpo", "dpo_beta": 0}, "--dpo-beta must be above 0"),
        ({"objective": "reward", "dpo_beta": 0.5}, "--dpo-beta needs --objective dpo"),
        ({"label_field": "x"}, "--label-field needs --objective classify"),
    ],
)
def test_options_that_do_not_apply_are_refused(out, options, words):
    done = programs.shardline("train", status=2, out=out, **{"model": "m", "data": "d"} | options)
    assert words in done.stderr
    assert not out.exists()


def test_a_run_that_blows_up_writes_no_model_and_a_noisy_one_does(shared, tmp_path):
    rows = [row | {"label": at // 3 % 2} for at, row in enumerate(labelled(60))]
    options = {"model": shared(preferences.make_model), "objective": "classify", "batch_size": 1}
    options |= {"data": write_rows(tmp_path / "noise.jsonl", rows), "schedule": "constant"}
    assert programs.train(tmp_path / "noisy", **options, lr=1e-2).model.exists()
    options |= {"batch_size": 20, "steps": 6, "lr": 30}
    done = programs.shardline("train", out=tmp_path / "wild", **options, status=1)
    assert "training diverged" in done.stderr
    assert not (tmp_path / "wild/model").exists()
