"""The other interpreter's process, and the private pipes to it."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import site
import subprocess
import sys
import tempfile
import weakref
from pathlib import Path
from typing import IO, Any

from ..core.tensors import Array
from ..errors import UsageError, WorkerError
from .worker import wire

# Imports this package by its path. Putting its parent folder on the worker's path would bring
# this interpreter's numpy and frameworks with it.
_BOOT = """
import importlib.util, sys
if sys.version_info < (3, 8):
    sys.exit("pytest-parity needs Python 3.8 or later here")
if importlib.util.find_spec("numpy") is None:
    sys.exit("numpy is not installed here; install it")
home, requests, answers, lifeline = sys.argv[1:5]
sys.path.extend(sys.argv[5:])
del sys.argv[1:]
spec = importlib.util.spec_from_file_location(
    "pytest_parity", home + "/__init__.py", submodule_search_locations=[home])
sys.modules["pytest_parity"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["pytest_parity"])
from pytest_parity.sides.worker.main import main
main(int(requests), int(answers), int(lifeline))
"""
# The most that Linux allows by default. The usual 64 KB makes tensors several times slower.
PIPE_BYTES = 1 << 20
# How often a silent worker is checked for life: a child of its own may hold the pipe open.
POLL_SECONDS = 0.25
# An interpreter with a framework loaded closes its pipes some time before it has exited.
EXIT_SECONDS = 2
LOG_LINES = 20
LOG_BYTES = 4000


class Process:
    def __init__(self, python: str) -> None:
        if os.name != "posix":
            raise UsageError("a model in another interpreter needs Linux or macOS; use WSL")
        self.python = python
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        their_requests, self._requests = _pipe()
        self._answers, their_answers = _pipe()
        their_lifeline, lifeline = os.pipe()
        theirs = (their_requests, their_answers, their_lifeline)
        ours = (self._requests, self._answers, lifeline)
        home = str(Path(__file__).parents[1])
        try:
            self._child = subprocess.Popen(
                [python, "-u", "-c", _BOOT, home, *map(str, theirs), *_project_paths()],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=theirs,
                env={k: v for k, v in os.environ.items() if k != "PYTHONHOME"},
                start_new_session=True,  # so that its own children can be ended with it
            )
        except OSError as error:
            for descriptor in ours:
                os.close(descriptor)
            self._log.close()
            raise UsageError(f"cannot start {python} ({error.strerror}); name a Python") from None
        finally:
            for descriptor in theirs:
                os.close(descriptor)
        os.set_blocking(self._requests, False)
        self._end = weakref.finalize(self, _end, os.getpid(), self._child, ours, self._log)
        self._epitaph = f"the worker in {python} has been closed; load the model again"

    @property
    def alive(self) -> bool:
        return self._end.alive

    def close(self) -> None:
        self._end()

    def exchange(self, body: Any, buffers: list[Array]) -> tuple[Any, list[Array]]:
        """Send one message and wait for the next."""
        if not self.alive:
            raise WorkerError(self._epitaph)
        message = wire.frame(body, buffers)
        try:
            wire.send(self._write, message)
            return wire.receive(self._read_into)
        except (EOFError, BrokenPipeError, wire.WireError) as error:
            self._epitaph = self._describe_death(error)
            self.close()
            raise WorkerError(self._epitaph) from None
        except BaseException:  # Ctrl-C or a timeout: the pipe is now in mid-message
            self.close()
            raise

    def _write(self, view: memoryview) -> int:
        self._wait(self._requests, select.POLLOUT)
        try:
            return os.write(self._requests, view)
        except BlockingIOError:  # there is room, but too little for a write that must be atomic
            return 0

    def _read_into(self, view: memoryview) -> int:
        self._wait(self._answers, select.POLLIN)
        return os.readv(self._answers, [view])

    def _wait(self, descriptor: int, event: int) -> None:
        poll = select.poll()
        poll.register(descriptor, event)
        while not poll.poll(POLL_SECONDS * 1000):
            if self._child.poll() is not None:
                raise EOFError

    def _describe_death(self, error: Exception) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(EXIT_SECONDS)
        code = self._child.returncode
        if code is None:
            how = f"stopped answering ({str(error) or 'it closed its pipe'})"
        elif code == -signal.SIGKILL:
            how = "died of SIGKILL, which often means that memory ran out"
        elif code < 0:
            how = f"died of signal {-code} ({signal.strsignal(-code)})"
        else:
            how = f"died with exit {code}"
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - LOG_BYTES))
        lines = self._log.read().decode(errors="replace").splitlines()[-LOG_LINES:]
        output = "".join(f"\n  {line}" for line in lines)
        said = f"Its last output:{output}" if lines else "It printed nothing."
        return f"the worker in {self.python} {how}. {said}"


def _pipe() -> tuple[int, int]:
    import fcntl

    ends = os.pipe()
    with contextlib.suppress(AttributeError, OSError):
        fcntl.fcntl(ends[1], fcntl.F_SETPIPE_SZ, PIPE_BYTES)
    return ends


def _project_paths() -> list[str]:
    """The folders on this interpreter's path that hold the user's code, not installed packages."""
    libraries = [os.path.dirname(os.__file__), site.getusersitepackages(), *site.getsitepackages()]
    paths = [os.path.abspath(path) for path in sys.path]
    return [
        path
        for path in paths
        if os.path.isdir(path)
        and not path.endswith(("site-packages", "dist-packages"))
        and not any(Path(path).is_relative_to(library) for library in libraries)
    ]


def _end(owner: int, child: subprocess.Popen[bytes], ours: tuple[int, ...], log: IO[bytes]) -> None:
    if os.getpid() != owner:  # a fork, such as a data loader, must leave the worker alone
        return
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, signal.SIGKILL)
    child.wait()
    for descriptor in ours:
        os.close(descriptor)
    log.close()
