"""`missing-op` and `extra-op`: a step that only one side takes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from ..frameworks.programs import Op
from ..numerics.spread import SENTINEL
from ..numerics.tensors import Array
from ..tracing.pairs import Link
from ..tracing.trace import END, Value
from .activation import apply, which
from .attention import Attention
from .evidence import MIN_SAMPLE, Evidence, Explanation
from .fitting import at, given, numbers
from .site import Site, broadcasts, place_of
from .unloaded import idle_stand_in

MISSING, EXTRA = "missing-op", "extra-op"
MAX_DROPPED = 24
MAX_INPUTS = 3
MAX_BIASES = 4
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


def extra_steps(evidence: Evidence) -> Iterator[Explanation]:
    """Several calls in a row, as a norm is when written out: up to a weight or a new shape."""
    site, program = evidence.site, evidence.program
    if site is None or program is None:
        return
    # The reference's own weights belong in the port, so only a second use of them can be extra.
    again = site.fault.pair.birth.sighting[1] > 0
    needed = () if again else site.search.setting.partnering.twins
    ends = [program.result]
    for op in program.ops:
        weighted = any(each.weight for each in op.inputs)
        ends += [each for each in op.inputs if weighted or each.shape != op.shape]
    for source, end in itertools.product(given(program)[:MAX_INPUTS], dict.fromkeys(ends)):
        before = end.ancestry() if end.shape == source.shape else []
        steps = [op for op in before if op.function and source in op.ancestry()]
        several = sum(op.name not in _MOVES for op in steps) > 1
        if several and not any(op.weight in needed for op in before):
            span = f"{steps[0].name}{at(steps[0])} to {end.name}{at(end)}"
            message = f"the candidate agrees without its steps from {span}; leave them out"
            yield from evidence.edited({end: source}, EXTRA, message)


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
    if len(evidence.sample) < MIN_SAMPLE or theirs.dtype.kind != "f":
        return
    if name := which(theirs, ours, evidence.sample):
        message = f"the reference also applies {name}"
        yield from evidence.tried(apply(name, theirs), MISSING, message)
    if name := which(ours, theirs, evidence.sample):
        message = f"the candidate also applies {name}"
        yield from evidence.tried(ours + (theirs - apply(name, ours)), EXTRA, message)


def one_sided_ending(evidence: Evidence) -> Iterator[Explanation]:
    """Logits for probabilities, or an embedding that only one side makes a unit long."""
    ours, theirs = evidence.expected, evidence.actual
    if len(evidence.sample) < MIN_SAMPLE or theirs.dtype.kind != "f" or theirs.shape[-1] < 2:
        return
    row = np.unravel_index(evidence.sample[0], ours.shape)[:-1]
    for name, function in _ENDINGS.items():
        if np.allclose(function(theirs[row]), ours[row], rtol=1e-2, atol=1e-4):
            message = f"the reference also {name}, along the last axis"
            yield from evidence.tried(function(theirs.astype(np.float64)), MISSING, message)
        if np.allclose(function(ours[row]), theirs[row], rtol=1e-2, atol=1e-4):
            rest = theirs - function(ours.astype(np.float64))
            message = f"the candidate also {name}, along the last axis"
            yield from evidence.tried(ours + rest, EXTRA, message)


def _log_softmax(x: Array) -> Array:
    return np.asarray(x - np.logaddexp.reduce(x, axis=-1, keepdims=True))


_ENDINGS: dict[str, Callable[[Array], Array]] = {
    "applies a softmax": lambda x: np.exp(_log_softmax(x)),
    "applies a log-softmax": _log_softmax,
    "scales to unit length": lambda x: x / np.linalg.norm(x, axis=-1, keepdims=True),
}


def skipped_layer(evidence: Evidence) -> Iterator[Explanation]:
    """The candidate goes on with another of the reference's tensors than the reference does."""
    site, program = evidence.site, evidence.program
    if site is None:
        return
    # A layer with the wrong weights may do nothing, as a fresh BatchNorm does, and still be there.
    present = site.layer.weights and site.fault.pair.birth.sighting[2] == "out" and site.fault.owner
    link = None if present else site.identify(evidence.actual)
    if link and (layer := _between(site, link.value, site.value)) is not None:
        # The reference's own run is the trial: this very input gave the right value there.
        left_out = Explanation(MISSING, _leaves_out(site, layer), confirmed=True)
        yield idle_stand_in(evidence, layer) or left_out
    for op in given(program)[:MAX_INPUTS] if program else ():
        assert program is not None
        link = site.identify(program.value(op))
        for value in site.earlier(link.value.size) if link else ():
            if link and value.shape == link.value.shape and value is not link.value:
                yield from _other_input(evidence, op, link, value)
    if site.fault.pair.gap:
        gap = site.fault.pair.gap
        yield _idle(evidence, site, *gap) or Explanation(*_mistaken(site, *gap))


def _other_input(evidence: Evidence, op: Op, link: Link, value: Value) -> Iterator[Explanation]:
    assert evidence.site is not None
    other = link.alignment.whole(value.kept.get(), op.shape or ())
    if evidence.distance(other) > 1e-3:  # or it would only be a copy of the right value
        for found in evidence.edited({op: other}, *_mistaken(evidence.site, link.value, value)):
            yield _idle(evidence, evidence.site, link.value, value) or found


def _idle(evidence: Evidence, site: Site, taken: Value, wanted: Value) -> Explanation | None:
    layer = _between(site, taken, wanted)
    return None if layer is None else idle_stand_in(evidence, layer)


def _mistaken(site: Site, taken: Value, wanted: Value) -> tuple[str, str]:
    if (layer := _between(site, taken, wanted)) is not None:
        return MISSING, _leaves_out(site, layer)
    cause = MISSING if taken.index < wanted.index else EXTRA
    return cause, f"the candidate uses {place_of(taken)}; the reference, {place_of(wanted)}"


def _between(site: Site, start: Value, end: Value) -> str | None:
    """The reference's layer that turns one tensor into the other."""
    if end.origin[2] == END:  # a compared output is kept apart from the result that it is
        alike = (value for value in site.earlier(end.size) if value.shape == end.shape)
        end = next((v for v in alike if np.array_equal(v.kept.get(), end.kept.get())), end)
    layer, number, edge, _ = end.origin
    call = site.search.setting.trace.calls[layer][number] if edge == "out" else None
    return layer if call is not None and call.main("in") is start else None


def _leaves_out(site: Site, layer: str) -> str:
    kind = site.search.setting.ref_layers[layer].type
    return f"the candidate leaves out the reference's {layer or 'last step'}, a {kind}"


def missing_term(evidence: Evidence) -> Iterator[Explanation]:
    site, program = evidence.site, evidence.program
    if site is None:
        return
    actual, sample = evidence.actual, evidence.sample
    for value, term in site.terms():
        for sign, cause, words in ((1, MISSING, "must add"), (-1, EXTRA, "must not add")):
            if evidence.distance(term) < 1e-3:
                continue
            if (
                np.abs(evidence.residual(actual) + sign * term.flat[sample]).max()
                < np.abs(term.flat[sample]).max() / 10
            ):
                message = f"the candidate {words} what the reference has as {place_of(value)}"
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
        alike = len(value.shape) == len(shape) and value.shape[-1] == shape[-1]
        return alike and broadcasts(value.shape, shape)

    return list(filter(fits, site.before()))[:MAX_BIASES]
