"""What quantised weights, and a runtime's defaults, do to a correct port's outputs."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np

from .. import backends
from ..backends.protocol import Capability
from ..core.masks import Masks, select
from ..core.metrics import kl_by_row
from ..core.relative_error import relative_error
from ..core.store import Kept, Store
from ..core.taps import Calls, Event, Tap
from ..core.tensors import Tensor, kind_of
from ..sides.runs import RunError, RunSpec
from ..sides.side import Side, leaving_no_trace
from ..weights.roundings import Quantised
from .compare import Criteria, tensors_of

RANKED = 3
SPEC = RunSpec("to see what quantising costs")


class Costs:
    """Make it while the reference has its own weights, and ask it while it has the candidate's."""

    def __init__(self, reference: Side, candidate: Side, criteria: Criteria) -> None:
        self._reference, self._candidate, self._criteria = reference, candidate, criteria
        self._store, calls = Store(), Calls()
        self._results: dict[Tap, Kept] = {}
        layers = reference.models[0].layers()
        inner = {layer.path.rpartition(".")[0] for layer in layers}
        weighted = {layer.path for layer in layers if layer.weights} - inner

        def keep(event: Event) -> None:
            for arg, tap in calls.taps(event).items():
                tensor = event.tensors[arg]
                if (
                    tap.edge == "out"
                    and tap.module in weighted
                    and kind_of(tensor.dtype) == "float"
                ):
                    self._results[tap] = self._store.keep(tensor.values())

        self._original = self._run(reference, keep if Capability.PATCH in reference.can else None)

    def close(self) -> None:
        self._store.close()

    def notes(self, quantised: list[Quantised], as_it_is: bool) -> list[str]:
        output, notes = self._run(self._candidate), []
        if quantised and (cost := self._between(self._original, output)):
            notes.append(f"quantising costs {cost}")
            notes += (
                [f"the most error is added by {most}"] if (most := self._ranked(quantised)) else []
            )
        if as_it_is and (rest := self._between(self._run(self._reference), output, brief=True)):
            notes.append(f"with the same dequantised weights, the two are apart by {rest}")
        if defaults := self._candidate.models[0].backend.defaults:
            with self._candidate.models[0].deployed():
                if added := self._between(output, self._run(self._candidate)):
                    notes.append(f"{defaults} add {added}")
        return notes

    def _run(self, side: Side, hook: Any = None) -> Any:
        with suppress(RunError), leaving_no_trace(side):
            return side.watch(SPEC, hook).output
        return None

    def _ranked(self, quantised: list[Quantised]) -> str:
        """Each layer's result is put back as it was, so the next shows only its own error."""
        names = {holder: each.layer.path for each in quantised for holder in each.holders}
        added: dict[str, float] = {}
        calls = Calls()

        def measure(event: Event) -> dict[str, Tensor]:
            patches = {}
            for arg, tap in calls.taps(event).items():
                kept, tensor = self._results.get(tap), event.tensors[arg]
                if kept and kept.shape == tensor.shape:
                    patches[arg] = Tensor.of(kept.get())
                    if name := names.get(tap.module):
                        error = relative_error(patches[arg], tensor).whole
                        added[name] = max(added.get(name, 0.0), error)
            return patches

        if self._results:
            self._run(self._reference, measure)
        ranked = sorted(filter(added.get, added), key=lambda name: -added[name])[:RANKED]
        return ", ".join(f"{name} ({added[name]:.1e})" for name in ranked)

    def _between(self, ref: Any, cand: Any, brief: bool = False) -> str:
        """Of the largest output. KL and top-1 are given where that may be logits."""
        pairs = {} if ref is None or cand is None else tensors_of(ref, cand, self._criteria.ignore)
        floats = {
            path: (a, b)
            for path, (a, b) in pairs.items()
            if a.shape == b.shape and a.shape and a.size and kind_of(a.dtype) == "float"
        }
        if not floats:
            return ""
        path = max(floats, key=lambda each: floats[each][0].size)
        mask = Masks(self._criteria.mask, ref, [], backends.export).over(
            path, floats[path][0].shape
        )
        a, b = (select(each, mask) for each in floats[path])
        said = f"a relative error of {relative_error(a, b).whole:.1e}"
        if brief or not self._may_be_logits(a):
            return said
        kl = kl_by_row(a.values(), b.values())
        same = int(np.sum(a.values().argmax(-1) == b.values().argmax(-1)))
        return f"{said}, a mean KL of {kl.mean():.1e}, and top-1 agreement at {same} of {kl.size}"

    def _may_be_logits(self, output: Tensor) -> bool:
        """The last layer to give a result was a product of its width."""
        layers = {layer.path: layer for layer in self._reference.models[0].layers()}
        last = next(reversed(self._results), None)
        dense = last is None or layers[last.module].kind == "dense"
        return dense and output.shape[-1] > 1
