"""How a divergence fails a test, and what the run then prints."""

import json

import pytest

MIXED = """
    import numpy as np

    x = np.linspace(1, 2, 24, dtype="float32").reshape(2, 12)

    def test_good(parity):
        parity.compare("close", x, x + 2.5e-4, atol=1e-3)

    def test_bad(parity):
        parity.inputs(x)
        parity.stage("features", np.exp, lambda x: np.exp(x))
        parity.stage("encoder", np.tanh, lambda x: np.tanh(x) + 0.5, atol=1e-3)
        parity.compare("logits", x, x * np.nan)
        parity.compare("last", x, x.copy())
"""


@pytest.mark.parametrize("xdist", [False, True])
def test_the_first_divergence_leads_and_the_summary_shows_every_stage(run, xdist):
    result = run(MIXED, "--parity", xdist=xdist)
    result.assert_outcomes(passed=1, failed=1)
    assert result.ret == 1
    result.stdout.no_fnmatch_line("*traceback entries*")
    result.stdout.fnmatch_lines(
        [
            "parity: 'encoder' is the first of 2 diverging stages",
            "*= parity =*",
            "test_port.py::test_bad",
            "  features *(2, 12)*exact*ok*",
            "  encoder *5.0e-01*atol 1e-03 (given)*DIVERGED",
            "  logits *nan*diverged",
            "test_port.py::test_good",
            "  close *ok*25% of limit",
            "3 of 5 stages in agreement",
        ]
    )


def test_under_xdist_a_run_that_checked_nothing_exits_1(run):
    result = run("def test_other(): assert 1 + 1 == 2", "--parity", xdist=True)
    assert result.ret == 1
    result.stdout.fnmatch_lines(["--parity checked nothing*"])


@pytest.mark.parametrize(
    ("ending", "said"),
    [
        ("pytest.skip('later')", "Afterwards the test skipped itself: later"),
        ("pytest.xfail('later')", "Afterwards the test*later"),
        ("1 / 0", "Afterwards the test raised ZeroDivisionError at *test_port.py:*"),
        ("raise SystemExit(0)", "Afterwards the test raised SystemExit*"),
        ("parity.compare('later', 1, 1)", "*later*ok*"),
    ],
)
def test_nothing_later_hides_a_divergence(run, ending, said):
    result = run(f"""
        import pytest

        def test_port(parity):
            parity.compare("logits", 1.0, 2.0)
            {ending}
    """)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["parity: 'logits' *", said])


@pytest.mark.parametrize("ending", ["assert 1 == 2", "raise SystemExit(0)"])
def test_a_test_that_agrees_still_fails_by_its_own_error(run, ending):
    result = run(f"""
        def test_port(parity):
            parity.compare("logits", 1.0, 1.0)
            {ending}
    """)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines([f">*{ending}"])


def test_a_test_that_compared_nothing_fails(run):
    source = """
        import pytest

        def test_checks(parity):
            parity.compare("logits", 1, 1)

        def test_fixture(parity):
            parity.inputs(1)

        @pytest.mark.parity
        def test_marker():
            pass

        def test_late_fixture(request):
            request.getfixturevalue("parity")
    """
    result = run(source, "--parity")
    result.assert_outcomes(passed=1, failed=3)
    result.stdout.fnmatch_lines(["parity: nothing was compared*"])


def test_checks_in_other_fixtures_count(run):
    result = run("""
        import pytest

        @pytest.fixture
        def before(parity):
            parity.compare("before", 1, 2)

        @pytest.fixture
        def after(parity):
            yield
            parity.compare("after", 1, 2)

        @pytest.fixture
        def skipping(before):
            pytest.skip("later")

        def test_before(before):
            pass

        def test_after(parity, after):
            parity.compare("during", 1, 1)

        def test_skipping(skipping):
            pass
    """)
    result.assert_outcomes(failed=1, passed=1, skipped=1, errors=2)
    result.stdout.fnmatch_lines(["1 of 4 stages in agreement"])


@pytest.mark.parametrize(
    "parts",
    ["(Row('', False),)", "(Row('', True),), (Finding('a', 'b'),)", "()"],
    ids=["a row alone", "a finding alone", "no row"],
)
def test_each_way_in_which_a_check_fails_reaches_every_report(run, pytester, parts):
    source = f"""
        from pytest_parity import Check, Finding, Row

        def test_port(parity):
            parity.compare("first", 1, 1)
            parity.checks.append(Check("bisect", "bisect", {parts}))
    """
    run(source, "--parity-json=out.json", "--junitxml=out.xml").assert_outcomes(failed=1)
    (test,) = json.loads((pytester.path / "out.json").read_text())["tests"]
    assert [check["ok"] for check in test["checks"]] == [True, False]
    assert 'name="parity.2.ok" value="false"' in (pytester.path / "out.xml").read_text()


def test_an_error_in_any_phase_is_a_failure_in_the_report(run, pytester):
    source = """
        import pytest

        @pytest.fixture
        def breaks():
            yield
            raise KeyError("in teardown")

        @pytest.fixture
        def skips():
            yield
            pytest.skip("in teardown")

        def test_agrees(parity, breaks):
            parity.compare("logits", 1, 1)

        def test_diverges(parity, skips):
            parity.compare("logits", 1, 2)
    """
    result = run(source, "--parity-json=out.json")
    result.assert_outcomes(passed=1, errors=1, failed=1, skipped=1)
    tests = json.loads((pytester.path / "out.json").read_text())["tests"]
    assert [test["status"] for test in tests] == ["failed", "failed"]


def test_a_crashed_xdist_worker_fails_its_test_in_the_report(run, pytester):
    source = """
        import os

        def test_port(parity):
            parity.compare("logits", 1, 1)
            os._exit(0)
    """
    assert run(source, "--parity-json=out.json", "--max-worker-restart=0", xdist=True).ret == 1
    report = json.loads((pytester.path / "out.json").read_text())
    assert not report["ok"] and report["tests"][0]["status"] == "failed"


def test_a_skip_in_teardown_or_in_a_test_case_hides_no_divergence(run):
    result = run("""
        import pytest, unittest

        @pytest.fixture
        def after(parity):
            yield
            parity.compare("after", 1, 2)
            pytest.skip("later")

        def test_after(parity, after):
            parity.compare("during", 1, 1)

        class TestPort(unittest.TestCase):
            @pytest.fixture(autouse=True)
            def keep(self, parity):
                self.parity = parity

            def test_diverges(self):
                self.parity.compare("logits", 1, 2)
                self.skipTest("later")

            def test_only_skips(self):
                self.skipTest("no checkpoint")
    """)
    result.assert_outcomes(passed=1, errors=1, failed=1, skipped=1)
    result.stdout.fnmatch_lines(["parity: 'after' is *", "parity: 'logits' diverges"])


@pytest.mark.parametrize(("value", "code"), [(1, 0), (2, 1)])
def test_a_test_that_ends_the_run_cannot_pass_it_after_a_divergence(run, value, code):
    result = run(f"""
        import pytest

        def test_port(parity):
            parity.compare("logits", 1, {value})
            pytest.exit("enough", returncode=0)
    """)
    assert result.ret == code
    assert ("'logits' diverges" in result.stdout.str()) == bool(code)


def test_a_divergence_that_nothing_enforces_is_pointed_out(run):
    source = """
        import pytest
        from pytest_parity import Parity

        @pytest.mark.parity
        @pytest.mark.parametrize("value", [1, 2])
        def test_port(value):
            Parity().compare("ids", 1, value)
    """
    result = run(source, "--parity")
    result.stdout.fnmatch_lines(["*::test_port[[]2]", "*own Parity() diverged*"], consecutive=True)
    result.stdout.no_fnmatch_line("*::test_port[[]1]")


BARE = """
    import pytest
    from pytest_parity import Parity

    @pytest.fixture
    def checked():
        Parity().compare("ids", 1, 2)

    def test_in_a_fixture(checked):
        pass

    def test_agrees():
        Parity().compare("ids", 1, 1)

    def test_fails():
        assert Parity().compare("ids", 1, 2)

    @pytest.mark.parametrize("value", range(2, 8))
    def test_port(value):
        Parity().compare("ids", 1, value)

    def test_with_the_fixture(parity):
        parity.compare("ids", 1, 1)
        Parity().compare("ids", 1, 2)
"""


@pytest.mark.parametrize("flags", [[], ["--parity-json=out.json"]])
def test_so_is_one_in_an_unmarked_test_which_stays_out_of_the_reports(run, pytester, flags):
    result = run(BARE, *flags, xdist=bool(flags))
    result.assert_outcomes(passed=9, failed=1)
    listed = ["*::test_in_a_fixture", *["*::test_port[[]?]"] * 4, "  ... and 2 more"]
    result.stdout.fnmatch_lines(["7 tests passed *check diverged*", *listed], consecutive=True)
    result.stdout.fnmatch_lines(["*::test_with_the_fixture", "*own Parity() diverged*"])
    if flags:
        tests = json.loads((pytester.path / "out.json").read_text())["tests"]
        assert [test["id"] for test in tests] == ["test_port.py::test_with_the_fixture"]


def test_a_marked_test_may_use_the_context_manager(run):
    source = """
        import pytest
        from pytest_parity import Parity

        @pytest.mark.parity
        @pytest.mark.parametrize("value", [1, 2])
        def test_port(value):
            with Parity() as parity:
                parity.compare("ids", 1, value)
    """
    run(source, "--parity").assert_outcomes(passed=1, failed=1)
    assert run(source, "--parity", "-k", "1").ret == 0


def test_bad_input_is_one_line_and_its_place(run):
    result = run("""
        def test_port(parity):
            parity.compare("logits", 1.0, 1.0, atol=-1)
    """)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["parity: atol=-1 is not a tolerance*", "  at test_port.py:2: *"])
    result.stdout.no_fnmatch_line("*tolerances.py*")
    result.stdout.no_fnmatch_line("*traceback entries*")


def test_ctrl_c_stops_the_run(run, pytester):
    pytester.makepyfile("""
        def interrupted():
            raise KeyboardInterrupt

        def test_port(parity):
            parity.compare("logits", 1, 2)
            parity.stage("slow", interrupted, interrupted)

        def test_next():
            pass
    """)
    flags = "-p", "pytest_parity.plugin", "-p", "no:unraisableexception", "--parity-json=out.json"
    record = pytester.inline_run(*flags, no_reraise_ctrlc=True)
    assert record.ret == pytest.ExitCode.INTERRUPTED
    assert record.countoutcomes() == [0, 0, 0]
    assert not json.loads((pytester.path / "out.json").read_text())["ok"]


def test_the_summary_names_what_was_accepted(run):
    source = """
        import copy
        import torch

        def test_port(parity):
            original = torch.nn.TransformerEncoderLayer(8, 2, 16).eval()
            port = copy.deepcopy(original)
            original.head = torch.nn.Linear(8, 3)
            inputs = {"src": torch.randn(5, 2, 8)}
            parity.check(original, port, inputs=inputs, budget=0, accept="lone-weight:head")
    """
    result = run(source, "--parity")
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["* in agreement*, with lone-weight:head accepted"])
