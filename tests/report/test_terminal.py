"""The wording of the report in the terminal."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import linear

from pytest_parity import Parity
from pytest_parity.localize.by_value import ByValue
from pytest_parity.report import words
from pytest_parity.report.github import summary
from pytest_parity.report.html_report import html_report
from pytest_parity.report.json_report import check_from, to_data
from pytest_parity.report.outcomes import ReportedTest, RunReport
from pytest_parity.report.summary import section
from pytest_parity.report.terminal import headline, render
from pytest_parity.results import Check, Finding, Row
from tests.localize import ports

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


def lines_of(*checks, verbose=False):
    report = render(checks, verbose=verbose)
    assert max(map(len, report.splitlines())) <= 100, report
    return [re.sub(" +", " ", line).strip() for line in report.splitlines()]


def compare(ref, cand, **how):
    return Parity().compare("x", ref, cand, **how)


def test_a_missing_key_is_named_on_one_line_and_is_no_tensor():
    lines = lines_of(compare({"a": X, "b": X}, {"a": X + 0}))
    assert lines[3] == "x 1 tensor - DIVERGED"
    assert lines[5].startswith("x, b: only the reference has 'b'")


def test_what_is_left_out_is_named_for_what_it_is():
    ref, cand = (dict.fromkeys("abcd", X + step) for step in (0, 1))
    assert lines_of(compare(ref, cand))[-1] == "... and 1 more diverging output: d"
    assert "... and 1 more diverging weight: d" in lines_of(Parity().weights(ref, cand))


def test_strings_are_not_counted_in_elements():
    lines = lines_of(compare("cat", "hat"))
    assert lines[3:] == [
        "x str - exact DIVERGED",
        "",
        "x: the strings differ",
        "reference 'cat', candidate 'hat'",
    ]


def test_no_tolerance_is_offered_for_token_ids():
    report = str(compare(np.arange(4), np.arange(4) * 2))
    assert "worst at [3]: reference 3, candidate 6" in report and "would pass" not in report


def test_a_metrics_tolerance_stands_beside_its_figure():
    lines = lines_of(compare(X, X + np.float32(0.0155), metric="mean", atol=1e-3))
    assert lines[5].endswith("mean 1.5e-02 across 3,200 elements; would pass at atol 1.6e-02")
    assert lines[6].startswith("largest |diff| at [") and "would pass" not in lines[6]


def test_a_side_that_disagrees_with_itself_has_no_limit():
    check = Parity().stage("x", torch.nn.Identity(), torch.nn.Dropout(), inputs=X)
    assert lines_of(check)[3].endswith("(not measured) DIVERGED")
    assert "would pass" not in str(check) and "elements over" not in str(check)


def test_an_exception_is_wrapped():
    lines = lines_of(Parity().stage("x", np.exp, lambda x: int("word " * 30), inputs=X))
    assert lines[5] == "x: the candidate raised ValueError"
    assert lines[6].startswith('File "tests/report/test_terminal.py"')


@pytest.mark.parametrize("factor", [1, 1.00003, 1.01])
def test_a_measured_limit_agrees_with_the_share_that_was_used(factor):
    reference, candidate = ports.encoders(1)
    (row,) = ports.bisect(reference, ports.scaled(candidate, "out", factor)).rows
    assert row.allowed.source == "measured" and row.ok == (factor == 1)
    assert row.max / row.allowed.atol == pytest.approx(row.used)


def test_a_verdict_from_float64_says_so_and_offers_no_tolerance():
    reference, candidate = ports.encoders(1)
    candidate.bfloat16().tower[0].feed.approximate = "tanh"
    check = Parity().stage("x", reference, lambda x: candidate(x.bfloat16()), inputs=ports.X)
    assert lines_of(check)[3].endswith("(measured) DIVERGED in float64")
    assert "would pass" not in str(check) and "0 of" not in str(check)


class TestBisect:
    @pytest.fixture
    def check(self):
        return ports.bisect(ports.reference(), ports.faulty_candidate())

    def test_each_fault_leads_with_its_cause_and_the_output_follows(self, check):
        lines = lines_of(check)
        assert lines[0] == "parity: 2 faults, in tower.0.mix.value and tower.2.feed"
        assert lines[2] == "fault 1, in tower.0.mix.value"
        assert lines[3].startswith("fix fill tower.0.mix.value.")
        assert "from its counterpart in the reference's layers.0.v" in " ".join(lines[3:5])
        assert any(line.startswith("cause weight-differs: ") for line in lines[4:6])
        second = lines.index("fault 2, in tower.2.feed")
        assert re.fullmatch(r"at tests/localize/ports.py:\d+", lines[second - 3])
        assert re.fullmatch(r"error .*000 times its rounding noise", lines[second - 2])
        assert re.fullmatch(r"in the end: \S+ in the output", lines[-3])
        assert lines[-1] == "bisect: judged 100% of parameters and 35 of 35 layer calls"

    def test_verbose_adds_every_line_the_output_and_the_table(self, check):
        lines = lines_of(check, verbose=True)
        assert "place tower.0.mix.value" in lines
        assert re.fullmatch(r"ports.py:\d+ .*self\.v\b.*", lines[lines.index("ref layers.0.v") + 1])
        assert any(
            line.endswith("000 times its rounding noise; its inputs agree") for line in lines
        )
        at = next(
            n for n, line in enumerate(lines) if line.startswith("output: float32 (2, 7, 10)")
        )
        assert lines[at + 1].startswith("worst") and lines[-3].endswith("(measured) DIVERGED")

    def test_after_another_failure_it_has_a_title(self, check):
        lines = lines_of(compare(X, -X), check)
        assert lines[0] == "parity: 'x' is the first of 2 diverging checks"
        assert lines[lines.index("bisect:") + 1] == "fault 1, in tower.0.mix.value"
        assert "... and 1 more fault, in tower.2.feed" in lines

    def test_inputs_with_no_counterpart_are_not_said_to_agree(self, monkeypatch):
        reference, candidate = (
            ports.Calling(lambda m, x: m.b(m.a(x).relu()), **ports.linears("ab")) for _ in "rc"
        )
        # As against a recording, whose operations are not known.
        monkeypatch.setattr(ByValue, "evidence", None)
        check = ports.bisect(
            reference,
            ports.scaled(candidate, "a"),
            ref_call=lambda m, x: linear(linear(x, *m.a.parameters()).relu(), *m.b.parameters()),
        )
        assert "has no counterpart" in str(check) and "inputs agree" not in str(check)

    def test_a_fault_that_shows_only_inside_does_not_blame_the_output(self):
        reference, candidate = ports.encoders(1)
        candidate.tower[0].pre_mix.eps = 1e-6
        check = ports.bisect(reference, candidate, ports.X * 100)
        said = " ".join(lines_of(check))
        assert "too little to tell from rounding on these inputs" in said
        assert "the outputs are within their limit on these inputs" in said
        lines = lines_of(check, verbose=True)
        assert any(line.endswith("(measured) DIVERGED inside") for line in lines)
        assert "output: within its tolerance on these inputs; the fault is inside" in lines

    def test_a_pass_says_whether_it_saw_inside(self):
        check = ports.bisect(*ports.encoders(1))
        assert headline([check]) == "parity: bisect finds no fault"
        whole = ports.bisect(torch.nn.Tanh(), torch.nn.Tanh())
        assert headline([whole]) == "parity: the outputs agree, but nothing inside could be judged"


def placed(*faults):
    found = (
        Finding("r", place, cause, True, message, 0.1, 1e-7, details=("wrong before <x>",))
        for place, cause, message in faults
    )
    return Check("bisect", "bisect", (Row("", True),), tuple(found))


def test_one_mistake_in_every_layer_is_told_once_and_hides_no_other():
    every = [(f"blocks.{n}.attn", "offset", f"blocks.{n}.bias is added twice") for n in range(12)]
    check = placed(*every, ("blocks.12.attn", "offset", "it adds 2"), ("head", "scale", "halved"))
    lines = lines_of(check)
    assert lines[0] == "parity: 3 faults, in blocks.{0..11}.attn, blocks.12.attn and head"
    assert [line for line in lines if line.startswith("fault")] == [
        "fault 1, in blocks.{0..11}.attn",
        "fault 2, in blocks.12.attn",
        "fault 3, in head",
    ]
    assert "much the same" not in " ".join(lines)
    page = html_report(RunReport([ReportedTest("test", checks=[check])], False, []))
    cards = re.findall("<dl>.*?</dl>", page, re.DOTALL)
    assert len(cards) == 3 and "blocks.{0..11}.attn" in cards[0]
    assert "wrong before &lt;x&gt;" in cards[0]


def test_faults_with_other_figures_are_not_called_the_same():
    check = placed(("a.0", "scale", "multiply by 0.5"), ("a.1", "scale", "multiply by 0.25"))
    assert "this is for a.0; the others are much the same" in lines_of(check)


def test_headlines_speak_of_stages_only_for_stages():
    same, other = (Parity().weights({"w": X}, {"w": X + d}) for d in (0, 1))
    stage = compare(X, X + 0)
    for checks, said in (
        ([stage], "1 stage agrees"),
        ([stage, stage], "2 stages agree"),
        ([same], "the weights agree"),
        ([same, stage], "2 checks pass"),
        ([stage, other], "the weights differ"),
        ([other, other], "the weights differ (the first of 2 failed checks)"),
        ([replace(other, kind="decode")], "decoding diverges"),
    ):
        assert headline(checks) == f"parity: {said}"


def test_reports_of_a_run_speak_of_stages_only_for_stages():
    stage, weights = compare(X, X + 0), Parity().weights({"w": X}, {"w": X + 0})
    for checks, noun, other in (
        ([stage] * 2, "stage", "check"),
        ([stage, weights], "check", "stage"),
    ):
        run = RunReport([ReportedTest("test", checks=checks)], True, [])
        page = re.sub("<style>.*</style>|<[^>]*>", " ", html_report(run), flags=re.DOTALL)
        for text in (page, summary(run), " ".join(line for line, _ in section(run))):
            assert f"2 of 2 {noun}s in agreement" in text and other not in text.lower()
