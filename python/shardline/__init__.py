"""Trains language models, sharded over processes, on batches that you supply.

with shardline.Trainer(model="gpt2", sharding="full") as trainer:
    for batch in loader:
        print(trainer.step(**batch).loss)
    trainer.export("tuned")
"""

from shardline._errors import Error, InputError, OutOfMemoryError, RunError, StateError
from shardline._generation import Reply
from shardline._options import plan
from shardline._trainer import Evaluation, Step, Trainer

__all__ = [
    "Error",
    "Evaluation",
    "InputError",
    "OutOfMemoryError",
    "Reply",
    "RunError",
    "StateError",
    "Step",
    "Trainer",
    "plan",
]
