"""An LSTM in eval mode, whose gradient cuDNN refuses to take."""

import pytest
import torch
from torch import nn

from pytest_parity import Parity
from tests.devices.accelerators import DEVICE
from tests.localize.ports import WIDTH, X, bisect, places, scaled, seeded

REAL = torch.arange(7) < torch.tensor([[7], [4]])
# cuDNN gives this warning for weights that were copied, as they are for a rerun in float64.
pytestmark = pytest.mark.filterwarnings("error:RNN module weights")


class Tagger(nn.Module):
    def __init__(self, padding=None):
        super().__init__()
        self.first, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(16, 5)
        self.lstm, self.padding = nn.LSTM(WIDTH, 16, batch_first=True), padding

    def forward(self, x, real):
        if self.padding is not None:
            x = x.masked_fill(~real[..., None], self.padding)
        return self.head(self.lstm(self.first(x))[0])


def loss(model, x, real):
    return (model(x, real) * real[..., None]).square().sum()


def gradients(reference, candidate):
    return Parity().gradients(reference, candidate, inputs=(X, REAL), ref_loss=loss, cand_loss=loss)


def test_bisect_finds_the_padding_by_its_gradient():
    reference, candidate = seeded(Tagger).to(DEVICE), seeded(Tagger, padding=0.0).to(DEVICE)
    check = bisect(reference, candidate, (X, REAL), mask=REAL)
    assert check and check.coverage.parameters == check.coverage.total_parameters, str(check)
    assert not any("cannot be differentiated" in note for note in check.notes)
    wrong = scaled(seeded(Tagger), "head").to(DEVICE)
    assert places(bisect(reference, wrong, (X, REAL), mask=REAL)) == ["head"]


def test_gradients():
    reference, candidate = seeded(Tagger), seeded(Tagger).to(DEVICE)
    assert (check := gradients(reference, candidate)), str(check)
    candidate.lstm.register_forward_pre_hook(lambda module, args: args[0].detach())
    assert not gradients(reference, candidate)


@pytest.mark.parametrize("raising", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_cudnn_is_off_for_the_gradient_in_eval_mode_and_then_on_again(training, raising):
    enabled = set()

    def note(module, args):
        if torch.is_grad_enabled():
            enabled.add(torch.backends.cudnn.enabled)
            assert not raising

    candidate = seeded(Tagger).to(DEVICE).train(training)
    candidate.lstm.register_forward_pre_hook(note)
    assert gradients(seeded(Tagger), candidate).ok != raising
    assert enabled == {training} and torch.backends.cudnn.enabled
