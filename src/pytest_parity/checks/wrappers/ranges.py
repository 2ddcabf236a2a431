"""Whether the fixed range of each quantised activation suits the values that pass through it."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ... import backends
from ...core.relative_error import relative_error
from ...core.taps import Event, Hook
from ...core.tensors import Array, Tensor, is_inexact
from ...core.thresholds import FAINT
from ...core.trees import map_leaves
from ...inputs.fields import MASKS, Given
from ...phrases import listed
from ...results import Finding
from ...sides.inputs import Inputs
from ...sides.side import Side
from ...verdict.gaps import Gap
from ...verdict.kinds import GapKind
from ..compare import Criteria, counted_values
from .clips import Clips, Range, clipped
from .costs import output_of

# Rounding to 8 bits takes about 1% of a tensor, and a range from a few samples clips up to 10% of
# the next one. A range that takes this share is a third as wide as it should be, or 20 times wider.
MOST_LOST = 0.2
# Outliers make any range coarse. So it must also take this many times more than one that fits.
WORSE_THAN_FITTED = 4
# Attention adds at least -10,000 to a hidden score. No activation comes near half of that.
HIDDEN = -5e3
# Each is a run, to find the range that moves the outputs most.
MAX_TRIALS = 6
WORST = 3
RECALIBRATE = "calibrate on inputs like these, or leave this node out with nodes_to_exclude"


@dataclass(frozen=True)
class RangeVerdict:
    count: int = 0
    findings: tuple[Finding, ...] = ()
    gaps: tuple[Gap, ...] = ()
    notes: tuple[str, ...] = ()


class _Loss(NamedTuple):
    """What one range does to the values of one run. A mask's fill is not among those."""

    share: float  # as a relative error
    fitted_share: float  # that of a range with as many steps that just holds them
    least: float
    most: float
    is_clipped: bool  # most of the loss is at the ends
    unhides: bool  # it clips a mask's fill

    @property
    def is_suspect(self) -> bool:
        return self.unhides or self.share > max(MOST_LOST, WORSE_THAN_FITTED * self.fitted_share)


def judge_ranges(
    candidate: Side, ranges: Mapping[str, Range], clips: Clips, criteria: Criteria
) -> RangeVerdict:
    """The candidate runs in floats, with each range as a layer."""
    first = _Trials(candidate, ranges, clips, criteria)
    verdict = RangeVerdict(len(ranges), notes=tuple(first.notes()))
    finding = first.fault("")
    padded = _padded(candidate) if criteria.probes and finding is None else None
    if padded:
        finding = _Trials(padded, ranges, clips, replace(criteria, mask=None)).fault(" when padded")
    if finding is None:
        return verdict
    # Floats that were made up may be unlike any that the graph was calibrated on, or is meant for.
    if criteria.inputs_are_made and candidate.inputs.has_floats():
        what_happens = finding.message.removesuffix(f"; {RECALIBRATE}")
        gap = Gap(GapKind.RANGE, finding.candidate or "", facts=(what_happens,))
        return replace(verdict, gaps=(gap,))
    return replace(verdict, findings=(finding,))


def _padded(side: Side) -> Side | None:
    """A range that was calibrated with no padding has no room for a mask's fill."""
    inputs = side.inputs
    masks = {field.path: field for field in Given.of(inputs).having(*MASKS)}
    if not masks or inputs.has_padding_mask():
        return None

    def with_an_end_hidden(path: str, value: Any) -> Any:
        adapter = backends.of_tensor(value)
        if adapter is None or path not in masks:
            return value
        mask = masks[path].values.copy()
        mask[..., (mask.shape[-1] + 1) // 2 :] = masks[path].role == "padding"
        return adapter.adopt(Tensor.of(mask), value)

    return side.given(Inputs(*map_leaves(with_an_end_hidden, (inputs.args, inputs.kwargs))))


class _Trials:
    """Runs on one input, in which only some of the ranges round."""

    def __init__(
        self, side: Side, ranges: Mapping[str, Range], clips: Clips, criteria: Criteria
    ) -> None:
        self._side, self._ranges, self._clips, self._criteria = side, ranges, clips, criteria
        self._losses: dict[str, _Loss] = {}
        self._exact = output_of(side, self._rounding_at((), is_measured=True))

    def notes(self) -> Iterator[str]:
        losses = self._losses
        worst = sorted(losses, key=lambda name: -losses[name].share)[:WORST]
        named = []
        for name in worst:
            how = ", clipped" if losses[name].is_clipped else ""
            named.append(f"{_node_of(name)} ({losses[name].share:.1e}{how})")
        if named:
            yield f"of {len(self._ranges):,} fixed ranges, the most is lost at {', '.join(named)}"

    def fault(self, when: str) -> Finding | None:
        """A range is at fault only if rounding there, and nowhere else, moves the outputs."""
        suspects = [name for name, loss in self._losses.items() if loss.is_suspect]
        if not suspects or self._effect_of(suspects) < FAINT:
            return None
        effects = {name: self._effect_of([name]) for name in suspects[:MAX_TRIALS]}
        name = max(effects, key=lambda name: effects[name])
        effect = f"which alone moves the outputs by a relative {effects[name]:.1e}"
        message = f"{self._in_words(name)}{when}, {effect}; {RECALIBRATE}"
        others = [_node_of(other) for other in suspects if other != name]
        details = (f"other ranges that do not fit: {listed(others)}",) if others else ()
        return Finding(None, _node_of(name), "precision", True, message, details=details)

    def _in_words(self, name: str) -> str:
        loss, bounds = self._losses[name], self._ranges[name]
        its_range = f"its range of {bounds.lowest:.3g} to {bounds.highest:.3g}"
        if loss.unhides:
            return f"{its_range} clips the mask's fill"
        how = "clips" if loss.is_clipped else "is too coarse for"
        return f"{its_range} {how} values from {loss.least:.3g} to {loss.most:.3g}"

    def _effect_of(self, names: Collection[str]) -> float:
        output = output_of(self._side, self._rounding_at(names))
        return distance(self._exact, output, self._criteria)

    def _rounding_at(self, names: Collection[str], is_measured: bool = False) -> Hook:
        def hook(event: Event) -> dict[str, Tensor]:
            name = event.layer
            if event.edge != "out" or name not in self._ranges:
                return {}
            ((slot, tensor),) = event.tensors.items()
            values = tensor.values()
            if name in self._clips:
                values = clipped(values, self._clips[name])
            if is_measured and values.size:
                self._losses[name] = _loss(values, self._ranges[name])
            if name in names:
                values = _rounded(values, self._ranges[name])
            return {slot: Tensor.of(values)} if name in names or name in self._clips else {}

        return hook


def _node_of(name: str) -> str:
    return name.rpartition("/")[0]


def _rounded(values: Array, bounds: Range) -> Array:
    with np.errstate(all="ignore"):
        within = np.clip(values.astype(np.float64), bounds.lowest, bounds.highest)
        largest = np.finfo(values.dtype).max
        rounded = np.clip(np.rint(within / bounds.step) * bounds.step, -largest, largest)
    return np.asarray(rounded, values.dtype)


def _loss(values: Array, bounds: Range) -> _Loss:
    is_fill = values <= HIDDEN
    unhides = bool(is_fill.any()) and bounds.lowest > HIDDEN
    values = values[~is_fill & np.isfinite(values)].astype(np.float64)
    size = float(np.linalg.norm(values))
    if not size:
        return _Loss(0, 0, 0, 0, False, unhides)
    least, most = min(float(values.min()), 0), max(float(values.max()), 0)
    # A softmax or a sigmoid is given all of 0 to 1, however little of that it uses.
    if bounds.lowest == 0 and abs(bounds.highest - 1) <= 2 * bounds.step and most <= 1:
        fitted = bounds
    else:
        steps = (bounds.highest - bounds.lowest) / bounds.step
        fitted = Range(least, most, (most - least) / steps)
    lost, fitted_lost = (np.linalg.norm(_rounded(values, r) - values) for r in (bounds, fitted))
    at_the_ends = np.linalg.norm(np.clip(values, bounds.lowest, bounds.highest) - values)
    is_clipped = bool(2 * at_the_ends**2 > lost**2)
    return _Loss(float(lost) / size, float(fitted_lost) / size, least, most, is_clipped, unhides)


def distance(exact: Any, output: Any, criteria: Criteria) -> float:
    """The largest relative error of any output of floats."""
    if exact is None or output is None:
        return 0.0
    errors, shares_changed = [], [0.0]
    for ref, cand in counted_values(exact, output, criteria):
        if not ref.size:
            continue
        if is_inexact(ref.dtype):
            errors.append(relative_error(ref, cand).whole)
        else:
            shares_changed.append(float(np.mean(ref.values() != cand.values())))
    # Any rounding may flip a choice, so those count only where there is nothing else.
    return max(errors or shares_changed)
