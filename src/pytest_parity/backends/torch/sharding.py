"""A model that is sharded with DTensor, seen whole, and alike from every rank.

Shards are put together. A tensor of which each rank has its own copy is shown as one chosen rank
has it. Every rank then judges the same values, and so takes the same decisions.
"""

from __future__ import annotations

import hashlib
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Callable, Generator, Iterator

import numpy as np
import torch
from torch.distributed.tensor import DTensor, Replicate

from ...core.modules import Layer
from ...core.taps import Event, Hook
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


def sharding_of(models: list[Any]) -> Sharding | None:
    ours = [model for model in models if isinstance(model, LocalModel) and model.backend is BACKEND]
    weights = (weight for model in ours for weight in model.native.parameters())
    meshes = {weight.device_mesh for weight in weights if isinstance(weight, DTensor)}
    with unmoded():
        members = sorted({rank for mesh in meshes for rank in mesh.mesh.flatten().tolist()})
    return Sharding(members, models, ours) if len(members) > 1 else None


@dataclass(frozen=True)
class Sharding:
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
            self.ranks.exchange(step)
        with self.ranks.aside():
            own = export(_local(value.full_tensor() if isinstance(value, DTensor) else value))
        data = np.ascontiguousarray(own.data)
        marks = self.ranks.exchange(step, (own.shape, hashlib.sha256(data.data).digest()))
        return [own] if len(set(marks)) == 1 else self.ranks.exchange(step, own.copy())

    def choose(self, copies: list[Tensor]) -> tuple[Tensor, bool]:
        """The chosen rank's copy, and whether this rank has the same."""
        if len(copies) == 1:
            return copies[0], True
        self.parted = True
        chosen, own = copies[self.position], copies[self.ranks.own]
        return chosen, chosen.shape == own.shape and chosen.data.tobytes() == own.data.tobytes()

    def calling(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def seen(path: str, value: Any) -> Any:
            step = f"the output {path}".rstrip()
            if is_tensor(value):
                return adopt(self.choose(self.copies(step, value))[0], value)
            if type(value) not in (bool, int, float, str):
                return value
            values = self.ranks.exchange(step, value)
            self.parted |= len(set(map(repr, values))) > 1
            return values[self.position]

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
        every = self.view.ranks.exchange("the list of layers", super().layers())
        self.view.parted |= len(set(map(repr, every))) > 1
        return list(every[self.view.position])

    def read(self, name: str) -> Tensor:
        return self.view.choose(self.view.copies(name, find(self.native, name)))[0]

    def write(self, name: str, tensor: Tensor) -> None:
        weight = find(self.native, name)
        # Settled once: after a trial repair the copies agree, and undoing it would reach them all.
        if name not in self._writes:
            self._writes[name] = self.view.choose(self.view.copies(name, weight))[1]
        if self._writes[name]:
            with unmoded(), unwatched():
                _local(weight).data.copy_(borrow(self.view.share_of(weight, tensor)))

    @contextmanager
    def intercept(self, hook: Hook, reading: set[str] | None = None) -> Iterator[None]:
        tensors = (_local(each) for each in held(self.native) if is_plain(each))
        owned = set(map(storage_of, tensors))

        def replace(old: Any, new: Tensor) -> Any:
            local = _local(old)
            put = hooks._replace(owned, local, new)
            if put is local or not isinstance(old, DTensor):
                return old if put is local else put
            layout = {"shape": old.shape, "stride": old.stride(), "run_check": False}
            return DTensor.from_local(put, old.device_mesh, old.placements, **layout)

        gathering = _Gathering(self.view, self.native, hook)
        watcher = Watcher(gathering, _is_final, lambda native: native, replace, version)
        with hooks.wrapping(self.native, watcher.around):
            yield


def _is_final(value: Any) -> bool:
    """A partial sum is no value of the reference, and is judged once it is reduced."""
    partial = isinstance(value, DTensor) and any(each.is_partial() for each in value.placements)
    return is_plain(value) and not partial


class _Gathering:
    """Turns events of native tensors into events of whole ones, and patches back into shares.

    From a column-parallel layer to the next row-parallel one, tensor parallelism hands on plain
    tensors, each a rank's share of the last axis.
    """

    def __init__(self, view: Viewpoint, model: Any, hook: Hook) -> None:
        self.view, self.hook = view, hook
        self._split: dict[str, tuple[str, int]] = {}  # the edge with a share, and its width
        for path, module in modules(model):
            weight = module._parameters.get("weight")
            if isinstance(weight, DTensor) and weight.ndim == 2:
                table = isinstance(module, torch.nn.Embedding)
                for axis in {each.dim for each in weight.placements if each.is_shard()}:
                    edge = "out" if axis == table else "in"
                    self._split[path] = edge, weight.shape[axis]
        self._widths: set[int] = set()
        self._shares: dict[int, bool] = {}

    def __call__(self, event: Event) -> dict[str, Tensor]:
        view = self.view
        step = (
            f"the {'entry to' if event.edge == 'in' else 'exit from'} {event.layer or 'the model'}"
        )
        serials = view.ranks.exchange(step, event.serials)[view.position]
        edge, width = self._split.get(event.layer, (None, 0))
        if edge == event.edge:
            self._widths.add(width)
        elif edge == "in":
            self._widths.clear()
        tensors = {}
        mine: dict[str, Any] = {}  # the index of what this rank holds of each
        for slot, native in event.tensors.items():
            copies = view.copies(f"{step}, {slot}", native)
            widths = [copy.shape[-1] for copy in copies if copy.shape]
            fits = len({copy.shape[:-1] for copy in copies}) == 1 and sum(widths) in self._widths
            if edge == event.edge and widths != [width] and len(copies) == 1:  # equal by chance
                count = len(view.ranks.members)
                copies, widths = copies * count, widths * count
                fits = sum(widths) == width
            share = fits and len(copies) > 1 and edge in (None, event.edge)
            if self._shares.setdefault(serials[slot], share) and share:
                whole = np.concatenate([copy.data for copy in copies], axis=-1)
                start = sum(widths[: view.ranks.own])
                tensors[slot] = Tensor(whole, copies[0].dtype)
                mine[slot] = (..., slice(start, start + widths[view.ranks.own]))
            else:
                tensors[slot], same = view.choose(copies)
                mine.update({slot: (...,)} if same else {})
        patches = self.hook(Event(event.layer, event.edge, tensors, serials)) or {}
        return {
            slot: view.share_of(event.tensors[slot], Tensor(new.data[mine[slot]], new.dtype))
            for slot, new in patches.items()
            if slot in mine
        }
