"""Writes weights into the target, and can put back what it held."""

from __future__ import annotations

import numpy as np

from ..core.store import Kept, Store
from ..core.tensors import Tensor, is_inexact
from ..errors import UsageError
from ..weights.live import Live
from ..weights.terms import Term

# Of the memory budget, for the target's old values. The rest of them wait on disk.
ORIGINALS_SHARE = 1 / 32


class Writer:
    """As a context manager, it puts everything back unless it is left without an exception."""

    def __init__(self, source: Live, target: Live) -> None:
        self.source, self.target = source, target
        self._store = Store(ORIGINALS_SHARE)
        self._originals: dict[str, tuple[Kept, str]] = {}
        self.written: dict[str, Term | None] = {}  # None for what no term says

    def __enter__(self) -> Writer:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            for name in list(self.written) if kind else ():
                self.restore(name)
        finally:
            self._store.close()

    def put(self, name: str, term: Term | None) -> bool:
        """Whether that changed the weight. With no term, it gets its own values back."""
        if term is None:
            return self.restore(name)
        if self.written.get(name) == term:
            return False
        self.write(name, Tensor.of(term.values(self.source.values)), term)
        return True

    def write(self, name: str, tensor: Tensor, term: Term | None = None) -> None:
        cast = fitted(tensor, name, self.target.weights[name].dtype)
        if name not in self._originals:
            old = self.target.model.read(name)
            self._originals[name] = self._store.keep(old.data), old.dtype
        self.written[name] = term
        self.target.model.write(name, cast)

    def restore(self, name: str) -> bool:
        if name not in self.written:
            return False
        kept, dtype = self._originals[name]
        self.target.model.write(name, Tensor(kept.get(), dtype))
        del self.written[name]
        return True

    def refresh(self) -> None:
        """After a run, whose end has put each buffer back as it was at the start."""
        for name, (kept, dtype) in self._originals.items():
            if self.target.weights[name].buffer:
                term = self.written.get(name)
                if term is not None:
                    self.write(name, Tensor.of(term.values(self.source.values)), term)
                elif name not in self.written:
                    self.target.model.write(name, Tensor(kept.get(), dtype))


def fitted(tensor: Tensor, name: str, dtype: str) -> Tensor:
    with np.errstate(invalid="ignore"):
        cast = tensor.astype(dtype)
    before, after = tensor.values(), cast.values()
    if cast is not tensor and not (
        np.array_equal(np.isfinite(before), np.isfinite(after))
        if is_inexact(dtype)
        else np.array_equal(before, after)
    ):
        raise UsageError(
            f"the values for {name!r} do not fit its dtype, {dtype}; "
            f"build the target in {tensor.dtype}"
        )
    return cast
