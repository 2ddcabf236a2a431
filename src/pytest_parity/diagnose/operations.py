"""`missing-op` and `extra-op`: a step that only one side takes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from ..backends.programs import Op, Program
from ..core.tensors import Array
from ..core.thresholds import SENTINEL
from ..core.trace import Activation
from ..verdict.causes import Cause
from .attention import Attention, last_attention
from .calls import MOVES, first_number, is_float, segment_inputs
from .fault import MIN_ELEMENTS, MIN_SAMPLE, Fault, Idea, Repair
from .functions import apply, which
from .site import Site, broadcasts
from .words import at, place_of

MISSING: Cause = "missing-op"
EXTRA: Cause = "extra-op"
MAX_DROPPED = 24
MAX_INPUTS = 3
MAX_BIASES = 4


def extra_call(fault: Fault) -> Iterator[Idea]:
    """Each of the last calls is left out in turn, and one of its inputs takes its place."""
    program = fault.program
    if program is None:
        return
    calls = [op for op in reversed(program.ops) if op.name not in MOVES]
    for op in calls[:MAX_DROPPED]:
        shape = op.shape or fault.actual.shape
        for source in op.inputs:
            if source.shape == shape and is_float(source) and not source.weight:
                cause, call = _as_an_extra(program, op)
                message = f"the candidate agrees without its {call}; leave that out"
                yield Repair({op: source}, cause, message)


def _as_an_extra(program: Program, op: Op) -> tuple[Cause, str]:
    """The cause if this call is one too many, and the call in words."""
    number = first_number(program, op)
    weight = next((source.weight for source in op.inputs if source.weight), None)
    call = f"{op.name}{at(op)}"
    if weight:
        call += f" with {weight}"
    if op.name in ("mul", "div") and weight:
        return "scale", call
    if op.name in ("mul", "div") and number is not None:
        return "scale", f"{op.name} by {number:.6g}{at(op)}"
    if op.name in ("add", "sub") and (weight or number is not None):
        return "offset", call
    if op.name in ("masked_fill", "where"):
        return "mask", call
    return EXTRA, call


def extra_steps(fault: Fault) -> Iterator[Idea]:
    """Several calls in a row, as a norm is when written out: up to a weight or a new shape."""
    site, program = fault.site, fault.program
    if site is None or program is None:
        return
    for source, end in itertools.product(segment_inputs(program)[:MAX_INPUTS], _ends(program)):
        if end.shape != source.shape:
            continue
        steps = [op for op in end.ancestry() if op.function and source in op.ancestry()]
        are_several = sum(op.name not in MOVES for op in steps) > 1
        if are_several and not _needs_to_be_there(site, end):
            span = f"{steps[0].name}{at(steps[0])} to {end.name}{at(end)}"
            message = f"the candidate agrees without its steps from {span}; leave them out"
            yield Repair({end: source}, EXTRA, message)


def _ends(program: Program) -> list[Op]:
    """The result, and all that is read together with a weight or turned into another shape."""
    ends = [program.result]
    for op in program.ops:
        weighted = any(source.weight for source in op.inputs)
        ends += [source for source in op.inputs if weighted or source.shape != op.shape]
    return list(dict.fromkeys(ends))


def _needs_to_be_there(site: Site, end: Op) -> bool:
    """The reference's own weights belong in the port, so only a second use of them can be extra."""
    if site.is_later_call:
        return False
    return any(op.weight in site.modules.equals for op in end.ancestry())


def one_sided_function(fault: Fault) -> Iterator[Idea]:
    """Only one side ends in an activation, in a softmax, or by scaling to unit length."""
    ref, cand = fault.expected, fault.actual
    if len(fault.sample) < MIN_SAMPLE or cand.dtype.kind != "f":
        return
    for words, result in _functions_between(fault, cand, ref):
        if fault.repairs(result):
            yield from _in_the_place_of_the_last_call(fault)
        yield Repair(result, MISSING, f"the reference also {words}")
    for words, result in _functions_between(fault, ref, cand):
        yield from extra_call(fault)  # which says where, if it is one call
        # It cannot be undone, so the trial is off by all that the function does not explain.
        yield Repair(ref + (cand - result), EXTRA, f"the candidate also {words}")


def _in_the_place_of_the_last_call(fault: Fault) -> Iterator[Idea]:
    """A softmax also mends a log-softmax that it follows, but the mistake is that call."""
    program = fault.program
    last = next((op for op in reversed(fault.calls) if op.name not in MOVES), None)
    if program is None or last is None or len(last.inputs) != 1:
        return
    if not last.shape == last.inputs[0].shape == fault.actual.shape:
        return
    given = program.value(last.inputs[0])
    if not np.allclose(given, fault.actual):
        for words, result in _functions_between(fault, given, fault.expected):
            message = f"in the place of {last.name}{at(last)}, the reference {words}"
            yield Repair(result, "wrong-op", message, ops=(last,))


def _functions_between(fault: Fault, x: Array, y: Array) -> Iterator[tuple[str, Array]]:
    """Those that may take `x` to `y`, each in words and with its result."""
    # Among a few distinct values, as in a tensor of ones, some function takes any one to another.
    is_varied = len(np.unique(fault.sample_of(x))) >= MIN_ELEMENTS
    if is_varied and (name := which(x, y, fault.sample)):
        yield f"applies {name}", apply(name, x)
    if x.shape[-1] < 2:
        return
    row = np.unravel_index(fault.sample[0], x.shape)[:-1]  # one is enough to rule an ending out
    for words, ending in _ENDINGS.items():
        if np.allclose(ending(x[row]), y[row], rtol=1e-2, atol=1e-4):
            yield f"{words}, along the last axis", ending(x.astype(np.float64))


def _log_softmax(x: Array) -> Array:
    return np.asarray(x - np.logaddexp.reduce(x, axis=-1, keepdims=True))


_ENDINGS: dict[str, Callable[[Array], Array]] = {
    "applies a softmax": lambda x: np.exp(_log_softmax(x)),
    "applies a log-softmax": _log_softmax,
    "scales to unit length": lambda x: x / np.linalg.norm(x, axis=-1, keepdims=True),
}


def missing_term(fault: Fault) -> Iterator[Idea]:
    site, program = fault.site, fault.program
    if site is None:
        return
    for activation, term in site.terms():
        yield from _term_of_the_result(fault, activation, term)
    if attention := last_attention(program):
        yield from _bias_of_the_scores(site, attention)
    if program:
        yield from _mean_of_a_norm(program)


def _term_of_the_result(fault: Fault, activation: Activation, term: Array) -> Iterator[Idea]:
    """The error is one of the reference's tensors, such as a residual or an embedding."""
    if fault.distance(term) < 1e-3:  # it is only a copy of the right value
        return
    error, sample = fault.residual(fault.actual), term.flat[fault.sample]
    little = np.abs(sample).max() / 10
    what = f"what the reference has as {place_of(activation)}"
    if np.abs(error + sample).max() < little:
        yield Repair(fault.actual + term, MISSING, f"the candidate must add {what}")
    if np.abs(error - sample).max() < little:
        yield Repair(fault.actual - term, EXTRA, f"the candidate must not add {what}")


def _bias_of_the_scores(site: Site, attention: Attention) -> Iterator[Idea]:
    """As where T5's bias for distances is added in the first layer only."""
    biases = [tensor for tensor in site.before() if _fits_the_scores(tensor.shape, attention)]
    for activation in biases[:MAX_BIASES]:
        bias = activation.kept.get()
        only_masks = not np.any(bias[np.abs(bias) < SENTINEL])
        message = f"the attention scores{at(attention.op)} lack a bias: {place_of(activation)}"
        yield Repair(attention.biased(bias), "mask" if only_masks else MISSING, message)


def _fits_the_scores(shape: tuple[int, ...], attention: Attention) -> bool:
    scores = attention.shape
    return len(shape) == len(scores) and shape[-1] == scores[-1] and broadcasts(shape, scores)


def _mean_of_a_norm(program: Program) -> Iterator[Idea]:
    """An RMS norm for a layer norm."""
    inputs = segment_inputs(program)
    if inputs and program.named("mean", "rms_norm"):
        message = "the reference subtracts the mean before it normalises"
        message += ", and the candidate does not"
        yield Repair({inputs[0]: lambda x: x - x.mean(-1, keepdims=True)}, MISSING, message)
