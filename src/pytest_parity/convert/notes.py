"""What to know of a transfer beside its table: what was left out, cast, or set up otherwise."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator

from ..backends.layout import Unit
from ..core.modules import Weight
from ..phrases import LISTED, listed
from ..weights.models.links import WeightLink
from ..weights.models.weight_map import WeightMap


def notes(weight_map: WeightMap) -> list[str]:
    def worth_noting(weights: list[Weight]) -> list[str]:
        """Once a run has shown them to be right, the buffers that are not saved need no word."""
        return [w.name for w in weights if w.persistent or not weight_map.checked]

    by_text = {
        "not copied": worth_noting(weight_map.unpaired_sources),
        "left as they were": worth_noting(weight_map.unpaired_targets),
        "dropped by a rule": sorted(weight_map.ruling.dropped),
        "kept by a rule": sorted(weight_map.ruling.kept),
        "cast to another dtype": [n for n, link in weight_map.links.items() if _is_cast(link)],
    }
    counts = [f"{len(ns)} {text}: {listed_weights(ns)}" for text, ns in by_text.items() if ns]
    return [*counts, *_other_epsilons(weight_map)]


def listed_weights(names: list[str]) -> str:
    leaves = {name.rpartition(".")[2] for name in names}
    if len(names) > LISTED and leaves == {"num_batches_tracked"}:
        return "the batch norms' num_batches_tracked"
    return listed(names)


def _is_cast(link: WeightLink) -> bool:
    return any(source.dtype != link.target.dtype for source in link.sources)


def _other_epsilons(weight_map: WeightMap) -> Iterator[str]:
    layers = defaultdict(list)
    for pair in weight_map.paired_units:
        source, target = _epsilon(pair.sources[0]), _epsilon(pair.targets[0])
        if source and target and not math.isclose(source, target, rel_tol=1e-6):
            layers[source, target].append(pair.targets[0].name)
    for (source, target), names in layers.items():
        where = f"the target's {listed_weights(names)}"
        yield f"epsilon is {source:g} in the source, but {target:g} in {where}"


def _epsilon(unit: Unit) -> float | None:
    value = unit.layer.settings.get("eps", unit.layer.settings.get("epsilon"))
    return value if isinstance(value, float) else None
