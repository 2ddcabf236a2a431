"""Reads the `rules` that a user gives for the weights that cannot be worked out."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ..core.modules import ancestors
from ..errors import UsageError, suggest

Rules = Mapping[Any, Any]

FORMS = "{target: source}, {target: (sources, function)}, {target: None} or {None: sources}"


class WeightRule(NamedTuple):
    target: str | None  # None if the sources are to be dropped
    sources: list[str]
    function: Callable[..., Any] | None

    @property
    def keeps_target(self) -> bool:
        """Whether it says to leave the target as it is."""
        return not self.sources and self.function is None


def parse_rules(rules: Rules | None) -> list[WeightRule]:
    if not rules:
        return []
    given: object = rules
    if not isinstance(given, Mapping):
        raise UsageError(f"rules is a {type(rules).__name__}; give a dict of {FORMS}")
    return [_parsed(target, value) for target, value in rules.items()]


def _parsed(target: Any, value: Any) -> WeightRule:
    if isinstance(value, (tuple, list)) and len(value) == 2 and callable(value[1]):
        rule = WeightRule(target, _as_list(value[0]), value[1])
    else:
        rule = WeightRule(target, _as_list(value), None)
    is_a_copy = rule.function is None and target is not None and value is not None
    has_only_names = all(isinstance(name, str) for name in (target or "", *rule.sources))
    if not has_only_names or (is_a_copy and len(rule.sources) != 1):
        raise UsageError(f"the rule for {target!r} is not one of {FORMS}")
    return rule


def _as_list(sources: Any) -> list[Any]:
    if sources is None:
        return []
    return list(sources) if isinstance(sources, (tuple, list)) else [sources]


def expanded(rules: Rules | None, targets: Iterable[str]) -> list[WeightRule]:
    """With a rule for each target that a pattern fits. A `*` in its sources gets the same text."""
    weights = list(targets)
    plain_rules = []
    for rule in parse_rules(rules):
        # What is dropped or kept is named by a glob, which needs no text to be carried over.
        if rule.target is None or rule.keeps_target or "*" not in rule.target:
            plain_rules.append(rule)
            continue
        if any(source.count("*") not in (0, rule.target.count("*")) for source in rule.sources):
            raise UsageError(
                f"rules: give each source of {rule.target!r} as many * as it has, or none"
            )
        for fit in _fits(rule.target, weights):
            sources = [_filled(source, fit.groups()) for source in rule.sources]
            plain_rules.append(WeightRule(fit[0], sources, rule.function))
    return plain_rules


def _fits(pattern: str, weights: list[str]) -> list[re.Match[str]]:
    """The weights that a pattern fits, or else the layers."""
    regex = re.compile("(.+?)".join(map(re.escape, pattern.split("*"))))
    layers = dict.fromkeys(path for name in weights for path in ancestors(name))
    for names in (weights, layers):
        fits = list(filter(None, map(regex.fullmatch, names)))
        if fits:
            return fits
    raise UsageError(f"rules: no weight or layer fits {pattern!r}; {suggest(pattern, weights)}")


def _filled(pattern: str, texts: Sequence[str]) -> str:
    first, *rest = pattern.split("*")
    return first + "".join(text + after for text, after in zip(texts, rest))


def spelling_of(name: str, known: Collection[str], problem: str) -> str:
    """The known name that the user means, who may have copied a path from Keras."""
    dotted = name.removesuffix(":0").replace("/", ".")
    spellings = [name, dotted]
    if "/" in name:  # Keras's own paths start with the model's name
        spellings.append(dotted.partition(".")[2])
    for spelling in spellings:
        if spelling in known:
            return spelling
    raise UsageError(f"rules: {problem} {name!r}; {suggest(name, known)}")
