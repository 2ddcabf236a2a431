"""Finds the state dict among everything else that a training checkpoint holds."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from ..phrases import listed
from .limits import Damaged
from .training import KeyPath, has_weights, is_progress, is_training_key, is_training_state

WHOLE = "."
"""The key that means every tensor in the file."""
MODELS = "*"
"""The key that means every tensor but the training state."""

_MODEL = re.compile(
    r"(.*[_-])?(model|state_dict|module|net|network|weights|params|ema)([_-].*|\d*)", re.IGNORECASE
)

# By the key of a nested entry, the places of the tensors within it.
Groups = dict[str, list[KeyPath]]


class Ambiguous(Damaged):
    """A file holds several state dicts, and no key was given."""


@dataclass(frozen=True)
class StateDict:
    """Where it lies in its file, and what becomes of the rest."""

    path: KeyPath
    left_out: Collection[KeyPath]  # in the order of the file
    names: frozenset[str]  # of its tensors
    was_named: bool  # by the user's key

    def holds(self, place: KeyPath) -> bool:
        return _starts_with(place, self.path)

    def leaves_out(self, place: KeyPath) -> bool:
        return is_under(place, self.left_out)

    def wants(self, place: KeyPath) -> bool:
        """Whether a value that is no tensor is read. Beside a named state dict, none is."""
        if self.was_named and not self.holds(place):
            return False
        return not self.leaves_out(place)

    def name_of(self, place: KeyPath) -> str:
        if self.holds(place):
            return ".".join(place[len(self.path) :]) or "tensor"
        name = ".".join(place)
        # A tensor beside the state dict must not take the name of one within it.
        return f"../{name}" if name in self.names else name


def find_state_dict(
    places: list[KeyPath], key: str | None, modules: Collection[KeyPath]
) -> StateDict:
    """`places` are those of the file's tensors, and `modules` those of its pickled modules."""
    path = _guess(places, modules) if key is None else _follow(places, key)
    if key in (None, MODELS):
        branches = _training_state(places, path, modules)
    else:
        branches = list(_branches_beside(places, path))
    left_out = dict.fromkeys(branches)  # a set that keeps their order
    inside = [place for place in places if _starts_with(place, path)]
    kept = [place for place in inside if not is_under(place, left_out)]
    names = frozenset(".".join(place[len(path) :]) for place in kept)
    return StateDict(path, left_out, names, was_named=key is not None)


def is_under(place: KeyPath, tops: Collection[KeyPath]) -> bool:
    return any(place[:depth] in tops for depth in range(len(place) + 1))


def _starts_with(place: KeyPath, path: KeyPath) -> bool:
    return place[: len(path)] == path


def _training_state(
    places: list[KeyPath], path: KeyPath, modules: Collection[KeyPath]
) -> list[KeyPath]:
    """The branches that hold it: beside the state dict, or within one that is the whole file."""
    if path:
        branches = _branches_beside(places, path)
    elif () in modules:  # all that a pickled model holds is its own
        return []
    else:
        branches = {}
        for place in places:
            if len(place) > 1:
                branches.setdefault(place[:1], []).append(place)
    return [top for top, below in branches.items() if is_training_state(top[-1], below)]


def _branches_beside(places: list[KeyPath], path: KeyPath) -> dict[KeyPath, list[KeyPath]]:
    """Each branch that leaves the path, with its tensors' places from the branch's own key on."""
    branches: dict[KeyPath, list[KeyPath]] = {}
    for place in places:
        for depth in range(len(path)):
            branch = place[: depth + 1]
            if branch != path[: depth + 1]:
                branches.setdefault(branch, []).append(place[depth:])
                break
    return branches


def _groups(places: list[KeyPath]) -> Groups:
    groups: Groups = {}
    for place in places:
        if len(place) > 1:
            groups.setdefault(place[0], []).append(place[1:])
    return groups


def _guess(places: list[KeyPath], modules: Collection[KeyPath], above: KeyPath = ()) -> KeyPath:
    """The path from this level to the state dict."""
    if above in modules:
        return ()
    groups = _groups(places)
    loose = [place[0] for place in places if len(place) == 1]
    name = _key_of_model(groups, loose)
    if name is None:
        return ()
    # It goes on down only through names such as `state_dict`, never through a layer's.
    inner_places = groups[name]
    inner_keys = _groups(inner_places).keys()
    if not any(map(_MODEL.fullmatch, inner_keys)):
        return (name,)
    return (name, *_guess(inner_places, modules, (*above, name)))


def _key_of_model(groups: Groups, loose: list[str]) -> str | None:
    """None if this level is the state dict itself. `loose` names the tensors in no group."""
    models = {name: places for name, places in groups.items() if _may_be_model(name)}
    if _is_one_model(models, loose):
        return None
    if _has_copies(models.values()):
        raise _ambiguous(list(models))
    if named := list(filter(_MODEL.fullmatch, models)):
        if len(named) > 1 or _has_rival(named[0], models):
            raise _ambiguous(list(models))
        return named[0]
    # A group with no telling name, and only loose tensors beside it, may be just a layer.
    may_be_layer = len(groups) == 1 and bool(loose)
    if len(models) == 1 and not may_be_layer:
        return next(iter(models))
    return None


def _may_be_model(name: str) -> bool:
    return not is_training_key(name) and not is_progress(name)


def _is_one_model(models: Groups, loose: list[str]) -> bool:
    """Whether these groups are only parts of the state dict."""
    if "batch_stats" in models:  # Flax keeps these beside the parameters of the same model
        return True
    # Dotted names beside a nested entry mean that this level is the state dict already.
    if any("." in name for name in loose):
        return True
    return all(map(_is_name_of_a_weight, models))


def _is_name_of_a_weight(name: str) -> bool:
    return has_weights([(name,)])


def _has_rival(name: str, models: Groups) -> bool:
    """Beside the one model there may be statistics or tables, which are no rival to it."""
    of_model = set(models[name])
    others = (places for other, places in models.items() if other != name)
    return any(has_weights(places) or not of_model.isdisjoint(places) for places in others)


def _has_copies(groups: Iterable[list[KeyPath]]) -> bool:
    """Whether two are state dicts of one architecture, such as a student and its teacher."""
    state_dicts = [tuple(group) for group in groups if _has_dotted_keys(group)]
    return len(set(state_dicts)) < len(state_dicts)


def _has_dotted_keys(group: list[KeyPath]) -> bool:
    return any("." in place[0] for place in group)


def _ambiguous(names: list[str]) -> Ambiguous:
    return Ambiguous(
        f"it holds {len(names)} possible state dicts, {_listed(names)}; choose one with "
        f"key={names[0]!r} (--key {names[0]} on the command line), or {MODELS!r} for all"
    )


def _follow(places: list[KeyPath], key: str) -> KeyPath:
    for place in places:
        for depth in range(1, len(place)):
            if key in (".".join(place[:depth]), "/".join(place[:depth])):
                return place[:depth]
    groups = _groups(places)
    if key in (WHOLE, MODELS) or not groups:  # one key serves a nested file and a flat one
        return ()
    raise Damaged(
        f"it has no state dict under {key!r}; it has tensors under {_listed(list(groups))}"
    )


def _listed(names: list[str]) -> str:
    return listed([repr(name) for name in names], most=8)
