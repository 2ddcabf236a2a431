"""A backend that another package installs, by its entry point."""

import os
import shutil
import subprocess
import sys

import pytest

CHECKS = """
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from pytest_parity import Parity, UsageError, backends, load
from pytest_parity.backends import Capability

torch.manual_seed(0)
MODEL = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 12), nn.Tanh(), nn.Linear(12, 4))
X = torch.randn(5, 8)


@pytest.fixture
def port(tmp_path):
    def dense(layer):
        return {"kernel": layer.weight.detach().numpy().T, "bias": layer.bias.detach().numpy()}

    a, b, c = map(dense, MODEL[::2])
    np.save(tmp_path / "net.npy", {"a": a, "f": "tanh", "b": b, "g": "tanh", "c": c})
    return load(f"tinynet:{tmp_path / 'net.npy'}")


def found(check):
    return [(each.candidate, each.cause, each.confirmed) for each in check.findings]


def test_a_right_port(parity, port):
    parity.stage("all", MODEL, port, inputs=X)
    assert not parity.bisect(MODEL, port, inputs=X).caveats
    parity.bisect(port, MODEL, inputs=X)
    parity.weights(MODEL, port)


def test_two_faults(port):
    port.steps["f"] = "relu"
    port.steps["c"]["kernel"][0] += 0.5
    faults = [("f", "activation", True), ("c", "weight-differs", True)]
    assert found(Parity().bisect(MODEL, port, inputs=X)) == faults
    assert found(Parity().stage("all", MODEL, port, inputs=X)) == faults
    assert [f.candidate for f in Parity().weights(MODEL, port).findings] == ["c.kernel"]


def test_what_it_does_not_declare(port, monkeypatch):
    with pytest.raises(UsageError, match="tinynet cannot differentiate"):
        Parity().gradients(port, port, inputs=X)
    adapter = backends.named("tinynet")
    unpatched = replace(adapter.backend, can=adapter.backend.can & ~Capability.PATCH)
    monkeypatch.setattr(adapter, "backend", unpatched)
    assert Parity().bisect(MODEL, port, inputs=X)
    port.steps["f"] = "relu"
    assert found(Parity().bisect(MODEL, port, inputs=X)) == [("f", "activation", True)]
    monkeypatch.setattr(adapter, "backend", replace(unpatched, can=Capability.RERUN))
    check = Parity().bisect(MODEL, port, inputs=X)
    assert not check and not check.places and "does not declare OBSERVE" in check.notes[0]
    with pytest.raises(UsageError, match="does not show weights"):
        Parity().weights(MODEL, port)
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory, pytestconfig):
    folder = tmp_path_factory.mktemp("tinynet")
    source = shutil.copytree(pytestconfig.rootpath / "fixtures/tinynet", folder / "source")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "--target", folder / "site", source], check=True)
    return folder / "site"


def test_it_gets_stage_bisect_and_weights(site, pytester, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    pytester.makepyfile(CHECKS)
    pytester.runpytest_subprocess().assert_outcomes(passed=3)


@pytest.mark.parametrize(
    ("file", "old", "new", "said"),
    [
        ("backend", "BACKEND =", "OTHER =", "does not import"),
        ("backend", '{"tinynet":', '{"onnx":', "takes the name 'onnx'"),
        ("adapter", "def write", "def put", "declares WEIGHTS, but tinynet_adapter has no write()"),
    ],
)
def test_a_broken_one_is_named(site, tmp_path, monkeypatch, file, old, new, said):
    path = shutil.copytree(site, tmp_path / "site") / f"tinynet_{file}.py"
    path.write_text(path.read_text(encoding="utf-8").replace(old, new), encoding="utf-8")
    monkeypatch.setenv("PYTHONPATH", str(path.parent), prepend=os.pathsep)
    code = "import tinynet, pytest_parity; pytest_parity.Parity().compare('a', 1.0, tinynet)"
    run = subprocess.run([sys.executable, "-B", "-c", code], capture_output=True, text=True)
    assert "UsageError: the backend 'tinynet'" in run.stderr and said in run.stderr
