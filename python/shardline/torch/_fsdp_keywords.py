"""Translates the keywords of PyTorch's FSDP1 and of FairScale into `Settings`."""

import os
from dataclasses import dataclass, fields, replace
from typing import Any, NoReturn

import torch
import torch.distributed as distributed
from torch.distributed.fsdp import BackwardPrefetch, CPUOffload, MixedPrecision, ShardingStrategy

from shardline._errors import InputError
from shardline.torch._scheduler import Policy
from shardline.torch._shard import DTYPES, SWITCH, choice
from shardline.torch._sharding import Settings

HYBRID = (ShardingStrategy.HYBRID_SHARD, ShardingStrategy._HYBRID_SHARD_ZERO2)
RESHARDS = dict.fromkeys(ShardingStrategy, False) | {
    ShardingStrategy.FULL_SHARD: True,
    ShardingStrategy.HYBRID_SHARD: True,
}
PREFETCHES = {None: False} | dict.fromkeys(BackwardPrefetch, True)

# These tune mechanisms that Shardline does not have, and change no result.
WITHOUT_EFFECT = (
    "bucket_cap_mb",
    "clear_autocast_cache",
    "flatten_parameters",
    "gradient_predivide_factor",
    "process_group_reduce_scatter",
    "verbose",
)
ONLY_OFF = ("no_broadcast_optim_state", "offload_config", "ssd_offload")


def refuse(name: str, advice: str = "docs/fsdp.md lists what it has") -> NoReturn:
    raise InputError(f"Shardline's FullyShardedDataParallel does not support {name}; {advice}")


@dataclass(frozen=True)
class Keywords:
    # FSDP1's, in its order.
    process_group: Any = None
    sharding_strategy: Any = None
    cpu_offload: Any = None
    auto_wrap_policy: Any = None
    backward_prefetch: Any = BackwardPrefetch.BACKWARD_PRE
    mixed_precision: Any = None
    ignored_modules: Any = None
    param_init_fn: Any = None
    device_id: Any = None
    sync_module_states: bool = False  # ranks always start from rank 0's values
    forward_prefetch: bool = False  # without it, FSDP1 still overlaps by running ahead of the GPU
    limit_all_gathers: bool = True  # one unit is prefetched at most
    use_orig_params: bool = False  # nothing is flattened
    ignored_states: Any = None
    device_mesh: Any = None
    # FairScale's.
    reshard_after_forward: bool | None = None
    disable_reshard_on_root: bool = True
    fp32_reduce_scatter: bool = False
    move_params_to_cpu: bool = False
    move_grads_to_cpu: bool | None = None
    compute_dtype: Any = None
    buffer_dtype: Any = None
    compute_device: Any = None
    state_dict_device: Any = None
    state_dict_on_rank_0_only: bool = False
    force_input_to_fp32: bool = False

    def updated(self, given: dict[str, Any]) -> "Keywords":
        known = {each.name for each in fields(self)}
        for name in sorted(given.keys() - known - set(WITHOUT_EFFECT)):
            if name not in ONLY_OFF or given[name]:
                refuse(f"the keyword {name}")
        return replace(self, **{name: given[name] for name in known & given.keys()})

    def strategy(self) -> Any:
        reshard = choice(
            "reshard_after_forward", self.reshard_after_forward, {None: True, **SWITCH}
        )
        if self.sharding_strategy is None:
            return ShardingStrategy.FULL_SHARD if reshard else ShardingStrategy.SHARD_GRAD_OP
        implied = choice("sharding_strategy", self.sharding_strategy, RESHARDS)
        if self.reshard_after_forward not in (None, implied):
            raise InputError(
                f"reshard_after_forward={reshard} contradicts {self.sharding_strategy}"
            )
        return self.sharding_strategy

    def offloads(self) -> bool:
        given = self.cpu_offload
        given = given.offload_params if isinstance(given, CPUOffload) else given
        offload = choice("cpu_offload", given, {None: False, **SWITCH}) or self.move_params_to_cpu
        if self.move_grads_to_cpu not in (None, offload):
            refuse(f"move_grads_to_cpu={self.move_grads_to_cpu}", "gradients stay with the shards")
        return bool(offload)

    def precision(self) -> Any:
        """FSDP1's MixedPrecision, with its defaults filled in."""
        given = self.mixed_precision
        if not isinstance(given, MixedPrecision):
            mixed = choice("mixed_precision", given, {None: False, **SWITCH})
            dtype = choice("compute_dtype", self.compute_dtype, DTYPES)
            dtype = dtype or (torch.float16 if mixed else None)
            given = MixedPrecision(
                param_dtype=dtype,
                reduce_dtype=torch.float32 if self.fp32_reduce_scatter else None,
                buffer_dtype=choice("buffer_dtype", self.buffer_dtype, DTYPES) or dtype,
                cast_root_forward_inputs=mixed,
            )
        elif self.compute_dtype or self.buffer_dtype or self.fp32_reduce_scatter:
            raise InputError(
                "compute_dtype, buffer_dtype and fp32_reduce_scatter go with mixed_precision=True; "
                "a MixedPrecision has fields for them"
            )
        if given.keep_low_precision_grads:
            refuse("keep_low_precision_grads", "a gradient has the dtype of its parameter")
        return replace(given, reduce_dtype=given.reduce_dtype or given.param_dtype)

    def input_dtype(self, is_root: bool) -> Any:
        precision = self.precision()
        if self.force_input_to_fp32 and not self.mixed_precision:
            return torch.float32
        casts = precision.cast_forward_inputs or (is_root and precision.cast_root_forward_inputs)
        return precision.param_dtype if casts else None

    def settings(self, shard_group: int | None) -> Settings:
        precision = self.precision()
        policy = Policy(
            reshard=RESHARDS[self.strategy()],
            linger=choice("disable_reshard_on_root", self.disable_reshard_on_root, SWITCH),
            prefetch_backward=choice("backward_prefetch", self.backward_prefetch, PREFETCHES),
        )
        return Settings(
            policy,
            shard_group,
            precision.param_dtype,
            precision.reduce_dtype,
            offload=self.offloads(),
        )

    def ranks(self) -> tuple[Any, int | None]:
        """The group that averages gradients, and how many of its ranks shard one replica."""
        strategy, group, mesh = self.strategy(), self.process_group, self.device_mesh
        if group is not None and mesh is not None:
            raise InputError("give process_group or device_mesh, not both")
        if strategy not in HYBRID:
            group = group if mesh is None else mesh.get_group(0)
            return group, 1 if strategy == ShardingStrategy.NO_SHARD else None

        world = distributed.get_world_size()
        if mesh is not None and mesh.ndim == 2:
            group = mesh.get_group(1), mesh.get_group(0)
        elif mesh is None and group is None:  # a replica on each host
            on_host = os.environ.get("LOCAL_WORLD_SIZE") or torch.cuda.device_count() or world
            return None, min(int(on_host), world)
        if not isinstance(group, tuple) or len(group) != 2:
            raise InputError(
                f"{strategy} takes a device_mesh of two dimensions, or as process_group a pair: "
                "the ranks that shard, and the ranks that replicate"
            )
        row, column = map(distributed.get_process_group_ranks, group)
        place = distributed.get_rank() % len(row)
        first = distributed.get_rank() - place
        if row != [*range(first, first + len(row))] or column != [*range(place, world, len(row))]:
            refuse(
                f"sharding over ranks {row} with replicas on {column}",
                "its process_group or device_mesh must shard over consecutive ranks, and use all",
            )
        return None, len(row)
