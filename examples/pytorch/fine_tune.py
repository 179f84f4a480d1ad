"""Fine-tunes a causal model with TRL's SFTTrainer, sharded over the ranks.

    torchrun --nproc-per-node 2 fine_tune.py --model HuggingFaceTB/SmolLM2-135M-Instruct \
        --data chats.jsonl --output_dir run

It takes all of SFTConfig's options. Without GPUs, add --use_cpu --bf16 false.
"""

import torch
from datasets import Dataset
from peft import LoraConfig
from shardline.torch.transformers import sharded
from transformers import AutoModelForCausalLM, AutoTokenizer, HfArgumentParser
from trl import SFTConfig, SFTTrainer


def main() -> None:
    parser = HfArgumentParser(SFTConfig)
    parser.add_argument("--model", required=True, help="a folder, or a name on the Hub")
    parser.add_argument("--data", required=True, help="rows of text, messages or completions")
    parser.add_argument("--lora_rank", type=int, help="train adapters, and not the whole model")
    args, options = parser.parse_args_into_dataclasses()

    adapters = None
    if options.lora_rank:
        adapters = LoraConfig(
            r=options.lora_rank, target_modules="all-linear", task_type="CAUSAL_LM"
        )
    trainer = sharded(SFTTrainer)(
        model=AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32),
        args=args,
        train_dataset=Dataset.from_json(options.data),
        processing_class=AutoTokenizer.from_pretrained(options.model),
        peft_config=adapters,
    )
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    trainer.save_model()  # on all ranks
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
