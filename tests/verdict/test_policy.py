"""The policy, and the names and words of gaps."""

import re
import shlex
import typing
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_parity import UsageError
from pytest_parity.verdict.causes import Cause
from pytest_parity.verdict.gaps import Gap
from pytest_parity.verdict.kinds import GapKind
from pytest_parity.verdict.policy import Claim, decide, may_hide_a_difference, overall

DOCS = Path(__file__).parents[2] / "docs"
OUTPUT, INPUT = Gap(GapKind.OUTPUT, "end", "reference"), Gap(GapKind.INPUT, "mask", "candidate")
BLOCKING = [kind for kind in GapKind if may_hide_a_difference(Gap(kind))]


def verdict(claim, *gaps, differs=False):
    return decide(differs, claim.weighed(gaps, refuted=differs))


def test_a_gap_stops_only_a_claim_of_sameness():
    assert verdict(Claim.of_sameness(None), OUTPUT) == "unsure"
    assert verdict(Claim(), OUTPUT) == "same"
    assert verdict(Claim.of_sameness(None), Gap(GapKind.NOT_UPCAST), Gap(GapKind.SPARE)) == "same"


def test_a_name_accepts_one_gap_and_never_a_difference():
    claim = Claim.of_sameness("output:end")
    assert verdict(claim, OUTPUT) == "same"
    assert verdict(claim, OUTPUT, INPUT) == "unsure"
    assert verdict(Claim.of_sameness("output"), OUTPUT) == "unsure"
    assert verdict(claim, OUTPUT, differs=True) == "different"


def test_a_difference_outweighs_a_gap_and_nothing_is_no_pass():
    assert overall(["same", "unsure", "different"]) == "different"
    assert overall(["same", "unsure"]) == overall([]) == "unsure"


def test_a_misspelt_name_is_refused():
    with pytest.raises(UsageError, match="did you mean 'layers'"):
        Claim.of_sameness(["layer"])


@given(st.text())
def test_any_subject_gives_a_name_that_a_shell_and_the_policy_take(subject):
    gap = Gap(GapKind.FILE, subject)
    assert shlex.split(gap.name) == [gap.name] and not re.search(r"[$`*?;&|<>(){}\[\]]", gap.name)
    assert verdict(Claim.of_sameness(gap.name), gap) == "same"


@pytest.mark.parametrize("kind", GapKind)
def test_each_kind_has_words_and_survives_json(kind):
    gap = Gap(kind, "{x}", "reference", ("{0}",) * 4)
    assert gap.message and Gap.from_json(gap.as_json()) == gap
    assert gap.remedy or kind not in BLOCKING or kind is GapKind.DIFFERENCE


def test_the_manual_lists_each_gap_and_cause():
    gaps, causes = ((DOCS / page).read_text() for page in ("verdicts.md", "causes.md"))
    assert [kind for kind in BLOCKING if not re.search(f"`{kind}[`:]", gaps)] == []
    assert [cause for cause in typing.get_args(Cause) if f"`{cause}`" not in causes] == []
