"""xfail, subtests and pytest-rerunfailures, in the terminal and in every report."""

import json
from xml.etree import ElementTree

import pytest

REPORTS = "--parity-json=out.json", "--parity-html=out.html", "--junitxml=out.xml"
RERUNS = "-p", "pytest_rerunfailures"


def reported(pytester):
    tests = json.loads((pytester.path / "out.json").read_text())["tests"]
    return {test["id"].rpartition("::")[2]: test for test in tests}


def verdicts(test):
    return [(check["name"], check["ok"]) for check in test["checks"]]


def junit_case(pytester, name):
    """The last, since each attempt has one."""
    cases = ElementTree.parse(pytester.path / "out.xml").iter("testcase")
    return [case for case in cases if case.get("name") == name][-1]


def properties(case):
    return [(each.get("name"), each.get("value")) for each in case.iter("property")]


def test_xfail_can_name_a_divergence_and_takes_nothing_else_for_one(run, pytester):
    source = """
        import pytest
        from pytest_parity import Parity, ParityError

        known = pytest.mark.xfail(raises=ParityError, strict=True)

        @known
        def test_fixture(parity):
            parity.compare("x", 1, 2)

        @known
        def test_block():
            with Parity() as parity:
                parity.compare("x", 1, 2)

        @known
        def test_subtest(parity, subtests):
            with subtests.test("cpu"):
                parity.compare("x", 1, 2)

        @pytest.mark.xfail(raises=pytest.fail.Exception, strict=True)
        def test_as_a_failure(parity):
            parity.compare("x", 1, 2)

        @known
        def test_mended(parity):
            parity.compare("x", 1, 1)

        @known
        def test_nothing_compared(parity):
            pass

        @known
        def test_bad_input(parity):
            parity.compare("x", 1, 2, atol=-1)
    """
    run(source, *REPORTS).assert_outcomes(xfailed=4, failed=3)
    assert {name: test["status"] for name, test in reported(pytester).items()} == {
        **dict.fromkeys(["test_fixture", "test_subtest", "test_as_a_failure"], "xfailed"),
        **dict.fromkeys(["test_mended", "test_nothing_compared", "test_bad_input"], "failed"),
    }
    assert junit_case(pytester, "test_fixture").find("skipped").get("type") == "pytest.xfail"


def test_a_known_divergence_is_recorded_and_its_stale_recording_still_fails(run):
    source = """
        import numpy as np, pytest
        from pytest_parity import ParityError

        def build():
            return np.sqrt

        @pytest.mark.xfail(raises=ParityError)
        @pytest.mark.parity(reference="py:test_port:build")
        def test_port(parity, reference_model, subtests):
            with subtests.test("root"):
                parity.stage("root", reference_model, np.exp, inputs=np.ones(SIZE))
    """
    run(source.replace("SIZE", "2"), "--parity-record").assert_outcomes(xfailed=1)
    run(source.replace("SIZE", "2"), "--parity").assert_outcomes(xfailed=1)
    stale = run(source.replace("SIZE", "3"), "--parity")
    stale.assert_outcomes(failed=2)
    stale.stdout.fnmatch_lines(["parity: *--parity-record*"])


def test_a_divergence_is_printed_as_any_other_failure(run, pytester):
    result = run("def test_port(parity): parity.compare('x', 1, 2)", *REPORTS)
    result.stdout.fnmatch_lines(["FAILED test_port.py::test_port - Failed: parity: 'x' diverges*"])
    failure = junit_case(pytester, "test_port").find("failure")
    assert failure.get("message").startswith("Failed: parity: 'x' diverges")


SUBTESTS = """
    import pytest, unittest

    def test_skips_one(parity, subtests):
        with subtests.test("cpu"):
            parity.compare("x", 1, 1)
        with subtests.test("gpu"):
            pytest.skip("no GPU")

    def test_skips_all(parity, subtests):
        with subtests.test("gpu"):
            pytest.skip("no GPU")

    def test_diverges(parity, subtests):
        with subtests.test("broken"):
            raise KeyError("no input")
        for size in (1, 2):
            with subtests.test(size=size):
                parity.compare(f"size {size}", 2, size)
        with subtests.test("hidden"):
            parity.compare("y", 1, 2)
            pytest.skip("later")

    def test_outside(parity, subtests):
        parity.compare("before", 1, 2)
        with subtests.test("outer"):
            parity.compare("outer", 1, 2)
            with subtests.test("inner"):
                parity.compare("inner", 1, 1)

    def test_raises(parity, subtests):
        with subtests.test("broken"):
            raise KeyError("no input")
        parity.compare("x", 1, 1)

    class TestCase(unittest.TestCase):
        @pytest.fixture(autouse=True)
        def keep(self, parity):
            self.parity = parity

        def test_unittest(self):
            self.parity.compare("before", 1, 2)
            for value in (1, 2):
                with self.subTest(value=value):
                    self.parity.compare("x", 1, value)
"""


@pytest.mark.parametrize("xdist", [False, True])
def test_a_subtest_fails_by_its_own_checks_and_skips_only_itself(run, pytester, xdist):
    result = run(SUBTESTS, *REPORTS, xdist=xdist)
    lines = [line.replace("'", "") for line in result.outlines]  # xdist quotes a subtest's values
    failed = [line.partition(" - ")[0] for line in lines if line.startswith("SUBFAILED")]
    assert sorted(failed) == [
        "SUBFAILED(size=1) test_port.py::test_diverges",
        "SUBFAILED(value=2) test_port.py::TestCase::test_unittest",
        "SUBFAILED[broken] test_port.py::test_diverges",
        "SUBFAILED[broken] test_port.py::test_raises",
        "SUBFAILED[hidden] test_port.py::test_diverges",
        "SUBFAILED[outer] test_port.py::test_outside",
    ]
    result.stdout.fnmatch_lines(["Afterwards the subtest skipped itself: later"])
    result.stdout.fnmatch_lines(["parity: 'size 1' is *; each failed subtest has its report"])
    result.stdout.fnmatch_lines(["parity: 'before' is the first of 2 diverging stages"])

    tests = reported(pytester)
    assert {name: test["status"] for name, test in tests.items() if not test["error"]} == {
        "test_skips_one": "passed",
        "test_skips_all": "skipped",
        **dict.fromkeys(["test_diverges", "test_outside", "test_unittest"], "failed"),
    }
    assert tests["test_raises"]["status"] == "failed"
    assert tests["test_raises"]["error"] == "in subtest [broken]: KeyError: 'no input'"
    assert tests["test_skips_one"]["notes"] == ["subtest [gpu] skipped: no GPU"]
    assert verdicts(tests["test_diverges"]) == [("size 1", False), ("size 2", True), ("y", False)]
    assert "subtest [hidden] failed" in (pytester.path / "out.html").read_text()
    found = properties(junit_case(pytester, "test_diverges"))
    assert [value for name, value in found if name.endswith(".ok")] == ["false", "true", "false"]


@pytest.mark.parametrize(
    ("ending", "kept"), [("1 / 0", True), ("pytest.skip()", True), ("pass", False)]
)
def test_a_subtest_that_stops_early_keeps_the_earlier_recording(run, pytester, ending, kept):
    source = """
        import numpy as np, pytest

        def build():
            return np.sqrt

        @pytest.mark.parity(reference="py:test_port:build")
        def test_port(parity, reference_model, subtests):
            with subtests.test("root"):
                ENDING
                parity.stage("root", reference_model, np.sqrt, inputs=np.ones(SIZE))
    """
    assert run(source.replace("ENDING", "pass").replace("SIZE", "2"), "--parity-record").ret == 0
    (manifest,) = pytester.path.glob("__parity__/test_port/*.json")
    before = manifest.read_bytes()
    run(source.replace("ENDING", ending).replace("SIZE", "3"), "--parity-record")
    assert (manifest.read_bytes() == before) == kept


FLAKY = """
    import pytest

    pytestmark = pytest.mark.flaky(reruns=1)

    @pytest.fixture
    def value(request):
        return 2 if request.node.execution_count == 1 else 1

    @pytest.fixture
    def prepared(parity):
        parity.compare("setup", 1, 1)

    def test_recovers(parity, value, request):
        request.node.user_properties.append(("parity.owner", "me"))
        for _ in range(value):
            parity.compare("x", 1, value)

    def test_never(parity):
        parity.compare("x", 1, 2)

    def test_subtests(parity, prepared, subtests, value):
        with subtests.test("cpu"):
            parity.compare("x", 1, value)
"""


@pytest.mark.parametrize("xdist", [False, True])
def test_a_rerun_is_reported_alone_and_says_that_an_earlier_attempt_diverged(run, pytester, xdist):
    result = run(FLAKY, *RERUNS, *REPORTS, xdist=xdist)
    assert result.parseoutcomes()["rerun"] == 3
    result.assert_outcomes(passed=2, failed=1)
    result.stdout.fnmatch_lines(["  on attempt 1, 'x' *", "3 of 4 stages in agreement"])
    tests = reported(pytester)
    assert {name: (test["status"], verdicts(test)) for name, test in tests.items()} == {
        "test_recovers": ("passed", [("x", True)]),
        "test_never": ("failed", [("x", False)]),
        "test_subtests": ("passed", [("setup", True), ("x", True)]),
    }
    assert tests["test_subtests"]["notes"] == ["on attempt 1, 'x' is the only diverging stage"]
    assert "on attempt 1" in (pytester.path / "out.html").read_text()
    found = properties(junit_case(pytester, "test_recovers"))
    assert [each for each in found if each[0].endswith(".ok")] == [("parity.1.ok", "true")]
    assert ("parity.owner", "me") in found


@pytest.mark.parametrize(
    ("flag", "reruns"),
    [
        ("--only-rerun=ParityError", 1),
        ("--only-rerun=Failed", 1),
        ("--rerun-except=ParityError", 0),
    ],
)
def test_reruns_can_be_chosen_by_the_errors_name(run, flag, reruns):
    result = run("def test_port(parity): parity.compare('x', 1, 2)", *RERUNS, "--reruns=1", flag)
    result.assert_outcomes(failed=1)
    assert result.parseoutcomes().get("rerun", 0) == reruns


def test_a_test_that_runs_twice_and_fails_once_is_reported_as_failed(run, pytester):
    source = """
        import os

        def test_port(parity):
            parity.compare("x", "gw0", os.environ["PYTEST_XDIST_WORKER"])
    """
    run(source, *REPORTS, "--dist=each", xdist=True).assert_outcomes(passed=1, failed=1)
    test = reported(pytester)["test_port"]
    assert (test["status"], verdicts(test)) == ("failed", [("x", False)])
