"""The channel that answers from a recording, with no reference behind it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NoReturn

import numpy as np

from ... import backends
from ...backends import runs
from ...backends.protocol import Capability
from ...backends.runs import RunLog
from ...core.tensors import Tensor
from ...core.trees import map_leaves
from ...errors import UsageError, WorkerError
from ..proxy import Proxy
from ..worker import changes, codec
from ..worker.wire import WireError
from . import store
from .checkpoints import changed_files
from .keys import function_digest
from .questions import function_asked_in, is_question
from .reading import watched
from .scopes import EXTRA, RENEW, RecordingError, Unanswered, Unavailable, on_the_record
from .script import (
    ACTS,
    CHANGES,
    CONTEXTS,
    FACTS,
    ROOT,
    Script,
    Subject,
    call_text,
    kind_of_request,
    proxy_for,
)

_UNREAD = object()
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
    adds = Capability.REPLAY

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
        subject = self.subject
        for key, now in subject.identity.items():
            if manifest[key] != now:
                told = f"the {key} {manifest[key]}, not {now}"
                told = "other reference_options" if key == "options" else told
                self.fail(f"is stale: it was made with {told}")
        changed = changed_files(subject.spec, subject.root, manifest)
        for name, before in manifest["functions"].items():
            changed += [f"py:{name}"] * (function_digest(name, subject.root) not in (None, before))
        if changed:
            self.fail(f"is stale: {changed[0]} has changed since it was made")
        self._tensors = store.Tensors(subject.path, manifest["files"])
        self._calls = list(manifest["calls"])
        self._answers = {key: manifest["answers"][n] for key, n in manifest["requests"].items()}
        self._logs = {key: _log(each) for key, each in manifest.get("logs", {}).items()}
        self._facts: dict[str, list[int]] = {}
        for fact, _, position in (key.partition("@") for key in self._answers if "@" in key):
            self._facts.setdefault(fact, []).append(int(position))
        self.model = self._give(ROOT, "model")

    @property
    def absent(self) -> list[str]:
        """The reference's frameworks that are not installed, for which numpy stands in."""
        return sorted(name for name in self._frameworks if not backends.installed(name))

    def request(self, operation: str, *args: Any, path: str = "") -> Any:
        __tracebackhide__ = True
        kind, extra = kind_of_request(operation, args), EXTRA.get()
        unrecorded = extra is not None and extra.label is None
        if operation in CONTEXTS and (kind not in ACTS or unrecorded):
            return None
        if unrecorded and operation == "attributes":
            # A search opens an output again, such as a cache. The comparison before it did so too.
            with on_the_record():
                return self.request(operation, *args, path=path)
        if unrecorded and kind not in FACTS:
            raise Unavailable("the reference is a recording, and cannot be run another way")
        recorded = self._as_recorded(operation, args) if kind in ("call", "gradients") else args
        question = extra is None and is_question(operation, args)
        if question:
            key = self._key_of_question(operation, recorded, path)
        else:
            key = self._key_in_turn(operation, recorded, path)
        if operation in CONTEXTS:
            return None
        if kind in FACTS and key in self._facts:
            earlier = [at for at in self._facts[key] if at <= len(self.script.calls)]
            key += f"@{max(earlier, default=min(self._facts[key]))}"
        if key in self._logs:
            runs.current().log.add(self._logs[key])
        if key + CHANGES in self._answers:
            changes.apply(args[1:3], self._give(key + CHANGES, path))
        if key in self._answers:
            return self._give(key, path)
        asked = call_text(operation, args, path)
        if question:
            raise Unanswered(self._message(f"is stale for a check that needs {asked}"))
        if extra is None:
            self._fail_for_the_test(kind, asked)
        if not unrecorded and LACKING not in self.notes:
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
        elif self._calls[number - 1] == asked:
            was = "gave it other values" + " or another loss" * (kind == "gradients")
        else:
            was = f"had {self._calls[number - 1]} there"
        self.fail(f"is stale: call {number} to the reference is {asked}, and the test then {was}")

    def _as_recorded(self, operation: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """In numpy, which stands in for an absent framework, tensors may be in wider dtypes."""
        absent = (each for each in backends.declared().values() if each.name in self.absent)
        forms = [map_leaves(partial(_narrowed, to), args) for each in absent for to in each.narrows]
        known = (f for f in (args, *forms) if self.script.peek(operation, f) in self._answers)
        return next(known, args) if forms else args

    def offering(self, function: Callable[[Any], Any]) -> AbstractContextManager[int]:
        if EXTRA.get():
            raise Unavailable("the reference is a recording, and its layers cannot be watched")
        raise Unanswered("this check must watch the reference run, so run it with --parity-live")

    def kept(self, label: Any, what: str) -> Any:
        """What `Recorder.keep` stored."""
        key = self.script.aside(label)
        if key not in self._answers:
            self.fail(f"is stale: it lacks {what}")
        return self._give(key, "")

    def _give(self, key: str, path: str) -> Any:
        __tracebackhide__ = True

        def other(held: Any) -> Any:
            if held is None:
                return _UNREAD
            if held["framework"]:
                self._frameworks.add(str(held["framework"]))
            proxy = self._objects[held["object"]] = proxy_for(self, held, path)
            return proxy

        def reading(keys: Iterable[Any]) -> None:
            __tracebackhide__ = True
            for name in (name for name in keys if value.get(name) is _UNREAD):
                if EXTRA.get():
                    raise Unavailable(f"the recording lacks {name!r}")
                self.fail(f"is stale: the test reads {name!r} of {path}, which it then did not")

        try:
            kind, body = self._answers[key]
            if kind not in ("value", "usage", "error"):
                raise WireError("an answer is of no known kind")
            value = codec.decode(body, self._tensors, other)  # type: ignore[arg-type]
        except (WireError, TypeError, ValueError) as error:
            self.fail(f"is damaged ({error})")
        if kind == "usage":
            raise UsageError(value)
        if kind == "error":
            raise WorkerError(f"when it was recorded: {value}")
        pruned = isinstance(value, dict) and any(each is _UNREAD for each in value.values())
        return watched(value, reading) if pruned else value

    def fail(self, problem: str) -> NoReturn:
        __tracebackhide__ = True
        error = RecordingError(self._message(problem))
        self.failure = self.failure or error  # after one stale call, every later one is
        raise self.failure from None

    def _message(self, problem: str) -> str:
        return f"the recording {self.subject.label} {problem}. {RENEW}"


def _narrowed(table: Mapping[str, str], path: str, value: Any) -> Any:
    if not isinstance(value, np.ndarray) or value.dtype.name not in table:
        return value
    tensor = Tensor.of(value, table[value.dtype.name])
    return tensor if np.array_equal(tensor.values(), value, equal_nan=True) else value
