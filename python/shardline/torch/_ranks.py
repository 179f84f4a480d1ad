"""Starts torch.distributed, and holds the process groups of the ranks that shard a model."""

import atexit
import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from shardline._errors import Error, InputError, RunError
from shardline.torch._links import CPU, Alone, GroupLink, Link
from shardline.torch._shared_memory import connect_host

OTHER_LAUNCHERS_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
LEFT_KEY = "shardline/left"


def local_gpu() -> torch.device:
    if "LOCAL_RANK" not in os.environ:
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())


def start_distributed(device: torch.device) -> None:
    """Starts the default group from torchrun's variables, or as a lone rank."""
    if distributed.is_initialized():
        return
    # NCCL refuses ranks that share a GPU.
    neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    on_own_gpu = device.type == "cuda" and neighbours <= torch.cuda.device_count()
    backend = "cpu:gloo,cuda:nccl" if on_own_gpu else "gloo"
    if "WORLD_SIZE" in os.environ:
        distributed.init_process_group(backend)
    else:
        for name in OTHER_LAUNCHERS_SIZES:
            if int(os.environ.get(name, 1)) > 1:
                raise InputError(
                    f"{name} says that there are other ranks, but WORLD_SIZE is not set; start "
                    "the script with torchrun, or call init_process_group before shard"
                )
        distributed.init_process_group(backend, store=distributed.HashStore(), rank=0, world_size=1)
    atexit.register(stop_distributed)


def stop_distributed() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()


@dataclass(frozen=True)
class Layout:
    """Ranks in rows: a row shards the weights, and the rows are replicas of each other."""

    mesh: DeviceMesh  # of the device that holds the shards
    device: torch.device  # that computes
    link: Link  # within this rank's row
    replicas: Any  # the group of this rank's column, if there are several rows
    ranks: int

    @property
    def offloads(self) -> bool:
        return bool(self.mesh.device_type != self.device.type)


class Ranks:
    def __init__(self, group: Any) -> None:
        self.group = group
        self.members: list[int] = distributed.get_process_group_ranks(group)
        self.rank: int = distributed.get_rank(group)
        self.size = len(self.members)
        self.timeout = group._get_backend(group._device_types[0]).options._timeout
        self.store = distributed.distributed_c10d._get_default_store()
        # Messages have a group of their own, which the script's collectives cannot get mixed with.
        self.control = self.split([self.members], "gloo")
        self.layouts: dict[tuple[int, torch.device, bool], Layout] = {}
        self.process = os.getpid()
        if self.size > 1:
            atexit.register(self.announce_leaving)

    def split(self, parts: Sequence[list[int]], backend: str) -> Any:
        """Makes a group of each part, and returns this rank's."""
        own = self.members[self.rank]
        if self.size < distributed.get_world_size():  # the other ranks are not here to take part
            part = next(part for part in parts if own in part)
            return distributed.new_group(
                part, self.timeout, backend, use_local_synchronization=True
            )
        groups = [distributed.new_group(part, self.timeout, backend) for part in parts]
        return next(group for part, group in zip(parts, groups, strict=True) if own in part)

    def layout(self, columns: int, device: torch.device, offload: bool) -> Layout:
        key = columns, device, offload
        if key not in self.layouts:
            self.layouts[key] = self.new_layout(*key)
        return self.layouts[key]

    def serves(self, device: torch.device) -> bool:
        return any(each.type == device.type for each in self.group._device_types)

    def meshes(self) -> set[DeviceMesh]:
        return {layout.mesh for layout in self.layouts.values()}

    def new_layout(self, columns: int, device: torch.device, offload: bool) -> Layout:
        grid = torch.tensor(self.members, device=CPU).view(-1, columns)
        hybrid = columns < self.size

        def groups_on(place: torch.device) -> list[Any]:
            served = self.serves(place)
            if served and not hybrid:
                return [self.group]
            usual = "gloo" if place.type == "cpu" else "nccl"
            backend = self.group._get_backend(place).name() if served else usual
            return [self.split(part.tolist(), backend) for part in (grid.T, grid)[not hybrid :]]

        groups = groups_on(device)
        home, home_groups = (CPU, groups_on(CPU)) if offload else (device, groups)
        if hybrid:
            names = ("replicate", "shard")
            mesh = DeviceMesh.from_group(home_groups, home.type, grid, mesh_dim_names=names)
        else:
            mesh = DeviceMesh.from_group(home_groups[0], home.type)

        link: Link | None = Alone(device) if columns == 1 else None
        if link is None and device.type == "cpu":
            link = connect_host(groups[-1], self.timeout.total_seconds())
        link = link or GroupLink(groups[-1], device)
        return Layout(mesh, device, link, groups[0] if hybrid else None, self.size)

    def union(self, fields: Sequence[int], widths: Sequence[int]) -> list[int]:
        """The bitwise OR of each field over all ranks."""
        if self.size == 1:
            return list(fields)
        sizes = [-(-width // 8) for width in widths]
        data = bytearray().join(map(lambda each, size: each.to_bytes(size, "big"), fields, sizes))
        message = torch.frombuffer(data, dtype=torch.uint8)
        # Were gloo's thread the last to hold the message, it could free it while Python exits.
        self.latest = distributed.all_reduce(message, distributed.ReduceOp.BOR, self.control, True)
        self.latest.wait()
        united, start = [], 0
        for size in sizes:
            united.append(int.from_bytes(data[start : start + size], "big"))
            start += size
        return united

    def all_reduce(self, tensor: Tensor, op: Any = distributed.ReduceOp.SUM) -> None:
        with self.explaining_failures():
            distributed.all_reduce(tensor, op, self.control if tensor.is_cpu else self.group)

    def collect(self, value: Any) -> list[Any]:
        values = [None] * self.size
        with self.explaining_failures():
            distributed.all_gather_object(values, value, self.control)
        return values

    def announce_leaving(self) -> None:
        """Only the first to leave is recorded. Rank 0 may have taken the store with it."""
        if os.getpid() == self.process and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            with contextlib.suppress(distributed.DistError):
                self.store.compare_set(self.left_key(), "", str(self.members[self.rank]))

    def left_key(self) -> str:
        return f"{LEFT_KEY}/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{self.members[0]}"

    @contextlib.contextmanager
    def explaining_failures(self) -> Iterator[None]:
        """Turns a backend's connection error into a RunError that names the likely cause."""
        try:
            yield
        except (RuntimeError, OSError) as error:
            from_backend = isinstance(error, distributed.DistError) or "gloo" in str(error).lower()
            if isinstance(error, Error) or not (from_backend or isinstance(error, OSError)):
                raise
            cause = "another rank has died, has left the job or does not answer"
            with contextlib.suppress(distributed.DistError):
                if self.store.check([self.left_key()]):
                    cause = f"rank {self.store.get(self.left_key()).decode()} has left the job"
            own = self.members[self.rank]
            raise RunError(f"{cause}, and rank {own} cannot go on without its shards") from error
