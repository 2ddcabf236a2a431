"""Tells a difference that the candidate makes up for later, such as a folded scale, from a fault.

A suspect is left unanchored. If the next place whose value changes is no worse for it, the two
tensors were different quantities all along.
"""

from __future__ import annotations

from collections.abc import Callable, Collection

from .anchoring import Errors
from .gauge import Gauge, size
from .pairs import Pair
from .trace import END

# Suspects in one row that are each tried alone. Beyond this, the port is wrong throughout.
MAX_TRIED_ALONE = 6
# To be absorbed, an error must fall by this much: a fault that merely fades is still a fault.
ABSORBED = 30
# Or the next place must be as quiet as this many times its noise.
QUIET = 2
# Anchoring made the next place worse if freeing the suspect cuts its error by this much.
RELIEVED = 2

Trial = Callable[[Collection[Pair]], Errors]  # the errors with these pairs left free


def absorbed(
    base: Errors, suspects: list[Pair], testable: list[Pair], gauge: Gauge, trial: Trial
) -> list[Pair]:
    if not testable:
        return []
    order = list(base)
    freed = trial(set(testable))
    cleared: list[Pair] = []
    mixed: list[list[Pair]] = []
    for cluster, closer in _clusters(order, base, freed, set(testable)):
        if closer is None:  # nothing depends on them, as far as the outputs could show
            outputs = [pair for pair in order if pair.sighting[2] == END]
            if outputs and all(pair in freed and freed[pair] == base[pair] for pair in outputs):
                cleared += cluster
            elif len(cluster) > 1 or any(pair in suspects for pair in outputs):
                mixed.append(cluster)
        elif _unharmed(closer, freed, gauge, min(size(base[pair]) for pair in cluster)):
            cleared += cluster
        elif len(cluster) > 1:
            mixed.append(cluster)
    for wave in range(MAX_TRIED_ALONE):
        alone = [cluster[wave] for cluster in mixed if wave < len(cluster)]
        if cleared or not alone:
            break
        freed = trial(set(alone))
        for pair in alone:
            later = order[order.index(pair) + 1 :]
            changed = next((p for p in later if _follows(p, pair, base, freed)), None)
            if changed and (
                _unharmed(changed, freed, gauge, size(base[pair]))
                or (changed in suspects and size(freed[changed]) * RELIEVED < size(base[changed]))
            ):
                cleared.append(pair)
    return cleared


def _clusters(
    order: list[Pair], base: Errors, freed: Errors, tested: set[Pair]
) -> list[tuple[list[Pair], Pair | None]]:
    """Runs of freed suspects, each with the first anchored place after it whose value changed."""
    found: list[tuple[list[Pair], Pair | None]] = []
    cluster: list[Pair] = []
    for pair in order:
        if pair in tested:
            cluster.append(pair)
        elif cluster and _follows(pair, cluster[-1], base, freed):
            found.append((cluster, pair))
            cluster = []
    return [*found, (cluster, None)] if cluster else found


def _follows(pair: Pair, suspect: Pair, base: Errors, freed: Errors) -> bool:
    """Whether a place depends on the suspect, or is the true counterpart of its reference value."""
    claims_it = pair.links == suspect.links
    return pair in freed and (claims_it or freed[pair] != base[pair])


def _unharmed(pair: Pair, errors: Errors, gauge: Gauge, cause: float) -> bool:
    faded = size(errors[pair]) * ABSORBED < cause or gauge.ratio(pair, errors[pair]) <= QUIET
    return faded and not gauge.suspects(pair, errors[pair])
