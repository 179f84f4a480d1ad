"""Trains a Llama-style model whose dropout, residual sum and norm are one op, and resumes it.

    torchrun --nproc-per-node 8 examples/pytorch/unowned_tensor.py --state state.pt

In the first block that op saves a view of its input, which PyTorch 2.0's non-reentrant checkpoint
lost track of. docs/failures.md tells more.
"""

import argparse
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as distributed
from shardline.torch import FullyShardedDataParallel as FSDP
from torch import Tensor, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    apply_activation_checkpointing,
    checkpoint_wrapper,
)
from torch.distributed.fsdp import (
    BackwardPrefetch,
    CPUOffload,
    FullOptimStateDictConfig,
    FullStateDictConfig,
    MixedPrecision,
    ShardingStrategy,
    StateDictType,
)
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.fsdp.wrap import transformer_auto_wrap_policy
from torch.nn import functional

DROPOUT, EPSILON = 0.0, 1e-5


def parse(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--state", type=Path, help="resumed from if it exists, and saved at the end")
    add("--offload", action="store_true", help="keep the shards on the CPU")
    add("--precision", choices=("bf16", "fp32"), default="bf16")
    add("--layers", type=int, default=32)  # the sizes of Llama 7B
    add("--width", type=int, default=4096)
    add("--heads", type=int, default=32)
    add("--vocabulary", type=int, default=32000)
    add("--rows", type=int, default=1, help="on each rank")
    add("--length", type=int, default=2048)
    add("--steps", type=int, default=10, help="in this run")
    return parser.parse_args(arguments)


class DropoutAddNorm(torch.autograd.Function):  # type: ignore[misc]
    """Gives rms_norm(sum) and sum, where sum = dropout(hidden) + residual.

    Like a fused kernel, it works on a matrix in fp32, and writes no sum that equals its input.
    """

    @staticmethod
    def forward(context: Any, hidden: Tensor, residual: Any, weight: Tensor, dropout: float) -> Any:
        total, mask = hidden.view(-1, len(weight)), None
        if dropout:
            mask = functional.dropout(torch.ones_like(total), dropout)
            total = total * mask
        if residual is not None:
            total = total + residual.view_as(total)
        scale = (total.float().square().mean(1, keepdim=True) + EPSILON).rsqrt()
        context.save_for_backward(total, weight, scale, mask)
        context.has_residual = residual is not None
        return (total * scale * weight).to(hidden.dtype).view_as(hidden), total.view_as(hidden)

    @staticmethod
    def backward(context: Any, d_output: Tensor, d_sum: Tensor) -> Any:
        total, weight, scale, mask = context.saved_tensors
        normal, d_output = total * scale, d_output.reshape_as(total).float()
        d_normal = d_output * weight
        d_total = scale * (d_normal - normal * (d_normal * normal).mean(1, keepdim=True))
        d_total = d_total.view_as(d_sum) + d_sum
        d_hidden = d_total if mask is None else d_total * mask.view_as(d_sum)
        return d_hidden, d_total if context.has_residual else None, (d_output * normal).sum(0), None


class Norm(nn.Module):  # type: ignore[misc]
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, hidden: Tensor, residual: Tensor | None) -> Any:
        return DropoutAddNorm.apply(hidden, residual, self.weight, DROPOUT * self.training)


def rotate(heads: Tensor) -> Tensor:
    """Rotary positions, for (rows, heads, length, head width)."""
    length, half = heads.shape[2], heads.shape[3] // 2
    frequencies = 10000 ** -(torch.arange(half, device=heads.device) / half)
    angles = torch.arange(length, device=heads.device)[:, None] * frequencies
    cos, sin, (first, second) = angles.cos(), angles.sin(), heads.chunk(2, -1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1).to(heads.dtype)


class Block(nn.Module):  # type: ignore[misc]
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        inner = -(-8 * width // (3 * 256)) * 256
        self.heads = heads
        self.norm1, self.norm2 = Norm(width), Norm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.gate_and_up = nn.Linear(width, 2 * inner, bias=False)
        self.down = nn.Linear(inner, width, bias=False)

    def attention(self, hidden: Tensor) -> Tensor:
        q, k, v = self.qkv(hidden).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))

    def mlp(self, hidden: Tensor) -> Tensor:
        gate, up = self.gate_and_up(hidden).chunk(2, -1)
        return self.down(functional.silu(gate) * up)

    def forward(self, hidden: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        hidden, residual = self.norm1(hidden, residual)
        hidden, residual = self.norm2(self.attention(hidden), residual)
        return self.mlp(hidden), residual


class LanguageModel(nn.Module):  # type: ignore[misc]
    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__()
        width = options.width
        self.embedding = nn.Embedding(options.vocabulary, width)
        self.blocks = nn.ModuleList(Block(width, options.heads) for _ in range(options.layers))
        self.norm = Norm(width)
        self.head = nn.Linear(width, options.vocabulary, bias=False)

    def forward(self, input_ids: Tensor) -> Tensor:
        hidden, residual = self.embedding(input_ids), None
        for block in self.blocks:
            hidden, residual = block(hidden, residual)
        return self.head(self.norm(hidden, residual)[0])


def next_token_loss(logits: Tensor, input_ids: Tensor) -> Tensor:
    targets = input_ids[:, 1:].flatten()
    return functional.cross_entropy(logits[:, :-1].flatten(0, 1).float(), targets)


def train(options: argparse.Namespace, device: torch.device) -> None:
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    dtype = torch.bfloat16 if options.precision == "bf16" else torch.float32
    torch.manual_seed(0)
    model = FSDP(
        LanguageModel(options),
        auto_wrap_policy=partial(transformer_auto_wrap_policy, transformer_layer_cls={Block}),
        mixed_precision=MixedPrecision(param_dtype=dtype, reduce_dtype=dtype, buffer_dtype=dtype),
        sharding_strategy=ShardingStrategy.FULL_SHARD,
        device_id=device,
        backward_prefetch=BackwardPrefetch.BACKWARD_PRE,
        cpu_offload=CPUOffload(offload_params=options.offload),
    )
    apply_activation_checkpointing(
        model,
        partial(checkpoint_wrapper, checkpoint_impl=CheckpointImpl.NO_REENTRANT),
        check_fn=lambda module: isinstance(module, Block),
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    scaler = ShardedGradScaler(device.type)

    step = 0
    if options.state and options.state.exists():
        state = torch.load(options.state, map_location="cpu", mmap=True)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(FSDP.optim_state_dict_to_load(model, optimizer, state["adam"]))
        scaler.load_state_dict(state["scaler"])
        step = state["step"]

    for _ in range(options.steps):
        step += 1
        torch.manual_seed(step * ranks + rank)
        input_ids = torch.randint(options.vocabulary, (options.rows, options.length), device=device)
        optimizer.zero_grad()
        loss = next_token_loss(model(input_ids), input_ids)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        if rank == 0:
            print(f"step {step}: loss {loss.item():.4f}", flush=True)

    if options.state:
        save(options.state, model, optimizer, {"scaler": scaler.state_dict(), "step": step})


def save(path: Path, model: nn.Module, optimizer: Any, rest: dict[str, Any]) -> None:
    configs = FullStateDictConfig(True, rank0_only=True), FullOptimStateDictConfig(rank0_only=True)
    with FSDP.state_dict_type(model, StateDictType.FULL_STATE_DICT, *configs):
        state = {"model": model.state_dict(), "adam": FSDP.optim_state_dict(model, optimizer)}
    if distributed.get_rank() == 0:
        unfinished = path.with_name(path.name + ".partial")
        torch.save(state | rest, unfinished)
        unfinished.replace(path)
    distributed.barrier()


def main() -> None:
    options, device = parse(), torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    distributed.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    train(options, device)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
