"""Checks that 33ed24d did not have. The recordings were made from it: do not change it."""

import pytest
import torch

pytestmark = pytest.mark.parity(reference="py:toy:reference", candidate="py:toy:port")
TOKENS = torch.tensor([[1, 5, 2, 6, 4, 3], [3, 4, 1, 2, 0, 0]])


def test_probe(parity, reference_model, candidate_model):
    parity.probe(reference_model, candidate_model, inputs=TOKENS, budget=12)


def test_seed(parity, reference_model, candidate_model):
    def sample(model, tokens):
        return model.sample(tokens)

    parity.inputs(TOKENS)
    parity.stage("sample", reference_model.sample, candidate_model.sample, seed=7)
    parity.bisect(reference_model, candidate_model, ref_call=sample, cand_call=sample, seed=7)


@pytest.mark.parity(
    reference="py:toy_text:reference_tokenizer", candidate="py:toy_text:ported_tokenizer"
)
def test_tokenizers(parity, reference_model, candidate_model):
    parity.tokenizers(reference_model, candidate_model, texts=["A line of my own"])
    parity.compare("ids", reference_model.encode("after"), candidate_model.encode("after"))


@pytest.mark.parity(
    reference="py:toy_text:reference_tokenizer", candidate="py:toy_text:ported_tokenizer"
)
def test_other_ids_when_made(parity, reference_model, candidate_model):
    """Recorded with FAULT=case."""
    parity.tokenizers(reference_model, candidate_model)
