"""Tensors that any runtime dumped into a folder."""

from ..protocol import Backend, Capability, Scheme

# Its library is its own module, so that nothing is imported until a dump is loaded.
BACKEND = Backend(
    "trace",
    (f"{__name__}.dump",),
    f"{__name__}.dump",
    Capability.OBSERVE,
    schemes={"trace": Scheme(f"{__name__}.dump:load")},
)
