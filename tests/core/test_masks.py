import numpy as np
import pytest
import torch

from pytest_parity import Parity, UsageError

REAL = np.array([[1, 1, 1], [1, 1, 0], [1, 0, 0]], bool)
X = np.arange(1, 28, dtype=np.float32).reshape(3, 3, 3)
PADDED = np.where(REAL[..., None], X, np.nan)


def compare(ref, cand, mask):
    return Parity().compare("x", ref, cand, mask=mask)


@pytest.mark.parametrize("mask", [REAL, REAL.tolist(), torch.tensor(REAL).long(), REAL * 1.0])
def test_padded_positions_are_left_out_and_counted(mask):
    check = compare(X, PADDED, mask)
    assert check and (check.rows[0].compared, check.rows[0].masked) == (18, 9)


def test_a_mask_covers_the_leading_axes_even_when_all_are_one_size():
    cand = X.copy()
    cand[1, 1, 2] += 1  # which the mask would hide if it were aligned from the right
    assert [element.index for element in compare(X, cand, REAL).rows[0].worst] == [(1, 1, 2)]


def test_a_dict_masks_only_the_outputs_that_it_names():
    ref = {"hidden": [X, X], "pooled": X}
    assert compare(ref, {"hidden": [PADDED, PADDED], "pooled": X.copy()}, {"hidden": REAL})
    assert not compare(ref, {"hidden": [X, X], "pooled": PADDED}, {"hidden": REAL})


def test_the_most_specific_glob_wins():
    ref, mask = {"hidden": [X, X], "y": X}, {"*": REAL, "hidden.*": None, "hidden.1": REAL}
    assert compare(ref, {"hidden": [X, PADDED], "y": PADDED}, mask)
    assert not compare(ref, {"hidden": [PADDED, X], "y": X}, mask)


def test_a_function_is_given_the_references_output():
    assert compare(X, PADDED, lambda output: REAL & ~np.isnan(output[..., 0]))
    assert not compare(X, PADDED, lambda output: ~np.isnan(output))


def test_a_mask_that_hides_everything_fails():
    assert "hides every element" in compare(X, X, REAL & False).findings[0].message


@pytest.mark.parametrize(
    ("mask", "said"),
    [
        (REAL[:2], r"shape \(2, 3\) does not fit the output of shape \(3, 3, 3\)"),
        (REAL[:1], "never resampled"),
        (REAL[..., None], "does not fit"),
        ([3, 2, 1], "turn lengths or an additive mask"),
        (np.where(REAL, 0, -np.inf), "additive mask"),
        ([[1], [1, 0]], "only True and False"),
        ("attention_mask", "only True and False"),
        ({"logits": REAL}, "'logits', which is no output"),
    ],
)
def test_a_mask_that_does_not_fit_is_an_error(mask, said):
    with pytest.raises(UsageError, match=said):
        compare(X, X, mask)


def test_one_mask_for_unlike_outputs_suggests_a_dict():
    with pytest.raises(UsageError, match=r"name the outputs that it is for, as in mask=\{"):
        compare((X, 1.0), (X, 1.0), REAL)
