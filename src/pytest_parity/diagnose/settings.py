"""Which fields of the candidate's config may repair a fault, and with which values."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ..core.modules import Inventory, ancestors
from ..core.names import affinity, words
from ..core.settings import counterparts
from ..results import Finding
from ..weights.layers.module_map import ModuleMap
from .citing.statements import class_text
from .fault import Explanation, FieldFactor, FieldHolding, FieldNamed, Wanted
from .fitting import rounded

Config = Mapping[str, Any]  # by dotted names
FieldValue = tuple[str, Any]


@dataclass(frozen=True)
class ReadFields:
    """The fields of the candidate's config that its code mentions."""

    config: Config
    near: list[str]  # in the classes around the fault, the nearest first
    anywhere: list[str]  # those, and then the rest

    def near_of_type(self, kind: type) -> list[str]:
        return [name for name in self.near if type(self.config[name]) is kind]


def settings_to_try(
    finding: Finding,
    explanation: Explanation | None,
    modules: ModuleMap,
    config: Config,
    other: Config,
) -> Iterator[FieldValue]:
    """The likeliest first. `other` is the reference's config, if it has one."""
    if not config or (finding.confirmed and finding.cause.startswith("weight-")):
        return
    ref_values = {name: other[ref_name] for name, ref_name in counterparts(config, other).items()}
    fields = _read_fields(finding, modules.cand, config)
    changes = itertools.chain(
        _from_the_config(fields, ref_values),
        _from_the_repair(fields, explanation.wants if explanation else None),
        _from_the_layers(fields, modules.ref, finding.reference or ""),
        _flipped_flags(fields),
    )
    tried = []
    for name, value in changes:
        if name in ref_values and ref_values[name] != value:
            continue  # what the reference's own config says is right
        if not _same(value, config[name]) and (name, value) not in tried:
            tried.append((name, value))
            yield name, value


def _from_the_config(fields: ReadFields, ref_values: Config) -> list[FieldValue]:
    return [(name, ref_values[name]) for name in fields.anywhere if name in ref_values]


def _from_the_repair(fields: ReadFields, wanted: Wanted | None) -> list[FieldValue]:
    config = fields.config
    if isinstance(wanted, FieldFactor):
        return _scaled(fields, wanted.value)
    if isinstance(wanted, FieldHolding):
        names = [name for name in fields.anywhere if repr(config[name]) == repr(wanted.wrong)]
    elif isinstance(wanted, FieldNamed):
        names = [name for name in fields.anywhere if re.search(wanted.pattern, _last_part(name))]
    else:
        return []
    return [(name, wanted.value) for name in names]


def _scaled(fields: ReadFields, factor: float) -> list[FieldValue]:
    """The two nearest floats. The code may multiply by one, or divide by it."""
    config = fields.config
    names = [name for name in fields.near_of_type(float) if config[name]][:2]
    changes = [(name, rounded(config[name] * factor, 5)) for name in names]
    if factor != 0:
        changes += [(name, rounded(config[name] / factor, 5)) for name in names]
    return changes


def _from_the_layers(fields: ReadFields, ref: Inventory, place: str) -> Iterator[FieldValue]:
    """What the reference's layers state under a like name: `num_heads`, `num_attention_heads`."""
    around = _with_parent(place)
    for layer in ref.layers:
        if around.isdisjoint(_with_parent(layer.path)):
            continue
        for setting, value in layer.settings.items():
            if type(value) is not bool:  # a flag is flipped in any case
                names = fields.near_of_type(type(value))
                yield from ((name, value) for name in names if _has_the_words(name, setting))


def _with_parent(path: str) -> set[str]:
    return set(itertools.islice(ancestors(path), 2))


def _has_the_words(name: str, setting: str) -> bool:
    wanted = words(setting)
    return bool(wanted) and affinity(wanted, words(_last_part(name))) >= 2 * len(wanted)


def _flipped_flags(fields: ReadFields) -> list[FieldValue]:
    return [(name, not fields.config[name]) for name in fields.near_of_type(bool)]


def _read_fields(finding: Finding, model: Inventory, config: Config) -> ReadFields:
    layers = model.by_path
    cited = [f"{line.file}:{line.number}" for line in finding.lines if line.side == "candidate"]
    around = [layers[path].source for path in ancestors(finding.candidate or "") if path in layers]
    near = _mentioned([*cited[:1], *around, *cited], config)
    sources = [layer.source for layer in layers.values()]
    if not any(sources):  # a graph, which may read any
        return ReadFields(config, near, list(config))
    return ReadFields(config, near, list(dict.fromkeys(near + _mentioned(sources, config))))


def _mentioned(sources: Iterable[str | None], config: Config) -> list[str]:
    """The fields that are mentioned in the classes around these lines, in their order."""
    names: list[str] = []
    for source in dict.fromkeys(filter(None, sources)):
        file, _, number = source.rpartition(":")
        if number.isdigit():
            in_the_class = set(re.findall(r"\w+", class_text(file, int(number))))
            names += [name for name in config if _last_part(name) in in_the_class]
    return list(dict.fromkeys(names))


def _last_part(name: str) -> str:
    return name.rpartition(".")[2]


def _same(a: Any, b: Any) -> bool:
    if type(a) in (int, float) and type(b) in (int, float):
        return math.isclose(a, b, rel_tol=1e-6)
    return bool(a == b)
