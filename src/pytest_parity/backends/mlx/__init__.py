"""MLX, with the loader of mlx-lm."""

from ..protocol import Backend, Scheme
from ..protocol import Capability as Can

BACKEND = Backend(
    "mlx",
    ("mlx",),
    f"{__name__}.adapter",
    Can.RERUN | Can.OBSERVE | Can.PATCH | Can.WEIGHTS | Can.FLOAT64 | Can.BACKWARD | Can.CONFIG,
    schemes={
        "mlx": Scheme(f"{__name__}.loader:load", on_hub=True, claim=f"{__name__}.folders:claim")
    },
    layout=f"{__name__}.layout",
    stock=r"mlx[/\\]nn",
    narrows=({"float64": "float32"}, {"float32": "bfloat16"}),
)
