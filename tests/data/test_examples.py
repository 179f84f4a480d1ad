"""Training on examples gives what transformers gives for the same labels, however they are laid."""

import functools
import json
import random

import pytest
import torch
from harness import compare, programs, reference
from harness.dropout import shardline_masks
from harness.examples import END, write_rows
from harness.models import load_model
from torch.nn.utils.rnn import pad_sequence

SGD = {"optimizer": "sgd", "lr": 0.1, "clip": 0, "schedule": "constant", "shuffle": "off"}
DROPOUT = {
    "gpt2": {"embd_pdrop": 0.1, "attn_pdrop": 0.1, "resid_pdrop": 0.1},
    "llama": {"attention_dropout": 0.1},
}


def make_rows(*shapes):
    """A row of random ids for each (ids before the first target, targets)."""
    dice = random.Random(0)
    rows = []
    for prompt, targets in shapes:
        ids = dice.choices(range(211), k=prompt + targets)
        rows.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return rows


def labelled_loss(network, rows):
    """transformers' own loss, with its own shift of the labels; and the number of targets."""
    ids, labels = (
        pad_sequence([torch.tensor(row[field]) for row in rows], True, padding)
        for field, padding in (("input_ids", 0), ("labels", -100))
    )
    return network(ids, labels=labels, use_cache=False).loss, int((labels[:, 1:] != -100).sum())


@functools.cache
def expected_training(model, rows_json, batch_size, steps):
    rows = json.loads(rows_json)
    batches = [rows[start : start + batch_size] for start in range(0, len(rows), batch_size)]
    network = reference.load_for_training(model, None)
    updater = torch.optim.SGD(network.parameters(), SGD["lr"])
    training = reference.Training(torch.float32, start=reference.copy_weights(network))
    for step in range(1, steps + 1):
        with shardline_masks(network.config, 0, step):
            loss, count = labelled_loss(network, batches[(step - 1) % len(batches)])
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(network.parameters(), float("inf"))
        training.loss.append(loss.item())
        training.grad_norm.append(norm.item())
        training.lr.append(SGD["lr"])
        training.tokens.append(count)
        updater.step()
        updater.zero_grad()
    training.weights = reference.copy_weights(network)
    return training


@pytest.fixture
def check(train, tmp_path):
    def check(model, rows, batch_size, steps, **options):
        options.setdefault("data", write_rows(tmp_path / "rows.jsonl", rows))
        run = train(model=model, batch_size=batch_size, steps=steps, **SGD, **options)
        compare.assert_matches(run, expected_training(model, json.dumps(rows), batch_size, steps))
        return run

    return check


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize(
    "layout",
    [
        {"packing": "off"},
        {"seq_len": 64},
        {"ranks": 2, "micro_batch": 1, "recompute": "non-reentrant", "paranoid": True},
    ],
    ids=["apart", "one-row", "sharded"],
)
def test_packing_changes_neither_loss_nor_gradient_nor_dropout(check, model_folder, family, layout):
    rows = make_rows((3, 6), (1, 1), (9, 2), (5, 0), (2, 17), (4, 4), (1, 12), (6, 1), (2, 3))
    rows[4]["labels"][7:10] = [-100, 5, -100]  # a gap, and a label that is not its id
    rows[6]["labels"][-4:] = [-100] * 4
    check(model_folder(family, **DROPOUT[family]), rows, 7, 3, **layout)


def test_packing_takes_fewer_micro_batches(train, model_folder, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", make_rows(*[(4, 5)] * 8))

    def instructions(packing):
        trace = tmp_path / f"{packing}.json"
        options = {"seq_len": 64, "micro_batch": 1, "packing": packing, "trace": trace}
        train(model=model_folder(), data=data, **options)
        return trace.read_text().count('"dur"')

    assert 0 < 4 * instructions("on") < instructions("off")  # one micro-batch against eight


@pytest.mark.parametrize(("ranks", "micro_batch"), [(1, 4), (1, 1), (2, 1), (4, 1)])
def test_each_target_of_a_step_weighs_the_same(check, model_folder, ranks, micro_batch):
    rows = make_rows((3, 2), (3, 5), (3, 20), (3, 60))
    layout = {"ranks": ranks, "micro_batch": micro_batch, "packing": "off"}
    assert check(model_folder("llama"), rows, 4, 2, **layout).column("tokens") == [87, 87]


def test_completions_and_one_end_token_are_trained(check, model_folder, tmp_path):
    pairs = [("2+2=", "4"), ("Größe? ", "naïve ☃"), ("", "alone"), ("nothing follows", "")]
    data = write_rows(tmp_path / "pairs.jsonl", [{"prompt": p, "completion": c} for p, c in pairs])
    rows = [
        {
            "input_ids": [*prompt.encode(), *completion.encode(), END],
            "labels": [-100] * len(prompt.encode()) + [*completion.encode(), END],
        }
        for prompt, completion in pairs
    ]
    model = model_folder(vocab_size=257, pad_token_id=END, eos_token_id=END)
    check(model, rows, 4, 2, data=data, tokenizer="bytes")


UNEVEN = make_rows((1, 1), (2, 60), (30, 3), (1, 9), (5, 2), (1, 33), (2, 2))


@torch.no_grad()
def eval_loss(model, rows):
    loss, count = labelled_loss(load_model(model).eval(), rows)
    return pytest.approx(loss.item(), abs=compare.LOSS_TOLERANCE), count


@pytest.mark.parametrize(("ranks", "packing"), [(1, "on"), (2, "on"), (3, "off"), (4, "on")])
def test_evaluation_is_the_same_on_any_ranks(model_folder, tmp_path, ranks, packing):
    model = model_folder(**DROPOUT["gpt2"])
    data = write_rows(tmp_path / "rows.jsonl", UNEVEN)
    result = programs.evaluate(model=model, data=data, ranks=ranks, packing=packing, batch_size=5)
    assert (result["loss"], result["tokens"]) == eval_loss(model, UNEVEN)


@pytest.mark.parametrize("count", [5, 1])
def test_ranks_may_run_out_of_examples(check, model_folder, tmp_path, count):
    eval_rows = make_rows((2, 62), (3, 3), (1, 1), (9, 9), (4, 20))[:count]  # the longest of all
    options = {"eval_data": write_rows(tmp_path / "eval.jsonl", eval_rows)}
    run = check(model_folder("llama"), UNEVEN, 6, 3, ranks=3, micro_batch=2, **options)
    assert run.metrics[-1]["eval_loss"] == eval_loss(run.model, eval_rows)[0]
