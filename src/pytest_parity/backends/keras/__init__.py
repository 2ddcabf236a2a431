"""Keras 3, Keras 2 and TensorFlow."""

from ..protocol import Backend, Scheme
from ..protocol import Capability as Can

BACKEND = Backend(
    "keras",
    ("keras", "tensorflow", "tf_keras"),
    f"{__name__}.adapter",
    # Keras computes in its own dtype, even where the code around it hands back float64.
    Can.RERUN | Can.OBSERVE | Can.PATCH | Can.WEIGHTS | Can.BACKWARD | Can.RECORD_OPS,
    schemes={"keras": Scheme(f"{__name__}.loader:load", suffixes=(".keras", ".h5", ".hdf5"))},
    layout=f"{__name__}.layout",
    reader=f"{__name__}.reader",
    aliases=("tensorflow", "tf"),
    stock=r"(tf_)?keras[/\\](src|layers|engine)",
    plumbing=("error_handler",),
)
