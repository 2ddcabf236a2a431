"""A folder of tensors as a model that shows each in turn, and returns the last."""

from __future__ import annotations

import re
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Iterator

import numpy as np

from ...core.modules import Layer
from ...core.taps import Event, Hook
from ...core.tensors import HALF, Array, Tensor, coarsest
from ...errors import UsageError
from ...formats.checkpoint import Entry, reading
from ...formats.files import read_file
from ...formats.limits import Damaged
from ...phrases import listed
from ..loaders import check_options, require_file

SUFFIXES = (".npy", ".safetensors")
DTYPES = (*HALF, "float32")
# Of each tensor, to tell whether it was computed in 16 bits.
SAMPLED = 256


class Dump:
    def __init__(self, path: str, tensors: dict[str, tuple[Path, Entry]], dtype: str) -> None:
        self.path, self.tensors, self.dtype = path, tensors, dtype
        self.hook: Hook | None = None

    def __repr__(self) -> str:
        return f"<{len(self.tensors)} tensors in {self.path}>"

    def __call__(self, *args: Any, **kwargs: Any) -> Array:
        """The inputs were given when the dump was made."""
        if self.hook:
            self.hook(Event("", "in", {}, {}))
            for serial, (name, (_, entry)) in enumerate(self.tensors.items()):
                self.hook(Event(name, "in", {}, {}))
                self.hook(Event(name, "out", {"": Tensor.of(entry.values())}, {"": serial}))
            self.hook(Event("", "out", {}, {}))
        return [*self.tensors.values()][-1][1].values()


def is_model(value: Any) -> bool:
    return isinstance(value, Dump)


def precision(dump: Dump) -> str:
    return dump.dtype


def layers(dump: Dump) -> list[Layer]:
    own = (Layer(name, "tensor", "other", source=str(f)) for name, (f, _) in dump.tensors.items())
    return [Layer("", "Dump", "other"), *own]


@contextmanager
def intercept(dump: Dump, hook: Hook) -> Iterator[None]:
    dump.hook = hook
    try:
        yield
    finally:
        dump.hook = None


def load(target: str, options: dict[str, Any], warnings: list[str]) -> Dump:
    spec, folder = f"trace:{target}", Path(target)
    check_options(spec, options, ["dtype"])
    require_file(spec, target)
    if options.get("dtype", DTYPES[0]) not in DTYPES:
        raise UsageError(f"{spec}: dtype={options['dtype']!r} is not one of {', '.join(DTYPES)}")
    with reading(folder):
        found = [f for f in folder.iterdir() if f.name[0] != "."] if folder.is_dir() else [folder]
    files = sorted(
        (f for f in found if f.suffix.lower() in SUFFIXES), key=lambda f: _natural(f.stem)
    )
    others = listed(sorted(each.name for each in found if each not in files))
    tensors: dict[str, tuple[Path, Entry]] = {}
    for file in files:
        entries = _read(file)
        for entry in entries:
            name = f"{file.stem}/{entry.name}" if len(entries) > 1 else file.stem
            name = entry.name if len(files) == 1 < len(entries) else name
            if tensors.setdefault(name, (file, entry))[1] is not entry:
                raise UsageError(f"{spec} has two tensors named {name!r}; remove or rename one")
    if not tensors:
        raise UsageError(
            f"{spec} holds no tensor{f', only {others}' * bool(others)}; save each one there as a "
            ".npy or .safetensors file, under names that sort in the order of the run"
        )
    warnings += [f"{spec} reads only .npy and .safetensors files, not {others}"] * bool(others)
    return Dump(target, tensors, options.get("dtype") or _dtype([e for _, e in tensors.values()]))


def _read(file: Path) -> list[Entry]:
    with reading(file), ExitStack() as resources:
        checkpoint = read_file(file, None, resources)
        if checkpoint.unread or checkpoint.constants:
            raise Damaged(
                next((each.why for each in checkpoint.unread), "it holds text, not numbers")
            )
    return sorted(checkpoint.entries.values(), key=lambda entry: _natural(entry.name))


def _natural(name: str) -> list[Any]:
    """So that 2_x comes before 10_x."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]


def _dtype(entries: list[Entry]) -> str:
    """The coarsest that is stored, or that most tensors were in before they were saved wider."""
    floats = [entry for entry in entries if "float" in entry.dtype and entry.size]
    # The first ones may be rows of a 16-bit table, and whole numbers lie on any grid.
    later = (entry.spans()(0, min(entry.size, SAMPLED)) for entry in floats[len(floats) // 2 :])
    samples = [values for values in later if not np.array_equal(values, values.round())]
    grids = [
        dtype
        for dtype in HALF
        if 2 * sum(np.array_equal(Tensor.of(each, dtype).values(), each) for each in samples)
        > len(samples)
    ]
    return coarsest(*grids, *(each.dtype for each in floats if each.dtype in (*DTYPES, "float64")))
