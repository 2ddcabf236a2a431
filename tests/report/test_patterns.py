"""Names of layers, folded into patterns."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_parity.report.patterns import folded


def expanded(pattern):
    """As a shell does it, the innermost braces first."""
    braces = re.search(r"\{([^{}]*)\}", pattern)
    if not braces:
        return {pattern}
    if ends := re.fullmatch(r"(\d+)\.\.(\d+)", braces[1]):
        choices = map(str, range(int(ends[1]), int(ends[2]) + 1))
    else:
        choices = braces[1].split(",")
    before, after = pattern[: braces.start()], pattern[braces.end() :]
    return {name for choice in choices for name in expanded(before + choice + after)}


@pytest.mark.parametrize(
    "patterns",
    [
        ["transformer.h.{0..11}.ln_{1,2}"],
        ["layers.{{0..2},5}.{k,q}_proj"],
        ["layers.{0,1}.{input,post_attention}_layernorm", "norm"],
        ["h.0.a", "h.1.b"],
        ["/block{1,2}_conv{1..3}/Conv"],
        ["step_{007,008,009}"],
    ],
)
def test_names_fold_as_far_as_they_can(patterns):
    assert folded(sorted(name for pattern in patterns for name in expanded(pattern))) == patterns


PARTS = st.sampled_from(["0", "1", "2", "3", "01", "10", "ln_1", "ln_2", "ln", "q_proj", "k_proj"])


@settings(max_examples=60)
@given(st.lists(st.lists(PARTS, min_size=1, max_size=3).map(".".join), max_size=20))
def test_a_pattern_names_those_places_and_no_others(names):
    again = [name for pattern in folded(names) for name in expanded(pattern)]
    assert sorted(again) == sorted(set(names))


def test_a_name_with_braces_or_commas_of_its_own_is_not_folded():
    assert folded(["a,b.0", "a,b.1", "{x}.0", ""]) == ["a,b.0", "a,b.1", "{x}.0", ""]
