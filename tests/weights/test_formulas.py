"""A term gives numpy's values, its code gives the same, and a view of a weight can be undone."""

import numpy as np
import pytest

from pytest_parity.core.terms import Term
from pytest_parity.weights.formulas.assembly import assembled
from pytest_parity.weights.formulas.text import code_of

VALUES = np.arange(48.0).reshape(2, 4, 6)
WEIGHT = Term.read("w", VALUES.shape)

# Each gives views that hold every value just once.
VIEWS = {
    "transposed": lambda w: [np.moveaxis(w, (-1, -2), (0, 1))],
    "mirrored": lambda w: [np.flip(w, (0, 2)).reshape(8, 6).T],
    "members": lambda w: [w[1].T, w[0]],
    "blocks of members": lambda w: [w[0][:1], w[0][1:], w[1]],
    "columns": lambda w: np.split(w, 3, axis=-1),
    "gates reordered": lambda w: [np.concatenate([w[:, :1], w[:, 2:], w[:, 1:2]], 1)],
}


@pytest.mark.parametrize("name", VIEWS)
def test_views_have_numpys_values_and_assemble_to_the_weight(name):
    views, arrays = VIEWS[name](WEIGHT), VIEWS[name](VALUES)
    for view, array in zip(views, arrays, strict=True):
        np.testing.assert_array_equal(view.values(lambda _: VALUES), array)
        np.testing.assert_array_equal(eval(code_of(view, {WEIGHT: "VALUES"})), array)
    whole = assembled({view: Term.read(str(n), view.shape) for n, view in enumerate(views)})
    np.testing.assert_array_equal(whole.values(lambda n: arrays[int(n)]), VALUES)


def test_views_that_leave_a_block_out_make_no_weight():
    assert assembled({WEIGHT[0]: Term.read("a", (4, 6))}) is None


def test_a_weight_is_read_once_however_many_steps_use_it():
    reads = []
    (WEIGHT[0] * WEIGHT[1] + WEIGHT[0]).values(lambda name: reads.append(name) or VALUES)
    assert reads == ["w"]
