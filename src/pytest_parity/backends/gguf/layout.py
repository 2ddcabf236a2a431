"""How GGUF lays out its weights: as torch does."""

from __future__ import annotations

from collections.abc import Sequence

from ...core.modules import Layer
from ..layout import Unit, norm, slots


def units(layer: Layer, before: Sequence[Layer]) -> list[Unit]:
    if layer.kind in ("dense", "embedding"):
        return [Unit(layer, layer.kind, slots(layer, kernel="weight", bias="bias"))]
    return norm(layer)
