"""A model as one side of a comparison, in another of its library's uses than the forward pass."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from ...backends import conventions
from ...results import Check
from ...sides.inputs import Inputs
from ...sides.side import Side
from ..compare import Criteria
from ..judging.end_to_end import attempted, end_to_end
from .examination import Examination
from .further_run import FurtherRun
from .pair import Pair


def side_in_use(
    pair: Pair,
    index: int,
    use: str,
    inputs: Mapping[str, Any],
    *arguments: Any,
    finish: Callable[[dict[str, Any]], Any] = dict,
) -> Side:
    """`inputs` go by the names that both sides share. `finish` is given the use's outputs."""
    model, known = pair.models[index], pair.sides[index]
    takes = {slot: route for slot, route in pair.first.routes[index].items() if route[0] in inputs}

    def call(native: Any, /, **given: Any) -> Any:
        outputs = dict(model.function(conventions.use)(native, use, given, takes, *arguments))
        if "logits" in outputs:
            for view in known.views:
                outputs["logits"] = view(outputs["logits"])
        return finish(outputs)

    side = Side.calling(model.label, model.model, call, Inputs.of(inputs))
    return replace(side, dequantised=known.dequantised).seeded(0)


def criteria_for_a_use(examination: Examination) -> Criteria:
    """The user's mask and globs are for the outputs of the forward pass."""
    return replace(examination.request.criteria, mask=None, ignore=())


class UseRun(FurtherRun):
    """Its outputs are a table by name, whatever those of the forward pass are."""

    def compared(self, name: str) -> Check | None:
        return self.judged(name, lambda: end_to_end(name, "stage", *self.sides, self.criteria))

    def _first_output(self) -> Any:
        output, _ = attempted(self.sides[1])
        return output
