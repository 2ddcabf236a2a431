"""The files on both sides of `parity convert`: the names in them, and saving."""

from __future__ import annotations

import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import backends
from ..backends import conventions
from ..core.terms import Term, stack
from ..errors import UsageError
from ..formats.checkpoint import Entry, held
from ..formats.opening import open_checkpoint
from ..sides.proxy import own_function
from ..weights.checkpoints.derived import term_of
from ..weights.checkpoints.match_tensors import match
from ..weights.formulas.assembly import assembled
from ..weights.live import Live
from ..weights.models.weight_map import WeightMap
from .script import saved_names, terms_of
from .standalone import write_safetensors


@dataclass(frozen=True)
class SavedAs:
    """How the target's library keeps its weights on disk."""

    file: str
    keys: Mapping[str, str]  # the model's own names, each with the first name of its weight
    terms: Mapping[str, Term]  # the tensors that it saves in the place of some of those


def in_the_file(source: Live, path: str) -> tuple[dict[str, Term], list[str]]:
    """Each weight that its loader has renamed or cut out, as a term of the file's, and its keys."""
    with open_checkpoint(path) as file:
        moved = [
            source.entry(weight)
            for name, weight in source.weights.items()
            if name not in file.entries and weight.persistent
        ]
        unmatched = [entry for name, entry in file.entries.items() if name not in source.weights]
        return _as_stacks(moved, unmatched), list(file.entries)


def saved_as(weight_map: WeightMap) -> SavedAs:
    """A library may keep the names of its released checkpoints on disk, and others in memory."""
    target = weight_map.target
    ask = own_function(conventions.saving, target.model.native)
    file, changed = ask(target.model.native)
    keys = saved_names(target, every=False)
    terms, made = {}, []
    for name, value in changed.items():
        if not isinstance(value, str):
            tensor = backends.export(value)
            made.append(held(name, tensor.data, tensor.dtype))
        elif value in keys:  # it was only renamed
            terms[name] = Term.read(value, target.weights[value].shape)
    if made:
        weights = [target.entry(target.weights[key]) for key in keys if key in target.weights]
        terms |= _of_stacks(made, weights)
    lost = [entry.name for entry in made if entry.name not in terms]
    if lost:
        weight_map.notes.append(
            f"the weights keep the names that they have in memory, since {lost[0]}, which the "
            "library would save, is no plain part of any"
        )
        terms = {}
    return SavedAs(file, keys, terms)


def _of_stacks(wanted: Sequence[Entry], given: Sequence[Entry]) -> dict[str, Term]:
    """As `_as_terms`, and then the rest from the members of stacks, such as experts."""
    terms = _as_terms(wanted, given)
    members, reads = [], {}
    for whole in given:
        for index, member in enumerate(_members(whole)):
            members.append(member)
            reads[member.name] = term_of(whole)[index]
    rest = _as_terms([entry for entry in wanted if entry.name not in terms], members)
    for name, term in rest.items():
        terms[name] = term.reading(reads.get)
    return terms


def _as_stacks(wanted: Sequence[Entry], given: Sequence[Entry]) -> dict[str, Term]:
    """As `_as_terms`, and then the rest as stacks, of which each member is such a term."""
    terms = _as_terms(wanted, given)
    stacks = {whole.name: _members(whole) for whole in wanted if whole.name not in terms}
    parts = _as_terms([member for members in stacks.values() for member in members], given)
    for name, members in stacks.items():
        if members and all(member.name in parts for member in members):
            terms[name] = stack([parts[member.name] for member in members])
    return terms


def _members(whole: Entry) -> list[Entry]:
    if len(whole.shape) <= 2:
        return []
    members = enumerate(whole.load())
    return [held(f"{whole.name}.{index}", member, whole.dtype) for index, member in members]


def _as_terms(wanted: Sequence[Entry], given: Sequence[Entry]) -> dict[str, Term]:
    """The `wanted` tensors that can be cut out of the `given` ones, or joined from them."""
    if not wanted or not given:
        return {}
    views: dict[str, dict[Term, Term]] = defaultdict(dict)
    for pair in match(wanted, given, unstack=False).pairs:
        if not pair.computed:
            views[pair.left.name][term_of(pair.left)] = term_of(pair.right)
    terms = {name: assembled(blocks) for name, blocks in views.items()}
    return {name: term for name, term in terms.items() if term is not None}


def require_new(folder: Path) -> None:
    if os.path.lexists(folder) and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"--out: {folder} is there already; name a new folder, or an empty one")


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """A draft to fill. The folder then appears whole, or not at all."""
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=f".{folder.name}-") as scratch:
            draft = Path(scratch, "model")
            draft.mkdir()
            yield draft
            draft.rename(folder)  # which fails unless that is absent or empty
    except OSError as error:
        raise UsageError(
            f"--out: cannot write {folder} ({error.strerror or error}); choose another"
        ) from None


def save(weight_map: WeightMap, saved: SavedAs, folder: Path) -> None:
    target = weight_map.target
    write = own_function(conventions.save, target.model.native)
    needs_weights = write(target.model.native, str(folder.absolute()))
    if not needs_weights:
        return
    terms = _terms_to_save(weight_map, saved)

    def tensor(key: str) -> tuple[str, Any, str]:
        first = target.weights[saved.keys[terms[key].sources[0]]]
        return key, terms[key].values(lambda name: target.values(saved.keys[name])), first.dtype

    write_safetensors(str(folder / saved.file), map(tensor, terms))


def _terms_to_save(weight_map: WeightMap, saved: SavedAs) -> dict[str, Term]:
    """From the target's own weights: the same tensors that a script writes."""
    weights = weight_map.target.weights
    converted = [key for key, term in terms_of(weight_map, saved.keys).items() if term is not None]
    replaced = {name for term in saved.terms.values() for name in term.sources}
    terms = {}
    for key in converted:
        if key not in replaced:
            terms[key] = Term.read(key, weights[saved.keys[key]].shape)
    available = set(converted)
    return terms | {key: term for key, term in saved.terms.items() if available >= {*term.sources}}
