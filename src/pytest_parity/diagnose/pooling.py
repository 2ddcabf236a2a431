"""A sequence summed up in another way: by its mean, or by another of its positions."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from ..core.tensors import Array
from ..verdict.causes import Cause
from .fault import Fault, Idea, Repair
from .site import NEARBY, Site

FIRST, LAST, MEAN, LARGEST = "the first position", "the last position", "the mean", "the maximum"
_REAL = " without the padding"


def other_pooling(fault: Fault) -> Iterator[Idea]:
    """It needs no rerun: both results are made from one of the reference's tensors."""
    site = fault.site
    if site is None or fault.actual.squeeze().ndim > 2 or fault.actual.ndim < 2:
        return
    rows = len(fault.actual)
    for sequence in itertools.islice(_sequences(site, rows, fault.actual.size // rows), 2):
        pooled = {
            name: values.reshape(fault.actual.shape) for name, values in _poolings(site, sequence)
        }
        ref = min(pooled, key=lambda name: fault.distance(pooled[name]))
        for cand in pooled if fault.repairs(pooled[ref]) else ():
            message = f"the candidate takes {cand}, and the reference {ref}"
            trial = fault.actual - pooled[cand] + pooled[ref]
            yield Repair(trial, _cause(ref, cand), message)


def _sequences(site: Site, rows: int, width: int) -> Iterator[Array]:
    """The latest first, as (rows, positions, channels). A map's pixels are its positions."""
    for value in site.before()[:NEARBY]:
        if len(value.shape) > 2 and value.shape[0] == rows and value.size > rows * width:
            if value.shape[-1] == width:
                yield value.kept.get().reshape(rows, -1, width)
            if value.shape[1] == width:
                yield value.kept.get().reshape(rows, width, -1).swapaxes(1, 2)


def _poolings(site: Site, x: Array) -> Iterator[tuple[str, Array]]:
    yield from {FIRST: x[:, 0], LAST: x[:, -1], LARGEST: x.max(axis=1)}.items()
    yield MEAN, x.mean(axis=1, dtype=np.float64)
    for real in site.paddings(x.shape[1], len(x))[:1]:
        yield MEAN + _REAL, x.mean(axis=1, dtype=np.float64, where=real[..., None])
        yield FIRST + _REAL, x[np.arange(len(x)), real.argmax(axis=1)]
        yield LAST + _REAL, x[np.arange(len(x)), -1 - real[:, ::-1].argmax(axis=1)]


def _cause(ref: str, cand: str) -> Cause:
    ref, cand = ref.removesuffix(_REAL), cand.removesuffix(_REAL)
    if ref == cand:
        return "padding"
    if ref in (MEAN, LARGEST):
        return "missing-op"
    return "extra-op" if cand in (MEAN, LARGEST) else "shift"
