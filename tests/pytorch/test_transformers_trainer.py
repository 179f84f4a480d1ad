"""`sharded(Trainer)` against the same Trainer with DistributedDataParallel."""

import os

import peft
import pytest
import torch
import torch.distributed as distributed
from harness.tiny_models import tiny
from harness.torch_ranks import assert_close, assert_equal, on_ranks
from harness.trainers import (
    arguments,
    as_under_torchrun,
    assert_same_run,
    checkpoint,
    llama,
    logs,
    lora,
    rows,
    weights,
)
from shardline import InputError, RunError
from shardline.torch import shard
from shardline.torch.transformers import sharded
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback

ADAM = {"optim": "adamw_torch_fused", "learning_rate": 0.01, "weight_decay": 0.1}
SAVING = {"save_strategy": "steps", "save_steps": 2}


def run(kind, model, folder, resume=None, callbacks=None, **changes):
    args = arguments(folder, **changes)
    trainer = kind(model, args, None, rows(28), rows(7, seed=1), callbacks=callbacks)
    trainer.train(resume_from_checkpoint=resume)
    return trainer


class Samples(TrainerCallback):
    """Runs the model on rank 0 alone, and looks for whole gradients between micro-batches."""

    def __init__(self):
        self.replies, self.reduced = [], set()

    def on_evaluate(self, args, state, control, model, **_):
        if state.is_world_process_zero:
            reply = model.generate(torch.tensor([[5, 6]]), max_new_tokens=3, do_sample=False)
            self.replies.append(reply.tolist())

    def on_substep_end(self, args, state, control, model, **_):
        gradient = next(model.parameters()).grad
        self.reduced.add(bool(getattr(gradient, "_local_tensor", gradient).any()))


def train_as_unsharded(folder):
    as_under_torchrun()
    unsynced = {"gradient_accumulation_kwargs": {"sync_each_batch": False}}
    reentrant = {"gradient_checkpointing_kwargs": {"use_reentrant": True}}
    for keywords, changes, reduced in [
        ({}, {"max_grad_norm": 0.3}, True),
        ({}, {"max_grad_norm": 0, "gradient_checkpointing": True} | reentrant, True),
        ({"recompute": True}, {"accelerator_config": unsynced}, False),
        ({"sharding": "optimizer"}, {"average_tokens_across_devices": False}, False),
    ]:
        changes |= {"eval_strategy": "steps", "eval_steps": 2}
        samples, expected = Samples(), Samples()
        trainer = run(sharded(Trainer, **keywords), llama(), folder, None, [samples], **changes)
        reference = run(Trainer, llama(), folder, None, [expected], **changes)
        assert all(isinstance(each, DTensor) for each in trainer.model.parameters())
        assert min(entry.get("grad_norm", 1) for entry in logs(reference)) > 0.3
        assert_same_run(trainer, reference)
        assert samples.replies == expected.replies and samples.reduced == {reduced}
    found, wanted = (each.predict(rows(5)).predictions for each in (trainer, reference))
    assert found == pytest.approx(wanted, abs=1e-5)

    reference = run(Trainer, llama(), folder)
    assert_same_run(run(sharded(Trainer), shard(llama()), folder), reference)
    made = [llama(), llama()]  # making one would seed the order of the rows
    trainer = sharded(Trainer)(
        None, arguments(folder), None, rows(28), model_init=lambda: made.pop()
    )
    trainer.train()
    assert_close(weights(trainer.model), weights(reference.model), 2e-5)


def test_losses_norms_and_weights_are_those_of_the_unsharded_trainer(tmp_path):
    on_ranks(2, train_as_unsharded, tmp_path)


def train_in_bf16(folder):
    as_under_torchrun()
    reference = run(Trainer, llama(), folder, bf16=True)
    start = weights(llama())
    expected = {name: each - start[name] for name, each in weights(reference.model).items()}
    for keywords, dtype in [({}, torch.bfloat16), ({"precision": None}, torch.float32)]:
        model, seen = llama(), set()
        model.lm_head.register_forward_pre_hook(lambda head, _, s=seen: s.add(head.weight.dtype))
        run(sharded(Trainer, **keywords), model, folder, bf16=True)
        assert seen == {dtype} and model.dtype == torch.float32
        moved = {name: each - start[name] for name, each in weights(model).items()}
        assert_close(moved, expected, 2**-5)  # a few of bf16's roundings, of 2**-8 each


def test_bf16_gathers_in_bf16_and_steps_in_fp32(tmp_path):
    on_ranks(2, train_in_bf16, tmp_path)


def save_and_resume(folder):
    as_under_torchrun()
    # Mixtral's weights have other names in its files.
    makers = {"mixtral": lambda: tiny("mixtral", attention_dropout=0.1), "lora": lora, "": llama}
    for name, make in makers.items():
        place = folder / name
        unbroken = run(sharded(Trainer), make(), place, **ADAM, **SAVING)
        expected = weights(unbroken.model)
        resumed = run(sharded(Trainer), make(), folder / "again", checkpoint(place, 2), **ADAM)
        assert_equal(weights(resumed.model), expected)
        unbroken.save_model(place / "last")
        for saved in (place / "last", checkpoint(place, 4)):
            if name == "lora":
                loaded = peft.PeftModel.from_pretrained(llama(), saved)
            else:
                loaded = AutoModelForCausalLM.from_pretrained(saved)
            assert_equal(weights(loaded), expected)
    return expected


def resume_elsewhere(folder, kind):
    as_under_torchrun()
    kind = sharded(Trainer) if kind == "sharded" else Trainer
    batch = {"per_device_train_batch_size": 4 // distributed.get_world_size()}
    trainer = run(kind, llama(seed=1), folder / "again", checkpoint(folder, 2), **ADAM | batch)
    return weights(trainer.model)


def test_a_run_resumes_to_the_same_weights_on_any_number_of_ranks_and_unsharded(tmp_path):
    expected = on_ranks(2, save_and_resume, tmp_path)[0]
    # Adam divides by the gradient's size, which magnifies the rounding of the smallest.
    assert_close(on_ranks(4, resume_elsewhere, tmp_path, "sharded")[0], expected, 2e-4)
    assert_close(on_ranks(1, resume_elsewhere, tmp_path, "plain")[0], expected, 2e-4)


def load_the_best(folder):
    as_under_torchrun()
    best = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 2}
    best |= {"metric_for_best_model": "step", "greater_is_better": False, "save_total_limit": 1}

    class Stepping(Trainer):
        def evaluate(self, *args, **kwargs):
            return super().evaluate(*args, **kwargs) | {"eval_step": self.state.global_step}

    for make in (llama, lora):
        constant = {"lr_scheduler_type": "constant"}
        place = folder / make.__name__
        trainer = run(sharded(Stepping), make(), place, **SAVING, **best, **constant)
        assert trainer.state.best_model_checkpoint == checkpoint(place, 2)
        shorter = run(sharded(Trainer), make(), folder, max_steps=2, **constant)
        assert_equal(weights(trainer.model), weights(shorter.model))


def test_the_best_checkpoint_is_loaded_at_the_end(tmp_path):
    on_ranks(2, load_the_best, tmp_path)


def refuse(folder):
    as_under_torchrun()
    for name, value in [
        ("fsdp", True),
        ("deepspeed", "config.json"),
        ("auto_find_batch_size", True),
        ("save_on_each_node", True),
        ("torch_compile", True),
    ]:
        args = arguments(folder)
        setattr(args, name, value)
        with pytest.raises(InputError, match=f"cannot take {name}"):
            sharded(Trainer)(llama(), args)
    with pytest.raises(InputError, match="optim=adafactor"):
        run(sharded(Trainer), llama(), folder, optim="adafactor")
    with pytest.raises(InputError, match="but not recompile"):
        sharded(Trainer, recompile=True)
    with pytest.raises(InputError, match="give recompute to shard"):
        run(sharded(Trainer, recompute=True), shard(llama()), folder)

    trainer = run(sharded(Trainer), llama(), folder, **SAVING)
    with pytest.raises(InputError, match="another model's"):
        run(sharded(Trainer), tiny("gpt2"), folder, checkpoint(folder, 2))
    with pytest.raises(OSError if distributed.get_rank() == 0 else RunError, match="directory"):
        trainer.save_model(os.path.join(checkpoint(folder, 2), "config.json", "folder"))

    with pytest.raises(InputError, match=r"DistributedDataParallel.*sharded\(Trainer\)"):
        run(Trainer, shard(llama()), folder)
    with pytest.raises(InputError, match="sees 1 of the 2 ranks.*use_cpu=True"):
        run(sharded(Trainer), llama(), folder, use_cpu=False)
    with pytest.raises(InputError, match=r"sees 1 of the 2 ranks.*sharded\(Trainer\)"):
        run(Trainer, shard(llama()), folder, use_cpu=False)


def test_what_cannot_work_is_refused_by_name(tmp_path):
    on_ranks(2, refuse, tmp_path)
