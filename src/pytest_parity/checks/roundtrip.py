"""Saves a model, loads it again, and compares the two: weights, buffers, ties and outputs."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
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
from .outputs import raised
from .states import Result, State, compare_states, put_back
from .tables import column_dtypes

NAME = "roundtrip"


def roundtrip(
    model: Any, save: Any, load: Any, inputs: Inputs, call: Any, module: Any, criteria: Criteria
) -> Check:
    save, load = remote_function(save, model), remote_function(load, model)
    call, module = (each and remote_function(each, model) for each in (call, module))
    runs = call is not None or bool(inputs.args or inputs.kwargs)

    def state(label: str, value: Any, run: bool) -> State:
        network = _attempt("module function", module, value) if module else value
        opened = open_model(network, "result of module=") if module else as_model(network)
        output = _output(label, value, call, inputs, opened) if run else None
        return State.of(network, opened, output)

    with ExitStack() as stack:
        stack.enter_context(backends.keeping_rng())
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="parity-")))
        try:
            before = state("model", model, runs)
            if not before.weights and not runs:
                raise UsageError(
                    f"the {type(model).__name__} shows no weights and was given no inputs; give "
                    "module= to reach the network inside it, and inputs= or call= to run it"
                )
            if before.model:
                stack.enter_context(before.model.keeping_state())
                stack.callback(put_back, before)
            _attempt("save function", save, model, folder)
            if not any(path.is_file() and path.stat().st_size for path in folder.rglob("*")):
                raise UsageError("save wrote nothing; write into the directory that it is given")
            results = list(_changed_by_saving(before, state("model", model, False), criteria))
            loaded = _attempt("load function", load, folder)
            _refuse_stand_in(model, loaded, before)
            after = state("loaded model", loaded, runs)
            _refuse_shared(before, after)
        except RunError as error:
            return raised(NAME, NAME, [error])
        results += compare_states(before, after, criteria)
        return _conclude(before, after, results, runs, criteria)


def _attempt(label: str, function: Callable[..., Any], *args: Any) -> Any:
    try:
        return function(*args)
    except Exception as error:
        raise RunError(label, error) from error


def _output(label: str, value: Any, call: Any, inputs: Inputs, opened: Model | None) -> Any:
    if call is None and not callable(value):
        raise UsageError(f"the {label} is a {type(value).__name__}; say how to run it with call=")
    function = (lambda *a, **k: call(value, *a, **k)) if call else value
    side = Side.of(label, function, inputs, models=[opened] if opened else [])
    with leaving_no_trace(side):
        return side.run(STATEFUL).output


def _is_same(first: Any, second: Any) -> bool:
    return first is second or (isinstance(first, Proxy) and first == second)


def _refuse_stand_in(model: Any, loaded: Any, before: State) -> None:
    if _is_same(model, loaded):
        raise UsageError(
            "load returned the same object that was saved, which proves nothing; build a new "
            "model, and load the files into that"
        )
    if loaded is None or (before.network is model and before.model and not as_model(loaded)):
        raise UsageError(f"load returned a {type(loaded).__name__}; return the loaded model")


def _refuse_shared(before: State, after: State) -> None:
    old, new = before.model, after.model
    if old is None or new is None:
        return
    common = [name for name in before.weights if name in after.weights]
    if _is_same(before.network, after.network) or (
        common and all(np.may_share_memory(old.read(n).data, new.read(n).data) for n in common)
    ):
        raise UsageError(
            "load returned a model that holds the same weights in memory as the one that was "
            "saved, which proves nothing; build a new network, and load the files into that"
        )


def _changed_by_saving(before: State, saved: State, criteria: Criteria) -> Iterator[Result]:
    for row, finding in compare_states(before, saved, criteria):
        if finding and row.cause != "non-finite":
            message = f"save changed the model that it was given; {finding.message}"
            yield replace(row, detail=message), replace(finding, message=message)


def _conclude(
    before: State, after: State, results: list[Result], ran: bool, criteria: Criteria
) -> Check:
    by_path: dict[str, Result] = {}
    for result in results:  # what `save` changed is also wrong once loaded, and is said once
        by_path.setdefault(result[0].path, result)
    rows = [row for row, _ in by_path.values()]
    findings = [finding for _, finding in by_path.values() if finding]
    ignored = [name for name in before.weights if matches(name, criteria.ignore)]
    notes = [f"{len(ignored)} ignored: {listed(ignored)}"] * bool(ignored)
    if not before.weights:
        notes.append("no weights were compared; give module= to reach the network")
    if after.training and not before.training:
        notes.append("the loaded model is in training mode, and the saved one was not")
    if not ran:
        notes.append("no outputs were compared; give inputs=")
        return Check(NAME, NAME, tuple(rows), tuple(findings), tuple(notes))

    # A glob that was meant for a weight must not be reported as matching no output.
    ignore = tuple(g for g in criteria.ignore if not any(matches(name, [g]) for name in ignored))
    outputs = judge(NAME, NAME, before.output, after.output, replace(criteria, warn=bool(ignore)))
    retyped = column_dtypes(before.output, after.output, ignore)
    known = {row.path for row, _ in retyped}
    rows += [row for row, _ in retyped] + [row for row in outputs.rows if row.path not in known]
    inherited = bool(findings)
    findings += [finding for _, finding in retyped]
    for finding in outputs.findings:
        if finding.candidate in known:
            continue
        if finding.cause in ("structure", "shape", "dtype", "non-finite"):
            findings.append(finding)
        elif not inherited:
            findings.append(_of_output(finding, before, after))
    said = (*notes, *outputs.notes)
    return replace(outputs, rows=tuple(rows), findings=tuple(findings), notes=said)


def _of_output(finding: Finding, before: State, after: State) -> Finding:
    """The outputs differ, and no weight does."""
    for label, state in (("loaded", after), ("saved", before)):
        if state.training:
            message = f"{state.training[0]} of the {label} model is in training mode; call .eval()"
            return replace(finding, cause="training-mode", confirmed=False, message=message)
    changed = [
        f"{old.path or old.type}: {key} was {value!r}, and is {new.settings[key]!r}"
        for old, new in zip(before.layers, after.layers)
        for key, value in old.settings.items()
        if old.path == new.path and new.settings.get(key, value) != value
    ]
    if changed:
        return replace(finding, message=f"the weights agree, but not {listed(changed)}")
    hint = "the weights agree, so look for a setting, or state outside them, that was not saved"
    return replace(finding, message=finding.message or hint * bool(before.weights))
