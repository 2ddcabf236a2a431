"""A recording of a pair with a 16-bit side holds only for the weights that the port then had.

To see beneath 16 bits, the reference is run on the port's rounded weights, and any that the two do
not share count as noise. Once the port has other weights, as after a scale was folded into one,
those runs would take its rounding for a fault.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ...core.tensors import HALF, coarsest
from ...limits.precision import plan_regime, take_inventory
from ...results import Check
from ...sides.recorded import archive_of
from ...sides.recordings.archive import Archive
from ...sides.recordings.scopes import Unavailable, off_the_record
from ...sides.side import Side
from ..compare import Criteria
from .wrapped import Wrapped

LABEL = "rounded weights"
OTHER_WEIGHTS = (
    "the candidate's weights have changed since it was made, and with a side in {dtype} it cannot "
    "tell a difference this small from their rounding"
)


class KeptRounding(NamedTuple):
    """Stored data. The names are the reference's, so the port may rename its own."""

    dtype: str
    rounded: list[str]  # the wider weights that were rounded, to be as the port's
    unshared: list[str]  # the 16-bit ones that the port does not hold
    folded: bool  # whether the port has 16-bit parameters that the reference does not hold

    def serves(self, needed: KeptRounding) -> bool:
        if needed.rounded != self.rounded or (needed.folded and not self.folded):
            return False
        return set(needed.unshared) <= set(self.unshared)


@contextmanager
def as_rounded_then(reference: Side, candidate: Side, criteria: Criteria) -> Iterator[Wrapped]:
    """The sides stay as they are. A difference that such a recording may invent makes it stale."""
    if criteria.tolerance.given or len(reference.models) != 1 or len(candidate.models) != 1:
        yield Wrapped((reference, candidate))
        return
    archive = archive_of(reference.models[0].native).pinned()

    def with_account(check: Check) -> Check:
        archive.keep(LABEL, lambda: _rounding_of(reference, candidate))
        return check

    def vet(check: Check) -> None:
        if _differs_only_beneath_rounding(check):
            _require_the_same_rounding(archive, reference, candidate)

    yield Wrapped((reference, candidate), with_account, vet)


def _differs_only_beneath_rounding(check: Check) -> bool:
    """The outputs as they are, in 16 bits, agree. A rerun or an inner place does not."""
    return check.differs and all(row.ok or row._fails_only_in_float64 for row in check.rows)


def _require_the_same_rounding(archive: Archive, reference: Side, candidate: Side) -> None:
    try:
        stored = archive.kept(LABEL)
        with off_the_record():
            needed = _rounding_of(reference, candidate) if stored else None
    except Unavailable:
        return
    if needed and not KeptRounding(*stored).serves(needed):
        raise archive.stale(OTHER_WEIGHTS.format(dtype=needed.dtype))


def _rounding_of(reference: Side, candidate: Side) -> KeptRounding | None:
    """None if neither side has 16 bits."""
    dtype = coarsest(reference.precision, candidate.precision)
    if dtype not in HALF:
        return None
    ref, cand = (take_inventory(side.models[0], dtype) for side in (reference, candidate))
    regime = plan_regime(ref, cand, dtype, (reference, candidate))
    wider = {weight.name for weight in ref.weights if weight.dtype != dtype}
    rounded = [name for name in regime.shared if name in wider]
    return KeptRounding(dtype, rounded, list(regime.own), bool(regime.folded))
