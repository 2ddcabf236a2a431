"""Time of `parity check` on two 135M models, against a forward pass of 128 tokens.

Run: python -m benchmarks.checking
"""

import subprocess
import sys
import time

import torch

from benchmarks._timing import best_times, verdict
from pytest_parity import load

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS, MOST = 128, 300


def main():
    model, ids = load(f"hf:{NAME}", dtype="float32"), torch.arange(100, 100 + TOKENS)[None]
    options = ["--reference-option=dtype=float32", "--candidate-option=dtype=float32"]
    eager = "--candidate-option=attn_implementation=eager"
    command = [sys.executable, "-m", "pytest_parity", "check", NAME, NAME, *options, eager]
    with torch.no_grad():
        (forward,) = best_times(lambda: model(ids))
    start = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    taken = time.perf_counter() - start
    passes = taken / forward
    print(
        f"parity check, SDPA against eager: {taken:.0f} s, {passes:.0f} forward passes of "
        f"{forward:.2f} s (at most {MOST}: {verdict(passes <= MOST)})"
    )


if __name__ == "__main__":
    main()
