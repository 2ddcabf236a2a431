"""Checkpoint readers, the matching of weights, and their transfer."""

from __future__ import annotations

from .mapping import WeightMap, pair_weights
from .transfer import transfer

__all__ = ["WeightMap", "pair_weights", "transfer"]
