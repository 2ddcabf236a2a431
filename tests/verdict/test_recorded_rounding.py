"""With a side in 16 bits, a recording's reruns were made for the weights that the port then had."""

import pytest
import torch
from torch import nn

from pytest_parity import Parity
from pytest_parity.sides.recordings.recorder import Recorder
from pytest_parity.sides.recordings.replayer import Replayer
from pytest_parity.sides.recordings.scopes import REHEARSING, RecordingError
from pytest_parity.sides.recordings.script import Subject
from pytest_parity.sides.specs import Spec
from pytest_parity.verdict.policy import overall

X = torch.randn(4, 16, generator=torch.Generator().manual_seed(0))
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
STALE = "is stale: the candidate's weights have changed .* --parity-record"


class Net(nn.Module):
    def __init__(self, scale=0.3, eps=1e-5):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last, self.scale = nn.Linear(16, 64), nn.Linear(64, 20), scale
        self.norm = nn.LayerNorm(64, eps)

    def forward(self, x):
        hidden = self.first(x.to(self.first.weight.dtype)) * self.scale
        return self.last(self.norm(hidden.tanh()))


def times(factor, scale=0.3):
    net = Net(scale)
    for weight in net.first.parameters():
        weight.data *= factor
    return net


def folded():
    return times(0.3, scale=1)


CHECKS = {
    "check": lambda *models: Parity().check(*models, inputs=X, budget=0)[0],
    "bisect": lambda *models: Parity().bisect(*models, inputs=X),
    "stage": lambda *models: Parity().stage("y", *models, inputs=X),
}


def recorded(root, check, reference, port):
    subject = Subject(root / "__parity__/a/b.json", root, "test", Spec.parse("py:absent:build"))
    recorder, token = Recorder(subject, reference, 8_000_000), REHEARSING.set(True)
    try:
        check(recorder.model, port)
    finally:
        REHEARSING.reset(token)
    recorder.save()
    return lambda later_port: check(Replayer(subject).model, later_port)


@pytest.mark.parametrize("dtypes", [(F32, BF16), (BF16, F32), (BF16, BF16), (F16, F16)], ids=str)
def test_a_port_that_has_since_folded_a_scale_is_not_blamed(tmp_path, dtypes):
    check, reference, port = CHECKS["check"], Net().to(dtypes[0]), folded().to(dtypes[1])
    assert check(reference, port)
    replay = recorded(tmp_path, check, reference, Net().to(dtypes[1]))
    if dtypes == (F32, BF16):  # all that is rounded is the port's, whose noise is measured anew
        assert replay(port)
    else:
        with pytest.raises(RecordingError, match=STALE):
            replay(port)
    assert recorded(tmp_path, check, reference, port)(port)


@pytest.mark.parametrize("name", ["check", "bisect"])
def test_nor_is_one_whose_weights_were_mended(tmp_path, name):
    replay = recorded(tmp_path, CHECKS[name], Net(), times(2).bfloat16())
    with pytest.raises(RecordingError, match=STALE):
        replay(Net().bfloat16())


class Positional(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.arange(2000 * 16).sin().view(-1, 16), persistent=False)

    def forward(self, x):
        return super().forward(x + self.table[: x.shape[1]])


def test_nor_is_one_whose_new_rounding_only_a_probe_reads(tmp_path):
    def check(*models):
        return overall(each.verdict for each in Parity().check(*models, inputs=X.view(2, 2, 16)))

    reference, port = Positional().bfloat16(), Positional().bfloat16()
    replay = recorded(tmp_path, check, reference, port)
    port.table.view(torch.int16)[8:, 3] += 1
    assert check(reference, port) == "same"
    with pytest.raises(RecordingError, match=STALE):
        replay(port)


@pytest.mark.parametrize("name", CHECKS)
def test_a_fault_is_still_a_difference(tmp_path, name):
    replay = recorded(tmp_path, CHECKS[name], Net(), Net().bfloat16())
    assert replay(Net().bfloat16())
    assert replay(times(2).bfloat16()).differs
    faint = replay(Net(eps=5e-5).bfloat16())
    assert faint.differs and "in float64" in " ".join(str(faint).split())
