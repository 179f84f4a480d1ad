"""One rank of throughput.py: a transformers model under FSDP2, shardline.torch or neither."""

import argparse
import json
import os
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as distributed
import transformers
from chunked_loss import use_chunked_loss
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

DROPOUT_FIELDS = ("embd_pdrop", "attn_pdrop", "resid_pdrop", "attention_dropout", "hidden_dropout")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "out"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    for name in ("seq-len", "batch-size", "steps", "ranks", "rank", "threads", "lora-rank"):
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--dropout", type=float, required=True)
    for name in ("recompute", "device", "precision"):
        parser.add_argument(f"--{name}", required=True)
    parser.add_argument("--compile", action="store_true", help="each block, and the loss")
    parser.add_argument("--chunked-loss", action="store_true", help="never hold all the logits")
    parser.add_argument("--experts", help="transformers' experts_implementation")
    parser.add_argument("--sharder", choices=["fsdp2", "shardline", "none"], required=True)
    return parser.parse_args()


def build_model(arguments: argparse.Namespace) -> Any:
    config = transformers.AutoConfig.from_pretrained(arguments.model, use_cache=False)
    config.update({name: arguments.dropout for name in DROPOUT_FIELDS if hasattr(config, name)})
    models: Any = transformers.AutoModelForCausalLM
    with torch.device(arguments.device):
        model = models.from_config(config, dtype=torch.float32, attn_implementation="sdpa")
    if arguments.experts:
        model.set_experts_implementation(arguments.experts)
    if arguments.recompute != "none":
        model.gradient_checkpointing_enable({"use_reentrant": arguments.recompute == "reentrant"})
    if arguments.lora_rank:
        import peft

        layers = ["c_attn"] if config.model_type == "gpt2" else ["q_proj", "v_proj"]
        lora = peft.LoraConfig(r=arguments.lora_rank, target_modules=layers)
        peft.inject_adapter_in_model(lora, model)
    return model.train()


def shard(model: Any, arguments: argparse.Namespace) -> None:
    blocks = model.transformer.h if model.config.model_type == "gpt2" else model.base_model.layers
    if arguments.compile:
        for block in blocks:
            block.compile()
        model.loss_function = torch.compile(model.loss_function)
    if arguments.sharder == "shardline":
        import shardline.torch

        shardline.torch.shard(model, precision=arguments.precision)
        return
    sharding = {"mesh": init_device_mesh(arguments.device, (arguments.ranks,))}
    if arguments.precision == "bf16":
        sharding["mp_policy"] = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
    for module in (*blocks, model):
        fully_shard(module, **sharding)


def train(model: Any, arguments: argparse.Namespace) -> list[dict[str, float]]:
    on_gpu = arguments.device == "cuda"
    optimizer = torch.optim.AdamW(model.parameters(), 6e-4, weight_decay=0.0, fused=on_gpu or None)
    shape = (arguments.batch_size // arguments.ranks, arguments.seq_len)
    tokens = arguments.batch_size * arguments.seq_len
    autocasts = arguments.sharder == "none" and arguments.precision == "bf16"
    records = []
    for step in range(1, arguments.steps + 1):
        rows = torch.randint(model.config.vocab_size, shape, device=arguments.device)
        start = time.perf_counter()
        with torch.autocast(arguments.device, torch.bfloat16, autocasts):
            loss = model(rows, labels=rows).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if on_gpu:
            torch.cuda.synchronize()
        else:
            distributed.barrier()
        seconds = time.perf_counter() - start
        records.append(
            {"step": step, "tokens": tokens, "step_seconds": seconds, "loss": loss.item()}
        )
    return records


def main() -> None:
    arguments = parse_arguments()
    torch.set_num_threads(arguments.threads)
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    backend = "nccl" if arguments.device == "cuda" else "gloo"
    if arguments.device == "cuda":
        torch.cuda.set_device(arguments.rank)
    meeting_place = (arguments.out / "rendezvous").as_uri()
    distributed.init_process_group(
        backend, init_method=meeting_place, world_size=arguments.ranks, rank=arguments.rank
    )
    torch.manual_seed(arguments.rank)
    model = build_model(arguments)
    if arguments.chunked_loss:
        use_chunked_loss(model, arguments.compile)
    if arguments.sharder != "none":
        shard(model, arguments)
    records = train(model, arguments)
    if arguments.rank == 0:
        lines = [json.dumps(record) + "\n" for record in records]
        (arguments.out / "metrics.jsonl").write_text("".join(lines))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
