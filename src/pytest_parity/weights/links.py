"""How one weight of the target is made from weights of the source."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import backends
from ..backends.layout import Slot, Unit
from ..core.modules import RECURRENT, Weight
from ..core.tensors import Array, Tensor
from ..errors import UsageError
from .terms import Term, assembled, norm_of
from .transforms import COMBINE, FOLD, SUM, norm_like

Read = Callable[[str], Array]

COPY = ""
# One weight spread over two. Any other way to share it out would serve as well.
FIRST, ZERO, DIRECTION, GAIN = "as the first of two", "zero", "as the direction", "as its norm"
SHARED_OUT = (FIRST, ZERO, DIRECTION, GAIN)
_PLAIN = {
    "reshape": "reshape",
    "transpose": "transpose",
    "index": "slice",
    "concatenate": "join",
    "stack": "stack",
    "norm": "norm",
    "ufunc": "combine",
}
_ADDED_BIASES = ("bias", "bias.reset", "bias.update")


@dataclass(frozen=True)
class Piece:
    """One slot of the target."""

    target: Slot
    sources: tuple[Slot, ...]
    operation: str = COPY

    def values(self, read: Read) -> Array:
        first, *others = (slot.view(read(slot.weight.name)) for slot in self.sources)
        if self.operation in COMBINE:
            return COMBINE[self.operation](others[0], first)
        if self.operation == GAIN:
            return norm_like(self.target.shape, first)
        return np.zeros_like(first) if self.operation == ZERO else first

    def as_term(self) -> Term:
        first, *others = map(view_of, self.sources)
        if self.operation in COMBINE:
            return folded(first, others[0]) if self.operation == FOLD else others[0] + first
        if self.operation == GAIN:
            return norm_of(first, self.target.shape)
        return Term.full(first.shape, 0.0) if self.operation == ZERO else first


@dataclass(frozen=True)
class Link:
    target: Weight
    sources: tuple[Weight, ...]
    evidence: str
    pieces: tuple[Piece, ...] = ()
    function: Callable[..., Any] | None = None
    """A rule's own function, in place of pieces."""
    term: Term | None = None
    """In the place of either: what running the models settled on."""

    @property
    def operations(self) -> set[str]:
        return {piece.operation for piece in self.pieces}

    @property
    def is_whole(self) -> bool:
        filled = sum(int(np.prod(piece.target.shape)) for piece in self.pieces)
        return self.function is not None or filled == np.prod(self.target.shape)

    @property
    def layout(self) -> str:
        """What happens on the way, in words."""
        if self.term is not None:
            return ", ".join(steps_of(self.term))
        if self.function:
            return "by the rule's function"
        piece = self.pieces[0]
        ends = (set(slot.layout.split(", ")) for slot in (piece.sources[0], piece.target))
        return ", ".join(filter(None, [*sorted(set.symmetric_difference(*ends)), piece.operation]))

    def build(self, read: Read) -> Any:
        """The target's values. `read` gives a source's by its name."""
        if self.term is not None:
            return self.term.values(read)
        if self.function:
            return self.function(*(read(source.name).copy() for source in self.sources))
        parts = [piece.values(read) for piece in self.pieces]
        whole = np.empty(self.target.shape, np.result_type(*parts))
        for piece, part in zip(self.pieces, parts):
            piece.target.put(whole, part)
        return whole

    def as_term(self) -> Term:
        """Raises `UsageError` for a rule's function that does more than a term can follow."""
        if self.term is not None:
            return self.term
        try:
            if self.function is None:
                term = assembled({view_of(each.target): each.as_term() for each in self.pieces})
            elif self.sources:
                term = self.function(*(Term.read(each.name, each.shape) for each in self.sources))
            else:
                term = constant(backends.export(self.function()).values())
        except Exception:  # it may be anyone's code
            term = None
        if not isinstance(term, Term) or term.shape != self.target.shape:
            raise UsageError(
                f"the rule for {self.target.name!r} cannot be written into a script; keep its "
                "function to reshaping, transposing, slicing, joining and arithmetic in numpy"
            )
        return term


def view_of(slot: Slot, stored: Term | None = None) -> Term:
    weight: Any = Term.read(slot.weight.name, slot.weight.shape) if stored is None else stored
    view: Any = slot.view(weight)
    if not isinstance(view, Term):
        raise UsageError(f"the layout of {slot.weight.name!r} does more than rearrange its values")
    return view


def folded(direction: Term, gain: Term) -> Term:
    return (direction * (gain / norm_of(direction, gain.shape))).named("fold weight norm")


def constant(values: Array) -> Term | None:
    same = values.size and (values == values.flat[0]).all()
    return Term.full(values.shape, float(values.flat[0])) if same else None


def steps_of(term: Term) -> list[str]:
    """In words: its labels, and what else is done around them."""
    words: list[str] = []

    def visit(step: Term, labelled: bool) -> None:
        for arg in step.args:
            visit(arg, step.op == "label" or labelled)
        if step.op == "label":
            words.append(step.how)
        elif step.op == "full" and not labelled:
            words.append({0: "zeros", 1: "ones"}.get(step.how, "constant"))
        elif step.op in _PLAIN and not labelled:
            words.append(_PLAIN[step.op])

    visit(term, False)
    return [word for word in dict.fromkeys(words) if word != "reshape" or len(set(words)) == 1]


def pieces_of(source: Unit, target: Unit) -> Iterator[Piece]:
    """A slot that the source cannot fill gets no piece."""
    have, want = source.slots, target.slots
    for role, slot in want.items():
        bias = role.removeprefix("recurrent_")
        second = f"recurrent_{bias}"
        # In a GRU's new gate, the second bias is multiplied by the reset gate.
        summable = source.kind in RECURRENT and bias in have and bias in _ADDED_BIASES
        if role == bias and summable and second in have.keys() - want.keys():
            yield Piece(slot, (have[bias], have[second]), SUM)
        elif summable and second in want.keys() - have.keys():
            yield Piece(slot, (have[bias],), FIRST if role == bias else ZERO)
        elif role == "kernel" and "gain" in have.keys() - want.keys():
            yield Piece(slot, (have["kernel"], have["gain"]), FOLD)
        elif role in ("kernel", "gain") and "gain" in want.keys() - have.keys():
            yield Piece(slot, (have["kernel"],), GAIN if role == "gain" else DIRECTION)
        elif role in have and have[role].shape == slot.shape:
            yield Piece(slot, (have[role],))


def links_of(pieces: Iterable[tuple[Piece, str]]) -> dict[str, Link]:
    """Gathers pieces, each with its evidence, into links. Only whole weights get one."""
    gathered = defaultdict(list)
    for piece, evidence in pieces:
        gathered[piece.target.weight].append((piece, evidence))
    links = {}
    for target, found in gathered.items():
        parts = tuple(piece for piece, _ in found)
        sources = dict.fromkeys(slot.weight for piece in parts for slot in piece.sources)
        links[target.name] = Link(target, tuple(sources), found[0][1], parts)
    return {name: link for name, link in links.items() if link.is_whole}


def built(link: Link, read: Read) -> Tensor:
    """What the link makes, in the dtype that it comes out in."""
    name, shape = link.target.name, link.target.shape
    try:
        tensor = backends.export(link.build(read))
    except Exception as error:
        if not link.function:
            raise
        raise UsageError(
            f"rules: the function for {name!r} raised {type(error).__name__}: {error}; "
            "it is given one numpy array for each source"
        ) from error
    if tensor.shape != shape or tensor.data.dtype.kind not in "biufc":
        raise UsageError(
            f"rules: the function for {name!r} returned {tensor.dtype} {tensor.shape}, "
            f"but the weight is {link.target.dtype} {shape}"
        )
    return tensor
