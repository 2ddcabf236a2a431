import numpy as np
import pytest

from pytest_parity import Parity
from pytest_parity.core.layouts import reconcile
from pytest_parity.core.tensors import Tensor

X = np.random.default_rng(0).normal(size=(2, 5, 5, 4)).astype(np.float32)


@pytest.mark.parametrize(
    ("cand", "cause", "action"),
    [
        (X.transpose(0, 3, 2, 1), "layout", "transposing the candidate's axes to (0, 3, 2, 1)"),
        (X.reshape(10, 20), "layout", "reshaping the candidate to (2, 5, 5, 4)"),
        (X[:, :4], "shape", "cropping the reference to [:, :4, :, :]"),
        (X[:, 1:], "shape", "cropping the reference to [:, 1:5, :, :]"),
        (np.pad(X, [(0, 0), (1, 1), (1, 1), (0, 0)]), "shape", "candidate to [:, 1:6, 1:6, :]"),
        (X[:, :3].swapaxes(0, 1), "shape", "(1, 0, 2, 3) and cropping the reference to [:, :3"),
    ],
)
def test_the_change_that_would_reconcile_two_shapes_is_named(cand, cause, action):
    check = Parity().compare("x", X, cand)
    (finding,) = check.findings
    assert not check and (finding.cause, finding.confirmed) == (cause, True)
    assert action in finding.message and finding.message.endswith("lines the values up")


def test_a_change_that_fits_only_the_shapes_is_not_confirmed():
    (finding,) = Parity().compare("x", X, X.T + 0.1).findings
    assert not finding.confirmed and "but not the values" in finding.message


def test_padding_does_not_spoil_the_remedy():
    cand = X.copy()
    cand[1] = 9
    assert Parity().compare("x", X, cand.swapaxes(0, 1), mask=[1, 0]).findings[0].confirmed


@pytest.mark.parametrize("dtypes", [("float32", "bfloat16"), ("bfloat16", "float32")])
def test_values_line_up_to_the_rounding_of_the_coarser_side(dtypes):
    ref, cand = (Tensor.of(each, dtype) for each, dtype in zip((X, X.T), dtypes))
    assert reconcile(ref, cand).agrees
    assert not reconcile(ref, Tensor.of(X.T * 1.1, cand.dtype)).agrees


def test_empty_tensors_confirm_no_remedy():
    assert not reconcile(Tensor.of(np.ones((0, 3))), Tensor.of(np.ones((3, 0)))).agrees
