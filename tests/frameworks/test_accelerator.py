"""Tensors on a GPU are compared there. Where there is none, CPU tensors take the same path."""

import pytest
import torch

from pytest_parity import Parity
from pytest_parity.frameworks.torch import tensors
from pytest_parity.numerics import metrics, tolerances

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SPAN = 4096
X = torch.randn(8, 100, 128, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def on_device(monkeypatch):
    """Compares on the device, and returns the row and the size of each copy to the host."""
    monkeypatch.setattr(metrics, "SPAN", SPAN)
    monkeypatch.setattr(tolerances, "SAMPLE", SPAN)
    to_host = tensors._to_host

    def compare(ref, cand, **how):
        copies = []
        with monkeypatch.context() as patch:
            patch.setattr(tensors, "on_accelerator", lambda value: value.is_floating_point())
            patch.setattr(tensors, "_to_host", lambda v: copies.append(v.numel()) or to_host(v))
            sides = [each.to(DEVICE) if torch.is_tensor(each) else each for each in (ref, cand)]
            (row,) = Parity().compare("x", *sides, **how).rows
        return row, copies

    return compare


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("gain", [1 + 1e-6, 1.1])
@pytest.mark.parametrize(
    "how", [{}, {"atol": 0.05}, {"rtol": 0.1}, {"mask": (X[..., 0] > 0).numpy()}]
)
def test_the_verdict_is_that_of_the_host(on_device, dtype, gain, how):
    ref, cand = X.to(dtype), (X * gain).to(dtype).mT.contiguous().mT
    row, _ = on_device(ref, cand, **how)
    (host,) = Parity().compare("x", ref, cand, **how).rows
    assert (row.ok, row.over, row.max, row.worst) == (host.ok, host.over, host.max, host.worst)
    assert (row.mean, row.used) == pytest.approx((host.mean, host.used), rel=1e-4)


def test_nothing_is_copied_for_a_pass_and_a_sample_for_a_derived_tolerance(on_device):
    row, copies = on_device(X, X + 1e-6, atol=1e-3)
    assert row.ok and copies == []
    row, copies = on_device(X, X + 1e-6)
    assert row.ok and copies == [SPAN]


def test_a_span_that_the_device_cannot_judge_is_copied_alone(on_device):
    ref = X.clone()
    ref[3, 3, 3] = -torch.inf
    row, copies = on_device(ref, ref.clone(), atol=0)
    assert row.ok and copies == [SPAN] * 2


def test_against_the_host_it_is_copied_span_by_span(on_device):
    row, copies = on_device(X.numpy(), X + 1e-6, atol=1e-3)
    assert row.ok and max(copies) <= SPAN and sum(copies) == X.numel()
