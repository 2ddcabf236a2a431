"""A translation model in fairseq against its port. Run: pytest --parity examples/translation"""

import pytest
import torch

from fixtures.fairseq_ports import FAIRSEQ, save_pairs
from pytest_parity import Parity, load

pytestmark = [pytest.mark.slow, pytest.mark.parity]

PAD, END = 1, 2
SOURCE = torch.tensor([[5, 9, 33, 41, 7, 88, 12, END], [PAD, PAD, PAD, 17, 60, 4, 8, END]])
START = torch.full((2, 1), END)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_pairs(root := tmp_path_factory.mktemp("models"), ["translation"])
    return root / "translation"


@pytest.fixture(scope="module")
def reference_model(folder):
    return load(f"fairseq:{folder}/model.pt", python=FAIRSEQ)


@pytest.fixture
def candidate_model(folder):
    return load(f"hf:{folder}/port")


def incremental(model):
    encoded, state = model.encoder(SOURCE, SOURCE.ne(PAD).sum(1)), {}

    def step(tokens):
        return model.decoder(tokens, encoder_out=encoded, incremental_state=state)[0][:, -1]

    return step


def cached(model, *, forgets=False):
    cache = None

    def step(tokens):
        nonlocal cache
        given = {"attention_mask": SOURCE.ne(PAD), "decoder_input_ids": tokens[:, -1:]}
        output = model(SOURCE, **given, cache=cache, use_cache=True)
        cache = None if forgets else output.cache
        return output.logits[:, -1]

    return step


def test_the_port_is_the_same(parity, reference_model, candidate_model):
    parity.check(reference_model, candidate_model)


def test_incremental_decoding_agrees(parity, reference_model, candidate_model):
    parity.decode(incremental(reference_model), cached(candidate_model), START, steps=8)


def test_a_cache_that_is_lost_is_caught(reference_model, candidate_model):
    faulty = cached(candidate_model, forgets=True)
    # A Parity of its own, since the fixture would fail this test on the divergence.
    check = Parity().decode(incremental(reference_model), faulty, START, steps=3)
    assert [(finding.cause, finding.call) for finding in check.findings] == [("cache", 1)]
