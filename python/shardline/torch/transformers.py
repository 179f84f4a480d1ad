"""Makes transformers' Trainer, or one of TRL's, train a sharded model.

trainer = sharded(SFTTrainer)(model=model, args=args, train_dataset=rows)
"""

import contextlib
import inspect
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils import _pytree as pytree
from transformers import PreTrainedModel, Trainer
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME
from transformers.utils import ADAPTER_CONFIG_NAME

from shardline._errors import InputError
from shardline.torch._control import barrier
from shardline.torch._guards import fit_state
from shardline.torch._modules import is_sharded, runtime_of, sharded_parts
from shardline.torch._shard import shard
from shardline.torch._state import slots_of
from shardline.torch._transformers_models import (
    on_first_rank,
    state_to_save,
    whole_on_first_rank,
)

__all__ = ["sharded"]

TrainerClass = TypeVar("TrainerClass", bound=type)

REFUSED = {
    "fsdp": "the model is sharded already",
    "deepspeed": "the model is sharded already",
    "parallelism_config": "all ranks take data of their own",
    "auto_find_batch_size": "one rank cannot start again without the others",
    "save_on_each_node": "rank 0 saves, into a folder that all hosts must see",
    "torch_compile": "call compile() on each of the model's blocks instead",
    "use_vllm": "vLLM would be sent shards for weights",
}
OPTIMIZERS = ("adamw_torch", "adamw_torch_fused", "adagrad", "rmsprop", "sgd")
# After these, one rank's callback may be running the model, as when it prints samples.
SERVED_EVENTS = ("train_begin", "step_end", "evaluate", "save", "epoch_end", "train_end")


def sharded(trainer_class: TrainerClass, **keywords: Any) -> TrainerClass:
    """A subclass that shards its model, and any reference model, with these keywords of `shard`.

    docs/transformers.md describes it.
    """
    if not (isinstance(trainer_class, type) and issubclass(trainer_class, Trainer)):
        raise InputError(f"sharded takes Trainer or a subclass of it, not {trainer_class!r}")
    known = inspect.signature(shard).parameters.keys() - {"model", "device", "process_group"}
    if unknown := sorted(keywords.keys() - known):
        raise InputError(f"sharded takes {', '.join(sorted(known))}, but not {unknown[0]}")
    bases = (trainer_class,) if issubclass(trainer_class, Sharded) else (Sharded, trainer_class)
    return cast(TrainerClass, type(trainer_class.__name__, bases, {"shard_keywords": keywords}))


def check_arguments(trainer: Any) -> None:
    args = trainer.args
    for name, reason in REFUSED.items():
        if getattr(args, name, None):
            raise InputError(f"a sharded trainer cannot take {name}: {reason}")
    if args.n_gpu > 1:
        raise InputError(f"this process has {args.n_gpu} GPUs; start one for each with torchrun")
    ranks = int(os.environ.get("WORLD_SIZE", args.world_size))
    if ranks != args.world_size:
        raise InputError(
            f"the trainer sees {args.world_size} of the {ranks} ranks; "
            "without GPUs, pass use_cpu=True"
        )


@contextlib.contextmanager
def saving_own_names(model: nn.Module) -> Iterator[None]:
    """A Trainer resumes by the model's names, but some models are saved under older ones."""
    if not isinstance(model, PreTrainedModel):
        yield
        return
    save = model.save_pretrained
    model.save_pretrained = partial(save, save_original_format=False)
    try:
        yield
    finally:
        model.save_pretrained = save


class Sharded(Trainer):  # type: ignore[misc]
    """Comes first among a trainer's bases. Its checkpoints are those of an unsharded trainer."""

    shard_keywords: dict[str, Any] = {}
    model: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._shard(self.model)  # last, since TRL's trainers add adapters and copy weights
        own_optimizer = self.optimizer or self.optimizer_cls_and_kwargs
        if not own_optimizer and self.args.optim not in OPTIMIZERS:
            raise InputError(
                f"optim={self.args.optim.value} cannot step shards; take {', '.join(OPTIMIZERS)}, "
                "or give optimizer_cls_and_kwargs an optimizer that takes DTensors"
            )
        for event in SERVED_EVENTS:
            call = getattr(self.callback_handler, f"on_{event}")
            setattr(self.callback_handler, f"on_{event}", partial(self._call_and_serve, call))

    def _shard(self, model: nn.Module) -> nn.Module:
        args = self.args
        if not is_sharded(model):
            # Under autocast alone, autograd would keep a whole copy of each weight.
            precision = "bf16" if args.bf16 else "fp16" if args.fp16 else None
            shard(model, device=args.device, **{"precision": precision, **self.shard_keywords})
            model._sharded_by_trainer = True
        elif self.shard_keywords and not hasattr(model, "_sharded_by_trainer"):
            raise InputError(
                f"the model is sharded already, so give {next(iter(self.shard_keywords))} to "
                "shard, and not to sharded"
            )
        if model._parameters.device.type != args.device.type:
            raise InputError(
                f"the model is sharded for {model._parameters.device}, but the trainer runs on "
                f"{args.device}; give shard device=args.device"
            )
        return model

    def _call_and_serve(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        control = call(*args, **kwargs)
        barrier(self.model)
        return control

    # Accelerate keeps the data, autocast and the loss scale, and leaves the model to us.

    def create_accelerator_and_postprocess(self) -> None:
        check_arguments(self)
        super().create_accelerator_and_postprocess()
        if self.is_fsdp_enabled or self.is_deepspeed_enabled:
            raise InputError("a sharded trainer cannot take Accelerate's FSDP or DeepSpeed config")
        accelerator = self.accelerator
        prepare, clip = accelerator.prepare_model, accelerator.clip_grad_norm_

        def prepare_model(model: nn.Module, *_: Any, **__: Any) -> Any:
            return prepare(self._shard(model), device_placement=False, evaluation_mode=True)

        def clip_grad_norm(*args: Any, **kwargs: Any) -> Any:
            norm = clip(*args, **kwargs)
            return norm.full_tensor() if isinstance(norm, DTensor) else norm

        accelerator.prepare_model, accelerator.clip_grad_norm_ = prepare_model, clip_grad_norm
        accumulation = self.args.accelerator_config.gradient_accumulation_kwargs or {}
        shards_gradients = self.shard_keywords.get("sharding") not in ("optimizer", "none")
        if accumulation.get("sync_each_batch", shards_gradients):  # no_sync keeps them whole
            accelerator.no_sync = lambda model: contextlib.nullcontext()

    def _move_model_to_device(self, *_: Any) -> None:
        """Does nothing, since `shard` moves only the shards to the device."""

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        self._shard(self.model)  # `model_init` makes a new one for each run
        return super().create_optimizer(*args, **kwargs)

    def _precompute_ref_logps(self, *args: Any, **kwargs: Any) -> Any:
        self._shard(self.model)  # TRL's trainers run it before they are fully made
        return super()._precompute_ref_logps(*args, **kwargs)

    # Saving and resuming.

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        state = state_to_save(self.model, self.model.state_dict())
        on_first_rank(self.model, partial(self._save, output_dir, state_dict=state))
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with saving_own_names(self.model):
            super()._save_checkpoint(*args, **kwargs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        gather = partial(whole_on_first_rank, runtime_of(self.model))
        state = pytree.tree_map(gather, self.optimizer.state_dict())

        def write() -> None:
            torch.save(state, Path(output_dir, OPTIMIZER_NAME))
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

        on_first_rank(self.model, write)

    def _load_from_checkpoint(self, checkpoint: str, *args: Any, **kwargs: Any) -> None:
        super()._load_from_checkpoint(checkpoint, *args, **kwargs)
        # Where there are other adapters, such as DPO's reference, the Trainer loads only those.
        adapters = getattr(self.model, "peft_config", {})
        if "default" in adapters and any(Path(checkpoint).glob(f"*/{ADAPTER_CONFIG_NAME}")):
            self.model.load_adapter(checkpoint, "default", is_trainable=True)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or not Path(checkpoint, OPTIMIZER_NAME).is_file():
            return  # as after save_only_model
        load = partial(torch.load, map_location="cpu", weights_only=True)
        saved = load(Path(checkpoint, OPTIMIZER_NAME), mmap=True)
        slots = {slot.parameter: slot for slot in slots_of(sharded_parts(self.model))}
        # If the saved groups differ from the optimizer's, load_state_dict refuses them.
        for group, theirs in zip(self.optimizer.param_groups, saved["param_groups"], strict=False):
            for parameter, index in zip(group["params"], theirs["params"], strict=False):
                state = saved["state"].get(index, {})
                if parameter in slots:
                    fit_state(slots[parameter], state)
                # Other tensors are copied, so that the file is no longer mapped.
                state |= {key: each.clone() for key, each in state.items() if type(each) is Tensor}
        self.optimizer.load_state_dict(saved)
        self.lr_scheduler.load_state_dict(load(Path(checkpoint, SCHEDULER_NAME)))

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        if load_result.unexpected_keys and load_result.missing_keys:
            raise InputError(
                f"the checkpoint has {load_result.unexpected_keys[0]}, which the model lacks; "
                "it is another model's, or was saved under older names"
            )
        super()._issue_warnings_after_load(load_result)
