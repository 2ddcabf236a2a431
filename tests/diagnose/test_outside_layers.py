"""Mistakes in the code around the layers: in a search, a sampler, or the choice of a mask."""

import copy
import importlib.util
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pytest_parity import Parity

WIDTH, VOCABULARY, BEAMS = 16, 12, 3


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.into = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.out, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, token, cache):
        cache["state"] = 0.8 * cache["state"] + self.into(self.words(token))
        return self.head(self.out(cache["state"].tanh()))


def beam_search(model, start, moves_the_state):
    tokens, cache = start.repeat(BEAMS), {"state": torch.zeros(BEAMS, WIDTH)}
    scores = torch.tensor([0.0, -1e4, -1e4])
    for _ in range(6):
        totals = scores[:, None] + model(tokens, cache).log_softmax(-1)
        scores, best = totals.flatten().topk(BEAMS)
        tokens = best % VOCABULARY
        if moves_the_state:
            cache["state"] = cache["state"][best // VOCABULARY]
    return scores


@pytest.mark.parametrize("seed", range(6))
def test_a_state_that_stays_behind_when_beams_change_places(seed):
    torch.manual_seed(seed)
    reference = Recurrent().eval()
    check = Parity().bisect(
        reference,
        copy.deepcopy(reference),
        inputs=torch.tensor([3]),
        ref_call=lambda model, start: beam_search(model, start, True),
        cand_call=lambda model, start: beam_search(model, start, False),
    )
    first = check.findings[0]
    assert first.cause == "layout" or any("[best //" in line.text for line in first.lines), check
    assert {finding.cause for finding in check.findings if finding.confirmed} <= {"layout"}


def test_a_temperature_that_is_applied_after_the_softmax():
    def trainer(model, ids):
        return (model(ids) / 0.7).log_softmax(-1).gather(-1, ids[..., None])

    def sampler(model, ids):
        return model(ids).log_softmax(-1).gather(-1, ids[..., None]) / 0.7

    torch.manual_seed(0)
    reference = nn.Sequential(nn.Embedding(40, WIDTH), nn.Linear(WIDTH, 40)).eval()
    ids = torch.randint(40, (2, 12))
    port = copy.deepcopy(reference)
    check = Parity().bisect(reference, port, inputs=ids, ref_call=trainer, cand_call=sampler)
    (finding,) = check.findings
    assert (finding.cause, finding.confirmed) == ("op-order", True)
    assert "must come before log_softmax" in finding.message


class Attention(nn.Linear):
    def forward(self, x, mask):
        return F.scaled_dot_product_attention(*super().forward(x).chunk(3, -1), attn_mask=mask)


class Sliding(nn.Module):
    def __init__(self, slides):
        super().__init__()
        self.slides, self.attention = slides, Attention(WIDTH, 3 * WIDTH)

    def forward(self, x, mask):
        if self.slides:
            mask = mask.masked_fill(torch.ones_like(mask).tril(-4).bool(), -1e9)
        return x + self.attention(x, mask)


class Alternating(nn.Module):
    def __init__(self, first):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(Sliding(index == first) for index in range(2))

    def forward(self, x):
        mask = torch.full((1, 10, 10), -1e9).triu(1)
        for layer in self.layers:
            x = layer(x, mask)
        return x


def test_a_window_on_the_other_layers():
    check = Parity().bisect(Alternating(0), Alternating(1), inputs=torch.randn(1, 10, WIDTH))
    first = check.findings[0]
    assert (first.candidate, first.cause) == ("layers.0", "mask"), check
    assert any("if self.slides" in line.text for line in first.lines), check


def test_a_nan_weight_on_both_sides_is_placed():
    torch.manual_seed(0)
    reference = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Linear(8, 4)).eval()
    reference[2].weight.data[3, 5] = torch.nan
    check = Parity().bisect(reference, copy.deepcopy(reference), inputs=torch.randn(2, 8))
    assert (check.findings[0].reference, check.findings[0].cause) == ("2", "non-finite"), check


def test_the_changed_line_of_a_copied_file_is_cited(tmp_path, monkeypatch):
    """The values part in `forward`, far from the line that decides it."""
    fork = tmp_path / Path(__file__).name
    right, wrong = (f"Sliding(index {operator} first)" for operator in ("==", "!="))
    fork.write_text(Path(__file__).read_text().replace(right, wrong))
    spec = importlib.util.spec_from_file_location("fork", fork)
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "fork", module)
    spec.loader.exec_module(module)
    check = Parity().bisect(Alternating(0), module.Alternating(0), inputs=torch.randn(1, 10, WIDTH))
    assert any(wrong in line.text for line in check.findings[0].lines), check
