"""What a loader left out of a model: weights that it found no values for, and whole blocks."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from ...backends.shipments import Loading
from ...core.names import named_by, parts_of
from ...phrases import listed
from ...verdict.gaps import Gap
from ...verdict.kinds import GapKind


def loading_gaps(
    loading: Loading, label: str, weights: Iterable[str], spare: Sequence[str]
) -> Iterator[Gap]:
    """Both sides draw the same random values, so that such weights agree, and mean nothing.

    `spare` are globs of the weights that do not matter.
    """
    unloaded = [name for name in loading.unloaded if not named_by(name, spare)]
    for part, names in parts_of(unloaded, weights).items():
        yield Gap(GapKind.UNLOADED, part, label, (listed(names, 3),))
    depth = max(loading.depths.values(), default=0)
    if depth > loading.kept_blocks:
        yield Gap(GapKind.LAYERS, facts=(str(loading.kept_blocks), str(depth)))
    if loading.unused:
        kind = GapKind.HEAD if loading.is_guessed else GapKind.UNUSED_WEIGHTS
        yield Gap(kind, side=label, facts=(listed(list(loading.unused), 3),))
