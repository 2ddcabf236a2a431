"""`parity env`, against conda-forge itself."""

import subprocess
import sys

import pytest

from pytest_parity.cli import main


@pytest.mark.slow
def test_it_builds_an_environment_once_and_prints_its_interpreter(tmp_path, capsys):
    command = ["env", str(tmp_path / "new env"), "python=3.8", "numpy=1.17"]
    assert main(command) == 0
    python = capsys.readouterr().out.strip()
    version = subprocess.check_output([python, "-c", "import numpy; print(numpy.__version__)"])
    assert version.startswith(b"1.17.")

    assert main(command) == 0
    assert capsys.readouterr() == (f"{python}\n", "")


@pytest.mark.slow
@pytest.mark.parametrize("package", ["python=2.1.99", "python=>=="])
def test_a_package_that_cannot_be_had_leaves_nothing(tmp_path, capsys, package):
    assert main(["env", str(tmp_path / "env"), package]) == 2
    out, error = capsys.readouterr()
    assert not out and "check the packages' names and versions" in error
    assert not (tmp_path / "env").exists()


def test_a_folder_of_other_files_is_left_alone(tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("mine")
    for folder in (tmp_path, tmp_path / "notes.txt"):
        assert main(["env", str(folder), "python"]) == 2
        assert "name a new or empty folder" in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_the_missing_extra_is_named(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "rattler", None)
    assert main(["env", str(tmp_path / "env"), "python"]) == 2
    assert "[env] extra" in capsys.readouterr().err
