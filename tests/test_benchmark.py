"""A slice of the fault benchmark: real weights, independent ports and known answers."""

import importlib
from pathlib import Path

import pytest

import benchmarks
from benchmarks import seeds
from benchmarks.faults import cases, family_names, golden, score

pytestmark = pytest.mark.slow

SLICE = golden.tested_slice(cases())


@pytest.mark.parametrize("case", SLICE, ids=lambda case: case.id)
def test_the_verdict_places_and_causes_are_those_of_the_golden_file(case):
    result = score(case)
    assert result.ok is (not case.faults), result.report
    assert golden.answer(result) == golden.read()[case.id], result.report
    assert not [claim for _, claim in result.misnamed if claim.confirmed], result.report
    if case.quick:
        assert not result.missed and not result.extra, result.report


def test_the_golden_file_has_every_case_and_the_slice_every_family():
    assert set(golden.read()) == {case.id for case in cases()}
    assert {case.family for case in SLICE} == set(family_names())


def test_the_rounding_of_keys_that_cannot_be_patched_counts_as_noise():
    (trial,) = seeds.trials("gpt2/correct-no-key-bias", [112])
    assert trial.bisect, str(trial.bisect)


@pytest.mark.parametrize("port", ["rotary/correct", "gpt2/correct", "roberta/correct"])
def test_fresh_inputs_raise_no_false_alarm_on_one_or_two_threads(port):
    trials = list(seeds.trials(port, range(1000, 1004)))
    assert {trial.threads for trial in trials} == {1, 2}
    for trial in trials:
        assert trial.stage, f"seed {trial.seed}: {trial.stage}"
        assert trial.bisect, f"seed {trial.seed}: {trial.bisect}"


@pytest.mark.parametrize(
    "script", sorted(Path(benchmarks.__file__).parent.glob("[a-z]*.py")), ids=lambda path: path.stem
)
def test_each_speed_benchmark_still_imports(script):
    assert importlib.import_module(f"benchmarks.{script.stem}").__doc__
