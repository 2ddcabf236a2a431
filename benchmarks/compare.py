"""`compare` on 2^26 elements, against `torch.testing.assert_close`."""

import contextlib
import tracemalloc

import torch

from pytest_parity import Parity

from ._timing import best_times, verdict

SIDE = 1 << 13
MAX_EXTRA_MB = 64


def cases():
    """The name, both tensors, the tolerance, whether they agree, and the speed-up to reach."""
    ref = torch.randn(SIDE, SIDE, generator=torch.Generator().manual_seed(0))
    close, far = ref * (1 + 1e-6), ref + 1e-3 * ref.flip(0)
    given = {"atol": 1e-5, "rtol": 1e-5}
    yield "float32, passing", ref, close, given, True, 5
    yield "float32, passing, derived tolerance", ref, close, {}, True, 5
    yield "float32, failing", ref, far, given, False, 3
    yield "float32, one side transposed", ref, close.T.contiguous().T, given, True, 3
    given = {"atol": 1e-2, "rtol": 1.6e-2}
    yield "bfloat16, passing", ref.bfloat16(), far.bfloat16(), given, True, 3
    yield "bfloat16, failing", ref.bfloat16(), (far * 1.03).bfloat16(), given, False, 3
    # The largest tensor whose failure is searched for a cause. The targets are for the whole size.
    ref, far = ref[: SIDE // 4], far[: SIDE // 4]
    given = {"atol": 1e-5, "rtol": 1e-5}
    yield "float32, 2^24, failing with no cause", ref, far, given, False, None
    yield "float32, 2^24, failing by a factor", ref, ref * 1.5, given, False, None


def measure(ref, cand, tolerance, agree):
    def ours():
        assert Parity().compare("large", ref, cand, **tolerance).ok == agree

    def peer():
        with contextlib.suppress(AssertionError):
            torch.testing.assert_close(cand, ref, **tolerance)

    def read():
        return ref.sum(), cand.sum()

    times = best_times(ours, peer, read, rounds=3)
    tracemalloc.start()  # numpy reports its buffers to it
    ours()
    _, extra = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return *times, extra / 1e6


def main():
    print(f"compare, {SIDE * SIDE:,} elements, {torch.get_num_threads()} threads")
    print(f"{'':38}{'ms':>6}{'assert_close':>14}{'faster':>8}{'reads':>7}{'extra MB':>10}  target")
    for name, ref, cand, tolerance, agree, target in cases():
        ours, peer, read, extra = measure(ref, cand, tolerance, agree)
        met = target and peer / ours >= target and extra <= MAX_EXTRA_MB
        print(
            f"{name:38}{ours * 1e3:6.0f}{peer * 1e3:14.0f}{peer / ours:7.1f}x{ours / read:7.1f}"
            f"{extra:10.1f}  " + (f"{target}x {verdict(met)}" if target else "none")
        )


if __name__ == "__main__":
    main()
