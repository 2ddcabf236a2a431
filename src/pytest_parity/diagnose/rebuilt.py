"""Faults of an attention whose calls cannot be changed: in Keras, JAX, ONNX or another interpreter.

The attention is rebuilt from the reference's Q, K and V. If one version of it gives the right value
and a second the candidate's, then what sets them apart is the cause.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ..core.tensors import Array
from ..verdict.causes import Cause
from .attention import HIDDEN, Attention
from .fault import Fault, Idea, Repair
from .fitting import named
from .heads import divisors, in_words
from .site import NEARBY, Site

# A version fits if it leaves this share of the result unexplained, which 16 bits would not meet.
FITS = 1e-4
# Versions are first told apart on this many queries of each row.
QUERIES = 4
MAX_HEADS = 128
MAX_SCORES = 1 << 24


@dataclass(frozen=True, eq=False)
class Version:
    """Its tensors are (rows, positions, channels)."""

    q: Array
    k: Array
    v: Array
    heads: int
    scale: float
    causal: bool = False
    real: Array | None = None  # the keys that are not padding
    transposed: bool = True  # before the heads are merged

    def __call__(self, queries: Array) -> Array:
        """The result at these positions."""
        if not self.transposed:
            whole = self._mixed(np.arange(self.q.shape[1]))
            return whole.reshape(self.q.shape)[:, queries]
        return self._mixed(queries).swapaxes(1, 2).reshape(len(self.q), len(queries), -1)

    def _mixed(self, queries: Array) -> Array:
        q, k, v = (
            each.reshape(*each.shape[:2], self.heads, -1).swapaxes(1, 2)
            for each in (self.q[:, queries], self.k, self.v)
        )
        scores = q @ k.swapaxes(2, 3) * self.scale
        if self.causal:
            scores = np.where(np.arange(k.shape[2]) <= queries[:, None], scores, HIDDEN)
        if self.real is not None:
            scores = np.where(self.real[:, None, None], scores, HIDDEN)
        shares = np.exp(scores - scores.max(axis=-1, keepdims=True))
        return np.asarray(shares / shares.sum(axis=-1, keepdims=True) @ v)


@dataclass(frozen=True, eq=False)
class Target:
    """A result to be matched, at a few queries."""

    values: Array
    mask: Array

    def is_met_by(self, version: Version) -> bool:
        # Spread over the positions that count, since a mask may show at early or late ones alone.
        counted = np.flatnonzero(self.mask.any(axis=(0, 2)))
        queries = counted[np.linspace(0, len(counted) - 1, QUERIES).astype(int)]
        wanted, mask = self.values[:, queries], self.mask[:, queries]
        left = np.linalg.norm((version(queries) - wanted)[mask])
        return bool(left < FITS * np.linalg.norm(wanted[mask]))


def other_attention(fault: Fault) -> Iterator[Idea]:
    site = fault.site
    if site is None or Attention.last(fault.program) or len(site.activation.shape) not in (3, 4):
        return
    link = site.match.links[0]
    alignment, shape = link.alignment, (*site.activation.shape[:2], -1)
    if not alignment.covers_candidate or fault.actual.size != site.activation.size:
        return
    mask = np.ones(fault.actual.shape, bool) if fault.mask is None else fault.mask
    expected, actual, mask = (
        alignment.of_cand(each).reshape(shape) for each in (fault.expected, fault.actual, mask)
    )
    ref = _of_the_reference(site, Target(expected, mask))
    if ref is None or len(actual) * ref.heads * actual.shape[1] * ref.k.shape[1] > MAX_SCORES:
        return
    for cause, message, cand in _mistakes(site, ref):
        if Target(actual, mask).is_met_by(cand):
            rest = actual - cand(np.arange(actual.shape[1]))
            rest = alignment.whole(rest.reshape(site.activation.shape), fault.actual.shape)
            yield Repair(fault.expected + rest, cause, message)


def _of_the_reference(site: Site, target: Target) -> Version | None:
    parts, width = _projections(site, target.values.shape), target.values.shape[-1]
    if len(parts) < 3:
        return None
    masks = [None, *site.paddings(parts[0].shape[1], len(parts[0]))]
    for q, k, v in itertools.permutations(part.astype(np.float64) for part in parts):
        if q.shape != target.values.shape or k.shape != v.shape or not _mixes(v, target):
            continue
        for heads, causal, real in itertools.product(_head_counts(width), (False, True), masks):
            version = Version(q, k, v, heads, (width / heads) ** -0.5, causal, real)
            if target.is_met_by(version):
                return version
    return None


def _projections(site: Site, shape: tuple[int, ...]) -> list[Array]:
    """The last three results of weighted layers, the latest first. A fused one is several."""
    parts: list[Array] = []
    for value in filter(site.is_weighted, site.before()[:NEARBY]):
        if len(value.shape) < 3 or value.shape[0] != shape[0] or len(parts) >= 3:
            break
        whole = value.kept.get().reshape(*value.shape[:2], -1)
        count, rest = divmod(whole.shape[-1], shape[-1])
        if rest or count > 3:
            break
        parts += np.split(whole, count, axis=-1)[::-1]
    return parts[:3]


def _mixes(values: Array, target: Target) -> bool:
    """Whether each result lies within the range of its channel, as a weighted mean must."""
    low, high = values.min(axis=1, keepdims=True), values.max(axis=1, keepdims=True)
    slack = FITS * (high - low).max()
    inside = (low - slack <= target.values) & (target.values <= high + slack)
    return bool(inside[target.mask].all())


def _head_counts(width: int) -> list[int]:
    """Those of the usual width first."""
    counts = (count for count in divisors(width) if count <= MAX_HEADS)
    return sorted(counts, key=lambda count: abs(np.log(width / count / 64)))


def _mistakes(site: Site, ref: Version) -> Iterator[tuple[Cause, str, Version]]:
    width = ref.q.shape[-1]
    size = width // ref.heads
    for scale in (1, 1 / size, width**-0.5, size**0.5, size**-0.25):
        factor = named(ref.scale / scale, (size, ref.heads))
        message = f"the attention scores must be multiplied by {factor}"
        yield "scale", message, replace(ref, scale=scale)
    flipped = replace(ref, causal=not ref.causal)
    has = "sees later positions" if ref.causal else "is causal"
    yield "mask", f"the candidate's attention {has}, unlike the reference's", flipped
    if ref.real is not None:
        start = "the candidate's attention"
        yield "mask", f"{start} must hide the padded keys", replace(ref, real=None)
        yield "mask", f"{start} mask is inverted", replace(ref, real=~ref.real)
        yield "mask", f"{start} has no mask at all", replace(ref, real=None, causal=False)
    for a, b in itertools.combinations("qkv", 2):
        if getattr(ref, a).shape == getattr(ref, b).shape:
            message = (
                f"{a.upper()} and {b.upper()} are exchanged: swap their weights, or their uses"
            )
            swapped = replace(ref, **{a: getattr(ref, b), b: getattr(ref, a)})
            yield "weight-permuted", message, swapped
    for heads in _head_counts(width):
        for scale in ((width / heads) ** -0.5, ref.scale) if heads != ref.heads else ():
            yield "layout", in_words(heads, ref.heads), replace(ref, heads=heads, scale=scale)
    message = "the heads are merged by a reshape alone; transpose them behind time first"
    yield "layout", message, replace(ref, transposed=False)
