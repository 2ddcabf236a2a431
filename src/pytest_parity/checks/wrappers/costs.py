"""What quantised weights, and a runtime's defaults, do to a correct port's outputs."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np

from ... import backends
from ...backends.protocol import Capability, Model
from ...core.masks import Masks, select
from ...core.metrics import kl_by_row
from ...core.relative_error import relative_error
from ...core.store import Kept, Store
from ...core.taps import Calls, Event, Hook, Tap
from ...core.tensors import Tensor, kind_of
from ...sides.runs import RunError, RunSpec
from ...sides.side import Side, leaving_no_trace
from ...weights.quantised_rows import Quantised
from ..compare import Criteria, tensors_of

# So many of the layers that add the most error are named.
WORST_LAYERS = 3
SPEC = RunSpec("to see what quantising costs")


class Costs:
    """Make it while the reference has its own weights, and ask it while it has the candidate's."""

    def __init__(self, reference: Side, candidate: Side, criteria: Criteria) -> None:
        self._reference = reference
        self._candidate = candidate
        self._criteria = criteria
        self._store = Store()
        # What each layer gave with the reference's own weights, in the order in which they ran.
        self._exact_results: dict[Tap, Kept] = {}
        hook = self._keeping_results() if Capability.PATCH in reference.can else None
        self._exact_output = output_of(reference, hook)

    def close(self) -> None:
        self._store.close()

    def notes(self, quantised: list[Quantised], as_it_is: bool) -> list[str]:
        """`as_it_is` says that the port was judged against the reference's own weights."""
        cand_output = output_of(self._candidate)
        notes = []
        if quantised:
            notes += self._cost_of_quantising(quantised, cand_output)
        if as_it_is:
            notes += self._distance_on_equal_weights(cand_output)
        notes += self._cost_of_defaults(cand_output)
        return notes

    def in_all(self) -> list[str]:
        """For a port whose weights the reference was not given."""
        cost = self._cost_in_words(self._exact_output, output_of(self._candidate))
        return [f"quantising costs {cost}"] if cost else []

    def _cost_of_quantising(self, quantised: list[Quantised], cand_output: Any) -> list[str]:
        cost = self._cost_in_words(self._exact_output, cand_output)
        if cost is None:
            return []
        notes = [f"quantising costs {cost}"]
        errors = self._errors_by_layer(quantised)
        layers = [layer for layer, error in errors.items() if error]
        worst = sorted(layers, key=lambda layer: -errors[layer])[:WORST_LAYERS]
        if worst:
            with_errors = ", ".join(f"{layer} ({errors[layer]:.1e})" for layer in worst)
            notes.append(f"the most error is added by {with_errors}")
        return notes

    def _distance_on_equal_weights(self, cand_output: Any) -> list[str]:
        tensors = self._largest_tensors(output_of(self._reference), cand_output)
        if tensors is None:
            return []
        distance = _error_in_words(*tensors)
        return [f"with the same dequantised weights, the two are apart by {distance}"]

    def _cost_of_defaults(self, cand_output: Any) -> list[str]:
        """The checks go without a runtime's shortcuts, such as llama.cpp's 16-bit cache."""
        port = self._candidate.models[0]
        if not port.backend.defaults:
            return []
        with port.deployed():
            cost = self._cost_in_words(cand_output, output_of(self._candidate))
        if cost is None:
            return []
        return [f"{port.backend.defaults} add {cost}"]

    def _keeping_results(self) -> Hook:
        layers = _innermost_layers_with_weights(self._reference.models[0])
        calls = Calls()

        def keep(event: Event) -> None:
            for arg, tap in calls.taps(event).items():
                tensor = event.tensors[arg]
                is_a_result = tap.edge == "out" and tap.module in layers
                if is_a_result and kind_of(tensor.dtype) == "float":
                    self._exact_results[tap] = self._store.keep(tensor.values())

        return keep

    def _errors_by_layer(self, quantised: list[Quantised]) -> dict[str, float]:
        """Each layer's exact result is put back, so that the next shows only its own error."""
        if not self._exact_results:
            return {}
        cand_layers = {}  # by the path of the reference's layer that holds their weights
        for weight in quantised:
            cand_layers.update(dict.fromkeys(weight.holders, weight.layer.path))
        errors: dict[str, float] = {}
        calls = Calls()

        def measure_and_patch(event: Event) -> dict[str, Tensor]:
            patches = {}
            for arg, tap in calls.taps(event).items():
                exact = self._exact_results.get(tap)
                rounded = event.tensors[arg]
                if exact is None or exact.shape != rounded.shape:
                    continue
                patches[arg] = Tensor.of(exact.get())
                layer = cand_layers.get(tap.module)
                if layer:
                    error = relative_error(patches[arg], rounded).whole
                    errors[layer] = max(errors.get(layer, 0.0), error)
            return patches

        output_of(self._reference, measure_and_patch)
        return errors

    def _cost_in_words(self, ref_output: Any, cand_output: Any) -> str | None:
        """Of the largest output. KL and top-1 are given where that may be logits."""
        tensors = self._largest_tensors(ref_output, cand_output)
        if tensors is None:
            return None
        ref, cand = tensors
        error = _error_in_words(ref, cand)
        if not self._may_be_logits(ref):
            return error
        kl = kl_by_row(ref.values(), cand.values())
        same = np.count_nonzero(ref.values().argmax(-1) == cand.values().argmax(-1))
        return f"{error}, a mean KL of {kl.mean():.1e}, and top-1 agreement at {same} of {kl.size}"

    def _largest_tensors(self, ref_output: Any, cand_output: Any) -> tuple[Tensor, Tensor] | None:
        """The largest tensor of floats that both outputs have, where the user's mask keeps it."""
        if ref_output is None or cand_output is None:
            return None
        pairs = tensors_of(ref_output, cand_output, self._criteria.ignore)
        sizes = {path: ref.size for path, (ref, cand) in pairs.items() if _can_measure(ref, cand)}
        if not sizes:
            return None
        largest = max(sizes, key=lambda path: sizes[path])
        ref, cand = pairs[largest]
        masks = Masks(self._criteria.mask, ref_output, [], backends.export)
        mask = masks.over(largest, ref.shape)
        return select(ref, mask), select(cand, mask)

    def _may_be_logits(self, output: Tensor) -> bool:
        """Logits come from a dense layer, and have several classes."""
        layers = {layer.path: layer for layer in self._reference.models[0].layers()}
        last_result = next(reversed(self._exact_results), None)
        if last_result is not None:
            # A pooler is dense too, and then the largest output is the hidden state before it.
            has_its_axes = len(self._exact_results[last_result].shape) >= len(output.shape)
            if layers[last_result.module].kind != "dense" or not has_its_axes:
                return False
        return output.shape[-1] > 1


def output_of(side: Side, hook: Hook | None = None) -> Any:
    """None if the side raises, since a cost never fails a check."""
    with suppress(RunError), leaving_no_trace(side):
        return side.watch(SPEC, hook).output
    return None


def _innermost_layers_with_weights(model: Model) -> set[str]:
    layers = model.layers()
    parents = {layer.path.rpartition(".")[0] for layer in layers}
    return {layer.path for layer in layers if layer.weights} - parents


def _can_measure(ref: Tensor, cand: Tensor) -> bool:
    is_scalar_or_empty = not ref.shape or not ref.size
    return ref.shape == cand.shape and not is_scalar_or_empty and kind_of(ref.dtype) == "float"


def _error_in_words(ref: Tensor, cand: Tensor) -> str:
    return f"a relative error of {relative_error(ref, cand).whole:.1e}"
