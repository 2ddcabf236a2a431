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
        self._released: list[int] = []  # handles whose proxies are gone, to send with a request
        self._lock = threading.RLock()

    @property
    def alive(self) -> bool:
        return self.process.alive

    def archive(self, model: Proxy) -> Archive:
        return NO_ARCHIVE

    def request(self, operation: str, *args: Any, path: str = "") -> Any:
        __tracebackhide__ = True
        if operation in ("call", "gradients"):
            return self._request_run(operation, args, path)
        with self._lock:
            kind, value = self._exchange(operation, args, path)
            while kind == "callback":
                callback, argument = value
                kind, value = self._answer_callback(callback, argument, path)
        if kind == "usage":
            raise UsageError(value)
        if kind == "error":
            raise WorkerError(f"in {self.process.python}:\n{value.rstrip()}")
        return value

    def _request_run(self, operation: str, args: tuple[Any, ...], path: str) -> Any:
        """The run's options go to the worker. Its log comes back, and what it did to its inputs."""
        __tracebackhide__ = True
        options, log = runs.current()
        value, worker_log, edits = self.request("logged", options, operation, args, path=path)
        log.add(worker_log)
        call_inputs = args[1:3]  # of a call: (function, args, kwargs, ...)
        changes.apply(call_inputs, edits)
        return value

    def _answer_callback(self, callback: int, argument: Any, path: str) -> tuple[str, Any]:
        """Sends the callback's result, and returns the worker's next message."""
        __tracebackhide__ = True
        try:
            result = self._callbacks.call(callback, argument)
        except BaseException:
            self._exchange("abandon", None, path)  # or the worker would wait for the result
            raise
        return self._exchange("result", result, path)

    def offering(self, function: Callable[[Any], Any]) -> AbstractContextManager[int]:
        return self._callbacks.offering(function)

    def _exchange(self, kind: str, value: Any, path: str) -> tuple[str, Any]:
        encoder = codec.Encoder(self._handle_of)
        body = encoder.encode(value)
        message = [kind, body, self._take_released()]
        (reply_kind, reply_body), buffers = self.process.exchange(message, encoder.buffers)
        reply = codec.decode(reply_body, buffers, lambda held: self._proxy(held, path))
        return reply_kind, reply

    def _take_released(self) -> list[int]:
        # One by one, since a garbage collection may add another at any moment.
        return [self._released.pop() for _ in range(len(self._released))]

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
