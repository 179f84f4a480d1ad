"""`FullyShardedDataParallel`: `shard` behind the interface of PyTorch's FSDP1 and of FairScale."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed.fsdp as theirs
from torch import Tensor, nn
from torch._dynamo.eval_frame import skip_code
from torch.distributed.fsdp import StateDictSettings, StateDictType
from torch.distributed.tensor import DTensor

from shardline._errors import InputError
from shardline.torch._control import barrier, no_sync
from shardline.torch._fsdp_keywords import Keywords, refuse
from shardline.torch._fsdp_optimizer import (
    by_name,
    clip_gradients,
    cut_optimizer_state,
    gather_optimizer_state,
    groups_of,
)
from shardline.torch._fsdp_units import Wrapping
from shardline.torch._links import CPU
from shardline.torch._modules import Parameters, is_sharded, sharded_parts
from shardline.torch._shard import choice
from shardline.torch._state import gather_state, gathered_parts

FULL, LOCAL = StateDictType.FULL_STATE_DICT, StateDictType.LOCAL_STATE_DICT
CONFIGS = {
    FULL: (theirs.FullStateDictConfig, theirs.FullOptimStateDictConfig),
    LOCAL: (theirs.LocalStateDictConfig, theirs.LocalOptimStateDictConfig),
    StateDictType.SHARDED_STATE_DICT: (
        theirs.ShardedStateDictConfig,
        theirs.ShardedOptimStateDictConfig,
    ),
}
SHARED_WITH_MODULE = (
    "_parameters",
    "_buffers",
    "_modules",
    "_non_persistent_buffers_set",
    "_state_dict_pre_hooks",
    "_state_dict_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)


def refused(name: str) -> Any:
    return staticmethod(lambda *_, **__: refuse(f"the method {name}"))


class FullyShardedDataParallel(nn.Module):  # type: ignore[misc]
    """Shards `module` in place. All ranks must call it. docs/fsdp.md describes the keywords.

    The wrapper takes the module's place in the tree, and has its children, so no name changes.
    """

    def __init__(self, module: nn.Module, *arguments: Any, **given: Any) -> None:
        super().__init__()
        if not isinstance(module, nn.Module):
            raise InputError(f"module must be a torch.nn.Module, not {type(module).__name__}")
        if is_sharded(module):
            raise InputError(f"this {type(module).__name__} is sharded already")
        keywords = Keywords(*arguments).updated(given)
        nested = self.fsdp_modules(module)
        heads = Wrapping(module, keywords).run()
        for head, own in (heads | {each: each._keywords for each in nested}).items():
            head._parameters.input_dtype = own.input_dtype(is_root=head is module)
            head._parameters.moves_inputs &= head is module
        for each in nested:
            each._is_root = False

        mesh = module._parameters.unit.layout.mesh
        self.process_group = mesh.get_group(mesh.ndim - 1)
        if keywords.strategy() == theirs.ShardingStrategy.NO_SHARD:
            self.process_group = module._parameters.runtime.ranks.group
        self.rank, self.world_size = self.process_group.rank(), self.process_group.size()
        self.compute_device = module._parameters.device
        self.sharding_strategy = keywords.strategy()
        self._keywords, self._is_root = keywords, True
        config = theirs.FullStateDictConfig(keywords.offloads(), keywords.state_dict_on_rank_0_only)
        self._state_settings = StateDictSettings(FULL, config, theirs.FullOptimStateDictConfig())
        del self.training
        for name in SHARED_WITH_MODULE:
            object.__setattr__(self, name, getattr(module, name))
        object.__setattr__(self, "_inner", module)  # not as a child

    # Standing in for the module.

    @property
    def module(self) -> nn.Module:
        return vars(self)["_inner"]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that a search of `modules()` by isinstance still finds a block that is wrapped."""
        return type(vars(self).get("_inner", self))

    def __getattr__(self, name: str) -> Any:
        if "_inner" not in vars(self):
            return super().__getattr__(name)
        return getattr(self.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        inner = vars(self).get("_inner")
        own = name in vars(self) or hasattr(type(self), name)
        if inner is not None and not own and hasattr(inner, name):
            setattr(inner, name, value)
        else:
            super().__setattr__(name, value)

    def __getitem__(self, key: Any) -> Any:
        return self.module[key]

    def _get_name(self) -> str:
        return f"{type(self).__name__}[{self.module._get_name()}]"

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return vars(self)["_inner"](*args, **kwargs)

    def train(self, mode: bool = True) -> "FullyShardedDataParallel":
        self.module.train(mode)
        return self

    def _apply(self, *args: Any, **kwargs: Any) -> "FullyShardedDataParallel":
        self.module._apply(*args, **kwargs)
        return self

    # Training.

    def check_is_root(self) -> bool:
        return self._is_root

    @staticmethod
    def fsdp_modules(module: nn.Module, root_only: bool = False) -> list[Any]:
        found = [each for each in module.modules() if isinstance(each, FullyShardedDataParallel)]
        return [each for each in found if each._is_root or not root_only]

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        return no_sync(self)

    def clip_grad_norm_(self, max_norm: float, norm_type: float | str = 2.0) -> Tensor:
        if not float(norm_type) > 0:
            raise InputError(f"norm_type must be above 0, not {norm_type}")
        return clip_gradients(self, float(max_norm), float(norm_type))

    # Whole weights.

    @contextlib.contextmanager
    def summon_full_params(
        module: nn.Module,
        recurse: bool = True,
        writeback: bool = True,
        rank0_only: bool = False,
        offload_to_cpu: bool = False,
        with_grads: bool = False,
        volatile: bool = False,
    ) -> Iterator[None]:
        """FSDP1 calls it on the class, and FairScale on the wrapper."""
        if isinstance(recurse, nn.Module):  # FSDP1's static method, reached through the wrapper
            module, recurse = recurse, True
        writeback = writeback and not volatile
        if rank0_only and writeback:
            raise InputError("rank0_only=True needs writeback=False")
        parts = sharded_parts(module) if recurse else outermost_parts(module)
        with gathered_parts(
            parts, writeback, rank0_only, CPU if offload_to_cpu else None, with_grads
        ):
            yield
            if not recurse:  # other ranks may still be running the inner units
                barrier(module)

    def apply(self, fn: Callable[[nn.Module], None]) -> "FullyShardedDataParallel":
        """Gives `fn` whole weights, one unit at a time."""

        def visit(module: nn.Module) -> None:
            is_head = is_sharded(module) and module._parameters.unit
            with gathered_parts(outermost_parts(module) if is_head else [], write_back=True):
                for child in module.children():
                    visit(child)
                fn(module.module if isinstance(module, FullyShardedDataParallel) else module)

        visit(self)
        return self

    # The model's state.

    @staticmethod
    def get_state_dict_type(module: nn.Module) -> Any:
        wrappers = FullyShardedDataParallel.fsdp_modules(module)
        if not wrappers:
            raise InputError(f"this {type(module).__name__} has no FullyShardedDataParallel in it")
        return dataclasses.replace(wrappers[0]._state_settings)

    @staticmethod
    def set_state_dict_type(
        module: nn.Module,
        state_dict_type: Any,
        state_dict_config: Any = None,
        optim_state_dict_config: Any = None,
    ) -> Any:
        """Returns the settings that held before."""
        before = FullyShardedDataParallel.get_state_dict_type(module)
        kinds = choice("state_dict_type", state_dict_type, CONFIGS)
        configs = state_dict_config or kinds[0](), optim_state_dict_config or kinds[1]()
        for config, kind in zip(configs, kinds, strict=True):
            if not isinstance(config, kind):
                raise InputError(f"{state_dict_type} takes a {kind.__name__}, not {config!r}")
        for wrapper in FullyShardedDataParallel.fsdp_modules(module):
            wrapper._state_settings = StateDictSettings(state_dict_type, *configs)
        return before

    @staticmethod
    @contextlib.contextmanager
    def state_dict_type(module: nn.Module, *args: Any, **kwargs: Any) -> Iterator[None]:
        before = FullyShardedDataParallel.set_state_dict_type(module, *args, **kwargs)
        try:
            yield
        finally:
            FullyShardedDataParallel.set_state_dict_type(module, **vars(before))

    def state_dict(self, destination: Any = None, prefix: str = "", keep_vars: bool = False) -> Any:
        """With `keep_vars`, it returns the sharded parameters themselves."""
        earlier = set(destination or ())
        state = self.module.state_dict(destination=destination, prefix=prefix, keep_vars=True)
        if keep_vars:
            return state
        own = {name: state.pop(name) for name in list(state) if name not in earlier}
        kind, config = self._state_settings.state_dict_type, self._state_settings.state_dict_config
        if kind == FULL:
            device = self._keywords.state_dict_device or self.compute_device
            device = CPU if config.offload_to_cpu else device
            state.update(gather_state(self, own, config.rank0_only, device))
            return state
        for name, value in own.items():
            if isinstance(value, Tensor):
                value = value.detach()
                value = value.to_local() if kind == LOCAL and isinstance(value, DTensor) else value
                value = value.cpu() if config.offload_to_cpu else value
            state[name] = value
        return state

    def _save_to_state_dict(self, *args: Any) -> None:
        self.module._save_to_state_dict(*args)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        if self._state_settings.state_dict_type == LOCAL:
            for name, own in self.state_dict(prefix=prefix, keep_vars=True).items():
                if isinstance(own, DTensor) and type(state.get(name)) is Tensor:
                    if state[name].shape != own.to_local().shape:
                        raise InputError(
                            f"{name} has the shape {tuple(state[name].shape)}, not that of this "
                            "rank's shard; a local state loads only where it was saved"
                        )
                    state[name] = DTensor(
                        state[name].to(own.device, own.dtype), own._spec, requires_grad=False
                    )
        self.module._load_from_state_dict(state, prefix, *args)

    def local_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        with self.state_dict_type(self, LOCAL):
            return self.state_dict(*args, **kwargs)

    def load_local_state_dict(self, state_dict: Any, strict: bool = True) -> Any:
        with self.state_dict_type(self, LOCAL):
            return self.load_state_dict(state_dict, strict)

    # The optimizer's state. `group` is always the one that the model is sharded over.

    @staticmethod
    def optim_state_dict(
        model: nn.Module, optim: Any, optim_state_dict: Any = None, group: Any = None
    ) -> dict[str, Any]:
        settings = FullyShardedDataParallel.get_state_dict_type(model)
        config = settings.optim_state_dict_config
        state = by_name(optim_state_dict or optim.state_dict(), groups_of(model, optim))
        if settings.state_dict_type != FULL:
            return state
        return gather_optimizer_state(model, state, config.rank0_only, config.offload_to_cpu)

    @staticmethod
    def optim_state_dict_to_load(
        model: nn.Module,
        optim: Any,
        optim_state_dict: Any,
        is_named_optimizer: bool = False,
        load_directly: bool = False,
        group: Any = None,
    ) -> dict[str, Any]:
        if is_named_optimizer:
            refuse("is_named_optimizer")
        config = FullyShardedDataParallel.get_state_dict_type(model).optim_state_dict_config
        rank0_only = getattr(config, "rank0_only", False)
        state = cut_optimizer_state(model, optim, optim_state_dict, rank0_only)
        if load_directly:
            optim.load_state_dict(state)
        return state

    @staticmethod
    def full_optim_state_dict(
        model: nn.Module,
        optim: Any,
        optim_input: Any = None,
        rank0_only: bool = True,
        group: Any = None,
    ) -> dict[str, Any]:
        state = FullyShardedDataParallel.sharded_optim_state_dict(model, optim)
        return gather_optimizer_state(model, state, rank0_only, to_cpu=True)

    @staticmethod
    def shard_full_optim_state_dict(
        full_optim_state_dict: Any, model: nn.Module, optim_input: Any = None, optim: Any = None
    ) -> dict[str, Any]:
        if optim_input is not None and optim is None:
            refuse("optim_input", "give optim")
        return cut_optimizer_state(model, optim, full_optim_state_dict, rank0_only=False)

    @staticmethod
    def scatter_full_optim_state_dict(
        full_optim_state_dict: Any,
        model: nn.Module,
        optim_input: Any = None,
        optim: Any = None,
        group: Any = None,
    ) -> dict[str, Any]:
        if optim_input is not None and optim is None:
            refuse("optim_input", "give optim")
        return cut_optimizer_state(model, optim, full_optim_state_dict, rank0_only=True)

    @staticmethod
    def sharded_optim_state_dict(model: nn.Module, optim: Any, group: Any = None) -> dict[str, Any]:
        return by_name(optim.state_dict(), groups_of(model, optim))

    @staticmethod
    def flatten_sharded_optim_state_dict(
        sharded_optim_state_dict: Any, model: nn.Module, optim: Any
    ) -> dict[str, Any]:
        return cut_optimizer_state(model, optim, sharded_optim_state_dict, rank0_only=False)

    rekey_optim_state_dict = staticmethod(theirs.FullyShardedDataParallel.rekey_optim_state_dict)

    def gather_full_optim_state_dict(self, optim: Any) -> dict[str, Any] | None:
        return self.full_optim_state_dict(self, optim) or None

    def get_shard_from_optim_state_dict(self, full_optim_state_dict: Any) -> dict[str, Any]:
        return self.shard_full_optim_state_dict(full_optim_state_dict, self)

    register_comm_hook = refused("register_comm_hook")
    set_gradient_divide_factors = refused("set_gradient_divide_factors")
    local_metadata_dict = refused("local_metadata_dict")
    consolidate_shard_weights = refused("consolidate_shard_weights")


skip_code(FullyShardedDataParallel.forward.__code__)  # torch.compile begins inside the module


def outermost_parts(module: nn.Module, inside: bool = False) -> list[Parameters]:
    """The parameters of the module's own unit, without those of the units inside it."""
    sharded = is_sharded(module)
    if inside and sharded and module._parameters.unit:
        return []
    parts = [module._parameters] if sharded else []
    return parts + [p for m in module.children() for p in outermost_parts(m, inside or sharded)]
