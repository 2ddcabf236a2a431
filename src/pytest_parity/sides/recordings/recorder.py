"""The channel that passes each request on to the live reference, and keeps the answer."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...backends import runs
from ...backends.local import local_model
from ...backends.protocol import Capability
from ...backends.runs import RunLog
from ...core.trees import leaves
from ...errors import UsageError
from ..callbacks import Callbacks
from ..proxy import Proxy, remote_of
from ..worker import changes, codec
from ..worker.service import Service
from . import store
from .checkpoints import describe_checkpoint
from .keys import function_digest, portable
from .reading import watched
from .scopes import EXTRA, off_the_record
from .script import (
    ACTS,
    CHANGES,
    CONTEXTS,
    FACTS,
    ROOT,
    UNREAD,
    Script,
    Subject,
    encode,
    kind_of_request,
    proxy_for,
)

# A smaller field of an output is kept even if the test did not read it.
UNREAD_BYTES = 1 << 16


@dataclass
class _Answer:
    body: Any
    buffers: list[Any]
    read: set[Any] | None = None  # of a mapping: the keys that were looked up
    kind: str = "value"  # or "usage" or "error", with the message as its body


class Recorder:
    """`model` is the loaded reference: an object here, or a proxy for one in a worker."""

    adds = Capability.KEEP

    def __init__(self, subject: Subject, model: Any, budget: int) -> None:
        self.subject, self.script = subject, Script(subject.root)
        self.budget = budget  # bytes, for the inner tensors of one bisect
        self.notes: list[str] = []
        far = (each for each in leaves(model).values() if isinstance(each, Proxy))
        self._worker = next((remote_of(each).channel for each in far), None)
        self.is_remote = self._worker is not None
        self._callbacks = Callbacks()
        self._service = Service(self._callbacks.call)
        self._service.root = local_model(model)
        self._objects: list[Any] = []
        self._numbered: dict[int, int] = {}
        self._answers = {ROOT: self._answer(model)}
        self._logs: dict[str, RunLog] = {}
        self._functions: dict[str, str | None] = {}
        self._checkpoint, undigested = describe_checkpoint(subject.spec, subject.root)
        self.notes += undigested
        self.model = self._give(self._answers[ROOT], "model")

    @property
    def alive(self) -> bool:
        return self._worker is None or self._worker.alive

    def request(self, operation: str, *args: Any, path: str = "") -> Any:
        __tracebackhide__ = True
        kind, extra = kind_of_request(operation, args), EXTRA.get()
        unrecorded = extra is not None and extra.label is None
        if operation in CONTEXTS and kind in ACTS and not unrecorded:
            self.script.key(operation, args, path)  # it has no answer, but later ones depend on it
        # Off the record, facts are still kept, but for the weights, which are too large.
        if operation in CONTEXTS or (unrecorded and (kind not in FACTS or kind == "read")):
            value, made = self._live(operation, args, path)
            changes.apply(args[1:3], self._give(self._answer(made), path))
            return self._give(self._answer(value), path)
        key = self.script.key(operation, args, path)
        if kind in FACTS:
            key += f"@{len(self.script.calls)}"
        log = runs.current().log
        if key not in self._answers or self._answers[key].kind != "value":
            ties = log.ties
            try:
                value, made = self._live(operation, args, path)
            except Exception as error:
                self._answers[key] = self._failure(error)
                raise
            self._answers[key] = self._answer(self._trimmed(kind, value), watch=kind == "call")
            if made:
                self._answers[key + CHANGES] = self._answer(made)
            if kind in ("call", "gradients"):
                self._logs[key] = RunLog()
                self._logs[key].add(replace(log, routes=[], ties=log.ties - ties))
            if kind == "resolve":
                self._functions[args[0]] = function_digest(args[0], self.subject.root)
        elif key in self._logs:
            log.add(self._logs[key])
        if key + CHANGES in self._answers:
            changes.apply(args[1:3], self._give(self._answers[key + CHANGES], path))
        return self._give(self._answers[key], path)

    @contextmanager
    def offering(self, function: Callable[[Any], Any]) -> Iterator[int]:
        # A run that calls back here cannot be replayed.
        with off_the_record(), (self._worker or self._callbacks).offering(function) as number:
            yield number

    def keep(self, label: Any, value: Any) -> None:
        """Store something for a check, which `Replayer.kept` gives back."""
        self._answers[self.script.aside(label)] = self._answer(value)

    def save(self) -> dict[Path, int]:
        blobs: dict[str, store.Blob] = {}
        distinct: dict[str, int] = {}
        requests = {}
        for key, answer in self._answers.items():
            frozen = [answer.kind, store.freeze(_pruned(answer), answer.buffers, blobs)]
            requests[key] = distinct.setdefault(json.dumps(frozen), len(distinct))
        content = {
            **self.subject.identity,
            **self._checkpoint,
            "functions": {name: found for name, found in self._functions.items() if found},
            "calls": self.script.calls,
            "requests": requests,
            "logs": {key: kept for key, log in self._logs.items() if (kept := _lasting(log))},
            "answers": list(map(json.loads, distinct)),
        }
        return store.write(self.subject.path, content, blobs)

    def _live(self, operation: str, args: tuple[Any, ...], path: str) -> tuple[Any, Any]:
        """The answer, and what a call did to its arguments."""
        __tracebackhide__ = True

        def inner(value: Any) -> Any:
            if isinstance(value, Proxy) and remote_of(value).channel is self:
                return self._objects[remote_of(value).handle]
            if self._worker or (operation == "gradients" and value is args[1]):
                return value  # a worker's own channel says what it cannot take
            raise UsageError(
                f"type {type(value).__name__} cannot be given to a reference that is recorded, "
                "since a recording could not do to it what the reference does; pass tensors, plain "
                "values, or objects that the reference gave"
            )

        given = codec.decode(*encode(args, inner), lambda value: value)
        with off_the_record():  # a loss that runs here may itself turn to the reference
            if self._worker:
                watch = changes.Watch(given[1:3] if operation == "call" else ())
                return self._worker.request(operation, *given, path=path), watch.changes()
            answer = getattr(self._service, operation)(*given)
            return answer, self._service.changes if operation == "call" else []

    def _trimmed(self, kind: str, value: Any) -> Any:
        extra = EXTRA.get()
        if kind == "gradients" and extra and extra.largest:
            return value[0], {name: g for name, g in value[1].items() if g.size <= extra.largest}
        if kind == "layers":  # where the code lies differs from machine to machine
            return [replace(layer, source=None) for layer in value]
        return value

    def _failure(self, error: Exception) -> _Answer:
        if isinstance(error, UsageError):
            return _Answer(portable(str(error), self.subject.root), [], kind="usage")
        said = str(error).strip().rpartition("\n")[2]
        text = said if self._worker else f"{type(error).__name__}: {said}"
        return _Answer(portable(text, self.subject.root), [], kind="error")

    def _answer(self, value: Any, *, watch: bool = False) -> _Answer:
        answer = _Answer(*encode(value, self._hold, holds=True))
        if watch and isinstance(answer.body, list) and answer.body[0] in ("dict", "record"):
            answer.read = set()
        return answer

    def _hold(self, value: Any) -> dict[str, Any]:
        about = vars(remote_of(value)) if isinstance(value, Proxy) else self._service.hold(value)
        number = self._numbered.setdefault(about["identity"], len(self._objects))
        if number == len(self._objects):
            self._objects.append(value)
        return {"object": number, **{key: about[key] for key in ("type", "framework", "method")}}

    def _give(self, answer: _Answer, path: str) -> Any:
        buffers = [buffer.copy() for buffer in answer.buffers]
        value = codec.decode(answer.body, buffers, lambda held: proxy_for(self, held, path))
        return value if answer.read is None else watched(value, answer.read.update)


def behind_the_recorder(value: Any) -> Any:
    """The live object that this stands for while it is recorded, or else None."""
    channel = remote_of(value).channel if isinstance(value, Proxy) else None
    return channel._objects[remote_of(value).handle] if isinstance(channel, Recorder) else None


def _lasting(log: RunLog) -> dict[str, Any]:
    """What a run showed of the reference's arithmetic, which decides the reruns of a replay."""
    return {name: value for name, value in vars(log).items() if value}


def _pruned(answer: _Answer) -> Any:
    """Without the large fields that the test never read, such as every layer's hidden state."""
    if answer.read is None:
        return answer.body

    def size(node: Any) -> int:
        if not isinstance(node, list) or node[0] == "other":
            return 0
        return int(answer.buffers[node[1]].nbytes) if node[0] == "tensor" else sum(map(size, node))

    body = list(answer.body)
    for at in range(1, len(body), 2):
        name, value = body[at : at + 2]
        if isinstance(name, str) and name not in answer.read and size(value) > UNREAD_BYTES:
            body[at + 1] = UNREAD
    return body
