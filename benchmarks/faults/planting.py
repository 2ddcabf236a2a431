"""Make cases by changing a correct port.

Most changes are edits to the port's source, so a faulty model holds the mistake as its author would
have typed it, with no flag to give it away.
"""

from __future__ import annotations

import importlib.util
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.faults.case import Case, Fault, Port

PORTS = Path(__file__).with_name("ports")


@dataclass(frozen=True)
class Edit:
    """Replace text that occurs exactly once in the port's source."""

    old: str
    new: str


# The other kind of step is a function that changes a built module in place.
Step = Edit | Callable[[Any], object]


@dataclass(frozen=True)
class Bug:
    """A known answer, and the steps that plant it in the submodule `at`."""

    fault: Fault
    steps: tuple[Step, ...]
    at: str


def bug(causes: str, places: str, *steps: Step, at: str | Sequence[str] = "") -> list[Bug]:
    """Plant a fault in the submodule `at`, or one in each of several.

    `causes` and `places` are separated by spaces. Places are relative to `at`, which is itself ".";
    those that start with "/" are relative to the root.
    """

    def resolve(site: str, place: str) -> str:
        if place.startswith("/"):
            return place[1:]
        return f"{site}.{place}".strip(".")

    return [
        Bug(
            Fault(tuple(causes.split()), tuple(resolve(site, place) for place in places.split())),
            steps,
            site,
        )
        for site in ([at] if isinstance(at, str) else at)
    ]


def submodules(model: Any, path: str = "") -> dict[str, Any]:
    """Every torch module or Keras layer, by the dotted path that a finding would give."""
    if hasattr(model, "named_modules"):
        return dict(model.named_modules())
    found = {path: model}
    for layer in model._flatten_layers(include_self=False, recursive=False):
        found |= submodules(layer, f"{path}.{layer.name}".lstrip("."))
    return found


@contextmanager
def edited(port: Path, edits: Sequence[Edit]) -> Iterator[Any]:
    """Import an edited copy of a port from a real file, so that reports can quote its lines."""
    source = port.read_text()
    for edit in edits:
        if (count := source.count(edit.old)) != 1:
            raise ValueError(f"{port} has {edit.old!r} {count} times; an edit needs one")
        source = source.replace(edit.old, edit.new)
    with tempfile.TemporaryDirectory(prefix="port_") as folder:
        path = Path(folder, port.name)
        path.write_text(source)
        spec = importlib.util.spec_from_file_location(path.parent.name, path)
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
            yield module
        finally:
            del sys.modules[spec.name]


class Family:
    """One correct port, and the cases made from it.

    The settings are `reference` and `weights` (functions, called at each build, so cache them) and
    the other fields of a Port. The candidate is `convert(weights)` of `ports/NAME.py`, unless the
    settings give another `source` file and a `convert(module, weights)` for it.
    """

    def __init__(self, name: str, **settings: Any) -> None:
        self.name = name
        self.settings = {
            "source": PORTS / f"{name}.py",
            "convert": lambda module, weights: module.convert(weights),
            **settings,
        }

    def case(self, name: str, *parts: Step | dict | list, quick: bool = False) -> Case:
        """A part is a harmless step, a dict of other settings, a Bug, or a list of parts."""
        flat = list(_flatten(parts))
        faults = tuple(part.fault for part in flat if isinstance(part, Bug))
        return Case(self.name, name, partial(self._build, flat), faults, quick)

    @contextmanager
    def _build(self, parts: list, omit: int | None = None) -> Iterator[Port]:
        import torch

        if omit is not None:
            omitted = [part for part in parts if isinstance(part, Bug)][omit]
            parts = [part for part in parts if part is not omitted]
        settings = dict(self.settings)
        for part in parts:
            if isinstance(part, dict):
                settings |= part
        edits: dict[str, tuple[Edit, ...]] = {"": ()}
        tweaks = []
        for at, step in _steps(parts):
            if isinstance(step, Edit):
                edits[at] = (*edits.get(at, ()), step)
            else:
                tweaks.append((at, step))

        reference, weights = settings.pop("reference")(), settings.pop("weights")()
        source, make = settings.pop("source"), settings.pop("convert")
        with ExitStack() as stack:
            stack.enter_context(torch.random.fork_rng())

            def convert(changes: tuple[Edit, ...]) -> Any:
                torch.manual_seed(0)
                return make(stack.enter_context(edited(source, changes)), weights)

            everywhere = edits.pop("")
            candidate = convert(everywhere)
            # An edit to one torch submodule: build the edited port too, and take that part of it.
            donors = {changes: convert(everywhere + changes) for changes in set(edits.values())}
            for at in sorted(edits):
                candidate.set_submodule(at, donors[edits[at]].get_submodule(at))
            for at, tweak in tweaks:
                tweak(submodules(candidate)[at])
            yield Port(reference, candidate, **settings)


def _steps(parts: list) -> Iterator[tuple[str, Step]]:
    """Each step, with the path of the submodule that it applies to."""
    for part in parts:
        if isinstance(part, Bug):
            yield from ((part.at, step) for step in part.steps)
        elif not isinstance(part, dict):
            yield "", part


def _flatten(parts: Sequence) -> Iterator:
    for part in parts:
        if isinstance(part, list):
            yield from _flatten(part)
        else:
            yield part
