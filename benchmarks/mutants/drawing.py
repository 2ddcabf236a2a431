"""Draws the edits to a port's code that still run, and that change its output."""

from __future__ import annotations

import importlib.util
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from benchmarks.mutants.edits import KINDS, Edit, edits_of
from benchmarks.zoo.architectures import Unfit
from benchmarks.zoo.variants import FELT, ROUNDING

# For each mutant that is wanted. Most edits raise, or change nothing.
DRAWS = 30
# Of one kind, so that the kinds that most often survive do not crowd out the others.
IN_A_ROW = 10


@dataclass(frozen=True)
class Pair:
    """A correct port, whose candidate can be built from an edited copy of its module."""

    reference: Any
    module: ModuleType
    build: Callable[[ModuleType], Any]
    inputs: Any
    ref_call: Callable[..., Any]
    cand_call: Callable[..., Any]
    mask: torch.Tensor | None = None

    def output(self, model: Any, call: Callable[..., Any]) -> torch.Tensor:
        with torch.no_grad():
            output = call(model, **{name: each.clone() for name, each in self.inputs.items()})
        return output if self.mask is None else output[self.mask]


@dataclass(frozen=True)
class Mutant:
    candidate: Any
    edit: Edit
    files: tuple[str, str]  # the module's own, and the edited copy


def mutants_of(pair: Pair, count: int, seed: str, folder: Path) -> Iterator[Mutant]:
    file = str(pair.module.__file__)
    source, draw = Path(file).read_text(), random.Random(seed)
    with _lines_that_run(file) as ran:
        right = pair.output(pair.build(pair.module), pair.cand_call)
    expected = pair.output(pair.reference, pair.ref_call)
    if not (right - expected).norm() <= ROUNDING["float32"] * expected.norm():
        raise Unfit("the two sides differ before any edit")
    by_kind: dict[str, list[Edit]] = {kind: [] for kind in KINDS}
    for edit in edits_of(source, ran):
        by_kind[edit.kind].append(edit)
    edits: list[Edit] = []
    made = 0
    for number in range(DRAWS * count):
        if not edits or number % IN_A_ROW == 0:
            edits = draw.choice([each for each in by_kind.values() if each])
        edit = edits.pop(draw.randrange(len(edits)))
        copy = folder.joinpath(str(number), *Path(file).parts[-3:])
        copy.parent.mkdir(parents=True)
        copy.write_text(edit.applied(source))
        candidate = _built_if_felt(pair, copy, right)
        if candidate is None:
            continue
        yield Mutant(candidate, edit, (file, str(copy)))
        edits = []
        made += 1
        if made == count:
            return


def _built_if_felt(pair: Pair, copy: Path, right: torch.Tensor) -> Any:
    """The model of the edited copy, if it runs, repeats itself and clearly gives another output."""
    try:
        candidate = pair.build(_imported(pair.module, copy))
        output, again = (pair.output(candidate, pair.cand_call) for _ in range(2))
        steady = output.shape == right.shape and torch.equal(output, again)
    except Exception:
        return None
    if steady and (output - right).norm() >= FELT * right.norm():
        return candidate
    return None


@contextmanager
def _lines_that_run(file: str) -> Iterator[set[int]]:
    ran: set[int] = set()

    def trace(frame: Any, event: str, _: Any) -> Any:
        if frame.f_code.co_filename != file:
            return None
        ran.add(frame.f_lineno)
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield ran
    finally:
        sys.settrace(before)


def _imported(original: ModuleType, path: Path) -> ModuleType:
    """Beside the original, so that its relative imports work."""
    spec = importlib.util.spec_from_file_location(f"{original.__name__}_edited", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    exec(compile(path.read_text(), str(path), "exec"), vars(module))
    return module
