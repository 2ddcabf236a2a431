"""The files on both sides of `parity convert`: the names in them, and saving."""

from __future__ import annotations

import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from .. import backends
from ..backends import conventions
from ..errors import UsageError
from ..formats.checkpoint import Entry, held
from ..formats.opening import open_checkpoint
from ..sides.proxy import own_function
from ..weights.live import Live
from ..weights.mapping import WeightMap
from ..weights.matching import match
from ..weights.terms import Term, assembled, stack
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
        spare = [entry for name, entry in file.entries.items() if name not in source.weights]
        return _as_stacks(moved, spare), list(file.entries)


def saved_as(found: WeightMap) -> SavedAs:
    """A library may keep the names of its released checkpoints on disk, and others in memory."""
    target = found.target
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
    stems = [target.entry(target.weights[key]) for key in keys if key in target.weights]
    terms |= _of_stacks(made, stems) if made else {}
    if lost := [entry.name for entry in made if entry.name not in terms]:
        found.notes.append(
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
            reads[member.name] = Term.read(whole.name, whole.shape)[index]
    rest = _as_terms([entry for entry in wanted if entry.name not in terms], members)
    for name, term in rest.items():
        terms[name] = term.rewritten(lambda step: reads[step.how] if step.op == "read" else None)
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
    values = whole.load() if len(whole.shape) > 2 else ()
    return [held(f"{whole.name}.{n}", member, whole.dtype) for n, member in enumerate(values)]


def _as_terms(wanted: Sequence[Entry], given: Sequence[Entry]) -> dict[str, Term]:
    """The `wanted` tensors that can be cut out of the `given` ones, or joined from them."""
    reads = [{e.name: Term.read(e.name, e.shape) for e in side} for side in (wanted, given)]
    views: dict[str, dict[Term, Term]] = defaultdict(dict)
    # An entry's own view would make an array of a term, before any other is taken.
    left, right = ([replace(e, view=lambda whole: whole) for e in side] for side in (wanted, given))
    for pair in match(left, right, unstack=False).pairs if left and right else ():
        with suppress(TypeError, ValueError, AttributeError):  # a view that a term cannot follow
            own, other = (
                _viewed(entry, terms) for entry, terms in zip((pair.left, pair.right), reads)
            )
            if not pair.computed and isinstance(own, Term) and isinstance(other, Term):
                views[pair.left.name][own] = other
    terms = {name: assembled(pieces) for name, pieces in views.items()}
    return {name: term for name, term in terms.items() if term is not None}


def _viewed(entry: Entry, reads: Mapping[str, Term]) -> Any:
    whole: Any = reads.get(entry.name)
    return entry.view(whole) if entry.part or entry.base else whole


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


def save(found: WeightMap, saved: SavedAs, folder: Path) -> None:
    target = found.target
    write = own_function(conventions.save, target.model.native)
    if not write(target.model.native, str(folder.absolute())):
        return
    converted = [key for key, term in terms_of(found, saved.keys).items() if term is not None]
    replaced = {name for term in saved.terms.values() for name in term.sources}
    terms = {
        key: Term.read(key, target.weights[saved.keys[key]].shape)
        for key in converted
        if key not in replaced
    }
    terms |= {key: term for key, term in saved.terms.items() if {*term.sources} <= {*converted}}

    def tensor(key: str) -> tuple[str, Any, str]:
        first = target.weights[saved.keys[terms[key].sources[0]]]
        return key, terms[key].values(lambda name: target.values(saved.keys[name])), first.dtype

    write_safetensors(str(folder / saved.file), map(tensor, terms))
