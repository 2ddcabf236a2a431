"""What every converter does. All below the imports is copied into each, so it needs only numpy."""

from __future__ import annotations

import glob
import itertools
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

# safetensors' own reader and writer for numpy have no bfloat16, and hold every tensor at once.
CODES = {"float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16", "bool": "BOOL"}
CODES |= {
    f"{kind}{bits}": f"{kind[0].upper()}{bits}"
    for kind in ("int", "uint")
    for bits in (8, 16, 32, 64)
}


class Member(NamedTuple):
    """One slice of a weight that is stacked on its first axis."""

    name: str
    at: str


class Stack(NamedTuple):
    """Weights to stack on a new first axis: `name` with each of `numbers` for `{n}`, or a list."""

    name: str | list[str]
    numbers: Iterable[int] = ()


def rule(
    target: str, sources: list[Any], function: Any = None, dtype: str = "", **numbers: Any
) -> Iterator[tuple[str, list[Any], Any, str]]:
    """The same for each of the `numbers`, which stand in the names as `{i}` and the like."""
    for values in itertools.product(*numbers.values()):
        given = dict(zip(numbers, values))
        yield target.format(**given), [filled(each, given) for each in sources], function, dtype


def filled(source: Any, given: dict[str, Any]) -> Any:
    if isinstance(source, Member):
        return Member(source.name.format(**given), source.at.format(**given))
    if isinstance(source, Stack) and source.numbers:
        return [str(source.name).format(**given, n=n) for n in source.numbers]
    if isinstance(source, Stack):
        return [name.format(**given) for name in source.name]
    return source.format(**given)


def names_in(source: Any) -> list[str]:
    return (
        [source.name]
        if isinstance(source, Member)
        else source
        if isinstance(source, list)
        else [source]
    )


def load(source: Any, tensors: dict[str, Callable[[], Any]]) -> Any:
    if isinstance(source, Member):
        return tensors[source.name]()[int(source.at)]
    return (
        np.stack([tensors[n]() for n in source]) if isinstance(source, list) else tensors[source]()
    )


def read_safetensors(path: str) -> dict[str, Callable[[], Any]]:
    """A file, or a folder of shards."""
    dtypes = {code: name for name, code in CODES.items()}

    def values(file: str, start: int, about: dict[str, Any]) -> Any:
        first, last = about["data_offsets"]
        data = np.fromfile(file, np.uint8, last - first, offset=start + first)
        if about["dtype"] == "BF16":
            return (data.view("<u2").astype("<u4") << 16).view("<f4").reshape(about["shape"])
        return data.view(dtypes[about["dtype"]]).reshape(about["shape"])

    found: dict[str, Callable[[], Any]] = {}
    for file in glob.glob(os.path.join(glob.escape(path), "*.safetensors")) or [path]:
        with open(file, "rb") as stream:
            size = int.from_bytes(stream.read(8), "little")
            header = json.loads(stream.read(size))
        header.pop("__metadata__", None)
        found |= {name: partial(values, file, 8 + size, about) for name, about in header.items()}
    return found


def write_safetensors(path: str, tensors: Iterable[tuple[str, Any, str]]) -> None:
    """One tensor at a time. The file appears only when it is whole."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    folder = os.path.dirname(os.path.abspath(path))
    with tempfile.TemporaryDirectory(dir=folder) as scratch, open(f"{scratch}/data", "w+b") as data:
        for name, values, dtype in tensors:
            start = data.tell()
            data.write(stored(np.asarray(values), dtype).tobytes())
            about = {"dtype": CODES[dtype], "shape": np.shape(values)}
            header[name] = about | {"data_offsets": [start, data.tell()]}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with open(f"{scratch}/whole", "wb") as whole:
            whole.write(len(text).to_bytes(8, "little") + text)
            data.seek(0)
            shutil.copyfileobj(data, whole)
        os.replace(f"{scratch}/whole", path)


def stored(values: Any, dtype: str) -> Any:
    if dtype != "bfloat16":
        return values.astype(dtype)
    bits = values.astype(np.float32).reshape(-1).view(np.uint32)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16)  # to the nearest even


def convert(
    tensors: dict[str, Callable[[], Any]],
    rules: list[tuple[str, list[Any], Any, str]],
    unused: set[str],
    tied: list[list[str]],
    dtype: str,
) -> Iterator[tuple[str, Any, str]]:
    for names in tied:  # a file may hold only one of them
        for present in [name for name in names if name in tensors][:1]:
            tensors = {**dict.fromkeys(names, tensors[present]), **tensors}
    needed = {name for _, sources, _, _ in rules for each in sources for name in names_in(each)}
    if missing := sorted(needed - tensors.keys()):
        raise SystemExit(f"the source lacks {len(missing)} tensors, such as {missing[:5]}")
    if extra := sorted(tensors.keys() - needed - unused - {n for names in tied for n in names}):
        raise SystemExit(f"{len(extra)} tensors of the source are left over, such as {extra[:5]}")
    for target, sources, function, own in rules:
        given = [load(each, tensors) for each in sources]
        yield target, function(*given) if function else given[0], own or dtype
