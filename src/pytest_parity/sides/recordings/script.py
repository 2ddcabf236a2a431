"""What recording and replaying share: the key of each request, given all that came before it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ... import backends
from ..proxy import Channel, Proxy, Remote, remote_of
from ..specs import Spec
from ..worker.codec import Encoder, stored
from .keys import Describer, digest, portable
from .scopes import EXTRA

# The answers to these may depend on every earlier one, since a model may keep state.
ACTS = ("call", "gradients", "setattr", "write", stored("perturbed"), "rounded", "seeded")
# A check asks for these whenever it needs them, so a key must not depend on when that is.
FACTS = ("precision", "layers", "read", "fingerprints", "config")
RUNS = ("call", "gradients")
CONTEXTS = ("enter", "intercept", "exit")
ROOT = "root"
CHANGES = "+changes"  # after the key of a call: what it did to its arguments
UNREAD = ["other", None]
ARGUMENTS_SHOWN = 4


@dataclass(frozen=True)
class Subject:
    """Whose recording it is."""

    path: Path
    root: Path
    test: str
    spec: Spec  # as it was written

    @property
    def label(self) -> str:
        return portable(str(self.path), self.root)

    @property
    def identity(self) -> dict[str, str]:
        options = Describer(self.root, files=False)(dict(sorted(self.spec.options.items())))
        spec = portable(str(self.spec), self.root)
        return {"test": self.test, "spec": spec, "options": digest(options)}


def kind_of_request(operation: str, args: tuple[Any, ...]) -> str:
    return str(args[1]) if operation in ("model", "enter") else operation


class Script:
    """A place in the test's sequence of calls to the reference."""

    def __init__(self, root: Path) -> None:
        self.describe = Describer(root)
        self.chain = ""
        self.calls: list[str] = []
        self._earlier: list[str] = []  # the chain as it was before each call

    def peek(self, operation: str, args: tuple[Any, ...]) -> str:
        """The key that a request would have here."""
        kind, extra = kind_of_request(operation, args), EXTRA.get()
        if kind in FACTS:
            return digest(kind, self.describe(args))
        if extra is None:
            return digest(self.chain, operation, self.describe(args))
        # A rerun's label says which weights are altered, better than the candidate's names do.
        asked = kind if operation in CONTEXTS else self.describe(args)
        return digest(extra.chain or [self.chain, extra.label], operation, asked)

    def key(self, operation: str, args: tuple[Any, ...], path: str) -> str:
        """The request's key. If it may change the reference, later keys depend on it."""
        key, extra = self.peek(operation, args), EXTRA.get()
        if kind_of_request(operation, args) in ACTS:
            if extra is None:
                self._earlier.append(self.chain)
                self.chain = key
                self.calls.append(call_text(operation, args, path))
            elif extra.is_ordered:
                extra.chain = key
        return key

    def keys_elsewhere(
        self, operation: str, args: tuple[Any, ...], others: Iterable[str]
    ) -> Iterator[str]:
        """The request's key at each earlier place, the latest first, and then after `others`."""
        asked = self.describe(args)
        for chain in (*reversed(self._earlier), *others):
            yield digest(chain, operation, asked)

    def aside(self, label: Any, chain: str | None) -> str:
        """The key of something that a check stores for itself: at that place, or else at this."""
        return digest(self.chain if chain is None else chain, "aside", self.describe(label))


def call_text(operation: str, args: tuple[Any, ...], path: str) -> str:
    """A request as the test wrote it, near enough."""
    if operation in RUNS:
        call = f"{remote_of(args[0]).path}({_arguments(*args[-3:-1])})"
        return f"the gradients of {call}" if operation == "gradients" else call
    if path:
        return path
    subject = f"{remote_of(args[0]).path}, " if isinstance(args[0], Proxy) else ""
    rest = args[2] if operation in ("model", "enter") else args[1:]
    return f"{kind_of_request(operation, args)}({subject}{', '.join(map(_brief, rest))})"


def _arguments(args: Iterable[Any], kwargs: dict[str, Any]) -> str:
    parts = [*map(_brief, args), *(f"{name}={_brief(value)}" for name, value in kwargs.items())]
    if len(parts) > ARGUMENTS_SHOWN:
        parts = [*parts[:ARGUMENTS_SHOWN], "..."]
    return ", ".join(parts)


def _brief(value: Any) -> str:
    if backends.is_tensor(value):
        tensor = backends.export(value)
        return f"{tensor.dtype}{list(tensor.shape)}"
    is_plain = value is None or type(value) in (bool, int, float, str)
    return repr(value) if is_plain and len(repr(value)) < 40 else type(value).__name__


def encode(value: Any, other: Any, *, holds: bool = False) -> tuple[Any, list[Any]]:
    """With buffers of its own, which later writes to `value` do not reach."""
    encoder = Encoder(other, holds=holds)
    body = encoder.encode(value)
    return body, [buffer.copy() for buffer in encoder.buffers]


def proxy_for(channel: Channel, held: dict[str, Any], path: str) -> Proxy:
    number = held["object"]
    return Proxy(
        Remote(channel, path, number, number, held["type"], held["framework"], held["method"])
    )
