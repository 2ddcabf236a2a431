"""The layouts in which the candidate's tensors have agreed so far."""

from __future__ import annotations

import itertools
from collections import Counter
from dataclasses import replace

from ..core.alignment import Alignment
from ..core.matches import Link


class Habits:
    """A tensor that is grossly wrong is near in no layout, so it is given the one that is usual."""

    def __init__(self) -> None:
        self._counts: Counter[Alignment] = Counter()
        self._last_seen: dict[object, int] = {}  # by manner
        self._clock = itertools.count()

    def note(self, alignment: Alignment) -> None:
        self._counts[_without_columns(alignment)] += 1
        self._last_seen[_manner(alignment)] = next(self._clock)

    def usual(self, links: list[Link]) -> Link | None:
        if not links:
            return None
        if links[0].alignment.gathers:
            return links[0]  # inside an expert, the rows are known

        # Between two given shapes the commonest counts, since the latest may be the fault.
        commonest = max(links, key=self._count)
        if self._count(commonest):
            return commonest

        # Between new shapes the latest manner counts, such as holding the channels last.
        known = [link for link in links if _manner(link.alignment) in self._last_seen]
        if known:
            return max(known, key=lambda link: self._last_seen[_manner(link.alignment)])

        return _plainest(links)

    def _count(self, link: Link) -> int:
        return self._counts[_without_columns(link.alignment)]


def _plainest(links: list[Link]) -> Link | None:
    # The first window of a sequence is believed only if its values agree.
    believed = [link for link in links if not link.alignment.window or link.alignment.starts_late]
    uncropped = [link for link in believed if not link.alignment.crops]
    if uncropped:
        return uncropped[0]
    return believed[0] if believed else None


def _without_columns(alignment: Alignment) -> Alignment:
    if alignment.ref_columns is None and alignment.cand_columns is None:
        return alignment
    return replace(alignment, ref_columns=None, cand_columns=None)


def _manner(alignment: Alignment) -> object:
    """What a layout keeps from shape to shape: its order of axes, and where its crops start."""
    ref_starts = tuple(start for start, _ in alignment.ref_cut)
    cand_starts = tuple(start for start, _ in alignment.cand_cut)
    return alignment.order, ref_starts, cand_starts
