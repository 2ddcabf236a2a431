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

# The worker's first code, which imports this package by its path.
# Putting its parent folder on the worker's path would bring this interpreter's numpy and
# frameworks with it.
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
# So much of a dead worker's last output is shown.
LOG_LINES = 20
LOG_BYTES = 4000


class Process:
    def __init__(self, python: str) -> None:
        if os.name != "posix":
            raise UsageError("a model in another interpreter needs Linux or macOS; use WSL")
        self.python = python
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        requests_there, self._requests = _pipe()
        self._answers, answers_there = _pipe()
        lifeline_there, lifeline = os.pipe()  # the worker ends itself when this pipe closes
        worker_ends = (requests_there, answers_there, lifeline_there)
        parent_ends = (self._requests, self._answers, lifeline)
        try:
            self._child = _start(python, worker_ends, self._log)
        except OSError as error:
            _close_all(parent_ends)
            self._log.close()
            raise UsageError(f"cannot start {python} ({error.strerror}); name a Python") from None
        finally:
            _close_all(worker_ends)
        os.set_blocking(self._requests, False)
        self._end = weakref.finalize(self, _end, os.getpid(), self._child, parent_ends, self._log)
        self._why_gone = f"the worker in {python} has been closed; load the model again"

    @property
    def alive(self) -> bool:
        return self._end.alive

    def close(self) -> None:
        self._end()

    def exchange(self, body: Any, buffers: list[Array]) -> tuple[Any, list[Array]]:
        """Send one message and wait for the next."""
        if not self.alive:
            raise WorkerError(self._why_gone)
        message = wire.frame(body, buffers)
        try:
            wire.send(self._write, message)
            return wire.receive(self._read_into)
        except (EOFError, BrokenPipeError, wire.WireError) as error:
            self._why_gone = self._describe_death(error)
            self.close()
            raise WorkerError(self._why_gone) from None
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
        death = f"the worker in {self.python} {_how_it_ended(self._child.returncode, error)}"
        lines = self._last_output()
        if not lines:
            return f"{death}. It printed nothing."
        return "\n  ".join([f"{death}. Its last output:", *lines])

    def _last_output(self) -> list[str]:
        size = self._log.seek(0, os.SEEK_END)
        self._log.seek(max(0, size - LOG_BYTES))
        return self._log.read().decode(errors="replace").splitlines()[-LOG_LINES:]


def _how_it_ended(exit_code: int | None, error: Exception) -> str:
    if exit_code is None:
        why = str(error) or "it closed its pipe"
        return f"stopped answering ({why})"
    if exit_code == -signal.SIGKILL:
        return "died of SIGKILL, which often means that memory ran out"
    if exit_code < 0:
        return f"died of signal {-exit_code} ({signal.strsignal(-exit_code)})"
    return f"died with exit {exit_code}"


def _start(python: str, pipe_ends: tuple[int, ...], log: IO[bytes]) -> subprocess.Popen[bytes]:
    package_folder = str(Path(__file__).parents[1])
    boot_arguments = [package_folder, *map(str, pipe_ends), *_project_paths()]
    environment = dict(os.environ)
    environment.pop("PYTHONHOME", None)  # it would give the worker this interpreter's libraries
    return subprocess.Popen(
        [python, "-u", "-c", _BOOT, *boot_arguments],
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        pass_fds=pipe_ends,
        env=environment,
        start_new_session=True,  # so that its own children can be ended with it
    )


def _pipe() -> tuple[int, int]:
    import fcntl  # here, since Windows has no such module

    read_end, write_end = os.pipe()
    with contextlib.suppress(AttributeError, OSError):  # only Linux can widen a pipe
        fcntl.fcntl(write_end, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
    return read_end, write_end


def _close_all(descriptors: tuple[int, ...]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def _project_paths() -> list[str]:
    """The folders on this interpreter's path that hold the user's code, not installed packages."""
    paths = [os.path.abspath(path) for path in sys.path]
    return [path for path in paths if os.path.isdir(path) and not _holds_libraries(path)]


def _holds_libraries(folder: str) -> bool:
    if folder.endswith(("site-packages", "dist-packages")):
        return True
    standard_library = os.path.dirname(os.__file__)
    homes = [standard_library, site.getusersitepackages(), *site.getsitepackages()]
    return any(Path(folder).is_relative_to(home) for home in homes)


def _end(
    owner_pid: int, child: subprocess.Popen[bytes], pipe_ends: tuple[int, ...], log: IO[bytes]
) -> None:
    if os.getpid() != owner_pid:  # a fork, such as a data loader, must leave the worker alone
        return
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, signal.SIGKILL)
    child.wait()
    _close_all(pipe_ends)
    log.close()
