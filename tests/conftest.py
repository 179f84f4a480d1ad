"""Fixtures for all Python tests. Inputs are made once a session, and must not be changed."""

import itertools
import os

import pytest

pytest.register_assert_rewrite("harness")

from harness import programs  # noqa: E402

# The tests expect the CPU's defaults and numbers, on a machine with a GPU too.
os.environ["CUDA_VISIBLE_DEVICES"] = ""


def made_once(make, new_path):
    """Wraps make(path, ...) so that equal arguments give the path made before."""
    paths = {}

    def get(*arguments, **keywords):
        key = repr((arguments, sorted(keywords.items())))
        if key not in paths:
            paths[key] = make(new_path(), *arguments, **keywords)
        return paths[key]

    return get


@pytest.fixture(scope="session")
def models():
    """harness.models, imported on demand because PyTorch takes seconds to load."""
    import torch
    from harness import models

    torch.set_num_threads(1)
    return models


@pytest.fixture(scope="session")
def model_folder(models, tmp_path_factory):
    """model_folder(family="gpt2", **config_fields): see models.make_model."""
    return made_once(models.make_model, lambda: tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def token_file(models, tmp_path_factory):
    """token_file(count, vocabulary): see models.make_tokens."""
    return made_once(models.make_tokens, lambda: tmp_path_factory.mktemp("data") / "tokens.npy")


@pytest.fixture
def train(tmp_path):
    """train(**options): runs `shardline train` into a new folder, and returns its Run."""
    numbers = itertools.count(1)
    return lambda **options: programs.train(tmp_path / f"run-{next(numbers)}", **options)


@pytest.fixture
def check_parity(train):
    """check_parity(maths, **layout): trains, and compares metrics and weights with PyTorch's.

    `maths` holds the options that decide the answer, and `layout` those that must not.
    """
    from harness import compare, reference

    def check(maths, **layout):
        run = train(shuffle="off", **maths, **layout)
        compare.assert_matches(run, reference.train(**maths))
        return run

    return check


@pytest.fixture(scope="session")
def sgd_case(model_folder, token_file):
    """sgd_case(family, **config_fields): options for five SGD steps of six rows.

    SGD without clipping shows a gradient's scale, which Adam and clipping would hide.
    """

    def case(family="gpt2", **fields):
        return {
            "model": model_folder(family, **fields),
            "data": token_file(60 * 19 + 1, 211),
            "seq_len": 19,
            "batch_size": 6,
            "steps": 5,
            "optimizer": "sgd",
            "lr": 0.1,
            "clip": 0,
        }

    return case
