"""What one run of the candidate showed against the reference's trace, and what rules say of it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Set
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from ..core.matches import Errors, Link, Match
from ..core.store import Kept
from ..core.taps import END, Tap
from ..core.tensors import Array
from ..core.trace import Activation, Call, PaddingMasks, Trace
from ..limits.noise_floor import NoiseFloor
from ..results import Allowed
from ..sides.runs import RunError
from ..weights.layers.module_map import ModuleMap

Kind = Literal[
    "ok",
    "fault",
    "rounding",  # the same logic, with more rounding
    "inherited",  # from an earlier place
    "half-precision",  # a fault that shows only in the candidate's own 16 bits
    "tolerated",  # a fault, but within the tolerance that the user gave
    "unrelated",  # the two tensors are not one quantity after all
]


@dataclass(frozen=True)
class ComparedOutputs:
    """The models' outputs, and the verdict on them."""

    of_reference: Callable[[Any], dict[str, Any]]  # an output's native tensors, by path
    of_candidate: Callable[[Any], dict[str, Any]]
    masks: dict[str, Array]  # the user's, shaped to broadcast over their outputs
    agree: bool
    errors: dict[str, float]  # relative, of those that are floats
    dtype: str  # the coarsest of the candidate's outputs
    given: Allowed | None  # the user's tolerance

    @property
    def error(self) -> float | None:
        return max(self.errors.values(), default=None)


@dataclass(frozen=True)
class MatchVerdict:
    """A rule's word on one match. It replaces that of an earlier rule."""

    match: Match
    kind: Kind
    why: str
    shown_at: Match | None = None  # for a fault in the order of channels: where that showed
    epsilons: tuple[float, float] | None = None  # of two norms, if they differ: a fault by itself
    # For a fault in half precision: its error and noise there, and the largest angle so held.
    in_half: tuple[float, float, float] | None = None


@dataclass(frozen=True)
class Rematch:
    """A rule's finding that changes which tensors match, so the search starts over with it."""

    why: str
    distinct: Collection[Match] = ()  # these proved to be two different quantities
    straight: Collection[Match] = ()  # the unusual layout of these proved to be a mistake
    masks: PaddingMasks | None = None
    differentiable: bool | None = None
    farthest: float = math.inf  # tensors that are further apart are no counterparts


Ruling = MatchVerdict | Rematch | NoiseFloor


@dataclass(frozen=True)
class Hints:
    """What the matcher is told by the rules of earlier rounds."""

    masks: PaddingMasks
    differentiable: bool | None = None  # of the reference; not known until it is needed
    distinct: Errors = field(default_factory=dict)  # matches that proved to be two quantities
    straight: frozenset[Tap] = frozenset()  # tensors whose unusual layout proved to be a mistake
    farthest: float = math.inf  # the distance of any two tensors that match

    @cached_property
    def refuted(self) -> dict[Tap, set[Activation]]:
        """By where a tensor of the candidate was first seen: the activations that it is not."""
        refuted: dict[Tap, set[Activation]] = {}
        for match in self.distinct:
            activations = refuted.setdefault(match.first_seen, set())
            activations.update(link.activation for link in match.links)
        return refuted


@dataclass(frozen=True)
class Misshapen:
    """The first call that was given its counterpart's input, and gave a result of another size."""

    module: str
    shape: tuple[int, ...]
    counterpart: Call
    after: int  # so many tensors had been matched


@dataclass(frozen=True)
class CallsSeen:
    """What the matcher saw of the candidate's modules."""

    judged_calls: int
    judged: Set[str]  # the modules of which some result was matched
    ran: Set[str]  # not an expert that was only ever given no rows
    unfed: Set[Tap] = frozenset()  # the exits of modules whose input had no counterpart
    stopped_in: str | None = None  # if the candidate raised
    # The integers that the model, and each layer with weights, was given in its first call.
    integers: Mapping[str, tuple[Array, ...]] = field(default_factory=dict)
    misshapen: Misshapen | None = None


@dataclass(frozen=True)
class Comparison:
    """One run's matches with their errors, and the verdicts so far."""

    trace: Trace  # of the reference
    modules: ModuleMap
    hints: Hints
    errors: Errors
    actual: Mapping[Match, Kept]  # the candidate's tensors, where they may be needed as evidence
    calls: Counter[str]  # of the candidate's modules, in the order in which they first ran
    seen: CallsSeen
    raised: RunError | None
    noise: NoiseFloor
    verdicts: Mapping[Match, MatchVerdict] = field(default_factory=dict)

    @property
    def masks(self) -> PaddingMasks:
        return self.hints.masks

    @cached_property
    def faults(self) -> list[Match]:
        return self.judged("fault")

    @property
    def outputs(self) -> list[Match]:
        """The matches between the two models' outputs."""
        return [match for match in self.errors if match.tap.edge == END]

    @property
    def links(self) -> list[Link]:
        """Those of every match."""
        return [link for match in self.errors for link in match.links]

    def judged(self, kind: Kind) -> list[Match]:
        """In the order of execution."""
        return [match for match in self.errors if self.kind(match) == kind]

    def kind(self, match: Match) -> Kind:
        return self.verdicts[match].kind if match in self.verdicts else "ok"

    def ratio(self, match: Match) -> float:
        """How many times its noise the error is."""
        return self.noise.ratio(match, self.errors[match])

    def stands_alone(self, match: Match) -> bool:
        """A single layer that is wrong on the reference's own input, whatever came before it."""
        path = match.tap.module
        if not path or match.tap.edge != "out" or match.origin.tap != match.tap:
            return False
        if match.wrong_input or match.tap in self.seen.unfed:
            return False
        return not any(layer.path.startswith(f"{path}.") for layer in self.modules.cand.layers)

    def has_a_namesake(self, match: Match) -> bool:
        """Whether both sides have this tensor at the same place in the same class of layer."""
        path = match.tap.module
        if not path or match.activation.tap != match.tap:
            return False
        return self.modules.ref.by_path[path].type == self.modules.cand.by_path[path].type

    def is_sure_pair(self, match: Match) -> bool:
        return self.has_a_namesake(match) or self.stands_alone(match)

    def after(self, rulings: Iterable[Ruling]) -> Comparison:
        noise, verdicts = self.noise, dict(self.verdicts)
        for ruling in rulings:
            if isinstance(ruling, MatchVerdict):
                verdicts[ruling.match] = ruling
            elif isinstance(ruling, NoiseFloor):
                noise = ruling
        return replace(self, noise=noise, verdicts=verdicts)

    def hints_after(self, rematch: Rematch) -> Hints:
        """The hints so far, with those of `rematch`."""
        hints = self.hints
        if rematch.differentiable is not None:
            hints = replace(hints, differentiable=rematch.differentiable)
        distinct = {match: self.errors[match] for match in rematch.distinct}
        return replace(
            hints,
            masks={**hints.masks, **(rematch.masks or {})},
            distinct={**hints.distinct, **distinct},
            straight=hints.straight | {match.first_seen for match in rematch.straight},
            farthest=min(hints.farthest, rematch.farthest),
        )
