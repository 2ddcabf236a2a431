"""The zoo's language models against mlx-lm. A case is the port as it is, then with a fault."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks.score.draw import Draw
from benchmarks.score.outcomes import FALSE_ALARM, FALSE_PASS, MISPLACED, UNFIT, Outcome
from benchmarks.zoo import mlx
from benchmarks.zoo.architectures import Architecture, Unfit

ARCHITECTURES = 30
# By the words of `benchmarks.zoo.mlx`. Its other words are for right answers.
FLAWS = {
    "FALSE PASS": FALSE_PASS,
    "FALSE ALARM": FALSE_ALARM,
    "UNEXPLAINED": "unexplained",
    "seen": MISPLACED,
}


def cases(draw: Draw) -> dict[str, list[str]]:
    models = draw.sample([architecture.name for architecture in mlx.shared()], ARCHITECTURES, "mlx")
    return {model: ["port"] for model in models}


def score(model: str, names: list[str]) -> Iterator[Outcome]:
    try:
        results = mlx.score(Architecture(model), verbose=False)
    except Unfit as why:
        yield Outcome([UNFIT], report=str(why))
        return
    words = [result.partition(" (")[0] for result in results]
    yield Outcome([FLAWS[word] for word in words if word in FLAWS], report=", ".join(results))
