"""An exported encoder is held to the encoder of the model that it came from."""

from __future__ import annotations

from ...backends import conventions
from ...errors import UsageError
from ...inputs.declared import Models
from ...inputs.shipped import ShippedModel
from ...verdict.gaps import Gap
from ...verdict.kinds import GapKind


def with_lone_encoder(reference: ShippedModel, candidate: ShippedModel) -> tuple[Models, list[Gap]]:
    """The two to compare, and a gap for the decoder if one of them is a part of what was given."""
    if encoder := _encoder_for(candidate, of=reference):
        return (encoder, candidate), [Gap(GapKind.ONLY_ENCODER, side=reference.label)]
    if encoder := _encoder_for(reference, of=candidate):
        return (reference, encoder), [Gap(GapKind.ONLY_ENCODER, side=candidate.label)]
    return (reference, candidate), []


def _encoder_for(graph: ShippedModel, of: ShippedModel) -> ShippedModel | None:
    if not of.takes("target") or graph.takes("target") or not graph.interface.rigid:
        return None
    # Its inputs do not tell: the graph of a classifier makes its decoder's tokens by itself.
    half = graph.shipment.half
    if half == "decoder":
        raise UsageError(
            f"the {graph.label} is only a decoder, and the {of.label} has an encoder too; name a "
            "folder that holds the graphs of both"
        )
    if half != "encoder":
        return None
    encoder = of.function(conventions.encoder)(of.model)
    return None if encoder is None else ShippedModel(of.label, encoder)
