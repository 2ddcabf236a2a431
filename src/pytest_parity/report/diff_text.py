"""`parity diff` on the terminal: for each pair, what differs, and then how the rest was matched."""

from __future__ import annotations

import re
from collections import Counter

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


def diff_text(result: Json, *, everything: bool = False) -> str:
    lines = []
    for index, checkpoint in enumerate(result["checkpoints"]):
        lines += [f"{say.letter(index)}  {checkpoint['source']}", f"   {say.contents(checkpoint)}"]
        lines += [f"   {line}" for line in say.left_out(checkpoint)]
    for pair in result["pairs"]:
        lines += ["", f"{say.pair_name(pair)}  {say.verdict(pair)}"]
        for heading, body in _sections(pair, result["checkpoints"], everything):
            if body:
                shown = body if everything or len(body) <= _ROWS + 1 else body[:_ROWS]
                more = [f"... and {len(body) - len(shown):,} more (--all)"] * (shown != body)
                lines += ["", f"  {heading}", *(f"  {line}" for line in shown + more)]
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


def _changed(pair: Json, everything: bool) -> tuple[str, list[str]]:
    moved = list(filter(say.has_moved, pair["tensors"]))
    if len(moved) <= _FEW and not everything:
        moved.sort(key=lambda tensor: (not tensor["non_finite"], -(tensor["relative_l1"] or 0)))
        rows = [_row(t, t["a"] + "  (non-finite)" * bool(t["non_finite"])) for t in moved]
        return _cells(_HEADINGS, "tensor, most changed first"), rows
    by_layer: dict[str, list[Json]] = {}
    for tensor in pair["tensors"]:
        by_layer.setdefault(tensor["layer"], []).append(tensor)
    rows = []
    for layer in pair["layers"]:
        if everything or any(map(say.has_moved, by_layer[layer["name"]])):
            rows.append(_row(layer, layer["name"] + "  (non-finite)" * bool(layer["non_finite"])))
        if everything:
            rows += [_row(tensor, f"  {tensor['a']}") for tensor in by_layer[layer["name"]]]
    return _cells(_HEADINGS, "layer, most changed first"), rows


def _alone(entries: list[Json], checkpoint: Json, *, fold: bool) -> list[str]:
    """Folded, a file that has no counterpart stands for all its tensors."""
    counts = Counter(entry["file"] for entry in entries)
    files = [f for f in checkpoint["files"] if fold and counts[f["name"]] == f["tensors"] > 0]
    folded = {file["name"] for file in files}
    return [
        *(
            f"  {file['name']}  the whole file, {count(file['tensors'], 'tensor')}"
            for file in files
        ),
        *(f"  {e['name']}  {say.unpaired(e)}" for e in entries if e["file"] not in folded),
    ]


def _sections(pair: Json, checkpoints: list[Json], everything: bool) -> list[tuple[str, list[str]]]:
    heading, rows = _changed(pair, everything)
    mismatched = [t for t in pair["tensors"] if say.is_mismatched(t)]
    mismatched.sort(key=lambda tensor: tensor["status"] == "dtype")  # a cast may touch them all
    rest = [t for t in pair["tensors"] if say.remark(t) and not say.is_mismatched(t)]
    plain = [t for t in rest if _is_only_renamed(t)]
    remarked = [t for t in rest if not _is_only_renamed(t)]
    remarked.sort(key=lambda tensor: not tensor["non_finite"])
    still = [block["name"] for block in pair["blocks"] if not block["changed"]]
    return [
        ("settings", [f"  {line}" for line in say.settings(pair)]),
        ("could not be read", [f"  {name}  {why}" for name, why in say.unread(pair)]),
        *(
            (
                f"only in {say.letter(pair[side])}",
                _alone(pair[f"only_{side}"], checkpoints[pair[side]], fold=not everything),
            )
            for side in "ab"
        ),
        ("mismatched", _notes(mismatched, fold=False)),
        (heading, rows),
        ("unchanged", [f"  {name}" for name in _runs(still)] if rows and not everything else []),
        ("notes", _notes(remarked, fold=not everything)),
        ("renamed", [f"  {a} -> {b}" for a, b in _renamings(plain, fold=not everything)]),
        ("beside the tensors", [f"  {line}" for line in say.beside_the_tensors(pair)]),
    ]


def _notes(tensors: list[Json], *, fold: bool) -> list[str]:
    """Folded, a note that several layers share stands once."""
    alike: dict[str, list[Json]] = {}
    for tensor in tensors:
        a, b = tensor["a"], tensor["b"]
        if fold and not tensor["non_finite"]:
            a, b = _unnumbered(a, b)
        alike.setdefault(_note({**tensor, "a": a, "b": b}), []).append(tensor)
    return [line if len(each) > 1 else _note(each[0]) for line, each in alike.items()]


def _note(tensor: Json) -> str:
    return f"  {tensor['a']}  {say.remark(tensor)}"


def _unnumbered(a: str, b: str) -> tuple[str, str]:
    """With N for the first index that both names have."""
    left, right = _INDEX.findall(a), _INDEX.findall(b)
    index = next((each for each in left if each in right), None)
    if index is None:
        return a, b
    shared = re.compile(_INDEX.pattern.replace(r"\d+", index))
    return shared.sub("N", a, count=1), shared.sub("N", b, count=1)


def _is_only_renamed(tensor: Json) -> bool:
    return say.remark(tensor) == f"renamed: {tensor['b']}"


def _renamings(tensors: list[Json], *, fold: bool) -> list[tuple[str, str]]:
    """Folded, a renaming stands once for its layer, with N for an index."""
    found: dict[tuple[str, str], None] = {}
    for tensor in tensors:
        a, b = tensor["a"].split("."), tensor["b"].split(".")
        if fold and min(len(a), len(b)) > 1 and a[-1] == b[-1]:
            a, b = a[:-1], b[:-1]
        names = ".".join(a), ".".join(b)
        found[_unnumbered(*names) if fold else names] = None
    return list(found)


def _row(figures: Json, name: str) -> str:
    sizes = (say.figure(figures[key]) for key in ("relative_l1", "sum_abs", "max_abs"))
    return _cells((*sizes, say.cosine(figures["cosine"])), name)


def _cells(cells: tuple[str, ...], name: str) -> str:
    # The name comes last, so that a long one does not push the figures off the screen.
    return "".join(f"{cell:<12}" for cell in cells) + name


def _runs(names: list[str]) -> list[str]:
    """Folds layers.0, layers.1, layers.2 into layers.0-2."""
    runs: list[tuple[str, str, str]] = []
    for name in names:
        stem = name.rstrip("0123456789")
        number = name[len(stem) :]
        if runs and number and runs[-1][::2] == (stem, str(int(number[:9]) - 1)):
            runs[-1] = (stem, runs[-1][1], number)
        else:
            runs.append((stem, number, number))
    return [stem + first + f"-{last}" * (last != first) for stem, first, last in runs]
