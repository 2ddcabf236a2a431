"""The wording that the terminal and the HTML page of `parity diff` share."""

from __future__ import annotations

from collections import Counter
from typing import Any

from .words import count

Json = dict[str, Any]


def letter(index: int) -> str:
    return chr(ord("A") + index) if index < 26 else f"#{index + 1}"


def pair_name(pair: Json) -> str:
    return f"{letter(pair['a'])} vs {letter(pair['b'])}"


def figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.2e}" if value else "0"


def cosine(value: float | None) -> str:
    return "-" if value is None else f"{value:.8f}"


def contents(checkpoint: Json) -> str:
    under = f" under {checkpoint['key']!r}" if checkpoint["key"] else ""
    skipped = f"; not compared: {', '.join(checkpoint['skipped'][:6])}" * bool(
        checkpoint["skipped"]
    )
    return (
        f"{checkpoint['format']}, {count(checkpoint['tensors'], 'tensor')}{under}, "
        f"{count(checkpoint['elements'], 'value')}{skipped}"
    )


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
    if close := sum(tensor["status"] == "close" for tensor in tensors):
        parts.append(f"{close:,} within the threshold or a rounding")
    parts += [f"{n:,} {how}" for how, n in Counter(h for t in tensors for h in t["how"]).items()]
    if unsure := sum(tensor["interchangeable"] for tensor in tensors):
        parts.append(f"{unsure:,} paired by value alone, so an exchange would not show")
    if pair["ignored"]:
        parts.append(f"{pair['ignored']:,} filtered out")
    return f"{'same' if pair['same'] else 'different'}: {', '.join(parts)}"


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
    if len(set(tensor["dtypes"])) > 1:
        parts.append(" -> ".join(tensor["dtypes"]))
    if tensor["how"] and tensor["status"] != "crossed":
        parts.append(", ".join(tensor["how"]) + f": {tensor['b']}" * (tensor["a"] != tensor["b"]))
    return "; ".join(parts)


def unpaired(entry: Json) -> str:
    return f"{entry['dtype']} {tuple(entry['shape'])}"
