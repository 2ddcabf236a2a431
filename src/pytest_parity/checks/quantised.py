"""The exact verdict on a quantised port, and apart from it what the quantisation costs.

While the check runs, the reference holds the candidate's dequantised weights. Only a value that was
shown to be a rounding of the reference's own is handed over, so a wrong weight stays a difference.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace

from ..backends.interrupts import undoing
from ..backends.protocol import Capability, Model
from ..core.store import Kept, Store
from ..core.tensors import HALF, Tensor
from ..limits.precision import plan_rounding, take_inventory
from ..phrases import count, listed
from ..results import Check, Finding
from ..sides.side import Side
from ..verdict.gaps import Gap, GapKind
from ..weights.roundings import Quantised, Roundings
from .compare import Criteria
from .costs import Costs

Sides = tuple[Side, Side]
NOT_GIVEN = "the reference cannot be given the dequantised weights"


def exactly(sides: Sides, criteria: Criteria, check: Callable[..., Check]) -> Check:
    def checks(reference: Side, candidate: Side) -> list[Check]:
        return [check(reference, candidate)]

    return all_exactly(sides, criteria, checks)[0]


def all_exactly(
    sides: Sides, criteria: Criteria, checks: Callable[[Side, Side], list[Check]]
) -> list[Check]:
    """The first check gets what is said of the quantisation."""
    reference, candidate = sides
    if len(candidate.models) != 1 or candidate.can & (Capability.KEEP | Capability.REPLAY):
        return checks(*sides)
    port = candidate.models[0]
    if not (candidate.quantised or port.backend.defaults):
        return checks(*sides)
    # An int8 runtime rounds its activations as well, so it stays another model.
    inexact = port.layers()[0].settings.get("rounds_activations")
    if reference.quantised:
        return checks(*(replace(side, dequantised=not inexact) for side in sides))
    as_it_is = bool(inexact or criteria.tolerance.given)
    if obstacle := _obstacle(reference):
        first, *rest = checks(*sides)
        notes = [f"{NOT_GIVEN}: {obstacle}"] * (candidate.quantised and not as_it_is)
        return [replace(first, notes=(*first.notes, *notes)), *rest]
    done = checks(*sides) if as_it_is else []
    with ExitStack() as stack:
        stack.enter_context(reference.models[0].widened())
        costs = stack.enter_context(closing(Costs(reference.refreshed(), candidate, criteria)))
        quantised = stack.enter_context(_dequantised(reference.models[0], port))
        if not as_it_is:
            with _in_the_same_16_bits(reference.models[0], port), port.widened():
                done = checks(
                    reference.refreshed(), replace(candidate.refreshed(), dequantised=True)
                )
        sound = all(each.vouched.all() for each in quantised) and (as_it_is or done[0].ok)
        notes = costs.notes(quantised, as_it_is) if sound else []
    return [_with_account(done[0], quantised, notes, as_it_is), *done[1:]]


def _obstacle(reference: Side) -> str | None:
    if reference.can & (Capability.KEEP | Capability.REPLAY):
        return "it is recorded, so use --parity-live"
    if len(reference.models) != 1 or Capability.WEIGHTS not in reference.can:
        return "it is not one model whose weights can be written"
    with reference.models[0].widened():
        narrow = reference.models[0].precision() in HALF
    return "it keeps 16 bits, so load it in float32" if narrow else None


@contextmanager
def _dequantised(reference: Model, candidate: Model) -> Iterator[list[Quantised]]:
    with undoing() as undo:
        store = undo.enter_context(closing(Store(1 / 8)))

        def restore(name: str, kept: Kept, dtype: str) -> None:
            reference.write(name, Tensor(kept.get(), dtype))

        roundings = Roundings(reference, candidate)
        for name, original, rounded in roundings if roundings.quantised else ():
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
    wrong = [_finding(each) for each in quantised if not each.vouched.all()]
    if wrong and as_it_is:
        names = listed([str(finding.candidate) for finding in wrong])
        gap = Gap(GapKind.NO_ROUNDING, facts=(names,))
        return replace(check, _unjudged=(gap, *check._unjudged))
    if wrong:  # the search has found them again, if its input reached them
        layers = {each.layer.path for each in quantised if not each.vouched.all()}
        others = (finding for finding in check.findings if finding.candidate not in layers)
        return replace(check, findings=(*wrong, *others))
    kinds = Counter(each.kind for each in quantised).most_common()
    held = ", ".join(f"{number} " * (len(kinds) > 1) + kind for kind, number in kinds)
    said = f"each of {count(len(quantised), 'weight')} ({held}) is a rounding of the reference's"
    said += "" if as_it_is else ", which was given those values to judge the logic alone"
    loose = [each.weight.name for each in quantised if not each.exact]
    if loose and not as_it_is:
        gap = Gap(GapKind.ROUNDING, facts=(count(len(loose), "weight"),))
        check = replace(check, _unjudged=(gap, *check._unjudged))
    return replace(check, quantisation=(said, *costs) if quantised else tuple(costs))


def _finding(each: Quantised) -> Finding:
    lone = int((~each.vouched).sum())
    if each.holders and not each.exact and lone == len(each.vouched):
        message = f"it is near the reference's, but rounding that to {each.kind} gives other values"
    elif each.holders:
        message = f"{lone:,} of its {len(each.vouched):,} rows are no rounding of the reference's"
    elif each.source:
        message = f"it is further from the reference's than rounding to {each.kind} would take it"
    else:
        message = f"this {each.kind} weight is near none of the reference's"
    message += "; convert it again from this reference"
    return Finding(
        each.source, each.weight.name, "weight-differs", each.source is not None, message
    )
