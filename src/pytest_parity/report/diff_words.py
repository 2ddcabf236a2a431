"""The wording that the terminal and the HTML page of `parity diff` share."""

from __future__ import annotations

from collections import Counter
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
    return "-" if value is None else f"{value:.2e}" if value else "0"


def cosine(value: float | None) -> str:
    return "-" if value is None else f"{value:.8f}"


def contents(checkpoint: Json) -> str:
    under = f" under {checkpoint['key']!r}" if checkpoint["key"] else ""
    files = [file["name"] for file in checkpoint["files"]]
    return (
        f"{checkpoint['format']}, {count(checkpoint['tensors'], 'tensor')}{under}, "
        f"{count(checkpoint['elements'], 'value')}" + f", in {listed(files)}" * bool(files)
    )


def left_out(checkpoint: Json) -> list[str]:
    """What was only noted, or not opened. A note that gives its reason has a line to itself."""
    explained = [each for each in checkpoint["skipped"] if each.endswith(")")]
    names = [each for each in checkpoint["skipped"] if each not in explained]
    lines = [f"not compared: {each}" for each in [listed(names, 6), *explained] if each]
    ignored = checkpoint["ignored_files"]
    return lines + [f"filtered out: {listed(ignored)}"] * bool(ignored)


def unread(pair: Json) -> list[tuple[str, str]]:
    """Each name, with where it is and why it was not read."""
    sides: dict[tuple[str, str], list[str]] = {}
    for each in pair["unread"]:
        sides.setdefault((each["name"], each["reason"]), []).append(letter(each["checkpoint"]))
    return [(name, f"in {' and '.join(where)}: {why}") for (name, why), where in sides.items()]


def beside_the_tensors(pair: Json) -> list[str]:
    constants, identical = pair["constants"], pair["identical_bytes"]
    lines = [f"{count(constants['equal'], 'constant')} equal"] * bool(constants["equal"])
    lines += [
        f"{count(len(names), 'constant')} in the code of {letter(pair[side])} alone, "
        f"not compared: {listed(names, 2)}"
        for side in "ab"
        if (names := constants[f"only_{side}"])
    ]
    return lines + [f"not read, but equal byte for byte: {listed(identical)}"] * bool(identical)


def settings(pair: Json) -> list[str]:
    a, b = letter(pair["a"]), letter(pair["b"])
    return [
        f"{each['file']}  {each['name']}: {each['a']!r:.60} in {a}, {each['b']!r:.60} in {b}"
        for each in pair["settings"]
    ]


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
    tensors = pair["tensors"]
    changed = sum(tensor["changed"] for tensor in tensors)
    paired = f"{changed:,} of {count(len(tensors), 'paired tensor')} changed"
    if crossed := sum(tensor["status"] == "crossed" for tensor in tensors):
        paired += f" ({crossed:,} saved under each other's names)"
    alone = [
        f"{len(pair[f'only_{side}']):,} only in {letter(pair[side])}"
        for side in "ab"
        if pair[f"only_{side}"]
    ]
    parts = [paired, *alone] if changed else [*alone, paired]
    if settings := pair["settings"]:
        differ = f"{count(len(settings), 'setting')} differ{'s' * (len(settings) == 1)}"
        parts.insert(len(parts) if changed else 0, differ)
    if close := sum(tensor["status"] == "close" for tensor in tensors):
        parts.append(f"{close:,} within the threshold or a rounding")
    parts += [f"{n:,} {how}" for how, n in Counter(h for t in tensors for h in t["how"]).items()]
    if unsure := sum(tensor["interchangeable"] for tensor in tensors):
        parts.append(f"{unsure:,} paired by value alone, so an exchange would not show")
    if pair["ignored"]:
        parts.append(f"{pair['ignored']:,} filtered out")
    if pair["unread"]:
        missed = f"{len({each['name'] for each in pair['unread']}):,} could not be read"
        parts.insert(len(parts) if pair["differs"] else 0, missed)
    word = "same" if pair["same"] else "different" if pair["differs"] else "cannot tell"
    return f"{word}: {', '.join(parts)}"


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
        parts.append(", ".join(tensor["how"]) + f": {tensor['b']}" * (tensor["a"] != tensor["b"]))
    return "; ".join(parts)


def _is_reordered(a: list[int], b: list[int]) -> bool:
    return a != b and sorted(a) == sorted(b)


def unpaired(entry: Json) -> str:
    return f"{entry['dtype']} {tuple(entry['shape'])}"
