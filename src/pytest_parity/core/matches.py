"""A tensor of the candidate with its counterpart: how far apart they are, and the patch."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import chain

import numpy as np

from .alignment import Alignment
from .relative_error import RelativeError, relative_error
from .spans import BLOCK, spans
from .taps import Tap
from .tensors import Array, Tensor, name_of
from .thresholds import OWN_FILLING
from .trace import Activation, PaddingMasks

_NONE = RelativeError.even(0.0)


@dataclass(frozen=True)
class Link:
    activation: Activation
    alignment: Alignment

    def ref(self) -> Array:
        return self.alignment.of_ref(self.activation.kept.get())

    def mask(self, masks: PaddingMasks) -> Array | None:
        mask = masks.get(self.activation.index)
        shape = self.activation.shape
        return None if mask is None else self.alignment.of_ref(np.broadcast_to(mask, shape))

    def has_padding(self, masks: PaddingMasks) -> bool:
        mask = self.mask(masks)
        return mask is not None and not mask.all()

    def counted(self, cand: Array, masks: PaddingMasks) -> Array | None:
        """The elements that are judged. No mask stops a NaN, so it is never padding."""
        mask = self.mask(masks)
        if mask is None or not np.isnan(cand.max()):
            return mask
        counted: Array = mask | np.isnan(self.alignment.of_cand(cand))
        return counted

    def overwritten(self, cand: Array, masks: PaddingMasks) -> Array | None:
        """The elements to patch: all, unless the candidate fills the padded ones in its own way."""
        mask = self.counted(cand, masks)
        if mask is None:
            return None
        ref, aligned = self.ref(), self.alignment.of_cand(cand)
        widest = np.zeros(2)
        with np.errstate(all="ignore"):
            for _, part in spans(ref.shape, BLOCK):
                apart = np.abs(aligned[part] - ref[part])
                widest = np.maximum(widest, (apart.max(), apart.max(where=mask[part], initial=0)))
        anywhere, where_judged = widest
        return None if anywhere <= OWN_FILLING * where_judged else mask

    def error(self, cand: Array, masks: PaddingMasks) -> RelativeError:
        expected = self.ref()
        if cand.size <= BLOCK and (expected == self.alignment.of_cand(cand)).all():
            return _NONE  # as most are, where the two sides have the same kernels
        return self._error(expected, cand, masks)

    def between(self, first: Array, second: Array, masks: PaddingMasks) -> RelativeError:
        """How far apart two runs of the candidate are."""
        return self._error(self.alignment.of_cand(first), second, masks)

    def _error(self, expected: Array, cand: Array, masks: PaddingMasks) -> RelativeError:
        actual, mask = self.alignment.of_cand(cand), self.counted(cand, masks)
        if expected.size == self.activation.size:  # in the rows in which the noise was measured
            shape = self.activation.shape
            expected, actual = expected.reshape(shape), actual.reshape(shape)
            mask = None if mask is None else mask.reshape(shape)
        return relative_error(Tensor.of(expected), Tensor.of(actual, name_of(expected.dtype)), mask)


@dataclass(frozen=True)
class Origin:
    """Where a tensor of the candidate was first seen."""

    tap: Tap
    enclosing: str  # the layer whose own code was running just before


@dataclass(frozen=True, eq=False)
class Match:
    tap: Tap  # where it is patched
    first_seen: Tap  # where this very tensor was first seen
    origin: Origin  # where its values were, if it only rearranges an earlier tensor
    shape: tuple[int, ...]
    links: tuple[Link, ...]  # several, if the candidate fused what the reference keeps apart
    ref_module: str | None = None  # the matched module, if that was found by weights or name
    plain: tuple[Link, ...] = ()  # the links without the reordering of channels, if there is one
    # The module's input and the matched module's, if those are different activations.
    wrong_input: tuple[Activation, Activation] | None = None

    @property
    def activation(self) -> Activation:
        """The reference's, or the first of them."""
        return self.links[0].activation

    @property
    def cand_place(self) -> str:
        """The module whose code made it. The model is no place to look, so then the next to run."""
        tap = self.origin.tap
        if self.origin.enclosing:
            return self.origin.enclosing
        return tap.module if tap.edge == "in" else ""

    @property
    def ref_place(self) -> str:
        """The same in the reference."""
        module, _, edge, _ = self.activation.tap
        if edge == "in":
            return self.activation.enclosing or module
        own_exit = self.origin.tap == self.tap and self.tap.edge == "out" and len(self.links) == 1
        return self.ref_module if own_exit and self.ref_module is not None else module

    def errors(self, cand: Array, masks: PaddingMasks) -> tuple[RelativeError, ...]:
        return tuple(link.error(cand, masks) for link in self.links)

    def is_settled(self, masks: PaddingMasks) -> bool:
        """Whether the patch owes nothing to the candidate's own values."""
        first = self.links[0]
        return first.alignment.covers_candidate and not first.has_padding(masks)

    def settled(self) -> Array:
        return self.links[0].alignment.whole(self.links[0].activation.kept.get(), self.shape)

    def patch(self, cand: Array, masks: PaddingMasks, links: tuple[Link, ...] = ()) -> Array:
        """The reference's values in the candidate's layout."""
        links = links or self.links
        first = links[0]
        where = [link.overwritten(cand, masks) for link in links]
        if first.alignment.covers_candidate and where[0] is None:
            return first.alignment.whole(first.activation.kept.get(), cand.shape)
        patched = np.array(cand, order="C", ndmin=1)
        for link, mask in zip(links, where):
            link.alignment.put(patched, link.ref(), mask)
        return patched.reshape(cand.shape)


Errors = Mapping[Match, tuple[RelativeError, ...]]  # in the order of execution; one for each link


def largest(errors: tuple[RelativeError, ...]) -> float:
    return max(error.whole for error in errors)


def wholly_patched(matches: Collection[Match], calls: Mapping[str, int]) -> frozenset[int]:
    """The activations of which the candidate takes every column and every row.

    It may take only some, as the queries of a fused projection or the tokens of one expert. The
    rounding of the others then reaches the places that follow, and is part of their noise.
    `calls` counts those of each of the candidate's modules.
    """
    columns: dict[Activation, set[int]] = defaultdict(set)
    rows: dict[Activation, set[int]] = defaultdict(set)
    links = list(chain.from_iterable(match.links for match in matches))
    whole = set()
    for link in links:
        if link.alignment.ref_columns is not None:
            columns[link.activation].update(link.alignment.ref_columns)
        elif link.alignment.ref_rows is not None:
            rows[link.activation].update(link.alignment.ref_rows)
        else:
            whole.add(link.activation.index)
    for activation, taken in columns.items():
        if len(taken) == activation.shape[-1]:
            whole.add(activation.index)
    for activation, taken in rows.items():
        if len(taken) == math.prod(activation.shape[:-1]):
            whole.add(activation.index)
    is_in_a_loop = any(calls[match.tap.module] > 1 for match in matches)
    return frozenset(whole - _with_steps_left_out(links, is_in_a_loop))


def _with_steps_left_out(links: list[Link], is_in_a_loop: bool) -> set[int]:
    """Of a candidate that goes step by step: the activations that only some of its steps took."""
    cuts: dict[Activation, dict[object, float]] = defaultdict(dict)
    for link in links:
        cut, shape = link.alignment.ref_cut, link.alignment.ref_shape
        if cut:
            size = math.prod(stop - start for start, stop in cut)
            cuts[link.activation][cut] = size / math.prod(shape)
    is_partial = {of.index: sum(shares.values()) < 1 - 1e-9 for of, shares in cuts.items()}
    if not all(is_partial.values()):
        return {index for index, partial in is_partial.items() if partial}
    if cuts and is_in_a_loop:
        # Some steps may run unpatched from the inputs on, so the noise is that of a whole run.
        return {link.activation.index for link in links}
    return set()  # it only crops, and computes the rest nowhere
