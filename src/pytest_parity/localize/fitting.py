"""The best way to lay one tensor of the candidate over given values of the reference."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace

from ..core.alignment import bands, match_columns
from ..core.matches import Link
from ..core.tensors import Array
from ..core.thresholds import CLEARLY_NEARER, RELATED
from ..core.trace import Activation, Call, PaddingMasks
from .sampling import Sampler

Bands = set[tuple[Activation, object, int]]  # parts of values, each by its columns and its step


@dataclass(frozen=True)
class Fit:
    links: tuple[Link, ...]
    distance: float
    calls: tuple[Call, ...] = ()
    plain: tuple[Link, ...] = ()


@dataclass(frozen=True)
class Fitter:
    sampler: Sampler
    cand: Array
    step: int | None = None  # where in a sequence it would begin, if its layer goes step by step

    def onto(self, values: list[Activation | None], calls: tuple[Call, ...]) -> Fit | None:
        """The nearest of these values, or the first if none is near."""
        options = [self.sampler.links(v, self.cand.shape, step=self.step) for v in values if v]
        return self._choose([link for links in options for link in links], calls)

    def _choose(self, links: list[Link], calls: tuple[Call, ...]) -> Fit | None:
        link, distance = self.sampler.nearest(links, self.cand)
        if link and distance < RELATED:
            links = [
                each
                for each in links
                if (each.activation, each.alignment.ref_columns)
                == (link.activation, link.alignment.ref_columns)
                and each.alignment.gathers == link.alignment.gathers
            ]
        usual = self.sampler.habitual(links)
        if usual and distance >= RELATED:
            usual = self._rescaled(usual, links)
        if usual is None or usual == link:
            return Fit((link,), distance, calls) if link else None
        apart = self.sampler.distance(usual, self.cand)
        if link is None or distance >= RELATED or distance * CLEARLY_NEARER >= apart:
            return Fit((usual,), apart, calls)
        return Fit((link,), distance, calls, () if link.alignment.crops else (usual,))

    def _rescaled(self, usual: Link, links: list[Link]) -> Link:
        """The crop under which the values are the reference's in other units, else the usual."""
        crops = [
            link for link in links if link.activation is usual.activation and link.alignment.crops
        ]
        apart = {link: self.sampler.unlikeness(link, self.cand) for link in (usual, *crops)}
        best = min(apart, key=apart.__getitem__)
        return best if apart[best] * CLEARLY_NEARER < apart[usual] else usual

    def band_of(self, value: Activation, calls: tuple[Call, ...], met: Bands) -> Fit | None:
        entry = calls[0].main("in")
        if not value.shape or not self.cand.ndim or entry is None:
            return None
        per_row, left = divmod(self.cand.size, value.size // value.shape[-1])
        width = max(self.cand.shape[-1], 0 if left else per_row)
        free = [b for b in bands(value.shape[-1], width) if (value, b, self.step or 0) not in met]
        fits = (self.sampler.links(value, self.cand.shape, band, None, self.step) for band in free)
        return self._choose([link for links in fits for link in links], calls)

    def fused(self, values: list[Activation], calls: tuple[Call, ...]) -> Fit | None:
        widths = [value.shape[-1] if value.shape else 0 for value in values]
        if not self.cand.ndim or sum(widths) != self.cand.shape[-1]:
            return None
        orders = []
        for order in itertools.permutations(range(len(values))):
            parts, start = [], 0
            for index in order:
                band = range(start, start := start + widths[index])
                fits = self.sampler.links(values[index], self.cand.shape, None, band, self.step)
                parts.append(self._choose(fits, calls))
            found = [part for part in parts if part]
            if len(found) < len(parts):
                return None
            # A part that is grossly wrong must not decide the order of the others.
            score = sum(min(part.distance, RELATED) for part in found)
            links = tuple(part.links[0] for part in found)
            orders.append((score, Fit(links, max(part.distance for part in found), calls)))
        best = min(orders, key=lambda each: each[0])[1]
        return best if best is orders[0][1] else replace(best, plain=orders[0][1].links)

    def reordered(self, fit: Fit, masks: PaddingMasks, close: float) -> Fit | None:
        """The same values with the channels in another order, if that is what they are."""
        links = []
        for link in fit.links:
            mask = masks.get(link.activation.index)
            alignment = match_columns(link.activation.kept.get(), self.cand, mask)
            if alignment is None:
                return None
            links.append(Link(link.activation, alignment))
        distance = max(self.sampler.distance(link, self.cand) for link in links)
        if distance > close:
            return None
        return Fit(tuple(links), distance, fit.calls, fit.plain or fit.links)
