"""Faults of an attention whose calls cannot be changed: in Keras, JAX, ONNX or another interpreter.

The attention is rebuilt from the reference's Q, K and V. If one version of it gives the right value
and a second the candidate's, then what sets them apart is the cause.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..core.tensors import Array
from ..verdict.causes import Cause
from .attention import HIDDEN, last_attention
from .fault import Fault, Idea, Repair
from .heads import divisors, heads_in_words
from .paddings import real_positions
from .site import NEARBY, Site
from .words import ratio_in_words

# A version fits if it leaves this share of the result unexplained, which 16 bits would not meet.
FITS = 1e-4
# Versions are first told apart on this many queries of each row.
QUERIES = 4
MAX_HEADS = 128
USUAL_HEAD_SIZE = 64
MAX_SCORES = 1 << 24


@dataclass(frozen=True, eq=False)
class Version:
    """One way to compute the attention. Its tensors are (rows, positions, channels)."""

    q: Array
    k: Array
    v: Array
    heads: int
    scale: float
    causal: bool = False
    real: Array | None = None  # the keys that are not padding
    transposed: bool = True  # before the heads are merged

    @property
    def score_count(self) -> int:
        return len(self.q) * self.heads * int(self.q.shape[1] * self.k.shape[1])

    def __call__(self, queries: Array) -> Array:
        """The result at these positions."""
        if not self.transposed:
            whole = self._mixed(np.arange(self.q.shape[1]))
            return whole.reshape(self.q.shape)[:, queries]
        return self._mixed(queries).swapaxes(1, 2).reshape(len(self.q), len(queries), -1)

    def _mixed(self, queries: Array) -> Array:
        q, k, v = map(self._by_head, (self.q[:, queries], self.k, self.v))
        scores = q @ k.swapaxes(2, 3) * self.scale
        if self.causal:
            scores = np.where(np.arange(k.shape[2]) <= queries[:, None], scores, HIDDEN)
        if self.real is not None:
            scores = np.where(self.real[:, None, None], scores, HIDDEN)
        shares = np.exp(scores - scores.max(axis=-1, keepdims=True))
        return np.asarray(shares / shares.sum(axis=-1, keepdims=True) @ v)

    def _by_head(self, values: Array) -> Array:
        return values.reshape(*values.shape[:2], self.heads, -1).swapaxes(1, 2)


class WrongVersion(NamedTuple):
    version: Version
    cause: Cause
    message: str


@dataclass(frozen=True, eq=False)
class Target:
    """A result that a version is to give, as (rows, positions, channels)."""

    values: Array
    mask: Array

    def is_met_by(self, version: Version) -> bool:
        # Spread over the positions that count, since a mask may show at early or late ones alone.
        counted = np.flatnonzero(self.mask.any(axis=(0, 2)))
        queries = counted[np.linspace(0, len(counted) - 1, QUERIES).astype(int)]
        wanted, mask = self.values[:, queries], self.mask[:, queries]
        left = np.linalg.norm((version(queries) - wanted)[mask])
        return bool(left < FITS * np.linalg.norm(wanted[mask]))

    def may_be_a_mean_of(self, v: Array) -> bool:
        """Whether each result lies within the range of its channel, as a weighted mean must."""
        low, high = v.min(axis=1, keepdims=True), v.max(axis=1, keepdims=True)
        slack = FITS * (high - low).max()
        inside = (low - slack <= self.values) & (self.values <= high + slack)
        return bool(inside[self.mask].all())


def other_attention(fault: Fault) -> Iterator[Idea]:
    site = fault.site
    if site is None or last_attention(fault.program) or len(site.activation.shape) not in (3, 4):
        return
    if not site.alignment.covers_candidate or fault.actual.size != site.activation.size:
        return
    ref = _of_the_reference(site, _target(fault, site, fault.expected))
    if ref is None or ref.score_count > MAX_SCORES:
        return
    actual = _target(fault, site, fault.actual)
    for cand, cause, message in _mistakes(ref):
        if actual.is_met_by(cand):
            # The trial is off by all that this version does not explain.
            rest = actual.values - cand(np.arange(actual.values.shape[1]))
            rest = site.alignment.whole(rest.reshape(site.activation.shape), fault.actual.shape)
            yield Repair(fault.expected + rest, cause, message)


def _target(fault: Fault, site: Site, values: Array) -> Target:
    """From the candidate's layout to the reference's."""
    mask = np.ones(values.shape, bool) if fault.mask is None else fault.mask
    of_cand, shape = site.alignment.of_cand, (*site.activation.shape[:2], -1)
    return Target(of_cand(values).reshape(shape), of_cand(mask).reshape(shape))


def _of_the_reference(site: Site, target: Target) -> Version | None:
    """Which projection is which is not known, so each order of the three is tried."""
    parts, width = _projections(site, target.values.shape), target.values.shape[-1]
    if len(parts) < 3:
        return None
    masks = [None, *real_positions(site, parts[0].shape[1], len(parts[0]))]
    for q, k, v in itertools.permutations(part.astype(np.float64) for part in parts):
        if q.shape != target.values.shape or k.shape != v.shape or not target.may_be_a_mean_of(v):
            continue
        for heads, causal, real in itertools.product(_head_counts(width), (False, True), masks):
            version = Version(q, k, v, heads, (width / heads) ** -0.5, causal, real)
            if target.is_met_by(version):
                return version
    return None


def _projections(site: Site, shape: tuple[int, ...]) -> list[Array]:
    """The last three results of weighted layers, the latest first. A fused one is several."""
    parts: list[Array] = []
    for activation in filter(site.is_weighted, site.before()[:NEARBY]):
        if len(activation.shape) < 3 or activation.shape[0] != shape[0] or len(parts) >= 3:
            break
        whole = activation.kept.get().reshape(*activation.shape[:2], -1)
        count, rest = divmod(whole.shape[-1], shape[-1])
        if rest or count > 3:
            break
        parts += np.split(whole, count, axis=-1)[::-1]
    return parts[:3]


def _head_counts(width: int) -> list[int]:
    """Those that give a head of the usual size first."""
    counts = (count for count in divisors(width) if count <= MAX_HEADS)
    return sorted(counts, key=lambda count: abs(np.log(width / count / USUAL_HEAD_SIZE)))


def _mistakes(ref: Version) -> Iterator[WrongVersion]:
    yield from _other_scales(ref)
    yield from _other_masks(ref)
    yield from _exchanged_projections(ref)
    yield from _other_heads(ref)


def _other_scales(ref: Version) -> Iterator[WrongVersion]:
    width = ref.q.shape[-1]
    size = width // ref.heads
    # Left out, applied twice, by the model's width, upside down, and on only one of Q and K.
    for scale in (1, 1 / size, width**-0.5, size**0.5, size**-0.25):
        factor = ratio_in_words(ref.scale / scale, (size, ref.heads))
        message = f"the attention scores must be multiplied by {factor}"
        yield WrongVersion(replace(ref, scale=scale), "scale", message)


def _other_masks(ref: Version) -> Iterator[WrongVersion]:
    has = "sees later positions" if ref.causal else "is causal"
    versions = {f"{has}, unlike the reference's": replace(ref, causal=not ref.causal)}
    if ref.real is not None:
        versions["must hide the padded keys"] = replace(ref, real=None)
        versions["mask is inverted"] = replace(ref, real=~ref.real)
        versions["has no mask at all"] = replace(ref, real=None, causal=False)
    for words, version in versions.items():
        yield WrongVersion(version, "mask", f"the candidate's attention {words}")


def _exchanged_projections(ref: Version) -> Iterator[WrongVersion]:
    versions = {}
    if ref.q.shape == ref.k.shape:  # in a cross-attention they have other lengths
        versions["Q and K"] = replace(ref, q=ref.k, k=ref.q)
        versions["Q and V"] = replace(ref, q=ref.v, v=ref.q)
    versions["K and V"] = replace(ref, k=ref.v, v=ref.k)
    for names, version in versions.items():
        message = f"{names} are exchanged: swap their weights, or their uses"
        yield WrongVersion(version, "weight-permuted", message)


def _other_heads(ref: Version) -> Iterator[WrongVersion]:
    width = ref.q.shape[-1]
    for heads in _head_counts(width):
        if heads == ref.heads:
            continue
        # The scale of the scores usually follows the width of a head, but may be written out.
        for scale in ((width / heads) ** -0.5, ref.scale):
            version = replace(ref, heads=heads, scale=scale)
            yield WrongVersion(version, "layout", heads_in_words(heads, ref.heads))
    message = "the heads are merged by a reshape alone; transpose them behind time first"
    yield WrongVersion(replace(ref, transposed=False), "layout", message)
