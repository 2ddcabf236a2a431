"""Which fields of the candidate's config may repair a fault, and with which values."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from ..core.modules import ancestors
from ..core.names import affinity, words
from ..core.settings import counterparts
from ..results import Finding
from ..weights.module_map import ModuleMap
from .fault import FACTOR_WANTED, Explanation
from .statements import class_text

Config = Mapping[str, Any]


def settings_to_try(
    finding: Finding,
    explanation: Explanation | None,
    modules: ModuleMap,
    config: Config,
    other: Config,
) -> Iterator[tuple[str, Any]]:
    """The likeliest first. `other` is the reference's config, if it has one."""
    if not config or (finding.confirmed and finding.cause.startswith("weight-")):
        return
    other = {name: other[theirs] for name, theirs in counterparts(config, other).items()}
    layers = modules.cand.by_path
    cited = [f"{line.file}:{line.number}" for line in finding.lines if line.side == "candidate"]
    around = [layers[each].source for each in ancestors(finding.candidate or "") if each in layers]
    near = _read_by([*cited[:1], *around, *cited], config)
    fields = [*dict.fromkeys([*near, *_read_by([each.source for each in layers.values()], config)])]
    if not any(layer.source for layer in layers.values()):  # a graph, which may read any
        fields = [*config]
    options = [(name, other[name]) for name in fields if name in other]
    word, wanted = explanation.wants if explanation and explanation.wants else ("", 0)
    if word == FACTOR_WANTED:
        numbers = [name for name in near if type(config[name]) is float and config[name]]
        options += [
            (n, float(f"{config[n] * wanted**p:.5g}")) for p in (1, -1) for n in numbers[:2]
        ]
    elif word:
        options += [
            (name, wanted)
            for name in fields
            if word == f"={config[name]!r}" or (word[0] != "=" and re.search(word, _last(name)))
        ]
    # What the reference's layers state under a like name, as `num_heads`.
    above = [*ancestors(finding.reference or "")][:2]
    others = (each for each in modules.ref.layers if {*islice(ancestors(each.path), 2)} & {*above})
    for key, value in (item for layer in others for item in layer.settings.items()):
        stated = (n for n in near if type(config[n]) is type(value) and type(value) is not bool)
        options += [
            (n, value)
            for n in stated
            if affinity(words(key), words(_last(n))) >= 2 * len(words(key)) > 0
        ]
    options += [(name, not config[name]) for name in near if type(config[name]) is bool]
    seen = []
    for name, value in options:
        # What the reference's own config says is right.
        disowned = name in other and other[name] != value
        if not (disowned or _same(value, config[name]) or (name, value) in seen):
            seen.append((name, value))
            yield name, value


def _read_by(sources: list[str | None], config: Config) -> list[str]:
    """The fields that are mentioned in the classes around these lines, in their order."""
    found: dict[str, None] = {}
    for file, _, number in (source.rpartition(":") for source in dict.fromkeys(sources) if source):
        said = set(re.findall(r"\w+", class_text(file, int(number)) if number.isdigit() else ""))
        found.update(dict.fromkeys(name for name in config if _last(name) in said))
    return [*found]


def _last(name: str) -> str:
    return name.rpartition(".")[2]


def _same(one: Any, other: Any) -> bool:
    numbers = all(type(each) in (int, float) for each in (one, other))
    return math.isclose(one, other, rel_tol=1e-6) if numbers else bool(one == other)
