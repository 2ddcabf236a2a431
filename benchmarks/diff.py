"""`parity diff` of two large checkpoints, against `torch.load` and a loop over the same measures.

    python -m benchmarks.diff [--gigabytes 2] [--repeats 3]

Each runs in a process of its own, with the files in the page cache. The loop's time leaves out
the import of torch; that of `parity diff` includes its whole start.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SPEEDUP_TARGET = 2
MEMORY_TARGET_MB = 500
WIDTH = 2048


def write(folder, gigabytes):
    """A transformer's shapes, with one table too large to hold twice within the target."""
    import torch

    elements = gigabytes * 1e9 / 4
    shapes = {"embed.weight": (int(0.2 * elements / WIDTH), WIDTH)}
    block = {"qkv": (3, 1), "out": (1, 1), "up": (4, 1), "down": (1, 4)}
    while sum(map(math.prod, shapes.values())) < elements:
        layer, index = divmod(len(shapes) // 2, len(block))
        name, (rows, columns) = list(block.items())[index]
        shapes[f"layers.{layer}.{name}.weight"] = (rows * WIDTH, columns * WIDTH)
        shapes[f"layers.{layer}.{name}.bias"] = (rows * WIDTH,)
    torch.manual_seed(0)
    state = {name: torch.randn(shape) for name, shape in shapes.items()}
    torch.save(state, folder / "a.pt")
    for tensor in state.values():
        tensor.add_(torch.rand_like(tensor), alpha=0.01)
    torch.save(state, folder / "b.pt")


def loop(folder):
    import torch

    start = time.perf_counter()
    first, second = torch.load(folder / "a.pt"), torch.load(folder / "b.pt")
    figures = {}
    for name, a in first.items():
        b = second[name]
        difference = (a - b).abs()
        summed = difference.sum()
        figures[name] = {
            "sum_abs": summed.item(),
            "max_abs": difference.max().item(),
            "relative_l1": (summed / max(a.abs().sum(), b.abs().sum())).item(),
            "cosine": torch.cosine_similarity(a.flatten(), b.flatten(), dim=0).item(),
        }
    result = {"seconds": time.perf_counter() - start, "figures": figures}
    (folder / "loop.json").write_text(json.dumps(result))


def run(*arguments, expect=0):
    """The seconds and the peak megabytes of a Python process."""
    start = time.perf_counter()
    # Both may use every core, whatever this shell limits torch to.
    free = {name: value for name, value in os.environ.items() if "NUM_THREADS" not in name}
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, env=free)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != expect:
        sys.exit(f"{arguments} exited with {process.returncode}")
    return time.perf_counter() - start, usage.ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    ) / 1e6


def compare(folder, gigabytes, repeats):
    run(__file__, "--write", folder, "--gigabytes", gigabytes)
    files = folder / "a.pt", folder / "b.pt"
    ours, theirs = [], []
    for _ in range(repeats):
        ours.append(
            run("-m", "pytest_parity", "diff", *files, "--json", folder / "diff.json", expect=1)
        )
        _, memory = run(__file__, "--loop", folder)
        peer = json.loads((folder / "loop.json").read_text())
        theirs.append((peer["seconds"], memory))
    for tensor in json.loads((folder / "diff.json").read_text())["pairs"][0]["tensors"]:
        for name, value in peer["figures"][tensor["a"]].items():
            # The loop's cosine is the loose one: its float32 norms drift over 10^8 values.
            if not math.isclose(tensor[name], value, rel_tol=0.1 if name == "cosine" else 1e-4):
                sys.exit(f"{tensor['a']}: {name} is {tensor[name]}, but the loop gives {value}")

    print(f"two checkpoints of {files[0].stat().st_size / 1e9:.2f} GB, best of {repeats}")
    for name, runs in (("parity diff", ours), ("torch.load and a loop", theirs)):
        print(f"  {name:<22} {min(runs)[0]:6.2f} s  {max(mb for _, mb in runs):6.0f} MB")
    speedup, memory = min(theirs)[0] / min(ours)[0], max(mb for _, mb in ours)
    met = speedup >= SPEEDUP_TARGET and memory < MEMORY_TARGET_MB
    print(
        f"  {speedup:.1f} times as fast (target {SPEEDUP_TARGET}), {memory:.0f} MB "
        f"(target under {MEMORY_TARGET_MB}): {'met' if met else 'MISSED'}"
    )
    return 0 if met else 1


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gigabytes", type=float, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--write", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--loop", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.write or args.loop:
        return write(args.write, args.gigabytes) if args.write else loop(args.loop)
    with tempfile.TemporaryDirectory() as folder:
        return compare(Path(folder), args.gigabytes, args.repeats)


if __name__ == "__main__":
    sys.exit(main())
