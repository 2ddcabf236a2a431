"""`parity diff` on the terminal: for each pair, what differs, and then how the rest was matched."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ..verdict.gaps import Gap
from . import diff_words as say
from .diff_words import Json
from .gaps import doubt
from .words import count, printable, wrap

# Enough to see a pattern, and a three-way diff still fits a few screens.
_ROWS = 15
# Up to so many changed tensors are named, and more are summed up by layer.
_FEW = 10
_HEADINGS = ("rel. L1", "sum |diff|", "max |diff|", "cosine")
_INDEX = re.compile(r"(?<![^._/])\d+(?![^./])")  # as in layers.3 and block_3, but not fc1


class _Section(NamedTuple):
    heading: str
    lines: list[str]


def diff_text(result: Json, *, everything: bool = False) -> str:
    lines = []
    for index, checkpoint in enumerate(result["checkpoints"]):
        lines += [f"{say.letter(index)}  {checkpoint['source']}", f"   {say.contents(checkpoint)}"]
        lines += [f"   {line}" for line in say.left_out(checkpoint)]
    for pair in result["pairs"]:
        lines += ["", f"{say.pair_name(pair)}  {say.verdict(pair)}"]
        for section in _sections(pair, result["checkpoints"], fold=not everything):
            lines += _shown(section, fold=not everything)
        lines += say.unjudged(pair)
    if result["verdict"] == "unsure":
        lines += ["", *wrap("UNSURE: ", doubt(_gaps(result)), "  ")]
    # Names come from files, and must not move the cursor or fail to encode.
    return "\n".join(line if line.isprintable() else ascii(line)[1:-1] for line in lines)


def cannot_tell(result: Json) -> str:
    """One line, for whoever sees only the errors of a command that exits 2."""
    first = next(gap for gap in _gaps(result) if gap.state == "open")
    return printable(f"cannot tell whether they are the same: {first.message}; {first.remedy}")


def _gaps(result: Json) -> list[Gap]:
    return [Gap.from_json(gap) for pair in result["pairs"] for gap in pair["gaps"]]


def _shown(section: _Section, *, fold: bool) -> list[str]:
    heading, lines = section
    if not lines:
        return []
    if fold and len(lines) > _ROWS + 1:  # to fold a single line would save nothing
        lines = [*lines[:_ROWS], f"... and {len(lines) - _ROWS:,} more (--all)"]
    return ["", f"  {heading}", *_indented(lines)]


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _listing(heading: str, items: Iterable[str]) -> _Section:
    return _Section(heading, _indented(items))


def _sections(pair: Json, checkpoints: list[Json], *, fold: bool) -> Iterator[_Section]:
    yield _listing("settings", say.settings(pair))
    yield _listing("could not be read", (f"{name}  {why}" for name, why in say.unread(pair)))
    for side in "ab":
        alone = _alone(pair[f"only_{side}"], checkpoints[pair[side]], fold=fold)
        yield _listing(f"only in {say.letter(pair[side])}", alone)
    yield _mismatched(pair)
    changed = _changed(pair, fold=fold)
    yield changed
    if changed.lines and fold:
        unchanged = [block["name"] for block in pair["blocks"] if not block["changed"]]
        yield _listing("unchanged", _ranges(unchanged))
    yield from _remarked(pair, fold=fold)
    yield _listing("beside the tensors", say.beside_the_tensors(pair))


def _alone(entries: list[Json], checkpoint: Json, *, fold: bool) -> Iterator[str]:
    """Folded, a file that has no counterpart stands for all its tensors."""
    whole_files = _whole_files(entries, checkpoint) if fold else {}
    for name, tensors in whole_files.items():
        yield f"{name}  the whole file, {count(tensors, 'tensor')}"
    for entry in entries:
        if entry["file"] not in whole_files:
            yield f"{entry['name']}  {say.unpaired(entry)}"


def _whole_files(entries: list[Json], checkpoint: Json) -> dict[str, int]:
    """Those whose tensors are all among the entries, with how many they have."""
    counts = Counter(entry["file"] for entry in entries)
    sizes = {file["name"]: file["tensors"] for file in checkpoint["files"]}
    return {name: size for name, size in sizes.items() if size and counts[name] == size}


def _mismatched(pair: Json) -> _Section:
    tensors = list(filter(say.is_mismatched, pair["tensors"]))
    tensors.sort(key=lambda tensor: tensor["status"] == "dtype")  # a cast may touch them all
    return _listing("mismatched", _notes(tensors, fold=False))


def _changed(pair: Json, *, fold: bool) -> _Section:
    moved = list(filter(say.has_moved, pair["tensors"]))
    if len(moved) > _FEW or not fold:
        heading = _cells(_HEADINGS, "layer, most changed first")
        return _Section(heading, list(_layer_rows(pair, fold=fold)))
    moved.sort(key=lambda tensor: (not tensor["non_finite"], -(tensor["relative_l1"] or 0)))
    rows = [_flagged_row(tensor, tensor["a"]) for tensor in moved]
    return _Section(_cells(_HEADINGS, "tensor, most changed first"), rows)


def _layer_rows(pair: Json, *, fold: bool) -> Iterator[str]:
    """Folded, the layers that changed. Otherwise every layer, with its tensors under it."""
    by_layer: dict[str, list[Json]] = {}
    for tensor in pair["tensors"]:
        by_layer.setdefault(tensor["layer"], []).append(tensor)
    for layer in pair["layers"]:
        tensors = by_layer[layer["name"]]
        if not fold:
            yield _flagged_row(layer, layer["name"])
            yield from (_row(tensor, f"  {tensor['a']}") for tensor in tensors)
        elif any(map(say.has_moved, tensors)):
            yield _flagged_row(layer, layer["name"])


def _remarked(pair: Json, *, fold: bool) -> Iterator[_Section]:
    """What there is to say of the tensors that are not mismatched."""
    noted, renamed = [], []
    for tensor in pair["tensors"]:
        remark = say.remark(tensor)
        if not remark or say.is_mismatched(tensor):
            continue
        if remark == f"renamed: {tensor['b']}":
            renamed.append(tensor)
        else:
            noted.append(tensor)
    noted.sort(key=lambda tensor: not tensor["non_finite"])
    yield _listing("notes", _notes(noted, fold=fold))
    yield _listing("renamed", dict.fromkeys(_renaming(tensor, fold=fold) for tensor in renamed))


def _notes(tensors: list[Json], *, fold: bool) -> list[str]:
    """Folded, a note that several layers share stands once."""
    alike: dict[str, list[Json]] = {}
    for tensor in tensors:
        a, b = tensor["a"], tensor["b"]
        if fold and not tensor["non_finite"]:
            a, b = _unnumbered(a, b)
        alike.setdefault(_note({**tensor, "a": a, "b": b}), []).append(tensor)
    return [line if len(group) > 1 else _note(group[0]) for line, group in alike.items()]


def _note(tensor: Json) -> str:
    return f"{tensor['a']}  {say.remark(tensor)}"


def _unnumbered(a: str, b: str) -> tuple[str, str]:
    """With N for the first index that both names have."""
    left, right = _INDEX.findall(a), _INDEX.findall(b)
    index = next((number for number in left if number in right), None)
    if index is None:
        return a, b
    shared = re.compile(_INDEX.pattern.replace(r"\d+", index))
    return shared.sub("N", a, count=1), shared.sub("N", b, count=1)


def _renaming(tensor: Json, *, fold: bool) -> str:
    """Folded, it stands for its whole layer, with N for an index."""
    a, b = tensor["a"], tensor["b"]
    if fold:
        a, b = _unnumbered(*_without_shared_leaf(a, b))
    return f"{a} -> {b}"


def _without_shared_leaf(a: str, b: str) -> tuple[str, str]:
    if "." not in a or "." not in b:
        return a, b
    a_layer, a_leaf = a.rsplit(".", 1)
    b_layer, b_leaf = b.rsplit(".", 1)
    return (a_layer, b_layer) if a_leaf == b_leaf else (a, b)


def _flagged_row(figures: Json, name: str) -> str:
    return _row(figures, f"{name}  (non-finite)" if figures["non_finite"] else name)


def _row(figures: Json, name: str) -> str:
    sizes = (say.figure(figures[key]) for key in ("relative_l1", "sum_abs", "max_abs"))
    return _cells((*sizes, say.cosine(figures["cosine"])), name)


def _cells(cells: tuple[str, ...], name: str) -> str:
    # The name comes last, so that a long one does not push the figures off the screen.
    return "".join(f"{cell:<12}" for cell in cells) + name


@dataclass
class _NameRange:
    stem: str
    first: str  # the digits that end the first name, if any do
    last: str

    def is_continued_by(self, stem: str, number: str) -> bool:
        # A name comes from a file, and Python refuses to convert thousands of digits.
        return bool(number) and stem == self.stem and self.last == str(int(number[:9]) - 1)

    def __str__(self) -> str:
        start = self.stem + self.first
        return start if self.last == self.first else f"{start}-{self.last}"


def _ranges(names: list[str]) -> list[str]:
    """Folds layers.0, layers.1, layers.2 into layers.0-2."""
    ranges: list[_NameRange] = []
    for name in names:
        stem = name.rstrip("0123456789")
        number = name[len(stem) :]
        if ranges and ranges[-1].is_continued_by(stem, number):
            ranges[-1].last = number
        else:
            ranges.append(_NameRange(stem, number, number))
    return list(map(str, ranges))
