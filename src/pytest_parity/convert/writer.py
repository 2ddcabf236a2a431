"""Writes weights into the target, and can put back what it held."""

from __future__ import annotations

import numpy as np

from ..core.store import Kept, Store
from ..core.tensors import Tensor, is_inexact
from ..core.terms import Term
from ..errors import UsageError
from ..weights.live import Live

# Of the memory budget, for the target's old values. The rest of them wait on disk.
ORIGINALS_SHARE = 1 / 32


class Writer:
    """As a context manager, it puts everything back unless it is left without an exception."""

    def __init__(self, source: Live, target: Live) -> None:
        self.source, self.target = source, target
        self._store = Store(ORIGINALS_SHARE)
        self._originals: dict[str, tuple[Kept, str]] = {}
        self.written: dict[str, Term] = {}

    def __enter__(self) -> Writer:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is not None:
                for name in list(self.written):
                    self.restore(name)
        finally:
            self._store.close()

    def put(self, name: str, term: Term | None) -> bool:
        """Whether that changed the weight. With no term, it gets its own values back."""
        if term is None:
            return self.restore(name)
        if self.written.get(name) == term:
            return False
        tensor = self._tensor(name, term)
        if name not in self._originals:
            original = self.target.model.read(name)
            self._originals[name] = self._store.keep(original.data), original.dtype
        self.written[name] = term
        self._set(name, tensor)
        return True

    def holds(self, name: str, term: Term) -> bool:
        """Whether the weight has the very bytes that this term would give it."""
        return (
            self._tensor(name, term).data.tobytes() == self.target.model.read(name).data.tobytes()
        )

    def restore(self, name: str) -> bool:
        if name not in self.written:
            return False
        self._set(name, self._original(name))
        del self.written[name]
        return True

    def refresh(self) -> None:
        """After a run, whose end has put each buffer back as it was at the start."""
        for name in self._originals:
            if not self.target.weights[name].buffer:
                continue
            if name in self.written:
                self._set(name, self._tensor(name, self.written[name]))
            else:
                self._set(name, self._original(name))

    def _set(self, name: str, tensor: Tensor) -> None:
        """The one place where a conversion changes a model."""
        self.target.model.write(name, tensor)

    def _original(self, name: str) -> Tensor:
        kept, dtype = self._originals[name]
        return Tensor(kept.get(), dtype)

    def _tensor(self, name: str, term: Term) -> Tensor:
        with np.errstate(all="ignore"):  # a guess may take the logarithm of any weight
            tensor = Tensor.of(term.values(self.source.values))
        dtype = self.target.weights[name].dtype
        with np.errstate(invalid="ignore"):
            cast = tensor.astype(dtype)
        if cast is not tensor and not _survives(tensor, cast):
            raise UsageError(
                f"the values for {name!r} do not fit its dtype, {dtype}; "
                f"build the target in {tensor.dtype}"
            )
        return cast


def _survives(tensor: Tensor, cast: Tensor) -> bool:
    """Floats may be rounded, but must not overflow. Other values must stay as they are."""
    before, after = tensor.values(), cast.values()
    if is_inexact(cast.dtype):
        return np.array_equal(np.isfinite(before), np.isfinite(after))
    return np.array_equal(before, after)
