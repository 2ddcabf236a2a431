"""The best way to lay one tensor of the candidate over given values of the reference."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace

from ..numerics.tensors import Array
from .alignment import bands, match_columns
from .pairs import Link
from .probing import RELATED, Prober
from .reference import Live
from .trace import Call, Value

# An unusual layout is believed only if it brings the values this much nearer.
CLEARLY_NEARER = 4

Bands = set[tuple[Value, object, int]]  # parts of values, each by its columns and its step


@dataclass(frozen=True)
class Match:
    links: tuple[Link, ...]
    distance: float
    calls: tuple[Call, ...] = ()
    plain: tuple[Link, ...] = ()


@dataclass(frozen=True)
class Overlay:
    prober: Prober
    cand: Array
    step: int | None = None  # where in a sequence it would begin, if its layer goes step by step

    def onto(self, values: list[Value | None], calls: tuple[Call, ...]) -> Match | None:
        """The nearest of these values, or the first if none is near."""
        options = [self.prober.links(v, self.cand.shape, step=self.step) for v in values if v]
        return self._choose([link for links in options for link in links], calls)

    def _choose(self, links: list[Link], calls: tuple[Call, ...]) -> Match | None:
        link, distance = self.prober.nearest(links, self.cand)
        if link and distance < RELATED:
            links = [
                each
                for each in links
                if (each.value, each.alignment.ref_columns)
                == (link.value, link.alignment.ref_columns)
                and each.alignment.gathers == link.alignment.gathers
            ]
        usual = self.prober.habitual(links)
        if usual and distance >= RELATED:
            usual = self._rescaled(usual, links)
        if usual is None or usual == link:
            return Match((link,), distance, calls) if link else None
        apart = self.prober.distance(usual, self.cand)
        if link is None or distance >= RELATED or distance * CLEARLY_NEARER >= apart:
            return Match((usual,), apart, calls)
        return Match((link,), distance, calls, () if link.alignment.crops else (usual,))

    def _rescaled(self, usual: Link, links: list[Link]) -> Link:
        """The crop under which the values are the reference's in other units, else the usual."""
        crops = [link for link in links if link.value is usual.value and link.alignment.crops]
        apart = {link: self.prober.unlikeness(link, self.cand) for link in (usual, *crops)}
        best = min(apart, key=apart.__getitem__)
        return best if apart[best] * CLEARLY_NEARER < apart[usual] else usual

    def band_of(self, value: Value, calls: tuple[Call, ...], met: Bands) -> Match | None:
        entry = calls[0].main("in")
        if not value.shape or not self.cand.ndim or entry is None:
            return None
        per_row, left = divmod(self.cand.size, value.size // value.shape[-1])
        width = max(self.cand.shape[-1], 0 if left else per_row)
        free = [b for b in bands(value.shape[-1], width) if (value, b, self.step or 0) not in met]
        fits = (self.prober.links(value, self.cand.shape, band, None, self.step) for band in free)
        return self._choose([link for links in fits for link in links], calls)

    def fused(self, values: list[Value], calls: tuple[Call, ...]) -> Match | None:
        widths = [value.shape[-1] if value.shape else 0 for value in values]
        if not self.cand.ndim or sum(widths) != self.cand.shape[-1]:
            return None
        orders = []
        for order in itertools.permutations(range(len(values))):
            parts, start = [], 0
            for index in order:
                band = range(start, start := start + widths[index])
                fits = self.prober.links(values[index], self.cand.shape, None, band, self.step)
                parts.append(self._choose(fits, calls))
            found = [part for part in parts if part]
            if len(found) < len(parts):
                return None
            # A part that is grossly wrong must not decide the order of the others.
            score = sum(min(part.distance, RELATED) for part in found)
            links = tuple(part.links[0] for part in found)
            orders.append((score, Match(links, max(part.distance for part in found), calls)))
        best = min(orders, key=lambda each: each[0])[1]
        return best if best is orders[0][1] else replace(best, plain=orders[0][1].links)

    def reordered(self, match: Match, live: Live, close: float) -> Match | None:
        """The same values with the channels in another order, if that is what they are."""
        links = []
        for link in match.links:
            mask = live.get(link.value.index)
            alignment = match_columns(link.value.kept.get(), self.cand, mask)
            if alignment is None:
                return None
            links.append(Link(link.value, alignment))
        distance = max(self.prober.distance(link, self.cand) for link in links)
        if distance > close:
            return None
        return Match(tuple(links), distance, match.calls, match.plain or match.links)
