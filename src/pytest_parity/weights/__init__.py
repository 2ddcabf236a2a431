"""The maps between two models' weights."""

from __future__ import annotations

from .mapping import WeightMap, pair_weights

__all__ = ["WeightMap", "pair_weights"]
