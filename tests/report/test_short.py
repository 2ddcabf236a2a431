"""The short report of a failure: the fix first, and only what matters."""

import json
import re
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from pytest_parity import Parity, load
from pytest_parity.checks.judging import setups
from pytest_parity.report.html_report import html_report
from pytest_parity.report.json_report import check_from, to_data
from pytest_parity.report.outcomes import ReportedTest, RunReport
from pytest_parity.report.terminal import render
from pytest_parity.report.verdict import verdict
from pytest_parity.results import Check, Finding, Line, Row, Setup
from pytest_parity.verdict.gaps import Gap
from pytest_parity.verdict.kinds import GapKind

LINES = (
    Line("reference", "/original.py", 7, "x = self.norm(x)"),
    Line("candidate", "/port.py", 30, "x = self.ln_1(x)", concerned=True),
    Line("candidate", "/port.py", 12, "self.ln_1 = Norm(eps=config.eps)", concerned=True),
    Line("candidate", "/port.py", 28, "mask = causal_mask(x)"),
)
EPSILON = Finding(
    "norm", "h.0.ln_1", "norm-epsilon", True, "1e-06 against 1e-05", 1.4e-4, 7.4e-8, lines=LINES
)
EPSILON = replace(EPSILON, inputs_agree=True)
WEIGHTS = Check("weights", "weights", (Row("w", True),), notes=("paired by name",))


def failed(*findings, **fields):
    row = Row("logits", False, (2, 9), "float32", compared=18, over=18, max=3.2e-3)
    return Check("bisect", "bisect", (row,), findings, **fields)


def with_a_setting():
    places = [f"h.{layer}.ln_{norm}" for layer in range(6) for norm in (1, 2)]
    findings = (replace(EPSILON, candidate=place, setting=("eps", 1e-5)) for place in places)
    return failed(*findings, notes=("inputs: ids (2, 9)",))


def test_the_fix_comes_first_and_the_rest_is_behind_verbose():
    checks = [with_a_setting(), WEIGHTS, Check("tokenizers", "tokenizers", (Row("ids", True),))]
    assert verdict(checks, ["hf:a", "hf:b"], []).splitlines() == [
        "DIFFERENT: 1 fault, in h.{0..5}.ln_{1,2}",
        "",
        "  fix     set eps=1e-05 in the candidate's config (confirmed)",
        "  cause   norm-epsilon: 1e-06 against 1e-05",
        "  at      port.py:12  self.ln_1 = Norm(eps=config.eps)",
        "  error   1.4e-04 at the first place, 1,900 times its rounding noise; 3.2e-03 in the logits",  # noqa: E501
        "",
        "  weights and tokenizers agree",
    ]
    in_full = verdict(checks, ["hf:a", "hf:b"], [], verbose=True)
    for rest in (
        "causal_mask",
        "original.py:7",
        "DIVERGED",
        "paired by name",
        "ids (2, 9)",
        "hf:b",
    ):
        assert rest in in_full


def test_only_a_confirmed_cause_at_a_sure_place_loses_lines():
    report = render([failed(EPSILON)])
    assert re.findall(r"\w+\.py:\d+", report) == ["port.py:30", "port.py:12", "original.py:7"]
    for doubt in ({"confirmed": False}, {"cause": "unknown"}, {"inputs_agree": False}):
        report = render([failed(replace(EPSILON, details=("agrees up to h.0",), **doubt))])
        assert all(line.text in report for line in LINES) and "agrees up to h.0" in report


def test_nothing_that_qualifies_a_verdict_is_hidden():
    gaps = tuple(Gap(GapKind.SETTING, name, facts=("1", "2"), state="caveat") for name in "abcde")
    checks = [replace(with_a_setting(), gaps=gaps), replace(WEIGHTS, caveats=("half were read",))]
    said = " ".join(verdict(checks, ["a", "b"], ["no config"]).split())
    assert all(gap.message in said for gap in gaps)
    assert "weights: half were read" in said and "warning no config" in said


def test_a_fix_in_words_stands_in_for_a_setting():
    check = failed(replace(EPSILON, fix="pass eps=1e-05"))
    assert render([check]).splitlines()[2] == "  fix     pass eps=1e-05 (confirmed)"
    assert check_from(json.loads(json.dumps(to_data(check)))).findings[0].fix == "pass eps=1e-05"
    assert "pass eps=1e-05 (likely)" in render(
        [failed(replace(check.findings[0], confirmed=False))]
    )
    assert "pass eps" not in render([failed(replace(check.findings[0], setting=("eps", 1e-5)))])


def test_a_fix_leads_though_nothing_was_placed():
    check = failed(Finding("logits", "logits", "mask", True, "too wide", setting=("window", 8)))
    assert render([replace(check, kind="probe")]).splitlines()[2:4] == [
        "  fix     set window=8 in the candidate's config (confirmed)",
        "  cause   mask: too wide",
    ]


def test_the_page_leads_with_the_same_and_users_text_stays_text():
    setup = Setup("candidate", (("name", "<b>"),))
    check = failed(replace(EPSILON, fix="use <script>"), setups=(setup,))
    page = html_report(RunReport([ReportedTest("test", "failed", checks=[check])], False, []))
    lead = page.partition("<table")[0]
    assert re.findall("<dt>(.*?)</dt>", lead) == ["Fix", "Cause", "At", "Error", "In"]
    assert "use &lt;script&gt;" in lead and "name=&lt;b&gt;" in lead and "<script>" not in page
    assert "causal_mask" not in lead and "causal_mask" in page


class Block(nn.Module):
    def __init__(self, eps):
        super().__init__()
        torch.manual_seed(0)
        self.before = nn.LayerNorm(8, eps=eps)
        self.mix = nn.Linear(8, 8)
        self.after = nn.LayerNorm(8, eps=eps)

    def forward(self, x):
        x = self.before(x)
        x = self.mix(x)
        return self.after(x)


X = np.linspace(-1, 1, 48, dtype=np.float32).reshape(6, 8) ** 3


def test_one_epsilon_in_norms_of_other_names_is_one_fault():
    report = str(Parity().bisect(Block(1e-5), Block(1e-3), inputs=X))
    assert report.startswith("parity: 1 fault, in {before,after}\n")
    assert "self.before = nn.LayerNorm" in report and "self.mix" not in report


def test_the_sides_options_and_versions_are_given_where_they_differ(monkeypatch):
    spec, shared = "py:torch.nn:LayerNorm", {"normalized_shape": 8}
    reference, candidate = load(spec, **shared), load(spec, eps=0.1, **shared).double()

    def versions(model):
        return ["norms 1.0" if model is reference else "norms 2.0", "Python 3"]

    versions.__module__ = setups.conventions.__name__
    monkeypatch.setattr(setups.conventions, "versions", versions)
    check = Parity().stage("y", reference, candidate, inputs=X)
    assert "the reference runs with dtype=float32, norms 1.0\n" in str(check)
    assert "the candidate runs with eps=0.1, dtype=float64, norms 2.0\n" in str(check)
    assert check_from(json.loads(json.dumps(to_data(check)))).setups == check.setups
    assert not Parity().stage("y", reference, load(spec, **shared), inputs=X).setups


def test_an_exception_that_quotes_a_tensor_loses_its_values():
    def refuse(x):
        raise ValueError(f"{x!r} has not the shape [6, 9]")

    report = str(Parity().stage("y", np.exp, refuse, inputs=X))
    assert "array([...], dtype=float32) has not the shape [6, 9]" in report
