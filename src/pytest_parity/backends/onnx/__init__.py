"""ONNX graphs on onnxruntime."""

from ..protocol import Backend, Scheme
from ..protocol import Capability as Can

BACKEND = Backend(
    "onnx",
    ("onnx", "onnxruntime"),
    f"{__name__}.adapter",
    Can.RERUN | Can.OBSERVE | Can.PATCH | Can.WEIGHTS | Can.RECORD_OPS,
    schemes={
        "onnx": Scheme(
            f"{__name__}.loader:load",
            suffixes=(".onnx",),
            claim=f"{__name__}.folders:claim",
        )
    },
    layout=f"{__name__}.layout",
)
