"""What `stage` adds to its two model calls, and the worker's pipe against a bare one."""

import subprocess
import sys
import time

import numpy as np

from pytest_parity import Parity, load

from ._timing import best_times, verdict

MAX_OVERHEAD = 0.05
MAX_PIPE_RATIO = 3
OUTPUT_BYTES = 100_000_000
BARE_WRITER = f"""
import sys
data = bytes(range(1, 101)) * {OUTPUT_BYTES // 100}
while sys.stdin.buffer.read(1):
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()
"""


def overhead():
    """The calls are timed inside the stage, since they vary by more than it adds."""
    import torch

    from fixtures import wav2vec2
    from fixtures.audio import load_batch

    ref, cand = (wav2vec2.load_hub_model(attn_implementation=k) for k in ("eager", "sdpa"))
    audio = torch.from_numpy(load_batch().values[:1])
    calls = []

    def timed(model):
        def call(audio):
            start = time.perf_counter()
            output = model(audio)
            calls.append(time.perf_counter() - start)
            return output

        return call

    shares = []
    for _ in range(5):
        start = time.perf_counter()
        assert Parity().stage("logits", timed(ref), timed(cand), inputs=audio, atol=0.1)
        shares.append((time.perf_counter() - start) / sum(calls[-2:]) - 1)
    share = np.median(shares)
    print(
        f"stage, wav2vec2-base, one clip, given tolerance: {share:.1%} over its two model calls "
        f"({sum(calls[-2:]) * 1e3:.0f} ms); target {MAX_OVERHEAD:.0%} "
        f"{verdict(share <= MAX_OVERHEAD)}"
    )


def constant():
    """A model that costs nothing, so that only its output's journey is timed."""
    output = np.ones(OUTPUT_BYTES // 4, np.float32)
    return lambda: output


def pipe():
    remote, local = load("py:benchmarks.stage:constant", python=sys.executable), constant()
    command = [sys.executable, "-c", BARE_WRITER]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:

        def bare():
            writer.stdin.write(b".")
            writer.stdin.flush()
            assert len(writer.stdout.read(OUTPUT_BYTES)) == OUTPUT_BYTES

        def stage():
            assert Parity().stage("large", remote, local, atol=1e-3)

        whole, transfer, peer = best_times(stage, remote, bare)
    print(
        f"stage in another interpreter, {OUTPUT_BYTES // 10**6} MB out: {whole * 1e3:.0f} ms, "
        f"{whole / peer:.1f} times a bare pipe (the transfer alone: {transfer / peer:.1f}); "
        f"target {MAX_PIPE_RATIO} {verdict(whole / peer <= MAX_PIPE_RATIO)}"
    )


if __name__ == "__main__":
    pipe()
    overhead()
