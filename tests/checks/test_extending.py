"""The seams that docs/architecture.md tells a contributor to use. Its samples are from here."""

import copy
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

from fixtures.folders import decoder
from pytest_parity import Parity, backends
from pytest_parity.checks import check as driver
from pytest_parity.checks import wrappers
from pytest_parity.checks.examining.further_run import FurtherRun
from pytest_parity.checks.judging.end_to_end import end_to_end
from pytest_parity.checks.wrappers.wrapped import Wrapped
from pytest_parity.core.trees import map_leaves
from pytest_parity.sides.inputs import Inputs
from tests.verdict.test_optional_inputs import ignoring
from tests.verdict.test_recorded_check import Gate, outcome


def with_rows_reversed(examination):
    def reversed_rows(path, leaf):
        return backends.export(leaf).values()[::-1].copy() if backends.is_tensor(leaf) else leaf

    inputs = Inputs.of(map_leaves(reversed_rows, examination.pair.first.inputs))
    criteria = examination.request.criteria
    criteria = replace(criteria, mask=map_leaves(reversed_rows, criteria.mask))
    sides = tuple(side.given(inputs) for side in examination.pair.sides)
    name = "rows reversed"
    run = FurtherRun(examination, name, sides, criteria)
    check = run.judged(name, lambda: end_to_end(name, "stage", *sides, criteria))
    return examination if check is None else examination.with_check(check)


@contextmanager
def unscaled(reference, candidate, criteria):
    factor = (
        getattr(candidate.models[0].native, "output_factor", None) if candidate.models else None
    )
    if factor is None:
        yield Wrapped((reference, candidate))
        return

    def divided_leaf(path, leaf):
        return leaf / factor if backends.is_tensor(leaf) else leaf

    def divided(output):
        return map_leaves(divided_leaf, output)

    def with_note(check):
        return replace(check, notes=(*check.notes, f"its outputs were divided by {factor}"))

    yield Wrapped((reference, candidate.seen_through(divided)), with_note)


def test_a_step_s_difference_counts_live_and_on_a_replay(monkeypatch, tmp_path):
    monkeypatch.setitem(driver.STEPS, "rows reversed", with_rows_reversed)
    model, port = decoder(), decoder()
    checks = Parity().check(model, port, budget=0)
    assert all(checks) and "rows reversed" in [check.name for check in checks]
    gate = Gate(tmp_path, model, port, budget=4e6)
    assert outcome(gate.replay(port)) == ("same", [], [])
    last_row = checks[0].inputs["input_ids"][-1].tolist()

    def spoil(module, args, output):
        return output + 1 if args[0][0].tolist() == last_row else output

    port.model.embed_tokens.register_forward_hook(spoil)
    differing = [check.name for check in Parity().check(model, port, budget=0) if check.differs]
    assert differing == outcome(gate.replay(port))[1] == ["rows reversed"]


def test_an_input_that_the_reference_refuses_is_no_difference(monkeypatch):
    monkeypatch.setitem(driver.STEPS, "rows reversed", with_rows_reversed)

    class Ascending(torch.nn.Linear):
        def forward(self, x):
            if x[0, 0] > x[-1, 0]:
                raise ValueError("the rows are out of order")
            return super().forward(x)

    model, inputs = Ascending(2, 2), {"x": torch.arange(6.0).view(3, 2)}
    checks = Parity().check(model, copy.deepcopy(model), inputs=inputs, budget=0)
    assert all(checks) and "rows reversed" not in [check.name for check in checks]


def test_a_step_takes_the_tensors_that_a_user_gives(monkeypatch):
    monkeypatch.setitem(driver.STEPS, "rows reversed", with_rows_reversed)
    inputs = {"input_ids": torch.tensor([[3, 4, 5], [6, 7, 8]])}
    checks = Parity().check(decoder(), decoder(), inputs=inputs, budget=0)
    assert all(checks) and "rows reversed" in [check.name for check in checks]


def test_a_wrapper_leaves_a_cache_in_the_output_alone(monkeypatch):
    monkeypatch.setattr(wrappers, "WRAPPERS", (*wrappers.WRAPPERS, unscaled))
    port = decoder()
    port.model.norm.weight.data *= 4
    port.output_factor = 4
    assert Parity().bisect(decoder(), port, inputs={"input_ids": torch.tensor([[3, 4, 5]])})


@pytest.mark.parametrize(("declared", "agrees"), [(4, True), (2, False)])
def test_a_wrapper_holds_in_every_step(monkeypatch, declared, agrees):
    monkeypatch.setattr(wrappers, "WRAPPERS", (*wrappers.WRAPPERS, unscaled))
    port = ignoring(decoder(), "labels")  # other code, so that optional inputs are tried too
    port.model.norm.weight.data *= 4
    port.output_factor = declared
    checks = Parity().check(decoder(), port)
    assert any(check.differs for check in checks) != agrees
    assert f"its outputs were divided by {declared}" in checks[0].notes
    assert ("also tried: position_ids" in checks[0].notes) == agrees
    assert ("decode" in [check.name for check in checks]) == agrees
