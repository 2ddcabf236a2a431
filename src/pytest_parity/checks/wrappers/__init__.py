"""Makes plain sides of the other kinds, once, before a check begins."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from ...results import Check
from ...sides.side import Side
from ..compare import Criteria
from .dumped import in_one_layout
from .quantised import dequantised
from .rounded import as_rounded_then
from .wrapped import Wrapped

# It gives the sides as they are, unless one is of its kind. What it changes, it undoes on leaving.
Wrapper = Callable[[Side, Side, Criteria], AbstractContextManager[Wrapped]]

# The outermost first.
WRAPPERS: tuple[Wrapper, ...] = (as_rounded_then, dequantised, in_one_layout)


@contextmanager
def plain_sides(reference: Side, candidate: Side, criteria: Criteria) -> Iterator[Wrapped]:
    layers: list[Wrapped] = []

    def vet(check: Check) -> None:
        for layer in layers:
            layer.vet(check)

    def with_accounts(check: Check) -> Check:
        vet(check)
        for layer in reversed(layers):
            check = layer.with_account(check)
        return check

    with ExitStack() as stack:
        for wrapper in WRAPPERS:
            layers.append(stack.enter_context(wrapper(reference, candidate, criteria)))
            reference, candidate = layers[-1].sides
        yield Wrapped((reference, candidate), with_accounts, vet)
