"""Models on two devices, or offloaded from one, are compared and left where they were."""

import pytest
import torch
from torch import nn

from pytest_parity import Parity, transfer
from pytest_parity.backends.torch import state
from tests.devices.accelerators import DEVICE
from tests.localize import ports
from tests.localize.ports import Calling, X, bisect, linears, places, scaled, seeded

FAULT = "tower.0.mix.value"


def devices(model):
    return {weight.device.type for weight in model.parameters()}


@pytest.mark.parametrize("where", [("cpu", DEVICE), (DEVICE, "cpu"), (DEVICE, DEVICE)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_cause_is_confirmed_wherever_the_sides_are(where, dtype):
    reference, candidate = (model.to(each) for model, each in zip(ports.encoders(1), where))
    assert (check := bisect(reference, candidate.to(dtype), X.to(DEVICE))), str(check)
    candidate.tower[0].feed.approximate, candidate.tower[0].mix.scale = "tanh", 1.0
    check = bisect(reference, candidate)
    causes = [(finding.cause, finding.confirmed) for finding in check.findings]
    assert causes == [("scale", True), ("activation", True)], str(check)
    assert (devices(reference), devices(candidate)) == ({where[0]}, {where[1]})


def test_a_trial_repair_of_a_call_with_several_results_stays_on_the_device():
    def attention(batch_first):
        layer = seeded(nn.MultiheadAttention, ports.WIDTH, 4, batch_first=batch_first)
        return Calling(lambda m, x: m.attend(x, x, x)[0], attend=layer).to(DEVICE)

    (finding,) = bisect(attention(True), attention(False)).findings
    assert finding.confirmed and "batch_first" in finding.message


def test_weights_go_to_the_device_and_are_compared_there():
    reference, candidate = ports.encoders(1)[0], seeded(ports.Tower, 1, seed=1).to(DEVICE)
    assert not Parity().weights(reference, candidate)
    transfer(reference, candidate)
    assert (check := Parity().weights(reference, candidate)), str(check)
    assert places(Parity().weights(reference, scaled(candidate, FAULT))) == [f"{FAULT}.weight"]


@pytest.mark.slow
class TestOffloadingToTheCpu:
    def test_a_port_passes_and_a_fault_is_placed(self):
        import accelerate

        reference, candidate = ports.encoders(1)
        accelerate.cpu_offload(candidate, torch.device(DEVICE))
        assert (check := bisect(reference, candidate)), str(check)
        candidate.tower[0].pre_feed.eps = 1e-2
        assert places(Parity().stage("s", reference, candidate, inputs=X)) == ["tower.0.pre_feed"]
        assert devices(candidate) == {"meta"}

    def test_tf32_goes_by_the_device_that_computes(self, monkeypatch):
        import accelerate

        monkeypatch.setattr(state, "has_tf32", lambda device: device.type == DEVICE)
        assert state.uses_tf32(accelerate.cpu_offload(nn.Conv1d(1, 1, 1), torch.device(DEVICE)))


@pytest.mark.parametrize("raising", [False, True])
def test_the_devices_random_state_is_as_it_was(raising):
    def forward(m, x):
        y = m.a(x) + torch.rand(x.shape, device=x.device)
        assert not raising
        return y

    models = [Calling(forward, **linears("a")).to(DEVICE) for _ in range(2)]
    torch.manual_seed(0)
    expected = torch.rand(4, device=DEVICE)
    torch.manual_seed(0)
    assert not bisect(*models)
    assert torch.equal(torch.rand(4, device=DEVICE), expected)
