"""The rules that judge a comparison, in the order in which they are asked."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

from ...backends.protocol import Capability
from ..comparison import Comparison, Ruling
from ..trials import Trials
from . import absorption, equivalent, inherited, jump, layout, noise, rounding, settings

PATCH, NONE = Capability.PATCH, Capability.NONE


class Rule(NamedTuple):
    judge: Callable[[Comparison, Trials], Iterable[Ruling]]
    needs: Capability = PATCH  # it is asked only where the trials can do this
    unless: Capability = NONE  # it stands in for rules that need this
    clears: bool = True  # it may clear a suspect, which no layer of a quantised model should be

    def applies(self, trials: Trials) -> bool:
        if self.needs not in trials.can or self.unless & trials.can:
            return False
        return not (self.clears and trials.candidate.quantised)


RULES = (
    Rule(noise.padding, NONE, clears=False),
    Rule(equivalent.unfelt),
    Rule(noise.local_noise, clears=False),
    Rule(noise.padding, NONE, clears=False),
    Rule(equivalent.same_mask),
    Rule(absorption.absorbed),
    Rule(equivalent.harmful_patch),
    Rule(inherited.made_by_a_patch),
    Rule(layout.transposed_axes),
    Rule(rounding.gone_in_float64),
    Rule(inherited.past_a_patch),
    Rule(layout.channel_order),
    Rule(rounding.in_half_precision),
    Rule(settings.other_epsilon),
    Rule(jump.built_up_noise, NONE, unless=PATCH, clears=False),
    Rule(jump.first_jump, NONE, unless=PATCH),
    Rule(settings.given_tolerance, NONE),
)
