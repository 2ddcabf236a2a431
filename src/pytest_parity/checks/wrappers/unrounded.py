"""The exact verdict on a port that rounds its activations too, such as an int8 graph.

While the check runs, the candidate computes in floats. Each of its quantised weights holds the
values of the reference's that it is a rounding of, so a wrong weight stays a difference. What its
activations would lose to a wrong range is judged apart, in `ranges.py`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from ...backends.protocol import Capability, Model
from ...core.modules import is_matrix
from ...core.taps import Event
from ...core.tensors import Tensor, coarsest
from ...core.thresholds import RELATED
from ...errors import UsageError
from ...phrases import count, listed
from ...results import Check, Finding
from ...sides.recorded import is_recorded
from ...sides.side import Side
from ...verdict.gaps import Gap
from ...verdict.kinds import GapKind
from ...weights.unrounding import Unrounded, WeightSources, weights_of
from ..compare import Criteria
from ..weights import compared_weights
from .clips import Clips, Range, lost_clips
from .constants import constants_of
from .costs import Costs, output_of
from .ranges import RangeVerdict, distance, judge_ranges
from .wrapped import Wrapped

# A mask has zeros and one other value, which are the ends of its range, so rounding keeps both.
EXACT_VALUES = 2
CHANGED_FIRST = "if the quantiser changes weights before it rounds them, give atol="


class CannotUnround(Exception):
    """Says why the candidate has to be judged as it is."""


@dataclass
class _Account:
    """What was found on the way to the floats."""

    kinds: dict[str, str] = field(default_factory=dict)  # of the weights that are restored
    restored: dict[str, Tensor] = field(default_factory=dict)
    wrong: list[Finding] = field(default_factory=list)
    wrong_layers: set[str] = field(default_factory=set)
    sourceless: list[str] = field(default_factory=list)  # they stay as they were rounded
    clips: Clips = field(default_factory=dict)
    ranges: RangeVerdict = field(default_factory=RangeVerdict)
    distance: float = 0.0  # of the outputs as it runs, from those in floats
    tables_agree: bool = False  # all those weights of which a run may read only a part


@contextmanager
def in_floats(reference: Side, candidate: Side, criteria: Criteria) -> Iterator[Wrapped]:
    """Raises `CannotUnround` on entering. With a given tolerance, the sides stay as they are."""
    port = candidate.models[0]
    as_it_runs = output_of(candidate)
    if as_it_runs is None:  # in floats it might not raise, and would pass
        raise CannotUnround("the candidate raises as it is")
    with ExitStack() as stack:
        account = _enter_with_ranges(reference, candidate, criteria, stack)
        if criteria.tolerance.given:  # that is a limit on the port as it runs
            account.tables_agree = _tables_agree(reference.models[0], port)
            stack.close()
            yield Wrapped(
                (reference, candidate), partial(_as_it_is, account, reference, candidate, criteria)
            )
            return
        if account.ranges.count:  # their layers would part the steps of a norm or an activation
            stack.close()
            stack.enter_context(port.unrounded(account.clips, False))
            _write(port, account.restored)
        exact = replace(candidate.refreshed(), dequantised=True)

        def with_account(check: Check) -> Check:
            account.distance = distance(output_of(exact), as_it_runs, criteria)
            stack.close()  # the costs are those of the port as it runs
            return _exactly(account, reference, candidate, criteria, check)

        yield Wrapped((reference, exact), with_account)


def _enter_with_ranges(
    reference: Side, candidate: Side, criteria: Criteria, stack: ExitStack
) -> _Account:
    port = candidate.models[0]
    try:
        stack.enter_context(port.unrounded({}, True))
    except UsageError as error:
        raise CannotUnround(f"the candidate cannot be run without its rounding: {error}") from None
    if is_recorded(reference):
        raise CannotUnround("a recording lacks the weights that were rounded, so use --parity-live")
    if len(reference.models) != 1 or Capability.WEIGHTS not in reference.can:
        raise CannotUnround("the reference is not one model whose weights can be read")
    kinds, bounds = port.rounding()
    account = _with_weights(reference, port, kinds)
    _write(port, account.restored)
    if bounds:
        ranges = {name: Range(*numbers) for name, numbers in bounds.items()}
        floats = candidate.refreshed()
        account.clips = lost_clips(reference, floats, ranges)
        account.ranges = judge_ranges(floats, ranges, account.clips, criteria)
    return account


def _write(port: Model, weights: dict[str, Tensor]) -> None:
    for name, values in weights.items():
        port.write(name, values)


def _with_weights(reference: Side, port: Model, kinds: dict[str, str]) -> _Account:
    layers = {weight.name: layer.path for layer in port.layers() for weight in layer.weights}
    # What is no layer's weight is a lone number. That is an end of its own range, and so exact.
    held = {name: port.read(name) for name in kinds if name in layers}
    account = _Account()
    for name, result in _unrounded(reference, port, held).items():
        if result.values is not None:
            account.restored[name], account.kinds[name] = result.values, kinds[name]
        elif result.source is not None:
            account.wrong.append(_finding(name, kinds[name], held[name], result))
            account.wrong_layers.add(layers[name])
        elif len(np.union1d(held[name].values(), [0])) > EXACT_VALUES:
            account.sourceless.append(name)
    return account


def _unrounded(reference: Side, port: Model, held: dict[str, Tensor]) -> dict[str, Unrounded]:
    weights = weights_of(reference.models[0], _calls_in(reference))
    sources = WeightSources(weights, reference.precision or "float32")

    def search(name: str) -> Unrounded:
        return sources.unrounded(name, held[name], port.leeway(name))

    results = {name: search(name) for name in held}
    missing = [name for name, result in results.items() if result.values is None]
    if missing:  # the reference's constants cost a run
        sources.add(constants_of(reference, {held[name].size for name in missing}))
    return results | {name: search(name) for name in missing}


def _calls_in(reference: Side) -> list[str]:
    """Its layers as they return, which shows the convolution that each batch norm follows."""
    calls: list[str] = []

    def note(event: Event) -> None:
        if event.edge == "out":
            calls.append(event.layer)

    has_batch_norms = any(layer.kind == "batch-norm" for layer in reference.models[0].layers())
    if has_batch_norms and Capability.OBSERVE in reference.can:
        output_of(reference, note)
    return calls


def _finding(name: str, kind: str, held: Tensor, unrounded: Unrounded) -> Finding:
    share = f"{unrounded.misfits:,} of its {held.size:,} values"
    message = f"{share} are no {kind} rounding of the reference's; quantise it again from that"
    return Finding(unrounded.source, name, "weight-differs", True, message)


def _exactly(
    account: _Account, reference: Side, candidate: Side, criteria: Criteria, check: Check
) -> Check:
    if account.wrong:  # the search has found them again, if its input reached them
        others = [f for f in check.findings if f.candidate not in account.wrong_layers]
        return replace(check, findings=(*account.wrong, *others))
    findings = check.findings
    if not check.differs:  # or else the values that left their range may be the fault's
        findings += account.ranges.findings or _unrelated(account)
    notes = [f"{_roundings(account)}; the logic was judged on those, with nothing rounded"]
    if account.sourceless:
        names = listed(account.sourceless)
        notes.append(f"nothing in the reference rounds to {names}; {CHANGED_FIRST}")
    if not check.differs:
        notes += _costs(account, reference, candidate, criteria)
    unjudged = (*account.ranges.gaps, *check._unjudged)
    return replace(check, findings=findings, quantisation=tuple(notes), _unjudged=unjudged)


def _unrelated(account: _Account) -> tuple[Finding, ...]:
    """The floats vouch for the port only while it gives something like their outputs."""
    if account.distance < RELATED or account.ranges.gaps:
        return ()
    message = (
        "the logic agrees, but with its rounding the candidate's outputs are off by a relative "
        f"{account.distance:.1e}, which leaves nothing of them; quantise fewer nodes"
    )
    return (Finding(None, None, "precision", True, message),)


def _as_it_is(
    account: _Account, reference: Side, candidate: Side, criteria: Criteria, check: Check
) -> Check:
    """The user's tolerance decides."""
    wrong = [finding.candidate or "" for finding in account.wrong]
    unvouched = [*wrong, *account.sourceless]
    gaps = [Gap(GapKind.NO_ROUNDING, facts=(listed(unvouched),))] if unvouched else []
    notes = _roundings(account), *_costs(account, reference, candidate, criteria)
    closed = (GapKind.UNCOMPARED, GapKind.ONLY_RUN) if account.tables_agree else ()
    gaps += [gap for gap in check._unjudged if gap.kind not in closed]
    return replace(check, quantisation=notes, _unjudged=tuple(gaps))


def _tables_agree(reference: Model, port: Model) -> bool:
    """The inventory cannot compare the weights of a port that is quantised again by then."""
    precision = coarsest("float32", reference.precision(), port.precision())
    try:
        check = compared_weights(reference.native, port.native, rounding=precision)
    except UsageError:
        return False
    layers = (layer for layer in reference.layers() if layer.kind in ("embedding", "other"))
    tables = {weight.name for layer in layers for weight in layer.weights if is_matrix(weight)}
    return not any(finding.reference in tables for finding in check.findings)


def _roundings(account: _Account) -> str:
    if not account.kinds:
        return "no weight of the reference's is held rounded"
    weights = count(len(account.kinds), "weight")
    kinds = kinds_in_words(list(account.kinds.values()))
    return f"each of {weights} ({kinds}) is a rounding of the reference's"


def kinds_in_words(kinds: list[str]) -> str:
    counted = Counter(kinds).most_common()
    if len(counted) == 1:
        return counted[0][0]
    return ", ".join(f"{number} {kind}" for kind, number in counted)


def _costs(account: _Account, reference: Side, candidate: Side, criteria: Criteria) -> list[str]:
    with closing(Costs(reference, candidate, criteria)) as costs:
        return [*costs.in_all(), *account.ranges.notes]
