"""The marker, its ini defaults and the model fixtures."""

import sys

import pytest

USES_BOTH = """
    def test_port(parity, reference_model, candidate_model):
        parity.stage("out", reference_model, candidate_model, inputs=1.5)
"""


@pytest.fixture(autouse=True)
def zoo(pytester):
    pytester.makepyfile(
        zoo="""
        built = []

        def scale(by=2):
            built.append(by)
            return lambda x: x * by
        """
    )


def marked(keys):
    return f"\n    import pytest\n\n    @pytest.mark.parity({keys}){USES_BOTH}"


def test_a_spec_is_loaded_once_for_each_side_and_set_of_options(run):
    source = """
        import pytest

        pytestmark = pytest.mark.parity(reference="py:zoo:scale", candidate="py:zoo:scale")

        @pytest.mark.parametrize("x", [1.0, 2.0])
        def test_same(parity, reference_model, candidate_model, x):
            assert reference_model is not candidate_model
            parity.stage("out", reference_model, candidate_model, inputs=x)

        @pytest.mark.parity(candidate_options={"by": 3})
        def test_nearest_marker_wins(parity, candidate_model):
            import zoo
            parity.compare("out", 3, candidate_model(1))
            assert zoo.built == [2, 2, 3]
    """
    run(source, "--parity").assert_outcomes(passed=3)


def test_specs_that_differ_in_anything_do_not_share_a_model(run):
    source = """
        import os, sys, numpy as np, pytest
        from pytest import mark, param

        def twice():
            return lambda: 2

        def process():
            return os.getpid

        def middle(of):
            return lambda: int(of[5000])

        def case(expected, name, **keys):
            return param(expected, marks=mark.parity(candidate=f"py:test_port:{name}", **keys))

        @mark.parametrize("expected", [
            case(2, "twice"),
            case(os.getpid(), "process"),
            case(None, "process", candidate_python=sys.executable),
            case(0, "middle", candidate_options={"of": np.zeros(10_000, int)}),
            case(1, "middle", candidate_options={"of": np.eye(1, 10_000, 5000, int)[0]}),
        ])
        def test_port(parity, candidate_model, expected):
            if expected is None:
                parity.compare("elsewhere", True, candidate_model() != os.getpid())
            else:
                parity.compare("value", expected, candidate_model())
    """
    run(source, "--parity").assert_outcomes(passed=5)


def test_ini_defaults_yield_to_the_marker(run, pytester):
    pytester.makeini("""
        [pytest]
        parity_reference = py:zoo:scale
        candidate = py:zoo:scale
        parity_candidate_options = {"by": 3}
    """)
    run(USES_BOTH).assert_outcomes(failed=1)
    run(marked("candidate_options={'by': 2}"), "--parity").assert_outcomes(passed=1)


def test_options_may_be_a_toml_table(run, pytester):
    pytester.makepyprojecttoml("""
        [tool.pytest.ini_options]
        parity_reference = "py:zoo:scale"
        parity_candidate = "py:zoo:scale"
        parity_candidate_options = {by = 3}
    """)
    run(USES_BOTH).stdout.fnmatch_lines(["*reference 3, candidate 4.5*"])


@pytest.mark.parametrize("text", ['{"by": ', "{[1]: 2}", "[" * 100_000], ids=range(3))
def test_damaged_options_are_a_short_error(run, text):
    flags = "-o", "parity_reference=py:zoo:scale", "-o", f"parity_reference_options={text}"
    result = run(USES_BOTH, *flags)
    result.stdout.fnmatch_lines(["parity: reference: parity_reference_options = *not a JSON*"])
    assert len(result.stdout.str()) < 2000


def test_a_users_own_fixture_replaces_ours(run, pytester):
    pytester.makeconftest("""
        import pytest

        @pytest.fixture
        def candidate_model():
            return lambda x: x + x
    """)
    run(marked("reference='py:zoo:scale'"), "--parity").assert_outcomes(passed=1)


def test_paths_are_relative_to_the_rootdir(run, pytester, monkeypatch):
    pytester.makeini("[pytest]")
    python = pytester.mkdir("env") / "python"
    python.write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    monkeypatch.chdir(pytester.mkdir("elsewhere"))
    keys = "reference='py:zoo:scale', reference_python='env/python', candidate='py:zoo:scale'"
    run(marked(keys), "--parity", str(pytester.path)).assert_outcomes(passed=1)


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ("", "no model is named; write @pytest.mark.parity(reference=*"),
        ("'py:zoo:scale'", "the parity marker takes keywords*"),
        ("refrence='py:zoo:scale'", "*no key 'refrence'; did you mean 'reference'?"),
        ("reference='pyy:zoo:scale'", "*unknown scheme; did you mean 'py:'?"),
        ("reference='fairseq:gone.pt'", "*there is no file *gone.pt; check the path"),
        ("reference='py:zoo:scale', reference_options={'bye': 1}", "*did you mean 'by'?"),
        ("reference='py:zoo:scale', reference_options=3", "reference_options is a int*"),
        ("reference='py:zoo:scale', reference_python='no/python'", "*no Python interpreter*"),
    ],
)
def test_a_bad_marker_is_a_short_error_and_not_a_skip(run, keys, said):
    result = run(marked(keys), "--parity")
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines([f"parity: reference: {said}"])
    result.stdout.no_fnmatch_line("*Traceback*")


def test_a_misspelt_key_is_an_error_even_with_no_model_fixture(run):
    source = """
        import pytest

        @pytest.mark.parity(atol=1e-3)
        def test_port(parity):
            parity.compare("ids", 1, 1)
    """
    result = run(source, "--parity")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["parity: the parity marker has no key 'atol'*"])
