"""Shards a module as FSDP1 does: unit by unit from the inside out, so it need never be whole."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp._common_utils import _override_module_mixed_precision
from torch.distributed.fsdp.wrap import _Policy
from torch.nn.modules.batchnorm import _BatchNorm

from shardline._errors import InputError
from shardline.torch._fsdp_keywords import Keywords, refuse
from shardline.torch._modules import is_sharded, own_tensors
from shardline.torch._ranks import start_distributed
from shardline.torch._sharding import choose_device, shard_units

ONLY_FOR_THE_ROOT = (
    "auto_wrap_policy",
    "compute_device",
    "device_id",
    "ignored_modules",
    "ignored_states",
)


def inside_out(module: nn.Module, seen: set[nn.Module]) -> Iterator[nn.Module]:
    seen.add(module)
    for child in module.children():
        if child not in seen:
            yield from inside_out(child, seen)
    yield module


class Wrapping:
    """One call of FullyShardedDataParallel."""

    def __init__(self, root: nn.Module, keywords: Keywords) -> None:
        self.root, self.keywords = root, keywords
        states = [*(keywords.ignored_modules or ()), *(keywords.ignored_states or ())]
        if not all(isinstance(each, nn.Module | nn.Parameter) for each in states):
            raise InputError("ignored_modules and ignored_states take modules and parameters")
        self.ignored_modules = {m for s in states if isinstance(s, nn.Module) for m in s.modules()}
        self.ignored = {each for each in states if isinstance(each, Tensor)}
        self.ignored |= {each for m in self.ignored_modules for _, each in own_tensors(m)}
        self.left_alone = self.ignored_modules | set(filter(is_sharded, root.modules()))

        given = keywords.compute_device if keywords.device_id is None else keywords.device_id
        self.device = choose_device(root, given, True)  # FSDP1 and FairScale prefer a GPU

    def run(self) -> dict[nn.Module, Keywords]:
        """Returns the modules that head a unit."""
        heads = self.choose_heads()
        start_distributed(self.device)
        plans = []  # every keyword is checked before the model is changed
        for head in inside_out(self.root, set()):
            if head in heads:
                group, shard_group = heads[head].ranks()
                plans.append((head, heads[head].settings(shard_group), group))
        for head, settings, group in plans:
            precision = heads[head].precision()
            modules = self.modules_of(head)
            made = self.materialize(modules, heads[head].param_init_fn)
            shard_units(head, (), settings, self.device, group, self.ignored)
            for old in made:  # a later unit may be tied to it
                old._replaced_by = getattr(made[old], "_replaced_by", None)
            del made
            if precision.buffer_dtype:
                for module in modules:
                    self.convert_buffers(module, precision.buffer_dtype)
        return heads

    def choose_heads(self) -> dict[nn.Module, Keywords]:
        keywords, policy = self.keywords, self.keywords.auto_wrap_policy
        chosen: dict[nn.Module, dict[str, Any]] = {}
        if isinstance(policy, _Policy):
            chosen = policy._run_policy(self.root, self.left_alone, {})
        elif callable(policy):
            self.ask(policy, self.root, chosen)
        elif policy is not None:
            raise InputError(f"auto_wrap_policy must be a function or a policy, not {policy!r}")
        for name in ONLY_FOR_THE_ROOT:
            if any(changes.get(name) is not None for changes in chosen.values()):
                refuse(f"{name} from a CustomPolicy", "give it for the whole module")
        heads = {module: keywords.updated(changes) for module, changes in chosen.items()}

        if policy is not None and keywords.precision().param_dtype:
            exempt = tuple(keywords.precision()._module_classes_to_ignore)
            for module in self.modules_of(self.root):
                if isinstance(module, exempt):
                    changes: Any = dict.fromkeys(
                        ("mixed_precision", "compute_dtype", "buffer_dtype")
                    )
                    heads[module] = replace(heads.get(module, keywords), **changes)
            _override_module_mixed_precision(self.root, exempt)  # converts their inputs and outputs
        return heads | {self.root: keywords}

    def ask(self, policy: Any, module: nn.Module, chosen: dict[nn.Module, dict[str, Any]]) -> int:
        """Returns how many of the module's parameters are in chosen units."""
        size = sum(each.numel() for each in module.parameters() if each not in self.ignored)
        if module in self.left_alone:
            return int(size)
        if not policy(module=module, recurse=True, nonwrapped_numel=size):
            return 0
        inner = sum(self.ask(policy, child, chosen) for child in module.children())
        if module is not self.root and policy(
            module=module, recurse=False, nonwrapped_numel=size - inner
        ):
            chosen[module] = {}
            return int(size)
        return inner

    def modules_of(self, head: nn.Module) -> list[nn.Module]:
        """The head's modules that are not sharded yet, breadth first."""
        found = [] if head in self.ignored_modules else [head]
        seen = {head, *self.ignored_modules}
        for module in found:
            children = [m for m in module.children() if m not in seen and not is_sharded(m)]
            found += children
            seen.update(children)
        return found

    def materialize(self, modules: list[nn.Module], initialize: Any) -> dict[Tensor, Tensor]:
        """Returns what has replaced each meta tensor. Tied ones stay tied."""
        places = [(m, name, old) for m in modules for name, old in own_tensors(m) if old.is_meta]
        elsewhere = {old for *_, old in places if getattr(old, "_replaced_by", None)}
        if all(old in elsewhere or old in self.ignored for *_, old in places):
            return {}
        for module in modules:
            if initialize is not None:
                initialize(module)
            elif any(tensor.is_meta for _, tensor in own_tensors(module)):
                if not hasattr(module, "reset_parameters"):
                    raise InputError(
                        f"a {type(module).__name__} is on the meta device, and has no "
                        "reset_parameters; give param_init_fn"
                    )
                with torch.no_grad():
                    module.to_empty(device=self.device, recurse=False).reset_parameters()
        made: dict[Tensor, Tensor] = {}
        for module, name, old in places:
            new = old if old in elsewhere else made.setdefault(old, getattr(module, name))
            setattr(module, name, new)
        self.ignored |= {new for old, new in made.items() if old in self.ignored}
        return made

    def convert_buffers(self, module: nn.Module, dtype: torch.dtype) -> None:
        if isinstance(module, _BatchNorm):  # its weights are never converted
            return
        stored = {}
        for name, buffer in module.named_buffers(recurse=False):
            if buffer.is_floating_point() and buffer not in self.ignored:
                stored[name] = buffer.dtype
                buffer.data = buffer.to(dtype)
        if stored:
            module._register_state_dict_hook(partial(restore_dtypes, stored))


def restore_dtypes(
    dtypes: dict[str, torch.dtype], _: nn.Module, state: dict[str, Any], prefix: str, *__: Any
) -> None:
    for name, dtype in dtypes.items():
        if prefix + name in state:
            state[prefix + name] = state[prefix + name].to(dtype)
