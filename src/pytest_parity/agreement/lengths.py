"""An inner length that differs by a few frames. The values agree until an edge is felt."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from .evidence import Evidence

# An edge leaves at least this share of the next result as it was.
BESIDE_AN_EDGE = 0.3
# Two lengths that are further apart are another layout, such as a fused tensor or a batch.
FEW_FRAMES = 0.8


class OtherLength(NamedTuple):
    """The first results of each side that hold the same values, in other lengths."""

    ref: int
    cand: int


def other_length(evidence: Evidence) -> OtherLength | None:
    """Only one that lasts until the values part, and that a layer began, is a suspect."""
    parting, length = evidence.parting, _first_in_another_length(evidence)
    if length is None or parting is None:
        return length
    sizes = evidence.ref.sketch.size(length.ref), evidence.cand.sketch.size(length.cand)
    is_mostly_edge = min(sizes) < FEW_FRAMES * max(sizes)  # as in a small map of features
    spares_the_rest = evidence.cand.share(parting.landmark) >= BESIDE_AN_EDGE
    return length if is_mostly_edge or spares_the_rest else None


def _first_in_another_length(evidence: Evidence) -> OtherLength | None:
    parting, sketch = evidence.parting, evidence.cand.sketch
    # The edge of a long output may hold none of the values that were sampled.
    agreed = parting.agreed if parting else evidence.walk.from_the_output[1]
    first = None
    for index in sorted(sketch.ancestry(agreed[-1:]), reverse=True):
        found = evidence.cand.found(index)
        if (
            not (found and found.steps)
            or not sketch.computes(index)
            or not evidence.walk.agrees(index)
        ):
            continue
        maker = evidence.ref.sketch.source_of(found.steps[0])  # before any crop
        ref_shape = evidence.ref.sketch.steps[maker].shape or ()
        shape = sketch.steps[index].shape or ()
        if _a_few_frames_apart(ref_shape, shape):
            first = OtherLength(maker, index)
        elif Counter(ref_shape) == Counter(shape):
            # With no earlier result of one size, the sides were given inputs of other lengths.
            return first if first and sketch.steps[first.cand].layer else None
    return None


def _a_few_frames_apart(ref: tuple[int, ...], cand: tuple[int, ...]) -> bool:
    """In one axis, or by one in both height and width, whatever the order of the axes."""
    if len(ref) != len(cand):
        return False
    only_ref, only_cand = Counter(ref) - Counter(cand), Counter(cand) - Counter(ref)
    pairs = list(zip(sorted(only_ref.elements()), sorted(only_cand.elements())))
    if len(pairs) == 1:
        return min(pairs[0]) >= FEW_FRAMES * max(pairs[0])
    return len(pairs) == 2 and {a - b for a, b in pairs} in ({1}, {-1})
