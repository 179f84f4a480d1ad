"""TRL's trainers, sharded, against the same trainers with DistributedDataParallel."""

import random

import datasets
import trl
from harness.programs import ROOT
from harness.python_jobs import under_torchrun
from harness.torch_ranks import assert_close, assert_equal, on_ranks, preload
from harness.trainers import (
    ARGUMENTS,
    arguments,
    as_under_torchrun,
    assert_same_run,
    checkpoint,
    llama,
    lora,
    lora_config,
    tokenizer,
    weights,
)
from shardline.torch import shard
from shardline.torch.transformers import sharded
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM

preload(*(f"trl.trainer.{name}_trainer" for name in ("sft", "dpo", "grpo")))


def texts(*columns):
    chance = random.Random(0)

    def text():
        return "".join(f" {chance.randrange(3, 100)}" for _ in range(chance.randrange(2, 7)))

    return datasets.Dataset.from_list([{name: text() for name in columns} for _ in range(24)])


def train(kind, model, args, data, resume=None, **keywords):
    datasets.disable_progress_bars()
    trainer = kind(
        model=model,
        args=args,
        train_dataset=data,
        eval_dataset=data.select(range(4)),
        processing_class=tokenizer(),
        **keywords,
    )
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def is_sharded(model):
    return all(isinstance(each, DTensor) for each in model.parameters())


def compare(kind, config, folder, data, make, **changes):
    """`make` gives the model and the trainer's other keywords."""
    changes = {"max_steps": 3, "eval_strategy": "steps", "eval_steps": 3} | changes
    trainer, reference = (
        train(each, args=arguments(folder, config, **changes), data=data, **make())
        for each in (sharded(kind), kind)
    )
    assert is_sharded(trainer.model)
    assert_same_run(trainer, reference)
    return trainer, reference


def sft(folder):
    as_under_torchrun()
    data = texts("prompt", "completion")
    compare(trl.SFTTrainer, trl.SFTConfig, folder, data, lambda: {"model": llama()})
    compare(
        trl.SFTTrainer,
        trl.SFTConfig,
        folder,
        data,
        lambda: {"model": llama(), "peft_config": lora_config()},
        eval_strategy="no",
    )
    args = arguments(folder, trl.SFTConfig, max_steps=3)
    trainer = train(sharded(trl.SFTTrainer), shard(lora()), args, data)
    assert_same_run(trainer, train(trl.SFTTrainer, lora(), args, data))


def test_sft_trains_as_unsharded(tmp_path):
    on_ranks(2, sft, tmp_path)


def dpo(folder):
    as_under_torchrun()
    data = datasets.load_from_disk(folder / "pairs")  # so that the ranks share its cache
    for make, changes in [
        (
            lambda: {"model": llama(), "ref_model": llama(seed=1)},
            {"sync_ref_model": True, "ref_model_sync_steps": 2},
        ),
        (lambda: {"model": llama(), "peft_config": lora_config()}, {}),
        (lambda: {"model": lora()}, {}),  # which gets a second adapter, as the reference
    ]:
        trainer, _ = compare(trl.DPOTrainer, trl.DPOConfig, folder, data, make, **changes)
        assert trainer.ref_model is None or is_sharded(trainer.ref_model)

    args = arguments(folder, trl.DPOConfig, precompute_ref_log_probs=True)
    trainers = (
        train(sharded(trl.DPOTrainer), llama(), args, data),
        train(trl.DPOTrainer, llama(), arguments(folder, trl.DPOConfig), data, ref_model=llama()),
    )
    # The first margins are 0 but for rounding, and the accuracy counts their signs.
    for trainer in trainers:
        del trainer.state.log_history[0]["rewards/accuracies"]
    assert_same_run(*trainers)

    runs = []
    for resume in (None, checkpoint(folder, 2)):
        saving = {} if resume else {"save_strategy": "steps", "save_steps": 2}
        args = arguments(folder, trl.DPOConfig, optim="adamw_torch", **saving)
        runs.append(weights(train(sharded(trl.DPOTrainer), lora(), args, data, resume).model))
    assert_equal(*runs)


def test_dpo_trains_as_unsharded_with_any_kind_of_reference(tmp_path):
    texts("prompt", "chosen", "rejected").save_to_disk(tmp_path / "pairs")
    on_ranks(2, dpo, tmp_path)


def sum_of_ids(completion_ids, **_):
    return [sum(ids) / 100 for ids in completion_ids]


def grpo(folder):
    as_under_torchrun()
    # A fifth of the tokens end a reply, so that one rank often has to wait for the other.
    stops = {"generation_kwargs": {"eos_token_id": list(range(2, 22))}}
    trainer, _ = compare(
        trl.GRPOTrainer,
        trl.GRPOConfig,
        folder,
        texts("prompt"),
        lambda: {"model": str(folder / "model"), "reward_funcs": sum_of_ids},
        num_generations=2,
        max_completion_length=8,
        beta=0.1,
        eval_strategy="no",
        **stops,
    )
    assert is_sharded(trainer.ref_model)


def test_grpo_samples_and_trains_as_unsharded(tmp_path):
    llama().save_pretrained(tmp_path / "model")
    on_ranks(2, grpo, tmp_path)


def test_the_example_fine_tunes_under_torchrun(tmp_path):
    llama().save_pretrained(tmp_path / "model")
    tokenizer().save_pretrained(tmp_path / "model")
    data = texts("prompt", "completion")
    data.to_json(tmp_path / "rows.jsonl")
    options = ARGUMENTS | {"model": tmp_path / "model", "data": tmp_path / "rows.jsonl"}
    options |= {"output_dir": tmp_path / "run"}
    words = [ROOT / "examples/pytorch/fine_tune.py", *(f"--{k}={v}" for k, v in options.items())]
    under_torchrun(2, *words, env={"HF_HUB_OFFLINE": 1, "HF_HOME": tmp_path / "home"}, timeout=600)
    tuned = AutoModelForCausalLM.from_pretrained(tmp_path / "run")
    assert_close(weights(tuned), on_ranks(2, unsharded_sft, tmp_path, data)[0], 2e-5)


def unsharded_sft(folder, data):
    as_under_torchrun()
    return weights(train(trl.SFTTrainer, llama(), arguments(folder, trl.SFTConfig), data).model)
