"""Every case, by name."""

# Importing a family registers its cases.
from benchmarks.hidden import (  # noqa: F401
    audio,
    decoders,
    diffusion,
    encoders,
    experts,
    exports,
    recurrent,
    seq2seq,
    vision,
)
from benchmarks.hidden.case import CASES

__all__ = ["CASES"]
