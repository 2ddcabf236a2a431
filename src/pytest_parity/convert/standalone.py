"""What every converter does. All below the imports is copied into each, so it needs only numpy."""

from __future__ import annotations

import itertools
import json
import os
import shutil
import sys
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
# In the order in which transformers and diffusers look for them.
CHECKPOINTS = (
    "model.safetensors",
    "diffusion_pytorch_model.safetensors",
    "pytorch_model.bin",
    "diffusion_pytorch_model.bin",
)
MAKER = "parity convert"  # in a file's metadata, so that only such a file is replaced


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
        yield target.format(**given), [filled(source, given) for source in sources], function, dtype


def filled(source: Any, given: dict[str, Any]) -> Any:
    if isinstance(source, Member):
        return Member(source.name.format(**given), source.at.format(**given))
    if isinstance(source, Stack) and source.numbers:
        return [str(source.name).format(**given, n=n) for n in source.numbers]
    if isinstance(source, Stack):
        return [name.format(**given) for name in source.name]
    return source.format(**given)


def names_in(source: Any) -> list[str]:
    if isinstance(source, Member):
        return [source.name]
    return source if isinstance(source, list) else [source]


def load(source: Any, tensors: dict[str, Callable[[], Any]]) -> Any:
    if isinstance(source, Member):
        return tensors[source.name]()[int(source.at)]
    if isinstance(source, list):
        return np.stack([tensors[name]() for name in source])
    return tensors[source]()


def checkpoint_files(path: str, subfolder: str, variant: str) -> list[str]:
    """Of a folder, those that its library would load, and none of the others beside them."""
    if not os.path.exists(path):
        sys.exit(f"there is no {path}; check the path")
    if not os.path.isdir(path):
        return [path]
    if os.path.isdir(os.path.join(path, subfolder)):
        path = os.path.join(path, subfolder)
    known = library_files(path, f".{variant}" if variant else "")
    if known is not None:
        return known
    others = [name for name in os.listdir(path) if name.endswith(".safetensors")]
    if len(others) != 1 or variant:
        sys.exit(f"{path} has no checkpoint that a library would load; name its file")
    return [os.path.join(path, others[0])]


def library_files(folder: str, infix: str) -> list[str] | None:
    """The first of the usual checkpoints that is there, or its shards."""
    for stem, suffix in map(os.path.splitext, CHECKPOINTS):
        whole = os.path.join(folder, f"{stem}{infix}{suffix}")
        index = os.path.join(folder, f"{stem}{suffix}.index{infix}.json")
        if os.path.isfile(whole):
            return [whole]
        if os.path.isfile(index):
            with open(index, "rb") as stream:
                shards = set(json.load(stream)["weight_map"].values())
            return [os.path.join(folder, os.path.basename(shard)) for shard in sorted(shards)]
    return None


def require_free(out: str, sources: list[str], force: bool) -> None:
    """Nothing replaces the source, and only --force replaces weights that something else wrote."""
    folder = os.path.realpath(os.path.dirname(os.path.abspath(out)))
    beside_source = any(os.path.realpath(os.path.dirname(file)) == folder for file in sources)
    is_source = os.path.realpath(out) in map(os.path.realpath, sources)
    has_a_config = os.path.exists(os.path.join(folder, "config.json"))
    # A library would load this file in the place of the source's shards, or of its .bin file.
    if is_source or (beside_source and has_a_config and os.path.basename(out) in CHECKPOINTS):
        sys.exit(f"{out} would take the place of the source; name another folder")
    is_foreign = (
        os.path.exists(out) and header_of(out)[1].get("__metadata__", {}).get("made_by") != MAKER
    )
    if (is_foreign or os.path.exists(f"{out}.index.json")) and not force:
        sys.exit(f"{out} is there already; name another place, or give --force")


def header_of(path: str) -> tuple[int, dict[str, Any]]:
    """Where the values of a safetensors file start, and its header. Empty if it is no such file."""
    with open(path, "rb") as stream:
        size = int.from_bytes(stream.read(8), "little")
        try:
            return 8 + size, dict(json.loads(stream.read(min(size, os.path.getsize(path)))))
        except (ValueError, TypeError):
            return 0, {}


def read_safetensors(path: str) -> dict[str, Callable[[], Any]]:
    dtypes = {code: name for name, code in CODES.items()}

    def values(start: int, about: dict[str, Any]) -> Any:
        first, last = about["data_offsets"]
        data = np.fromfile(path, np.uint8, last - first, offset=start + first)
        if about["dtype"] == "BF16":
            return (data.view("<u2").astype("<u4") << 16).view("<f4").reshape(about["shape"])
        return data.view(dtypes[about["dtype"]]).reshape(about["shape"])

    start, header = header_of(path)
    if not header:
        sys.exit(f"{path} is no safetensors file, or is cut short")
    header.pop("__metadata__", None)
    return {name: partial(values, start, about) for name, about in header.items()}


def write_safetensors(path: str, tensors: Iterable[tuple[str, Any, str]]) -> None:
    """One tensor at a time. The file appears only when it is whole."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt", "made_by": MAKER}}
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
    tensors = with_ties(tensors, tied)
    needed = set()
    for _, sources, _, _ in rules:
        for source in sources:
            needed.update(names_in(source))
    missing = sorted(needed - tensors.keys())
    if missing:
        raise SystemExit(f"the source lacks {len(missing)} tensors, such as {missing[:5]}")
    extra = sorted(set(tensors).difference(needed, unused, *tied))
    if extra:
        raise SystemExit(f"{len(extra)} tensors of the source are left over, such as {extra[:5]}")
    for target, sources, function, own_dtype in rules:
        given = [load(source, tensors) for source in sources]
        yield target, function(*given) if function else given[0], own_dtype or dtype


def with_ties(
    tensors: dict[str, Callable[[], Any]], tied: list[list[str]]
) -> dict[str, Callable[[], Any]]:
    """A file may hold a tied tensor under only one of its names."""
    for names in tied:
        present = [name for name in names if name in tensors]
        if present:
            tensors = {**dict.fromkeys(names, tensors[present[0]]), **tensors}
    return tensors
