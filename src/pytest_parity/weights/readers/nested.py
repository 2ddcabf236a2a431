"""Finds the state dict among everything else that a training checkpoint holds."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ...phrases import listed
from .limits import NESTING, NODES, Damaged

WHOLE = "."
"""The key that means every tensor in the file."""

_MODEL = re.compile(
    r"(.*[_-])?(model|state_dict|module|net|network|weights|params|ema)([_-].*|\d*)", re.IGNORECASE
)
_TRAINING = re.compile(
    r"(.*_)?(opt|optim|optimi[sz]ers?|schedulers?|scaler|amp|rng|sampler|callbacks|loops|history"
    r"|metrics|meters|loss|losses|extra_state|criterion|cfg|config|args|hparams|hyper_parameters)"
    r"(_.*|\d*)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Found:
    tensors: dict[str, Any]
    key: str | None
    skipped: tuple[str, ...]


def find_state_dict(
    tree: Any,
    key: str | None,
    *,
    children: Callable[[Any], Mapping[Any, Any] | None],
    is_tensor: Callable[[Any], bool],
) -> Found:
    tensors = _flatten(tree, children, is_tensor)
    path = _choose(list(tensors)) if key is None else _follow(list(tensors), key)
    chosen: dict[str, Any] = {}
    skipped: dict[str, None] = {}
    for place, tensor in tensors.items():
        training = key is None and not path and len(place) > 1 and _is_training(place[0])
        if training or place[: len(path)] != path:
            skipped[".".join(place[: max(1, len(path))])] = None
        elif (name := ".".join(place[len(path) :]) or "tensor") in chosen:
            raise Damaged(f"two of its tensors are both named {name!r}")
        else:
            chosen[name] = tensor
    return Found(chosen, ".".join(path) or None, tuple(skipped))


def _flatten(
    tree: Any,
    children: Callable[[Any], Mapping[Any, Any] | None],
    is_tensor: Callable[[Any], bool],
) -> dict[tuple[str, ...], Any]:
    tensors: dict[tuple[str, ...], Any] = {}
    above: list[int] = []
    visited = 0

    def visit(node: Any, place: tuple[str, ...]) -> None:
        nonlocal visited
        if is_tensor(node):
            tensors[place] = node
        elif (below := children(node)) and id(node) not in above:  # configurations hold cycles
            if len(place) >= NESTING:
                raise Damaged(f"it is nested more than {NESTING} levels deep")
            visited += len(below)
            if visited > NODES:
                raise Damaged(f"it holds more than {NODES:,} objects")
            above.append(id(node))
            for index, (name, child) in enumerate(below.items()):
                visit(child, (*place, str(name if isinstance(name, (str, int)) else index)))
            above.pop()

    visit(tree, ())
    return tensors


def _groups(places: list[tuple[str, ...]]) -> dict[str, list[tuple[str, ...]]]:
    groups: dict[str, list[tuple[str, ...]]] = {}
    for place in places:
        if len(place) > 1:
            groups.setdefault(place[0], []).append(place[1:])
    return groups


def _choose(places: list[tuple[str, ...]]) -> tuple[str, ...]:
    groups = _groups(places)
    models = [name for name in groups if not _is_training(name)]
    if "batch_stats" in groups:  # Flax keeps these beside the parameters of the same model
        return ()
    # Dotted names beside a nested entry mean that this level is the state dict already.
    if not models or any(len(place) == 1 and "." in place[0] for place in places):
        return ()
    named = any(_MODEL.fullmatch(name) for name in models)
    if len(models) == 1:
        loose = sum(len(place) == 1 for place in places)
        if named or not loose or len(groups) > 1:
            return (models[0], *_wrapper(groups[models[0]]))
    elif named or _copies([groups[name] for name in models]):
        raise Damaged(
            f"it holds {len(models)} possible state dicts, {_listed(models)}; choose one with "
            f"key={models[0]!r} (--key {models[0]} on the command line), or {WHOLE!r} for all"
        )
    return ()


def _is_training(name: str) -> bool:
    return bool(_TRAINING.fullmatch(name)) and not name.lower().startswith(("model", "ema"))


def _copies(groups: list[list[tuple[str, ...]]]) -> bool:
    """Whether two are state dicts of one architecture, such as a student and its teacher."""
    flat = [tuple(group) for group in groups if any("." in place[0] for place in group)]
    return len(set(flat)) < len(flat)


def _wrapper(places: list[tuple[str, ...]]) -> tuple[str, ...]:
    """Goes on down only through names such as `state_dict`, never through a layer's."""
    return _choose(places) if any(map(_MODEL.fullmatch, _groups(places))) else ()


def _follow(places: list[tuple[str, ...]], key: str) -> tuple[str, ...]:
    for place in places:
        for depth in range(1, len(place)):
            if key in (".".join(place[:depth]), "/".join(place[:depth])):
                return place[:depth]
    groups = _groups(places)
    if key == WHOLE or not groups:  # one key serves a nested file and the flat one beside it
        return ()
    raise Damaged(
        f"it has no state dict under {key!r}; it has tensors under {_listed(list(groups))}"
    )


def _listed(names: list[str]) -> str:
    return listed([repr(name) for name in names], most=8)
