"""Scores the cases of one part, in processes of its own."""

from __future__ import annotations

import multiprocessing
import os
import traceback
import warnings
from collections.abc import Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from benchmarks.score import parts
from benchmarks.score.outcomes import CRASH, Outcome

ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",  # the order of a sum, and so its rounding, depends on the threads
    "TF_CPP_MIN_LOG_LEVEL": "2",
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}


def score_part(
    part: str, cases: Mapping[str, list[str]], jobs: int
) -> Iterator[tuple[str, Outcome]]:
    """Fresh processes, so that a part has the same outcomes alone as after another."""
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        futures = {model: pool.submit(score_model, part, model, cases[model]) for model in cases}
        try:
            for model, future in futures.items():
                try:
                    outcomes = future.result()
                except BrokenProcessPool:
                    died = Outcome([CRASH], report="a process died, in this case or an earlier one")
                    outcomes = [died for _ in cases[model]]
                for name, outcome in zip(cases[model], outcomes, strict=True):
                    yield f"{model}/{name}", outcome
        finally:
            pool.shutdown(cancel_futures=True)  # or Ctrl-C would wait for every case


def score_model(part: str, model: str, names: list[str]) -> list[Outcome]:
    """An exception is the outcome of the case that raised it, and the later cases still run."""
    outcomes: list[Outcome] = []
    with warnings.catch_warnings(action="ignore"):
        try:
            for outcome in parts.named(part).score(model, names):
                outcomes.append(outcome)
        except Exception:
            outcomes.append(Outcome([CRASH], report=traceback.format_exc()))
            if len(outcomes) < len(names):
                outcomes += score_model(part, model, names[len(outcomes) :])
    return outcomes


def cpu_seconds() -> float:
    """Of this process, and of all that it has started and that have ended."""
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system
