"""The audio for the README's test. With PLANT=epsilon or PLANT=gelu, the port has that fault."""

import os
from contextlib import nullcontext

import pytest

from fixtures import wav2vec2
from fixtures.audio import load_batch


@pytest.fixture(scope="module", autouse=True)
def checkpoints():
    wav2vec2.build()


@pytest.fixture
def audio():
    return load_batch().values[:1]


@pytest.fixture
def candidate_model(candidate_model):
    fault = os.environ.get("PLANT")
    with wav2vec2.planted(candidate_model, fault) if fault else nullcontext():
        yield candidate_model
