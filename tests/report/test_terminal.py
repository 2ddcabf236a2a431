"""The wording of the report on stages."""

import json
import re

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pytest_parity import Parity
from pytest_parity.report import words
from pytest_parity.report.data import check_from, to_data
from pytest_parity.report.terminal import render

X = np.linspace(1, 2, 2 * 50 * 32, dtype=np.float32).reshape(2, 50, 32)


def diverging():
    cand = X.copy()
    cand[0, 17, 4] += 0.036
    cand[1, 3, 2] -= 0.002
    parity = Parity()
    parity.compare("features", X, X + np.float32(2.5e-4), atol=1e-3)
    parity.compare("encoder", X, cand, atol=1e-3, mask=np.arange(50) < [[50], [40]])
    parity.stage("logits", np.exp, lambda x: np.exp(x) * np.nan, inputs=X)
    return parity


def test_the_first_lines_say_where_to_look():
    report = diverging().report()
    lines = [re.sub(" +", " ", line).strip() for line in report.splitlines()]
    assert lines[0] == "parity: 'encoder' is the first of 2 diverging stages"
    for expected in (
        "features (2, 50, 32) 2.5e-04 atol 1e-03 (given) ok 25% of limit",
        "encoder (2, 50, 32) 3.6e-02 atol 1e-03 (given) DIVERGED",
        "encoder: float32 (2, 50, 32), 2 of 2,880 compared elements over; 320 masked",
        "worst at [0, 17, 4]: reference 1.1713, candidate 1.2073; would pass at atol 3.7e-02",
    ):
        assert expected in lines, report
    assert max(map(len, report.splitlines())) <= 100


@given(st.floats(1e-300, 1e300))
def test_the_tolerance_that_would_pass_does(error):
    assert error <= float(words.at_least(error)) <= error * 1.11


def test_long_runs_are_folded_and_no_tensor_is_printed():
    parity = Parity()
    for layer in range(100):
        parity.compare(f"layer {layer}", X, X + 0)
    parity.compare("all", [X] * 200, [X + 1] * 200)
    report = parity.report()
    assert "96 more agree" in report and len(report.splitlines()) < 50


def test_users_text_stays_on_its_line():
    report = str(Parity().compare("a\nb\x1b[2J", "the\ncat " * 50, "the\ncat " * 49 + "the\nhat"))
    assert "\x1b" not in report and "'a\\nb\\x1b[2J' diverges" in report and "hat" in report


def test_checks_survive_the_journey_as_strict_json():
    checks = diverging().checks
    arrived = json.loads(json.dumps(to_data(checks), allow_nan=False))
    assert render([check_from(data) for data in arrived]) == render(checks)
