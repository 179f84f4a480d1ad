"""Trains GPT-2 medium as one sharded unit, with every block under reentrant checkpoints.

    torchrun --nproc-per-node 8 examples/pytorch/freed_weights.py

With FairScale's or PyTorch's FullyShardedDataParallel, the last block's backward pass frees the
weights that the block before it is then recomputed from. docs/failures.md tells more.
"""

import argparse
import os
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as distributed
from shardline.torch import FullyShardedDataParallel, shard
from torch import Tensor, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers import GPT2Config, GPT2LMHeadModel

SHARDING_BELOW_STAGE_3 = ("none", "optimizer", "gradients")


def parse(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--stage", type=int, choices=range(4), default=3, help="of ZeRO; 0 is data parallelism")
    add("--precision", choices=("fp16", "fp32"), default="fp16")
    add("--layers", type=int, default=24)
    add("--width", type=int, default=1024)
    add("--heads", type=int, default=16)
    add("--vocabulary", type=int, default=50257)
    add("--rows", type=int, default=16, help="on each rank")
    add("--length", type=int, default=1024)
    add("--steps", type=int, default=10)
    return parser.parse_args(arguments)


class LanguageModel(nn.Module):  # type: ignore[misc]
    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__()
        config = GPT2Config(
            n_layer=options.layers,
            n_embd=options.width,
            n_head=options.heads,
            n_positions=options.length,
            vocab_size=options.vocabulary,
            bos_token_id=options.vocabulary - 1,
            eos_token_id=options.vocabulary - 1,
        )  # with dropout of 0.1, and a tied head
        self.model = GPT2LMHeadModel(config)

    def checkpoint_blocks(self) -> None:
        """transformers' own checkpoint, nested in another."""
        self.model.gradient_checkpointing_enable({"use_reentrant": True})
        blocks = self.model.transformer.h
        for index, block in enumerate(blocks):
            blocks[index] = checkpoint_wrapper(block, checkpoint_fn=reentrant_checkpoint)

    def forward(self, input_ids: Tensor, mask: Tensor) -> Tensor:
        return self.model(input_ids=input_ids, attention_mask=mask, use_cache=False).logits


def reentrant_checkpoint(block: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
    return checkpoint(lambda *inputs: block(*inputs, **kwargs), *args, use_reentrant=True)


class NextTokenLoss(nn.Module):  # type: ignore[misc]
    def forward(self, logits: Tensor, input_ids: Tensor) -> Tensor:
        return functional.cross_entropy(logits[:, :-1].flatten(0, 1), input_ids[:, 1:].flatten())


def train(options: argparse.Namespace, device: torch.device) -> None:
    rank, mixed = distributed.get_rank(), options.precision == "fp16"
    torch.manual_seed(0)
    model = LanguageModel(options).to(device)
    model.checkpoint_blocks()
    if options.stage == 3:
        model = FullyShardedDataParallel(
            model, mixed_precision=mixed, reshard_after_forward=False, disable_reshard_on_root=False
        )
    else:
        sharding = SHARDING_BELOW_STAGE_3[options.stage]
        model = shard(model, wrap="root", sharding=sharding, precision=options.precision)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    criterion = NextTokenLoss()

    torch.manual_seed(1 + rank)
    model.train()
    for step in range(1, options.steps + 1):
        input_ids = torch.randint(options.vocabulary, (options.rows, options.length), device=device)
        mask = torch.ones_like(input_ids)
        optimizer.zero_grad()
        model.zero_grad(set_to_none=True)
        with torch.autocast(device.type, torch.float16, enabled=mixed):
            loss = criterion(model(input_ids, mask), input_ids)
        loss.backward()
        optimizer.step()
        if rank == 0:
            print(f"step {step}: loss {loss.item():.4f}", flush=True)


def main() -> None:
    options, device = parse(), torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(options, device)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
