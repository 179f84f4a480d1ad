"""A unit: parameters that are gathered together, and whose gradients are reduced together."""

import math
import weakref
from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard

from shardline._errors import InputError, StateError
from shardline.torch._links import Transfer, finish
from shardline.torch._ranks import Layout


class Slot:
    """One parameter, under all of its names. It does not keep the model alive."""

    def __init__(self, unit: "Unit", name: str, like: Tensor, precision: torch.dtype | None):
        self.unit, self.name, self.shape = unit, name, like.shape
        self.precision = precision if like.is_floating_point() else None
        self.stored_dtype = like.dtype
        self.owners: list[tuple[weakref.ref[nn.Module], str]] = []
        self.bit = 0  # its place in messages
        link = unit.layout.link
        # Every rank has all of a scalar, which travels as a vector with one element a rank.
        rows = self.shape[0] if self.shape else link.size
        chunk_rows = -(-rows // link.size)
        self.rows = slice(*(min(rows, rank * chunk_rows) for rank in (link.rank, link.rank + 1)))
        self.chunk = chunk_rows * math.prod(self.shape[1:])
        self.local_shape = self.shape and (self.rows.stop - self.rows.start, *self.shape[1:])

        self.set_aside: nn.Parameter | None = None  # while the modules show a whole copy
        self.whole: Tensor | None = None  # while it is gathered
        self.shard_version = 0  # when it was gathered
        self.bound: Tensor | None = None  # while a module that holds it runs
        self.term: Tensor | None = None  # this rank's gradient, whole
        self.owns_term = False
        self.watched: tuple[int, int] | None = None  # .grad as it was when `term` was held back
        self.accumulator: Any = None  # autograd's, for a scalar
        self.reduced: Tensor | None = None  # this rank's shard of the gradient, not yet in .grad

    def modules(self) -> list[tuple[nn.Module, str]]:
        return [(module, name) for ref, name in self.owners if (module := ref()) is not None]

    @property
    def parameter(self) -> Any:
        """The sharded parameter, or None once the model is gone."""
        if self.set_aside is not None:
            return self.set_aside
        for ref, name in self.owners:
            if (module := ref()) is not None:
                return dict.get(module._parameters, name)
        return None

    @parameter.setter
    def parameter(self, value: nn.Parameter) -> None:
        for module, name in self.modules():
            dict.__setitem__(module._parameters, name, value)

    @property
    def dtype(self) -> torch.dtype:
        """The parameter's dtype, which `model.to` may have changed."""
        if (parameter := self.parameter) is not None:
            self.stored_dtype = parameter.dtype
        return self.stored_dtype

    def cut(self, whole: Tensor, dtype: torch.dtype) -> DTensor:
        """A copy of this rank's shard. It reads no more of `whole` than that."""
        layout = self.unit.layout
        home = "cpu" if layout.offloads else layout.device
        local = torch.empty(
            self.local_shape,
            dtype=dtype,
            device="meta" if whole.is_meta else home,
            pin_memory=layout.offloads and not whole.is_meta,
        )
        local.copy_(whole.detach()[self.rows] if self.shape else whole.detach())
        placements = [Replicate()] * layout.mesh.ndim
        if self.shape:
            placements[-1] = Shard(0)
        stride = torch.empty(self.shape, device="meta").stride()
        return DTensor.from_local(local, layout.mesh, placements, shape=self.shape, stride=stride)

    def own_shard(self, value: Tensor, dtype: torch.dtype, source: str) -> DTensor:
        """This rank's shard of a whole tensor, or of one that is sharded already."""
        if not isinstance(value, DTensor):
            return self.cut(value, dtype)
        mesh, link = value.device_mesh, self.unit.layout.link
        if (mesh.get_coordinate()[-1], mesh.shape[-1]) != (link.rank, link.size):
            raise InputError(
                f"{source} holds another rank's shard of {self.name}; save with "
                "torch.distributed.checkpoint, or on each rank"
            )
        return value

    def flat_shard(self) -> Tensor:
        if (parameter := self.parameter) is None:  # another rank may not have collected it yet
            return torch.zeros(self.chunk, dtype=self.dtype, device=self.unit.layout.device)
        return parameter._local_tensor.detach().reshape(-1)

    def add_term(self, gradient: Tensor) -> None:
        """Autograd may have given the same tensor to others, so only a sum is changed in place."""
        gradient = gradient.detach().to_dense()
        if self.term is None:
            self.term, self.owns_term = gradient, False
        elif self.owns_term:
            self.term.add_(gradient)
        else:
            wide = torch.promote_types(gradient.dtype, torch.float32)
            self.term, self.owns_term = self.term.to(wide, copy=True).add_(gradient), True

    def take_term(self) -> Tensor | None:
        term, self.term, self.watched = self.term, None, None
        if term is not None and not self.shape:
            term = term.expand(self.unit.layout.link.size)
        return None if term is None else term.reshape(-1)

    def grad_state(self) -> tuple[int, int] | None:
        grad = getattr(self.parameter, "grad", None)
        return None if grad is None else (id(grad), grad._version + grad._local_tensor._version)

    def watch_grad(self) -> None:
        """Gives `zero_grad` a `.grad` to act on, so that the held-back term can follow it."""
        parameter = self.parameter
        if parameter is not None and parameter.grad is None:
            with torch.inference_mode(False):
                parameter.grad = torch.zeros_like(parameter)
        self.watched = self.grad_state()

    def follow_zero_grad(self, in_place_too: bool) -> None:
        state = self.grad_state()
        if self.watched and (state is None or (in_place_too and state != self.watched)):
            self.term = None

    def publish(self) -> None:
        """Adds what was reduced to `.grad`."""
        parameter, reduced, self.reduced = self.parameter, self.reduced, None
        if reduced is None:
            return
        if parameter.grad is None:
            if not parameter._local_tensor.is_contiguous():  # fused optimizers ignore strides
                reduced = torch.empty_like(parameter._local_tensor).copy_(reduced)
            parameter.grad = DTensor(reduced, parameter._spec, requires_grad=False)
        else:
            parameter.grad._local_tensor.add_(reduced)


class Unit:
    def __init__(self, index: int, layout: Layout, reduce_dtype: torch.dtype | None) -> None:
        self.index, self.layout, self.reduce_dtype = index, layout, reduce_dtype
        self.slots: list[Slot] = []
        self.arriving: list[tuple[list[Slot], Transfer[list[Tensor]]]] = []

    def start_gather(self, keep: bool) -> None:
        by_dtype: dict[torch.dtype, list[Slot]] = {}
        for slot in self.slots:
            by_dtype.setdefault(slot.precision or slot.dtype, []).append(slot)
        for dtype, slots in by_dtype.items():
            shards, chunks = [slot.flat_shard() for slot in slots], [slot.chunk for slot in slots]
            transfer = started(self.layout.link.gather(shards, chunks, dtype))
            if keep:
                self.arriving.append((slots, transfer))
            else:
                finish(transfer)
        if keep:
            for slot in self.slots:
                slot.shard_version = getattr(slot.parameter, "_version", 0)

    def finish_gather(self) -> None:
        arriving, self.arriving = self.arriving, []
        for slots, transfer in arriving:
            for slot, flat in zip(slots, finish(transfer), strict=True):
                slot.whole = flat[: slot.shape.numel()].view(slot.shape)

    def release(self) -> None:
        """Only drops references. Whatever still refers to a weight keeps it alive, unchanged."""
        self.finish_gather()
        for slot in self.slots:
            slot.whole = None

    def is_out_of_date(self) -> bool:
        return any(
            slot.shard_version != getattr(slot.parameter, "_version", 0) for slot in self.slots
        )

    def reduce(self, slots: list[Slot], contribute: bool, into_grad: bool) -> Transfer[None]:
        """Averages these slots' gradients over all ranks."""
        layout = self.layout
        dtype = self.reduce_dtype or torch.float32
        if any(slot.dtype == torch.float64 for slot in slots):
            dtype = self.reduce_dtype or torch.float64
        terms = [slot.take_term() if contribute else None for slot in slots]
        chunks = [slot.chunk for slot in slots]
        divisor = layout.ranks
        if dtype == torch.float16:  # the sum could overflow where the mean does not
            terms, divisor = [None if term is None else term / divisor for term in terms], 1

        flat = yield from layout.link.reduce(terms, chunks, dtype)
        if layout.replicas:
            work = distributed.all_reduce(flat, group=layout.replicas, async_op=True)
            yield
            work.wait()
        if len(dtypes := {slot.dtype for slot in slots}) == 1:
            flat = flat.to(torch.promote_types(dtype, dtypes.pop()))
        if divisor > 1:
            flat.div_(divisor)
        if layout.offloads:
            flat = yield from download(flat)
        accumulate(slots, flat.split(chunks), into_grad)


def accumulate(slots: list[Slot], chunks: list[Tensor], into_grad: bool) -> None:
    totals, terms = [], []
    for slot, chunk in zip(slots, chunks, strict=True):
        if (parameter := slot.parameter) is None:
            continue
        shard = chunk[: math.prod(slot.local_shape)].view(slot.local_shape)
        total = slot.reduced
        if into_grad and parameter.grad is not None:
            if not isinstance(parameter.grad, DTensor):
                raise StateError(f"{slot.name}.grad was set to a tensor that is not sharded")
            total = parameter.grad._local_tensor
        if total is None:
            slot.reduced = shard.to(slot.dtype)
        else:
            totals.append(total)
            terms.append(shard)
    if totals:
        torch._foreach_add_(totals, terms)


def download(flat: Tensor) -> Transfer[Tensor]:
    host = torch.empty_like(flat, device="cpu", pin_memory=True).copy_(flat, non_blocking=True)
    copied = torch.cuda.current_stream(flat.device).record_event()
    yield
    copied.synchronize()
    return host


def started(transfer: Transfer[Any]) -> Transfer[Any]:
    """Runs a transfer up to its first pause."""

    def resumed() -> Transfer[Any]:
        result = yield from transfer
        yield
        return result

    outer = resumed()
    next(outer)
    return outer
