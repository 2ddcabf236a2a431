"""Work that the reference does in layers of its own, and a candidate may fold into one layer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ..core.trace import Activation, Call, Trace
from ..weights.layers.module_map import ModuleMap

# A convolution may have a norm and an activation folded into it.
FOLLOWERS = 2

Readers = Mapping[Activation, list[Call]]


def readers_in(trace: Trace) -> Readers:
    """For each activation, the innermost calls whose main input it is."""
    readers = defaultdict(list)
    for calls in trace.calls.values():
        for call in calls:
            main_input = call.main("in")
            if main_input and call.leaf:
                readers[main_input].append(call)
    return readers


@dataclass(frozen=True)
class Folds:
    trace: Trace
    modules: ModuleMap
    readers: Readers

    def followers(self, result: Activation) -> Iterator[tuple[Call, Activation]]:
        """The calls after a result that may be folded into its layer, each with its own result."""
        for _ in range(FOLLOWERS):
            follower = next(filter(self._may_be_folded, self.readers.get(result, ())), None)
            next_result = follower.main("out") if follower else None
            if follower is None or next_result is None:
                return
            result = next_result
            yield follower, result

    def _may_be_folded(self, call: Call) -> bool:
        """An activation function may, and so may a norm whose weights the candidate lacks."""
        if call.main("out") is call.main("in"):
            return False  # it does nothing, as dropout does in eval mode
        weights = self.modules.held.get(call.layer)
        if not weights:
            return True
        only_vectors = all(len(weight.shape) < 2 for weight in weights)
        return only_vectors and self.modules.is_unmatched(call.layer)

    def wrapper_of(self, call: Call) -> Call | None:
        """The call around this one, if all that it adds is a branch that the candidate lacks.

        That is how a layer with a LoRA adapter looks, when the candidate has merged the two.
        """
        wrapper = call.layer.rpartition(".")[0]
        if not wrapper or not self._is_the_only_paired_layer(call.layer, wrapper):
            return None
        main_input, result = call.main("in"), call.main("out")
        if main_input is None or result is None:
            return None
        has_branch = any(reader.layer != call.layer for reader in self.readers.get(main_input, ()))
        if not has_branch:
            return None
        for outer in self.trace.calls[wrapper]:
            outer_result = outer.main("out")
            same_shape = outer_result is not None and outer_result.shape == result.shape
            if same_shape and outer.main("in") is main_input:
                return outer
        return None

    def _is_the_only_paired_layer(self, layer: str, wrapper: str) -> bool:
        """Merging changes the weights, so none of those in the wrapper is in the candidate."""
        inside = {module for module in self.modules.held if module.startswith(f"{wrapper}.")}
        if len(inside) < 2 or not all(map(self.modules.is_unmatched, inside)):
            return False
        paired: set[str] = set()
        for counterparts in self.modules.by_layer.values():
            for option in counterparts.options:
                paired.update(option.modules)
        return inside & paired == {layer}
