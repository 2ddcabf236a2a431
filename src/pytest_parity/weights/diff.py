"""What moved between checkpoints, as plain data: the JSON that `parity diff` writes."""

from __future__ import annotations

import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations
from typing import Any

from ..core.names import layer_of
from ..errors import UsageError
from ..formats.checkpoint import Checkpoint, Entry
from ..phrases import letter
from ..progress import Progress
from ..seals import SEAL
from ..verdict.gaps import Gap, GapKind, accept_name
from ..verdict.policy import Claim, decide, overall
from .accounting import Account, account_for
from .beside import Setting, files_between, operators_between, placeholders, settings_between
from .crossings import INTERCHANGEABLE, with_flaws
from .matching import match_checkpoints
from .measures import Measures, measure, total
from .pairs import Matching, Pair
from .repairs import is_transposed, within_rounding

FORMAT_VERSION = 1
# The work is bound by memory bandwidth, which a few threads use up.
_THREADS = min(4, os.cpu_count() or 1)

Json = dict[str, Any]


def diff(
    checkpoints: Sequence[Checkpoint],
    *,
    threshold: float = 0.0,
    include: Sequence[str] = (),
    ignore: Sequence[str] = (),
    accept: Sequence[str] = (),
) -> Json:
    """Every pair of `checkpoints`. A tensor has changed if its relative L1 is over `threshold`."""
    claim = Claim.of_sameness(accept)
    indices = list(combinations(range(len(checkpoints)), 2))
    everything = [match_checkpoints(checkpoints[a], checkpoints[b]) for a, b in indices]
    everything = list(map(with_flaws, everything))
    accounts = [
        account_for([checkpoints[i] for i in pair], matching, include, ignore)
        for pair, matching in zip(indices, everything, strict=True)
    ]
    chosen = [matching.selected(include, ignore) for matching in everything]
    if not all(chosen):
        raise UsageError(
            "the name filters leave no tensor to compare; a filter is a glob: '*.bias'"
        )
    with Progress("comparing", sum(p.left.size for m in chosen for p in m.pairs)) as bar:
        pairs = [
            {"a": a, "b": b, **_compare(kept, threshold, bar), "ignored": len(whole) - len(kept)}
            for (a, b), whole, kept in zip(indices, everything, chosen, strict=True)
        ]
    for pair, account, whole, kept in zip(pairs, accounts, everything, chosen, strict=True):
        sides = [checkpoints[pair["a"]], checkpoints[pair["b"]]]
        labels = f"checkpoint {letter(pair['a'])}", f"checkpoint {letter(pair['b'])}"
        gaps = [*account.gaps(), *placeholders(kept)]
        differing: list[Setting] = []
        if not include:  # which asks about some tensors alone
            differing, lone = settings_between(sides, ignore)
            gaps += [setting.as_gap() for setting in lone]
            gaps += [*files_between(sides, labels, ignore), *operators_between(sides, whole)]
        pair |= _judged(pair["differs"], differing, gaps, claim) | _accounted(pair, account)
    return {
        "format": "pytest-parity diff",
        "version": FORMAT_VERSION,
        "seal": SEAL,
        "same": all(pair["same"] for pair in pairs),
        "verdict": overall(pair["verdict"] for pair in pairs),
        "threshold": threshold,
        "checkpoints": list(map(_about, checkpoints)),
        "pairs": pairs,
    }


def _about(checkpoint: Checkpoint) -> Json:
    return {
        "source": checkpoint.label,
        "format": checkpoint.format,
        "key": checkpoint.key,
        "tensors": len(checkpoint.entries),
        "elements": sum(entry.size for entry in checkpoint.entries.values()),
        "skipped": list(checkpoint.skipped),
        "files": [{"name": name, "tensors": count} for name, count in checkpoint.files.items()],
        "ignored_files": list(checkpoint.ignored),
    }


def _judged(tensors_differ: bool, differing: list[Setting], gaps: list[Gap], claim: Claim) -> Json:
    settings = []
    for setting in differing:
        accept, (name, a, b) = accept_name("setting", setting.subject), setting.difference
        if accept in claim.accepted:
            gaps = [*gaps, Gap(GapKind.DIFFERENCE, accept, facts=(str(setting.difference),))]
        else:
            values = {"a": _finite(a), "b": _finite(b)}
            settings.append({"file": setting.file, "name": name, **values, "accept": accept})
    differs = tensors_differ or bool(settings)
    weighed = claim.weighed(gaps, refuted=differs)
    verdict = decide(differs, weighed)
    return {
        "verdict": verdict,
        "same": verdict == "same",
        "differs": verdict == "different",
        "settings": settings,
        "gaps": [gap.as_json() for gap in weighed],
    }


def _finite(value: Any) -> Any:
    """Python writes configs with Infinity, which strict JSON lacks."""
    return json.loads(json.dumps(value), parse_constant=str)


def _accounted(pair: Json, account: Account) -> Json:
    return {
        "unread": [
            {"checkpoint": pair["ab"[side]], "name": unread.name, "reason": unread.why}
            for side, unread in account.unread
        ],
        "identical_bytes": account.identical,
        "constants": {
            "equal": account.equal_constants,
            "only_a": account.lone_constants[0],
            "only_b": account.lone_constants[1],
        },
    }


def _measured(pairs: list[Pair], bar: Progress) -> Iterator[Measures | None]:
    def one(pair: Pair) -> Measures | None:
        return measure(pair.left, pair.right) if pair.left.shape == pair.right.shape else None

    pool = ThreadPoolExecutor(_THREADS)
    try:
        for pair, measures in zip(pairs, pool.map(one, pairs), strict=True):
            bar.advance(pair.left.size, pair.left.name)
            yield measures
    finally:
        pool.shutdown(cancel_futures=True)  # so that Ctrl-C does not wait for the whole file


def _compare(matching: Matching, threshold: float, bar: Progress) -> Json:
    measured = list(_measured(matching.pairs, bar))
    tensors = [_tensor(p, m, threshold) for p, m in zip(matching.pairs, measured, strict=True)]
    rows = list(zip(tensors, measured, strict=True))
    layers = _roll_up(rows, "layer")
    layers.sort(key=lambda layer: (-bool(layer["non_finite"]), -(layer["relative_l1"] or 0)))
    layers.sort(key=lambda layer: not layer["changed"])
    unpaired = matching.only_left or matching.only_right
    return {
        "differs": bool(unpaired) or any(tensor["changed"] for tensor in tensors),
        "total": _figures(total(filter(None, measured))),
        "layers": layers,
        "blocks": sorted(_roll_up(rows, "block"), key=_by_depth(tensors)),
        "tensors": tensors,
        "only_a": list(map(_unpaired, matching.only_left)),
        "only_b": list(map(_unpaired, matching.only_right)),
    }


def _tensor(pair: Pair, measures: Measures | None, threshold: float) -> Json:
    how = list(pair.how)
    if measures is None:
        status = "shape"
    elif measures.non_finite:
        status = "non-finite"
    elif not measures.equal and not measures.relative_l1 <= threshold and not within_rounding(pair):
        status = "changed"
        if math.isclose(measures.left_abs, measures.right_abs, rel_tol=1e-4) and is_transposed(
            pair
        ):
            status, how = "transposed", [*how, "transposed"]
    elif pair.by_name and pair.how[-1:] in (("transposed",), ("reshaped",)):
        status = pair.how[-1]
    elif pair.left.dtype != pair.right.dtype and not threshold:
        status = "dtype"
    elif pair.flaw not in ("", INTERCHANGEABLE):
        status = pair.flaw
    else:
        status = "same" if measures.equal else "close"
    return {
        "a": pair.left.label,
        "b": pair.right.label,
        "layer": layer_of(pair.left.name),
        "block": _block(pair.left.name),
        "block_b": _block(pair.right.name),
        "shapes": [list(pair.left.shape), list((pair.right.base or pair.right).shape)],
        "dtypes": [pair.left.dtype, pair.right.dtype],
        "how": how,
        "interchangeable": pair.flaw == INTERCHANGEABLE,
        "status": status,
        "changed": status not in ("same", "close"),
        **_figures(measures),
    }


def _figures(measures: Measures | None) -> Json:
    figures: Json = dict.fromkeys(("sum_abs", "max_abs", "relative_l1", "cosine"))
    for name in figures if measures else ():
        value = getattr(measures, name)
        figures[name] = value if math.isfinite(value) else None  # JSON has no infinity
    return {**figures, "non_finite": measures.non_finite if measures else 0}


def _unpaired(entry: Entry) -> Json:
    about = {"name": entry.label, "shape": list(entry.shape), "dtype": entry.dtype}
    return {**about, "file": entry.file or None}


def _roll_up(rows: list[tuple[Json, Measures | None]], level: str) -> list[Json]:
    groups = defaultdict(list)
    for row in rows:
        groups[row[0][level]].append(row)
    rolled = []
    for name, members in groups.items():
        # A step counter such as num_batches_tracked would drown the layer's weights.
        floats = [row for row in members if "float" in row[0]["dtypes"][0]]
        parts = [measures for _, measures in floats or members if measures]
        changed = sum(tensor["changed"] for tensor, _ in members)
        figures = _figures(total(parts) if parts else None)
        rolled.append({"name": name, "tensors": len(members), "changed": changed, **figures})
    return rolled


def _block(name: str) -> str:
    """A numbered block such as `encoder.layers.3`, or else the layer."""
    numbered = re.match(r"(.*?[./_]\d+)[./]", name)
    return numbered[1] if numbered else layer_of(name)


def _by_depth(tensors: list[Json]) -> Any:
    """Keeps the file's order, but counts blocks 9, 10, 11: safetensors sorts names as text."""
    first: dict[str, int] = {}
    for index, tensor in enumerate(tensors):
        first.setdefault(tensor["block"].rstrip("0123456789"), index)

    def key(block: Json) -> tuple[int, int, str]:
        return first[block["name"].rstrip("0123456789")], len(block["name"]), block["name"]

    return key
