"""distilgpt2 with its cache against without. Run: pytest --parity examples/decode"""

import pytest
import torch
from transformers import AutoTokenizer

from pytest_parity import Parity

NAME = "distilbert/distilgpt2"
pytestmark = [pytest.mark.slow, pytest.mark.parity(candidate=f"hf:{NAME}")]


@pytest.fixture(scope="module")
def prompt():
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    return tokenizer("The morning train left the", return_tensors="pt").input_ids


def uncached(model):
    return lambda tokens: model(tokens, use_cache=False, logits_to_keep=1).logits[:, -1]


def cached(model, *, counter_moves_early=False):
    cache, seen = None, 0

    def step(tokens):
        nonlocal cache, seen
        new = tokens[:, seen:]
        start = seen + new.shape[1] if counter_moves_early and seen else seen
        positions = start + torch.arange(new.shape[1])[None]
        output = model(new, cache=cache, position_ids=positions, logits_to_keep=1)
        cache, seen = output.cache, tokens.shape[1]
        return output.logits[:, -1]

    return step


def test_the_cache_changes_nothing(parity, candidate_model, prompt):
    parity.decode(uncached(candidate_model), cached(candidate_model), prompt, steps=6)


def test_a_cache_position_fault_is_caught(candidate_model, prompt):
    faulty = cached(candidate_model, counter_moves_early=True)
    # A Parity of its own, since the fixture would fail this test on the divergence.
    check = Parity().decode(uncached(candidate_model), faulty, prompt, steps=4)
    print(check)
    assert [(f.cause, f.confirmed, f.call) for f in check.findings] == [("cache", True, 1)]
