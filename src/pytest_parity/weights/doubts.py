"""Why a transfer is refused, with the rules that would settle it; and what else to know of one."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from ..frameworks.protocol import Weight
from ..phrases import LISTED, listed
from .layouts import Unit
from .mapping import WeightMap
from .names import affinity, words
from .rules import describe


@dataclass
class _Doubt:
    reason: str
    rules: dict[str | None, str] = field(default_factory=dict)
    covers: set[Weight] = field(default_factory=set)


def is_bookkeeping(weight: Weight) -> bool:
    """A buffer that a model makes for itself, which a port need not have."""
    return weight.buffer and (not weight.persistent or weight.role == "num_batches_tracked")


def refusal(found: WeightMap) -> str | None:
    doubts = [*_ambiguous(found), *_layouts(found)]
    covered = {weight for doubt in doubts for weight in doubt.covers}
    # A mask or a table of positions with no counterpart is one that the model makes for itself.
    units = found.source.units + found.target.units
    covered |= {w for w in _weights([unit for unit in units if unit.kind == "other"]) if w.buffer}
    sources, targets = (
        [weight for weight in side if weight not in covered and not is_bookkeeping(weight)]
        for side in (found.unpaired_sources, found.unpaired_targets)
    )
    doubts += _unpaired(found, sources, targets)
    if not doubts:
        return None
    lines = ["transfer is not sure of every weight, so it has written none:"]
    lines += [f"  - {doubt.reason}" for doubt in doubts]
    lines += ["Check these guesses, correct them, and add them:", "  rules={"]
    lines += [f"      {key!r}: {text}," for doubt in doubts for key, text in doubt.rules.items()]
    return "\n".join([*lines, "  }"])


def _listed(names: list[str]) -> str:
    leaves = {name.rpartition(".")[2] for name in names}
    if len(names) > LISTED and leaves == {"num_batches_tracked"}:
        return "the batch norms' num_batches_tracked"
    return listed(names)


def _weights(units: list[Unit]) -> set[Weight]:
    return {slot.weight for unit in units for slot in unit.slots.values()}


def _ambiguous(found: WeightMap) -> Iterator[_Doubt]:
    for group in found.groups:
        if group.is_pair or not all(group.sides) or is_bookkeeping(group.targets[0].main.weight):
            continue
        ours, theirs = (_listed([unit.name for unit in side]) for side in group.sides)
        pairs = list(zip(group.sources, group.targets))
        why = "lie on parallel branches" if group.is_even else "differ in number"
        yield _Doubt(
            f"layers of one shape ({describe(group.targets[0])}) {why}, and their names do not "
            f"say which is which: the target's {theirs}; the source's {ours}",
            dict(_rule(source, target) for source, target in pairs),
            _weights([unit for pair in pairs for unit in pair]),
        )


def _rule(source: Unit, target: Unit) -> tuple[str, str]:
    if source.part or target.part:  # a fused weight belongs to several units
        return target.name, repr(source.name)
    return target.main.weight.name, repr(source.main.weight.name)


def _layouts(found: WeightMap) -> Iterator[_Doubt]:
    """Pairs that are sure, but whose layout the layers' types do not settle."""
    if found.source.model.framework == found.target.model.framework:
        return
    for group in found.groups:
        if not group.is_pair or group.targets[0].main.weight.name in found.ruling.links:
            continue
        (source,), (target,) = group.sides
        ours, theirs, shape = source.main.weight, target.main.weight, target.main.shape
        square = target.kind == "other" and len(shape) == 2 and shape[0] == shape[1]
        if square and group.evidence != "rule" and not is_bookkeeping(theirs):
            yield _Doubt(
                f"{theirs.name} is square and its layer is not a standard one, so it may or may "
                f"not be the transpose of {ours.name}",
                {theirs.name: f"([{ours.name!r}], lambda w: w)"},
            )
        if channels := source.flattens or target.flattens:
            outputs = shape[0]
            function = (
                f"w.reshape({outputs}, {channels}, -1).T.reshape(-1, {outputs})"
                if target.flattens
                else f"w.reshape(-1, {channels}, {outputs}).T.reshape({outputs}, -1)"
            )
            yield _Doubt(
                f"{theirs.name} follows a flatten, which is channels-last in Keras and Flax; if "
                "torch's is channels-first it needs the rule below, and if not, "
                f"{theirs.name!r}: {ours.name!r}",
                {theirs.name: f"([{ours.name!r}], lambda w: {function})"},
            )


def _unpaired(found: WeightMap, sources: list[Weight], targets: list[Weight]) -> Iterator[_Doubt]:
    rules: dict[str | None, str] = {}
    spare = list(sources)
    for target in targets:
        fitting = [w for w in spare if _reshaping(w.shape, target.shape)]
        best = max(fitting, key=lambda w: affinity(words(w.name), words(target.name)), default=None)
        rules[target.name] = "None"
        if best:
            spare.remove(best)
            function = _reshaping(best.shape, target.shape)
            rules[target.name] = f"([{best.name!r}], lambda w: {function})"
    if targets:
        yield _Doubt(
            f"nothing in the source fits the target's {_about(found.target.units, targets)} "
            "(a rule of None keeps a weight as it is)",
            rules,
        )
    if sources:
        yield _Doubt(
            f"nothing in the target takes the source's {_about(found.source.units, sources)} "
            "(list under None the weights to drop)",
            {None: repr([weight.name for weight in spare])} if spare else {},
        )


def _reshaping(shape: tuple[int, ...], target: tuple[int, ...]) -> str | None:
    if target in (shape, shape[::-1]):
        return "w" if shape == target else "w.T"
    squeezed = [[n for n in each if n != 1] for each in (shape, target)]
    return f"w.reshape({target})" if squeezed[0] == squeezed[1] else None


def _about(units: list[Unit], weights: list[Weight]) -> str:
    kinds = {slot.weight: unit.kind for unit in units for slot in unit.slots.values()}
    return _listed([f"{w.name} ({kinds[w]}, {w.shape})".replace("other, ", "") for w in weights])


def notes(found: WeightMap) -> list[str]:
    said = []
    for text, names in (
        ("not copied", [weight.name for weight in found.unpaired_sources]),
        ("left as they were", [weight.name for weight in found.unpaired_targets]),
        ("dropped by a rule", sorted(found.ruling.dropped)),
        ("kept by a rule", sorted(found.ruling.kept)),
        (
            "cast to another dtype",
            [n for n, link in found.links.items() if _is_cast(link.target, link.sources)],
        ),
    ):
        said += [f"{len(names)} {text}: {_listed(names)}"] * bool(names)
    unlike: dict[tuple[float, float], list[str]] = {}
    for group in found.groups:
        if group.is_pair:
            ours, theirs = (_epsilon(side[0]) for side in group.sides)
            if ours and theirs and not math.isclose(ours, theirs, rel_tol=1e-6):
                unlike.setdefault((ours, theirs), []).append(group.targets[0].name)
    return said + [
        f"epsilon is {ours:g} in the source, but {theirs:g} in the target's {_listed(names)}"
        for (ours, theirs), names in unlike.items()
    ]


def _is_cast(target: Weight, sources: tuple[Weight, ...]) -> bool:
    return any(source.dtype != target.dtype for source in sources)


def _epsilon(unit: Unit) -> float | None:
    value = unit.layer.settings.get("eps", unit.layer.settings.get("epsilon"))
    return value if isinstance(value, float) else None
