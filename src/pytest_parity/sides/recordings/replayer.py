"""The channel that answers from a recording, with no reference behind it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

import numpy as np

from ... import backends
from ...backends import runs
from ...backends.runs import RunLog
from ...core.tensors import Tensor
from ...core.trees import map_leaves
from ...errors import UsageError, WorkerError
from ..proxy import Proxy
from ..worker import changes, codec
from ..worker.wire import WireError
from . import store
from .archive import Archive, T
from .checkpoints import changed_files
from .factories import changed_parts, with_files
from .origins import changed_functions, changed_libraries
from .questions import function_asked_in, is_question
from .reading import watched
from .scopes import (
    EXTRA,
    RENEW,
    RecordingError,
    Unanswered,
    Unavailable,
    in_any_order,
    is_off_the_record,
    on_the_record,
)
from .script import (
    ACTS,
    CHANGES,
    CONTEXTS,
    FACTS,
    ROOT,
    RUNS,
    Script,
    Subject,
    call_text,
    kind_of_request,
    proxy_for,
)

_UNREAD = object()
_ANY_FUNCTION = {"object": -1, "type": "function", "framework": None, "method": False}
LACKING = (
    "the recording lacks a rerun of the reference that a check asked for, so that check may be "
    "less exact than a live one; renew it with --parity-record"
)


def _log(stored: dict[str, Any]) -> RunLog:
    log = RunLog()
    log.add(RunLog(**stored))  # so that a damaged one fails here
    return log


class Replayer:
    alive = True
    is_remote = False
    is_recording = True

    def __init__(self, subject: Subject) -> None:
        self.subject, self.script = subject, Script(subject.root)
        self.notes: list[str] = []
        self.failure: RecordingError | None = None  # kept, in case the test catches it
        self._frameworks: set[str] = set()  # of the models that it has given
        self._objects: dict[int, Proxy] = {}  # that it has given, by number
        try:
            self._open(store.read_manifest(subject.path))
        except store.Unreadable as error:
            self.fail(str(error))
        except RecordingError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
            self.fail(f"is damaged ({type(error).__name__}: {error})")
        except OSError as error:
            self.fail(f"cannot be checked, as {error.filename} cannot be read ({error.strerror})")

    def _open(self, manifest: dict[str, Any]) -> None:
        spec, root = self.subject.spec, self.subject.root
        self._require_identity(manifest)
        changed = changed_files(with_files(spec, manifest.get("factory_files", [])), root, manifest)
        changed += changed_parts(manifest.get("factory", {}), root)
        changed += changed_functions(manifest["functions"], root)
        if changed:
            self.fail(f"is stale: {changed[0]} has changed since it was made")
        if note := changed_libraries(manifest.get("libraries", {}), spec, root):
            self.notes.append(note)
        self.has_archive = bool(manifest.get("archive"))
        self._tensors = store.RecordedTensors(self.subject.path, manifest["files"])
        self._calls = list(manifest["calls"])
        self._answers = {key: manifest["answers"][n] for key, n in manifest["requests"].items()}
        self._logs = {key: _log(each) for key, each in manifest.get("logs", {}).items()}
        self._facts: dict[str, list[int]] = {}
        for fact, _, position in (key.partition("@") for key in self._answers if "@" in key):
            self._facts.setdefault(fact, []).append(int(position))
        self.model = self._give(ROOT, "model")

    def _require_identity(self, manifest: dict[str, Any]) -> None:
        for key, now in self.subject.identity.items():
            if manifest[key] == now:
                continue
            if key == "options":  # of which it has only a digest
                self.fail("is stale: it was made with other reference_options")
            self.fail(f"is stale: it was made with the {key} {manifest[key]}, not {now}")

    @property
    def absent(self) -> list[str]:
        """The reference's frameworks that are not installed, for which numpy stands in."""
        return sorted(name for name in self._frameworks if not backends.installed(name))

    def archive(self, model: Proxy) -> Archive:
        return _ReplayedArchive(self, model)

    def request(self, operation: str, *args: Any, path: str = "") -> Any:
        __tracebackhide__ = True
        kind = kind_of_request(operation, args)
        if operation in CONTEXTS:
            if kind in ACTS and not is_off_the_record():
                self._key_in_turn(operation, args, path)  # no answer, but later ones follow it
            return None
        if is_off_the_record() and operation == "attributes":
            # A search opens an output again, such as a cache. The comparison before it did so too.
            with on_the_record():
                return self.request(operation, *args, path=path)
        if is_off_the_record() and operation == "resolve":  # it is calling that is refused
            return proxy_for(self, _ANY_FUNCTION, path)
        if is_off_the_record() and kind not in FACTS:
            raise Unavailable("the reference is a recording, and cannot be run another way")
        key = self._key_of(operation, args, path)
        if key not in self._answers:
            self._refuse(operation, args, path)
        if key in self._logs:
            runs.current().log.add(self._logs[key])
        if key + CHANGES in self._answers:
            changes.apply(args[1:3], self._give(key + CHANGES, path))
        return self._give(key, path)

    def _key_of(self, operation: str, args: tuple[Any, ...], path: str) -> str:
        kind = kind_of_request(operation, args)
        recorded = self._as_recorded(operation, args) if kind in RUNS else args
        if EXTRA.get() is None and is_question(operation, args):
            key = self._key_of_question(operation, recorded, path)
        else:
            key = self._key_in_turn(operation, recorded, path)
        if kind not in FACTS or key not in self._facts:
            return key
        # A fact as it last was, or else as it was when it was first asked for.
        earlier = [at for at in self._facts[key] if at <= len(self.script.calls)]
        return f"{key}@{max(earlier, default=min(self._facts[key]))}"

    def _refuse(self, operation: str, args: tuple[Any, ...], path: str) -> NoReturn:
        """The recording lacks a request. That makes it stale only if the test itself made it."""
        __tracebackhide__ = True
        asked, scope = call_text(operation, args, path), EXTRA.get()
        if scope is None and is_question(operation, args):
            raise Unanswered(self._message(f"is stale for a check that needs {asked}"))
        if scope is None:
            self._fail_for_the_test(kind_of_request(operation, args), asked)
        is_a_rerun = scope.label is not None and scope.is_ordered
        if is_a_rerun and LACKING not in self.notes:
            self.notes.append(LACKING)
        raise Unavailable(f"the recording lacks {asked}")

    def _key_of_question(self, operation: str, args: tuple[Any, ...], path: str) -> str:
        """Only a question that was recorded at this very place moves the script on."""
        here = self.script.peek(operation, args)
        if here in self._answers:
            return self.script.key(operation, args, path)
        if kind_of_request(operation, args) in FACTS:  # these have one key at every place
            return here
        elsewhere = self.script.keys_elsewhere(operation, args, self._answers)
        return next((key for key in elsewhere if key in self._answers), here)

    def _key_in_turn(self, operation: str, args: tuple[Any, ...], path: str) -> str:
        """The test's request may come after questions that no check asks there any more."""
        while EXTRA.get() is None and (name := self._next_question()):
            if self.script.peek(operation, args) in self._answers:
                break
            if not self._pass_over(name):
                break
        return self.script.key(operation, args, path)

    def _next_question(self) -> str | None:
        """The function that the next recorded call was made to, if that call is a question."""
        made = len(self.script.calls)
        return function_asked_in(str(self._calls[made])) if made < len(self._calls) else None

    def _pass_over(self, name: str) -> bool:
        """Move the script past the question to this function. False if its key is not found."""
        function = self.request("resolve", name, path=f"py:{name}")
        # The manifest does not say which object was asked about, but only one gives a known key.
        for subject in self._objects.values():
            call: tuple[Any, ...] = function, (subject,), {}, None
            if self.script.peek("call", call) in self._answers:
                self.script.key("call", call, "")
                return True
        return False

    def _fail_for_the_test(self, kind: str, asked: str) -> NoReturn:
        __tracebackhide__ = True
        if kind not in ACTS:
            self.fail(f"is stale: the test asks for {asked}, which it did not when it was made")
        number = len(self.script.calls)
        if number > len(self._calls):
            was = "had no such call"
        elif self._calls[number - 1] != asked:
            was = f"had {self._calls[number - 1]} there"
        elif kind == "gradients":
            was = "gave it other values or another loss"
        else:
            was = "gave it other values"
        self.fail(f"is stale: call {number} to the reference is {asked}, and the test then {was}")

    def _as_recorded(self, operation: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """In numpy, which stands in for an absent framework, tensors may be in wider dtypes."""
        absent = [
            backend for backend in backends.declared().values() if backend.name in self.absent
        ]
        tables = [table for backend in absent for table in backend.narrows]
        if not tables:
            return args
        forms = [args, *(map_leaves(partial(_narrowed, table), args) for table in tables)]
        known = (form for form in forms if self.script.peek(operation, form) in self._answers)
        return next(known, args)

    def offering(self, function: Callable[[Any], Any]) -> AbstractContextManager[int]:
        if EXTRA.get():
            raise Unavailable("the reference is a recording, and its layers cannot be watched")
        raise Unanswered("this check must watch the reference run, so run it with --parity-live")

    def kept(self, key: str) -> Any:
        """What `Recorder.keep` stored."""
        if key not in self._answers:
            raise Unavailable("the recording lacks what a check would have kept")
        return self._give(key, "")

    def _give(self, key: str, path: str) -> Any:
        __tracebackhide__ = True
        try:
            kind, body = self._answers[key]
            if kind not in ("value", "usage", "error"):
                raise WireError("an answer is of no known kind")
            value = codec.decode(body, self._tensors, partial(self._held, path))  # type: ignore[arg-type]
        except (WireError, TypeError, ValueError) as error:
            self.fail(f"is damaged ({error})")
        if kind == "usage":
            raise UsageError(value)
        if kind == "error":
            raise WorkerError(f"when it was recorded: {value}")
        if isinstance(value, dict) and any(item is _UNREAD for item in value.values()):
            return watched(value, partial(self._require_fields, value, path))
        return value

    def _held(self, path: str, held: Any) -> Any:
        """An object that stayed with the reference, or a field that was left out."""
        if held is None:
            return _UNREAD
        if held["framework"]:
            self._frameworks.add(str(held["framework"]))
        proxy = self._objects[held["object"]] = proxy_for(self, held, path)
        return proxy

    def _require_fields(self, output: dict[Any, Any], path: str, names: Iterable[Any]) -> None:
        __tracebackhide__ = True
        for name in names:
            if output.get(name) is not _UNREAD:
                continue
            if EXTRA.get():
                raise Unavailable(f"the recording lacks {name!r}")
            self.fail(f"is stale: the test reads {name!r} of {path}, which it then did not")

    def fail(self, problem: str) -> NoReturn:
        __tracebackhide__ = True
        raise self.failing(problem) from None

    def failing(self, problem: str) -> RecordingError:
        """The first such error, since after one stale call every later one is."""
        self.failure = self.failure or RecordingError(self._message(problem))
        return self.failure

    def _message(self, problem: str) -> str:
        return f"the recording {self.subject.label} {problem}. {RENEW}"


@dataclass(frozen=True)
class _ReplayedArchive(Archive):
    replayer: Replayer
    model: Proxy
    chain: str | None = None  # the place in the script to which it is pinned

    @property
    def is_transcript(self) -> bool:  # type: ignore[override]
        return not self.replayer.has_archive

    def pinned(self) -> Archive:
        return replace(self, chain=self.replayer.script.chain)

    def kept(self, label: Any) -> Any:
        return self.replayer.kept(self.replayer.script.aside((label, self.model), self.chain))

    def recall(self, label: Any, ask: Callable[[], T], redact: Callable[[T], T] | None = None) -> T:
        try:
            value: T = self.kept(label)
        except Unavailable:
            return ask()  # a transcript may have the very question
        return value

    def asking(self) -> AbstractContextManager[None]:
        if self.is_transcript:
            return nullcontext()
        return in_any_order(self.replayer.script.aside(("asking", self.model), self.chain))

    def stale(self, why: str) -> RecordingError:
        return self.replayer.failing(f"is stale: {why}")


def _narrowed(table: Mapping[str, str], path: str, value: Any) -> Any:
    if not isinstance(value, np.ndarray) or value.dtype.name not in table:
        return value
    tensor = Tensor.of(value, table[value.dtype.name])
    return tensor if np.array_equal(tensor.values(), value, equal_nan=True) else value
