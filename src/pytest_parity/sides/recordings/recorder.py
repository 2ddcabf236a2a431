"""The channel that passes each request on to the live reference, and keeps the answer."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...backends import conventions, runs
from ...backends.local import local_model
from ...backends.runs import RunLog
from ...core.modules import Layer
from ...core.trees import leaves
from ...errors import UsageError, WorkerError
from ..callbacks import Callbacks
from ..proxy import Proxy, own_function, remote_of
from ..worker import changes, codec
from ..worker.service import Service
from . import store
from .archive import Archive, T
from .checkpoints import describe_checkpoint
from .factories import parts_of_factory, with_files
from .keys import portable
from .origins import function_digest, installed_versions
from .reading import watched
from .scopes import EXTRA, in_any_order, is_off_the_record, off_the_record
from .script import (
    ACTS,
    CHANGES,
    CONTEXTS,
    FACTS,
    ROOT,
    RUNS,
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

    is_recording = True

    def __init__(self, subject: Subject, model: Any, budget: int) -> None:
        self.subject, self.script = subject, Script(subject.root)
        self.budget = budget  # bytes, for what one check keeps
        proxies = (leaf for leaf in leaves(model).values() if isinstance(leaf, Proxy))
        self._worker = next((remote_of(proxy).channel for proxy in proxies), None)
        self.is_remote = self._worker is not None
        self._callbacks = Callbacks()
        self._service = Service(self._callbacks.call)
        self._service.root = local_model(model)
        self._objects: list[Any] = []
        self._numbered: dict[int, int] = {}
        self._answers = {ROOT: self._answer(model)}
        self._logs: dict[str, RunLog] = {}
        self._functions: dict[str, str | None] = {}
        self._libraries = _libraries_of(model)
        self._sizes: dict[str, int] = {}  # of each distinct tensor, by its name
        self._sized: set[str] = set()  # the keys of the answers that were counted in that
        self._factory = parts_of_factory(subject.spec, subject.root)
        spec = with_files(subject.spec, self._factory.files)
        self._checkpoint, self.notes = describe_checkpoint(spec, subject.root)
        self.model = self._give(self._answers[ROOT], "model")

    @property
    def alive(self) -> bool:
        return self._worker is None or self._worker.alive

    def archive(self, model: Proxy) -> Archive:
        return _RecordedArchive(self, model, self.size())

    def request(self, operation: str, *args: Any, path: str = "") -> Any:
        __tracebackhide__ = True
        kind = kind_of_request(operation, args)
        if operation in CONTEXTS:
            if kind in ACTS and not is_off_the_record():
                self.script.key(operation, args, path)  # it has no answer, but later ones follow it
            return self._pass_on(operation, args, path)
        # Off the record, facts are still kept, but for the weights, which are too large.
        if is_off_the_record() and (kind not in FACTS or kind == "read"):
            return self._pass_on(operation, args, path)
        key = self.script.key(operation, args, path)
        if kind in FACTS:
            key += f"@{len(self.script.calls)}"
        if key not in self._answers or self._answers[key].kind != "value":
            self._record(key, operation, args, path)
        elif key in self._logs:
            runs.current().log.add(self._logs[key])
        if key + CHANGES in self._answers:
            changes.apply(args[1:3], self._give(self._answers[key + CHANGES], path))
        return self._give(self._answers[key], path)

    @contextmanager
    def offering(self, function: Callable[[Any], Any]) -> Iterator[int]:
        # A run that calls back here cannot be replayed.
        with off_the_record(), (self._worker or self._callbacks).offering(function) as number:
            yield number

    def keep(self, key: str, value: Any) -> None:
        self._answers[key] = self._answer(value)

    def size(self) -> int:
        """The bytes of the tensors so far."""
        for key in self._answers.keys() - self._sized:
            blobs: dict[str, store.Blob] = {}
            store.freeze(self._answers[key].body, self._answers[key].buffers, blobs)
            self._sizes.update({name: blob.data.nbytes for name, blob in blobs.items()})
            self._sized.add(key)
        return sum(self._sizes.values())

    def save(self) -> dict[Path, int]:
        spec, root = self.subject.spec, self.subject.root
        blobs: dict[str, store.Blob] = {}
        distinct: dict[str, int] = {}
        requests = {}
        for key, answer in self._answers.items():
            frozen = [answer.kind, store.freeze(_pruned(answer), answer.buffers, blobs)]
            requests[key] = distinct.setdefault(json.dumps(frozen), len(distinct))
        functions = {name: found for name, found in self._functions.items() if found}
        content = {
            **self.subject.identity,
            **self._checkpoint,
            "functions": functions,
            "factory": self._factory.digests,
            "factory_files": self._factory.files,
            "libraries": installed_versions(self._libraries, spec, root),
            "archive": True,
            "calls": self.script.calls,
            "requests": requests,
            "logs": {key: kept for key, log in self._logs.items() if (kept := _lasting(log))},
            "answers": list(map(json.loads, distinct)),
        }
        return store.write(self.subject.path, content, blobs)

    def _pass_on(self, operation: str, args: tuple[Any, ...], path: str) -> Any:
        """With nothing kept. The answer is still a copy, as it would be from a recording."""
        __tracebackhide__ = True
        value, changed = self._live(operation, args, path)
        changes.apply(args[1:3], self._give(self._answer(changed), path))
        return self._give(self._answer(value), path)

    def _record(self, key: str, operation: str, args: tuple[Any, ...], path: str) -> None:
        __tracebackhide__ = True
        kind, log = kind_of_request(operation, args), runs.current().log
        earlier_ties = log.ties
        try:
            value, changed = self._live(operation, args, path)
        except Exception as error:
            self._answers[key] = self._failure(error)
            raise
        self._answers[key] = self._answer(_trimmed(kind, value), watch=kind == "call")
        if changed:
            self._answers[key + CHANGES] = self._answer(changed)
        if kind in RUNS:
            self._logs[key] = RunLog()
            self._logs[key].add(replace(log, routes=[], ties=log.ties - earlier_ties))
        if kind == "resolve":
            self._functions[args[0]] = function_digest(args[0], self.subject.root)

    def _live(self, operation: str, args: tuple[Any, ...], path: str) -> tuple[Any, Any]:
        """The answer, and what a call did to its arguments."""
        __tracebackhide__ = True

        def live_object(value: Any) -> Any:
            if isinstance(value, Proxy) and remote_of(value).channel is self:
                return self._objects[remote_of(value).handle]
            if self._worker or (operation == "gradients" and value is args[1]):
                return value  # a worker's own channel says what it cannot take
            raise UsageError(
                f"type {type(value).__name__} cannot be given to a reference that is recorded, "
                "since a recording could not do to it what the reference does; pass tensors, plain "
                "values, or objects that the reference gave"
            )

        given = codec.decode(*encode(args, live_object), lambda value: value)
        with off_the_record():  # a loss that runs here may itself turn to the reference
            if self._worker:
                watch = changes.Watch(given[1:3] if operation == "call" else ())
                return self._worker.request(operation, *given, path=path), watch.changes()
            answer = getattr(self._service, operation)(*given)
            return answer, self._service.changes if operation == "call" else []

    def _failure(self, error: Exception) -> _Answer:
        if isinstance(error, UsageError):
            return _Answer(portable(str(error), self.subject.root), [], kind="usage")
        last_line = str(error).strip().rpartition("\n")[2]
        text = last_line if self._worker else f"{type(error).__name__}: {last_line}"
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


@dataclass(frozen=True)
class _RecordedArchive(Archive):
    recorder: Recorder
    model: Proxy
    size_before: int
    chain: str | None = None  # the place in the script to which it is pinned
    reserved: int | None = None

    is_writing = True

    @property
    def budget(self) -> int:  # type: ignore[override]
        return self.recorder.budget

    def pinned(self) -> Archive:
        return replace(self, chain=self.recorder.script.chain)

    def keep(self, label: Any, make: Callable[[], Any]) -> None:
        key = self.recorder.script.aside((label, self.model), self.chain)
        with off_the_record():
            self.recorder.keep(key, make())

    def recall(self, label: Any, ask: Callable[[], T], redact: Callable[[T], T] | None = None) -> T:
        with off_the_record():
            value = ask()
        self.keep(label, lambda: redact(value) if redact else value)
        return value

    def asking(self) -> AbstractContextManager[None]:
        return in_any_order(self.recorder.script.aside(("asking", self.model), self.chain))

    def rehearse(self, action: Callable[[], object]) -> None:
        action()

    def reserving(self, size: int) -> Archive:
        return replace(self, reserved=size)

    def room_for_a_search(self) -> int:
        if self.reserved is None:  # a lone search has it all, beside its outputs
            return self.budget
        return max(self.budget - self.used() - self.reserved, 0)

    def used(self) -> int:
        return self.recorder.size() - self.size_before

    def note(self, text: str) -> None:
        self.recorder.notes.append(text)


def _libraries_of(model: Any) -> list[str]:
    """Empty for a reference that is no model, such as a tokenizer."""
    with suppress(UsageError, WorkerError):
        return list(own_function(conventions.libraries, model)(model))
    return []


def _trimmed(kind: str, value: Any) -> Any:
    extra = EXTRA.get()
    if kind == "gradients" and extra and extra.largest:
        loss, gradients = value
        return loss, {name: g for name, g in gradients.items() if g.size <= extra.largest}
    if kind == "layers":
        return [_without_paths(layer) for layer in value]
    return value


def _without_paths(layer: Layer) -> Layer:
    """Where its code and its checkpoint lie differs from machine to machine."""
    settings = {
        name: value
        for name, value in layer.settings.items()
        if not (isinstance(value, str) and os.path.isabs(value))
    }
    return replace(layer, settings=settings, source=None)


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

    body = list(answer.body)  # its tag, then each name and its value
    for at in range(1, len(body), 2):
        name, value = body[at : at + 2]
        if isinstance(name, str) and name not in answer.read and size(value) > UNREAD_BYTES:
            body[at + 1] = UNREAD
    return body
