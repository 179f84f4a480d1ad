"""Processes that Python forks beside a trainer."""

import pytest
from harness.python_jobs import python

PROGRAM = """
import multiprocessing, sys, shardline
ids = [[5, 6, 7, 8]]
def make():
    return shardline.Trainer(sys.argv[1], seq_len=8, batch_size=4, threads=2)
def train_anew():
    try:
        with make() as trainer:
            return trainer.step(ids, lr=0.01).loss
    except shardline.StateError as error:
        return str(error)
with make() as trainer, make() as twin:
    first = trainer.step(ids, lr=0.01)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.map(abs, [-1, -2]) == [1, 2]
        in_child = pool.apply_async(train_anew).get(120)
    assert in_child == first.loss if trainer.ranks == 1 else "forked from a rank" in in_child
    assert twin.step(ids, lr=0.01) == first
    assert twin.step(ids, lr=0.01) == trainer.step(ids, lr=0.01)
"""


@pytest.mark.parametrize("ranks", [1, 2])
def test_workers_run_and_can_train_unless_forked_from_a_rank(tiny_config, ranks):
    python("-c", PROGRAM, tiny_config, ranks=ranks)
