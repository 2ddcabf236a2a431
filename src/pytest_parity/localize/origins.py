"""Where the error of a wrong tensor began, which may be before the tensor was first seen."""

from __future__ import annotations

from collections.abc import Sequence, Set
from dataclasses import dataclass
from itertools import pairwise

from ..core.matches import Link, Origin
from ..core.taps import Tap
from ..core.tensors import Array
from ..core.trace import Activation, Trace
from ..weights.layers.module_map import ModuleMap
from .expectations import OpenCall
from .fitting import Fit
from .sampling import Sampler
from .unmatched import Unmatched, signature

# Values of the reference, before a wrong one, against which unmatched tensors are held.
LOOK_BACK = 4


def wrong_input_of(call: OpenCall, fit: Fit) -> tuple[Activation, Activation] | None:
    """What a call was given and what its counterpart was, if those hold different values."""
    wanted = fit.calls[0].main("in") if fit.calls else None
    if wanted is None or call.input_match is None:
        return None
    given = call.input_match.activation
    if signature(given.kept.get()) == signature(wanted.kept.get()):
        return None
    return given, wanted


def is_one_step_in_the_reference(call: OpenCall, fit: Fit) -> bool:
    """As a written-out LSTM or attention is, against `nn.LSTM` or `nn.MultiheadAttention`."""
    return not call.leaf and any(ref_call.leaf for ref_call in fit.calls)


def handed_down(open_calls: Sequence[OpenCall], wanted: Activation) -> Origin | None:
    """The entry to an outer call that already had the wrong input, when the right one was due.

    If an encoder's last norm is left out, that shows only deep in the decoder, at the keys of its
    first cross-attention. The fault lies before the decoder was called.
    """
    given = open_calls[-1].input_match
    for caller, call in pairwise(open_calls):
        if given in call.arg_matches and wanted.index < call.cursor:
            return Origin(Tap(call.layer, call.number, "in", ""), caller.layer)
    return None


@dataclass(frozen=True)
class Backtracker:
    """Looks for an error among the candidate's earlier tensors that had no counterpart."""

    trace: Trace
    modules: ModuleMap
    sampler: Sampler
    unmatched: Unmatched
    unfed: Set[Tap]  # the results of layers whose input had no counterpart

    def earlier_origin(self, cand: Array, link: Link, origin: Origin) -> Origin | None:
        """None if nothing shows that the error of `cand` began before its `origin`."""
        tap, index = origin.tap, link.activation.index
        if tap.edge == "out" and self.modules.cand.by_path[tap.module].weights:
            return None  # a layer with weights answers for its own result
        just_before = self.trace.activations[max(0, index - LOOK_BACK) : index]
        earlier = self.unmatched.first_with_error(link, cand, just_before)

        suspect = (earlier or origin).tap
        if suspect in self.unfed:
            # That layer only passed on what it was given, as a ReLU does after a wrong batch norm
            # that the reference has folded away.
            return self.unmatched.first_near(self._passed_over(index)) or earlier
        if suspect.edge == "in":
            # A layer before may have made it, such as a ReLU that runs before a sum, not after.
            free = [ref for ref in self._passed_over(index) if ref not in self.sampler.taken]
            return self.unmatched.first_near(free) or earlier
        return earlier

    def _passed_over(self, index: int) -> Sequence[Activation]:
        """The reference's last few activations between the latest match and this one."""
        latest_match = min(self.sampler.cursor, index)
        return self.trace.activations[max(latest_match, index - 2 * LOOK_BACK) : index]
