"""The quick part of the fault benchmark: real weights, independent ports and known answers."""

import pytest

from benchmarks import seeds
from benchmarks.faults import cases, score

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("case", cases(quick=True), ids=lambda case: case.id)
def test_every_fault_is_placed_and_nothing_else_is_claimed(case):
    result = score(case)
    assert result.ok is (not case.faults), result.report
    assert not result.missed and not result.extra, result.report
    assert not [claim for _, claim in result.misnamed if claim.confirmed], result.report


def test_the_rounding_of_keys_that_cannot_be_anchored_counts_as_noise():
    (trial,) = seeds.trials("gpt2/correct-no-key-bias", [112])
    assert trial.bisect, str(trial.bisect)


@pytest.mark.parametrize("port", ["rotary/correct", "gpt2/correct", "roberta/correct"])
def test_fresh_inputs_raise_no_false_alarm_on_one_or_two_threads(port):
    trials = list(seeds.trials(port, range(1000, 1004)))
    assert {trial.threads for trial in trials} == {1, 2}
    for trial in trials:
        assert trial.stage, f"seed {trial.seed}: {trial.stage}"
        assert trial.bisect, f"seed {trial.seed}: {trial.bisect}"
