"""The job of chat_job.py in transformers and PEFT: one process, and packed rows without padding."""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

IGNORED = -100
Example = dict[str, list[int]]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "out"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    for name in ("seq-len", "batch-size", "steps", "ranks", "threads", "lora-rank"):
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--dropout", type=float, required=True)
    for name in ("model", "recompute", "device", "precision"):
        parser.add_argument(f"--{name}", required=True)
    return parser.parse_args()


def tokenize(tokenizer: Any, messages: list[dict[str, str]]) -> Example:
    """An assistant's turn is trained from after its header to its end token."""

    def ids_of(turns: list[dict[str, str]], **options: bool) -> list[int]:
        return list(tokenizer.apply_chat_template(turns, return_dict=False, **options))

    ids = ids_of(messages)
    labels = [IGNORED] * len(ids)
    for reply in range(1, len(messages), 2):
        begin = len(ids_of(messages[:reply], add_generation_prompt=True))
        end = ids.index(tokenizer.eos_token_id, begin) + 1
        labels[begin:end] = ids[begin:end]
    return {"input_ids": ids, "labels": labels}


def pack(examples: list[Example], length: int) -> list[list[Example]]:
    """The longest that is left goes into the first row with room."""
    rows: list[list[Example]] = [[] for _ in examples]
    for example in sorted(examples, key=lambda each: -len(each["labels"])):
        fits = (row for row in rows if sum(len(e["labels"]) for e in [*row, example]) <= length)
        next(fits).append(example)
    return [row for row in rows if row]


def build_model(arguments: argparse.Namespace) -> Any:
    """Under bf16 the frozen weights are bf16 too, as PEFT's users load them."""
    models: Any = transformers.AutoModelForCausalLM
    model = models.from_pretrained(
        arguments.model,
        dtype=torch.bfloat16 if arguments.precision == "bf16" else torch.float32,
        attention_dropout=arguments.dropout,
        use_cache=False,
    )
    if arguments.recompute != "none":
        model.gradient_checkpointing_enable({"use_reentrant": arguments.recompute == "reentrant"})
    rank = arguments.lora_rank
    lora = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear")
    return peft.get_peft_model(model, lora).to(arguments.device).train()


def main() -> None:
    arguments = parse_arguments()
    torch.set_num_threads(arguments.threads)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    chats = [json.loads(line)["messages"] for line in arguments.data.read_text().splitlines()]
    examples = [tokenize(tokenizer, chat) for chat in chats]
    flatten = transformers.DataCollatorWithFlattening()
    model = build_model(arguments)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, 2e-4, weight_decay=0.0, fused=True)
    lines = []
    for step in range(arguments.steps):
        batch = examples[step * arguments.batch_size :][: arguments.batch_size]
        targets = sum(label != IGNORED for example in batch for label in example["labels"])
        start, loss = time.perf_counter(), 0.0
        for row in pack(batch, arguments.seq_len):
            inputs = {name: value.to(arguments.device) for name, value in flatten(row).items()}
            with torch.autocast(arguments.device, torch.bfloat16, arguments.precision == "bf16"):
                term = model(**inputs, num_items_in_batch=targets).loss
            term.backward()
            loss += term.item()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seconds = time.perf_counter() - start
        record = {"step": step + 1, "loss": loss, "tokens": targets, "step_seconds": seconds}
        lines.append(json.dumps(record) + "\n")
    (arguments.out / "metrics.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main()
