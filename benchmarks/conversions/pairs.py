"""Every pair, by name."""

from . import flax_pairs, keras_pairs, torch_pairs  # noqa: F401 (importing registers the pairs)
from .pair import PAIRS

LATER: list[str] = []

__all__ = ["LATER", "PAIRS"]
