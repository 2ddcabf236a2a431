"""What the two sides' unpaired operations show by themselves, where no trial has found a repair."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from ..backends.programs import Step
from ..core.modules import Inventory, ancestors
from .diff import MOVES, Diff, Side
from .fault import Fault, Guess, Idea
from .fitting import at_frame
from .site import Site

MAX_NAMED = 4


def in_words(steps: list[Step]) -> str:
    """The operations' names, each with its number if it has one."""
    names = []
    for step in steps[:MAX_NAMED]:
        numbers = [
            f"{value:.6g}" for value in step.literals.values() if type(value) in (int, float)
        ]
        names.append(" by ".join([step.name, *numbers[: step.name in ("mul", "div")]]))
    return ", ".join(names) + ", ..." * (len(steps) > MAX_NAMED)


def first_steps(diff: Diff) -> list[str]:
    """For an unknown cause."""
    if diff.shares_nothing:
        return ["the two sides share no inner value here, so the lines show only where each begins"]
    said = []
    for side in (diff.ref, diff.cand) if diff.ref.steps and diff.cand.steps else ():
        steps = [side.steps[index] for index in side.suspects if index in side.data]
        if steps := [step for step in steps if step.name not in (*MOVES, "given")]:
            said.append(f"after the last values that agree, the {side.label} has {in_words(steps)}")
    return said


def another_order(fault: Fault) -> Iterator[Idea]:
    """A step with the same weight is the first of one side's, and comes later in the other's."""
    diff = fault.diff
    for early, late in ((diff.ref, diff.cand), (diff.cand, diff.ref)) if diff else ():
        for first in (early.steps[index] for index in early.first):
            weights = {
                p for i in first.inputs if early.steps[i].weight for p in early.partners.get(i, ())
            }
            for index in (each for each in late.suspects if each not in late.first):
                step, before = (
                    late.steps[index],
                    late.ancestry([index]) & set(late.first) & late.data,
                )
                others = {late.steps[each].name for each in before}
                also = others <= {early.steps[each].name for each in early.suspects}
                if step.name == first.name and weights & set(step.inputs) and others and also:
                    other = late.steps[min(before)]
                    yield Guess(
                        "op-order",
                        f"the {late.label} has its {step.name}{at_frame(step.stack)} after its "
                        f"{other.name}{at_frame(other.stack)}, and the {early.label} has it first",
                    )


def own_table(fault: Fault) -> Iterator[Idea]:
    """The values first part where a buffer is read that the reference has no equal of."""
    diff, site = fault.diff, fault.site
    if diff is None or site is None or not diff.ref.steps:
        return
    buffers = {w.name for w in site.modules.cand.weights if w.buffer and not w.is_constant}
    read = (diff.cand.steps[i] for each in diff.cand.first for i in diff.cand.steps[each].inputs)
    for step in (each for each in read if each.weight in buffers - site.modules.equals.keys()):
        message = f"the values first part where {step.weight} is read; check how that is computed"
        yield Guess("buffer-differs", message)


def unread_weights(site: Site, diff: Diff) -> list[str]:
    """The parameters that one side reads on its way to the wrong tensor, and the other does not."""
    if not (diff.ref.steps and diff.cand.steps):
        return []
    modules, said = site.modules, []
    ref, cand = _unpaired(diff.ref, modules.ref), _unpaired(diff.cand, modules.cand)
    for name in ref:
        own = [each for each, others in modules.equals.items() if name in others]
        if len(own) == 1 and (how := _how_unread(own[0], modules.cand, site.calls.__getitem__)):
            said.append(f"the candidate {how}, and the reference reads its {name} here")
        elif not own and not cand:
            said.append(f"the reference reads {name} here, and the candidate has no such weight")
    for name in cand:
        own = [*modules.equals.get(name, ())]
        if len(own) == 1 and (
            how := _how_unread(own[0], modules.ref, site.trace.calls.__getitem__)
        ):
            said.append(f"the reference {how}, and the candidate reads its {name} here")
    return said


def _how_unread(name: str, model: Inventory, calls: Callable[[str], object]) -> str | None:
    """Nothing, for a weight of a layer that ran elsewhere."""
    path = next(each.path for each in model.layers if any(w.name == name for w in each.weights))
    if not calls(path):
        return f"never calls the layer that holds {name}"
    bare = any(each != path and path in ancestors(each) for each in model.by_path)
    return f"does not read {name}" if bare else None


def _unpaired(side: Side, model: Inventory) -> list[str]:
    """A layer's first weight stands for its others."""
    read = {side.steps[index].weight for index in side.suspects}
    own = (
        [w.name for w in each.weights if w.name in read and not w.buffer] for each in model.layers
    )
    return [names[0] for names in own if names]
