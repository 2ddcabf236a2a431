"""Names the layer to blame for each faulty pair, and groups the calls of a loop."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace

from ..frameworks.protocol import Layer
from .gauge import size
from .pairs import Pair
from .search import Outcome, Search

# No other setting of a norm is a positive number this small.
MAX_EPSILON = 2e-3


@dataclass(frozen=True)
class Fault:
    candidate: str
    reference: str
    pair: Pair  # at the first bad call
    shown_at: Pair  # where the error shows: later than `pair` if that only reorders channels
    owner: str  # the layer whose own code computed the wrong value
    before: str | None = None  # the layer that this code then gives it to
    bad_calls: int = 1
    epsilons: tuple[float, float] | None = None  # if the fault shows only in the settings


def faults_of(search: Search, outcome: Outcome) -> list[Fault]:
    found: dict[str, Fault] = {}
    calls: dict[str, set[int]] = defaultdict(set)
    faint = dict(_other_epsilons(search, outcome)) if outcome.settings_count else {}
    faulty = set(outcome.faults)
    for pair in outcome.survey.errors:
        if pair in faulty or pair in faint:
            fault = blame(pair, outcome.shown_at.get(pair, pair), faint.get(pair))
            found.setdefault(fault.candidate, fault)
            calls[fault.candidate].add(pair.birth.sighting[1])
    return [replace(fault, bad_calls=len(calls[place])) for place, fault in found.items()]


def blame(pair: Pair, shown_at: Pair, epsilons: tuple[float, float] | None = None) -> Fault:
    layer, _, edge, _ = pair.birth.sighting
    owner = pair.birth.enclosing
    before = layer if edge == "in" else None
    # The model as a whole is no place to look, so for its own code name the next layer to run.
    candidate = owner or before or ""
    return Fault(candidate, reference_place(pair), pair, shown_at, owner, before, 1, epsilons)


def reference_place(pair: Pair) -> str:
    """The layer of the reference that made the value, named as `blame` names the candidate's."""
    layer, _, edge, _ = pair.links[0].value.origin
    if edge == "in":
        return pair.links[0].value.enclosing or layer
    own_exit = pair.birth.sighting == pair.sighting and pair.sighting[2] == "out"
    return pair.partner if own_exit and pair.partner is not None and len(pair.links) == 1 else layer


def _other_epsilons(search: Search, outcome: Outcome) -> list[tuple[Pair, tuple[float, float]]]:
    """Norms that agree here only because the variance dwarfs both epsilons."""
    setting = search.setting
    blamed = {pair.sighting[0] for pair in outcome.faults if pair.sighting[2] == "out"}
    found = []
    for pair, errors in outcome.survey.errors.items():
        path, _, edge, _ = pair.born
        origin = pair.links[0].value.origin
        if edge != "out" or origin[2] != "out" or path in blamed or size(errors) > setting.close:
            continue
        ours, theirs = (
            epsilon_of(setting.ref_layers[origin[0]]),
            epsilon_of(setting.cand_layers[path]),
        )
        if ours and theirs and abs(ours / theirs - 1) > 1e-3 and pair.partner == origin[0]:
            found.append((pair, (ours, theirs)))
    return found


def epsilon_of(layer: Layer) -> float | None:
    norm = "norm" in layer.kind or (layer.weights and all(len(w.shape) < 2 for w in layer.weights))
    small = {
        name: value
        for name, value in layer.settings.items()
        if isinstance(value, float) and 0 < value <= MAX_EPSILON
    }
    named = {value for name, value in small.items() if "eps" in name.lower()} or set(small.values())
    return named.pop() if norm and len(named) == 1 else None
