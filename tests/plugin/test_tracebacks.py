"""What pytest prints of a failure: no tensors, and the whole report only with -v."""

SUITE = """
import numpy as np
import pytest

from pytest_parity import Parity

@pytest.fixture
def x():
    return np.full(40, 0.123)

def model(x, parts):
    raise RuntimeError("broken")

def test_a_model_raises(parity, x):
    model(x, {"x": [x]})

def test_an_assertion(x):
    assert Parity().compare("y", x, x + 1)

def test_an_assertion_on_the_fixture(parity, x):
    assert parity.compare("y", x, x + 1).ok

def test_a_block(x):
    with Parity() as parity:
        parity.compare("y", x, x + 1)

def test_bad_input(x):
    Parity().compare("y", x, x, atol=-1)

def test_another_projects(x):
    assert x is None
"""


def test_a_traceback_prints_no_tensors(run):
    result = run(SUITE, "--tb=long")
    result.assert_outcomes(failed=6)
    ours, _, others = result.stdout.str().partition("_ test_another_projects _")
    assert "array(" not in ours and "0.123, 0.123" not in ours
    assert "parts = <tensors not shown>" in ours and "assert <Check 'y': 'y' diverges>" in ours
    assert "x = array([0.123" in others


def test_verbose_gives_the_whole_report(run):
    suite = """
    import numpy as np

    def test_port(parity):
        parity.weights({"w": np.ones(4)}, {"w": np.zeros(4)})
        parity.tokenizers(str.encode, lambda text: text.encode())
    """
    short, in_full = run(suite).stdout.str(), run(suite, "-v").stdout.str()
    assert "  tokenizers agree" in short and "compared on" not in short
    assert in_full.count("tokenizers: compared on") >= 2  # in the failure, and in the summary
