"""A model that is sharded with DTensor, seen whole, and alike from every rank.

Shards are put together. A tensor of which each rank has its own copy is shown as one chosen rank
has it. Every rank then judges the same values, and so takes the same decisions.
"""

from __future__ import annotations

import hashlib
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Callable, Generator, Iterator, NamedTuple

import numpy as np
import torch
from torch.distributed.tensor import DTensor, Replicate

from ...core.modules import Layer
from ...core.taps import Edge, Event, Hook
from ...core.tensors import Tensor
from ...core.trees import map_leaves
from ..local import LocalModel
from ..protocol import Capability
from ..watcher import Watcher
from . import BACKEND, hooks
from .ranks import Ranks
from .structure import find, modules
from .tensors import adopt, borrow, export, held, is_plain, is_tensor, storage_of, unmoded, version
from .writes import unwatched


def sharding_of(models: list[Any]) -> DTensorSharding | None:
    local = [m for m in models if isinstance(m, LocalModel) and m.backend is BACKEND]
    meshes = set()
    for model in local:
        meshes |= {w.device_mesh for w in model.native.parameters() if isinstance(w, DTensor)}
    members: set[int] = set()
    with unmoded():
        for mesh in meshes:
            members.update(mesh.mesh.flatten().tolist())
    return DTensorSharding(sorted(members), models, local) if len(members) > 1 else None


@dataclass(frozen=True)
class DTensorSharding:
    members: list[int]
    models: list[Any]
    sharded: list[LocalModel]

    def views(self, function: Any) -> Generator[tuple[Any, list[Any]], None, None]:
        ranks = Ranks(self.members)
        try:
            for position in range(len(self.members)):
                view = Viewpoint(ranks, position)
                seen = [ShardedModel(m, view) if m in self.sharded else m for m in self.models]
                yield view.calling(function), seen
                if not view.parted:
                    break
        finally:
            ranks.exchange("the end of the check")


def _local(value: Any) -> Any:
    """This rank's plain tensor, once any collective that fills it has ended."""
    with unmoded():
        value = value._local_tensor if isinstance(value, DTensor) else value
        return value.wait() if hasattr(value, "trigger_wait") else value


class Viewpoint:
    """Shows every rank the tensors of the one at `position`."""

    def __init__(self, ranks: Ranks, position: int) -> None:
        self.ranks, self.position = ranks, position
        self.parted = False  # whether the ranks' copies of some tensor have differed

    def copies(self, step: str, value: Any) -> list[Tensor]:
        """Each rank's copy, or one if they are all equal."""
        if isinstance(value, DTensor):
            self.ranks.exchange(step)  # to put it together is a collective
            with self.ranks.aside():
                value = value.full_tensor()
        with self.ranks.aside():
            copy = export(_local(value))
        digest = hashlib.sha256(np.ascontiguousarray(copy.data).data).digest()
        marks = self.ranks.exchange(step, (copy.shape, digest))
        if len(set(marks)) == 1:
            return [copy]
        return self.ranks.exchange(step, copy.copy())

    def chosen(self, copies: list[Tensor]) -> Tensor:
        """The copy of the rank that is being shown."""
        if len(copies) == 1:
            return copies[0]
        self.parted = True
        return copies[self.position]

    def has_the_chosen(self, copies: list[Tensor]) -> bool:
        """Whether this rank's copy is the same as the one that is being shown."""
        if len(copies) == 1:
            return True
        chosen, local = self.chosen(copies), copies[self.ranks.position]
        return chosen.shape == local.shape and chosen.data.tobytes() == local.data.tobytes()

    def chosen_value(self, step: str, value: Any) -> Any:
        """The same as `chosen`, for a value that is no tensor."""
        values = self.ranks.exchange(step, value)
        if len(set(map(repr, values))) > 1:
            self.parted = True
        return values[self.position]

    def calling(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def seen(path: str, value: Any) -> Any:
            step = f"the output {path}".rstrip()
            if is_tensor(value):
                return adopt(self.chosen(self.copies(step, value)), value)
            if type(value) in (bool, int, float, str):
                return self.chosen_value(step, value)
            return value

        def call(*args: Any, **kwargs: Any) -> Any:
            with self.ranks.running():
                return map_leaves(seen, function(*args, **kwargs))

        return call

    def share_of(self, value: Any, whole: Tensor) -> Tensor:
        """What this rank holds of `whole`, laid out as `value` is."""
        if not isinstance(value, DTensor):
            return whole
        mesh = value.device_mesh
        with self.ranks.aside():
            full = borrow(whole).to(value.device)
            whole_on_each = DTensor.from_local(
                full, mesh, [Replicate()] * mesh.ndim, run_check=False
            )
            return export(_local(whole_on_each.redistribute(mesh, value.placements)))


class ShardedModel(LocalModel):
    def __init__(self, model: LocalModel, view: Viewpoint) -> None:
        super().__init__(model.adapter, model.native)
        self.view = view
        self.can &= ~(Capability.RECORD_OPS | Capability.CONFIG)  # it runs in step with its ranks
        self._writes: dict[str, bool] = {}

    def layers(self) -> list[Layer]:
        return list(self.view.chosen_value("the list of layers", super().layers()))

    def read(self, name: str) -> Tensor:
        return self.view.chosen(self.view.copies(name, find(self.native, name)))

    def write(self, name: str, tensor: Tensor) -> None:
        weight = find(self.native, name)
        # Settled once: after a trial repair the copies agree, and undoing it would reach them all.
        if name not in self._writes:
            self._writes[name] = self.view.has_the_chosen(self.view.copies(name, weight))
        if self._writes[name]:
            with unmoded(), unwatched():
                _local(weight).data.copy_(borrow(self.view.share_of(weight, tensor)))

    @contextmanager
    def intercept(self, hook: Hook, reading: set[str] | None = None) -> Iterator[None]:
        owned = {storage_of(_local(tensor)) for tensor in held(self.native) if is_plain(tensor)}

        def replace(old: Any, new: Tensor) -> Any:
            local = _local(old)
            written = hooks.overwrite(owned, local, new)
            if written is local:
                return old
            if not isinstance(old, DTensor):
                return written
            layout = {"shape": old.shape, "stride": old.stride(), "run_check": False}
            return DTensor.from_local(written, old.device_mesh, old.placements, **layout)

        gathering = _Gathering(self.view, self.native, hook)
        watcher = Watcher(gathering, _is_final, lambda native: native, replace, version)
        with hooks.wrapping(self.native, watcher.around):
            yield


def _is_final(value: Any) -> bool:
    """A partial sum is no value of the reference, and is judged once it is reduced."""
    if isinstance(value, DTensor) and any(placement.is_partial() for placement in value.placements):
        return False
    return is_plain(value)


class _ParallelEdge(NamedTuple):
    """The edge of a parallel layer at which each rank has a share of the last axis."""

    edge: Edge
    width: int  # of the whole axis


def _parallel_edges(model: Any) -> dict[str, _ParallelEdge]:
    edges = {}
    for path, module in modules(model):
        weight = module._parameters.get("weight")
        if not isinstance(weight, DTensor) or weight.ndim != 2:
            continue
        output_axis = 1 if isinstance(module, torch.nn.Embedding) else 0
        for axis in {placement.dim for placement in weight.placements if placement.is_shard()}:
            edges[path] = _ParallelEdge("out" if axis == output_axis else "in", weight.shape[axis])
    return edges


class _WholeTensor(NamedTuple):
    """What the hook is shown in the place of each rank's own tensor."""

    tensor: Tensor
    local_part: Any  # the index of what this rank holds of it. None if its own copy differs


class _Gathering:
    """Turns events of native tensors into events of whole ones, and patches back into shares.

    From a column-parallel layer to the next row-parallel one, tensor parallelism hands on plain
    tensors, each a rank's share of the last axis.
    """

    def __init__(self, view: Viewpoint, model: Any, hook: Hook) -> None:
        self.view, self.hook = view, hook
        self._parallel = _parallel_edges(model)
        self._split_widths: set[int] = set()  # of the tensors that are now passed on in shares
        self._began_as_shares: dict[int, bool] = {}  # by serial

    def __call__(self, event: Event) -> dict[str, Tensor]:
        moment = "entry to" if event.edge == "in" else "exit from"
        step = f"the {moment} {event.layer or 'the model'}"
        serials = self.view.ranks.exchange(step, event.serials)[self.view.position]
        self._note_split_widths(event)
        wholes = {}
        for slot, native in event.tensors.items():
            copies = self.view.copies(f"{step}, {slot}", native)
            wholes[slot] = self._whole(event, serials[slot], copies)
        tensors = {slot: whole.tensor for slot, whole in wholes.items()}
        patches = self.hook(Event(event.layer, event.edge, tensors, serials)) or {}
        local_patches = {}
        for slot, patch in patches.items():
            if slot in wholes and wholes[slot].local_part is not None:
                part = Tensor(patch.data[wholes[slot].local_part], patch.dtype)
                local_patches[slot] = self.view.share_of(event.tensors[slot], part)
        return local_patches

    def _note_split_widths(self, event: Event) -> None:
        parallel = self._parallel.get(event.layer)
        if parallel is None:
            return
        if parallel.edge == event.edge:
            self._split_widths.add(parallel.width)
        elif parallel.edge == "in":  # past a row-parallel layer, tensors are whole again
            self._split_widths.clear()

    def _whole(self, event: Event, serial: int, copies: list[Tensor]) -> _WholeTensor:
        parallel = self._parallel.get(event.layer)
        if parallel and parallel.edge != event.edge:
            are_shares = False
        elif parallel and len(copies) == 1 and _widths(copies) != [parallel.width]:
            # One copy stands for all, but it is too narrow: the shares are equal by chance.
            copies = copies * len(self.view.ranks.members)
            are_shares = sum(_widths(copies)) == parallel.width
        else:
            are_shares = self._fit_together(copies)
        # A tensor that was once shown as a copy is never shown as a share.
        began_as_shares = self._began_as_shares.setdefault(serial, are_shares)
        if are_shares and began_as_shares:
            return self._joined(copies)
        local_part = (...,) if self.view.has_the_chosen(copies) else None
        return _WholeTensor(self.view.chosen(copies), local_part)

    def _fit_together(self, copies: list[Tensor]) -> bool:
        if len(copies) == 1 or len({copy.shape[:-1] for copy in copies}) > 1:
            return False
        return sum(_widths(copies)) in self._split_widths

    def _joined(self, shares: list[Tensor]) -> _WholeTensor:
        widths, position = _widths(shares), self.view.ranks.position
        start = sum(widths[:position])
        whole = np.concatenate([share.data for share in shares], axis=-1)
        local_part = (..., slice(start, start + widths[position]))
        return _WholeTensor(Tensor(whole, shares[0].dtype), local_part)


def _widths(copies: list[Tensor]) -> list[int]:
    return [copy.shape[-1] for copy in copies if copy.shape]
