"""Why a transfer with no inputs is refused, with the rules that would settle it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from ..backends.layout import Unit
from ..core.modules import Weight
from ..core.names import numbers, pattern
from ..weights.live import Live, is_bookkeeping
from ..weights.models.pair_units import Group
from ..weights.models.ruling import describe
from ..weights.models.weight_map import WeightMap
from ..weights.rules import FORMS
from .guesses import Fusion, GuessedRule, SharedModules, Whose, fusions, lookalikes
from .mismatch import are_twins, mismatch, untying
from .notes import listed_weights

REASONS = 4


@dataclass
class _Ambiguity:
    reason: str
    rules: dict[str, str] = field(default_factory=dict)
    """Guesses: for a name in the target, the text of its rule."""
    covers: set[Weight] = field(default_factory=set)
    """The weights that need no further reason."""


def refusal(weight_map: WeightMap, how_to_run: str) -> str | None:
    ambiguities = _ambiguities(weight_map)
    if not ambiguities:
        return None
    why = mismatch(weight_map.source, weight_map.target)
    if why:
        return f"transfer has written nothing, as {why}; build the target with the source's sizes"
    return "\n".join(
        [
            "transfer is not sure of every weight, so it has written none:",
            *_reason_lines(ambiguities),
            how_to_run,
            *_rule_lines(ambiguities, weight_map.target),
        ]
    )


def _ambiguities(weight_map: WeightMap) -> list[_Ambiguity]:
    modules = SharedModules(weight_map.paired_units)
    fused = fusions(weight_map.groups, modules)
    ambiguities = [*_fused(fused, "target"), *_fused(fused, "source")]
    in_fusions = {unit for fusion in fused for unit in fusion.units}
    for group in weight_map.groups:
        ambiguities += _undecided(group, modules, in_fusions)
    ambiguities += _doubtful_layouts(weight_map)

    covered = _own_buffers(weight_map.source) | _own_buffers(weight_map.target)
    for ambiguity in ambiguities:
        covered |= ambiguity.covers

    def uncovered(weights: list[Weight]) -> list[Weight]:
        return [w for w in weights if w not in covered and not is_bookkeeping(w)]

    sources, targets = (
        uncovered(weight_map.unpaired_sources),
        uncovered(weight_map.unpaired_targets),
    )
    return [*ambiguities, *_unpaired(weight_map, modules, sources, targets)]


def _own_buffers(model: Live) -> set[Weight]:
    """A mask or a table of positions with no counterpart is one that the model makes for itself."""
    loose = _weights(unit for unit in model.units if unit.kind == "other")
    return {weight for weight in loose if weight.buffer}


def _weights(units: Iterable[Unit]) -> set[Weight]:
    return {weight for unit in units for weight in unit.weights}


def _names(units: Iterable[Unit]) -> str:
    return listed_weights([unit.name for unit in units])


def _text(rule: GuessedRule) -> str:
    return f"({[source.name for source in rule.sources]}, {rule.function})"


def _fused(fused: list[Fusion], whose: Whose) -> Iterator[_Ambiguity]:
    alike = [fusion for fusion in fused if fusion.fused_in == whose]
    if not alike:
        return
    ambiguity = _Ambiguity(
        f"the {whose}'s {_names(fusion.whole for fusion in alike)} may be fused from "
        f"layers such as {_names(alike[0].parts)}; the guess is that "
        "they lie end to end in that order, not head by head, with RoPE's rows as they are"
    )
    if whose == "target":
        ambiguity.reason += " (np is numpy)"
    for fusion in alike:
        for rule in fusion.rules():
            ambiguity.rules[rule.target.name] = _text(rule)
            ambiguity.covers |= {rule.target, *rule.sources}
    yield ambiguity


def _undecided(group: Group, modules: SharedModules, fused: set[Unit]) -> Iterator[_Ambiguity]:
    """Layers of one shape that nothing told apart."""
    sources = [unit for unit in group.sources if unit not in fused]
    targets = [unit for unit in group.targets if unit not in fused]
    if group.is_pair or not sources or not targets or is_bookkeeping(targets[0].main.weight):
        return
    if group.is_even:
        why = "lie on parallel branches"
    elif len(sources) != len(targets):
        why = "differ in number"
    else:
        why = "remain beside those"
    ambiguity = _Ambiguity(
        f"layers of one shape ({describe(targets[0])}) {why}, and their names do not "
        f"say which is which: the target's {_names(targets)}; the source's {_names(sources)}"
    )
    for source, target in modules.pairs(sources, targets):
        name, text = _pairing_rule(source, target)
        ambiguity.rules[name] = text
        ambiguity.covers |= _weights([source, target])
    yield ambiguity


def _pairing_rule(source: Unit, target: Unit) -> tuple[str, str]:
    if source.part or target.part:  # a fused weight belongs to several units
        return target.name, repr(source.name)
    return target.main.weight.name, repr(source.main.weight.name)


def _doubtful_layouts(weight_map: WeightMap) -> Iterator[_Ambiguity]:
    """Pairs that are sure, but whose layout the layers' types do not settle."""
    if weight_map.source.framework == weight_map.target.framework:
        return
    for pair in weight_map.paired_units:
        (source,), (target,) = pair.sides
        if target.main.weight.name in weight_map.ruling.links:
            continue
        if pair.evidence != "rule" and _is_a_bare_square(target):
            yield _maybe_transposed(source.main.weight.name, target.main.weight.name)
        if source.flattens or target.flattens:
            yield _after_a_flatten(source, target)


def _is_a_bare_square(unit: Unit) -> bool:
    shape = unit.main.shape
    is_square = len(shape) == 2 and shape[0] == shape[1]
    return is_square and unit.kind == "other" and not is_bookkeeping(unit.main.weight)


def _maybe_transposed(source: str, target: str) -> _Ambiguity:
    return _Ambiguity(
        f"{target} is square and its layer is not a standard one, so it may or may "
        f"not be the transpose of {source}",
        {target: f"([{source!r}], lambda w: w)"},
    )


def _after_a_flatten(source: Unit, target: Unit) -> _Ambiguity:
    channels, outputs = source.flattens or target.flattens, target.main.shape[0]
    if target.flattens:
        function = f"w.reshape({outputs}, {channels}, -1).T.reshape(-1, {outputs})"
    else:
        function = f"w.reshape(-1, {channels}, {outputs}).T.reshape({outputs}, -1)"
    source_name, name = source.main.weight.name, target.main.weight.name
    return _Ambiguity(
        f"{name} follows a flatten, which is channels-last in Keras and Flax; if "
        f"torch's is channels-first it needs the rule below, and if not, {name!r}: {source_name!r}",
        {name: f"([{source_name!r}], lambda w: {function})"},
    )


def _unpaired(
    weight_map: WeightMap, modules: SharedModules, sources: list[Weight], targets: list[Weight]
) -> Iterator[_Ambiguity]:
    """Leaving a weight random, or dropping one, is never suggested: it may well be used."""
    if targets:
        rules = {rule.target.name: _text(rule) for rule in lookalikes(modules, sources, targets)}
        shared = _shared_sources(weight_map, [w for w in targets if w.name not in rules])
        reason = (
            f"nothing in the source surely fits the target's {_about(weight_map.target, targets)}"
        )
        if shared:
            reason += "; the source may use one layer where the target has two"
        yield _Ambiguity(reason, rules | shared)
    if sources:
        about = _about(weight_map.source, sources)
        yield _Ambiguity(
            f"nothing in the target surely takes the source's {about}{untying(weight_map)}"
        )


def _shared_sources(weight_map: WeightMap, targets: list[Weight]) -> dict[str, str]:
    """A layer that the source uses in two places may be two in the target: a rule for both."""
    rules = {}
    for target in targets:
        if numbers(target.name):  # the blocks of a list are alike with no tie
            continue
        for link in weight_map.links.values():
            if len(link.sources) == 1 and are_twins(link.target, target):
                rules[link.target.name] = rules[target.name] = repr(link.sources[0].name)
    return rules


def _about(model: Live, weights: list[Weight]) -> str:
    kinds = {weight: unit.kind for unit in model.units for weight in unit.weights}
    described = []
    for weight in weights:
        kind = "" if kinds[weight] == "other" else f"{kinds[weight]}, "
        described.append(f"{weight.name} ({kind}{weight.shape})")
    return listed_weights(described)


def _reason_lines(ambiguities: list[_Ambiguity]) -> Iterator[str]:
    """Of reasons that differ only in their numbers, the first, in the place of the last."""
    by_pattern = {pattern(item.reason): item.reason for item in reversed(ambiguities)}
    reasons = list(reversed(by_pattern.values()))
    for reason in reasons[:REASONS]:
        yield f"  - {reason}"
    if len(reasons) > REASONS:
        yield f"  - and {len(reasons) - REASONS} more such"


def _rule_lines(ambiguities: list[_Ambiguity], target: Live) -> list[str]:
    rules: dict[str, str] = {}
    for ambiguity in ambiguities:
        rules |= ambiguity.rules
    if not rules:
        return [f"Or add rules=, a dict of {FORMS}"]
    names = [*target.weights, *(unit.name for unit in target.units)]
    general = dict(_as_a_pattern(name, rules, names) for name in rules)
    return [
        "Or correct and add these guesses, which nothing has checked:",
        "  rules={",
        *(f"      {name!r}: {text}," for name, text in general.items()),
        "  }",
    ]


def _as_a_pattern(name: str, rules: dict[str, str], names: list[str]) -> tuple[str, str]:
    """A rule with `*` for its block's number, if that holds for all the `names` that it fits."""
    text = rules[name]
    number = re.search(r"(?<![^._])\d+(?=\.)", name)
    if number is None or "*" in name:
        return name, text
    before, after = name[: number.start()], name[number.end() :]
    starred_name = f"{before}*{after}"
    starred_text = re.sub(rf"'([^' ,]*?)(?<![^._']){number[0]}(?=\.)", r"'\1*", text)
    fitting = [known for known in names if fnmatchcase(known, starred_name)]
    for known in fitting:
        block = known[len(before) : -len(after)]
        if rules.get(known) != re.sub(r"\*(?=\.)", block, starred_text):
            return name, text
    return (starred_name, starred_text) if len(fitting) > 1 else (name, text)
