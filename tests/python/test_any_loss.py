"""Log-probabilities, weights and losses that are written in PyTorch give PyTorch's numbers."""

import inspect
import pickle

import numpy as np
import pytest
import shardline
import torch
from harness import compare, models
from harness.dropout import shardline_masks
from harness.python_jobs import python

ROWS, LENGTH, SEED = 5, 12, 3
OPTIONS = {"optimizer": "sgd", "lr": 0.05, "clip": 0, "batch_size": 9, "seq_len": 16, "seed": SEED}
DROPOUT = {"embd_pdrop": 0.1, "attn_pdrop": 0.2, "resid_pdrop": 0.1}


def draw(step):
    """Ids, a mask with padding on the right, and numbers of either sign, of which some are 0."""
    dice = np.random.default_rng(step)
    mask = np.arange(LENGTH) < dice.integers(2, LENGTH + 1, (ROWS, 1))
    numbers = dice.normal(size=(ROWS, LENGTH)) * (dice.random((ROWS, LENGTH)) < 0.8)
    return dice.integers(200, size=(ROWS, LENGTH)), mask, numbers


def own_loss(logprobs, numbers):
    """Its gradient depends on the log-probabilities, within a row too."""
    numbers = logprobs.new_tensor(numbers)
    return (logprobs.mul(numbers).sum(1) / 8).tanh().sum() + logprobs.div(4).exp().sum() / 5


def logprobs_of(model, ids, mask):
    ids, mask = torch.as_tensor(ids), torch.as_tensor(mask)
    logits = model(ids).logits[:, :-1].log_softmax(-1)
    found = logits.gather(2, ids[:, 1:, None])[..., 0] * mask[:, 1:]
    return torch.nn.functional.pad(found, (1, 0))


# Each case takes a step with weights, and then one with a function. With three ranks, the second
# has no rows.
REPLAY = f"""
import pickle, sys, pathlib, numpy as np, shardline
ROWS, LENGTH = {ROWS}, {LENGTH}
{inspect.getsource(draw)}
{inspect.getsource(own_loss)}
folder, records = pathlib.Path(sys.argv[1]), {{}}
for name, options in pickle.loads((folder / "cases").read_bytes()).items():
    with shardline.Trainer(**options) as trainer:
        own = [slice(0, 3), slice(0, 0), slice(3, 5)][trainer.rank]
        records[name] = []
        for step in (1, 2):
            ids, mask, numbers = (each[own if trainer.ranks > 1 else ...] for each in draw(step))
            logprobs = trainer.logprobs(ids, mask)
            how = [{{"weights": numbers}}, {{"loss": lambda x: own_loss(x, numbers)}}][step - 1]
            result = trainer.step(ids, attention_mask=mask, **how)
            gradients = {{each: trainer.gradient(each) for each in trainer.parameter_names()}}
            records[name].append((logprobs, result, gradients))
(folder / f"rank-{{trainer.rank}}").write_bytes(pickle.dumps(records))
"""
CASES = {
    "llama": ("llama", {}, {"recompute": "non-reentrant"}),
    "dropout": ("gpt2", DROPOUT, {"micro_batch": 2, "paranoid": True}),
}


@pytest.mark.parametrize("ranks", [1, 3])
def test_weights_and_functions_give_pytorchs_gradients(model_folder, tmp_path, ranks):
    cases = {
        name: OPTIONS | options | {"model": model_folder(family, **fields), "threads": 1}
        for name, (family, fields, options) in CASES.items()
    }
    (tmp_path / "cases").write_bytes(pickle.dumps(cases))
    python("-c", REPLAY, tmp_path, ranks=ranks)
    records = [pickle.loads((tmp_path / f"rank-{rank}").read_bytes()) for rank in range(ranks)]
    for name in CASES:
        model = models.load_model(cases[name]["model"], attn_implementation="eager")
        optimizer = torch.optim.SGD(model.parameters(), OPTIONS["lr"])
        for step in (1, 2):
            ids, mask, numbers = draw(step)
            found = np.concatenate([record[name][step - 1][0] for record in records])
            assert found.dtype == np.float32
            wanted = logprobs_of(model.eval(), ids, mask).detach().numpy()
            np.testing.assert_allclose(found, wanted, rtol=0, atol=compare.LOSS_TOLERANCE)
            with shardline_masks(model.config, SEED, step):
                logprobs = logprobs_of(model.train(), ids, mask)
            weighted = -(logprobs * torch.as_tensor(numbers)).sum()
            loss = weighted if step == 1 else own_loss(logprobs, numbers)
            optimizer.zero_grad()
            loss.backward()
            for record in records:
                _, result, gradients = record[name][step - 1]
                assert result.loss == pytest.approx(loss.item(), rel=compare.LOSS_TOLERANCE)
                for each, parameter in model.named_parameters():
                    slack = compare.GRADIENT_TOLERANCE * parameter.grad.abs().max().item()
                    np.testing.assert_allclose(gradients[each], parameter.grad, rtol=0, atol=slack)
            optimizer.step()


@pytest.fixture
def trainer(built_library, model_folder):
    with shardline.Trainer(model_folder("llama"), **OPTIONS) as made:
        yield made


def state_of(trainer):
    return trainer.steps, [trainer.parameter(name).tobytes() for name in trainer.parameter_names()]


def test_padding_on_the_left_moves_the_logprobs_and_the_weights(trainer):
    ids, mask, numbers = draw(1)
    shifts = LENGTH - mask.sum(1)
    left = [np.stack(list(map(np.roll, each, shifts))) for each in (ids, mask, numbers)]
    moved = np.stack(list(map(np.roll, trainer.logprobs(ids, mask), shifts)))
    assert np.array_equal(trainer.logprobs(*left[:2]), moved)
    step = trainer.step(left[0], attention_mask=left[1], weights=left[2], lr=0)
    assert step.loss == pytest.approx(-(moved * left[2]).sum(), rel=1e-6)


def test_equal_weights_make_the_plain_step_and_labels_leave_tokens_out(trainer):
    ids = draw(1)[0]
    labels = np.where(np.arange(LENGTH) < 4, -100, ids)
    count = (labels != -100).sum()
    plain = trainer.step(ids, labels, lr=0)
    assert -trainer.logprobs(ids, labels=labels).sum() / count == pytest.approx(plain.loss)
    weights = torch.full(ids.shape, 1 / count)
    assert trainer.step(ids, labels, weights=weights, lr=0) == pytest.approx(plain, rel=1e-6)
    mean = trainer.step(ids, labels, loss=lambda logprobs: -logprobs.sum() / count, lr=0)
    assert mean == pytest.approx(plain, rel=1e-6)


def test_weights_of_zero_still_make_a_step(built_library, model_folder):
    with shardline.Trainer(model_folder("llama"), lr=0.1, weight_decay=0.5) as trainer:
        before = trainer.parameter("lm_head.weight")
        ids = draw(1)[0]
        assert trainer.step(ids, weights=np.zeros(ids.shape)) == (0, 0, False)
        np.testing.assert_allclose(trainer.parameter("lm_head.weight"), before * 0.95, rtol=1e-6)


def test_a_gradient_that_is_not_finite_where_nothing_is_predicted_does_no_harm(trainer):
    ids, mask, _ = draw(1)
    with torch.no_grad():
        step = trainer.step(ids, attention_mask=mask, loss=lambda x: x.neg_().sqrt().sum())
    assert not step.skipped


def test_a_loss_that_raises_the_cross_entropy_is_no_divergence(trainer, tmp_path):
    ids = draw(1)[0]
    first = trainer.step(ids).loss
    for _ in range(30):
        trainer.step(ids, weights=np.full(ids.shape, -0.05))
    assert trainer.evaluate(ids).loss > 3 * first
    trainer.export(tmp_path / "model")


def spoilt(value):
    weights = np.ones((ROWS, LENGTH))
    weights[2, 3] = value
    return weights


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"weights": np.ones((ROWS, LENGTH - 1))}, r"weights has the shape \(5, 11\), but input"),
        ({"weights": np.ones(ROWS)}, r"weights has the shape \(5,\)"),
        ({"weights": [[1], [1, 2]]}, "weights must be rows of numbers"),
        ({"weights": np.full((ROWS, LENGTH), "1")}, "weights must hold real numbers"),
        ({"weights": spoilt(np.nan)}, "row 2, position 3: weights has -?nan"),
        ({"weights": spoilt(1e39)}, "row 2, position 3: weights has inf"),
        ({"weights": spoilt(1), "loss": torch.sum}, "give weights or loss, not both"),
        ({"loss": "dpo"}, "loss must be a function"),
        ({"loss": lambda x: x.sum(1)}, r"one number, not the shape \(5,\)"),
        ({"loss": lambda x: x.sum().item()}, "one number, not .*float"),
        ({"loss": lambda x: x.detach().sum()}, "no gradient by the log-probabilities"),
        ({"loss": lambda x: x.log().sum()}, "loss returned nan"),
        ({"loss": lambda x: (x - x.detach()).sqrt().sum()}, "row 0, position 1: the gradient"),
    ],
)
def test_bad_weights_and_losses_are_refused_and_change_nothing(trainer, keywords, words):
    before = state_of(trainer)
    with pytest.raises(shardline.InputError, match=words):
        trainer.step(draw(1)[0], **keywords)
    assert state_of(trainer) == before


def test_z_loss_is_refused_with_weights(built_library, model_folder):
    with (
        shardline.Trainer(model_folder("llama"), z_loss=1e-4) as trainer,
        pytest.raises(shardline.InputError, match="z_loss.* does not combine with weights"),
    ):
        trainer.step([[1, 2]], weights=[[0, 1]])


ONE_RANK_FAILS = """
import sys, pytest, shardline
with shardline.Trainer(sys.argv[1], batch_size=2, seq_len=4, threads=1) as trainer:
    ids, odd = [[1, 2, 3]], trainer.rank == 1
    with pytest.raises(ZeroDivisionError if odd else shardline.InputError):
        trainer.step(ids, loss=lambda logprobs: logprobs.sum() * (1 / (not odd)))
    with pytest.raises(shardline.InputError, match="shape" if odd else "rank 1: its batch"):
        trainer.step(ids, weights=[[1, 1]] if odd else [[1, 1, 1]])
    with pytest.raises(shardline.InputError):
        trainer.logprobs("text" if odd else ids)
    with pytest.raises(shardline.StateError, match="sl_trainer_step_weighted"):
        trainer.step(ids, weights=[[1, 1, 1]] if odd else None)
    assert trainer.steps == 0
    assert not trainer.step([] if odd else ids, weights=[] if odd else [[0, 1, -1]]).skipped
"""


def test_a_fault_on_one_rank_is_raised_on_all(model_folder):
    python("-c", ONE_RANK_FAILS, model_folder("llama"), ranks=2)
