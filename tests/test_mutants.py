"""The mutant benchmark: its edits, and a slice of its scores."""

import ast

import pytest

from benchmarks.mutants.edits import KINDS, edits_of
from benchmarks.mutants.pairs import names
from benchmarks.mutants.scoring import score_all

SOURCE = """\
def forward(x, y):
    a = x.mean(-1, keepdim=True) * 2.0
    b = f(a, y)
    a = a + b
    if x is None:
        b = a - 1
    return a
"""


def test_each_kind_of_edit_changes_only_lines_that_run():
    edits = list(edits_of(SOURCE, {2, 3, 4, 5, 7}))
    assert {edit.kind for edit in edits} == set(KINDS)
    for edit in edits:
        edited = edit.applied(SOURCE)
        assert ast.dump(ast.parse(edited)) != ast.dump(ast.parse(SOURCE))
        assert edit.start != 6


@pytest.mark.parametrize("across", [False, True])
def test_no_model_is_in_both_halves(across):
    worked_on, aside = names(across, aside=False), names(across, aside=True)
    assert worked_on and set(worked_on).isdisjoint(aside)
    assert abs(len(worked_on) - len(aside)) <= 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bert", "gpt2"])
def test_the_edited_statement_is_cited(name):
    scores = score_all(name, 3)
    assert len(scores) == 3
    for score in scores:
        assert score.seen and score.in_statement and not score.wrongly, score.report


@pytest.mark.slow
def test_an_edit_is_cited_against_another_library():
    scores = score_all("fairseq/hubert", 3)
    assert [(score.seen, score.wrongly) for score in scores] == [(True, False)] * 3
    assert sum(score.in_statement for score in scores) >= 2  # one drops all of an `if`
