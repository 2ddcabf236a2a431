"""Copies weights across names, layouts and frameworks, or refuses and says which rule to add."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import numpy as np

from ..core.tensors import Tensor, is_inexact
from ..errors import UsageError
from ..runners.models import open_model
from .ambiguities import notes, refusal
from .links import Link, built
from .live import Live
from .mapping import WeightMap, build_map
from .rules import Rules


def transfer(source: Any, target: Any, *, rules: Rules | None = None) -> WeightMap:
    """Copy every weight of `source` into `target`, and return the map, which prints as a table.

    Raises `UsageError`, with the target as it was, unless every weight has a sure place.

    Args:
        source, target: Models, in any two frameworks.
        rules: For what cannot be worked out: `{target: source}` by the names of weights or layers,
            `{target: (sources, function)}`, `{target: None}` to leave a weight as it is, or
            `{None: sources}` to drop some.

    Example:
        >>> transfer(model, port)["0.weight"]
        ('0.weight',)
    """
    __tracebackhide__ = True
    left, right = (
        Live(open_model(model, label), label)
        for model, label in ((source, "source"), (target, "target"))
    )
    found = build_map(left, right, rules, use_values=False)
    if message := refusal(found):
        raise UsageError(message)
    found.notes = notes(found)
    made: dict[str, Tensor] = {}
    for link in found.links.values():
        tensor = checked(link, left)
        earlier = made.setdefault(name := link.target.first_name, tensor)
        if earlier is not tensor and earlier.data.tobytes() != tensor.data.tobytes():
            raise UsageError(
                f"the target ties {link.target.name!r} to {name!r}, but their sources differ; "
                f"untie them, or keep the first with rules={{{link.target.name!r}: None}}"
            )
    with ExitStack() as undo:
        while made:
            name, tensor = made.popitem()
            before = right.model.read(name).copy()
            right.model.write(name, tensor)
            undo.callback(right.model.write, name, before)
        undo.pop_all()
    return found


def checked(link: Link, source: Live) -> Tensor:
    tensor, dtype = built(link, source.values), link.target.dtype
    with np.errstate(invalid="ignore"):
        cast = tensor.astype(dtype)
    before, after = tensor.values(), cast.values()
    if cast is not tensor and not (
        np.array_equal(np.isfinite(before), np.isfinite(after))
        if is_inexact(dtype)
        else np.array_equal(before, after)
    ):
        raise UsageError(
            f"the values for {link.target.name!r} do not fit its dtype, {dtype}; "
            f"build the target in {tensor.dtype}"
        )
    return cast
