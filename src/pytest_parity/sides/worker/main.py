"""The worker's loop: read a request, do it, send the answer."""

from __future__ import annotations

import os
import signal
import sys
import threading
import traceback
from pathlib import Path
from typing import Any

from ...errors import UsageError
from . import codec, wire
from .service import Service


class Abandoned(BaseException):
    """The other side's callback raised, so the model's run ends here."""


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
            try:
                self.send("result", getattr(self.service, kind)(*self.decode(body, buffers)))
            except UsageError as error:
                self.send("usage", str(error))
            except (Exception, Abandoned):
                self.send("error", _traceback())

    def ask(self, callback: int, value: Any) -> Any:
        self.send("callback", (callback, value))
        return self.serve()

    def send(self, kind: str, value: Any) -> None:
        encoder = codec.Encoder(self.service.hold, holds=True)
        body = encoder.encode(value)
        message = wire.frame([kind, body], encoder.buffers)
        wire.send(lambda view: os.write(self.answers, view), message)

    def decode(self, body: Any, buffers: Any) -> Any:
        return codec.decode(body, buffers, self.service.objects.__getitem__)


def _traceback() -> str:
    kind, error, frames = sys.exc_info()
    ours = str(Path(__file__).parents[2])
    theirs = [f for f in traceback.extract_tb(frames) if not f.filename.startswith(ours)]
    return "".join(traceback.format_list(theirs) + traceback.format_exception_only(kind, error))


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
