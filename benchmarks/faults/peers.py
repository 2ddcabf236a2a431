"""What a porter would use instead: `allclose` on the output, and pytest-torch if installed."""

from __future__ import annotations

import importlib.util
import time

import numpy as np
import torch

from benchmarks.faults.case import Case, Port
from benchmarks.faults.outputs import as_tensors, candidate_output, reference_output
from benchmarks.faults.scoring import Claim, Score

TOLERANCES = (1e-2, 1e-3, 1e-4, 1e-5)


def score_peers(case: Case, port: Port) -> dict[str, Score]:
    """The score of each peer that can run this case."""
    start = time.perf_counter()
    reference, candidate = reference_output(port), candidate_output(port)
    seconds = time.perf_counter() - start
    scores = {
        f"allclose, atol {atol:.0e}": Score(
            case, bool(np.allclose(candidate, reference, atol=atol)), seconds=seconds
        )
        for atol in TOLERANCES
    }
    in_torch = all(isinstance(model, torch.nn.Module) for model in (port.reference, port.candidate))
    if in_torch and importlib.util.find_spec("pytest_torch"):
        scores["localize_divergence"] = _localize(case, port)
    return scores


class _Called(torch.nn.Module):
    """pytest-torch calls both models alike, so each side's own call goes in a wrapper."""

    def __init__(self, model, call):
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *inputs):
        return self.call(self.model, *inputs)


def _localize(case: Case, port: Port) -> Score:
    """With its defaults and no name map. Its answer is the first layer that it says diverged."""
    from pytest_torch.divergence import localize_divergence

    start = time.perf_counter()
    first = localize_divergence(
        _Called(port.reference, port.ref_call),
        _Called(port.candidate, port.cand_call),
        as_tensors(port),
    ).first
    claims = (Claim(first.name.removeprefix("model.")),) if first else ()
    return Score(case, first is None, claims, time.perf_counter() - start)
