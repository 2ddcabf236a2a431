"""`parity.check`, with all that it keeps. The recording was made from it: do not change it."""

import pytest


@pytest.mark.parity(reference="py:toy_folder:reference", candidate="py:toy_folder:port")
def test_check(parity, reference_model, candidate_model):
    parity.check(reference_model, candidate_model, budget=40)
