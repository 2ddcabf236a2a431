"""What each weight of a segment may have to be, going by the weights of the matched module."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..backends.programs import Op
from ..core.layouts import conventional_orders, regroups
from ..core.modules import Weight
from ..core.tensors import Array, Tensor
from ..weights.formulas.combined import SUM, combinable, combined_values
from .calls import is_float, shape_of
from .fault import Fault
from .site import Site

# A segment with more weights than a two-way LSTM, or a few layers, is no single mistake.
MAX_WEIGHTS = 16
# A weight from elsewhere in the reference is tried only if so few have its shape.
MAX_LOOKALIKES = 4


@dataclass(frozen=True)
class TrialWeight:
    """Values from the reference, laid out as one weight of the candidate."""

    rank: int  # the place of its source among the matched module's, or -1 if it is from elsewhere
    values: Array
    held: bool  # the candidate has these already


def weights_of(fault: Fault) -> list[Op]:
    """The segment's float weights, in the order in which the candidate lists them."""
    ops = [op for op in fault.calls if op.weight and is_float(op)]
    if len(ops) > MAX_WEIGHTS:
        return []
    if fault.site:
        places = {weight.name: i for i, weight in enumerate(fault.site.modules.cand.weights)}
        ops.sort(key=lambda op: places.get(op.weight or "", 0))
    return ops


def trial_weights(fault: Fault) -> dict[Op, list[TrialWeight]]:
    """For each weight of the segment. The values that it has come first, if they are among them."""
    site, program, ops = fault.site, fault.program, weights_of(fault)
    if site is None or program is None or not ops:
        return {}
    held = {op: program.value(op) for op in ops}
    ref = _read_matched_weights(site)
    combined, summed = _combined(ref)
    # An LSTM that keeps one bias needs the sum of the reference's two, and neither alone.
    ruled_out = set() if _keeps_both_biases(ops) else summed
    sources = [
        *combined,
        *_fused(site, ref, sizes={values.size for values in held.values()}),
        *_bands(site, ref),
        *(values for weight, values in ref.items() if weight not in ruled_out),
    ]
    return {op: _trials_for(site, op, held[op], sources) for op in ops}


def _keeps_both_biases(weights: list[Op]) -> bool:
    """Whether the candidate has a recurrent layer with a `bias_hh`, as torch's have."""
    return any("hh" in str(op.weight) and len(shape_of(op)) == 1 for op in weights)


def _read_matched_weights(site: Site) -> dict[Weight, Array]:
    weights: list[Weight] = []
    for layer in site.reference_layers():
        weights += [weight for weight in layer.weights if "float" in weight.dtype]
    if len(weights) > MAX_WEIGHTS:
        return {}
    read = {weight: site.read(weight) for weight in weights}
    return {weight: values for weight, values in read.items() if values is not None}


def _combined(ref: dict[Weight, Array]) -> tuple[list[Array], set[Weight]]:
    """A folded weight norm and a sum of two biases; and the weights that went into a sum."""
    combined, summed = [], set()
    for how, first, second in combinable(ref):
        combined.append(combined_values(how, ref[first], ref[second]).astype(ref[second].dtype))
        if how == SUM:
            summed |= {first, second}
    return combined, summed


def _fused(site: Site, ref: dict[Weight, Array], sizes: set[int]) -> Iterator[Array]:
    """The first few weights of one role, joined as Q, K and V are, if a weight has that size."""
    for role in dict.fromkeys(weight.role for weight in ref):
        if role == "bias":
            alike = _bias_of_each_layer(site, ref)
        else:
            alike = [values for weight, values in ref.items() if weight.role == role]
        for count in range(2, len(alike) + 1):
            if sum(part.size for part in alike[:count]) in sizes:
                yield from _joined(alike[:count])


def _joined(parts: list[Array]) -> Iterator[Array]:
    """Along each axis that allows it."""
    for axis in range(parts[0].ndim):
        other_lengths = {part.shape[:axis] + part.shape[axis + 1 :] for part in parts}
        if len(other_lengths) == 1:
            yield np.concatenate(parts, axis)


def _bias_of_each_layer(site: Site, ref: dict[Weight, Array]) -> list[Array]:
    """A layer without one, as the keys' often is, has zeros in a fused bias."""
    biases = []
    for layer in site.reference_layers():
        if layer.weights:
            read = (ref[w] for w in layer.weights if w.role == "bias" and w in ref)
            biases.append(next(read, None))
    zeros = np.zeros_like(next(bias for bias in biases if bias is not None))
    return [zeros if bias is None else bias for bias in biases]


def _bands(site: Site, ref: dict[Weight, Array]) -> Iterator[Array]:
    """If the candidate's layer computes some of the reference's columns, those of each weight."""
    links = site.match.plain or site.match.links
    columns = links[0].alignment.ref_columns
    if not columns:
        return
    for values in ref.values():
        for axis, length in enumerate(values.shape):
            if length == site.activation.shape[-1]:
                yield values.take(np.array(columns), axis)


def _trials_for(site: Site, op: Op, held: Array, sources: list[Array]) -> list[TrialWeight]:
    ranks = {id(source): rank for rank, source in enumerate(sources)}
    fitting = [source for source in sources if source.size == held.size]
    if not fitting and op.weight not in site.modules.equals:
        fitting = _lookalikes(site, held.shape)
    trials = []
    for source in fitting:
        # A 16-bit candidate can hold only rounded values, but a trial is judged against exact ones.
        rounded = Tensor.of(source, op.dtype).values()
        for exact, as_held in zip(layouts(source, held.shape), layouts(rounded, held.shape)):
            trials.append(TrialWeight(ranks.get(id(source), -1), exact, equal(as_held, held)))
    return sorted(trials, key=lambda trial: not trial.held)


def _lookalikes(site: Site, shape: tuple[int, ...]) -> list[Array]:
    """The reference's weights of this shape, from any layer. Those with equal values count once."""
    ref = site.modules.ref
    alike = {ref.fingerprints[w.name]: w for w in ref.weights if w.shape == shape}
    if len(alike) > MAX_LOOKALIKES:
        return []
    return [values for values in map(site.read, alike.values()) if values is not None]


def layouts(source: Array, shape: tuple[int, ...]) -> Iterator[Array]:
    """The source in each layout that frameworks use, with axes split or merged to fit."""
    source = source.squeeze()
    for moved in map(source.transpose, conventional_orders(source.ndim)):
        if regroups(moved.shape, shape):
            yield moved.reshape(shape)


def equal(a: Array, b: Array) -> bool:
    """Up to the rounding of a sum."""
    if a.shape != b.shape:
        return False
    few = slice(None, None, max(1, a.size // 61))  # most weights differ in these already
    if not np.allclose(a.flat[few], b.flat[few], rtol=1e-6, atol=0):
        return False
    return bool(np.array_equal(a, b) or np.allclose(a, b, rtol=1e-6, atol=0))
