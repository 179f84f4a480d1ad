"""Fixtures for all Python tests. Inputs are made once a session, and must not be changed."""

import itertools

import pytest

pytest.register_assert_rewrite("harness")

from harness import programs  # noqa: E402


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
