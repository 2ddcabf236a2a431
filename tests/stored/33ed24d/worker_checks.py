"""A reference in another interpreter. The recordings were made from it: do not change it."""

import pytest
import torch
import toy

pytestmark = pytest.mark.parity(
    reference="py:toy:reference",
    reference_python=".envs/fairseq/bin/python",
    candidate="py:toy:port",
)
TOKENS = torch.tensor([[1, 5, 2, 6, 4, 3], [3, 4, 1, 2, 0, 0]])


def test_stages(parity, reference_model, candidate_model):
    parity.inputs(TOKENS)
    parity.stage("encoder", reference_model.encoder, candidate_model.body, atol=2e-5)
    parity.stage("logits", reference_model, candidate_model)


def test_bisect(parity, reference_model, candidate_model):
    parity.bisect(reference_model, candidate_model, inputs=TOKENS, ref_call="py:toy:logits")


def test_gradients(parity, reference_model, candidate_model):
    parity.inputs(TOKENS)
    parity.gradients(
        reference_model, candidate_model, ref_loss="py:toy:energy", cand_loss=toy.energy
    )
