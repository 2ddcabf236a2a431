"""Copies weights across names, layouts and frameworks, or refuses and says why."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from ..errors import UsageError
from ..seals import write_sealed
from ..sides.calls import check_call
from ..sides.inputs import Inputs
from ..sides.models import as_model, open_model
from ..sides.side import Side
from ..weights.live import Live
from ..weights.models.pair_weights import pair_by_structure
from ..weights.models.weight_map import WeightMap
from ..weights.rules import Rules
from .notes import notes
from .refusal import refusal
from .running import by_running
from .script import script_of
from .stored import stored_source
from .writer import Writer

BY_RUNNING = "Give inputs=, and it will settle this by running both models."
UNCHECKED = "unchecked: it went by names and shapes; give inputs= to settle and check it by running"


@dataclass(repr=False)
class Transfer(WeightMap):
    """From each weight of the target to those of the source that make it. Prints as a table."""

    def __repr__(self) -> str:
        status = f"checked: {self.checked}" if self.checked else UNCHECKED
        return f"{super().__repr__()}\n{status}"

    def script(self, path: str | os.PathLike[str]) -> None:
        """Write a converter for the source's checkpoint, which does not need this package."""
        write_sealed(os.fspath(path), script_of(self), "script")


def transfer(
    source: Any,
    target: Any,
    *,
    rules: Rules | None = None,
    inputs: Any = None,
    ref_call: Callable[..., Any] | str | None = None,
    cand_call: Callable[..., Any] | str | None = None,
    mask: Any = None,
) -> Transfer:
    """Copy every weight of `source` into `target`, and return the map, which prints as a table.

    Raises `UsageError`, with the target as it was, unless every weight has a sure place.

    Args:
        source, target: Models, in any two frameworks. With no inputs, the source may also be a
            state dict or a checkpoint.
        rules: For what cannot be worked out: `{target: source}` by the names of weights or layers,
            `{target: (sources, function)}`, `{target: None}` to leave a weight as it is, or
            `{None: sources}` to drop some. A `*` stands for the same text in each name of a rule.
        inputs: With these, doubts are settled by running both models, and the result is checked.
        ref_call, cand_call, mask: How to call the source and the target, as in `bisect`.

    Example:
        >>> transfer(model, port, inputs=x)["0.weight"]
        ('0.weight',)
    """
    __tracebackhide__ = True
    if inputs is None:
        if ref_call or cand_call or mask is not None:
            raise UsageError("the calls and the mask are for running the models; give inputs= too")
        return by_names(source, target, rules, BY_RUNNING)
    if _is_stored(source):
        raise UsageError("a checkpoint cannot be run; load it as a model, or leave out inputs=")
    given = Inputs.of(inputs)
    check_call("ref_call", ref_call, given)
    check_call("cand_call", cand_call, given)
    reference = Side.calling("reference", source, ref_call, given)
    candidate = Side.calling("candidate", target, cand_call, given)
    return between_sides((reference, candidate), rules, mask)


def by_names(source: Any, target: Any, rules: Rules | None, how_to_run: str) -> Transfer:
    """`how_to_run` is the remedy for a doubt, which running the models would settle."""
    live_target = Live(open_model(target, "target"), "target")
    if _is_stored(source):
        with stored_source(source, live_target) as stored:
            return _by_structure(stored, live_target, rules, how_to_run)
    live_source = Live(open_model(source, "source"), "source")
    return _by_structure(live_source, live_target, rules, how_to_run)


def between_sides(sides: tuple[Side, Side], rules: Rules | None, mask: Any) -> Transfer:
    return _result(by_running(sides, rules, mask))


def _is_stored(source: Any) -> bool:
    return isinstance(source, (str, os.PathLike, Mapping)) and not as_model(source)


def _by_structure(source: Live, target: Live, rules: Rules | None, how_to_run: str) -> Transfer:
    weight_map = pair_by_structure(source, target, rules, use_values=False)
    message = refusal(weight_map, how_to_run)
    if message:
        raise UsageError(message)
    with Writer(source, target) as writer:
        for link in weight_map.links.values():
            name = link.target.first_name
            if name not in writer.written:
                writer.put(name, link.term)
            elif not writer.holds(name, link.term):
                raise UsageError(
                    f"the target ties {link.target.name!r} to {name!r}, but their sources differ; "
                    "untie them in the target"
                )
    return _result(weight_map)


def _result(weight_map: WeightMap) -> Transfer:
    weight_map.notes = [*notes(weight_map), *weight_map.notes]
    return Transfer(*(getattr(weight_map, field.name) for field in fields(weight_map)))
