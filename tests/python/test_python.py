"""The Python package's arguments, errors, signals and life cycle, alone and on two ranks."""

import copy
import gc
import json
import threading

import numpy as np
import pytest
import shardline
import shardline.torch
import torch
from harness import programs
from harness.files import write_json
from harness.python_jobs import python
from harness.runs import IDS
from shardline import _library, _worker

NORM = "transformer.ln_f.weight"
START = f"""
import os, signal, sys, threading, time, shardline
ids, norm = {IDS}, {NORM!r}
def make(**options):
    return shardline.Trainer(sys.argv[1], seq_len=8, batch_size=4, threads=1, **options)
"""


@pytest.fixture
def config(tiny_config, built_library):
    return tiny_config


@pytest.fixture
def make(config):
    return lambda **options: shardline.Trainer(config, seq_len=8, batch_size=4, **options)


@pytest.fixture
def program(config, tmp_path):
    """program(text, ...): runs START and the text, with a folder's name as its second argument."""
    return lambda text, **keywords: python("-c", START + text, config, tmp_path / "out", **keywords)


def test_the_public_names_are_the_promised_ones():
    def public(owner):
        return " ".join(name for name in dir(owner) if not name.startswith("_"))

    assert public(shardline) == (
        "Error Evaluation InputError OutOfMemoryError Reply RunError StateError Step Trainer plan "
        "torch"
    )
    assert {"shard", "full_state_dict", "gathered", "no_sync", "barrier"} == {
        name for name in shardline.torch.__all__ if name.islower()
    }
    assert public(shardline.Trainer) == (
        "close evaluate export generate gradient logprobs parameter parameter_names plan rank "
        "ranks resume save step steps"
    )
    assert shardline.Step._fields == ("loss", "grad_norm", "skipped")
    assert shardline.Reply._fields == ("tokens", "logprobs", "stop")
    assert shardline.Evaluation._fields == ("loss", "tokens")


def test_arrays_tensors_and_lists_are_alike(make):
    forms = [
        np.array(IDS, np.uint16),
        np.asfortranarray(IDS),
        np.array(IDS, ">i4"),
        torch.tensor(IDS).T.contiguous().T,
        list(torch.tensor(IDS, dtype=torch.int32)),
    ]
    with make() as trainer:
        want = trainer.evaluate(IDS)
        assert want.tokens == 6
        assert [trainer.evaluate(form, form) for form in forms] == [want] * len(forms)
        padded = trainer.evaluate(
            [[0, *row] for row in IDS], None, torch.arange(5).repeat(2, 1) > 0
        )
        assert padded == want
        assert trainer.step([]).skipped
        ones = np.ones_like(IDS)
        assert trainer.evaluate(ones, ones).tokens == trainer.evaluate(IDS, ones, ones).tokens == 6


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"input_ids": [[1, 2], [3]]}, "padded to one length"),
        ({"input_ids": [1, 2]}, r"shape \(rows, length\)"),
        ({"input_ids": {"input_ids": IDS}}, r"as \*\*batch"),
        ({"input_ids": torch.ones(1, 2, requires_grad=True)}, "integers, not float32"),
        ({"labels": np.full((2, 4), 2**64 - 100, np.uint64)}, "no 64-bit integer"),
        ({"labels": [[1, 2, 3, 4]]}, "labels has the shape"),
        ({"labels": [[1, 1, 1, 1], [1, 1, 0, 0]]}, "pass a mask as attention_mask="),
        ({"labels": [[6, 7, 8, 1], [10, 11, 12, 1]]}, "shifted already"),
        ({"labels": [[-100, -100, 8, 1], [-100, -100, 12, -100]]}, "shifted already"),
        ({"labels": [[1, 1, 2, 2], [1, 1, 1, 0]]}, "mask that numbers packed examples"),
        ({"attention_mask": [[1, 1, 2, 2], [1, 1, 1, 0]]}, "give each a row of its own"),
        ({"attention_mask": np.full((2, 4), 0.5)}, "attention_mask has a value"),
        ({"input_ids": [[1, 257]]}, "position 1.*257"),
        ({"input_ids": [[1] * 9]}, "seq_len="),
        ({"lr": float("nan")}, "lr must be a number"),
    ],
)
def test_a_bad_batch_is_a_value_error_and_changes_nothing(make, batch, message):
    with make() as trainer, make() as other:
        with pytest.raises(ValueError, match=message) as caught:
            trainer.step(**{"input_ids": IDS} | batch)
        assert isinstance(caught.value, shardline.Error)
        assert trainer.steps == 0
        assert [trainer.step(IDS) for _ in "ab"] == [other.step(IDS) for _ in "ab"]


def test_shifted_labels_are_refused_among_repeats_and_padding(make):
    ids, shifted = [[5, 5, 5, 6, 6, 7, 0, 0]], [[5, 5, 6, 6, 7, 9, 0, 0]]
    with make() as trainer, pytest.raises(ValueError, match="shifted already"):
        trainer.evaluate(ids, shifted, [[1] * 6 + [0] * 2])


def test_labels_that_line_up_are_taken_however_much_they_resemble_shifted_ones(make):
    honest = [
        ([[7] * 8], [[7] * 8], 7),
        ([[5, 7, 7, 7, 7, 7]], [[-100, 7, 7, 7, 7, 7]], 5),
        ([[1, 1, 2, 2]], [[1, 1, 2, 2]], 3),
        ([[5, 6]], [[-100, 6]], 1),
        ([[5, 6, 7, 8]], [[-100, 7, -100, -100]], 1),  # another target, and the next by chance
        ([[5, 6, 7, 8, 9]], [[5, 7, 8, 3, 4]], 4),
    ]
    with make() as trainer:
        for ids, labels, targets in honest:
            assert trainer.evaluate(ids, labels).tokens == targets


@pytest.mark.parametrize(
    "key", ["position_ids", "shift_labels", "completion_mask", "seq_lengths", "token_type_ids"]
)
def test_no_key_of_a_batch_is_ignored(make, key):
    with make() as trainer:
        for call in (trainer.step, trainer.evaluate):
            with pytest.raises(TypeError, match=key):
                call(**{"input_ids": IDS, key: [[0, 1, 0, 1]] * 2})


@pytest.mark.parametrize(
    ("option", "given", "lr"),
    [(None, None, 6e-4), (0.5, None, 0.5), (0.5, 0.25, 0.25), (1, 0, 0)],
)
def test_the_learning_rate_is_the_steps_or_the_options_or_the_default(make, option, given, lr):
    with make(lr=option, optimizer="sgd", clip=0) as trainer:
        before = trainer.parameter(NORM)
        trainer.step(IDS, lr=given)
        want = before - np.float32(lr) * trainer.gradient(NORM)
        assert trainer.parameter(NORM) == pytest.approx(want, abs=1.2e-7)  # a rounding, near 1
        assert lr == 0 or np.abs(want - before).max() > 1e-5


def test_short_rows_are_packed_and_train_as_they_would_apart(config, tmp_path):
    long = write_json(tmp_path / "long.json", json.loads(config.read_text()) | {"n_positions": 768})
    options = {"seq_len": 768, "batch_size": 7, "threads": 1, "dropout": 0.1}
    assert shardline.plan(long, **options)["options"]["micro_batch"] == 1
    dice = np.random.default_rng(0)
    ids = dice.integers(0, 50, (7, 768))
    mask = np.arange(768) < np.array([150, 0, 1, 617, 768, 2, 77])[:, None]
    results = []
    for chosen in ({}, {"micro_batch": 1}):
        with shardline.Trainer(long, **options, **chosen) as trainer:
            step = trainer.step(ids, attention_mask=mask.astype(np.int64))
            results.append((step.loss, np.asarray(trainer.gradient(NORM))))
    (loss, gradient), (expected_loss, expected) = results
    assert loss == pytest.approx(expected_loss, rel=1e-6)
    assert 0 < np.abs(gradient - expected).max() < 1e-5 * np.abs(expected).max()  # only rounding


def test_a_plan_is_the_commands(config):
    options = {"ranks": 3, "lr": 0.1, "freeze": ["*.wte.*", "*.ln_f.*"]}
    options |= {"reshard_after_forward": "off", "memory_limit": 2**30, "threads": 1}
    ours = shardline.plan(config, **options | {"reshard_after_forward": False})
    assert ours == programs.plan(model=config, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shardng": "full"}, "did you mean sharding="),
        ({"data": "book.txt"}, "^data belongs to the shardline command"),
        ({"learning_rate": 1}, "stands for lr="),
        ({"bf16": True}, "stands for precision="),
        ({"lr": float("inf")}, "lr must be"),
        ({"lr": -1}, "lr must be"),
        ({"wrap": "block\0"}, "null character"),
        ({"tokenizer": torch.nn.Linear(1, 1)}, "tokenizer must be text or a path, not Linear$"),
        ({"comm": 0}, "mpi4py communicator"),
    ],
)
def test_a_bad_option_is_named(make, options, message):
    with pytest.raises(shardline.InputError, match=message):
        make(**options)


def test_calls_out_of_order_are_refused(make):
    with make() as trainer:
        with pytest.raises(shardline.StateError, match="take a step first"):
            trainer.gradient(NORM)
        with pytest.raises(shardline.InputError, match=f"did you mean {NORM}"):
            trainer.parameter(NORM[:-1])
        with pytest.raises(TypeError):
            copy.copy(trainer)
    trainer.close()
    with pytest.raises(RuntimeError, match="closed"):
        trainer.step(IDS)


def test_a_forgotten_trainer_is_destroyed(make):
    trainer = make()
    trainer.step(IDS)
    worker = trainer._worker
    del trainer
    gc.collect()
    assert worker.destroyed.wait(programs.TIMEOUT_SECONDS)


def test_closing_waits_for_a_running_call():
    events, entered, leave = [], threading.Event(), threading.Event()
    worker = _worker.Worker(lambda: events.append("destroyed"))

    def work():
        entered.set()
        leave.wait()
        events.append("returned")

    caller = threading.Thread(target=worker.call, args=[work])
    caller.start()
    entered.wait()
    worker.stop()
    leave.set()
    worker.close(patient=True)
    caller.join()
    assert events == ["returned", "destroyed"]


def test_a_missing_system_library_is_named_with_its_package(tmp_path):
    content = programs.LIBRARY.read_bytes()
    (tmp_path / "other.so").write_bytes(content.replace(b"libjansson.so.4", b"libjansson.so.X"))
    with pytest.raises(ImportError, match="libjansson.so.X.*apt install libjansson"):
        _library.load(str(tmp_path / "other.so"))


def test_an_editable_install_finds_what_was_built(tmp_path, monkeypatch):
    (tmp_path / "_native").mkdir()
    (tmp_path / "_native/shardline").touch()
    monkeypatch.setattr(shardline, "__path__", [*shardline.__path__, str(tmp_path)])
    assert _library.built_file("shardline") == str(tmp_path / "_native/shardline")


def test_torch_can_be_imported_after_a_trainer_has_run(program):
    program("""
trainer = shardline.Trainer(sys.argv[1], seq_len=8, threads=2)
assert "torch" not in sys.modules and "OMP_WAIT_POLICY" not in os.environ
before = trainer.evaluate(ids)
import ssl, torch
assert (torch.ones(300, 300) @ torch.ones(300, 300)).sum() == 300**3
assert trainer.evaluate(torch.tensor(ids)) == before
loader = torch.utils.data.DataLoader(torch.tensor(ids), 2, num_workers=1)
assert [trainer.evaluate(batch) for batch in loader] == [before]
""")


def test_after_ctrl_c_the_trainer_saves_and_goes_on_to_the_same_model(program):
    program("""
signal.signal(signal.SIGINT, signal.default_int_handler)
with make() as trainer, make() as resumed, make() as unbroken:
    try:
        trainer.step(ids)
        threading.Timer(0.02, os.kill, [os.getpid(), signal.SIGINT]).start()
        while True:
            trainer.step(ids)
    except KeyboardInterrupt:
        trainer.save(sys.argv[2])
    resumed.resume(sys.argv[2])
    for _ in range(resumed.steps):
        unbroken.step(ids)
    for _ in range(2):
        assert trainer.step(ids) == resumed.step(ids) == unbroken.step(ids)
""")


def test_what_stops_one_rank_reaches_the_other_and_both_go_on(program):
    program(
        """
def refusal(work):
    try:
        work()
    except shardline.InputError as error:
        return str(error)

trainer = make()
odd = trainer.rank == 1
said = refusal(lambda: trainer.step([[1], [2, 3]] if odd else ids))
assert ("one length" if odd else "rank 1: its batch, lr or loss was refused") in said, said
assert "rank 1" in refusal(lambda: trainer.evaluate([[1, 999]] if odd else ids))
assert refusal(lambda: trainer.parameter(None if odd else norm))
assert refusal(lambda: trainer.save(None if odd else sys.argv[2]))
assert refusal(lambda: make(clip="much" if odd else 1))
assert trainer.steps == 0

# Rank 0 is interrupted inside a step that rank 1, interrupted sooner, never begins.
signal.signal(signal.SIGINT, signal.default_int_handler)
heard = sys.argv[2] + "-heard"
trainer.step(ids)
try:
    if odd:
        while not os.path.exists(heard):
            time.sleep(0.01)
        raise KeyboardInterrupt
    threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
    trainer.step(ids)
except KeyboardInterrupt:
    open(heard, "w").close()
    trainer.save(sys.argv[2])
trainer.resume(sys.argv[2])
assert trainer.steps == 1 and not trainer.step(ids).skipped
""",
        ranks=2,
    )


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("1 / 0", "trainer.step(ids)"),
        ("with trainer: 1 / 0", "signal.pause()"),
        ("sys.exit(print('ZeroDivisionError', file=sys.stderr))", "trainer.step(ids)"),
    ],
)
def test_a_rank_that_leaves_ends_the_job(program, one, other):
    text = f"""
shardline._worker.GRACE_SECONDS = 0.1
trainer = make()
trainer.step(ids)
if trainer.rank == 1:
    {one}
{other}
"""
    ended = program(text, ranks=2, status=None)
    assert ended.returncode != 0 and "ZeroDivisionError" in ended.stderr


def test_each_communicator_has_its_own_trainer(program):
    """A stand-in for mpi4py, whose wheels may be built for another MPI, gives MPI_COMM_SELF."""
    program(
        """
import ctypes, types
whole = make()
try:
    own = ctypes.c_void_p(ctypes.cast(whole._library.ompi_mpi_comm_self, ctypes.c_void_p).value)
except AttributeError:
    own = ctypes.c_int(0x44000001)  # MPICH's
sys.modules["mpi4py.MPI"] = types.SimpleNamespace(Comm=type(own), _addressof=ctypes.addressof)
alone = make(comm=own)
assert (whole.ranks, alone.ranks, alone.rank) == (2, 1, 0)
assert (whole.evaluate(ids).tokens, alone.evaluate(ids).tokens) == (12, 6)
""",
        ranks=2,
    )
