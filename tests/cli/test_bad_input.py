"""Bad input gets one clear message and exit status 2, before anything is trained."""

import os
import shutil
from functools import partial

import numpy as np
import pytest
from harness import programs
from harness.files import cut_off, edit_json


@pytest.fixture(params=[1, 2], ids=["one rank", "two ranks"])
def refusal(request, sgd_case, tmp_path):
    """refusal(*words, **options): training must be refused, in a message with those words."""

    def check(*words, **options):
        out = tmp_path / "run"
        options = sgd_case() | {"ranks": request.param, "out": out} | options
        message = programs.shardline("train", status=2, **options).stderr
        for word in words:
            assert str(word) in message
        lines = [line for line in message.splitlines() if line]
        assert len(set(lines)) == len(lines), "a line was repeated by each rank"
        assert "mpirun" not in message.lower()
        # Nothing may be left that makes the mended command ask for --overwrite.
        assert not (out / "metrics.jsonl").exists()
        assert not (out / "model").exists()

    return check


@pytest.fixture
def model(model_folder, tmp_path):
    """A model folder to damage."""
    return shutil.copytree(model_folder(), tmp_path / "damaged")


def test_missing_data(refusal, tmp_path):
    refusal("absent.npy", data=tmp_path / "absent.npy")


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
@pytest.mark.parametrize(
    "damage", [os.remove, partial(cut_off, count=10)], ids=["remove", "cut_off"]
)
def test_a_missing_or_cut_off_model_file(refusal, model, name, damage):
    damage(model / name)
    refusal(name, model=model)


def test_a_cut_off_token_file(refusal, models, tmp_path):
    data = models.make_tokens(tmp_path, 500, 211)
    cut_off(data, 10)
    refusal(data.name, data=data)


@pytest.mark.parametrize("option", ["data", "eval_data"])
def test_a_token_beyond_the_vocabulary_even_in_a_late_row(refusal, tmp_path, option):
    tokens = np.zeros(5000, np.int32)
    tokens[4321] = 211
    np.save(tmp_path / "ids.npy", tokens)
    refusal("ids.npy", 4321, 211, **{option: tmp_path / "ids.npy"})


def test_data_without_a_target(refusal, tmp_path):
    np.save(tmp_path / "one.npy", np.zeros(1, np.int32))
    refusal("token", data=tmp_path / "one.npy")


def test_a_row_longer_than_the_model_allows(refusal):
    refusal("--seq-len", 65, 64, seq_len=65)


@pytest.mark.parametrize(
    ("field", "value"),
    [("add_cross_attention", True), ("activation_function", "mish"), ("model_type", "bert")],
)
def test_an_unsupported_config_field(refusal, model, field, value):
    edit_json(model / "config.json", **{field: value})
    refusal("config.json", field, model=model)


def test_a_plan_that_does_not_fit_in_memory(refusal):
    refusal("--memory-limit", memory_limit="1MiB")
