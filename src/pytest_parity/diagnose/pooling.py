"""A sequence summed up in another way: by its mean, or by another of its positions."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from ..core.tensors import Array
from ..verdict.causes import Cause
from .fault import Fault, Idea, Repair
from .paddings import real_positions
from .site import NEARBY, Site

FIRST, LAST, MEAN, LARGEST = "the first position", "the last position", "the mean", "the maximum"
_REAL = " without the padding"
MAX_SEQUENCES = 2


def other_pooling(fault: Fault) -> Iterator[Idea]:
    """It needs no rerun: both results are made from one of the reference's tensors."""
    site, actual = fault.site, fault.actual
    if site is None or actual.ndim < 2 or actual.squeeze().ndim > 2:
        return
    sequences = _sequences(site, rows=len(actual), width=actual.size // len(actual))
    for sequence in itertools.islice(sequences, MAX_SEQUENCES):
        poolings = _poolings(site, sequence)
        pooled = {name: values.reshape(actual.shape) for name, values in poolings.items()}
        ref = min(pooled, key=lambda name: fault.distance(pooled[name]))
        if not fault.repairs(pooled[ref]):
            continue
        for cand in pooled:
            message = f"the candidate takes {cand}, and the reference {ref}"
            yield Repair(actual - pooled[cand] + pooled[ref], _cause(ref, cand), message)


def _sequences(site: Site, rows: int, width: int) -> Iterator[Array]:
    """The latest first, as (rows, positions, channels). A map's pixels are its positions."""
    for activation in site.before()[:NEARBY]:
        shape = activation.shape
        if len(shape) > 2 and shape[0] == rows and activation.size > rows * width:
            if shape[-1] == width:
                yield activation.kept.get().reshape(rows, -1, width)
            if shape[1] == width:
                yield activation.kept.get().reshape(rows, width, -1).swapaxes(1, 2)


def _poolings(site: Site, x: Array) -> dict[str, Array]:
    poolings = {
        FIRST: x[:, 0],
        LAST: x[:, -1],
        LARGEST: x.max(axis=1),
        MEAN: x.mean(axis=1, dtype=np.float64),
    }
    if masks := real_positions(site, x.shape[1], len(x)):
        real, rows = masks[0], np.arange(len(x))
        poolings[MEAN + _REAL] = x.mean(axis=1, dtype=np.float64, where=real[..., None])
        poolings[FIRST + _REAL] = x[rows, real.argmax(axis=1)]
        poolings[LAST + _REAL] = x[rows, -1 - real[:, ::-1].argmax(axis=1)]
    return poolings


def _cause(ref: str, cand: str) -> Cause:
    ref, cand = ref.removesuffix(_REAL), cand.removesuffix(_REAL)
    if ref == cand:
        return "padding"
    if ref in (MEAN, LARGEST):
        return "missing-op"
    return "extra-op" if cand in (MEAN, LARGEST) else "shift"
