"""Small runs of transformers' Trainer, and what they leave."""

import copy
import os
import warnings
from pathlib import Path

import huggingface_hub
import peft
import pytest
import torch
import torch.distributed as distributed
import transformers
from tokenizers import Regex, Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Split

from harness.tiny_models import VOCABULARY, tiny
from harness.torch_ranks import assert_close, preload, whole

preload("peft", "shardline.torch.transformers")

# SGD shows a gradient's scale, which Adam would hide.
ARGUMENTS = {
    "use_cpu": True,
    "bf16": False,
    "max_steps": 4,
    "per_device_train_batch_size": 2,
    "per_device_eval_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "optim": "sgd",
    "learning_rate": 0.1,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
    "dataloader_pin_memory": False,
}
TIMES = ("runtime", "second", "time")


def as_under_torchrun():
    rank, ranks = str(distributed.get_rank()), str(distributed.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=ranks, LOCAL_WORLD_SIZE=ranks)
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1")
    huggingface_hub.constants.HF_HUB_OFFLINE = True  # TRL would report its use
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")


def arguments(folder, kind=transformers.TrainingArguments, **changes):
    return kind(output_dir=str(folder), **copy.deepcopy(ARGUMENTS | changes))


def llama(**fields):
    return tiny("llama", **{"tie_word_embeddings": True, "num_hidden_layers": 2} | fields)


def lora_config(**fields):
    return peft.LoraConfig(r=3, target_modules="all-linear", task_type="CAUSAL_LM", **fields)


def lora():
    return peft.get_peft_model(llama(), lora_config())


def rows(count, seed=0):
    """They differ in how many targets they have, so a mean of means would show."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(3, VOCABULARY, (count, 9), generator=generator)
    hidden = torch.arange(9) < torch.randint(7, (count, 1), generator=generator)
    labels = ids.masked_fill(hidden, -100)
    return [
        {"input_ids": each, "labels": targets} for each, targets in zip(ids, labels, strict=True)
    ]


def tokenizer():
    """Its vocabulary entries are the ids, written out."""
    words = Tokenizer(WordLevel({str(each): each for each in range(VOCABULARY)}, unk_token="1"))
    words.pre_tokenizer = Split(Regex(r"\d\d?"), "removed", invert=True)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="0", eos_token="2", split_special_tokens=True
    )


def weights(model):
    return {name: whole(each.detach()).clone() for name, each in model.named_parameters()}


def logs(trainer):
    return [
        {name: value for name, value in entry.items() if not any(word in name for word in TIMES)}
        for entry in trainer.state.log_history
    ]


def assert_same_run(trainer, reference, tolerance=2e-5):
    """The default allows fp32 sums in another order, over a few steps."""
    assert len(logs(reference)) > reference.state.global_step > 1
    for found, wanted in zip(logs(trainer), logs(reference), strict=True):
        assert found == pytest.approx(wanted, rel=tolerance, abs=tolerance / 10)
    assert_close(weights(trainer.model), weights(reference.model), tolerance)


def checkpoint(folder, step):
    return str(Path(folder, f"checkpoint-{step}"))
