"""False alarms of `stage` and `bisect` on the correct ports, over fresh seeds and input sizes."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch

from pytest_parity import Parity
from pytest_parity.results import Check

from .faults import Port, cases
from .faults.common import tokens
from .faults.families import resnet, rotary, t5, tacotron2, wav2vec2

# The thread count sets the order of torch's sums. TensorFlow and the fairseq worker keep theirs.
THREADS = (1, 2)
# How many inputs each port gets, 200 in all. The cheap ones get most.
DRAWS = {
    "t5/correct": 8,
    "t5/correct-folded-scale": 4,
    "t5/correct-one-plus-gain": 4,
    "t5/correct-in-place": 2,
    "t5/correct-bf16": 4,
    "rotary/correct": 28,
    "rotary/correct-interleaved": 18,
    "rotary/correct-grouped-kernel": 18,
    "rotary/correct-bf16": 4,
    "gpt2/correct": 8,
    "gpt2/correct-one-pass-variance": 8,
    "gpt2/correct-folded-gain": 4,
    "gpt2/correct-no-key-bias": 4,
    "gpt2/correct-fp16": 2,
    "roberta/correct": 14,
    "roberta/correct-pooled": 20,
    "roberta/correct-torch-attention": 8,
    "roberta/correct-bf16": 4,
    "resnet/correct": 12,
    "resnet/correct-folded-batch-norm": 8,
    "tacotron2/correct": 4,
    "tacotron2/correct-keras-to-torch": 2,
    "wav2vec2/correct": 8,
    "wav2vec2/correct-sdpa": 4,
}


@dataclass(frozen=True)
class Trial:
    port: str
    seed: int
    threads: int
    stage: Check
    bisect: Check


def fresh(family: str, seed: int) -> dict:
    """Inputs of a size drawn from the seed, from one position to a few dozen."""
    rng = np.random.default_rng(seed)
    rows, length, other = (int(rng.integers(1, top + 1)) for top in (4, 24, 8))
    lengths = [length, *map(int, rng.integers(1, length + 1, rows - 1))]
    return {
        "t5": lambda: t5.batch(lengths, other, seed),
        "rotary": lambda: rotary.prompts(rows, length, seed),
        "gpt2": lambda: tokens(lengths, left=True, seed=seed),
        "roberta": lambda: tokens(lengths, pad=1, seed=seed),
        # The port's pooling needs sides that are multiples of 16.
        "resnet": lambda: resnet.images(rows, *map(int, 16 * rng.integers(1, 4, 2)), seed),
        "tacotron2": lambda: tacotron2.batch(rows, length, (other + 1) // 2, seed),
        "wav2vec2": lambda: wav2vec2.speech(*lengths[:2], start=int(rng.integers(2000, 9000))),
    }[family]()


@contextmanager
def on_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def both_checks(port: Port) -> tuple[Check, Check]:
    reference, candidate = port.reference, port.candidate
    ref_call, cand_call = port.ref_call, port.cand_call
    how = {"inputs": port.inputs, "mask": port.mask}
    stage = Parity().stage(
        "output", lambda *x: ref_call(reference, *x), lambda *x: cand_call(candidate, *x), **how
    )
    bisect = Parity().bisect(reference, candidate, ref_call=ref_call, cand_call=cand_call, **how)
    return stage, bisect


def trials(name: str, seeds: Sequence[int]) -> Iterator[Trial]:
    """One correct port on each seed's inputs. The seeds take the thread counts in turn."""
    (case,) = cases([name.partition("/")[0]], name)
    with case.build() as port:
        for seed in seeds:
            drawn = fresh(case.family, seed)
            if "pooled" in name:  # its output has no positions to mask
                drawn["mask"] = None
            threads = THREADS[seed % len(THREADS)]
            with on_threads(threads):
                checks = both_checks(replace(port, **drawn))
            yield Trial(name, seed, threads, *checks)


def main() -> int:
    done: list[Trial] = []
    print(f"{'port':34} inputs  false alarms: stage  bisect  most of stage's limit used")
    for name, count in DRAWS.items():
        start = time.perf_counter()
        batch = list(trials(name, range(len(done), len(done) + count)))
        done += batch
        print(f"{_line(name, batch)}  {time.perf_counter() - start:5.1f} s", flush=True)
    for threads in THREADS:
        print(_line(f"all, threads: {threads}", [t for t in done if t.threads == threads]))
    alarms = [(t, check) for t in done for check in (t.stage, t.bisect) if not check]
    for trial, check in alarms:
        print(f"\n{trial.port}, seed {trial.seed}, threads: {trial.threads}\n{check}")
    return int(bool(alarms))


def _line(name: str, batch: list[Trial]) -> str:
    stages, bisects = sum(not t.stage for t in batch), sum(not t.bisect for t in batch)
    used = max(row.used or 0 for trial in batch for row in trial.stage.rows)
    return f"{name:34} {len(batch):6} {stages:20} {bisects:7} {used:27.0%}"


if __name__ == "__main__":
    sys.exit(main())
