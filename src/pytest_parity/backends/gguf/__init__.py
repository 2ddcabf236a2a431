"""GGUF files on llama.cpp, through llama-cpp-python."""

from ..protocol import Backend, Scheme
from ..protocol import Capability as Can

BACKEND = Backend(
    "gguf",
    ("llama_cpp",),
    f"{__name__}.adapter",
    Can.RERUN | Can.OBSERVE | Can.PATCH | Can.WEIGHTS | Can.CONFIG,
    schemes={
        "gguf": Scheme(
            f"{__name__}.loader:load",
            suffixes=(".gguf",),
            claim=f"{__name__}.folders:claim",
            isolated=True,
        )
    },
    defaults="llama.cpp's defaults, such as an f16 KV cache and rounded activations,",
    layout=f"{__name__}.layout",
)
