"""The job of dpo_job.py in TRL's DPOTrainer, with its defaults but for the workload's options."""

import json
import time
from typing import Any

import datasets
import peft
import torch
import transformers
import trl
from peft_job import parse_arguments


class Clock(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self) -> None:
        self.began = 0.0
        self.seconds: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.began = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds.append(time.perf_counter() - self.began)


def main() -> None:
    arguments = parse_arguments()
    torch.set_num_threads(arguments.threads)
    library: Any = trl
    config = library.DPOConfig(
        output_dir=str(arguments.out),
        use_cpu=arguments.device == "cpu",
        bf16=arguments.precision == "bf16",
        gradient_checkpointing=arguments.recompute != "none",
        per_device_train_batch_size=arguments.batch_size,
        max_steps=arguments.steps,
        train_sampling_strategy="sequential",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    rank, clock = arguments.lora_rank, Clock()
    lora = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear") if rank else None
    rows = [json.loads(line) for line in arguments.data.read_text().splitlines()]
    trainer = library.DPOTrainer(
        arguments.model,
        args=config,
        train_dataset=datasets.Dataset.from_list(rows),
        peft_config=lora,
        callbacks=[clock],
    )
    trainer.train()
    with (arguments.out / "metrics.jsonl").open("w") as file:
        for log, seconds in zip(trainer.state.log_history, clock.seconds, strict=False):
            line = {"step": log["step"], "loss": log["loss"], "step_seconds": seconds}
            print(json.dumps(line | {"tokens": arguments.batch_size}), file=file)


if __name__ == "__main__":
    main()
