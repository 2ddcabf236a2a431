"""The best way to lay one tensor of the candidate over given activations of the reference."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..core.alignment import bands, match_columns
from ..core.matches import Link
from ..core.tensors import Array
from ..core.thresholds import CLEARLY_NEARER, RELATED
from ..core.trace import Activation, Call
from .sampling import Sampler

Bands = set[
    tuple[Activation, object, int]
]  # parts of activations, each by its columns and its step


@dataclass(frozen=True)
class Fit:
    links: tuple[Link, ...]  # several, if the candidate fused what the reference keeps apart
    distance: float
    calls: tuple[Call, ...] = ()  # the reference's, that do the work of the candidate's call
    plain: tuple[Link, ...] = ()  # the links in the usual layout, if `links` have another


@dataclass(frozen=True)
class Fitter:
    sampler: Sampler
    cand: Array
    step: int | None = None  # where in a sequence it would begin, if its layer goes step by step

    def onto(self, activations: Sequence[Activation | None], calls: tuple[Call, ...]) -> Fit | None:
        """The nearest of these activations, or the first if none is near."""
        links = []
        for activation in filter(None, activations):
            links += self.sampler.links(activation, self.cand.shape, step=self.step)
        return self._choose(links, calls)

    def band_of(self, fused: Activation, calls: tuple[Call, ...], matched: Bands) -> Fit | None:
        """Onto some columns of a fused result, such as its keys, that have no match yet."""
        if not fused.shape or not self.cand.ndim or calls[0].main("in") is None:
            return None
        columns = fused.shape[-1]
        width = self.cand.shape[-1]
        # The candidate may already have split its columns into heads.
        per_row, remainder = divmod(self.cand.size, fused.size // columns)
        if remainder == 0:
            width = max(width, per_row)
        links = []
        for band in bands(columns, width):
            if (fused, band, self.step or 0) not in matched:
                links += self.sampler.links(
                    fused, self.cand.shape, ref_columns=band, step=self.step
                )
        return self._choose(links, calls)

    def fused(self, parts: list[Activation], calls: tuple[Call, ...]) -> Fit | None:
        """Onto results that the candidate holds side by side, such as Q, K and V, in any order."""
        if not self.cand.ndim or sum(map(_width, parts)) != self.cand.shape[-1]:
            return None
        orders = []
        for order in itertools.permutations(parts):
            fits = self._side_by_side(order, calls)
            if fits is None:
                return None
            orders.append(fits)
        # A part that is grossly wrong must not decide the order of the others.
        best = min(orders, key=lambda fits: sum(min(fit.distance, RELATED) for fit in fits))
        fit = Fit(_first_links(best), max(part.distance for part in best), calls)
        as_in_the_reference = orders[0]
        if best is as_in_the_reference:
            return fit
        return replace(fit, plain=_first_links(as_in_the_reference))

    def _side_by_side(
        self, parts: Sequence[Activation], calls: tuple[Call, ...]
    ) -> list[Fit] | None:
        fits, start = [], 0
        for part in parts:
            band = range(start, start + _width(part))
            links = self.sampler.links(part, self.cand.shape, cand_columns=band, step=self.step)
            fit = self._choose(links, calls)
            if fit is None:
                return None
            fits.append(fit)
            start = band.stop
        return fits

    def reordered(self, fit: Fit, close: float) -> Fit | None:
        """The same values with the channels in another order, if that is what they are."""
        links = []
        for link in fit.links:
            mask = self.sampler.masks.get(link.activation.index)
            alignment = match_columns(link.activation.kept.get(), self.cand, mask)
            if alignment is None:
                return None
            links.append(Link(link.activation, alignment))
        distance = max(self.sampler.distance(link, self.cand) for link in links)
        if distance > close:
            return None
        return Fit(tuple(links), distance, fit.calls, fit.plain or fit.links)

    def _choose(self, links: list[Link], calls: tuple[Call, ...]) -> Fit | None:
        """The layout that earlier matches had, unless another is clearly nearer."""
        nearest, distance = self.sampler.nearest(links, self.cand)
        if nearest is None or distance >= RELATED:
            # Behind a gross fault the values cannot show their layout, so habit alone decides.
            usual = self.sampler.habits.usual(links)
            if usual:
                return self._fit(self._in_other_units(usual, links), calls)
            return Fit((nearest,), distance, calls) if nearest else None

        usual = self.sampler.habits.usual([link for link in links if _same_part(link, nearest)])
        if usual is None or usual == nearest:
            return Fit((nearest,), distance, calls)
        usual_fit = self._fit(usual, calls)
        if usual_fit.distance <= distance * CLEARLY_NEARER:
            return usual_fit  # axes of equal length, as in a square batch, fit either way
        # The new layout may be a mistake, such as a transposed image. A rule tries `plain` to see.
        plain = () if nearest.alignment.crops else (usual,)
        return Fit((nearest,), distance, calls, plain)

    def _fit(self, link: Link, calls: tuple[Call, ...]) -> Fit:
        return Fit((link,), self.sampler.distance(link, self.cand), calls)

    def _in_other_units(self, usual: Link, links: list[Link]) -> Link:
        """The crop under which the values are the reference's in other units, else the usual link.

        An image that was divided by 255 and then padded is far from the reference's in every crop.
        """
        crops = [
            link for link in links if link.activation is usual.activation and link.alignment.crops
        ]
        unlikeness = {link: self.sampler.unlikeness(link, self.cand) for link in (usual, *crops)}
        best = min(unlikeness, key=unlikeness.__getitem__)
        return best if unlikeness[best] * CLEARLY_NEARER < unlikeness[usual] else usual


def _width(activation: Activation) -> int:
    return activation.shape[-1] if activation.shape else 0


def _first_links(fits: list[Fit]) -> tuple[Link, ...]:
    return tuple(fit.links[0] for fit in fits)


def _same_part(first: Link, second: Link) -> bool:
    """Whether two links lead to the same columns of one activation, and differ only in layout."""
    return (
        first.activation is second.activation
        and first.alignment.ref_columns == second.alignment.ref_columns
        and first.alignment.gathers == second.alignment.gathers
    )
