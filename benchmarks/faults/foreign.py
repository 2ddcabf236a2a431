"""The layers of candidates that are neither torch nor Keras, as the adapters show them."""

from __future__ import annotations

from typing import Any

from benchmarks.faults.case import Port
from benchmarks.faults.outputs import raw_candidate_output
from pytest_parity.sides.models import open_model


def is_foreign(model: Any) -> bool:
    return open_model(model).backend.name in ("onnx", "jax")


def layers_of(model: Any) -> dict[str, Any]:
    return {layer.path: layer for layer in open_model(model).layers()}


def events_of(port: Port) -> list[tuple[str, list[bytes]]]:
    """The floats at each entry and exit. An exporter renumbers the nodes that make masks."""
    events = []

    def visit(event) -> None:
        floats = [t.data.tobytes() for t in event.tensors.values() if "float" in t.dtype]
        if floats:
            events.append((event.layer, floats))

    with open_model(port.candidate).intercept(visit):
        raw_candidate_output(port)
    return events
