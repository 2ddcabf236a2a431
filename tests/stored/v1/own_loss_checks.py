"""A recorded suite whose loss is the model's own output. Neither may change."""

import pytest
import torch


@pytest.mark.parity(reference="py:toy_loss:reference", candidate="py:toy_loss:port")
def test_port(parity, reference_model, candidate_model):
    parity.inputs(torch.tensor([[1, 5, 2, 9], [3, 3, 8, 0]]))
    parity.stage("loss", reference_model, candidate_model)
    parity.gradients(reference_model, candidate_model)
