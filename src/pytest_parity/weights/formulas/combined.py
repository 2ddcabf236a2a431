"""Two weights that another model may hold as one: an LSTM's biases, and weight norm's parts."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TypeVar

from ...core.modules import Weight
from ...core.names import normal
from ...core.tensors import Array
from ...core.terms import Term, norm_of
from ...formats.checkpoint import Entry

Named = TypeVar("Named", Weight, Entry)
SUM, FOLD = "summed", "weight norm"


def combined(how: str, first: Term, second: Term) -> Term:
    """The sum of two biases, or the kernel that a gain and a direction make."""
    if how == SUM:
        return first + second
    gain, direction = first, second
    return (direction * (gain / norm_of(direction, gain.shape))).named("fold weight norm")


def combined_values(how: str, first: Array, second: Array) -> Array:
    term = combined(how, Term.read("first", first.shape), Term.read("second", second.shape))
    return term.values({"first": first, "second": second}.__getitem__)


def combinable(weights: Iterable[Named]) -> Iterator[tuple[str, Named, Named]]:
    """Going by their names: how two are combined, and the two as `combined` takes them."""
    by_name = {normal(weight.name): weight for weight in weights}
    for name, weight in by_name.items():
        if name.endswith("_g"):
            direction = by_name.get(name.removesuffix("_g") + "_v")
            if direction and _is_gain(weight.shape, direction.shape):
                yield FOLD, weight, direction
        if "bias_ih" in name:
            second_bias = by_name.get(name.replace("bias_ih", "bias_hh"))
            if second_bias and second_bias.shape == weight.shape:
                yield SUM, weight, second_bias


def _is_gain(gain: tuple[int, ...], direction: tuple[int, ...]) -> bool:
    return len(gain) in (0, len(direction)) and all(n in (1, m) for n, m in zip(gain, direction))
