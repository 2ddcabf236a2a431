import subprocess

import pytest
import torch
from safetensors.torch import load_file, save_file


@pytest.fixture
def run_script(tmp_path, program):
    """Runs a converter where there is only numpy, and gives the process and what it wrote."""

    def run(script, tensors):
        save_file(
            {k: v.clone().contiguous() for k, v in tensors.items()}, tmp_path / "a.safetensors"
        )
        out = tmp_path / "b.safetensors"
        command = [program("oldest"), "-I", script, tmp_path / "a.safetensors", out]
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
        return done, load_file(out) if out.exists() else None

    return run


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
