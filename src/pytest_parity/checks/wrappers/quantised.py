"""The exact verdict on a quantised port, and apart from it what the quantisation costs.

While the check runs, the reference holds the candidate's dequantised weights. Only a value that was
shown to be a rounding of the reference's own is handed over, so a wrong weight stays a difference.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial

from ...backends.interrupts import undoing
from ...backends.protocol import Capability, Model
from ...core.store import Kept, Store
from ...core.tensors import HALF, Tensor
from ...limits.precision import plan_rounding, take_inventory
from ...phrases import count, listed
from ...results import Check, Finding
from ...sides.recorded import is_recorded
from ...sides.side import Side
from ...verdict.gaps import Gap
from ...verdict.kinds import GapKind
from ...weights.quantised_rows import Quantised, Roundings
from ..compare import Criteria
from .costs import Costs
from .unrounded import CannotUnround, in_floats, kinds_in_words
from .wrapped import Wrapped

# Of the memory budget, for the reference's own weights meanwhile. The rest wait on disk.
ORIGINALS_SHARE = 1 / 8
NOT_GIVEN = "the reference cannot be given the dequantised weights"
NOT_EXACT = "the logic was not judged apart from the rounding"


@contextmanager
def dequantised(reference: Side, candidate: Side, criteria: Criteria) -> Iterator[Wrapped]:
    """The two sides on the same weights. Those with no quantised candidate stay as they are."""
    if not _may_be_quantised(candidate):
        yield Wrapped((reference, candidate))
        return
    rounds_activations = bool(candidate.models[0].layers()[0].settings.get("rounds_activations"))
    with ExitStack() as stack:
        notes: tuple[str, ...] = ()
        wrapped = None
        if rounds_activations and not reference.quantised:
            try:
                wrapped = stack.enter_context(in_floats(reference, candidate, criteria))
            except CannotUnround as obstacle:
                notes = () if criteria.tolerance.given else (f"{NOT_EXACT}: {obstacle}",)
        if wrapped is None:
            wrapped = stack.enter_context(
                _by_weights(reference, candidate, criteria, rounds_activations)
            )
        with_account = wrapped.with_account
        yield replace(wrapped, with_account=lambda check: _with_notes(notes, with_account(check)))


@contextmanager
def _by_weights(
    reference: Side, candidate: Side, criteria: Criteria, is_inexact: bool
) -> Iterator[Wrapped]:
    """`is_inexact` says that the candidate rounds its activations, so it stays another model."""
    judged_as_it_is = is_inexact or criteria.tolerance.given is not None
    if reference.quantised:
        ref, cand = (replace(side, dequantised=not is_inexact) for side in (reference, candidate))
        yield Wrapped((ref, cand))
    elif obstacle := _obstacle(reference):
        is_at_a_loss = candidate.quantised and not judged_as_it_is
        notes = (f"{NOT_GIVEN}: {obstacle}",) if is_at_a_loss else ()
        yield Wrapped((reference, candidate), partial(_with_notes, notes))
    elif judged_as_it_is:
        account = partial(_account_as_it_is, reference, candidate, criteria)
        yield Wrapped((reference, candidate), account)
    else:
        with _on_equal_weights(reference, candidate, criteria) as exact:
            yield exact


def _may_be_quantised(candidate: Side) -> bool:
    """Or its runtime has shortcuts, whose cost is told likewise."""
    if len(candidate.models) != 1 or is_recorded(candidate):
        return False
    return candidate.quantised or bool(candidate.models[0].backend.defaults)


def _with_notes(notes: tuple[str, ...], check: Check) -> Check:
    return replace(check, notes=(*check.notes, *notes))


@contextmanager
def _on_equal_weights(reference: Side, candidate: Side, criteria: Criteria) -> Iterator[Wrapped]:
    model, port = reference.models[0], candidate.models[0]
    with (
        _handed_over(reference, candidate, criteria) as (quantised, costs),
        ExitStack() as checking,
    ):
        checking.enter_context(_in_the_same_16_bits(model, port))
        checking.enter_context(port.widened())

        def with_account(check: Check) -> Check:
            checking.close()  # the costs are those of the port as it runs
            is_sound = check.ok and _all_vouched(quantised)
            notes = costs.notes(quantised, False) if is_sound else []
            return _with_account(check, quantised, notes, as_it_is=False)

        exact = replace(candidate.refreshed(), dequantised=True)
        yield Wrapped((reference.refreshed(), exact), with_account)


def _account_as_it_is(reference: Side, candidate: Side, criteria: Criteria, check: Check) -> Check:
    with _handed_over(reference, candidate, criteria) as (quantised, costs):
        notes = costs.notes(quantised, True) if _all_vouched(quantised) else []
    return _with_account(check, quantised, notes, as_it_is=True)


@contextmanager
def _handed_over(
    reference: Side, candidate: Side, criteria: Criteria
) -> Iterator[tuple[list[Quantised], Costs]]:
    model = reference.models[0]
    with (
        model.widened(),
        closing(Costs(reference.refreshed(), candidate, criteria)) as costs,
        _holding_roundings(model, candidate.models[0]) as quantised,
    ):
        yield quantised, costs


def _all_vouched(quantised: list[Quantised]) -> bool:
    return all(weight.vouched.all() for weight in quantised)


def _obstacle(reference: Side) -> str | None:
    if is_recorded(reference):
        return "it is recorded, so use --parity-live"
    if len(reference.models) != 1 or Capability.WEIGHTS not in reference.can:
        return "it is not one model whose weights can be written"
    with reference.models[0].widened():
        narrow = reference.models[0].precision() in HALF
    return "it keeps 16 bits, so load it in float32" if narrow else None


@contextmanager
def _holding_roundings(reference: Model, candidate: Model) -> Iterator[list[Quantised]]:
    with undoing() as undo:
        store = undo.enter_context(closing(Store(ORIGINALS_SHARE)))

        def restore(name: str, kept: Kept, dtype: str) -> None:
            reference.write(name, Tensor(kept.get(), dtype))

        roundings = Roundings(reference, candidate)
        if roundings.quantised:
            for name, original, rounded in roundings:
                undo.callback(restore, name, store.keep(original.data), original.dtype)
                reference.write(name, rounded)
        yield roundings.quantised


def _in_the_same_16_bits(reference: Model, candidate: Model) -> AbstractContextManager[None]:
    """The weights that were not quantised, such as a norm's, may have been cast."""
    dtypes = (w.dtype for layer in candidate.layers() for w in layer.weights)
    if (dtype := next((each for each in dtypes if each in HALF), None)) is None:
        return nullcontext()
    plan = plan_rounding(*(take_inventory(model, dtype) for model in (reference, candidate)))
    return reference.rounded(plan.shared, dtype)


def _with_account(
    check: Check, quantised: list[Quantised], costs: list[str], as_it_is: bool
) -> Check:
    if wrong := [weight for weight in quantised if not weight.vouched.all()]:
        return _with_wrong_weights(check, wrong, as_it_is)
    if not quantised:
        return replace(check, quantisation=tuple(costs))
    weights = count(len(quantised), "weight")
    kinds = kinds_in_words([weight.kind for weight in quantised])
    account = f"each of {weights} ({kinds}) is a rounding of the reference's"
    if not as_it_is:
        account += ", which was given those values to judge the logic alone"
        if loose := [weight for weight in quantised if not weight.exact]:
            gap = Gap(GapKind.ROUNDING, facts=(count(len(loose), "weight"),))
            check = replace(check, _unjudged=(gap, *check._unjudged))
    return replace(check, quantisation=(account, *costs))


def _with_wrong_weights(check: Check, wrong: list[Quantised], as_it_is: bool) -> Check:
    if as_it_is:  # the user's tolerance decides
        gap = Gap(GapKind.NO_ROUNDING, facts=(listed([each.weight.name for each in wrong]),))
        return replace(check, _unjudged=(gap, *check._unjudged))
    # The search has found them again, if its input reached them.
    layers = {weight.layer.path for weight in wrong}
    others = [finding for finding in check.findings if finding.candidate not in layers]
    return replace(check, findings=(*map(_finding, wrong), *others))


def _finding(wrong: Quantised) -> Finding:
    rows, unvouched = len(wrong.vouched), int((~wrong.vouched).sum())
    if wrong.holders and not wrong.exact and unvouched == rows:
        why = f"it is near the reference's, but rounding that to {wrong.kind} gives other values"
    elif wrong.holders:
        why = f"{unvouched:,} of its {rows:,} rows are no rounding of the reference's"
    elif wrong.source:
        why = f"it is further from the reference's than rounding to {wrong.kind} would take it"
    else:
        why = f"this {wrong.kind} weight is near none of the reference's"
    message = f"{why}; convert it again from this reference"
    confirmed = wrong.source is not None
    return Finding(wrong.source, wrong.weight.name, "weight-differs", confirmed, message)
