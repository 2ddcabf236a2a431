"""`make score`: what counts as worse, what is drawn, and that a worse case fails the run."""

import json
import logging
from types import SimpleNamespace

import pytest
import torch

from benchmarks.score import expectations, parts, running
from benchmarks.score.__main__ import main
from benchmarks.score.draw import Draw
from benchmarks.score.outcomes import (
    CRASH,
    FALSE_ALARM,
    FALSE_PASS,
    MISPLACED,
    UNCONFIRMED,
    UNFIT,
    UNSURE,
    Outcome,
    Trend,
    trend,
)
from benchmarks.score.pairs.asking import bisect, counting_runs

RIGHT = Outcome()
NAMES = [f"model{number}" for number in range(50)]


def flawed(*flaws):
    return Outcome(list(flaws))


def counted(reference, candidate, **facts):
    return Outcome(facts=facts, runs={"reference": reference, "candidate": candidate})


@pytest.mark.parametrize(
    ("stored", "now", "expected"),
    [
        (RIGHT, Outcome(report="other words"), Trend.SAME),
        (flawed(FALSE_ALARM), flawed(FALSE_ALARM), Trend.SAME),
        (RIGHT, flawed(FALSE_PASS), Trend.WORSE),
        (RIGHT, flawed(UNCONFIRMED), Trend.WORSE),
        (RIGHT, flawed(UNFIT), Trend.WORSE),
        (flawed(MISPLACED), flawed(MISPLACED, MISPLACED), Trend.WORSE),
        (flawed(MISPLACED, UNCONFIRMED), flawed(FALSE_PASS), Trend.WORSE),
        (flawed(MISPLACED), flawed(UNCONFIRMED), Trend.WORSE),
        (flawed(CRASH), flawed(FALSE_PASS), Trend.WORSE),
        (flawed(FALSE_ALARM), flawed(UNFIT), Trend.WORSE),
        (flawed(FALSE_PASS), flawed(MISPLACED), Trend.BETTER),
        (flawed(MISPLACED, UNCONFIRMED), flawed(MISPLACED), Trend.BETTER),
        (counted(5, 5), counted(4, 5), Trend.BETTER),
        (counted(5, 5), counted(1, 6), Trend.WORSE),
        (counted(5, 5, probed=20), counted(4, 4, probed=10), Trend.CHANGED),
        (Outcome([UNSURE], {"gaps": ["recording"]}), Outcome([], {"gaps": []}), Trend.BETTER),
        (None, flawed(MISPLACED), Trend.NEW),
        (None, flawed(FALSE_ALARM), Trend.WORSE),
        (None, flawed(CRASH), Trend.WORSE),
    ],
)
def test_an_outcome_is_held_against_the_stored_one(stored, now, expected):
    assert trend(stored, now) is expected


class TestDraw:
    def test_a_seed_chooses_the_sample_and_a_full_run_takes_all(self):
        assert Draw(1).sample(NAMES, 5) == Draw(1).sample(NAMES, 5) != Draw(2).sample(NAMES, 5)
        assert Draw(full=True).sample(NAMES, 5) == NAMES

    def test_a_new_case_displaces_one_other_at_most(self):
        before, after = Draw().sample(NAMES[1:], 10), Draw().sample(NAMES, 10)
        assert len(set(before) - set(after)) <= 1


class TestTheCommand:
    @pytest.fixture
    def answers(self, monkeypatch, tmp_path):
        """What the one part gives for each of its cases. It runs in this process."""
        answers = {"first": counted(3, 2), "second": RIGHT, "third": flawed(MISPLACED)}

        def score(model, names):
            for name in names:
                if isinstance(answers[name], Exception):
                    raise answers[name]
                yield answers[name]

        def score_part(part, cases, jobs):
            for model, names in cases.items():
                outcomes = running.score_model(part, model, names)
                yield from zip((f"{model}/{name}" for name in names), outcomes, strict=True)

        part = SimpleNamespace(cases=lambda draw: {"model": list(answers)}, score=score)
        monkeypatch.setattr(parts, "NAMES", ("zoo",))
        monkeypatch.setattr(parts, "named", lambda name: part)
        monkeypatch.setattr(running, "score_part", score_part)
        monkeypatch.setattr(running, "ENVIRONMENT", {})
        monkeypatch.setattr(expectations, "FOLDER", tmp_path)
        assert main(["--update"]) == 0
        return answers

    def test_passes_on_what_it_stored_and_lists_what_is_better(self, answers, capsys):
        answers |= {"first": counted(2, 2), "third": RIGHT}
        assert main([]) == 0
        output = capsys.readouterr().out
        assert "better: zoo model/third" in output and "5 stored, 4 now" in output

    def test_fails_and_names_a_case_that_is_worse(self, answers, capsys):
        answers["second"] = flawed(FALSE_PASS)
        assert main([]) == 1
        assert "WORSE: zoo model/second\n  was right\n  now false pass" in capsys.readouterr().out

    def test_an_exception_fails_its_own_case_and_no_other(self, answers, capsys):
        answers["second"] = ZeroDivisionError("in the product")
        assert main([]) == 1
        output = capsys.readouterr().out
        assert "ZeroDivisionError: in the product" in output and "FAILED: 1 of 3" in output

    def test_an_update_keeps_the_cases_that_did_not_run(self, answers, tmp_path):
        answers |= {"second": flawed(UNSURE), "third": RIGHT}
        assert main(["--update", "--case", "*/third"]) == 0
        stored = json.loads((tmp_path / "zoo.json").read_text())
        assert stored["model/second"] == stored["model/third"] == {}

    def test_a_glob_that_matches_nothing_is_no_pass(self, answers):
        with pytest.raises(SystemExit, match="2"):
            main(["--case", "nothing"])


def test_the_count_of_runs_is_the_number_of_calls_of_each_model():
    models = {"reference": torch.nn.Linear(4, 4), "candidate": torch.nn.Linear(4, 4)}
    models["candidate"].load_state_dict(models["reference"].state_dict())
    calls = dict.fromkeys(models, 0)

    def calling(side):
        def call(model, x):
            calls[side] += 1
            return model(x)

        return call

    options = {"ref_call": calling("reference"), "cand_call": calling("candidate")}
    assert bisect(*models.values(), inputs=torch.randn(3, 4), **options).runs == calls


def test_counting_leaves_the_logger_as_it_was():
    logger = logging.getLogger("pytest_parity")
    before = logger.level, logger.propagate, list(logger.handlers)
    with counting_runs():
        pass
    assert (logger.level, logger.propagate, logger.handlers) == before


@pytest.mark.slow
@pytest.mark.parametrize("part", parts.NAMES)
def test_every_case_of_the_default_sample_has_a_stored_outcome(part):
    cases = parts.named(part).cases(Draw())
    drawn = {f"{model}/{name}" for model, names in cases.items() for name in names}
    assert drawn
    assert not drawn - set(expectations.read(part))


@pytest.mark.slow
def test_a_real_pair_is_scored_in_a_process_of_its_own(monkeypatch, capsys):
    monkeypatch.setattr(running, "ENVIRONMENT", {})
    assert main(["--only", "pairs", "--case", "torch/window-*"]) == 0, capsys.readouterr().out
