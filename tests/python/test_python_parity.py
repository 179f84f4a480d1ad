"""The Python package on two ranks gives the numbers of the same loop in PyTorch."""

import json
import os
import pickle
import signal
import sys

import peft
import pytest
import torch
import transformers
from harness import compare, programs, reference, runs, tokenizer_kinds
from harness.files import edit_json
from harness.jobs import background, ends, read_to
from harness.models import read_weights
from harness.python_jobs import ENVIRONMENT, launcher, python, torchrun
from torch.utils.data import DataLoader

LR = 0.3
EXAMPLE = programs.ROOT / "examples/python/train.py"

# Takes each case's steps, with a new trainer from a checkpoint before the last, and records them.
REPLAY = """
import pickle, sys, pathlib, shardline
folder = pathlib.Path(sys.argv[1])
records = {}
for name, (options, steps) in pickle.loads((folder / "cases").read_bytes()).items():
    trainer = shardline.Trainer(**options)
    names = trainer.parameter_names(trainable_only=True)
    records[name] = record = {"start": {each: trainer.parameter(each) for each in names}}
    record["steps"] = []
    for batches in steps:
        if batches is steps[-1]:
            trainer.save(folder / f"{name}-checkpoint")
            trainer.close()
            trainer = shardline.Trainer(**options | {"sharding": "optimizer"})
            trainer.resume(folder / f"{name}-checkpoint")
        batch = batches[trainer.rank]
        before, step = trainer.evaluate(**batch), trainer.step(**batch)
        record["steps"].append((before, step, {each: trainer.gradient(each) for each in names}))
    assert trainer.steps == len(steps)
    trainer.export(folder / name)
    trainer.close()
(folder / f"rank-{trainer.rank}").write_bytes(pickle.dumps(records))
"""
CASES = {
    "gpt2-left": ("gpt2", "left", {"micro_batch": 1}),
    "llama-right": ("llama", "right", {"micro_batch": 2, "recompute": "non-reentrant"}),
    "lora": (
        "llama",
        "left",
        {"lora_rank": 4, "lora_targets": ["q_proj", "up_proj"], "merge": False},
    ),
}
ROWS = [(3, 1), (0, 2), (2, 3), (1, 0)]  # of each rank, in each step


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    file = tokenizer_kinds.FAMILIES["gpt2"](tmp_path_factory.mktemp("tokenizer"), size=300)
    end = tokenizer_kinds.END
    return transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(file), eos_token=end, pad_token=end
    )


def loss_of(model, rows):
    """transformers' own loss over all targets, from rows that have no padding."""
    targets = sum(int((labels[1:] != -100).sum()) for _, labels in rows)
    losses = (
        model(ids[None], labels=labels[None], num_items_in_batch=targets).loss
        for ids, labels in rows
    )
    return sum(losses), targets


def draw_steps(tokenizer, side):
    """Each step's batches from transformers' collator, by rank, and its rows without padding."""
    tokenizer.padding_side = side
    collator = transformers.DataCollatorForSeq2Seq(tokenizer, return_tensors="np")
    dice = torch.Generator().manual_seed(0)

    def draw():
        ids = torch.randint(200, [int(torch.randint(4, 17, [], generator=dice))], generator=dice)
        return ids, ids.masked_fill(torch.arange(len(ids)) < len(ids) // 3, -100)

    def collate(rows):
        features = [{"input_ids": ids.tolist(), "labels": labels.tolist()} for ids, labels in rows]
        return dict(collator(features)) if rows else {"input_ids": []}

    steps = [[[draw() for _ in range(count)] for count in counts] for counts in ROWS]
    return [list(map(collate, step)) for step in steps], [sum(step, []) for step in steps]


@pytest.fixture(scope="module")
def replayed(tmp_path_factory, model_folder, tokenizer):
    folder = tmp_path_factory.mktemp("replay")
    common = {"optimizer": "sgd", "lr": LR, "batch_size": 6, "seq_len": 16, "threads": 1}
    cases = {
        name: (common | options | {"model": model_folder(family)}, draw_steps(tokenizer, side)[0])
        for name, (family, side, options) in CASES.items()
    }
    (folder / "cases").write_bytes(pickle.dumps(cases))
    python("-c", REPLAY, folder, ranks=2)
    assert (folder / "rank-0").read_bytes() == (folder / "rank-1").read_bytes()
    return folder, pickle.loads((folder / "rank-0").read_bytes())


@pytest.mark.parametrize("name", CASES)
def test_uneven_padded_batches_train_as_in_pytorch(replayed, model_folder, tokenizer, name):
    family, side, _ = CASES[name]
    folder, record = replayed[0], replayed[1][name]
    start = {each: torch.from_numpy(values) for each, values in record["start"].items()}
    model = reference.load_for_training(model_folder(family), None)
    prefix = ""
    if name == "lora":
        prefix = "base_model.model."
        model = peft.get_peft_model(
            model, peft.LoraConfig(r=4, lora_alpha=4, target_modules=["q_proj", "up_proj"])
        )
        peft.set_peft_model_state_dict(model, {prefix + each: start[each] for each in start})
    trained = {
        each.removeprefix(prefix).replace(".default", ""): parameter
        for each, parameter in model.named_parameters()
        if parameter.requires_grad
    }
    assert all(torch.equal(trained[each], start[each]) for each in {*trained, *start})

    optimizer = torch.optim.SGD(trained.values(), LR)
    steps = zip(draw_steps(tokenizer, side)[1], record["steps"], strict=True)
    for rows, (evaluation, step, gradients) in steps:
        loss, targets = loss_of(model, rows)
        loss.backward()
        want = pytest.approx(loss.item(), abs=compare.LOSS_TOLERANCE)
        assert evaluation == (want, targets) and step.loss == want and not step.skipped
        for each, parameter in trained.items():
            error = (torch.from_numpy(gradients[each]) - parameter.grad).abs().max()
            assert error <= compare.GRADIENT_TOLERANCE * parameter.grad.abs().max(), each
        norm = torch.nn.utils.clip_grad_norm_(trained.values(), 1.0).item()
        assert step.grad_norm == pytest.approx(norm, rel=compare.GRADIENT_TOLERANCE)
        optimizer.step()
        optimizer.zero_grad()
    exported = read_weights(folder / name)
    ours = {each.removeprefix(prefix): values for each, values in exported.items()}
    compare.assert_moved_alike(ours, trained, start)


def test_the_example_matches_its_loop_in_pytorch(tmp_path, models, tokenizer):
    folder = models.make_model(tmp_path / "model", "gpt2", vocab_size=len(tokenizer))
    tokenizer.padding_side = "right"
    tokenizer.save_pretrained(folder)
    inputs = ["input_ids", "token_type_ids", "attention_mask"]
    edit_json(folder / "tokenizer_config.json", model_input_names=inputs)
    lines = [f"line {number} " + "of text " * (number % 4) for number in range(11)]
    (tmp_path / "lines.txt").write_text("\n".join(lines))
    options = {"model": folder, "data": tmp_path / "lines.txt", "out": tmp_path / "run"}
    options |= {"batch_size": 5, "lr": LR, "optimizer": "sgd"}  # its last step has one line
    said = python(EXAMPLE, *programs.flags(options), ranks=2)

    model = reference.load_for_training(folder, None)
    start = reference.copy_weights(model)
    loader = DataLoader(lines, 5, shuffle=True, generator=torch.Generator().manual_seed(0))
    for index, (batch, line) in enumerate(zip(loader, said.stdout.splitlines(), strict=True)):
        rows = [torch.tensor(tokenizer.encode(text + tokenizer.eos_token)) for text in batch]
        loss, _ = loss_of(model, [(ids, ids) for ids in rows])
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
        torch.optim.SGD(model.parameters(), LR * (1 - index / 3)).step()
        model.zero_grad()
        assert float(line.split()[3]) == pytest.approx(loss.item(), abs=compare.LOSS_TOLERANCE)
        assert float(line.split()[5]) == pytest.approx(norm, rel=compare.GRADIENT_TOLERANCE)
    compare.assert_moved_alike(
        read_weights(tmp_path / "run/model"), reference.copy_weights(model), start
    )


@pytest.mark.parametrize(
    ("start", "number"),
    [([*launcher(2), sys.executable, "-u"], signal.SIGUSR1), (torchrun(2), signal.SIGTERM)],
    ids=["mpirun", "torchrun"],
)
def test_the_example_saves_when_its_launcher_is_signalled(
    tmp_path, models, tokenizer, start, number
):
    folder = models.make_model(tmp_path / "model", "gpt2", vocab_size=len(tokenizer))
    tokenizer.save_pretrained(folder)
    (tmp_path / "lines.txt").write_text("a line\n" * 10**5)
    options = {"model": folder, "data": tmp_path / "lines.txt", "out": tmp_path / "run"}
    settings = [f"{name}={value}" for name, value in ENVIRONMENT.items()]
    command = ["env", *settings, *start, EXAMPLE, "--save-every=999999"]
    with runs.started([*command, *programs.flags(options)]) as process:
        runs.read_until(process, "step 2 ")
        os.kill(process.pid, number)
        status, said = runs.finish(process)
    assert status != 0 and not (tmp_path / "run/model").exists(), said
    assert json.loads((tmp_path / "run/checkpoint/manifest.json").read_text())["steps"] >= 2


@pytest.mark.parametrize(("ranks", "number"), [(1, signal.SIGHUP), (2, signal.SIGTERM)])
def test_the_example_saves_when_one_rank_is_signalled(tmp_path, ranks, number):
    job = runs.endless_job(tmp_path)
    folder = programs.train(**job | {"steps": 1, "out": tmp_path / "source"}).model
    job["data"].write_text("a line\n" * 10**5)
    options = {name: job[name] for name in ("data", "out")} | {"model": folder}
    example = [sys.executable, EXAMPLE, "--save-every=999999"]
    command = [*launcher(ranks), *example, *programs.flags(options)]
    with (
        ends(os.pipe()) as (ours, pipe),
        background(command, job["out"], ENVIRONMENT, stdout=pipe) as run,
    ):
        pipe.close()
        read_to(ours, b"step 2 ")
        run.reach_state(lambda: True)
        if ranks == 1:
            ours.close()
        os.kill(run.processes[-1], number)
        status, errors = run.finish()
    assert status == 75, errors
    assert json.loads((job["out"] / "checkpoint/manifest.json").read_text())["steps"] >= 2
    assert not (job["out"] / "model").exists()
