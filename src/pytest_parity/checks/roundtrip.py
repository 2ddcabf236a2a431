"""Saves a model, loads it again, and compares the two: weights, buffers, ties and outputs."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from .. import frameworks
from ..errors import UsageError
from ..frameworks.protocol import Layer, Model, Weight
from ..models import as_model, open_model
from ..models.proxy import Proxy, remote_function
from ..models.sides import Inputs, Side, SideError, leaving_no_trace, snapshot
from ..numerics.leaves import matches
from ..numerics.tensors import Tensor
from ..results import Check, Finding, Row
from ..weights.repairs import account, where
from .rows import Leaf, judge_leaf
from .stage import raised
from .tables import column_dtypes
from .values import Criteria, judge, listed

NAME = "roundtrip"
Result = tuple[Row, Finding | None]


@dataclass(frozen=True)
class _State:
    """A model as it was at one moment."""

    network: Any
    model: Model | None
    layers: list[Layer]
    weights: dict[str, Weight]
    values: dict[str, Tensor]
    output: Any

    @property
    def training(self) -> list[str]:
        return [layer.path or layer.type for layer in self.layers if layer.training]

    @property
    def outline(self) -> list[tuple[str, str]]:
        return [(layer.type, weight.role) for layer in self.layers for weight in layer.weights]


def roundtrip(
    model: Any, save: Any, load: Any, inputs: Inputs, call: Any, module: Any, criteria: Criteria
) -> Check:
    save, load = remote_function(save, model), remote_function(load, model)
    call, module = (each and remote_function(each, model) for each in (call, module))
    runs = call is not None or bool(inputs.args or inputs.kwargs)

    def state(label: str, value: Any, run: bool) -> _State:
        network = _attempt("module function", module, value) if module else value
        opened = open_model(network, "result of module=") if module else as_model(network)
        output = _output(label, value, call, inputs, opened) if run else None
        return _state(network, opened, output)

    with ExitStack() as stack:
        stack.enter_context(frameworks.keeping_rng())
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
                stack.callback(_put_back, before)
            _attempt("save function", save, model, folder)
            if not any(path.is_file() and path.stat().st_size for path in folder.rglob("*")):
                raise UsageError("save wrote nothing; write into the directory that it is given")
            results = list(_changed_by_saving(before, state("model", model, False), criteria))
            loaded = _attempt("load function", load, folder)
            _refuse_stand_in(model, loaded, before)
            after = state("loaded model", loaded, runs)
            _refuse_shared(before, after)
        except SideError as error:
            return raised(NAME, NAME, [error])
        results += _weights(before, after, criteria)
        return _conclude(before, after, results, runs, criteria)


def _attempt(label: str, function: Callable[..., Any], *args: Any) -> Any:
    try:
        return function(*args)
    except Exception as error:
        raise SideError(label, error) from error


def _output(label: str, value: Any, call: Any, inputs: Inputs, opened: Model | None) -> Any:
    if call is None and not callable(value):
        raise UsageError(f"the {label} is a {type(value).__name__}; say how to run it with call=")
    function = (lambda *a, **k: call(value, *a, **k)) if call else value
    side = Side(label, function, inputs, models=[opened] if opened else [])
    with leaving_no_trace(side):
        return snapshot(side.run())


def _state(network: Any, model: Model | None, output: Any) -> _State:
    layers = model.layers() if model else []
    weights = {weight.name: weight for layer in layers for weight in layer.weights}
    values: dict[str, Tensor] = {}
    for name, weight in weights.items() if model else ():
        assert model is not None
        values[name] = values[weight.tied_to] if weight.tied_to else model.read(name).copy()
    return _State(network, model, layers, weights, values, output)


def _is_same(first: Any, second: Any) -> bool:
    return first is second or (isinstance(first, Proxy) and first == second)


def _refuse_stand_in(model: Any, loaded: Any, before: _State) -> None:
    if _is_same(model, loaded):
        raise UsageError(
            "load returned the same object that was saved, which proves nothing; build a new "
            "model, and load the files into that"
        )
    if loaded is None or (before.network is model and before.model and not as_model(loaded)):
        raise UsageError(f"load returned a {type(loaded).__name__}; return the loaded model")


def _refuse_shared(before: _State, after: _State) -> None:
    ours, theirs = before.model, after.model
    if ours is None or theirs is None:
        return
    common = [name for name in before.weights if name in after.weights]
    if _is_same(before.network, after.network) or (
        common and all(np.may_share_memory(ours.read(n).data, theirs.read(n).data) for n in common)
    ):
        raise UsageError(
            "load returned a model that holds the same weights in memory as the one that was "
            "saved, which proves nothing; build a new network, and load the files into that"
        )


def _is_identical(first: Tensor, second: Tensor) -> bool:
    alike = (first.dtype, first.shape) == (second.dtype, second.shape)
    return alike and first.data.tobytes() == second.data.tobytes()


def _put_back(before: _State) -> None:
    """Undoes what `save` or `load` wrote over the model's own weights."""
    assert before.model is not None
    for weight in (weight for layer in before.model.layers() for weight in layer.weights):
        old = before.values.get(weight.name)
        fits = old is not None and (old.dtype, old.shape) == (weight.dtype, weight.shape)
        if old is not None and fits and not _is_identical(old, before.model.read(weight.name)):
            before.model.write(weight.name, old)


def _changed_by_saving(before: _State, saved: _State, criteria: Criteria) -> Iterator[Result]:
    for row, finding in _weights(before, saved, criteria):
        if finding and row.cause != "non-finite":
            message = f"save changed the model that it was given; {finding.message}"
            yield replace(row, detail=message), replace(finding, message=message)


def _weights(before: _State, after: _State, criteria: Criteria) -> Iterator[Result]:
    partner = {name: name for name in before.weights if name in after.weights}
    # Keras numbers its layers anew when a model is built again.
    if before.outline == after.outline and before.weights.keys() != after.weights.keys():
        partner = dict(zip(before.weights, after.weights))
    arrived = set(partner.values())
    for name, weight in before.weights.items():
        if matches(name, criteria.ignore):
            continue
        if name not in partner:
            yield _fault(weight, name, None, _kind(weight), "it was there, and now is not")
            continue
        other = after.weights[partner[name]]
        ours, theirs = before.values[name], after.values[other.name]
        if partner.get(weight.tied_to or "") != other.tied_to:
            was, now = (
                f"tied to {w.tied_to}" if w.tied_to else "not tied" for w in (weight, other)
            )
            yield _fault(weight, name, other.name, "weight-differs", f"it was {was}, and is {now}")
        elif ours.size or ours.shape != theirs.shape:
            yield _values(weight, other.name, ours, theirs, criteria)
    for name, weight in after.weights.items():
        if name not in arrived and not matches(name, criteria.ignore):
            yield _fault(weight, None, name, _kind(weight), "it was not there before")


def _kind(weight: Weight) -> str:
    return "buffer-differs" if weight.buffer else "weight-differs"


def _fault(weight: Weight, ref: str | None, cand: str | None, cause: str, message: str) -> Result:
    row = Row(weight.name, False, weight.shape, weight.dtype, cause=cause, detail=message)
    return row, Finding(ref, cand, cause, True, message)


def _values(weight: Weight, other: str, ours: Tensor, theirs: Tensor, criteria: Criteria) -> Result:
    row = judge_leaf(Leaf(weight.name, ours, theirs), criteria.tolerance, exact=True).row
    if row.ok:
        return row, None
    cause, message = row.cause, row.detail
    if cause is None:
        plain = _kind(weight), where(ours.values() != theirs.values(), theirs.values())
        explained = None if weight.buffer else account(ours, theirs, np.array_equal)
        cause, message = explained or plain
        if not weight.persistent:
            message += "; it is a non-persistent buffer, which no state dict holds"
    finding = Finding(weight.name, other, cause, True, message)
    return replace(row, cause=cause, detail=message), finding


def _conclude(
    before: _State, after: _State, results: list[Result], ran: bool, criteria: Criteria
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
    outputs = judge(NAME, NAME, before.output, after.output, criteria)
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
    said = [n for n in outputs.notes if ignore or not n.startswith("ignore= matched nothing")]
    return replace(outputs, rows=tuple(rows), findings=tuple(findings), notes=(*notes, *said))


def _of_output(finding: Finding, before: _State, after: _State) -> Finding:
    """The outputs differ, and no weight does."""
    for label, state in (("loaded", after), ("saved", before)):
        if state.training:
            message = f"{state.training[0]} of the {label} model is in training mode; call .eval()"
            return replace(finding, cause="training-mode", confirmed=False, message=message)
    changed = [
        f"{ours.path or ours.type}: {key} was {value!r}, and is {theirs.settings[key]!r}"
        for ours, theirs in zip(before.layers, after.layers)
        for key, value in ours.settings.items()
        if ours.path == theirs.path and theirs.settings.get(key, value) != value
    ]
    if changed:
        return replace(finding, message=f"the weights agree, but not {listed(changed)}")
    hint = "the weights agree, so look for a setting, or state outside them, that was not saved"
    return replace(finding, message=finding.message or hint * bool(before.weights))
