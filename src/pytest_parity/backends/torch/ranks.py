"""Keeps the ranks of a sharded model in step, so that none waits for one that has gone its way.

Before each collective, the ranks tell each other what they are about to do, on a group of their
own. If one has raised or is elsewhere, they all learn of it at the same moment.
"""

from __future__ import annotations

import functools
import hashlib
import pickle
import traceback
from contextlib import contextmanager
from typing import Any, Iterator, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from ...errors import UsageError
from .tensors import unmoded

RAISED = "raised"
_COLLECTIVES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor")
# These involve one rank, or two.
_PRIVATE = ("wait", "_wrap", "send", "recv", "isend", "irecv", "mesh_")


class RankError(RuntimeError):
    """A rank raised, or ran other code than the rest."""


@functools.lru_cache(maxsize=None)
def _group(world: Any, members: tuple[int, ...]) -> Any:
    return dist.new_group(list(members), backend="gloo", use_local_synchronization=True)


class _RankMessage(NamedTuple):
    is_running: bool  # within a run of the model
    step: str
    news: Any


class Ranks:
    def __init__(self, members: list[int]) -> None:
        self.members = members
        self.position = members.index(dist.get_rank())  # of this rank
        self._group = _group(dist.group.WORLD, tuple(members))
        self._running = self._busy = False
        self._stop: Exception | None = None

    def exchange(self, step: str, news: Any = None) -> list[Any]:
        """Every rank's `news`, if all are at the same step."""
        if self._stop:
            raise self._stop
        messages = self._gathered(_RankMessage(self._running, step, news))
        if all(message.step == step for message in messages):
            return [message.news for message in messages]
        self._stop = self._why_parted(messages)
        raise self._stop

    def _gathered(self, message: _RankMessage) -> list[_RankMessage]:
        messages = [message] * len(self.members)
        with self.aside():
            # Mostly they all say the same, which one small collective shows.
            digest = hashlib.sha256(pickle.dumps(message)).digest()
            mark = torch.tensor(list(digest), device="cpu")
            marks = [torch.empty_like(mark) for _ in self.members]
            dist.all_gather(marks, mark, group=self._group)
            if not all(torch.equal(received, mark) for received in marks):
                dist.all_gather_object(messages, message, group=self._group)
        return messages

    def _why_parted(self, messages: list[_RankMessage]) -> Exception:
        by_rank = dict(zip(self.members, messages))
        places = "; ".join(f"rank {rank} is at {message.step}" for rank, message in by_rank.items())
        if not all(message.is_running for message in messages):
            return UsageError(
                f"the ranks are out of step ({places}); make the same checks on every rank, with "
                "the same reference and the same inputs"
            )
        for rank, message in by_rank.items():
            if message.step == RAISED:
                return RankError(f"on rank {rank}:\n{message.news}")
        return RankError(f"the ranks run different code: {places}")

    @contextmanager
    def aside(self) -> Iterator[None]:
        """For collectives of our own, which the ranks have already agreed on."""
        busy, self._busy = self._busy, True
        try:
            with unmoded():
                yield
        finally:
            self._busy = busy

    @contextmanager
    def running(self) -> Iterator[None]:
        """One run of the model, which ends in the same way on every rank."""
        self.exchange("the start of a run")
        self._running = True
        try:
            with _Announcing(self):
                yield
            self.exchange("the end of a run")
        except Exception as error:
            frame = traceback.format_tb(error.__traceback__)[-1]
            try:
                self.exchange(RAISED, f"{frame}{type(error).__name__}: {error}")
            except RankError as stop:  # anew, so that every rank has the same traceback
                raise RankError(str(stop)) from None
            raise
        finally:
            self._running = False
            if isinstance(self._stop, RankError):  # it ends this run, and the next starts afresh
                self._stop = None

    def announce(self, operation: Any) -> None:
        name = operation.__name__.partition(".")[0]
        if not self._busy and operation.namespace in _COLLECTIVES and not name.startswith(_PRIVATE):
            self.exchange(name)


class _Announcing(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, ranks: Ranks) -> None:
        super().__init__()
        self.ranks = ranks

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, DTensor) for kind in types):
            return NotImplemented  # it comes back as local operations and collectives
        self.ranks.announce(func)
        return func(*args, **(kwargs or {}))
