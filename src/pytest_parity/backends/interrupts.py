"""Holds back Ctrl-C while a model is being put back as it was."""

from __future__ import annotations

import signal
import threading
from contextlib import ExitStack, contextmanager
from typing import Iterator


@contextmanager
def uninterrupted() -> Iterator[None]:
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield  # no other thread is interrupted
        return
    pending = []
    signal.signal(signal.SIGINT, lambda *arguments: pending.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if pending:
            handler(*pending[0])


@contextmanager
def undoing() -> Iterator[ExitStack]:
    """A stack whose callbacks all run to their end."""
    stack = ExitStack()
    try:
        yield stack
    finally:
        with uninterrupted():
            stack.close()
