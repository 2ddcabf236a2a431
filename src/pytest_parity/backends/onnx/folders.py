"""Which of the graphs in a folder make up its model, by the names that optimum gives them."""

from __future__ import annotations

import os
import posixpath
import re
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Sequence

from ...errors import UsageError, suggest
from ...phrases import listed

if TYPE_CHECKING:
    from ...formats.folders import Folder

WHOLE, ENCODER = "model", "encoder_model"
PROMPT, STEP, MERGED = "decoder_model", "decoder_with_past_model", "decoder_model_merged"
_PARTS = (MERGED, STEP, PROMPT, ENCODER, WHOLE)
# The same graph in fewer bits or optimised, as optimum, transformers.js and sentence-transformers
# mark it. Any other ending may be another graph, as in model_head.onnx.
_VARIANT = re.compile(
    r"(.+?)[_.-]((?:quant(?:ized)?|opt(?:imized)?|b?fp?\d+|q?u?int\d|q\d(?:f16)?|bnb4|O\d)"
    r"(?:[_.-]\w+)?)"
)
_SUBFOLDER = "onnx"
# With one of these beside it, a graph is only a copy of another library's model.
_OF_ANOTHER_LIBRARY = re.compile(r"[^/]*(\.safetensors|pytorch_model[^/]*\.bin|\.gguf|\.keras)")


class Layout(NamedTuple):
    """Paths within a folder."""

    parts: dict[str, str]  # by the part of the model that each is
    variants: list[str]  # of those, which were not chosen
    unknown: list[str]  # other graphs


def claim(folder: Folder) -> str | None:
    """A folder whose only model is in graphs. Where that is one file, the report names the file."""
    graphs = graphs_in(folder.paths)
    if not graphs or any(map(_OF_ANOTHER_LIBRARY.fullmatch, folder.paths)):
        return None
    # A merged decoder shows its branches only as a folder's model.
    is_one_file = len(graphs) == 1 and MERGED not in graphs[0]
    if is_one_file and folder.on_disk and folder.is_listed:
        return os.path.join(folder.label, graphs[0])
    return folder.label


def graphs_in(paths: Sequence[str]) -> list[str]:
    """Those at the top come first."""
    graphs = [path for path in paths if path.lower().endswith(".onnx")]
    near = [path for path in graphs if posixpath.dirname(path) in ("", _SUBFOLDER)]
    return sorted(near, key=lambda path: ("/" in path, path))


def graphs_on_disk(root: Path) -> list[str]:
    files = (*root.glob("*"), *root.glob(f"{_SUBFOLDER}/*"))
    return graphs_in([file.relative_to(root).as_posix() for file in files])


def layout_of(spec: str, paths: Sequence[str], variant: str) -> Layout:
    """`variant` is an ending such as "quantized". A part that has no such file is taken plain."""
    by_stem = _by_stem_and_variant(graphs_in(paths))
    if not by_stem:
        raise UsageError(f"{spec} holds no .onnx file, nor does {_SUBFOLDER}/ in it; name the file")
    if variant:
        _require_variant(spec, variant, by_stem)
    stems = _stems_by_part(spec, list(by_stem))
    parts = {part: _chosen(spec, by_stem[stem], variant) for part, stem in stems.items()}
    variants = [path for stem in stems.values() for path in by_stem[stem].values()]
    unknown = [path for path in graphs_in(paths) if path not in variants]
    return Layout(parts, [path for path in variants if path not in parts.values()], unknown)


def _require_variant(spec: str, variant: str, by_stem: dict[str, dict[str, str]]) -> None:
    offered = sorted({ending for files in by_stem.values() for ending in files if ending})
    if variant not in offered:
        remedy = suggest(variant, offered) if offered else "leave the option out"
        raise UsageError(f"{spec} has no variant {variant!r}; {remedy}")


def _by_stem_and_variant(graphs: list[str]) -> dict[str, dict[str, str]]:
    """The plain file has the empty variant."""
    by_stem: dict[str, dict[str, str]] = {}
    for path in graphs:
        name = posixpath.splitext(posixpath.basename(path))[0]
        marked = _VARIANT.fullmatch(name)
        stem, ending = marked.groups() if marked else (name, "")
        by_stem.setdefault(stem, {}).setdefault(ending, path)
    return by_stem


def _stems_by_part(spec: str, stems: list[str]) -> dict[str, str]:
    parts = {stem: stem for stem in _PARTS if stem in stems}
    if PROMPT in parts or MERGED in parts:
        return parts
    if WHOLE in parts:
        return {WHOLE: WHOLE}
    if len(stems) == 1:
        return {WHOLE: stems[0]}
    raise UsageError(
        f"{spec} holds the graphs {listed(stems)}, and none is named {WHOLE}, {PROMPT} or "
        f"{MERGED}, so it is not known how they are run; name one file"
    )


def _chosen(spec: str, files: dict[str, str], variant: str) -> str:
    for ending in (variant, ""):
        if ending in files:
            return files[ending]
    if len(files) == 1:
        return next(iter(files.values()))
    raise UsageError(
        f"{spec} has {listed(list(files.values()))}, and no plain graph; choose one with the "
        f"option variant={next(iter(files))}"
    )
