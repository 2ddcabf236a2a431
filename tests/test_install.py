"""The package outside its checkout, beside the oldest Python, pytest and numpy that it allows."""

import os
import re
import shutil
import subprocess
import sys

import pytest
import tomllib
from packaging.requirements import Requirement
from packaging.version import Version

pytestmark = pytest.mark.slow

SUITE = """
import sys
import numpy as np
import pytest

X = np.linspace(1, 2, 2_200_000, dtype="float32").reshape(1100, -1)

def build():
    return np.sqrt

@pytest.mark.parity(reference="py:test_port:build", reference_python=sys.executable)
def test_good(parity, reference_model):
    parity.stage("root", reference_model, lambda x: x / np.sqrt(x), inputs=X[:9])
    parity.compare("large", X.T, (X * 3 / 3).T)
    parity.compare("kl", X[:9], X[:9] + 1, metric="kl", atol=1e-9)
    parity.weights({"w": X[:9]}, {"w": X[:9].copy()})

def test_bad(parity):
    parity.stage("root", np.sqrt, lambda x: x**0.51, inputs=X[:9], mask=np.arange(9) < 5)
    parity.compare("turned", X[:9], X[:9].T)
    pytest.skip("which must not hide them")
"""


def call(*command, **how):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **how)
    return done.returncode, done.stdout + done.stderr


def pip(*arguments):
    code, output = call(
        sys.executable, "-m", "pip", *arguments, "--no-deps", "--no-build-isolation"
    )
    assert code == 0, output


@pytest.fixture
def source(pytestconfig, tmp_path):
    """What a clone would hold of the package."""
    folder = tmp_path / "source"
    shutil.copytree(pytestconfig.rootpath / "src", folder / "src")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(pytestconfig.rootpath / name, folder)
    return folder


def from_wheel(source):
    pip("wheel", source, "--wheel-dir", source.parent)
    return next(source.parent.glob("pytest_parity-*.whl"))


def from_git(source):
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Release"]):
        subprocess.run([*git, *step], check=True, capture_output=True)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("origin", [from_wheel, from_git])
def test_it_installs_and_works(origin, source, tmp_path, program):
    site, project = tmp_path / "site", tmp_path / "project"
    pip("install", origin(source), "--target", site)
    shutil.rmtree(source)
    assert (site / "pytest_parity" / "py.typed").exists() and (site / "bin" / "parity").exists()

    project.mkdir()
    (project / "test_port.py").write_text(SUITE)
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
    how = {"cwd": project, "env": {**environment, "PYTHONPATH": str(site)}}
    code, output = call(program("oldest"), "-m", "pytest", "--parity", "-W", "error", **how)
    assert code == 1 and "1 failed, 1 passed" in output, output
    assert "'root' is the first of 2 diverging stages" in output
    assert "4 of 6 checks in agreement" in output

    code, output = call(program("oldest"), "-m", "pytest_parity", "env", "new", "python", **how)
    assert code == 2 and "[env] extra" in output


def test_the_oldest_environment_holds_the_lower_bounds(pytestconfig, program):
    project = (pytestconfig.rootpath / "pyproject.toml").read_text()
    names = ('python = "', "pytest", "numpy")
    bounds = [re.search(f'{name}>=([0-9.]+)"', project)[1] for name in names]
    show = "import sys,pytest as p,numpy as n; print(sys.version[:7], p.__version__, n.__version__)"
    _, output = call(program("oldest"), "-c", show)
    assert [version.rpartition(".")[0] for version in output.split()] == bounds


def test_make_bounds_pins_the_lower_bound_of_every_extra(pytestconfig):
    project = tomllib.loads((pytestconfig.rootpath / "pyproject.toml").read_text())["project"]
    needs = (need for extra in project["optional-dependencies"].values() for need in extra)
    bounds = {(n.name, Version(s.version)) for n in map(Requirement, needs) for s in n.specifier}

    makefile = (pytestconfig.rootpath / "Makefile").read_text().replace("\\\n", " ")
    lists = " ".join(re.findall(r"^(?:packages|pins)\.lowest\S* := (.*)", makefile, re.MULTILINE))
    builds = {"pytorch-cpu": "torch", "tensorflow-cpu": "tensorflow"}
    pins = {(builds.get(n, n), Version(v)) for n, v in re.findall(r"([\w-]+)==?(\S+)", lists)}
    assert {pin for pin in pins if pin[0] not in ("python", "numpy")} == bounds
