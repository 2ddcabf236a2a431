import json
import sys

import numpy as np
import pytest
import torch
from torch import nn

import pytest_parity
from pytest_parity import Parity
from pytest_parity.errors import UsageError
from pytest_parity.report.json_report import check_from, to_data

WORDS, WIDTH = 50, 32
PROMPT = torch.tensor([[3, 14, 15, 9], [2, 6, 5, 35]])


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.position = nn.Embedding(WORDS, WIDTH), nn.Embedding(64, WIDTH)
        self.qkv, self.head = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WORDS)

    def forward(self, tokens, past=None, start=0):
        x = self.embed(tokens) + self.position(torch.arange(tokens.shape[1]) + start)
        q, kv = self.qkv(x).split([WIDTH, 2 * WIDTH], -1)
        kv = kv if past is None else torch.cat([past, kv], 1)
        k, v = kv.chunk(2, -1)
        mixed = (q[:, -1:] @ k.mT / WIDTH**0.5).softmax(-1) @ v
        return self.head(x[:, -1] + mixed[:, 0]), kv


def decoder():
    return Decoder().eval()


class Cached:
    """It never clears its cache, so it cannot start again."""

    def __init__(self, model, early=False):
        self.model, self.early, self.past, self.seen = model, early, None, 0

    def __call__(self, tokens):
        new = tokens[:, self.seen :]
        start = tokens.shape[1] if self.early and self.seen else self.seen
        logits, self.past = self.model(new, self.past, start)
        self.seen = tokens.shape[1]
        return logits


@pytest.fixture
def model():
    return decoder()


@pytest.fixture
def plain(model):
    """With no cache, and one more rounding, so that it is never the same bit for bit."""
    return lambda tokens: model(tokens)[0] * (1 + 2**-23)


def decode(ref, cand, prompt=PROMPT, steps=6, **options):
    return Parity().decode(ref, cand, prompt, steps=steps, **options)


def is_measured(check):
    limits = [row.allowed for row in check.rows if row.max]
    return bool(limits) and all("float64" in limit.basis for limit in limits)


def test_a_correct_cache_passes(model, plain):
    check = decode(plain, Cached(model))
    assert check and is_measured(check)
    assert [(step.top1, step.ok) for step in check.steps] == [(1, True)] * 6
    assert "6 steps, top-1 agreement 100%" in str(check)


def test_a_counter_that_moves_early(model, plain):
    check = decode(plain, Cached(model, early=True))
    (finding,) = check.findings
    assert (finding.cause, finding.confirmed, finding.call) == ("cache", True, 1)
    assert check.steps[0].kl < 1e-10 < 1e-3 < check.steps[1].kl
    assert "KL" in str(check) and "DIVERGED" in str(check)
    assert check_from(json.loads(json.dumps(to_data(check)))) == check


def test_a_fault_in_the_prefill_is_not_the_cache(model, plain):
    (finding,) = decode(plain, lambda tokens: model(tokens, start=1)[0]).findings
    assert finding.call == 0 and finding.cause != "cache"


def test_a_fault_that_comes_with_length_is_not_the_cache(model, plain):
    def windowed(tokens):
        return model(tokens[:, -6:], start=max(tokens.shape[1] - 6, 0))[0]

    (finding,) = decode(plain, windowed).findings
    assert (finding.call, finding.cause) == (3, "unknown")


def test_measuring_noise_leaves_a_cache_alone(model):
    cached = Cached(model)
    past, lengths = None, []

    def closure(tokens):
        nonlocal past
        seen = 0 if past is None else past.shape[1]
        logits, past = model(tokens[:, seen:], past, seen)
        lengths.append(tokens.shape[1])
        return logits * (1 + 2**-23)

    check = decode(closure, cached)
    assert check and is_measured(check)
    assert lengths == [4, 5, 6, 7, 8, 9]
    assert (past.dtype, past.shape[1], cached.seen) == (torch.float32, 9, 9)


def test_a_cache_inside_the_model_falls_back_on_the_other_sides_noise(model, plain):
    class Stateful(nn.Module):
        def __init__(self):
            super().__init__()
            self.model, self.step = model, Cached(model)

        def forward(self, tokens):
            return self.step(tokens)

    check = decode(Stateful().eval(), plain)
    assert check and is_measured(check)
    assert "the reference's noise was not measured" in check.notes[0]


def test_both_sides_are_fed_the_references_tokens(model, plain):
    fed = []

    def contrary(tokens):
        fed.append(tokens)
        return -plain(tokens)

    check = decode(plain, contrary, steps=3)
    assert fed[-1][:, 4:].T.tolist() == [list(step.reference) for step in check.steps[:2]]
    assert not any(step.top1 or step.tie for step in check.steps)


def test_a_swap_of_near_tied_tokens_is_a_tie():
    logits = np.array([1, 5, 5, 2], np.float32)
    nudged = np.nextafter(logits, np.float32([1, 5, 6, 2]))
    check = decode(lambda tokens: logits, lambda tokens: nudged, [1, 2], steps=2)
    assert check
    assert (check.steps[0].reference, check.steps[0].candidate) == ((1,), (2,))
    assert check.steps[0].tie and "near-tied" in str(check)


def test_the_same_tokens_do_not_excuse_other_logits(plain):
    def sharper(tokens):
        return plain(tokens) * 1.001

    check = decode(plain, sharper)
    assert not check and all(step.top1 == 1 for step in check.steps)
    assert decode(plain, sharper, rtol=2e-3)


def test_dropout_is_training_mode(model, plain):
    dropout = nn.Dropout(0.5)
    rng = torch.get_rng_state()
    assert decode(plain, lambda t: dropout(model(t)[0])).findings[0].cause == "training-mode"
    assert torch.equal(rng, torch.get_rng_state())


def test_a_step_that_raises_is_named(plain):
    check = decode(plain, lambda tokens: plain(tokens) if tokens.shape[1] < 6 else 1 / 0)
    assert [(f.cause, f.call) for f in check.findings] == [("error", 2)]
    assert "ZeroDivisionError" in str(check)


def test_nan_fails(plain):
    def broken(tokens):
        return plain(tokens) * torch.nan

    assert decode(broken, broken).findings[0].cause == "non-finite"


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"steps": 0}, "steps=0 decodes nothing"),
        ({"steps": 2.5}, "whole number"),
        ({"prompt": "Once upon"}, "token ids"),
        ({"prompt": {"input_ids": PROMPT}}, "pass its input_ids"),
        ({"prompt": PROMPT[:, :0]}, "not empty"),
        ({"cand": lambda tokens: torch.ones(2, 4, WORDS)}, "last position"),
        ({"cand": lambda tokens: tokens[:, -1]}, "int64 values"),
        ({"cand": lambda tokens: (tokens, tokens)}, "returned a tuple"),
    ],
)
def test_bad_input(plain, options, said):
    with pytest.raises(UsageError, match=said):
        decode(**{"ref": plain, "cand": plain, **options})


@pytest.mark.slow
def test_a_cached_reference_in_another_interpreter(model, plain):
    remote = pytest_parity.load(f"py:{__name__}:decoder", python=sys.executable)
    check = decode(Cached(remote), plain)
    assert check and is_measured(check) and not check.notes
    assert decode(Cached(remote), Cached(model, early=True)).findings[0].cause == "cache"
