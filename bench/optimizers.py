"""The tokens and the time that Muon needs to reach AdamW's final eval loss, on a small Llama.

    ./run --version && python bench/optimizers.py --data TEXT --folder FOLDER

The text needs about 11 MB. Every run has a whole schedule of its own, so a shorter run is not a
reading off a longer one's curve. AdamW's learning rate is swept at the full length, and Muon's at
half of it. Finished runs stay in the folder, so a second call only times the steps again.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from turns import BUILD

VOCABULARY = 2048
MODEL = {
    "model_type": "llama",
    "num_hidden_layers": 4,
    "hidden_size": 128,
    "intermediate_size": 352,
    "num_attention_heads": 2,
    "max_position_embeddings": 128,
    "vocab_size": VOCABULARY,
    "tie_word_embeddings": True,
}
ROWS, LENGTH = 32, 128
STEP_TOKENS = ROWS * LENGTH
STEPS, EVAL_STEPS = 730, 24
FIRST_LR = {"adamw": 8e-3, "muon": 8e-3}  # a sweep goes on from here by factors of 2
TIMED_TURNS, TIMED_STEPS = 5, 20


def prepare(text: Path, folder: Path) -> None:
    """Trains the tokenizer, and deals blocks of the text at random to training and evaluation."""
    import numpy as np
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers

    lines = text.read_text(errors="replace").splitlines(keepends=True)
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer: Any = trainers.BpeTrainer
    tokenizer.train_from_iterator(
        lines, trainer(vocab_size=VOCABULARY, initial_alphabet=alphabet, show_progress=False)
    )
    ids = np.array([i for line in lines for i in tokenizer.encode(line).ids], np.uint16)
    blocks = ids[: len(ids) // STEP_TOKENS * STEP_TOKENS].reshape(-1, STEP_TOKENS)
    if len(blocks) <= STEPS + EVAL_STEPS:
        sys.exit(f"{text} has {len(ids):,} tokens; give {(STEPS + EVAL_STEPS + 1) * STEP_TOKENS:,}")
    np.random.default_rng(0).shuffle(blocks)
    np.save(folder / "eval.npy", blocks[:EVAL_STEPS].flatten())
    np.save(folder / "train.npy", blocks[EVAL_STEPS:].flatten())
    (folder / "config.json").write_text(json.dumps(MODEL))


class Runs:
    def __init__(self, folder: Path, precision: str) -> None:
        self.folder, self.precision = folder, precision

    def train(self, out: Path, optimizer: str, lr: float, steps: int, *more: str) -> list[Any]:
        command = [str(BUILD / "shardline"), "train", f"--out={out}", *more]
        command += [f"--model={self.folder / 'config.json'}", f"--data={self.folder / 'train.npy'}"]
        command += [f"--optimizer={optimizer}", f"--lr={lr}", f"--steps={steps}"]
        command += [f"--batch-size={ROWS}", f"--seq-len={LENGTH}", f"--precision={self.precision}"]
        command += ["--schedule=linear", "--warmup-steps=0.1", "--beta2=0.95", "--weight-decay=0.1"]
        command += ["--ranks=1", "--threads=1", "--device=cpu", "--save-every=0"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]

    def eval_loss(self, optimizer: str, lr: float, steps: int) -> float:
        out = self.folder / f"{optimizer}-{self.precision}-lr-{lr:g}-steps-{steps}"
        if not (out / "model").exists():
            shutil.rmtree(out, ignore_errors=True)
            self.train(out, optimizer, lr, steps, f"--eval-data={self.folder / 'eval.npy'}")
        last = json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])
        return float(last["eval_loss"])

    def step_seconds(self) -> dict[str, float]:
        """The optimizers take turns, as a machine's speed drifts."""
        seconds: dict[str, list[float]] = {optimizer: [] for optimizer in FIRST_LR}
        for optimizer, lr in [*FIRST_LR.items()] * TIMED_TURNS:
            with tempfile.TemporaryDirectory(dir=self.folder) as out:
                records = self.train(Path(out), optimizer, lr, TIMED_STEPS)
            seconds[optimizer] += [record["step_seconds"] for record in records[1:]]
        return {optimizer: statistics.median(all_) for optimizer, all_ in seconds.items()}


def show(optimizer: str, lr: float, steps: int, loss: float) -> None:
    print(f"| {optimizer} | {lr:g} | {steps * STEP_TOKENS / 1e6:.2f}M | {loss:.4f} |", flush=True)


def sweep(runs: Runs, optimizer: str, steps: int) -> float:
    """Gives a learning rate that is better than both its half and its double."""
    losses: dict[float, float] = {}
    best = FIRST_LR[optimizer]
    while untried := [lr for lr in (best, best / 2, best * 2) if lr not in losses]:
        losses[untried[0]] = runs.eval_loss(optimizer, untried[0], steps)
        best = min(losses, key=lambda lr: losses[lr])
    for lr, loss in sorted(losses.items()):
        show(optimizer, lr, steps, loss)
    return best


def shortest_run(reaches: Callable[[int], bool]) -> int | None:
    """The fewest steps that do, in tenths of AdamW's; None if all of those do not."""
    lengths = [STEPS * tenths // 10 for tenths in range(1, 11)]
    shorter, longer = lengths[:4], lengths[5:]
    steps = lengths[4]
    if not reaches(steps):
        return next(filter(reaches, longer), None)
    while shorter and reaches(shorter[-1]):
        steps = shorter.pop()
    return steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a text file")
    parser.add_argument("--folder", type=Path, required=True, help="keeps the tokens and the runs")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    arguments = parser.parse_args()
    if not (arguments.folder / "config.json").exists():
        arguments.folder.mkdir(parents=True, exist_ok=True)
        prepare(arguments.data, arguments.folder)
    runs = Runs(arguments.folder, arguments.precision)
    print("| Optimizer | Learning rate | Tokens | Eval loss |\n" + "|---" * 4 + "|")
    goal = runs.eval_loss("adamw", sweep(runs, "adamw", STEPS), STEPS)
    lr = sweep(runs, "muon", STEPS // 2)

    def reaches(steps: int) -> bool:
        loss = runs.eval_loss("muon", lr, steps)
        if steps != STEPS // 2:
            show("muon", lr, steps, loss)
        return loss <= goal

    needed = shortest_run(reaches)
    if needed is None:
        sys.exit(f"Muon does not reach AdamW's eval loss of {goal:.4f} in as many tokens")
    seconds = runs.step_seconds()
    print(f"\n| To an eval loss of {goal:.4f} | Tokens | A step | Time |\n" + "|---" * 4 + "|")
    for optimizer, steps in {"adamw": STEPS, "muon": needed}.items():
        tokens, step = steps * STEP_TOKENS / 1e6, seconds[optimizer]
        print(f"| {optimizer} | {tokens:.2f}M | {step * 1e3:.0f} ms | {steps * step:.0f} s |")


if __name__ == "__main__":
    main()
