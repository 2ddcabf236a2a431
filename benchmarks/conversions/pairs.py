"""Every pair, by name."""

from . import flax_pairs, keras_pairs, later, torch_pairs  # noqa: F401 (importing registers them)
from .pair import PAIRS

LATER = [name for name, build in PAIRS.items() if build.__module__ == later.__name__]

__all__ = ["LATER", "PAIRS"]
