"""The shortcuts that save a search time and memory change nothing that it finds."""

import itertools
import platform
from contextlib import closing

import numpy as np
import psutil
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from pytest_parity.backends import running
from pytest_parity.backends.torch import piecewise
from pytest_parity.core.store import Store
from pytest_parity.localize import reference, trials
from tests.localize import ports
from tests.localize.ports import WIDTH, Calling, X, bisect, noise, places, seeded


class Counting(nn.Linear):
    wide_calls = 0

    def forward(self, x):
        if x.dtype == torch.float64:
            type(self).wide_calls += 1
        return super().forward(x)


def careless(model, x):
    h = model.b(model.a(x))
    return (h + 100) - 100


def test_a_layer_that_agrees_is_not_computed_again_for_the_noise_after_it(monkeypatch):
    monkeypatch.setattr(Counting, "wide_calls", 0)
    parts = {"a": seeded(Counting, WIDTH, WIDTH), "b": nn.Tanh()}
    check = bisect(Calling(lambda m, x: m.b(m.a(x)), **parts), Calling(careless, **parts))
    assert check and "more rounding" in check.notes[0], check
    assert Counting.wide_calls == 3  # for the output on each side, and to see if one can be upcast


def test_skipping_layers_changes_no_noise_and_no_finding(monkeypatch):
    models = ports.reference(), ports.candidate()
    models[1].tower[2].feed.approximate = "tanh"
    quick = bisect(*models)
    for module in (reference, trials):
        monkeypatch.setattr(module, "skipped", lambda *_: set())
    slow = bisect(*models)
    assert (quick.places, quick.findings) == (slow.places, slow.findings)
    assert places(quick) == ["tower.2.feed"] and quick.findings[0].confirmed


class Turned(nn.Linear):
    """Its result lies column by column in memory, and the code after it counts on that."""

    def forward(self, x):
        return super().forward(x).T.contiguous().T


def test_a_layer_whose_layout_matters_is_computed_after_all():
    parts = {"a": seeded(Turned, WIDTH, WIDTH), "b": nn.Tanh()}
    ref = Calling(lambda m, x: m.b(m.a(x).T.view(-1)), **parts)
    cand = Calling(lambda m, x: (m.b(m.a(x).T.view(-1)) + 100) - 100, **parts)
    check = bisect(ref, cand, X[0])
    assert check and check.notes == ("the same logic, with more rounding: the output",), check


class Streaming(nn.Linear):
    def forward(self, x):
        self.last = super().forward(x + self.last)
        return self.last


def test_a_layer_with_state_keeps_all_its_calls_if_one_is_judged():
    def steps(model, x, offset=0):
        model.a.last = 0
        model.a(x)
        model.a.last = (model.a.last + offset) - offset
        return model.a(x * 2)

    part = seeded(Streaming, WIDTH, WIDTH)
    check = bisect(Calling(steps, a=part), Calling(lambda m, x: steps(m, x, 100), a=part))
    assert check and check.notes == ("the same logic, with more rounding: a",), check


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_a_convolution_in_strips_is_the_whole_one(monkeypatch, rank):
    monkeypatch.setattr(piecewise, "UNFOLDED", 1)
    convolve, x = getattr(F, f"conv{rank}d"), noise(2, 4, *(23, 8, 7)[:rank])
    for taps, stride, padding, dilation in itertools.product((1, 3), (1, 3), (0, 2), (1, 2)):
        weight, bias = noise(6, 2, *[taps] * rank, seed=1), noise(6, seed=2)
        how = {"stride": stride, "padding": padding, "dilation": dilation, "groups": 2}
        with running("float32"):
            strips = convolve(x, weight, bias, **how)
        whole = convolve(x.double(), weight.double(), bias.double(), **how)
        torch.testing.assert_close(strips, whole, rtol=0, atol=1e-13)


def test_a_product_in_bands_is_the_whole_one(monkeypatch):
    monkeypatch.setattr(piecewise, "UPCAST", 3 * WIDTH)
    layer = seeded(nn.Linear, WIDTH, 10)
    with running("float32"):
        bands = layer(X)
    torch.testing.assert_close(bands, layer.double()(X.double()), rtol=0, atol=1e-13)


def test_a_large_tensor_sends_earlier_captures_to_disk(monkeypatch):
    monkeypatch.setenv("PARITY_MEMORY_MB", "1")
    small, large = noise(1 << 13).numpy(), noise(256, 256).numpy().T
    store = Store()
    kept = [store.keep(small)]
    assert not store.spilt
    kept.append(store.keep(large))
    assert store.spilt == small.nbytes + large.nbytes
    assert (kept[0].get() == small).all() and (kept[1].get() == large).all()
    store.close()


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc's malloc")
def test_freed_memory_goes_back_to_the_system_once_a_store_is_full():
    def resident():
        return psutil.Process().memory_info().rss

    pieces = [np.ones(1 << 16, np.uint8) for _ in range(2048)]
    del pieces[::2]  # 64 MiB of holes, between pieces that are still in use
    with closing(Store(share=0)) as store:
        before = resident()
        store.make_room()
        assert before - resident() < 16 << 20
        store.keep(pieces[0])
        store.make_room()
        assert before - resident() > 48 << 20


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_with_no_memory_to_spare_padding_is_found_and_weights_come_back(monkeypatch, dtype):
    monkeypatch.setenv("PARITY_MEMORY_MB", "0")
    monkeypatch.setattr("pytest_parity.core.store.MIN_SPILL_BYTES", 1)
    ref, cand = ports.encoders(2)
    cand.padding, real = 0.0, torch.arange(7) < torch.tensor([[7], [4]])
    before = {name: weight.clone() for name, weight in ref.state_dict().items()}
    assert (check := bisect(ref, cand.to(dtype), (X, real), mask=real)), check
    torch.testing.assert_close(ref.state_dict(), before, rtol=0, atol=0)
