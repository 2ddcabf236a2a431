"""Which gradient of the reference belongs with which of the candidate."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..core.tensors import Array, Tensor
from .links import COPY, DIRECTION, GAIN, Link
from .mapping import WeightMap
from .transforms import FOLD


@dataclass(frozen=True)
class Entry:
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
        self.links: dict[str, Link] = {}
        for name in weights:
            self.links.setdefault(weights.links[name].target.first_name, weights.links[name])

    def entries(self, ref: list[str], cand: list[str]) -> list[Entry]:
        """In the reference's backward order, given each side's names in its own."""
        rank = {name: float(index) for index, name in enumerate(ref)}
        ruling, reached = self.weights.ruling, set(cand)
        used: set[str] = set()
        ranked, position = [], -1.0
        for name in dict.fromkeys([*cand, *self.links]):
            link = self.links.get(name)
            sources = tuple(each.first_name for each in link.sources) if link else ()
            used.update(sources)
            ranks = [rank[source] for source in sources if source in rank]
            position = min(ranks, default=position)
            obstacle = "rules= leaves them out" if name in ruling.kept else ""
            if link and ranks and name in reached:
                obstacle = _obstacle(link)
            if ranks or name in reached:
                entry = Entry(name, sources, name, bool(ranks), name in reached, obstacle)
                ranked.append((position, entry))
        for name in (name for name in ref if name not in used):
            path = f"{name} (reference)" if name in self.weights.target.weights else name
            obstacle = "rules= leaves them out" if name in ruling.dropped else ""
            ranked.append((rank[name], Entry(path, (name,), None, True, False, obstacle)))
        return [entry for _, entry in sorted(ranked, key=lambda each: each[0])]

    def carry(self, gradients: dict[str, Tensor], entries: list[Entry]) -> dict[str, Tensor]:
        """The reference's gradients by path, in the candidate's layouts."""
        arrays = {name: tensor.values() for name, tensor in gradients.items()}

        def read(name: str) -> Array:
            weight = self.weights.source.weights[name]
            found = arrays.get(weight.first_name)
            return np.zeros(weight.shape, np.float16) if found is None else found

        rearranged: dict[str, Array] | None = None
        carried = {}
        for entry in entries:
            given = [gradients[source] for source in entry.sources if source in gradients]
            if not given or entry.obstacle:
                continue
            link = self.links.get(entry.candidate or "")
            if link is None:
                carried[entry.path] = given[0]
            elif link.operations == {COPY}:  # also where a tie or a frozen part is on one side only
                carried[entry.path] = Tensor.of(link.build(read), given[0].dtype)
            else:
                if rearranged is None:
                    needed = {s for e in entries for s in e.sources if self._is_mixed(e)}
                    rearranged = self.weights.carry_gradients(
                        {name: array for name, array in arrays.items() if name in needed}
                    )
                values = rearranged.get(link.target.name)
                values = link.build(read) if values is None else values
                carried[entry.path] = Tensor.of(values, given[0].dtype)
        return carried

    def _is_mixed(self, entry: Entry) -> bool:
        link = self.links.get(entry.candidate or "")
        return link is not None and link.operations != {COPY}

    def is_frozen(self, entry: Entry) -> bool:
        """Whether the side that lacks the gradient does not train the parameter."""
        if entry.in_reference:
            return not self.weights.target.weights[entry.path].trainable
        return not any(self.weights.source.weights[name].trainable for name in entry.sources)

    def without_gradient(self, entries: list[Entry]) -> list[str]:
        seen = {entry.candidate for entry in entries}
        weights = self.weights.target.weights.values()
        return [w.name for w in weights if not (w.buffer or w.tied_to or w.name in seen)]

    def tie(self, name: str) -> str | None:
        """In words, if a parameter of the candidate is tied on one side only."""
        link = self.links.get(name)
        for other in self.weights.links.values() if link else ():
            assert link is not None
            ref = {w.first_name for w in link.sources} == {w.first_name for w in other.sources}
            cand = link.target.first_name == other.target.first_name
            if ref != cand and link.sources != other.sources:
                side = "reference" if ref else "candidate"
                return f"it is tied to {other.target.name} in the {side} only"
        return None


def _obstacle(link: Link) -> str:
    if link.function:
        return "a rule's function makes them"
    return "one side has weight norm" if link.operations & {FOLD, DIRECTION, GAIN} else ""
