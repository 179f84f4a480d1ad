"""Shows FSDP1 freeing a unit's weights while a reentrant checkpoint still needs them.

The whole model is one unit, on two CPU ranks. The controls change either the kind of checkpoint or
the wrapper, and must give the gradient norm of an unsharded model.
"""

import math
import os
import sys
import tempfile
from typing import Any

import torch
import torch.distributed as distributed
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

RANKS, ROWS, POSITIONS = 2, 2, 8
VOCABULARY, WIDTH, HEADS, LAYERS = 64, 16, 2, 3
TOLERANCE = 1e-5  # fp32 sums in another order
SYMPTOM = "its data is not allocated yet"


class Gpt2(nn.Module):  # type: ignore[misc]
    def __init__(self, reentrant: bool) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.reentrant = reentrant
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(POSITIONS, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                WIDTH, HEADS, 4 * WIDTH, 0.0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(LAYERS)
        )
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        causal_mask = nn.Transformer.generate_square_subsequent_mask(POSITIONS)
        hidden = self.tokens(rows[:, :-1]) + self.positions(torch.arange(POSITIONS))
        for block in self.blocks:
            hidden = checkpoint(block, hidden, causal_mask, use_reentrant=self.reentrant)
        logits = functional.linear(self.norm(hidden), self.tokens.weight)
        return functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


def unsharded_norm(rows: torch.Tensor) -> float:
    model = Gpt2(reentrant=False)
    model(rows).backward()
    return float(nn.utils.clip_grad_norm_(model.parameters(), math.inf))


def fsdp1_norm(rows: torch.Tensor, reentrant: bool) -> float:
    model = FullyShardedDataParallel(
        Gpt2(reentrant),
        sharding_strategy=ShardingStrategy.SHARD_GRAD_OP,  # not resharded after the forward pass
        device_id=torch.device("cpu"),
    )
    model(rows).backward()
    return float(model.clip_grad_norm_(math.inf))


def fsdp2_norm(rows: torch.Tensor, reentrant: bool) -> float:
    model: Any = Gpt2(reentrant)
    fully_shard(model, mesh=init_device_mesh("cpu", (RANKS,)), reshard_after_forward=False)
    model(rows).backward()
    return float(nn.utils.clip_grad_norm_(model.parameters(), math.inf).full_tensor())


def run_rank(rank: int, folder: str) -> None:
    def say(text: str) -> None:
        if rank == 0:
            print(text, flush=True)

    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    torch.manual_seed(1)
    batch = torch.randint(VOCABULARY, (RANKS * ROWS, POSITIONS + 1))
    rows = batch.chunk(RANKS)[rank]

    expected = unsharded_norm(batch)
    controls = {
        "FSDP1, non-reentrant": fsdp1_norm(rows, reentrant=False),
        "FSDP2, reentrant": fsdp2_norm(rows, reentrant=True),
    }
    for name, norm in {"unsharded": expected, **controls}.items():
        say(f"{name}: gradient norm {norm:.6f}")

    try:
        outcome = f"gradient norm {fsdp1_norm(rows, reentrant=True):.6f}"
    except RuntimeError as error:
        outcome = str(error).splitlines()[0]
    say(f"FSDP1, reentrant: {outcome}")
    distributed.barrier()
    distributed.destroy_process_group()

    if not all(math.isclose(norm, expected, rel_tol=TOLERANCE) for norm in controls.values()):
        sys.exit("NOT reproduced: a control differs from the unsharded model")
    if SYMPTOM not in outcome:
        sys.exit("NOT reproduced: FSDP1 did not meet freed weights")


def main() -> None:
    print(f"Freed weights, on PyTorch {torch.__version__}", flush=True)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        try:
            torch.multiprocessing.start_processes(run_rank, (folder,), RANKS, start_method="fork")
        except torch.multiprocessing.ProcessExitedException as error:
            sys.exit(str(error))
    print("reproduced")


if __name__ == "__main__":
    main()
