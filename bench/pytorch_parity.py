"""Trains a small Llama under shardline.torch and FSDP2, and compares both with unsharded PyTorch.

It uses the visible GPUs, or the CPU if there are none. The last line gives the largest gaps.
"""

import argparse
import copy
import os
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as distributed
import transformers
from shardline.torch import _ranks, full_state_dict, shard
from shardline.torch._links import GroupLink
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

STEPS, VOCABULARY = 3, 257
# Of the weights' change, relative to its norm. fp32 differs only in the order of its sums. In bf16,
# about 60 ops in a row each round at random, so the errors add up to 8 roundings' worth.
TOLERANCE = {"fp32": 1e-4, "bf16": 8 * 2**-8}
CASES: list[dict[str, Any]] = [
    {},
    {"recompute": "reentrant", "wrap": "root"},
    {"sharding": "gradients", "recompute": "selective"},
    {"sharding": "none", "offload": True},
    {"recompute": True, "offload": True},
    {"recompute": True, "precision": "bf16"},
    {"offload": True, "precision": "bf16", "reduce_precision": "bf16"},
]


def train(model: Any, ranks: range, device: torch.device) -> None:
    """On these ranks' rows, in two micro-batches a step."""
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    length = 256 if device.type == "cuda" else 8
    for step in range(STEPS):
        seeded = torch.Generator().manual_seed(step)
        shape = (2, distributed.get_world_size(), 2, length)
        for rows in torch.randint(VOCABULARY, shape, generator=seeded).to(device):
            own = rows[ranks.start : ranks.stop].flatten(0, 1)
            model(own, labels=own).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def under_fsdp2(model: Any, device: torch.device, run: Callable[[Any], None]) -> Any:
    mesh = init_device_mesh(device.type, (distributed.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    run(model)
    return {name: each.full_tensor() for name, each in model.state_dict().items()}


def run_rank(rank: int, ranks: int, folder: str) -> None:
    gpus = torch.cuda.device_count()
    device = torch.device("cuda", rank % gpus) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    torch.set_num_threads(1)
    backend = "nccl" if ranks <= gpus else "gloo"
    distributed.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=ranks)
    if ranks == 1:  # which would otherwise never call the backend
        vars(_ranks)["Alone"] = partial(GroupLink, distributed.group.WORLD)

    torch.manual_seed(0)
    width = 512 if gpus else 16
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY, num_hidden_layers=3, tie_word_embeddings=True, **sizes
    )
    start = transformers.LlamaForCausalLM(config).to(device)
    reference = copy.deepcopy(start)
    train(reference, range(ranks), device)

    def gap(state: Any) -> float:
        def flat(weights: Any) -> Any:
            return torch.cat([each.flatten().cpu().double() for each in weights.values()])

        expected = flat(reference.state_dict())
        return float((flat(state) - expected).norm() / (expected - flat(start.state_dict())).norm())

    run = partial(train, ranks=range(rank, rank + 1), device=device)
    gaps = dict.fromkeys(TOLERANCE, 0.0)
    # Not last: gloo's thread aborts the process if it frees FSDP2's tensors while Python exits.
    if backend == "nccl" or not gpus:  # FSDP2 needs a GPU for each rank
        gaps["FSDP2 in fp32"] = gap(under_fsdp2(copy.deepcopy(start), device, run))
    for keywords in CASES:
        model = shard(copy.deepcopy(start), **keywords)
        run(model)
        precision, found = keywords.get("precision", "fp32"), gap(full_state_dict(model))
        if not found <= TOLERANCE[precision]:
            raise SystemExit(f"with {keywords}, the weights' change is off by {found:.1e}")
        gaps[precision] = max(gaps[precision], found)
    distributed.destroy_process_group()
    if rank == 0:
        print("largest gaps:", ", ".join(f"{name} {each:.0e}" for name, each in gaps.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, required=True)
    ranks = parser.parse_args().ranks
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (ranks, folder), ranks)


if __name__ == "__main__":
    main()
