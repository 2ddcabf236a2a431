"""Sets aside the places whose error came from an earlier one."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ...core.matches import Match, largest
from ...core.tensors import Array
from ...core.thresholds import ABSORBED, CORRECTED_FACTOR
from ...core.trace import Activation
from ..comparison import Comparison, MatchVerdict, Ruling
from ..trials import Trials


def past_a_patch(comparison: Comparison, trials: Trials) -> Iterator[Ruling]:
    """Where tensors cannot be overwritten, a residual carries an error past its patch."""
    wrong_inputs: list[tuple[Activation, Activation]] = []  # each given one, and the right one
    faulty_arguments: dict[tuple[int, ...], Match] = {}  # the latest of each shape
    for match in comparison.faults:
        argument = faulty_arguments.get(match.shape)
        if match.wrong_input in wrong_inputs:
            # As the keys and values of every cross-attention do, if the encoder's norm is missing.
            yield MatchVerdict(
                match, "inherited", "it reads the same wrong input as an earlier place"
            )
        elif wrong_inputs and _adds_a_wrong_input(match, wrong_inputs[-1], comparison):
            # After a residual that is left out, the next block's sum holds the same error.
            yield MatchVerdict(match, "inherited", "it is a sum that holds an earlier wrong input")
        elif argument and _adds_a_faulty_argument(match, argument, comparison):
            yield MatchVerdict(match, "inherited", "its error is that of an earlier input")

        if match.wrong_input and match.wrong_input not in wrong_inputs:
            wrong_inputs.append(match.wrong_input)
        if match.tap.edge == "in" and match in comparison.actual:
            faulty_arguments[match.shape] = match


def made_by_a_patch(comparison: Comparison, trials: Trials) -> Iterator[Ruling]:
    """Where the outputs agree, a fault must show in a run with nothing patched as well.

    A patch may put a right value in a wrong place, as where the sides run in other pieces.
    """
    faults = comparison.faults
    if not (faults and trials.outputs.agree):
        return
    spec = trials.spec("with nothing patched")
    unpatched = trials.replay(comparison, spec, faults, free=comparison.errors)
    for match, errors in unpatched.items():
        if largest(errors) * ABSORBED < largest(comparison.errors[match]):
            yield MatchVerdict(match, "inherited", "it is wrong only after a patch")


def _adds_a_wrong_input(
    match: Match, wrong_input: tuple[Activation, Activation], comparison: Comparison
) -> bool:
    """Whether a tensor's whole error is that of having been given one activation for another."""
    given, wanted = wrong_input
    alignment = match.links[0].alignment
    if match not in comparison.actual or not alignment.covers_candidate:
        return False
    if not match.activation.shape == given.shape == wanted.shape:
        return False
    wrong = alignment.whole(given.kept.get(), match.shape)
    right = alignment.whole(wanted.kept.get(), match.shape)
    return _is_the_whole_error(match, wrong, right, comparison)


def _adds_a_faulty_argument(match: Match, argument: Match, comparison: Comparison) -> bool:
    """The layer got the patch, but its caller may have kept the wrong tensor for a residual sum."""
    if match not in comparison.actual:
        return False
    wrong = comparison.actual[argument].get()
    return _is_the_whole_error(match, wrong, argument.patch(wrong, comparison.masks), comparison)


def _is_the_whole_error(match: Match, wrong: Array, right: Array, comparison: Comparison) -> bool:
    with np.errstate(all="ignore"):
        corrected = comparison.actual[match].get() - (wrong - right)
    errors = match.errors(corrected, comparison.masks)
    return comparison.noise.ratio(match, errors) <= CORRECTED_FACTOR
