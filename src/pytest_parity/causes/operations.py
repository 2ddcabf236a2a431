"""`missing-op` and `extra-op`: a step that only one side takes."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..frameworks.programs import Op
from ..numerics.spread import SENTINEL
from ..tracing.pairs import Link
from ..tracing.trace import Value
from .activation import apply, which
from .attention import Attention
from .evidence import Evidence, Explanation
from .fitting import at, given, numbers
from .site import Site, place_of

MISSING, EXTRA = "missing-op", "extra-op"
MAX_DROPPED = 24
MAX_INPUTS = 3
# These only move values about, so leaving one out is a matter of layout.
_MOVES = frozenset(
    "view reshape transpose permute contiguous t T mT flip roll getitem item clone detach to "  # noqa: SIM905
    "float double type type_as expand flatten cat stack".split()
)


def extra_call(evidence: Evidence) -> Iterator[Explanation]:
    program = evidence.program
    if program is None:
        return
    for op in [op for op in reversed(program.ops) if op.name not in _MOVES][:MAX_DROPPED]:
        for source in op.inputs:
            shape = op.shape or evidence.actual.shape
            if source.shape == shape and "float" in source.dtype and not source.weight:
                cause, message = _dropped(evidence, op, source)
                yield from evidence.edited({op: source}, cause, message)


def _dropped(evidence: Evidence, op: Op, source: Op) -> tuple[str, str]:
    assert evidence.program is not None
    literal = next((value for _, value in numbers(evidence.program, op)), None)
    weight = next((each.weight for each in op.inputs if each.weight), None)
    what = f"{op.name}{at(op)}" + (f" with {weight}" if weight else "")
    cause = EXTRA
    if op.name in ("mul", "div") and (literal is not None or weight):
        cause, what = "scale", what if weight else f"{op.name} by {literal:.6g}{at(op)}"
    elif op.name in ("add", "sub") and (literal is not None or weight):
        cause = "offset"
    elif op.name in ("masked_fill", "where"):
        cause = "mask"
    return cause, f"the candidate agrees without its {what}; leave that out"


def one_sided_activation(evidence: Evidence) -> Iterator[Explanation]:
    ours, theirs = evidence.expected, evidence.actual
    if len(evidence.sample) < 16 or theirs.dtype.kind != "f":
        return
    if name := which(theirs, ours, evidence.sample):
        message = f"the reference also applies {name}"
        yield from evidence.tried(apply(name, theirs), MISSING, message)
    if name := which(ours, theirs, evidence.sample):
        message = f"the candidate also applies {name}"
        yield from evidence.tried(ours + (theirs - apply(name, ours)), EXTRA, message)


def skipped_layer(evidence: Evidence) -> Iterator[Explanation]:
    """The candidate goes on with another of the reference's tensors than the reference does."""
    site, program = evidence.site, evidence.program
    if site is None:
        return
    # A layer with the wrong weights may do nothing, as a fresh BatchNorm does, and still be there.
    present = site.layer.weights and site.fault.pair.birth.sighting[2] == "out" and site.fault.owner
    link = None if present else site.identify(evidence.actual)
    if link and (between := _between(site, link.value, site.value)):
        message = f"the candidate leaves out {between}"
        # The reference's own run is the trial: this very input gave the right value there.
        yield Explanation(MISSING, message, confirmed=True)
    for op in given(program)[:MAX_INPUTS] if program else ():
        assert program is not None
        link = site.identify(program.value(op))
        for value in site.earlier(link.value.size) if link else ():
            if link and value.shape == link.value.shape and value is not link.value:
                yield from _other_input(evidence, op, link, value)
    if site.fault.pair.gap:
        yield Explanation(*_mistaken(site, *site.fault.pair.gap))


def _other_input(evidence: Evidence, op: Op, link: Link, value: Value) -> Iterator[Explanation]:
    assert evidence.site is not None
    other = link.alignment.whole(value.kept.get(), op.shape or ())
    if evidence.distance(other) > 1e-3:  # or it would only be a copy of the right value
        yield from evidence.edited({op: other}, *_mistaken(evidence.site, link.value, value))


def _mistaken(site: Site, taken: Value, wanted: Value) -> tuple[str, str]:
    if between := _between(site, taken, wanted):
        return MISSING, f"the candidate leaves out {between}"
    cause = MISSING if taken.index < wanted.index else EXTRA
    return cause, f"the candidate uses {place_of(taken)}; the reference, {place_of(wanted)}"


def _between(site: Site, start: Value, end: Value) -> str | None:
    """The reference's layer that turns one tensor into the other."""
    layer, number, edge, _ = end.origin
    call = site.search.setting.trace.calls[layer][number] if edge == "out" else None
    if call is None or call.main("in") is not start:
        return None
    return f"the reference's {layer or 'last step'}, a {site.search.setting.ref_layers[layer].type}"


def missing_term(evidence: Evidence) -> Iterator[Explanation]:
    site, program = evidence.site, evidence.program
    if site is None:
        return
    actual, sample = evidence.actual, evidence.sample
    for value in site.earlier(actual.size):
        term = site.turned(value)
        for sign, cause, words in ((1, MISSING, "must add"), (-1, EXTRA, "must not add")):
            if term is None or evidence.distance(term) < 1e-3:
                continue
            if (
                np.abs(evidence.residual(actual) + sign * term.flat[sample]).max()
                < np.abs(term.flat[sample]).max() / 10
            ):
                message = f"the candidate {words} {place_of(value)}, as the reference has it"
                yield from evidence.tried(actual + sign * term, cause, message)
    attention = Attention.last(program)
    for value in _biases(site, attention) if attention else ():
        assert attention is not None
        bias = value.kept.get()
        message = f"the attention scores{at(attention.op)} lack a bias: {place_of(value)}"
        masks = not np.any(bias[np.abs(bias) < SENTINEL])
        yield from evidence.edited(attention.biased(bias), "mask" if masks else MISSING, message)
    for op in given(program)[:1] if program and program.named("mean", "rms_norm") else ():
        message = (
            "the reference subtracts the mean before it normalises, and the candidate does not"
        )
        yield from evidence.edited({op: lambda x: x - x.mean(-1, keepdims=True)}, MISSING, message)


def _biases(site: Site, attention: Attention) -> list[Value]:
    shape = attention.shape

    def fits(value: Value) -> bool:
        lengths = zip(value.shape, shape)
        rank = len(value.shape) == len(shape) and value.shape[-1] == shape[-1]
        return rank and all(a in (1, b) for a, b in lengths)

    return list(filter(fits, site.search.setting.trace.values[: site.value.index]))[:-5:-1]
