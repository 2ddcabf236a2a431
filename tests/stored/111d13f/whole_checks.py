"""`parity.check`. The recordings were made from it: do not change it."""

import pytest
import torch

TOKENS = torch.tensor([[1, 5, 2, 6, 4, 3], [3, 4, 1, 2, 0, 0]])


@pytest.mark.parity(reference="py:toy:reference", candidate="py:toy:port")
def test_module(parity, reference_model, candidate_model):
    parity.check(reference_model, candidate_model, inputs={"tokens": TOKENS})


@pytest.mark.parity(
    reference="py:toy_text:reference_decoder", candidate="py:toy_text:ported_decoder"
)
def test_decoder(parity, reference_model, candidate_model):
    parity.check(reference_model, candidate_model, budget=0)
