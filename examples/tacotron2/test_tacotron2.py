"""Tacotron2, ported from torch to Keras. Run: pytest --parity examples/tacotron2

The two models share no names. `transfer` moves the weights with no rules; then each part is
compared alone, held first to a given mean difference and then to its measured rounding noise.
"""

import numpy as np
import pytest

from fixtures.tacotron2 import FULL, batch
from pytest_parity import load, transfer

pytestmark = pytest.mark.parity

STEPS = 100
LIMITS = pytest.mark.parametrize(
    ("layer", "whole"),
    [({"metric": "mean", "atol": 1e-5}, {"metric": "mean", "atol": 1e-4}), ({}, {})],
    ids=["given", "measured"],
)


@pytest.fixture(scope="module")
def reference_model():
    return load("py:fixtures.tacotron2.torch_model:build")


@pytest.fixture(scope="module")
def candidate_model(reference_model):
    model = load("py:fixtures.tacotron2.keras_model:build")
    print(transfer(reference_model, model))  # pytest -s shows the map
    return model


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, dtype=np.float32)


def test_weights(parity, reference_model, candidate_model):
    parity.weights(reference_model, candidate_model)


@LIMITS
def test_encoder(parity, reference_model, candidate_model, layer, whole):
    ref, cand = reference_model, candidate_model
    embedded = parity.stage("embedding", ref.embedding, cand.characters, inputs=batch()[0], **layer)
    parity.stage("encoder", ref.encoder, cand.text_encoder, inputs=embedded.ref, **layer)


@LIMITS
def test_one_decoder_step(parity, reference_model, candidate_model, layer, whole):
    ref, cand = reference_model.decoder, candidate_model.mel_decoder
    # A zero state would hide every recurrent weight.
    hidden, cell = np.tanh(noise(2, 2, FULL.rnn))
    memory = noise(2, 24, FULL.encoder)
    weights, cumulative = np.abs(noise(2, 2, 24)) / 24
    wide = noise(2, FULL.rnn + FULL.encoder)

    def stage(name, ref_fn, cand_fn, *inputs):
        parity.stage(name, ref_fn, cand_fn, inputs=inputs, **layer)

    stage("prenet", ref.prenet, cand.bottleneck, noise(2, FULL.mels))
    stage(
        "attention RNN",
        lambda x, *state: ref.attention_rnn(x, state),
        lambda x, *state: cand.query_cell(x, state)[1],
        *(noise(2, FULL.prenet + FULL.encoder), hidden, cell),
    )
    stage(
        "location features",
        ref.attention.location_layer,
        cand.attend.location_features,
        *(weights, cumulative),
    )
    stage("query", ref.attention.query_layer, cand.attend.state_projection, hidden)
    stage(
        "context",
        lambda q, m, *past: ref.attention(q, m, ref.attention.memory_layer(m), *past),
        lambda q, m, *past: cand.attend(q, m, cand.attend.key_projection(m), *past),
        *(hidden, memory, weights, cumulative),
    )
    stage(
        "decoder RNN",
        lambda x, *state: ref.decoder_rnn(x, state),
        lambda x, *state: cand.output_cell(x, state)[1],
        *(wide, hidden, cell),
    )
    stage("projection", ref.linear_projection, cand.to_mel, wide)
    stage("stop net", ref.gate_layer, cand.stop_token, wide)


@LIMITS
def test_decoder_and_whole_model(parity, reference_model, candidate_model, layer, whole):
    ref, cand = reference_model, candidate_model
    parity.stage(
        f"{STEPS} decoder steps",
        lambda memory: ref.decoder(memory, steps=STEPS),
        lambda memory: cand.mel_decoder(memory, steps=STEPS),
        inputs=np.tanh(noise(1, 24, FULL.encoder)),
        **whole,
    )
    parity.stage("postnet", ref.postnet, cand.refiner, inputs=noise(2, 20, FULL.mels), **layer)
    parity.stage("whole model", ref, cand, inputs=batch(frames=20), **whole)


def test_saved_and_reloaded(parity, reference_model, candidate_model, tmp_path):
    candidate_model.save(tmp_path / "tacotron2.keras")
    reloaded = load(f"keras:{tmp_path / 'tacotron2.keras'}")
    parity.weights(reference_model, reloaded)
    parity.stage("whole model", reference_model, reloaded, inputs=batch(frames=20))
