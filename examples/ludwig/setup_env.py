"""Builds .envs/ludwig, which holds Ludwig, pytest and this plugin. `make examples` runs it."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FOLDER = ROOT / ".envs" / "ludwig"
# conda-forge has CPU builds of these, where PyPI's pull in several GB of CUDA.
CONDA = ["python=3.12", "pytorch-cpu=2.10", "torchvision", "torchaudio", "pip"]
# What training and loading import. Ludwig's full list adds spaCy, Kaggle, bitsandbytes and more.
LIGHT = [
    "absl-py", "dataclasses-json", "fsspec[http]", "gpustat", "jsonschema", "pandas<3", "protobuf",
    "psutil", "py-cpuinfo", "pyarrow", "pydantic", "pyyaml", "requests", "retry", "rich",
    "safetensors", "scikit-learn", "sentencepiece", "tabulate", "tensorboard", "torchinfo",
    "torchmetrics", "tqdm", "transformers>=5,<6",
]  # fmt: skip


def main():
    subprocess.run([sys.executable, "-m", "pytest_parity", "env", FOLDER, *CONDA], check=True)
    install = [FOLDER / "bin" / "python", "-m", "pip", "install", "--quiet"]
    subprocess.run([*install, "--no-deps", "ludwig==0.17.10"], check=True)
    subprocess.run([*install, "--no-warn-conflicts", *LIGHT, "--editable", ROOT], check=True)


if __name__ == "__main__":
    main()
