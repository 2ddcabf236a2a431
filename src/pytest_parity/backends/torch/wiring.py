"""Which layer of a torch module feeds which."""

from __future__ import annotations

from typing import Any, Iterable

from torch import nn

from ..dataflow import Flow
from ..flow_values import sources


class Wiring(Flow):
    method = "forward"

    def __init__(self, modules: Iterable[tuple[str, Any]]) -> None:
        super().__init__({id(module): path for path, module in modules if _has_weights(module)})

    def weighted(self, layer: Any) -> list[str] | None:
        if not isinstance(layer, nn.Module):
            return None
        return [self.paths[id(each)] for each in layer.modules() if id(each) in self.paths]

    def built_in(self, layer: Any, inputs: frozenset[str]) -> Any:
        if type(layer).forward is nn.MultiheadAttention.forward:  # it never calls out_proj
            return self.apply(layer.out_proj, [self.record(self.paths[id(layer)], inputs)])
        if type(layer).forward is nn.Sequential.forward:
            for child in layer:
                inputs = sources([self.apply(child, [inputs])])
            return inputs
        return None


def _has_weights(module: Any) -> bool:
    own = [*module._parameters.values(), dict(module._buffers.items()).get("running_mean")]
    return "parametrizations" in module._modules or any(each is not None for each in own)
