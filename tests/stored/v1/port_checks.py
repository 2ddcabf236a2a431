"""The suite that the recording beside it was made from. Neither may change."""

import pytest
import torch
from torch.nn.functional import cross_entropy

pytestmark = pytest.mark.parity(reference="py:toy:reference", candidate="py:toy:port")
TOKENS = torch.tensor([[1, 5, 2, 9, 4, 7], [3, 3, 8, 0, 10, 6]])


def test_port(parity, reference_model, candidate_model):
    parity.inputs(TOKENS)
    parity.stage("logits", lambda tokens: reference_model(tokens)["logits"], candidate_model)
    parity.bisect(reference_model, candidate_model, ref_call=lambda m, tokens: m(tokens)["logits"])
    parity.gradients(
        reference_model,
        candidate_model,
        ref_loss=lambda m, tokens: cross_entropy(m(tokens)["logits"].transpose(1, 2), tokens),
        cand_loss=lambda m, tokens: cross_entropy(m(tokens).transpose(1, 2), tokens),
    )
    parity.decode(
        lambda tokens: reference_model(tokens)["logits"][:, -1],
        lambda tokens: candidate_model(tokens)[:, -1],
        TOKENS[:, :2],
        steps=3,
    )
