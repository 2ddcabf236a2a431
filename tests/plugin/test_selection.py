"""Which tests run, and what a run that checked nothing exits with."""

import pytest

SUITE = """
    import pytest

    @pytest.mark.parity
    def test_marked(parity):
        parity.compare("marked", 1.0, 1.0)

    def test_fixture(parity):
        parity.compare("fixture", 1.0, 1.0)

    def test_other():
        assert 1 + 1 == 2
"""


def test_only_the_marker_skips_and_the_reason_names_the_flag(run):
    result = run(SUITE, "-rs")
    result.assert_outcomes(passed=2, skipped=1)
    result.stdout.fnmatch_lines(["SKIPPED*run it with --parity"])


def test_a_forgotten_flag_is_named_even_in_a_quiet_run(run):
    assert "1 parity test skipped; run with --parity" in run(SUITE, "-q").outlines
    assert "run with --parity" not in run(SUITE, "-k", "other").stdout.str()
    assert "run with --parity" not in run(SUITE, "--parity").stdout.str()


@pytest.mark.parametrize("flag", ["", "-live", "-json=out.json", "-html=out.html"])
def test_the_flag_runs_everything_and_the_others_imply_it(run, flag):
    result = run(SUITE, f"--parity{flag}")
    result.assert_outcomes(passed=3)
    assert result.ret == 0


def test_parity_only_deselects_the_rest_and_implies_the_flag(run):
    run(SUITE, "--parity-only").assert_outcomes(passed=2, deselected=1)


def test_parity_only_keeps_a_test_that_gets_the_fixture_through_another(run):
    source = """
        import pytest

        @pytest.fixture
        def checked(parity):
            return parity.compare("early", 1, 1)

        def test_port(checked):
            assert checked
    """
    run(source, "--parity-only").assert_outcomes(passed=1)


@pytest.mark.parametrize("flags", [["-k", "other"], ["-k", "no_such_test"]])
def test_a_run_that_checked_nothing_exits_1(run, flags):
    result = run(SUITE, "--parity", *flags)
    assert result.ret == 1
    result.stdout.fnmatch_lines(["--parity checked nothing*"])


def test_a_run_whose_parity_tests_all_skip_exits_1(run):
    source = """
        import pytest

        def test_port(parity):
            pytest.skip("no checkpoint")
    """
    assert run(source, "--parity").ret == 1
    assert run(source).ret == 0


def test_collecting_is_not_a_run_that_checked_nothing(run):
    assert run(SUITE, "--parity", "--collect-only").ret == 0


def test_someone_elses_parity_is_left_alone(run):
    source = """
        import pytest

        @pytest.mark.parametrize("parity", ["odd", "even"])
        def test_serial_port(parity):
            assert parity.isalpha()

        class TestOwnFixture:
            @pytest.fixture
            def parity(self):
                return "odd"

            def test_serial_port(self, parity):
                assert parity == "odd"
    """
    run(source).assert_outcomes(passed=3)
    run(source, "--parity-only").assert_outcomes(deselected=3)


def test_another_plugins_option_does_not_imply_the_flag(run, pytester):
    pytester.makeconftest("""
        def pytest_addoption(parser):
            parser.addoption("--parity-bit", default="even")
    """)
    run(SUITE).assert_outcomes(passed=2, skipped=1)


def test_an_unused_plugin_imports_nothing_heavy(pytester):
    pytester.makepyfile("""
        import sys

        def test_imports(pytestconfig):
            assert pytestconfig.pluginmanager.has_plugin("pytest_parity.plugin")
            heavy = {"numpy", "torch", "tensorflow", "keras", "jax", "pytest_parity.session"}
            assert not heavy & set(sys.modules)
    """)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
        pytester.runpytest_subprocess("-p", "pytest_parity.plugin").assert_outcomes(passed=1)
