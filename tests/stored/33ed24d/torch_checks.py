"""Each kind of check on a torch reference. The recordings were made from it: do not change it."""

import pytest
import torch
import toy
from torch.nn.functional import cross_entropy

pytestmark = pytest.mark.parity(reference="py:toy:reference", candidate="py:toy:port")
half_port = pytest.mark.parity(candidate_options={"dtype": "bfloat16"})
half_reference = pytest.mark.parity(reference_options={"dtype": "bfloat16"})

TOKENS = torch.tensor([[1, 5, 2, 6, 4, 3], [3, 4, 1, 2, 0, 0]])
MASK = torch.tensor([[True] * 6, [True] * 4 + [False] * 2])
HIDDEN = torch.from_numpy(toy.numbers((2, 6, toy.WIDTH), 1)) * 4


def test_stage(parity, reference_model, candidate_model):
    parity.stage("logits", reference_model, candidate_model, inputs=TOKENS)


def test_stage_atol(parity, reference_model, candidate_model):
    parity.stage("logits", reference_model, candidate_model, inputs=TOKENS, atol=2e-5)


def test_submodule(parity, reference_model, candidate_model):
    block, layer = reference_model.encoder.block, candidate_model.body.layer
    parity.stage("block", block, layer, inputs=HIDDEN)


def test_submodule_atol(parity, reference_model, candidate_model):
    parity.stage("encoder", reference_model.encoder, candidate_model.body, inputs=TOKENS, atol=2e-5)
    block, layer = reference_model.encoder.block, candidate_model.body.layer
    parity.stage("block", block, layer, inputs=HIDDEN, atol=2e-5)


def test_method(parity, reference_model, candidate_model):
    parity.stage("features", reference_model.features, candidate_model.features, inputs=TOKENS)


def test_method_atol(parity, reference_model, candidate_model):
    parity.inputs(TOKENS)
    parity.stage("features", reference_model.features, candidate_model.features, atol=2e-5)


def test_stage_mask(parity, reference_model, candidate_model):
    parity.stage("logits", reference_model, candidate_model, inputs=TOKENS, mask=MASK)


def test_compare(parity, reference_model, candidate_model):
    parity.compare("width", reference_model.width, toy.WIDTH)
    parity.compare("logits", reference_model(TOKENS), candidate_model(TOKENS), atol=2e-5)


def test_bisect(parity, reference_model, candidate_model):
    parity.bisect(reference_model, candidate_model, inputs=TOKENS)


def test_bisect_atol(parity, reference_model, candidate_model):
    parity.bisect(reference_model, candidate_model, inputs=TOKENS, atol=2e-5)


def test_bisect_calls(parity, reference_model, candidate_model):
    parity.bisect(
        reference_model,
        candidate_model,
        inputs=TOKENS,
        ref_call=lambda model, tokens: model.encoder(tokens),
        cand_call=lambda model, tokens: model.body(tokens),
        mask=MASK,
    )


def test_bisect_thinned(parity, reference_model, candidate_model):
    """Recorded with parity_record_mb=0.0007."""
    parity.bisect(reference_model, candidate_model, inputs=TOKENS)


def test_made_with_a_fault(parity, reference_model, candidate_model):
    """Recorded with FAULT=weight."""
    parity.inputs(TOKENS)
    parity.stage("logits", reference_model, candidate_model)
    parity.bisect(reference_model, candidate_model)


@half_port
def test_half_port(parity, reference_model, candidate_model):
    parity.inputs(TOKENS)
    parity.stage("logits", reference_model, candidate_model)
    parity.bisect(reference_model, candidate_model)


@half_reference
def test_half_reference(parity, reference_model, candidate_model):
    block, layer = reference_model.encoder.block, candidate_model.body.layer
    parity.stage("block", block, layer, inputs=HIDDEN)
    parity.bisect(reference_model, candidate_model, inputs=TOKENS)


@half_reference
@half_port
def test_both_half(parity, reference_model, candidate_model):
    parity.stage("encoder", reference_model.encoder, candidate_model.body, inputs=TOKENS, atol=0.1)
    block, layer = reference_model.encoder.block, candidate_model.body.layer
    parity.stage("block", block, layer, inputs=HIDDEN)
    parity.bisect(reference_model, candidate_model, inputs=TOKENS)


def test_gradients(parity, reference_model, candidate_model):
    def loss(model, tokens):
        return cross_entropy(model(tokens).transpose(1, 2), tokens)

    parity.gradients(reference_model, candidate_model, inputs=TOKENS, ref_loss=loss, cand_loss=loss)


def test_gradients_atol(parity, reference_model, candidate_model):
    teacher = toy.filled(toy.Reference())

    def loss(model, tokens):
        return (model(tokens) - teacher(tokens.flip(1)).detach()).square().mean()

    parity.inputs(TOKENS)
    parity.gradients(reference_model, candidate_model, ref_loss=loss, cand_loss=loss, atol=1e-4)


@pytest.mark.parametrize("atol", [None, 2e-5])
def test_decode(parity, reference_model, candidate_model, atol):
    parity.decode(
        lambda tokens: reference_model(tokens)[:, -1],
        lambda tokens: candidate_model(tokens)[:, -1],
        TOKENS[:, :2],
        steps=3,
        atol=atol,
    )


@pytest.mark.parametrize("atol", [None, 2e-5])
def test_invariance(parity, reference_model, atol):
    parity.invariance(
        reference_model, inputs=TOKENS, lengths=[6, 4], padding_side="right", atol=atol
    )


def test_rows_that_mix(parity, reference_model):
    """It diverges, whatever the port."""
    parity.invariance(reference_model, inputs=TOKENS, call=lambda model, x: model.centred(x))


def test_roundtrip(parity, reference_model):
    parity.roundtrip(reference_model, toy.save, toy.load, inputs=TOKENS, atol=2e-5)


def test_weights(parity, reference_model, candidate_model):
    parity.weights(reference_model, candidate_model)


def test_bisect_cache(parity, reference_model, candidate_model):
    def call(model, tokens):
        return model.features(tokens)

    parity.bisect(reference_model, candidate_model, inputs=TOKENS, ref_call=call, cand_call=call)
