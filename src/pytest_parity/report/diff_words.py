"""The wording that the terminal and the HTML page of `parity diff` share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

from ..phrases import letter as letter
from ..phrases import listed
from ..verdict.gaps import Gap
from . import gaps
from .words import count, wrap

Json = dict[str, Any]


def pair_name(pair: Json) -> str:
    return f"{letter(pair['a'])} vs {letter(pair['b'])}"


def figure(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.2e}" if value else "0"


def cosine(value: float | None) -> str:
    return "-" if value is None else f"{value:.8f}"


def contents(checkpoint: Json) -> str:
    tensors = count(checkpoint["tensors"], "tensor")
    if checkpoint["key"]:
        tensors += f" under {checkpoint['key']!r}"
    parts = [checkpoint["format"], tensors, count(checkpoint["elements"], "value")]
    if files := [file["name"] for file in checkpoint["files"]]:
        parts.append(f"in {listed(files)}")
    return ", ".join(parts)


def left_out(checkpoint: Json) -> list[str]:
    """What was only noted, or not opened. A note that gives its reason has a line to itself."""
    explained = [note for note in checkpoint["skipped"] if note.endswith(")")]
    names = [note for note in checkpoint["skipped"] if not note.endswith(")")]
    lines = [f"not compared: {text}" for text in [listed(names, 6), *explained] if text]
    if ignored := checkpoint["ignored_files"]:
        lines.append(f"filtered out: {listed(ignored)}")
    return lines


def unread(pair: Json) -> list[tuple[str, str]]:
    """Each name, with where it is and why it was not read."""
    sides: dict[tuple[str, str], list[str]] = {}
    for entry in pair["unread"]:
        sides.setdefault((entry["name"], entry["reason"]), []).append(letter(entry["checkpoint"]))
    return [(name, f"in {' and '.join(where)}: {why}") for (name, why), where in sides.items()]


def beside_the_tensors(pair: Json) -> list[str]:
    constants = pair["constants"]
    lines = []
    if constants["equal"]:
        lines.append(f"{count(constants['equal'], 'constant')} equal")
    for side in "ab":
        if names := constants[f"only_{side}"]:
            what = f"{count(len(names), 'constant')} in the code of {letter(pair[side])} alone"
            lines.append(f"{what}, not compared: {listed(names, 2)}")
    if identical := pair["identical_bytes"]:
        lines.append(f"not read, but equal byte for byte: {listed(identical)}")
    return lines


def settings(pair: Json) -> list[str]:
    a, b = letter(pair["a"]), letter(pair["b"])
    lines = []
    for setting in pair["settings"]:
        values = f"{setting['a']!r:.60} in {a}, {setting['b']!r:.60} in {b}"
        lines.append(f"{setting['file']}  {setting['name']}: {values}")
    return lines


def unjudged(pair: Json) -> list[str]:
    """Its gaps, and the flags that would let them and its differing settings pass."""
    its_gaps = list(map(Gap.from_json, pair["gaps"]))
    names = [setting["accept"] for setting in pair["settings"]]
    flags = gaps.if_intended(names, in_python=False)
    beside = [line for text in gaps.briefly(its_gaps) for line in wrap("  also: ", text, "    ")]
    if beside:
        beside.insert(0, "")
    return [*flags, *gaps.section(its_gaps, in_python=False), *beside]


def verdict(pair: Json) -> str:
    """What decides it comes first."""
    parts = [*_differences(pair), *_asides(pair)]
    if pair["unread"]:
        names = {entry["name"] for entry in pair["unread"]}
        missed = f"{len(names):,} could not be read"
        parts = [*parts, missed] if pair["differs"] else [missed, *parts]
    return f"{_verdict_word(pair)}: {', '.join(parts)}"


def _verdict_word(pair: Json) -> str:
    if pair["same"]:
        return "same"
    return "different" if pair["differs"] else "cannot tell"


def _differences(pair: Json) -> list[str]:
    tensors = pair["tensors"]
    changed = sum(tensor["changed"] for tensor in tensors)
    paired = f"{changed:,} of {count(len(tensors), 'paired tensor')} changed"
    if crossed := _with_status(pair, "crossed"):
        paired += f" ({crossed:,} saved under each other's names)"
    if changed:
        return [paired, *_one_sided(pair), *_differing_settings(pair)]
    return [*_differing_settings(pair), *_one_sided(pair), paired]


def _one_sided(pair: Json) -> Iterator[str]:
    for side in "ab":
        if entries := pair[f"only_{side}"]:
            yield f"{len(entries):,} only in {letter(pair[side])}"


def _differing_settings(pair: Json) -> Iterator[str]:
    if number := len(pair["settings"]):
        verb = "differs" if number == 1 else "differ"
        yield f"{count(number, 'setting')} {verb}"


def _asides(pair: Json) -> Iterator[str]:
    """How the tensors were paired, and what was let pass."""
    if close := _with_status(pair, "close"):
        yield f"{close:,} within the threshold or a rounding"
    ways: Counter[str] = Counter()
    for tensor in pair["tensors"]:
        ways.update(tensor["how"])
    for how, number in ways.items():
        yield f"{number:,} {how}"
    if by_value := sum(tensor["interchangeable"] for tensor in pair["tensors"]):
        yield f"{by_value:,} paired by value alone, so an exchange would not show"
    if pair["ignored"]:
        yield f"{pair['ignored']:,} filtered out"


def _with_status(pair: Json, status: str) -> int:
    return sum(tensor["status"] == status for tensor in pair["tensors"])


def is_mismatched(tensor: Json) -> bool:
    """Whether it differs in place, layout or dtype, which its figures do not show."""
    return tensor["status"] in ("crossed", "transposed", "reshaped", "shape", "dtype")


def has_moved(tensor: Json) -> bool:
    """Whether it differs in its values."""
    return tensor["changed"] and not is_mismatched(tensor)


def remark(tensor: Json) -> str:
    """What the figures do not say about a tensor."""
    parts = []
    if tensor["non_finite"]:
        parts.append(f"{tensor['non_finite']:,} NaN or infinite, left out of the figures")
    if tensor["status"] == "shape":
        parts.append("shape {} -> {}".format(*map(tuple, tensor["shapes"])))
    if tensor["status"] == "crossed":
        parts.append(f"saved under another weight's name, {tensor['b']}")
    if tensor["status"] == "reshaped" and _is_reordered(*tensor["shapes"]):
        parts.append("{} -> {} without moving its values".format(*map(tuple, tensor["shapes"])))
    if len(set(tensor["dtypes"])) > 1:
        parts.append(" -> ".join(tensor["dtypes"]))
    if tensor["how"] and tensor["status"] != "crossed":
        how = ", ".join(tensor["how"])
        parts.append(how if tensor["a"] == tensor["b"] else f"{how}: {tensor['b']}")
    return "; ".join(parts)


def _is_reordered(a: list[int], b: list[int]) -> bool:
    return a != b and sorted(a) == sorted(b)


def unpaired(entry: Json) -> str:
    return f"{entry['dtype']} {tuple(entry['shape'])}"
