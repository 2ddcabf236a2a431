"""A tensor-parallel candidate on two real gloo ranks. sharded_cases.py is what each rank runs."""

import json
from pathlib import Path

import pytest

from fixtures.ranks import run_on_ranks

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def by_rank(tmp_path_factory):
    script = Path(__file__).with_name("sharded_cases.py")
    codes, outputs = run_on_ranks(tmp_path_factory.mktemp("ranks"), script)
    assert codes == [0, 0], outputs
    return [json.loads(next(x for x in out.splitlines() if x.startswith("{"))) for out in outputs]


@pytest.fixture
def results(by_rank):
    return by_rank[0]


def words(check):
    return " ".join(check["report"].split())


def test_every_rank_gives_the_same_report(by_rank):
    assert by_rank[0] == by_rank[1]


@pytest.mark.parametrize("case", ["correct", "correct with DTensors"])
def test_a_correct_port_passes_with_its_shards_judged_whole(results, case):
    assert all(check["ok"] for check in results[case].values())
    assert {"blocks.1.up", "blocks.1.act", "blocks.1.down"} <= {*results[case]["bisect"]["judged"]}
    assert "sharded over 2 ranks" in words(results[case]["bisect"])


@pytest.mark.parametrize(
    ("case", "place", "rank"),
    [
        ("shard", "blocks.0.down", None),
        ("activation", "blocks.1.act", None),
        ("replica on 0", "blocks.0.norm", 0),
        ("replica on 1", "blocks.0.norm", 1),
        ("last", "blocks.1", 1),
    ],
)
def test_a_fault_on_one_rank_is_placed(results, case, place, rank):
    bisect = results[case]["bisect"]
    assert not any(check["ok"] for check in results[case].values())
    assert bisect["places"] == [place]
    assert not bisect["internal errors"]
    assert rank is None or f"differs first on rank {rank}" in words(bisect)


def test_an_exception_on_one_rank_is_every_ranks_finding(results):
    for check in results["raising"].values():
        assert not check["ok"]
        assert "on rank 1:" in check["report"] and "ZeroDivisionError" in check["report"]


def test_a_rank_that_skips_a_collective_leaves_none_waiting(results):
    assert "rank 0 is at all_reduce; rank 1 is at the output" in words(results["skipping"]["stage"])
    assert not results["skipping"]["bisect"]["ok"]


def test_ranks_with_other_references_are_told_so_and_can_go_on(results):
    assert "the same reference and the same inputs" in results["other references"]
    assert results["afterwards"] is True
