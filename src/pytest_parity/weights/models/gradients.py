"""Which gradient of the reference belongs with which of the candidate."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from ...core.tensors import Array, Tensor
from ...core.terms import Term
from ..formulas.combined import FOLD
from .links import DIRECTION, GAIN, WeightLink
from .weight_map import WeightMap

_RULED_OUT = "rules= leaves them out"


@dataclass(frozen=True)
class GradientEntry:
    """A parameter that has a gradient on one side at least."""

    path: str
    sources: tuple[str, ...]  # the reference's parameters
    candidate: str | None
    in_reference: bool
    in_candidate: bool
    obstacle: str = ""  # why the two gradients cannot be compared

    @property
    def reference(self) -> str | None:
        return self.sources[0] if self.sources else None

    @property
    def names(self) -> tuple[str, ...]:
        return (self.path, *self.sources)

    @property
    def is_paired(self) -> bool:
        return bool(self.sources and self.candidate)


class GradientMap:
    """A tied parameter has one gradient, under its first name."""

    def __init__(self, weights: WeightMap) -> None:
        self.weights = weights
        self.links: dict[str, WeightLink] = {}
        for name in weights:
            self.links.setdefault(weights.links[name].target.first_name, weights.links[name])

    def entries(self, ref: list[str], cand: list[str]) -> list[GradientEntry]:
        """In the reference's backward order, given each side's names in its own."""
        rank = {name: index for index, name in enumerate(ref)}
        in_candidate = set(cand)
        ranked = []
        paired: set[str] = set()
        position = -1  # one that the reference lacks stays behind the one before it
        for name in dict.fromkeys([*cand, *self.links]):
            entry = self._of_candidate(name, rank, name in in_candidate)
            paired.update(entry.sources)
            ranks = [rank[source] for source in entry.sources if source in rank]
            position = min(ranks, default=position)
            if entry.in_reference or entry.in_candidate:
                ranked.append((position, entry))
        ranked += [
            (rank[name], self._of_reference_alone(name)) for name in ref if name not in paired
        ]
        ranked.sort(key=lambda item: item[0])
        return [entry for _, entry in ranked]

    def _of_candidate(self, name: str, ref: Collection[str], in_candidate: bool) -> GradientEntry:
        link = self.links.get(name)
        sources = tuple(weight.first_name for weight in link.sources) if link else ()
        in_reference = any(source in ref for source in sources)
        if link and in_reference and in_candidate:
            obstacle = _obstacle(link)
        else:
            obstacle = _RULED_OUT if name in self.weights.ruling.kept else ""
        return GradientEntry(name, sources, name, in_reference, in_candidate, obstacle)

    def _of_reference_alone(self, name: str) -> GradientEntry:
        path = f"{name} (reference)" if name in self.weights.target.weights else name
        obstacle = _RULED_OUT if name in self.weights.ruling.dropped else ""
        return GradientEntry(
            path, (name,), None, in_reference=True, in_candidate=False, obstacle=obstacle
        )

    def carry(
        self, gradients: dict[str, Tensor], entries: list[GradientEntry]
    ) -> dict[str, Tensor]:
        """The reference's gradients by path, in the candidate's layouts."""
        weights = self.weights.source.weights
        reached = {name for name, weight in weights.items() if weight.first_name in gradients}

        def read(name: str) -> Array:
            if name in reached:
                return gradients[weights[name].first_name].values()
            # A frozen block of a fused weight. The narrowest float leaves the others' dtype alone.
            return np.zeros(weights[name].shape, np.float16)

        carried = {}
        for entry in entries:
            given = [gradients[source] for source in entry.sources if source in gradients]
            if not given or entry.obstacle:
                continue
            link = self.links.get(entry.candidate or "")
            if link is None:
                carried[entry.path] = given[0]
            else:
                values = _gradient_term(link.term, reached).values(read)
                carried[entry.path] = Tensor.of(np.array(values, order="C"), given[0].dtype)
        return carried

    def is_frozen(self, entry: GradientEntry) -> bool:
        """Whether the side that lacks the gradient does not train the parameter."""
        if entry.in_reference:
            return not self.weights.target.weights[entry.path].trainable
        return not any(self.weights.source.weights[name].trainable for name in entry.sources)

    def without_gradient(self, entries: list[GradientEntry]) -> list[str]:
        with_gradient = {entry.candidate for entry in entries}
        return [
            weight.name
            for weight in self.weights.target.weights.values()
            if not (weight.buffer or weight.tied_to or weight.name in with_gradient)
        ]

    def tie(self, name: str) -> str | None:
        """In words, if a parameter of the candidate is tied on one side only."""
        link = self.links.get(name)
        if link is None:
            return None
        for other in self.weights.links.values():
            tied_in_reference = _storages(link) == _storages(other)
            tied_in_candidate = link.target.first_name == other.target.first_name
            if tied_in_reference != tied_in_candidate and link.sources != other.sources:
                side = "reference" if tied_in_reference else "candidate"
                return f"it is tied to {other.target.name} in the {side} only"
        return None


def _gradient_term(term: Term, reached: Collection[str]) -> Term:
    """Makes the candidate's gradient from the reference's, as `term` makes its weight.

    A gradient is rearranged as its weight is. But two biases that are summed each have the gradient
    of their sum, whichever side keeps the two.
    """

    def of_a_bias(step: Term) -> Term | None:
        if step.op == "zeros_like":
            return step.args[0]
        if step.op == "ufunc" and step.how == "add":
            recurrent_bias, bias = step.args
            return bias if bias.sources[0] in reached else recurrent_bias
        return None

    return term.rewritten(of_a_bias)


def _storages(link: WeightLink) -> set[str]:
    return {weight.first_name for weight in link.sources}


def _obstacle(link: WeightLink) -> str:
    if link.term.op == "call":
        return "a rule's function makes them"
    return "one side has weight norm" if link.operations & {FOLD, DIRECTION, GAIN} else ""
