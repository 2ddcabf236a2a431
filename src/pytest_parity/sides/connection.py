"""Requests to a worker, with proxies for what stays there."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from ..backends import runs
from ..errors import UsageError, WorkerError
from .callbacks import Callbacks
from .process import Process
from .proxy import Proxy, Remote, remote_of
from .recordings.archive import NO_ARCHIVE, Archive
from .worker import changes, codec


class Connection:
    """The `Channel` to a live worker."""

    is_remote = True
    is_recording = False

    def __init__(self, python: str) -> None:
        self.process = Process(python)
        self._callbacks = Callbacks()
        self._released: list[int] = []
        self._lock = threading.RLock()

    @property
    def alive(self) -> bool:
        return self.process.alive

    def archive(self, model: Proxy) -> Archive:
        return NO_ARCHIVE

    def request(self, operation: str, *args: Any, path: str = "") -> Any:
        __tracebackhide__ = True
        if operation in ("call", "gradients"):
            options, log = runs.current()
            value, theirs, made = self.request("logged", options, operation, args, path=path)
            log.add(theirs)
            changes.apply(args[1:3], made)
            return value
        with self._lock:
            kind, value = self._exchange(operation, args, path)
            while kind == "callback":
                try:
                    result = self._callbacks.call(*value)
                except BaseException:
                    self._exchange("abandon", None, path)
                    raise
                kind, value = self._exchange("result", result, path)
        if kind == "usage":
            raise UsageError(value)
        if kind == "error":
            raise WorkerError(f"in {self.process.python}:\n{value.rstrip()}")
        return value

    def offering(self, function: Callable[[Any], Any]) -> AbstractContextManager[int]:
        return self._callbacks.offering(function)

    def _exchange(self, kind: str, value: Any, path: str) -> tuple[str, Any]:
        encoder = codec.Encoder(self._handle_of)
        body = encoder.encode(value)
        released = [self._released.pop() for _ in range(len(self._released))]
        (kind, body), buffers = self.process.exchange([kind, body, released], encoder.buffers)
        return kind, codec.decode(body, buffers, lambda held: self._proxy(held, path))

    def _proxy(self, held: dict[str, Any], path: str) -> Proxy:
        remote = Remote(self, path, **held)
        weakref.finalize(remote, self._released.append, remote.handle)
        return Proxy(remote)

    def _handle_of(self, value: Any) -> int:
        if isinstance(value, Proxy) and remote_of(value).channel is self:
            return remote_of(value).handle
        raise UsageError(
            f"a {type(value).__name__} cannot be sent to {self.process.python}; pass tensors and "
            "plain values, or name code that must run there as 'py:module:function'"
        )
