"""Saves a model, loads it again, and compares the two: weights, buffers, ties and outputs."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from .. import backends
from ..backends.protocol import Model
from ..core.leaves import matches
from ..errors import UsageError
from ..phrases import listed
from ..results import Check, Finding
from ..sides.inputs import Inputs
from ..sides.models import as_model, open_model
from ..sides.proxy import Proxy, remote_function
from ..sides.runs import STATEFUL, RunError
from ..sides.side import Side, leaving_no_trace
from .compare import Criteria, judge
from .judging.outputs import raised
from .judging.states import ModelState, WeightComparison, compare_states, put_back
from .judging.tables import retyped_columns

NAME = "roundtrip"
# An output with such a fault is reported even where a weight differs, which may not explain it.
FAULTS_OF_FORM = ("structure", "shape", "dtype", "non-finite")


def roundtrip(
    model: Any, save: Any, load: Any, inputs: Inputs, call: Any, module: Any, criteria: Criteria
) -> Check:
    save = remote_function(save, model)
    load = remote_function(load, model)
    if call:
        call = remote_function(call, model)
    if module:
        module = remote_function(module, model)
    reader = _StateReader(inputs, call, module)

    with ExitStack() as stack:
        stack.enter_context(backends.keeping_rng())
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="parity-")))
        try:
            before = reader.with_output("model", model)
            if not before.weights and not reader.can_run:
                raise UsageError(
                    f"the {type(model).__name__} shows no weights and was given no inputs; give "
                    "module= to reach the network inside it, and inputs= or call= to run it"
                )
            if before.model:
                stack.enter_context(before.model.keeping_state())
                stack.callback(put_back, before)

            _call_user_code("save function", save, model, folder)
            _refuse_empty(folder)
            results = list(_changed_by_saving(before, reader.without_output(model), criteria))

            loaded = _call_user_code("load function", load, folder)
            _refuse_stand_in(model, loaded, before)
            after = reader.with_output("loaded model", loaded)
            _refuse_shared_weights(before, after)
        except RunError as error:
            return raised(NAME, NAME, [error])

        results += compare_states(before, after, criteria)
        of_weights = _check_of_weights(before, after, results, criteria)
        if not reader.can_run:
            notes = (*of_weights.notes, "no outputs were compared; give inputs=")
            return replace(of_weights, notes=notes)
        return _with_outputs(of_weights, before, after, criteria)


@dataclass(frozen=True)
class _StateReader:
    """Takes the state of what the user saves or loads: a model, or a wrapper around one."""

    inputs: Inputs
    call: Any  # the user's way to run it, or None
    module: Any  # the user's way from it to its network, or None

    @property
    def can_run(self) -> bool:
        return self.call is not None or not self.inputs.is_empty

    def without_output(self, value: Any) -> ModelState:
        network, model = self._open(value)
        return ModelState.of(network, model, None)

    def with_output(self, label: str, value: Any) -> ModelState:
        """The output is None if there is no way to run it."""
        network, model = self._open(value)
        output = self._run(label, value, model) if self.can_run else None
        return ModelState.of(network, model, output)

    def _open(self, value: Any) -> tuple[Any, Model | None]:
        if not self.module:
            return value, as_model(value)
        network = _call_user_code("module function", self.module, value)
        return network, open_model(network, "result of module=")

    def _run(self, label: str, value: Any, model: Model | None) -> Any:
        if self.call is None and not callable(value):
            raise UsageError(
                f"the {label} is a {type(value).__name__}; say how to run it with call="
            )

        def through_call(*args: Any, **kwargs: Any) -> Any:
            return self.call(value, *args, **kwargs)

        function = through_call if self.call else value
        side = Side.of(label, function, self.inputs, models=[model] if model else [])
        with leaving_no_trace(side):
            return side.run(STATEFUL).output


def _call_user_code(label: str, function: Callable[..., Any], *args: Any) -> Any:
    try:
        return function(*args)
    except Exception as error:
        raise RunError(label, error) from error


def _refuse_empty(folder: Path) -> None:
    if not any(path.is_file() and path.stat().st_size for path in folder.rglob("*")):
        raise UsageError("save wrote nothing; write into the directory that it is given")


def _refuse_stand_in(model: Any, loaded: Any, before: ModelState) -> None:
    if _is_same_object(model, loaded):
        raise UsageError(
            "load returned the same object that was saved, which proves nothing; build a new "
            "model, and load the files into that"
        )
    # A wrapper may come back as anything that `call` can run, but a model must come back as one.
    must_be_a_model = before.network is model and before.model is not None
    if loaded is None or (must_be_a_model and not as_model(loaded)):
        raise UsageError(f"load returned a {type(loaded).__name__}; return the loaded model")


def _refuse_shared_weights(before: ModelState, after: ModelState) -> None:
    if before.model is None or after.model is None:
        return
    common = [name for name in before.weights if name in after.weights]
    is_same_network = _is_same_object(before.network, after.network)
    if is_same_network or _share_memory(before.model, after.model, common):
        raise UsageError(
            "load returned a model that holds the same weights in memory as the one that was "
            "saved, which proves nothing; build a new network, and load the files into that"
        )


def _is_same_object(first: Any, second: Any) -> bool:
    if first is second:
        return True
    return isinstance(first, Proxy) and first == second  # one object may have many proxies


def _share_memory(saved: Model, loaded: Model, names: list[str]) -> bool:
    """Whether all these weights lie in one place for both, as after `copy.copy(model)`."""
    if not names:
        return False
    return all(np.may_share_memory(saved.read(name).data, loaded.read(name).data) for name in names)


def _changed_by_saving(
    before: ModelState, saved: ModelState, criteria: Criteria
) -> Iterator[WeightComparison]:
    for row, finding in compare_states(before, saved, criteria):
        # A NaN fails a comparison even with itself, so it is no sign of a change.
        if finding and row.cause != "non-finite":
            message = f"save changed the model that it was given; {finding.message}"
            yield WeightComparison(replace(row, detail=message), replace(finding, message=message))


def _check_of_weights(
    before: ModelState, after: ModelState, results: list[WeightComparison], criteria: Criteria
) -> Check:
    # A weight that `save` changed has a second result from after loading. Only the first is kept.
    by_name: dict[str, WeightComparison] = {}
    for result in results:
        by_name.setdefault(result.row.path, result)
    rows = [result.row for result in by_name.values()]
    findings = [result.finding for result in by_name.values() if result.finding]

    notes = []
    ignored = [name for name in before.weights if matches(name, criteria.ignore)]
    if ignored:
        notes.append(f"{len(ignored)} ignored: {listed(ignored)}")
    if not before.weights:
        notes.append("no weights were compared; give module= to reach the network")
    if after.layers_in_training and not before.layers_in_training:
        notes.append("the loaded model is in training mode, and the saved one was not")
    return Check(NAME, NAME, tuple(rows), tuple(findings), tuple(notes))


def _with_outputs(
    of_weights: Check, before: ModelState, after: ModelState, criteria: Criteria
) -> Check:
    of_outputs = _check_of_outputs(before, after, criteria)
    findings = list(of_weights.findings)
    for finding in of_outputs.findings:
        if finding.cause in FAULTS_OF_FORM:
            findings.append(finding)
        elif not of_weights.findings:  # otherwise the output only inherits a weight's fault
            findings.append(_explain_output(finding, before, after))
    return replace(
        of_outputs,
        rows=of_weights.rows + of_outputs.rows,
        findings=tuple(findings),
        notes=of_weights.notes + of_outputs.notes,
    )


def _check_of_outputs(before: ModelState, after: ModelState, criteria: Criteria) -> Check:
    # A glob that was meant for a weight must not be reported as matching no output.
    output_globs = tuple(glob for glob in criteria.ignore if not _names_a_weight(glob, before))
    criteria = replace(criteria, warn=bool(output_globs))
    check = judge(NAME, NAME, before.output, after.output, criteria)

    # A column whose dtype changed is reported for that, in place of its values.
    retyped = retyped_columns(before.output, after.output, output_globs)
    columns = {row.path for row in retyped}
    rows = retyped + [row for row in check.rows if row.path not in columns]
    findings = [Finding(row.path, row.path, "dtype", message=row.detail) for row in retyped]
    findings += [finding for finding in check.findings if finding.candidate not in columns]
    return replace(check, rows=tuple(rows), findings=tuple(findings))


def _names_a_weight(glob: str, state: ModelState) -> bool:
    return any(matches(name, [glob]) for name in state.weights)


def _explain_output(finding: Finding, before: ModelState, after: ModelState) -> Finding:
    """Why an output may differ when no weight does."""
    for label, state in (("loaded", after), ("saved", before)):
        if state.layers_in_training:
            layer = state.layers_in_training[0]
            message = f"{layer} of the {label} model is in training mode; call .eval()"
            return replace(finding, cause="training-mode", confirmed=False, message=message)
    changed = list(_changed_settings(before, after))
    if changed:
        return replace(finding, message=f"the weights agree, but not {listed(changed)}")
    if finding.message or not before.weights:
        return finding
    hint = "the weights agree, so look for a setting, or state outside them, that was not saved"
    return replace(finding, message=hint)


def _changed_settings(before: ModelState, after: ModelState) -> Iterator[str]:
    for old_layer, new_layer in zip(before.layers, after.layers):
        if old_layer.path != new_layer.path:
            continue
        for setting, old in old_layer.settings.items():
            new = new_layer.settings.get(setting, old)
            if new != old:
                yield f"{old_layer.path or old_layer.type}: {setting} was {old!r}, and is {new!r}"
