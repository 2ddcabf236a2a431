"""Lines up the weights of two things that should hold the same ones, for `parity.weights`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ..core.modules import Weight
from ..core.names import named_by
from ..errors import UsageError, suggest
from ..formats.checkpoint import Checkpoint, Entry
from ..formats.dtypes import upcast_dtype
from .checkpoints.crossings import crossings
from .checkpoints.derived import computed, term_of
from .checkpoints.match_tensors import match, match_checkpoints
from .checkpoints.pairs import Matching, TensorPair, aligned
from .checkpoints.transposes import conventions, is_square_matrix
from .formulas.combined import FOLD, SUM
from .formulas.rule_functions import rule_term
from .live import Live
from .models.links import SHARED_OUT, FilledSlot, WeightLink, filled_slots, links_of
from .models.pair_weights import pair_by_structure
from .models.weight_map import WeightMap
from .rules import Rules, WeightRule, expanded


def line_up_models(source: Live, target: Live, rules: Rules | None) -> Matching:
    """Through the map that `transfer` uses; what that leaves is matched by name and value."""
    weight_map = pair_by_structure(source, target, rules, use_values=True)
    sure: list[TensorPair] = []
    by_value: list[TensorPair] = []
    for link in weight_map.links.values():
        if link.operations & SHARED_OUT:
            continue
        pair = TensorPair(_entry_made(link, source), target.entry(link.target), (*link.operations,))
        if link.evidence in ("value", "elimination"):
            by_value.append(pair)
        else:
            sure.append(pair)
    sure += _combined_in_the_target(weight_map)
    matching = match(
        map(source.entry, weight_map.unpaired_sources),
        map(target.entry, weight_map.unpaired_targets),
    )
    by_value += _oriented(matching.pairs, across_frameworks=source.framework != target.framework)
    position = {name: index for index, name in enumerate(source.weights)}
    matching.pairs = sure + _uncrossed(by_value)
    matching.pairs.sort(key=lambda pair: position.get(pair.left.name, len(position)))
    matching.ruled_out = sorted(weight_map.ruling.kept | weight_map.ruling.dropped)
    return matching


def _combined_in_the_target(weight_map: WeightMap) -> Iterator[TensorPair]:
    """Where the target keeps in two weights what the source has in one, its two are joined."""
    filled: list[FilledSlot] = []
    for group in weight_map.paired_units:
        backward = filled_slots(group.targets[0], group.sources[0], group.evidence)
        filled += [slot for slot in backward if slot.operation in (SUM, FOLD)]
    for link in links_of(filled).values():
        joined = _entry_made(link, weight_map.target)
        yield TensorPair(weight_map.source.entry(link.target), joined, (*link.operations,))


def _entry_made(link: WeightLink, model: Live) -> Entry:
    """What a link makes of a model's weights, under the name of the first of them."""
    first, *others = link.sources or (link.target,)
    stored = model.entry(first)
    if link.term.op == "read":  # its bits serve as they are
        return replace(stored, storage=None)
    part = "".join(f" + {weight.name}" for weight in others)
    return computed(
        first.name, link.term, model.values, stored.dtype, buffer=first.buffer, part=part
    )


def line_up_checkpoints(left: Checkpoint, right: Checkpoint, rules: Rules | None) -> Matching:
    """With no layers to go by, a rule's weights are taken as they are stored."""
    ruled: list[TensorPair] = []
    used: set[Entry] = set()
    ruled_out: list[Entry] = []
    for rule in expanded(rules, right.entries):
        if rule.target is None:
            ruled_out += _entries_matching(left, rule.sources)
        elif rule.keeps_target:
            ruled_out += _entries_matching(right, [rule.target])
        else:
            target = _entry_named(right, rule.target)
            sources = [_entry_named(left, name) for name in rule.sources]
            ruled.append(TensorPair(_entry_by_rule(rule, sources, target), target))
            used |= {target, *sources}
    matching = match_checkpoints(left, right, without=used.union(ruled_out))
    matching.ruled_out = [entry.name for entry in ruled_out]
    across = _is_keras_and_torch(left, right) or _is_keras_and_torch(right, left)
    matching.pairs = ruled + _uncrossed(_oriented(matching.pairs, across_frameworks=across))
    return matching


def _entries_matching(checkpoint: Checkpoint, globs: list[str]) -> list[Entry]:
    return [entry for entry in checkpoint.entries.values() if named_by(entry.name, globs)]


def _entry_named(checkpoint: Checkpoint, name: str) -> Entry:
    if name not in checkpoint.entries:
        remedy = suggest(name, checkpoint.entries)
        raise UsageError(f"rules: {checkpoint.label} has no weight {name!r}; {remedy}")
    return checkpoint.entries[name]


def _entry_by_rule(rule: WeightRule, sources: list[Entry], target: Entry) -> Entry:
    if rule.function is None:
        return sources[0]
    weight = Weight(target.name, "", target.shape, upcast_dtype(target.dtype))
    term = rule_term(rule.function, list(map(term_of, sources)), weight)
    by_name = {source.name: source for source in sources}
    first = sources[0] if sources else target
    return computed(
        first.name, term, lambda name: by_name[name].values(), upcast_dtype(first.dtype)
    )


def _is_keras_and_torch(keras: Checkpoint, torch: Checkpoint) -> bool:
    leaves = (name.rpartition(".")[2] for name in torch.entries)
    return keras.format == "keras" and any("weight" in leaf for leaf in leaves)


def _oriented(pairs: list[TensorPair], *, across_frameworks: bool) -> list[TensorPair]:
    """A square matrix must be transposed if the two sides' other matrices are, and not if not."""
    ways = conventions(pairs) or {across_frameworks}
    oriented = []
    for pair in pairs:
        if pair.by_name:  # one name, so one layout
            how = (FOLD,) if pair.computed else ()
            pair = replace(pair, right=pair.right_as_stored, how=how, flaw="")
        elif is_square_matrix(pair) and len(ways) == 1:
            axes = (1, 0) if ways == {True} else (0, 1)
            pair = aligned(pair.left, pair.right_as_stored, axes)
        oriented.append(pair)
    return oriented


def _uncrossed(pairs: list[TensorPair]) -> list[TensorPair]:
    """Values find a match for a misplaced weight too, which would hide the fault."""
    uncrossed = list(pairs)
    for index, wanted in crossings(pairs).items():
        uncrossed[index] = replace(pairs[index], right=pairs[wanted].right)
    return uncrossed
