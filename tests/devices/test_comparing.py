"""Tensors on a GPU are compared there. Where there is none, CPU tensors take the same path."""

import contextlib

import pytest
import torch

from pytest_parity import Parity
from pytest_parity.backends.torch import tensors
from pytest_parity.core import metrics, tolerances
from pytest_parity.core import row_errors as gaps
from pytest_parity.core.relative_error import count_over, relative_error
from tests.devices.accelerators import DEVICE

SPAN = 4096
X = torch.randn(8, 100, 128, generator=torch.Generator().manual_seed(0))


def moved(*values):
    """They stay on the CPU if one is float64 and the device has none."""
    double = any(each.dtype == torch.float64 for each in values if torch.is_tensor(each))
    device = "cpu" if double and not tensors.holds_float64(DEVICE) else DEVICE
    return [each.to(device) if torch.is_tensor(each) else each for each in values]


@pytest.fixture
def watched(monkeypatch):
    """A context where floats count as on a device. It gives the size of each copy to the host."""
    for module, name in ((metrics, "SPAN"), (gaps, "SPAN"), (tolerances, "SAMPLE")):
        monkeypatch.setattr(module, name, SPAN)
    to_host = tensors._to_host

    @contextlib.contextmanager
    def watch():
        copies = []
        with monkeypatch.context() as patch:
            patch.setattr(tensors, "on_accelerator", lambda value: value.is_floating_point())
            patch.setattr(tensors, "_to_host", lambda v: copies.append(v.numel()) or to_host(v))
            yield copies

    return watch


@pytest.fixture
def on_device(watched):
    """Compares on the device, and returns the row and the copies."""

    def compare(ref, cand, **how):
        with watched() as copies:
            (row,) = Parity().compare("x", *moved(ref, cand), **how).rows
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


def test_float64_and_nan_are_copied_span_by_span(on_device):
    row, copies = on_device(X.double(), X.double().sqrt(), atol=1e-3)
    assert row.cause == "non-finite" and max(copies) <= SPAN
    assert f"{int((X < 0).sum()):,} NaN" in row.detail


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fill", [0.0, -1e9, -torch.inf])
@pytest.mark.parametrize("unit", [1, 1e-20])
def test_the_relative_error_is_that_of_the_host(watched, dtype, fill, unit):
    ref = (X[:2] * unit).masked_fill(X[:2, :, :1] > 1, fill)
    pair, live = (ref.to(dtype), (ref * 1.1).mT.contiguous().mT), (X[0] > -1).numpy()
    host = [tensors.export(each) for each in pair]
    expected = relative_error(*host, live)
    with watched() as copies:
        there = [tensors.export(each) for each in moved(*pair)]
        assert relative_error(*there, live).parts == pytest.approx(expected.parts, rel=1e-5)
        assert count_over(*there, expected * 0.5) == count_over(*host, expected * 0.5) > 0
    assert max(copies) <= (SPAN // 128 if unit == 1 else SPAN)  # a sum for each row


def test_the_relative_error_against_the_host_is_taken_span_by_span(watched):
    with watched() as copies:
        host, there = tensors.Tensor.of(X.numpy()), tensors.export(X.to(DEVICE))
        assert relative_error(host, there).whole == relative_error(there, host).whole == 0
    assert max(copies) <= SPAN


@pytest.mark.parametrize("fault", [0, 1e-3])
def test_a_measured_tolerance_copies_no_output_whole(watched, fault):
    torch.manual_seed(0)
    ref = torch.nn.Linear(4, 512).to(DEVICE)
    weight, bias = ref.weight.detach(), ref.bias.detach()  # no model, so none is looked into

    def port(x):
        return (x[..., None] * weight.T).sum(-2) + bias + fault

    def stage():
        parity = Parity()
        parity.inputs(X[0, :, :4].to(DEVICE))
        return parity.stage("x", lambda x: ref(x), port).rows[0]

    host = stage()
    with watched() as copies:
        row = stage()
    assert (row.ok, row.over, row.allowed.source) == (not fault, host.over, "measured")
    assert row.used == pytest.approx(host.used, rel=1e-4)
    assert max(copies) <= SPAN < row.compared
