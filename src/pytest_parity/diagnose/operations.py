"""`missing-op` and `extra-op`: a step that only one side takes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from ..backends.programs import Op
from ..core.matches import Link
from ..core.relative_error import SENTINEL
from ..core.taps import END
from ..core.tensors import Array
from ..core.trace import Activation
from ..verdict.causes import Cause
from .activation import apply, which
from .attention import Attention
from .diff import MOVES
from .fault import MIN_SAMPLE, Fault, Guess, Idea, Repair, confirm
from .fitting import at, given, numbers
from .site import Site, broadcasts, place_of
from .unloaded import unloaded_stand_in

MISSING: Cause = "missing-op"
EXTRA: Cause = "extra-op"
MAX_DROPPED = 24
MAX_INPUTS = 3
MAX_BIASES = 4


def extra_call(fault: Fault) -> Iterator[Idea]:
    program = fault.program
    if program is None:
        return
    for op in [op for op in reversed(program.ops) if op.name not in MOVES][:MAX_DROPPED]:
        for source in op.inputs:
            shape = op.shape or fault.actual.shape
            if source.shape == shape and "float" in source.dtype and not source.weight:
                cause, message = _dropped(fault, op, source)
                yield Repair({op: source}, cause, message)


def extra_steps(fault: Fault) -> Iterator[Idea]:
    """Several calls in a row, as a norm is when written out: up to a weight or a new shape."""
    site, program = fault.site, fault.program
    if site is None or program is None:
        return
    # The reference's own weights belong in the port, so only a second use of them can be extra.
    again = site.match.origin.tap.call > 0
    needed = () if again else site.modules.equals
    ends = [program.result]
    for op in program.ops:
        weighted = any(each.weight for each in op.inputs)
        ends += [each for each in op.inputs if weighted or each.shape != op.shape]
    for source, end in itertools.product(given(program)[:MAX_INPUTS], dict.fromkeys(ends)):
        before = end.ancestry() if end.shape == source.shape else []
        steps = [op for op in before if op.function and source in op.ancestry()]
        several = sum(op.name not in MOVES for op in steps) > 1
        if several and not any(op.weight in needed for op in before):
            span = f"{steps[0].name}{at(steps[0])} to {end.name}{at(end)}"
            message = f"the candidate agrees without its steps from {span}; leave them out"
            yield Repair({end: source}, EXTRA, message)


def _dropped(fault: Fault, op: Op, source: Op) -> tuple[Cause, str]:
    assert fault.program is not None
    literal = next((value for _, value in numbers(fault.program, op)), None)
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


def one_sided_activation(fault: Fault) -> Iterator[Idea]:
    ref, cand = fault.expected, fault.actual
    if len(fault.sample) < MIN_SAMPLE or cand.dtype.kind != "f":
        return
    if name := which(cand, ref, fault.sample):
        message = f"the reference also applies {name}"
        yield Repair(apply(name, cand), MISSING, message)
    if name := which(ref, cand, fault.sample):
        message = f"the candidate also applies {name}"
        yield Repair(ref + (cand - apply(name, ref)), EXTRA, message)


def one_sided_ending(fault: Fault) -> Iterator[Idea]:
    """Logits for probabilities, or an embedding that only one side makes a unit long."""
    ref, cand = fault.expected, fault.actual
    if len(fault.sample) < MIN_SAMPLE or cand.dtype.kind != "f" or cand.shape[-1] < 2:
        return
    row = np.unravel_index(fault.sample[0], ref.shape)[:-1]
    for name, function in _ENDINGS.items():
        if np.allclose(function(cand[row]), ref[row], rtol=1e-2, atol=1e-4):
            message = f"the reference also {name}, along the last axis"
            yield Repair(function(cand.astype(np.float64)), MISSING, message)
        if np.allclose(function(ref[row]), cand[row], rtol=1e-2, atol=1e-4):
            rest = cand - function(ref.astype(np.float64))
            message = f"the candidate also {name}, along the last axis"
            yield Repair(ref + rest, EXTRA, message)


def _log_softmax(x: Array) -> Array:
    return np.asarray(x - np.logaddexp.reduce(x, axis=-1, keepdims=True))


_ENDINGS: dict[str, Callable[[Array], Array]] = {
    "applies a softmax": lambda x: np.exp(_log_softmax(x)),
    "applies a log-softmax": _log_softmax,
    "scales to unit length": lambda x: x / np.linalg.norm(x, axis=-1, keepdims=True),
}


def skipped_layer(fault: Fault) -> Iterator[Idea]:
    """The candidate goes on with another of the reference's tensors than the reference does."""
    site, program = fault.site, fault.program
    if site is None:
        return
    # A layer with the wrong weights may do nothing, as a fresh BatchNorm does, and still be there.
    present = site.layer.weights and site.match.origin.tap.edge == "out" and site.owner
    link = None if present else site.identify(fault.actual)
    if link and (layer := _between(site, link.activation, site.activation)) is not None:
        # The reference's own run is the trial: this very input gave the right value there.
        left_out = Repair(None, MISSING, _leaves_out(site, layer), shown=True)
        yield unloaded_stand_in(fault, layer) or left_out
    for op in given(program)[:MAX_INPUTS] if program else ():
        assert program is not None
        link = site.identify(program.value(op))
        for value in site.earlier(link.activation.size) if link else ():
            if link and value.shape == link.activation.shape and value is not link.activation:
                yield from _other_input(fault, op, link, value)
    if site.match.wrong_input:
        gap = site.match.wrong_input
        yield _unloaded(fault, site, *gap) or Guess(*_mistaken(site, *gap))


def _other_input(fault: Fault, op: Op, link: Link, value: Activation) -> Iterator[Idea]:
    assert fault.site is not None
    other = link.alignment.whole(value.kept.get(), op.shape or ())
    if fault.distance(other) > 1e-3:  # or it would only be a copy of the right value
        repair = Repair({op: other}, *_mistaken(fault.site, link.activation, value))
        likely = _unloaded(fault, fault.site, link.activation, value)
        if not likely and _of_one_kind(fault.site, link.activation, value):
            likely = Guess(*_mistaken(fault.site, link.activation, value))
        yield likely if likely and confirm(fault, repair) else repair


def _of_one_kind(site: Site, taken: Activation, wanted: Activation) -> bool:
    """A layer that is fed or written wrongly can give its sibling's values, yet be the one read."""
    layers, taps = site.modules.ref.by_path, (taken.tap, wanted.tap)
    alike = (
        all(tap.edge == "out" for tap in taps) and len({layers[t.module].type for t in taps}) == 1
    )
    return alike and _between(site, taken, wanted) is None


def _unloaded(fault: Fault, site: Site, taken: Activation, wanted: Activation) -> Guess | None:
    layer = _between(site, taken, wanted)
    return None if layer is None else unloaded_stand_in(fault, layer)


def _mistaken(site: Site, taken: Activation, wanted: Activation) -> tuple[Cause, str]:
    if (layer := _between(site, taken, wanted)) is not None:
        return MISSING, _leaves_out(site, layer)
    cause = MISSING if taken.index < wanted.index else EXTRA
    return cause, f"the candidate uses {place_of(taken)}; the reference, {place_of(wanted)}"


def _between(site: Site, start: Activation, end: Activation) -> str | None:
    """The reference's layer that turns one tensor into the other."""
    if end.tap.edge == END:  # a compared output is kept apart from the result that it is
        alike = (value for value in site.earlier(end.size) if value.shape == end.shape)
        end = next((v for v in alike if np.array_equal(v.kept.get(), end.kept.get())), end)
    layer, number, edge, _ = end.tap
    call = site.trace.calls[layer][number] if edge == "out" else None
    return layer if call is not None and call.main("in") is start else None


def _leaves_out(site: Site, layer: str) -> str:
    kind = site.modules.ref.by_path[layer].type
    return f"the candidate leaves out the reference's {layer or 'last step'}, a {kind}"


def missing_term(fault: Fault) -> Iterator[Idea]:
    site, program = fault.site, fault.program
    if site is None:
        return
    actual, sample = fault.actual, fault.sample
    for value, term in site.terms():
        for sign, cause, words in ((1, MISSING, "must add"), (-1, EXTRA, "must not add")):
            if fault.distance(term) < 1e-3:
                continue
            if (
                np.abs(fault.residual(actual) + sign * term.flat[sample]).max()
                < np.abs(term.flat[sample]).max() / 10
            ):
                message = f"the candidate {words} what the reference has as {place_of(value)}"
                yield Repair(actual + sign * term, cause, message)
    attention = Attention.last(program)
    for value in _biases(site, attention) if attention else ():
        assert attention is not None
        bias = value.kept.get()
        message = f"the attention scores{at(attention.op)} lack a bias: {place_of(value)}"
        masks = not np.any(bias[np.abs(bias) < SENTINEL])
        yield Repair(attention.biased(bias), "mask" if masks else MISSING, message)
    for op in given(program)[:1] if program and program.named("mean", "rms_norm") else ():
        message = (
            "the reference subtracts the mean before it normalises, and the candidate does not"
        )
        yield Repair({op: lambda x: x - x.mean(-1, keepdims=True)}, MISSING, message)


def _biases(site: Site, attention: Attention) -> list[Activation]:
    shape = attention.shape

    def fits(value: Activation) -> bool:
        alike = len(value.shape) == len(shape) and value.shape[-1] == shape[-1]
        return alike and broadcasts(value.shape, shape)

    return list(filter(fits, site.before()))[:MAX_BIASES]
