"""What each weight of a segment may have to be, going by the weights of the matched module."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..backends.programs import Op
from ..core.layouts import conventional_orders, regroups
from ..core.modules import Weight
from ..core.tensors import Array, Tensor
from ..weights.transforms import COMBINE, SUM, combinable
from .fault import Fault
from .site import Site

# A segment with more weights than a two-way LSTM, or a few layers, is no single mistake.
MAX_WEIGHTS = 16
# A weight from elsewhere in the reference is tried only if so few have its shape.
MAX_LOOKALIKES = 4


@dataclass(frozen=True)
class Choice:
    rank: int  # of its source
    values: Array
    held: bool  # the candidate has these already


def choices_of(fault: Fault) -> dict[Op, list[Choice]]:
    """For each weight, with the values that it has first, if they are among them."""
    site, program, ops = fault.site, fault.program, weights_of(fault)
    if site is None or program is None or not ops:
        return {}
    now = {op: program.value(op) for op in ops}
    two_biases = any("hh" in str(op.weight) and len(op.shape or ()) == 1 for op in ops)
    sources = _sources(site, {each.size for each in now.values()}, two_biases)
    return {op: _options(site, op, sources, current) for op, current in now.items()}


def weights_of(fault: Fault) -> list[Op]:
    ops = [op for op in fault.program.ops if op.weight] if fault.program else []
    ops = [op for op in ops if "float" in op.dtype]
    if fault.site:
        listed = {w.name: i for i, w in enumerate(fault.site.modules.cand.weights)}
        ops.sort(key=lambda op: listed.get(op.weight or "", 0))
    return ops if len(ops) <= MAX_WEIGHTS else []


def _sources(site: Site, sizes: set[int], two_biases: bool) -> list[Array]:
    """The matched module's weights, and what a port may make of several."""
    own = [w for layer in site.reference_layers() for w in layer.weights if "float" in w.dtype]
    read = {w: site.read(w) for w in own} if len(own) <= MAX_WEIGHTS else {}
    values = {weight: array for weight, array in read.items() if array is not None}
    made: list[Array] = []
    summed: set[Weight] = set()
    for how, first, second in combinable(values):
        made.append(COMBINE[how](values[first], values[second]).astype(values[second].dtype))
        summed |= {first, second} if how == SUM and not two_biases else set()
    for role in dict.fromkeys(weight.role for weight in values):
        alike = [array for weight, array in values.items() if weight.role == role]
        alike = _with_zeros(site, values) if role == "bias" else alike
        for parts in (alike[:count] for count in range(2, len(alike) + 1)):
            if sum(part.size for part in parts) in sizes:
                made += [
                    np.concatenate(parts, axis)
                    for axis in range(parts[0].ndim)
                    if len({p.shape[:axis] + p.shape[axis + 1 :] for p in parts}) == 1
                ]
    band = (site.match.plain or site.match.links)[0].alignment.ref_columns
    for array in values.values() if band else ():
        axes = [
            axis for axis, length in enumerate(array.shape) if length == site.activation.shape[-1]
        ]
        made += [array.take(np.array(band), axis) for axis in axes]
    return made + [array for weight, array in values.items() if weight not in summed]


def _with_zeros(site: Site, values: dict[Weight, Array]) -> list[Array]:
    """Each layer's bias. One without, as the keys' often is, has zeros in a fused bias."""
    biases = [
        [values[w] for w in each.weights if w.role == "bias" and w in values]
        for each in site.reference_layers()
        if each.weights
    ]
    zeros = np.zeros_like(next(filter(None, biases))[0])
    return [each[0] if each else zeros for each in biases]


def _options(site: Site, op: Op, sources: list[Array], current: Array) -> list[Choice]:
    fitting = [source for source in sources if source.size == current.size]
    ranks = {id(source): rank for rank, source in enumerate(sources)}
    if not fitting and op.weight not in site.modules.equals:
        ref = site.modules.ref
        alike = {ref.fingerprints[w.name]: w for w in ref.weights if w.shape == current.shape}
        read = map(site.read, alike.values() if len(alike) <= MAX_LOOKALIKES else ())
        fitting = [array for array in read if array is not None]
    options = []
    for source in fitting:
        # A 16-bit candidate can hold only rounded values, but a trial is judged against exact ones.
        rounded = Tensor.of(source, op.dtype).values()
        for exact, layout in zip(*(layouts(each, current.shape) for each in (source, rounded))):
            options.append(Choice(ranks.get(id(source), -1), exact, equal(layout, current)))
    return sorted(options, key=lambda choice: not choice.held)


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
    step = slice(None, None, max(1, a.size // 61))
    if not np.allclose(a.flat[step], b.flat[step], rtol=1e-6, atol=0):
        return False
    return bool(np.array_equal(a, b) or np.allclose(a, b, rtol=1e-6, atol=0))
