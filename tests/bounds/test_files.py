"""The files extra, through `parity diff`."""

import os
import subprocess
import sys

import h5py
import numpy as np
import pytest
import torch

from pytest_parity.cli import main

WEIGHT = np.linspace(-1, 1, 12, dtype="float32").reshape(3, 4)


def in_hdf5(path, weight):
    with h5py.File(path, "w") as file:
        file["dense/weight"] = weight


def in_torch(path, weight):
    torch.save({"dense.weight": torch.tensor(weight).bfloat16()}, path)


@pytest.mark.parametrize(("save", "suffix"), [(in_hdf5, "h5"), (in_torch, "pt")])
def test_a_changed_tensor_is_named(tmp_path, capsys, save, suffix):
    paths = [str(tmp_path / f"{name}.{suffix}") for name in ("first", "same", "other")]
    for path, gain in zip(paths, (1, 1, 1.1)):
        save(path, WEIGHT * gain)
    assert main(["diff", paths[0], paths[1]]) == 0
    assert main(["diff", paths[0], paths[2]]) == 1
    assert "dense.weight" in capsys.readouterr().out


def test_a_hub_name_is_read_from_the_hubs_cache(tmp_path):
    repository, commit = tmp_path / "models--owner--model", "0" * 40
    (snapshot := repository / "snapshots" / commit).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    in_torch(snapshot / "pytorch_model.bin", WEIGHT)
    in_torch(tmp_path / "other.pt", WEIGHT * 1.1)
    # The hub's client reads its settings as it is imported.
    offline = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    command = [sys.executable, "-m", "pytest_parity", "diff", "hf:owner/model", "other.pt"]
    done = subprocess.run(command, cwd=tmp_path, env=offline, capture_output=True, text=True)
    assert done.returncode == 1 and "dense.weight" in done.stdout, done.stdout + done.stderr
