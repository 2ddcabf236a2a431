"""The worker's loop: read a request, do it, send the answer."""

from __future__ import annotations

import os
import signal
import sys
import threading
import traceback
from pathlib import Path
from typing import Any

from ...core.tensors import Array
from ...errors import UsageError
from . import codec, wire
from .service import Service


class Abandoned(BaseException):
    """The parent's callback raised, so the model's run ends here."""


class Server:
    def __init__(self, requests: int, answers: int) -> None:
        self.read_into = open(requests, "rb", buffering=0).readinto  # noqa: SIM115
        self.answers = answers
        self.service = Service(self.ask)

    def serve(self) -> Any:
        """Answer requests until the pipe closes, or a callback's result arrives."""
        while True:
            (kind, body, released), buffers = wire.receive(self.read_into)
            for handle in released:
                self.service.objects.pop(handle, None)
            if kind == "abandon":
                raise Abandoned
            if kind == "result":
                return self.decode(body, buffers)
            self.answer(kind, body, buffers)

    def answer(self, operation: str, body: Any, buffers: list[Array]) -> None:
        try:
            args = self.decode(body, buffers)
            result = getattr(self.service, operation)(*args)
            self.send("result", result)
        except UsageError as error:
            self.send("usage", str(error))
        except (Exception, Abandoned):
            self.send("error", _traceback())

    def ask(self, callback: int, value: Any) -> Any:
        """Call a function of the parent's, which may make requests of its own meanwhile."""
        self.send("callback", (callback, value))
        return self.serve()

    def send(self, kind: str, value: Any) -> None:
        encoder = codec.Encoder(self.service.hold, holds=True)
        body = encoder.encode(value)
        message = wire.frame([kind, body], encoder.buffers)
        wire.send(lambda view: os.write(self.answers, view), message)

    def decode(self, body: Any, buffers: list[Array]) -> Any:
        return codec.decode(body, buffers, self.service.objects.__getitem__)


def _traceback() -> str:
    """Of the exception that is being handled, without this package's frames."""
    kind, error, stack = sys.exc_info()
    package_folder = str(Path(__file__).parents[2])
    frames = traceback.extract_tb(stack)
    user_frames = [frame for frame in frames if not frame.filename.startswith(package_folder)]
    lines = traceback.format_list(user_frames) + traceback.format_exception_only(kind, error)
    return "".join(lines)


def _die_with_parent(lifeline: int) -> None:
    os.read(lifeline, 1)  # nothing is ever written: this returns when the parent is gone
    _die()


def _die() -> None:
    """With any children of the model's own: the worker leads their process group."""
    os.killpg(os.getpid(), signal.SIGKILL)


def main(requests: int, answers: int, lifeline: int) -> None:
    for descriptor in (requests, answers, lifeline):
        os.set_inheritable(descriptor, False)
    threading.Thread(target=_die_with_parent, args=(lifeline,), daemon=True).start()
    try:
        Server(requests, answers).serve()
    except (EOFError, BrokenPipeError):
        _die()
