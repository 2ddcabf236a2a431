"""Runs `bisect` or `probe` on the zoo's ports, and holds its verdicts against the answers."""

from __future__ import annotations

import inspect
import traceback
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from benchmarks.zoo.architectures import Architecture, Unfit
from benchmarks.zoo.variants import Port, port_of
from pytest_parity import Check, Parity

WRONG = ("false pass", "false alarm", "crash")
MIN_JUDGED = 0.95


@dataclass(frozen=True)
class Score:
    architecture: str
    kind: str
    variant: str
    verdict: str  # "right", one of `WRONG`, or "unfit" where there is no certain answer
    judged: float | None = None  # the share of the candidate's parameters, in a correct port
    placed: bool | None = None  # the first finding is the wrong weight's module, or next to it
    report: str = ""
    confirmed: bool | None = None  # the first finding's cause, in a faulty port

    @property
    def id(self) -> str:
        return f"{self.architecture}/{self.variant}"


@contextmanager
def quietly() -> Iterator[None]:
    transformers.logging.set_verbosity_error()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def score_all(
    architecture: Architecture, variants: Iterable[str], probe: bool = False
) -> list[Score]:
    with quietly():
        return [_score(architecture, variant, probe) for variant in variants]


def _score(architecture: Architecture, variant: str, probe: bool) -> Score:
    case = architecture.name, architecture.kind, variant
    try:
        port = port_of(architecture, variant)
    except Unfit as why:
        return Score(*case, "unfit", report=str(why))
    try:
        check = (Parity().probe if probe else Parity().bisect)(
            port.reference,
            port.candidate,
            inputs=_with_mask(port) if probe else port.inputs,
            ref_call=port.ref_call,
            cand_call=port.cand_call,
            mask=port.mask,
        )
    except Exception:
        return Score(*case, "crash", report=traceback.format_exc())
    if port.wrong_weight:
        return _of_a_fault(case, port, check)
    verdict = "right" if check.ok else "false alarm"
    judged = None if probe else _share_judged(check)
    return Score(*case, verdict, judged=judged, report=str(check))


def _of_a_fault(case: tuple[str, str, str], port: Port, check: Check) -> Score:
    report = f"{port.wrong_weight} is wrong\n{check}"
    if check.ok:
        return Score(*case, "false pass", placed=False, report=report)
    first = check.findings[0]
    placed = _is_placed(first.candidate, port)
    return Score(*case, "right", placed=placed, confirmed=first.confirmed, report=report)


def _share_judged(check: Check) -> float:
    if not check.coverage:
        return 0.0
    return check.coverage.parameters / check.coverage.total_parameters


def _with_mask(port: Port) -> dict[str, Any]:
    """As a tokenizer gives it, so that there is something to pad."""
    taken = inspect.signature(port.reference.forward).parameters
    if "input_ids" not in port.inputs or "attention_mask" not in taken:
        return port.inputs
    return {"attention_mask": torch.ones_like(port.inputs["input_ids"]), **port.inputs}


def _is_placed(place: str | None, port: Port) -> bool:
    """At a module that holds the weight, under any of its names, or at the one above."""
    wrong = port.candidate.get_parameter(port.wrong_weight)
    names = (n for n, w in port.candidate.named_parameters(remove_duplicate=False) if w is wrong)
    owners = {name.rpartition(".")[0] for name in names}
    return place in owners or place in {owner.rpartition(".")[0] for owner in owners}
