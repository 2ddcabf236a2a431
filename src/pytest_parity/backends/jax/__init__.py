"""JAX, with Flax's nnx and linen modules."""

from ..protocol import Backend
from ..protocol import Capability as Can

_SINGLE = {"float64": "float32", "int64": "int32", "uint64": "uint32", "complex128": "complex64"}

BACKEND = Backend(
    "jax",
    ("jax", "jaxlib", "flax"),
    f"{__name__}.adapter",
    Can.RERUN | Can.OBSERVE | Can.PATCH | Can.WEIGHTS | Can.FLOAT64 | Can.BACKWARD | Can.RECORD_OPS,
    layout=f"{__name__}.layout",
    reader=f"{__name__}.reader",
    aliases=("flax",),
    stock=r"flax[/\\](linen|nnx)",
    narrows=(_SINGLE, {**_SINGLE, "float32": "bfloat16"}),
)
