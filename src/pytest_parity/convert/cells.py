"""A recurrent layer as two dense ones, for a model whose counterpart is written out as a cell."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..backends.layout import Unit, WeightSlot
from ..core.modules import join
from ..core.terms import Term, concatenate

GATES = {"lstm": 4, "gru": 3, "rnn": 1}
_OF_A_GRU = ("reset", "update", "new")
_HALVES = {"input": ("kernel", "bias"), "state": ("recurrent", "recurrent_bias")}


def is_written_out(unit: Unit, others: Sequence[Unit]) -> bool:
    """Whether it is recurrent, and the other model has no layer of its kind."""
    is_plain = unit.kind in GATES and "projection" not in unit.slots
    return is_plain and all(other.kind != unit.kind for other in others)


def as_dense(unit: Unit, share_biases: bool) -> Iterator[Unit]:
    """One for the input and one for the state, each with the rows of all the gates.

    With `share_biases` each has the sum of the two, for a cell that adds a bias only once.
    """
    for half, (kernel, bias) in _HALVES.items():
        slots = {"kernel": _all_gates(unit, kernel), "bias": _all_gates(unit, bias)}
        if share_biases:
            slots["bias"] = _summed_biases(unit, bias)
        filled = {role: slot for role, slot in slots.items() if slot}
        yield replace(unit, kind="dense", slots=filled, part=join(unit.part, half))


def has_one_bias(unit: Unit, others: Sequence[Unit]) -> bool:
    """Whether the other model has a layer with no bias that could be some of this one's gates."""
    for kernel, _ in _HALVES.values():
        slot = _all_gates(unit, kernel)
        rows, width = slot.shape if slot else (0, 0)
        shapes = (rows, width), (rows // GATES[unit.kind], width)
        if any(other.main.shape in shapes and "bias" not in other.slots for other in others):
            return True
    return False


def _all_gates(unit: Unit, role: str) -> WeightSlot | None:
    if unit.kind != "gru":
        return unit.slots.get(role)
    gates = [unit.slots.get(f"{role}.{gate}") for gate in _OF_A_GRU]
    first = gates[0]
    return first and replace(first, term=concatenate([gate.term for gate in gates if gate]))


def _summed_biases(unit: Unit, own_role: str) -> WeightSlot | None:
    first, second = _all_gates(unit, "bias"), _all_gates(unit, "recurrent_bias")
    if first is None or second is None:
        return first
    own = first if own_role == "bias" else second
    total: Term = first.term + second.term
    if unit.kind == "gru":  # in the new gate, the second bias is multiplied by the reset gate
        start = 2 * len(total) // 3
        total = concatenate([total[:start], own.term[start:]])
    return replace(own, term=total.named("sum biases"))
