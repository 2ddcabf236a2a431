import math

import numpy as np
from hypothesis import given, strategies
from hypothesis.extra import numpy as arrays

from pytest_parity.core.spans import spans


@given(arrays.array_shapes(min_dims=0, max_dims=4, min_side=0), strategies.integers(1, 40))
def test_spans_cover_each_element_once_and_in_order(shape, most):
    indices, covered = np.arange(math.prod(shape)).reshape(shape), 0
    for first, index in spans(shape, most):
        part = indices[index].ravel().tolist()
        assert first == covered and len(part) <= most
        assert part == list(range(first, first + len(part)))
        covered += len(part)
    assert covered == indices.size
