"""What the two sides' unpaired operations show by themselves, where no trial has found a repair."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from ..backends.programs import ListedOp
from ..core.modules import Inventory, ancestors
from .calls import shape_of
from .diff import Diff, PairedSteps, does_arithmetic
from .fault import Fault, Guess, Idea
from .site import Site
from .words import at, first_few

MAX_NAMED = 4


def steps_in_words(steps: list[ListedOp]) -> str:
    """As "abs, add, div by 2"."""
    return first_few([_step_in_words(step) for step in steps], MAX_NAMED)


def _step_in_words(step: ListedOp) -> str:
    numbers = [value for value in step.literals.values() if type(value) in (int, float)]
    if numbers and step.name in ("mul", "div"):
        return f"{step.name} by {numbers[0]:.6g}"
    return step.name


def first_steps(diff: Diff) -> list[str]:
    """For an unknown cause."""
    if diff.shares_nothing:
        return ["the two sides share no inner value here, so the lines show only where each begins"]
    if not diff.has_both_sides:
        return []
    notes = []
    for side in (diff.ref, diff.cand):
        on_the_data = side.at(index for index in side.suspects if index in side.data)
        steps = list(filter(does_arithmetic, on_the_data))
        if steps:
            words = steps_in_words(steps)
            notes.append(f"after the last values that agree, the {side.label} has {words}")
    return notes


def resizes_in_words(fault: Fault) -> list[str]:
    """For an unknown cause: a resize has many conventions, so it is the first call to check."""
    notes = []
    for op in fault.calls_named("interpolate")[-MAX_NAMED:]:
        sizes = f"from {shape_of(op.inputs[0])[2:]} to {shape_of(op)[2:]}"
        remedy = "compare its arguments with the reference's"
        notes.append(f"the value comes through {op.name}{at(op)}, {sizes}; {remedy}")
    return notes


def own_table(fault: Fault) -> Iterator[Idea]:
    """The values first part where a buffer is read that the reference has no equal of."""
    diff, site = fault.diff, fault.site
    if diff is None or site is None or not diff.has_both_sides:
        return
    buffers = {w.name for w in site.modules.cand.weights if w.buffer and not w.is_constant}
    unmatched = buffers - site.modules.equals.keys()
    # A table that is only laid out in another way is a suspect too, once a later layer reads it
    # with wrong values. So it must feed the very first step that differs.
    for step in diff.cand.at(_unpaired_sources(diff.cand, diff.cand.first[:1])):
        if step.weight in unmatched:
            message = f"the values first part where {step.weight} is read"
            yield Guess("buffer-differs", f"{message}; check how that is computed")


def _unpaired_sources(side: PairedSteps, ends: list[int]) -> list[int]:
    """All that leads to these steps without passing through a value that the other side has."""
    reached = set(ends)
    for index in reversed(range(len(side.steps))):
        if index in reached:
            reached.update(side.steps[index].inputs - side.partners.keys())
    return sorted(reached)


def unread_weights(site: Site, diff: Diff) -> list[str]:
    """The parameters that one side reads on its way to the wrong tensor, and the other does not."""
    if not diff.has_both_sides:
        return []
    of_ref = _unpaired_weights(diff.ref, site.modules.ref)
    of_cand = _unpaired_weights(diff.cand, site.modules.cand)
    # If one side reads a layer's weight without calling the layer, the other may well do so too.
    in_called = [name for name in of_ref if site.trace.calls[_holder(name, site.modules.ref)]]
    notes = [*_unread_by_candidate(site, in_called, of_cand)]
    in_called = [name for name in of_cand if site.calls[_holder(name, site.modules.cand)]]
    return [*notes, *_unread_by_reference(site, in_called)]


def _holder(weight: str, model: Inventory) -> str:
    return next(layer.path for layer in model.layers if weight in (w.name for w in layer.weights))


def _unread_by_candidate(site: Site, of_ref: list[str], of_cand: list[str]) -> Iterator[str]:
    for name in of_ref:
        copies = [copy for copy, sources in site.modules.equals.items() if name in sources]
        if len(copies) == 1:
            how = _how_unread(copies[0], site.modules.cand, lambda path: site.calls[path] > 0)
            if how:
                yield f"the candidate {how}, and the reference reads its {name} here"
        # If the candidate reads one of its own here, that may be this one with other values.
        # One that shows no weights at all, as a wrapped runtime, may well have it.
        elif not copies and not of_cand and _has_none_of_its_size(site, name):
            yield f"the reference reads {name} here, and the candidate has no such weight"


def _has_none_of_its_size(site: Site, name: str) -> bool:
    """One with no equal there may be it, with other values or among others in a stack."""
    size = next(weight.size for weight in site.modules.ref.weights if weight.name == name)
    weights = site.modules.cand.weights
    unmatched = (weight for weight in weights if weight.name not in site.modules.equals)
    return bool(weights) and all(weight.size % size for weight in unmatched)


def _unread_by_reference(site: Site, of_cand: list[str]) -> Iterator[str]:
    for name in of_cand:
        sources = list(site.modules.equals.get(name, ()))
        if len(sources) == 1:
            how = _how_unread(sources[0], site.modules.ref, lambda p: bool(site.trace.calls[p]))
            if how:
                yield f"the reference {how}, and the candidate reads its {name} here"


def _how_unread(name: str, model: Inventory, was_called: Callable[[str], bool]) -> str | None:
    """Nothing, for a weight of a layer that ran elsewhere."""
    holder = _holder(name, model)
    if not was_called(holder):
        return f"never calls the layer that holds {name}"
    # A layer with others inside it may run and yet leave a bare parameter of its own unread.
    inside = (path for path in model.by_path if path != holder)
    if any(holder in ancestors(path) for path in inside):
        return f"does not read {name}"
    return None


def _unpaired_weights(side: PairedSteps, model: Inventory) -> list[str]:
    """A layer's first weight stands for its others."""
    read = {step.weight for step in side.at(side.suspects)}
    names = []
    for layer in model.layers:
        names += [w.name for w in layer.weights if w.name in read and not w.buffer][:1]
    return names
