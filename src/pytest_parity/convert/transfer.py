"""Copies weights across names, layouts and frameworks, or refuses and says why."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, fields
from typing import Any

from ..errors import UsageError
from ..seals import write_sealed
from ..sides.calls import check_call
from ..sides.inputs import Inputs
from ..sides.models import as_model, open_model
from ..sides.side import Side
from ..weights.ambiguities import notes, refusal
from ..weights.links import built
from ..weights.live import Live
from ..weights.mapping import WeightMap, build_map
from ..weights.rules import Rules
from .running import by_running
from .script import script_of
from .stored import stored_source
from .writer import Writer, fitted

BY_RUNNING = "Give inputs=, and it will settle this by running both models."
UNCHECKED = "unchecked: it went by names and shapes; give inputs= to settle and check it by running"


@dataclass(repr=False)
class Transfer(WeightMap):
    """From each weight of the target to those of the source that make it. Prints as a table."""

    def __repr__(self) -> str:
        return f"{super().__repr__()}\n{f'checked: {self.checked}' if self.checked else UNCHECKED}"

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
    right = Live(open_model(target, "target"), "target")
    with stored_source(source, right) if _is_stored(source) else nullcontext() as file:
        left = file or Live(open_model(source, "source"), "source")
        return _result(_by_names(left, right, rules, how_to_run))


def _is_stored(source: Any) -> bool:
    return isinstance(source, (str, os.PathLike, Mapping)) and not as_model(source)


def between_sides(sides: tuple[Side, Side], rules: Rules | None, mask: Any) -> Transfer:
    return _result(by_running(sides, rules, mask))


def _result(found: WeightMap) -> Transfer:
    found.notes = [*notes(found), *found.notes]
    return Transfer(*(getattr(found, each.name) for each in fields(found)))


def _by_names(source: Live, target: Live, rules: Rules | None, how_to_run: str) -> WeightMap:
    found = build_map(source, target, rules, use_values=False)
    if message := refusal(found, how_to_run):
        raise UsageError(message)
    with Writer(source, target) as writer:
        for link in found.links.values():
            name, tensor = link.target.first_name, built(link, source.values)
            if name not in writer.written:
                writer.write(name, tensor)
            elif (
                fitted(tensor, name, link.target.dtype).data.tobytes()
                != target.model.read(name).data.tobytes()
            ):
                raise UsageError(
                    f"the target ties {link.target.name!r} to {name!r}, but their sources differ; "
                    "untie them in the target"
                )
    return found
