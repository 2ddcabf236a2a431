"""From an observed noise to a limit."""

import pytest

from pytest_parity.core.relative_error import RelativeError
from pytest_parity.limits import ladder
from pytest_parity.limits.ladder import (
    EMULATED,
    FLOAT64,
    ONE_ULP,
    UNMEASURED,
    Limit,
    Noise,
    climb,
    limit_from,
)
from pytest_parity.verdict.kinds import GapKind

even = RelativeError.even


def test_the_best_rung_that_shows_something_is_taken_and_no_worse_one_is_run():
    asked = []

    def way(name, shows):
        return lambda: asked.append(name) or shows

    ways = {
        UNMEASURED: way("unmeasured", "assumed"),
        ONE_ULP: way("one ulp", "a response"),
        FLOAT64: way("float64", None),
    }
    assert climb(ways) == "a response" and asked == ["float64", "one ulp"]
    assert climb({FLOAT64: lambda: None}) is None


@pytest.mark.parametrize(
    ("rung", "size", "dtype", "factor", "gap"),
    [
        (FLOAT64, 1e-7, "float32", 8, None),
        (ONE_ULP, 1e-16, "float64", 64, None),
        (ONE_ULP, 1e-7, "float32", 64, GapKind.NOT_UPCAST),
        (ONE_ULP, 9e-5, "float32", 11, GapKind.NOT_UPCAST),
        (ONE_ULP, 4e-3, "bfloat16", 3, GapKind.HALF_PRECISION),
        (EMULATED, 4e-3, "bfloat16", 3, GapKind.HALF_PRECISION),
    ],
)
def test_a_limit_states_its_factor_and_a_weak_one_has_a_gap(rung, size, dtype, factor, gap):
    noise = Noise(even(size), rung, "reference", "candidate", dtype)
    limit = limit_from(noise)
    assert limit.value == even(size * factor)
    assert limit.basis.startswith(f"{factor} times ") and "reference" in limit.basis
    assert (limit.gap and limit.gap.kind) == gap
    # A search keeps only a noise for each place, and that must give the same limit.
    assert limit_from(Noise(ladder.as_float64_noise(noise), FLOAT64)).value == limit.value


def test_few_elements_get_more_runs_or_else_more_room():
    assert (ladder.runs_for(15), ladder.runs_for(16)) == (3, 1)
    assert limit_from(Noise(even(1), FLOAT64, by_luck=True)).value == even(64)


def test_one_large_limit_among_its_peers_loosens_no_other():
    peers = [Limit(even(size), "") for size in (1, 2, 100)]
    assert [ladder.among(limit, peers).value.whole for limit in peers] == [2, 2, 100]
