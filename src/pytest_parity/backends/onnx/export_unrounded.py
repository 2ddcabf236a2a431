"""`unrounded.py` for any model: one graph, or the several of an export."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from typing import Iterator, Mapping, Sequence

from ...core.tensors import Tensor
from ..protocol import Rounding
from . import unrounded as of_a_graph
from .export import OnnxExport
from .loader import Loaded
from .model import OnnxModel


def _parts(model: Loaded) -> list[OnnxModel]:
    return model.parts if isinstance(model, OnnxExport) else [model]


@contextmanager
def unrounded(
    model: Loaded, clips: Mapping[str, Sequence[float]], shows_ranges: bool
) -> Iterator[None]:
    with ExitStack() as stack:
        for part in _parts(model):
            names = [name for name in clips if name.startswith(part.prefix)]
            of_part = {name[len(part.prefix) :]: clips[name] for name in names}
            stack.enter_context(of_a_graph.unrounded(part, of_part, shows_ranges))
        yield


def rounding(model: Loaded) -> Rounding:
    joined: Rounding = {}, {}
    for part in _parts(model):
        kinds, ranges = of_a_graph.rounding(part)
        joined[0].update({part.prefix + name: kind for name, kind in kinds.items()})
        joined[1].update({part.prefix + name: bounds for name, bounds in ranges.items()})
    return joined


def leeway(model: Loaded, name: str) -> Tensor:
    part = next(part for part in _parts(model) if name.startswith(part.prefix))
    return of_a_graph.leeway(part, name[len(part.prefix) :])
