"""A folder of tensors as a model that shows each in turn, and returns the last."""

from __future__ import annotations

import re
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Iterator, NamedTuple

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


class DumpedTensor(NamedTuple):
    file: Path
    entry: Entry


class Dump:
    def __init__(self, path: str, tensors: dict[str, DumpedTensor], dtype: str) -> None:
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
        last = list(self.tensors.values())[-1]
        return last.entry.values()


def is_model(value: Any) -> bool:
    return isinstance(value, Dump)


def precision(dump: Dump) -> str:
    return dump.dtype


def layers(dump: Dump) -> list[Layer]:
    inner = [
        Layer(name, "tensor", "other", source=str(tensor.file))
        for name, tensor in dump.tensors.items()
    ]
    return [Layer("", "Dump", "other"), *inner]


@contextmanager
def intercept(dump: Dump, hook: Hook) -> Iterator[None]:
    dump.hook = hook
    try:
        yield
    finally:
        dump.hook = None


def load(target: str, options: dict[str, Any], warnings: list[str]) -> Dump:
    spec = f"trace:{target}"
    check_options(spec, options, ["dtype"])
    require_file(spec, target)
    if "dtype" in options and options["dtype"] not in DTYPES:
        raise UsageError(f"{spec}: dtype={options['dtype']!r} is not one of {', '.join(DTYPES)}")
    files, unread = _files_in(Path(target))
    tensors = _tensors_in(spec, files)
    if not tensors:
        only = f", only {listed(unread)}" if unread else ""
        raise UsageError(
            f"{spec} holds no tensor{only}; save each one there as a .npy or .safetensors file, "
            "under names that sort in the order of the run"
        )
    if unread:
        warnings.append(f"{spec} reads only .npy and .safetensors files, not {listed(unread)}")
    dtype = options.get("dtype") or _dtype([tensor.entry for tensor in tensors.values()])
    return Dump(target, tensors, dtype)


def _files_in(target: Path) -> tuple[list[Path], list[str]]:
    """The files of tensors, in the order of the run, and the names of any others."""
    with reading(target):
        if target.is_dir():
            paths = [path for path in target.iterdir() if not path.name.startswith(".")]
        else:
            paths = [target]
    files = [path for path in paths if path.suffix.lower() in SUFFIXES]
    others = [path.name for path in paths if path.suffix.lower() not in SUFFIXES]
    return sorted(files, key=lambda file: _natural(file.stem)), sorted(others)


def _tensors_in(spec: str, files: list[Path]) -> dict[str, DumpedTensor]:
    """Each under the shortest name that tells it apart: its file's, its own, or both."""
    tensors: dict[str, DumpedTensor] = {}
    for file in files:
        entries = _read(file)
        for entry in entries:
            if len(entries) == 1:
                name = file.stem
            elif len(files) == 1:
                name = entry.name
            else:
                name = f"{file.stem}/{entry.name}"
            if name in tensors:
                raise UsageError(f"{spec} has two tensors named {name!r}; remove or rename one")
            tensors[name] = DumpedTensor(file, entry)
    return tensors


def _read(file: Path) -> list[Entry]:
    with reading(file), ExitStack() as resources:
        checkpoint = read_file(file, None, resources)
        if checkpoint.unread:
            raise Damaged(checkpoint.unread[0].why)
        if checkpoint.constants:
            raise Damaged("it holds text, not numbers")
    return sorted(checkpoint.entries.values(), key=lambda entry: _natural(entry.name))


def _natural(name: str) -> list[Any]:
    """So that 2_x comes before 10_x."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


def _dtype(entries: list[Entry]) -> str:
    """The coarsest that is stored, or that most tensors were in before they were saved wider."""
    floats = [entry for entry in entries if "float" in entry.dtype and entry.size]
    # The first ones may be rows of a 16-bit table, and whole numbers lie on any grid.
    later = (entry.spans()(0, min(entry.size, SAMPLED)) for entry in floats[len(floats) // 2 :])
    samples = [values for values in later if not np.array_equal(values, values.round())]
    computed_in = [dtype for dtype in HALF if _most_fit(samples, dtype)]
    stored_in = [entry.dtype for entry in floats if entry.dtype in (*DTYPES, "float64")]
    return coarsest(*computed_in, *stored_in)


def _most_fit(samples: list[Array], dtype: str) -> bool:
    fitting = sum(np.array_equal(Tensor.of(values, dtype).values(), values) for values in samples)
    return 2 * fitting > len(samples)
