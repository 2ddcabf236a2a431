"""`missing-op` and `extra-op`: the candidate goes on with another tensor than the reference does.

That tensor is right in itself, so it is one of the reference's: the input of a layer that is left
out, say, or a residual that is taken after the norm and not before it.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..backends.programs import Op
from ..core.matches import Link
from ..core.modules import ancestors
from ..core.taps import END
from ..core.trace import Activation
from ..verdict.causes import Cause
from ..weights.layers.module_map import ModuleMap
from .calls import segment_inputs
from .fault import Fault, Guess, Idea, Repair, confirm
from .operations import EXTRA, MAX_INPUTS, MISSING
from .site import Site
from .unloaded import unloaded_stand_in
from .words import place_of


@dataclass(frozen=True)
class WrongTensor:
    """Two of the reference's tensors: the one that the candidate takes, and the one it should."""

    site: Site
    taken: Activation
    wanted: Activation

    @cached_property
    def skipped(self) -> str | None:
        """The reference's layer that turns the one into the other."""
        result = _as_a_result(self.site, self.wanted)
        call = self.site.call_that_returned(result)
        if call is not None and call.main("in") is self.taken:
            return result.tap.module
        return None

    @property
    def belongs_in(self) -> str | None:
        """The candidate's copy of the skipped layer or, if that never ran, the block around it."""
        if not self.skipped:
            return None
        modules = self.site.modules
        skipped = [weight.name for weight in modules.held.get(self.skipped, ())]
        return where_it_belongs(skipped, modules, lambda path: self.site.calls[path] > 0)

    @property
    def are_siblings(self) -> bool:
        """Whether both are results of layers of one type, such as a cosine and a sine."""
        taken, wanted = self.taken.tap, self.wanted.tap
        if taken.edge != "out" or wanted.edge != "out":
            return False
        layers = self.site.modules.ref.by_path
        return layers[taken.module].type == layers[wanted.module].type and self.skipped is None

    def account(self) -> tuple[Cause, str]:
        if self.skipped is not None:
            kind = self.site.modules.ref.by_path[self.skipped].type
            name = self.skipped or "last step"
            return MISSING, f"the candidate leaves out the reference's {name}, a {kind}"
        cause = MISSING if self.taken.index < self.wanted.index else EXTRA
        taken, wanted = place_of(self.taken), place_of(self.wanted)
        if taken == wanted:  # a layer that is called several times, or has several results
            taken, wanted = str(self.taken.tap), str(self.wanted.tap)
        return cause, f"the candidate uses {taken}; the reference, {wanted}"


def where_it_belongs(
    skipped: Collection[str], modules: ModuleMap, ran: Callable[[str], bool]
) -> str | None:
    """Of the modules that hold a copy of these weights, the innermost that ran."""
    copies = modules.copies_of(skipped)
    holders = {
        layer.path for layer in modules.cand.layers for w in layer.weights if w.name in copies
    }
    if len(holders) != 1:
        return None
    return next(filter(ran, ancestors(holders.pop())), None)


def _as_a_result(site: Site, activation: Activation) -> Activation:
    """A compared output is kept apart from the result of a layer that it is."""
    if activation.tap.edge == END:
        for earlier in site.earlier(activation.size):
            same_shape = earlier.shape == activation.shape
            if same_shape and np.array_equal(earlier.kept.get(), activation.kept.get()):
                return earlier
    return activation


def skipped_layer(fault: Fault) -> Iterator[Idea]:
    site, program = fault.site, fault.program
    if site is None:
        return
    yield from _as_the_result(fault, site)
    if program:
        for op in segment_inputs(program)[:MAX_INPUTS]:
            if link := site.identify(program.value(op)):
                yield from _as_an_input(fault, site, op, link)
    if site.match.wrong_input:
        wrong = WrongTensor(site, *site.match.wrong_input)
        yield _only_unloaded(fault, wrong) or Guess(*wrong.account())


def _as_the_result(fault: Fault, site: Site) -> Iterator[Idea]:
    """The wrong value is the very input of the reference's layer that makes the right one."""
    # A layer with the wrong weights may do nothing, as a fresh BatchNorm does, and still be there.
    if site.owner and site.is_layer_result and site.layer.weights:
        return
    link = site.identify(fault.actual)
    if link is None:
        return
    wrong = WrongTensor(site, link.activation, site.activation)
    if wrong.skipped is not None:
        # The reference's own run is the trial: this very input gave the right value there.
        yield _only_unloaded(fault, wrong) or Repair(
            None, *wrong.account(), shown=True, belongs_in=wrong.belongs_in
        )


def _as_an_input(fault: Fault, site: Site, op: Op, link: Link) -> Iterator[Idea]:
    """Each other tensor of its shape is tried in the place of this input."""
    taken = link.activation
    for wanted in site.earlier(taken.size):
        if wanted is taken or wanted.shape != taken.shape:
            continue
        values = link.alignment.whole(wanted.kept.get(), op.shape or ())
        if fault.distance(values) <= 1e-3:  # it is only a copy of the right value
            continue
        wrong = WrongTensor(site, taken, wanted)
        repair = Repair({op: values}, *wrong.account(), belongs_in=wrong.belongs_in)
        instead = _likely_instead(fault, wrong)
        yield instead if instead and confirm(fault, repair) else repair


def _likely_instead(fault: Fault, wrong: WrongTensor) -> Guess | None:
    """What to say if the repair works, where that does not prove that a wrong tensor is read."""
    if unloaded := _only_unloaded(fault, wrong):
        return unloaded
    # A layer that is fed or written wrongly can give its sibling's values, yet be the one read.
    return Guess(*wrong.account()) if wrong.are_siblings else None


def _only_unloaded(fault: Fault, wrong: WrongTensor) -> Guess | None:
    return None if wrong.skipped is None else unloaded_stand_in(fault, wrong.skipped)
