"""A model in another interpreter, mostly on the oldest Python and numpy that it may have."""

import gc
import signal
import subprocess
import sys
import textwrap
import time

import numpy as np
import psutil
import pytest
import torch

from pytest_parity import Parity, UsageError, load
from pytest_parity.errors import WorkerError

X = np.random.default_rng(0).normal(size=(8, 64)).astype(np.float32)
LEGACY = """
    import os, subprocess, sys, time
    import numpy as np

    class Model:
        def __init__(self):
            self.gain = 2
            self.layers = [np.tanh, np.exp]
            self.version = tuple(sys.version_info[:2])
            self.pid = os.getpid()

        def __call__(self, x):
            return {"out": np.tanh(x * self.gain), "rows": len(x)}

        def chatter(self, x):
            print("x" * 1_000_000)
            os.write(1, b"\\0" * 1000)
            os.write(2, b"\\xff" * 100_000)
            return x, sys.stdin.read()

        def labels(self):
            return np.array(["cat", None], object)

        def fail(self, x):
            raise KeyError("no such layer")

        def die(self, how):
            print("last words", file=sys.stderr)
            if how < 0:
                os.kill(os.getpid(), -how)
            else:
                sys.exit(how)

        def fork(self):
            child = os.fork()
            if not child:
                time.sleep(60)
                os._exit(0)
            return child

        def hang(self, path):
            open(path, "w").close()
            time.sleep(60)

        def cyclic(self):
            output = []
            output.append(output)
            return output

    def in_torch():
        import torch
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU(), torch.nn.Dropout())
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "legacy.py").write_text(textwrap.dedent(LEGACY))
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("legacy", None)


@pytest.fixture
def model(program):
    return load("py:legacy:Model", python=program("py38"))


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_attributes_indexing_and_calls(model):
    assert model.version == (3, 8)
    assert model.layers[1](0.0) == 1 and len(model.layers) == 2
    model.gain = 0
    assert not model(X)["out"].any()
    with pytest.raises(AttributeError, match="has no attribute 'gian'"):
        model.gian  # noqa: B018


def test_a_stage_has_its_tolerance_measured_there(model):
    def port(gain):
        return lambda x: {"out": 2 * torch.sigmoid(gain * x) - 1, "rows": 8}

    how = {"inputs": X, "frameworks": ("numpy", "torch"), "mask": {"out": abs(X) > 0.2}}
    check = Parity().stage("x", model, port(4), **how)
    assert check and "the reference's rounding noise" in check.rows[0].allowed.basis
    assert not Parity().stage("x", model, port(4.001), **how)


def test_a_torch_model_gets_its_own_tensors_and_leaves_no_trace():
    remote, local = load("py:legacy:in_torch", python=sys.executable), load("py:legacy:in_torch")
    check = Parity().stage("x", lambda x: remote(x) * 3 / 3, local, inputs=X)
    assert check and "float64" in check.rows[0].allowed.basis
    assert "same callable" in Parity().stage("x", remote[0], remote[0], inputs=X).notes[0]
    local[1].approximate = "tanh"
    assert not Parity().stage("x", remote, local, inputs=X)
    Parity().stage("x", lambda x: remote.train()(x), local, inputs=X, atol=1)
    assert remote.training is False


def test_noise_on_stdout_and_a_tensor_larger_than_the_pipe(model):
    large = np.arange(3_000_000)
    back, read = model.chatter(large)
    assert np.array_equal(back, large) and read == ""


def test_an_array_of_objects_goes_there_and_comes_back(model):
    labels = np.array(["cat", None], object)
    assert Parity().stage("x", lambda x: model.chatter(x)[0], np.copy, inputs=labels)
    assert Parity().stage("x", model.labels, lambda: labels)


def test_a_value_too_large_to_send_is_refused_and_the_worker_goes_on(model, monkeypatch):
    monkeypatch.setattr("pytest_parity.sides.worker.wire.MAX_HEADER_BYTES", 1000)
    with pytest.raises(UsageError, match="too large to send"):
        model(list(range(1000)))
    assert model.gain == 2


def test_an_exception_there_is_a_failed_check_and_the_worker_goes_on(model):
    (finding,) = Parity().stage("x", model.fail, np.tanh, inputs=X).findings
    assert finding.cause == "error" and "KeyError: 'no such layer'" in finding.details[-1]
    assert any("legacy.py" in line for line in finding.details)
    with pytest.raises(UsageError, match="contains itself"):
        model.cyclic()
    with pytest.raises(UsageError, match="a function cannot be sent.*py:module:function"):
        model(lambda: 1)
    assert model.gain == 2


@pytest.mark.parametrize(
    ("how", "message"),
    [(3, "exit 3"), (-signal.SIGKILL, "memory ran out"), (-signal.SIGTERM, "signal 15")],
)
def test_a_worker_that_dies_is_reported_with_its_output(model, how, message):
    child = model.fork()  # which holds the pipe open
    check = Parity().stage("x", model.die, abs, inputs=int(how))
    report = " ".join(str(check).split())
    assert not check and message in report and "last words" in report
    with pytest.raises(WorkerError, match="last words"):
        model(X)
    wait_until(lambda: is_gone(child))


def test_the_worker_ends_with_its_last_proxy(program):
    model = load("py:legacy:Model", python=program("py38"))
    pid = model.pid
    del model
    gc.collect()
    assert is_gone(pid)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_no_worker_outlives_an_interrupted_run(program, tmp_path, monkeypatch, ending):
    source = f"""
        import pytest

        @pytest.mark.parity(reference="py:legacy:Model", reference_python={program("py38")!r})
        def test_port(parity, reference_model):
            reference_model.fork()
            parity.stage("x", reference_model.hang, len, inputs="started")
    """
    (tmp_path / "test_port.py").write_text(textwrap.dedent(source))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    command = [sys.executable, "-m", "pytest", "-p", "pytest_parity.plugin", "--parity"]
    # A shell starts a background job with Ctrl-C ignored, and children inherit that.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL) as run:
        signal.signal(signal.SIGINT, before)
        wait_until((tmp_path / "started").exists)
        workers = [child.pid for child in psutil.Process(run.pid).children(recursive=True)]
        run.send_signal(ending)
        assert run.wait(30) in (pytest.ExitCode.INTERRUPTED, -signal.SIGKILL)
    assert len(workers) == 2
    wait_until(lambda: all(map(is_gone, workers)))


def test_an_interpreter_without_numpy(program, tmp_path):
    bare = tmp_path / "bare"
    bare.write_text(f'#!/bin/sh\nexec "{program("py38")}" -S "$@"\n')
    bare.chmod(0o755)
    with pytest.raises(WorkerError, match="numpy is not installed here"):
        load("py:legacy:Model", python=bare)


def test_a_program_that_is_not_python(tmp_path):
    script = tmp_path / "script"
    script.write_text("not a program")
    script.chmod(0o755)
    with pytest.raises(UsageError, match="cannot start"):
        load("py:legacy:Model", python=script)


def test_a_load_that_fails_leaves_no_worker(program):
    before = set(psutil.Process().children())
    with pytest.raises(UsageError, match="did you mean 'Model'"):
        load("py:legacy:Modle", python=program("py38"))
    assert set(psutil.Process().children()) <= before


def test_all_that_a_worker_may_import_is_python_3_8(program, pytestconfig):
    home = pytestconfig.rootpath / "src" / "pytest_parity"
    files = []
    for folder in ("sides/worker", "backends", "core"):
        files += (home / folder).rglob("*.py")
    parse = "import ast, sys; [ast.parse(open(f, 'rb').read(), f) for f in sys.argv[1:]]"
    subprocess.run([program("py38"), "-c", parse, *files], check=True)
    # Only a search imports these, and it runs in the parent.
    core = {f.stem for f in (home / "core").glob("[a-z]*.py")} - {"alignment", "matches", "trace"}
    modules = [f"pytest_parity.core.{name}" for name in core] + ["pytest_parity.sides.worker.main"]
    imports = "; ".join(f"import {module}" for module in modules)
    subprocess.run([program("py38"), "-B", "-c", imports], cwd=home.parent, check=True)
