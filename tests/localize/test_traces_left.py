"""What a search takes while it runs, and what is left of it afterwards."""

import io
import random
import sys
import tempfile

import numpy as np
import psutil
import pytest
import torch
from torch import nn

from pytest_parity import UsageError, progress
from tests.localize import ports
from tests.localize.ports import WIDTH, X, bisect, noise, places


def state(*models):
    modules = [module for model in models for module in model.modules()]
    tensors = [tensor for model in models for tensor in model.state_dict(keep_vars=True).values()]
    return (
        [(m.training, type(m), sorted(vars(m)), getattr(m, "eps", None)) for m in modules],
        [{key: len(value) for key, value in vars(m).items() if "hooks" in key} for m in modules],
        [(id(t), t.data_ptr(), t.dtype, t.requires_grad, t.grad, t.tolist()) for t in tensors],
        (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()),
        (torch.is_grad_enabled(), torch.get_default_dtype(), nn.Module.__call__),
    )


def faulty_pair(dtype):
    """A pair whose search needs every kind of run: padded, rounded, and with several faults."""
    reference, candidate = ports.reference(), ports.faulty_candidate().to(dtype)
    candidate.padding = 0.0
    reference.layers[1].requires_grad_(False)
    candidate.tower[0].train()
    real = torch.arange(7) < torch.tensor([[7], [4]])
    how = {"mask": real, "cand_call": lambda m, x, real: m(x.mul_(1).to(dtype), real)}
    return reference, candidate, (X.clone(), real), how


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_models_generators_and_inputs_are_as_they_were(dtype):
    reference, candidate, inputs, how = faulty_pair(dtype)

    def draw(*_):
        torch.rand(1)
        random.random()

    candidate.register_forward_hook(draw)
    before = state(reference, candidate)
    check = bisect(reference, candidate, inputs, **how)
    assert places(check) == ["tower.0.mix.value", "tower.2.feed"], check
    assert state(reference, candidate) == before
    assert torch.equal(inputs[0], X) and not inputs[0].requires_grad


def test_running_statistics_do_not_move():
    models = ports.convolutional(), ports.convolutional().train()
    before = state(*models)
    check = bisect(*models, noise(4, 3, 8, 8))
    assert places(check) == ["1", "4"], check
    assert state(*models) == before


@pytest.mark.parametrize(
    ("side", "error"), [(0, KeyboardInterrupt), (0, RuntimeError), (1, KeyboardInterrupt)]
)
def test_so_they_are_after_an_exception_in_any_run(side, error):
    reference, candidate, inputs, how = faulty_pair(torch.bfloat16)
    runs, fatal = 0, 0

    def count(*_):
        nonlocal runs
        runs += 1
        if runs == fatal:
            raise error

    (reference.layers[1].q, candidate.tower[1].mix.query)[side].register_forward_hook(count)
    before = state(reference, candidate)
    bisect(reference, candidate, inputs, **how)
    assert runs > 3
    for fatal in range(1, runs + 1):
        runs = 0
        if error is KeyboardInterrupt:
            with pytest.raises(error):
                bisect(reference, candidate, inputs, **how)
        else:
            check = bisect(reference, candidate, inputs, **how)
            assert not check or "the reference raised RuntimeError" in check.notes[-1], fatal
        assert state(reference, candidate) == before, fatal


def test_captures_past_the_budget_go_to_disk_and_leave_no_file(monkeypatch, tmp_path):
    models, x = (ports.reference(), ports.faulty_candidate()), noise(8, 64, WIDTH)
    in_memory = bisect(*models, x)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("PARITY_MEMORY_MB", "0")
    descriptors = psutil.Process().num_fds()
    spilt = bisect(*models, x)
    assert "MB of captures went to disk" in spilt.notes[-1] and spilt.notes[:-1] == in_memory.notes
    assert (spilt.findings, spilt.places) == (in_memory.findings, in_memory.places)
    assert len(spilt.findings) == 2
    assert not list(tmp_path.iterdir()) and psutil.Process().num_fds() == descriptors


def test_a_budget_that_is_no_size_is_refused(monkeypatch):
    monkeypatch.setenv("PARITY_MEMORY_MB", "2GB")
    with pytest.raises(UsageError, match="PARITY_MEMORY_MB=2GB"):
        bisect(*ports.encoders(1))


@pytest.mark.parametrize("terminal", [True, False])
def test_a_long_run_shows_a_bar_on_a_terminal_and_erases_it(monkeypatch, terminal):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(progress, "_REDRAW_SECONDS", 0)
    assert bisect(*ports.encoders())
    frames = screen.getvalue().split("\r")
    if terminal:
        assert frames[1].startswith("bisect [") and len(set(frames)) > 10
        assert not "".join(frames[-2:]).strip()
    else:
        assert frames == [""]
