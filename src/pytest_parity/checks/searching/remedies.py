"""Changes to a whole comparison that make its outputs agree: a mask, a setting, or weights."""

from __future__ import annotations

import itertools
import logging
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ...backends.protocol import Capability
from ...core.modules import ancestors
from ...core.names import pattern
from ...core.relative_error import relative_error
from ...core.tensors import Array, Tensor, is_inexact
from ...core.thresholds import RELIEVED
from ...diagnose.fault import Explanation
from ...diagnose.settings import settings_to_try
from ...results import Check, Finding, Row
from ...sides.runs import RunError, RunSpec
from ...sides.side import Side
from ...verdict.causes import Cause
from ...weights.layers.module_map import ModuleMap
from ..batching.batches import paddings
from ..compare import Criteria, counted_values, tensors_of
from ..findings.sources import source_of
from ..judging.outputs import judge_runs

logger = logging.getLogger(__name__)

# Each is a run of the candidate.
MAX_SETTINGS = 6
MAX_MASKS = 4
# By a pattern for the name of a setting: the cause that a wrong value of it is.
_CAUSES: dict[str, Cause] = {r"rope_theta$|freq_base$": "rope", r"norm\w*_eps": "norm-epsilon"}


@dataclass(frozen=True)
class FailedCheck:
    """A comparison whose outputs differ, on which changes are tried."""

    check: Check
    reference: Side
    candidate: Side
    criteria: Criteria

    def agrees_with_mask(self, mask: dict[str, Array]) -> bool:
        return self._agrees(self.candidate, self.check.cand, replace(self.criteria, mask=mask))

    def repaired_by_setting(self, name: str, value: Any) -> Side | None:
        """The candidate built again with this value, if its outputs then agree."""
        rebuilt = self.candidate.models[0].reconfigured(name, value)
        if rebuilt is None:
            return None
        side = self.candidate.with_model(rebuilt)
        try:
            output = side.run(RunSpec(f"with {name}={value!r}")).output
        except RunError:
            return None
        return side if self._agrees(side, output, self.criteria) else None

    def agrees_with_weights(self, weights: Mapping[str, Array]) -> bool:
        model = self.candidate.models[0]
        with ExitStack() as undo:
            for name, values in weights.items():
                original = model.read(name).copy()
                undo.callback(model.write, name, original)
                model.write(name, Tensor.of(values, original.dtype))
            side = self.candidate.refreshed()
            try:
                output = side.run(RunSpec("with other weights")).output
            except RunError:
                return False
            return self._agrees(side, output, self.criteria)

    def _agrees(self, candidate: Side, output: Any, criteria: Criteria) -> bool:
        check = self.check
        error_now = _largest_error(check.ref, output, criteria)
        error_before = _largest_error(check.ref, check.cand, self.criteria)
        has_fallen = error_now * RELIEVED < error_before
        if not has_fallen:
            return False  # which spares the runs that measure the noise
        return judge_runs(
            check.name, check.kind, self.reference, candidate, check.ref, output, criteria
        ).ok


def in_padding_alone(
    check: Check, reference: Side, candidate: Side, criteria: Criteria
) -> Finding | None:
    """Two sound models may differ at padded positions, which only a mask leaves out."""
    wrong_rows = [row for row in check.rows if not row.ok]
    if criteria.mask is not None or not wrong_rows:
        return None
    if not all(row.compared for row in wrong_rows):
        return None  # no mask mends a missing output or another shape
    failed = FailedCheck(check, reference, candidate, criteria)
    for real in itertools.islice(paddings(reference.inputs), MAX_MASKS):
        if _fits(real, wrong_rows) and failed.agrees_with_mask(
            {row.path: real for row in wrong_rows}
        ):
            place = wrong_rows[0].path or None
            message = (
                f"only the {(~real).sum():,} padded positions differ; if they do not matter, give "
                "mask=, true at the real ones, as in mask=attention_mask"
            )
            return Finding(place, place, "padding", True, message)
    return None


def _fits(mask: Array, rows: list[Row]) -> bool:
    """Whether each of these outputs begins with the mask's batch and sequence."""
    return all(row.shape is not None and row.shape[:2] == mask.shape for row in rows)


class _Setting(NamedTuple):
    """A field of the candidate's config, with a value that repairs the outputs."""

    name: str
    wrong: Any
    right: Any
    rebuilt: Side  # with that value


def with_setting(failed: FailedCheck, repair: Explanation | None, modules: ModuleMap) -> Check:
    """If one field of the candidate's config repairs the outputs, there is that one fault.

    `repair` is that of the first finding, which may tell of a value for the field.
    """
    check = failed.check
    if not check.findings or check.cand is None or check.findings[0].candidate is None:
        return check
    setting = _repairing_setting(failed, repair, modules)
    if setting is None:
        return check
    places = _places_of(setting, check.findings, modules)
    return replace(check, findings=tuple(_blamed_on_setting(place, setting) for place in places))


def _repairing_setting(
    failed: FailedCheck, repair: Explanation | None, modules: ModuleMap
) -> _Setting | None:
    config = _config_of(failed.candidate)
    if not config:
        return None
    first, ref_config = failed.check.findings[0], _config_of(failed.reference)
    guesses = settings_to_try(first, repair, modules, config, ref_config)
    for name, value in itertools.islice(guesses, MAX_SETTINGS):
        rebuilt = failed.repaired_by_setting(name, value)
        if rebuilt is None:
            continue
        # Building again also undoes a fault that was put in afterwards, whatever the setting.
        if failed.repaired_by_setting(name, config[name]):
            return None
        logger.debug("%s=%r repairs the outputs", name, value)
        return _Setting(name, config[name], value, rebuilt)
    return None


def _config_of(side: Side) -> Mapping[str, Any]:
    has_one = side.models and Capability.CONFIG in side.models[0].can
    return side.models[0].config() if has_one else {}


def _places_of(setting: _Setting, findings: Sequence[Finding], modules: ModuleMap) -> list[Finding]:
    first = findings[0]
    if not (first.confirmed and first.inputs_agree):  # then its place may be far from the fault
        stating = _layers_that_state(setting, modules)
        is_around_one = any((first.candidate or "") in ancestors(path) for path in stating)
        if stating and not is_around_one:
            return [Finding(None, path, source=source_of(path, modules.cand)) for path in stating]
    # The first place and its namesakes in other layers stand for the fault. The rest follows.
    place = pattern(str(first.candidate))
    return [finding for finding in findings if pattern(str(finding.candidate)) == place]


def _layers_that_state(setting: _Setting, modules: ModuleMap) -> list[str]:
    """Those with weights and no layer inside whose own settings change with this field."""
    layers = modules.cand.by_path
    innermost = layers.keys() - {path.rpartition(".")[0] for path in layers}
    return [
        layer.path
        for layer in setting.rebuilt.models[0].layers()
        if layer.path in innermost
        and layer.weights
        and layer.settings != layers[layer.path].settings
    ]


def _blamed_on_setting(finding: Finding, setting: _Setting) -> Finding:
    """The name of a setting that repairs the whole model may say more than one place does."""
    name, wrong, right, _ = setting
    finding = replace(finding, setting=(name, right))
    if finding.cause == "unknown":  # its leads were for a search that is now over
        finding = replace(finding, details=())
    cause = next((cause for words, cause in _CAUSES.items() if re.search(words, name)), None)
    if cause is None or (finding.confirmed and finding.cause == cause):
        return finding
    message = f"{name} is {wrong!r}, and the outputs agree with {right!r}"
    return replace(finding, cause=cause, confirmed=True, message=message, details=())


def _largest_error(ref_output: Any, cand_output: Any, criteria: Criteria) -> float:
    tensors = tensors_of(ref_output, cand_output, criteria.ignore).values()
    if any(ref.shape != cand.shape for ref, cand in tensors):
        return math.inf
    largest = 0.0
    for ref, cand in counted_values(ref_output, cand_output, criteria):
        if is_inexact(ref.dtype) and is_inexact(cand.dtype):
            largest = max(largest, relative_error(ref, cand).whole)
    return largest
