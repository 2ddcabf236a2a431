"""Chooses the cases of a run."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Draw:
    seed: int = 0
    full: bool = False

    def sample(self, names: Iterable[str], count: int, salt: str = "") -> list[str]:
        """`count` of the names in their own order, or all of them in a full run.

        Each name is ranked by its own hash. So a new case, or a larger count, leaves the rest of
        the sample as it was, and their stored outcomes still apply.
        """
        names = list(names)
        if self.full:
            return names

        def rank(name: str) -> bytes:
            return hashlib.sha256(f"{self.seed}/{salt}/{name}".encode()).digest()

        chosen = set(sorted(names, key=rank)[:count])
        return [name for name in names if name in chosen]
