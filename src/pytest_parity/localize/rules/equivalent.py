"""Tells a fault from a difference that the candidate makes up for later, as with a folded scale.

That what follows agrees is evidence only if it could have disagreed. So each difference is also
tried with its signs scrambled, which no fold or invariance undoes. If that passes as well, the
difference is merely scaled down, as by a layer scale of 1e-6, and stays a fault.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from functools import partial

import numpy as np

from ...core.masks import visible
from ...core.matches import Errors, Match, largest
from ...core.names import pattern
from ...core.relative_error import SENTINEL
from ...core.taps import END
from ...core.tensors import Array, Tensor
from ...core.thresholds import (
    ABSORBED,
    FACTOR,
    HARMED,
    NOT_ROUNDING,
    RELIEVED,
    UNFELT,
    ceiling,
)
from ...limits.noise_floor import NoiseFloor
from ..comparison import Comparison, Rematch, Ruling
from ..trials import Patch, Trials

# Suspects in one row that are each tried alone. Beyond this, the port is wrong throughout.
MAX_TRIED_ALONE = 6

Trial = Callable[[Collection[Match]], Errors]  # the errors with these matches left free


def unfelt(found: Comparison, trials: Trials) -> Iterator[Ruling]:
    """A large difference inside is none, if the outputs agree far more closely."""
    if trials.outputs.agree and trials.outputs.error is not None:
        limit = max(ceiling(trials.digits.rough), UNFELT * trials.outputs.error)
        large = [m for m, e in found.errors.items() if largest(e) > limit and m.tap.edge != END]
        if large and _would_be_felt(large, found, trials):
            yield Rematch("these differences do not reach the outputs", distinct=large)


def _would_be_felt(large: list[Match], found: Comparison, trials: Trials) -> bool:
    """True also of differences that have no path to the outputs at all, as in padding."""
    ends = [match for match in found.errors if match.tap.edge == END]
    others = set(found.errors).difference(large)
    spec = trials.spec("with some differences scrambled")
    scrambled = trials.replay(found, spec, ends, free=others, patch=_scrambling(found, large))
    least = FACTOR * max(trials.outputs.error or 0, found.noise.floor)
    if len(scrambled) < len(ends) or any(largest(each) > least for each in scrambled.values()):
        return True
    # To the bit, so the rounding in the rest of each tensor has to stay as it is.
    spec = trials.spec("with those differences mended")
    mended = trials.replay(found, spec, ends, free=others, patch=partial(_mended, found))
    spec = trials.spec("with those differences as they are")
    return mended == trials.replay(found, spec, ends, free=found.errors)


def _scrambling(found: Comparison, matches: Collection[Match]) -> Patch:
    """These keep their own error, with random signs."""

    def patch(match: Match, cand: Array) -> Tensor | None:
        if match not in matches:
            return None
        right, wrong = match.patch(cand, found.masks), found.actual[match].get().reshape(cand.shape)
        flipped = np.random.default_rng(0).integers(0, 2, right.shape, np.bool_)
        with np.errstate(all="ignore"):
            mirrored = right - (wrong - right)
        return Tensor.of(np.where(flipped & np.isfinite(mirrored), mirrored, wrong))

    return patch


def _mended(found: Comparison, match: Match, cand: Array) -> Tensor:
    """Patched only in the elements that are off by more than rounding."""
    right = match.patch(cand, found.masks)
    with np.errstate(all="ignore"):
        error = np.abs(cand - right)
    rounding = NOT_ROUNDING * error[np.isfinite(error)].max(initial=0)
    return Tensor.of(np.where(error <= rounding, cand, right))


def same_mask(found: Comparison, trials: Trials) -> Iterator[Ruling]:
    """Two masks that hide the same positions with other fills. Any harm will show later."""

    def hides_the_same(match: Match) -> bool:
        ref, cand = match.links[0].ref(), found.actual[match].get()
        masks = visible(ref), visible(match.links[0].alignment.of_cand(cand))
        filled = max(ref.min(), cand.min()) <= -SENTINEL
        return filled and masks[0] is not None and np.array_equal(*masks)  # type: ignore[arg-type]

    inner = (match for match in found.faults if match in found.actual and match.tap.edge != END)
    if same := [*filter(hides_the_same, inner)]:
        yield Rematch("these masks differ only in their fill", distinct=same)


def harmful_patch(found: Comparison, trials: Trials) -> Iterator[Ruling]:
    """If the next fault shrinks when nothing before it is patched, those were no counterparts.

    That is so where two steps are out of turn. The one fault is then the later place.
    """
    faults, order = found.faults, [*found.errors]
    later = next(
        (m for m in faults if m.tap._replace(call=0) != faults[0].tap._replace(call=0)), None
    )
    if later is None or not may_be_deliberate(faults[0], found) or _stands_alone(later, found):
        return
    # Faults that follow each other at once, as Q's and K's, are passed over together.
    ends = [
        m for m in faults[faults.index(later) :][:MAX_TRIED_ALONE] if _block(m) == _block(later)
    ]
    ends = ends[-1:] if _block(later) == _block(faults[0]) else [later]
    between = order[order.index(faults[0]) : order.index(ends[0])]
    spec = trials.spec("with nothing patched between two faults")
    freed = trials.replay(found, spec, [*between, *ends], free=between)
    if ends[0] in freed and largest(freed[ends[0]]) < HARMED * largest(found.errors[ends[0]]):
        wrong = {
            pattern(str(m.tap))
            for m in between
            if largest(freed.get(m, found.errors[m])) > trials.close
        }
        distinct = [m for m in order if pattern(str(m.tap)) in wrong and m is not ends[0]]
        yield Rematch("patching these harms the next place", distinct=distinct)


def _stands_alone(match: Match, found: Comparison) -> bool:
    """A single layer that is wrong on the reference's own input, whatever came before it."""
    path = match.tap.module
    fed = match.origin.tap == match.tap and not (match.tap in found.seen.unfed or match.wrong_input)
    is_leaf = not any(each.path.startswith(f"{path}.") for each in found.modules.cand.layers)
    return bool(path) and match.tap.edge == "out" and fed and is_leaf


def _block(match: Match) -> str:
    return match.tap.module.rpartition(".")[0]


def absorbed(found: Comparison, trials: Trials) -> Iterator[Ruling]:
    """Leave a suspect unpatched. If the next place to change is no worse for it, it is no fault."""

    def trial(free: Collection[Match]) -> Errors:
        return trials.replay(found, trials.spec("with some suspects left unpatched"), free=free)

    testable = [match for match in found.faults if may_be_deliberate(match, found)]
    harmless = (
        _harmless(found.errors, found.faults, testable, found.noise, trial) if testable else []
    )
    # In a loop, what holds for most of a module's calls holds for the rest.
    tried, passed = (Counter(m.tap._replace(call=0) for m in each) for each in (testable, harmless))
    most = {tap for tap in tried if 2 * passed[tap] > tried[tap]}
    cleared = [m for m in testable if m in harmless or m.tap._replace(call=0) in most]
    if cleared := cleared and _with_a_witness(cleared, found, trials):
        yield Rematch("the code after them makes up for these differences", distinct=cleared)


def _with_a_witness(cleared: list[Match], found: Comparison, trials: Trials) -> list[Match]:
    """Without those whose next place would have passed any error of their size."""
    kept = [match for match in cleared if match in found.actual]
    spec = trials.spec("with some suspects scrambled")
    errors = trials.replay(found, spec, patch=_scrambling(found, kept))
    blind = {
        match
        for cluster, closer in _clusters([*found.errors], found.errors, errors, set(kept))
        if closer and not found.noise.suspects(closer, errors[closer])
        for match in cluster
    }
    return [match for match in cleared if match not in blind]


def may_be_deliberate(match: Match, found: Comparison) -> bool:
    """Only a large error, or one in a module with other weights, can be a rewrite."""
    layer = found.modules.cand.by_path[match.tap.module]
    rewritten = found.modules.weights_differ(layer, match.ref_module)
    return match.tap.edge != END and (largest(found.errors[match]) > NOT_ROUNDING or rewritten)


def _harmless(
    base: Errors, suspects: list[Match], testable: list[Match], noise: NoiseFloor, trial: Trial
) -> list[Match]:
    order = list(base)
    freed = trial(set(testable))
    cleared: list[Match] = []
    mixed: list[list[Match]] = []
    for cluster, closer in _clusters(order, base, freed, set(testable)):
        if closer is None:  # nothing depends on them, as far as the outputs could show
            outputs = [match for match in order if match.tap.edge == END]
            if outputs and all(match in freed and freed[match] == base[match] for match in outputs):
                cleared += cluster
            elif len(cluster) > 1 or any(match in suspects for match in outputs):
                mixed.append(cluster)
        elif _unharmed(closer, freed, noise, min(largest(base[match]) for match in cluster)):
            cleared += cluster
        elif len(cluster) > 1:
            mixed.append(cluster)
    for wave in range(MAX_TRIED_ALONE):
        alone = [cluster[wave] for cluster in mixed if wave < len(cluster)]
        if cleared or not alone:
            break
        freed = trial(set(alone))
        for match in alone:
            later = order[order.index(match) + 1 :]
            changed = next((p for p in later if _follows(p, match, base, freed)), None)
            if changed and (
                _unharmed(changed, freed, noise, largest(base[match]))
                or (
                    changed in suspects
                    and largest(freed[changed]) * RELIEVED < largest(base[changed])
                )
            ):
                cleared.append(match)
    return cleared


def _clusters(
    order: list[Match], base: Errors, freed: Errors, tested: set[Match]
) -> list[tuple[list[Match], Match | None]]:
    """Runs of freed suspects, each with the first patched place after it whose value changed."""
    found: list[tuple[list[Match], Match | None]] = []
    cluster: list[Match] = []
    for match in order:
        if match in tested:
            cluster.append(match)
        elif cluster and _follows(match, cluster[-1], base, freed):
            found.append((cluster, match))
            cluster = []
    return [*found, (cluster, None)] if cluster else found


def _follows(match: Match, suspect: Match, base: Errors, freed: Errors) -> bool:
    """Whether a place depends on the suspect, or is the true counterpart of its reference value."""
    claims_it = match.links == suspect.links
    return match in freed and (claims_it or freed[match] != base[match])


def _unharmed(match: Match, errors: Errors, noise: NoiseFloor, cause: float) -> bool:
    faded = largest(errors[match]) * ABSORBED < cause
    return faded and not noise.suspects(match, errors[match])
