"""What recording and replaying share: the key under which each request's answer is stored.

A model may keep state, so a key is a digest of the request and of the *chain*: the key of the last
request that may have changed the reference. That key was made in the same way, so the chain stands
for all such requests so far. Users' recordings hold these keys: what is digested must not change.
"""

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

# Requests that may change the reference. The key of each becomes the new chain.
ACTS = ("call", "gradients", "setattr", "write", stored("perturbed"), "rounded", "seeded")
# A check asks for these whenever it needs them, so their keys leave out the chain.
FACTS = ("precision", "layers", "read", "fingerprints", "config")
RUNS = ("call", "gradients")
CONTEXTS = ("enter", "intercept", "exit")
_METHOD_CALLS = ("model", "enter")  # their arguments are (model, method's name, its arguments)
ROOT = "root"
CHANGES = "+changes"  # after the key of a call: what it did to its arguments
UNREAD = ["other", None]  # stored in the place of a large field that the test never read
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
    """The operation, or the name of the `Model` method that it asks for."""
    if operation in _METHOD_CALLS:
        return str(args[1])
    return operation


class Script:
    """A place in the test's sequence of calls to the reference."""

    def __init__(self, root: Path) -> None:
        self.describe = Describer(root)
        self.chain = ""
        self.calls: list[str] = []  # in words, each request that has moved the chain on
        self._earlier: list[str] = []  # the chain as it was before each call

    def peek(self, operation: str, args: tuple[Any, ...]) -> str:
        """The key that a request would have here."""
        kind, extra = kind_of_request(operation, args), EXTRA.get()
        if kind in FACTS:
            return digest(kind, self.describe(args))
        if extra is None:
            return digest(self.chain, operation, self.describe(args))
        # An extra, such as a rerun, has a chain of its own, which branches off from the test's.
        chain = extra.chain or [self.chain, extra.label]
        if operation in CONTEXTS:
            # Its arguments, such as which weights to alter, may depend on the candidate. They are
            # left out, as the extra's label already says what is altered.
            return digest(chain, operation, kind)
        return digest(chain, operation, self.describe(args))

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
        """The keys that the request would have under other chains.

        The earlier chains of this script come first, from the latest back, and then `others`.
        """
        asked = self.describe(args)
        for chain in (*reversed(self._earlier), *others):
            yield digest(chain, operation, asked)

    def aside(self, label: Any, chain: str | None) -> str:
        """The key of what a check keeps in its archive. `chain` defaults to the current one."""
        return digest(self.chain if chain is None else chain, "aside", self.describe(label))


def call_text(operation: str, args: tuple[Any, ...], path: str) -> str:
    """A request as the test wrote it, near enough."""
    if operation in RUNS:
        positional, keywords, _upcast_from = args[-3:]
        call = f"{remote_of(args[0]).path}({_arguments(positional, keywords)})"
        return f"the gradients of {call}" if operation == "gradients" else call
    if path:
        return path
    subject = f"{remote_of(args[0]).path}, " if isinstance(args[0], Proxy) else ""
    rest = args[2] if operation in _METHOD_CALLS else args[1:]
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
    """As `Encoder` does, but the buffers are copies, so later writes to `value` leave them be."""
    encoder = Encoder(other, holds=holds)
    body = encoder.encode(value)
    return body, [buffer.copy() for buffer in encoder.buffers]


def proxy_for(channel: Channel, held: dict[str, Any], path: str) -> Proxy:
    handle = identity = held["object"]  # a recording gives an object one number, for both
    return Proxy(
        Remote(channel, path, handle, identity, held["type"], held["framework"], held["method"])
    )
