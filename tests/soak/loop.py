"""examples/python/train.py's loop and its way of stopping, without PyTorch's seconds of start-up.

loop.py OUT STEPS SAVE_EVERY OPTIONS, where OPTIONS are the Trainer's, as JSON.
"""

import json
import os
import signal
import sys
from pathlib import Path

import numpy as np
import shardline

STOPPED = 75
out, steps, save_every = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
options = json.loads(sys.argv[4])
numbers = [int(number) for number in os.environ["SOAK_SIGNALS"].split()]
checkpoint = out / "checkpoint"
received = []


def on_stop_signals(handler):
    for number in numbers:
        signal.signal(number, handler)


def take_step(trainer):
    shape = trainer.ranks, options["batch_size"] // trainer.ranks, options["seq_len"]
    ids = np.random.default_rng(trainer.steps).integers(256, size=shape)[trainer.rank]
    step = trainer.step(ids, lr=1e-3 * (1 - trainer.steps / steps))
    if trainer.rank == 0:
        with (out / "metrics.jsonl").open("a") as metrics:
            print(json.dumps({"step": trainer.steps, **step._asdict()}), file=metrics)


on_stop_signals(lambda *_: os._exit(STOPPED))
os.write(sys.stderr.fileno(), b"listening\n")
out.mkdir(exist_ok=True)
with shardline.Trainer(**options) as trainer:
    if checkpoint.exists():
        trainer.resume(checkpoint)
    on_stop_signals(lambda number, _: received.append(number))
    stopped = False
    try:
        while trainer.steps < steps and not stopped:
            stopped = bool(received)
            if not stopped:
                take_step(trainer)
            if stopped or trainer.steps % save_every == 0:
                trainer.save(checkpoint)
    except shardline.StateError:  # only some ranks had the signal
        stopped = True
        trainer.save(checkpoint)
    if not stopped:
        trainer.save(checkpoint)
        trainer.export(out / "model")
on_stop_signals(signal.SIG_IGN)
sys.exit(STOPPED if stopped else 0)
