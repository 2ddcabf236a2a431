"""What moved between checkpoints, as plain data: the JSON that `parity diff` writes."""

from __future__ import annotations

import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations
from typing import Any

import numpy as np

from ...core.names import layer_of
from ...core.tensors import coarsest
from ...errors import UsageError
from ...formats.checkpoint import Checkpoint, Entry
from ...phrases import letter
from ...progress import Progress
from ...seals import SEAL
from ...verdict.gaps import Gap, accept_name
from ...verdict.kinds import GapKind
from ...verdict.policy import Claim, decide, overall
from ..repairs import rounding_limit
from .beside import Setting, files_between, operators_between, placeholders, settings_between
from .constants_and_unread import account_for
from .crossings import INTERCHANGEABLE, with_flaws
from .match_tensors import match_checkpoints
from .measures import Measures, measure, total
from .pairs import Matching, TensorPair
from .transposes import is_transposed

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
    comparisons = [
        _TwoCheckpoints(checkpoints, a, b, include, ignore)
        for a, b in combinations(range(len(checkpoints)), 2)
    ]
    if not all(two.chosen for two in comparisons):
        raise UsageError(
            "the name filters leave no tensor to compare; a filter is a glob: '*.bias'"
        )
    with Progress("comparing", sum(two.size for two in comparisons)) as bar:
        tensors = [_compare(two.chosen, threshold, bar) for two in comparisons]
    pairs = [two.as_json(compared, claim) for two, compared in zip(comparisons, tensors)]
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


class _TwoCheckpoints:
    """The checkpoints at the positions `a` and `b`, with their tensors matched."""

    def __init__(
        self,
        checkpoints: Sequence[Checkpoint],
        a: int,
        b: int,
        include: Sequence[str],
        ignore: Sequence[str],
    ) -> None:
        self._positions = {"left": a, "right": b}
        self._sides = checkpoints[a], checkpoints[b]
        self._include, self._ignore = include, ignore
        self._everything = with_flaws(match_checkpoints(*self._sides))
        self._account = account_for(self._sides, self._everything, include, ignore)
        self.chosen = self._everything.selected(include, ignore)

    @property
    def size(self) -> int:
        return sum(pair.left.size for pair in self.chosen.pairs)

    def as_json(self, tensors: Json, claim: Claim) -> Json:
        differing, gaps = self._beside_the_tensors()
        return {
            "a": self._positions["left"],
            "b": self._positions["right"],
            **tensors,
            "ignored": len(self._everything) - len(self.chosen),
            **_judged(tensors["differs"], differing, gaps, claim),
            **self._accounted(),
        }

    def _beside_the_tensors(self) -> tuple[list[Setting], list[Gap]]:
        gaps = [*self._account.gaps(), *placeholders(self.chosen)]
        if self._include:  # which asks about some tensors alone
            return [], gaps
        differing, lone = settings_between(self._sides, self._ignore)
        gaps += [setting.as_gap() for setting in lone]
        left, right = (f"checkpoint {letter(index)}" for index in self._positions.values())
        gaps += files_between(self._sides, (left, right), self._ignore)
        gaps += operators_between(self._sides, self._everything)
        return differing, gaps

    def _accounted(self) -> Json:
        account = self._account
        return {
            "unread": [
                {"checkpoint": self._positions[end], "name": unread.name, "reason": unread.why}
                for end, unread in account.unread
            ],
            "identical_bytes": account.identical,
            "constants": {
                "equal": account.equal_constants,
                "only_a": account.lone_constants["left"],
                "only_b": account.lone_constants["right"],
            },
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
        accept = accept_name("setting", setting.subject)
        name, a, b = setting.difference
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


def _measured(pairs: list[TensorPair], bar: Progress) -> Iterator[Measures | None]:
    def measured(pair: TensorPair) -> Measures | None:
        return measure(pair.left, pair.right) if pair.left.shape == pair.right.shape else None

    pool = ThreadPoolExecutor(_THREADS)
    try:
        for pair, measures in zip(pairs, pool.map(measured, pairs), strict=True):
            bar.advance(pair.left.size, pair.left.name)
            yield measures
    finally:
        pool.shutdown(cancel_futures=True)  # so that Ctrl-C does not wait for the whole file


def _compare(matching: Matching, threshold: float, bar: Progress) -> Json:
    measured = list(_measured(matching.pairs, bar))
    tensors = [_tensor(p, m, threshold) for p, m in zip(matching.pairs, measured, strict=True)]
    rows = list(zip(tensors, measured, strict=True))
    layers = sorted(_roll_up(rows, "layer"), key=_most_changed_first)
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


def _most_changed_first(layer: Json) -> tuple[bool, bool, float]:
    return not layer["changed"], not layer["non_finite"], -(layer["relative_l1"] or 0)


def _status(pair: TensorPair, measures: Measures | None, threshold: float) -> tuple[str, list[str]]:
    """With how the two were paired."""
    how = list(pair.how)
    if measures is None:
        return "shape", how
    if measures.non_finite:
        return "non-finite", how
    if measures.equal or measures.relative_l1 <= threshold or _is_within_rounding(pair):
        return _flaw(pair, threshold) or ("same" if measures.equal else "close"), how
    # A transpose keeps the sum, so most changed tensors need not be read again.
    if math.isclose(measures.left_abs, measures.right_abs, rel_tol=1e-4) and is_transposed(pair):
        return "transposed", [*how, "transposed"]
    return "changed", how


def _is_within_rounding(pair: TensorPair) -> bool:
    if not pair.computed:
        return False
    left = pair.left.values()
    limit = rounding_limit(left, coarsest(pair.left.dtype, pair.right.dtype))
    return bool(np.abs(left - pair.right.values()).max() <= limit)


def _flaw(pair: TensorPair, threshold: float) -> str:
    """What is wrong with a pair whose values agree, if anything is."""
    if pair.by_name and pair.how and pair.how[-1] in ("transposed", "reshaped"):
        return pair.how[-1]  # under one name, the layout should be the same too
    if pair.left.dtype != pair.right.dtype and not threshold:
        return "dtype"
    return "" if pair.flaw == INTERCHANGEABLE else pair.flaw


def _tensor(pair: TensorPair, measures: Measures | None, threshold: float) -> Json:
    status, how = _status(pair, measures, threshold)
    return {
        "a": pair.left.label,
        "b": pair.right.label,
        "layer": layer_of(pair.left.name),
        "block": _block(pair.left.name),
        "block_b": _block(pair.right.name),
        "shapes": [list(pair.left.shape), list(pair.right_as_stored.shape)],
        "dtypes": [pair.left.dtype, pair.right.dtype],
        "how": how,
        "interchangeable": pair.flaw == INTERCHANGEABLE,
        "status": status,
        "changed": status not in ("same", "close"),
        **_figures(measures),
    }


def _figures(measures: Measures | None) -> Json:
    figures: Json = dict.fromkeys(("sum_abs", "max_abs", "relative_l1", "cosine"))
    if measures is None:
        return {**figures, "non_finite": 0}
    for name in figures:
        value = getattr(measures, name)
        figures[name] = value if math.isfinite(value) else None  # JSON has no infinity
    return {**figures, "non_finite": measures.non_finite}


def _unpaired(entry: Entry) -> Json:
    about = {"name": entry.label, "shape": list(entry.shape), "dtype": entry.dtype}
    return {**about, "file": entry.file or None}


def _roll_up(rows: list[tuple[Json, Measures | None]], level: str) -> list[Json]:
    groups = defaultdict(list)
    for tensor, measures in rows:
        groups[tensor[level]].append((tensor, measures))
    rolled = []
    for name, members in groups.items():
        # A step counter such as num_batches_tracked would drown the layer's weights.
        floats = [(tensor, m) for tensor, m in members if "float" in tensor["dtypes"][0]]
        parts = [measures for _, measures in floats or members if measures]
        changed = sum(tensor["changed"] for tensor, _ in members)
        figures = _figures(total(parts) if parts else None)
        rolled.append({"name": name, "tensors": len(members), "changed": changed, **figures})
    return rolled


def _block(name: str) -> str:
    """A numbered block such as `encoder.layers.3`, or else the layer."""
    numbered = re.match(r"(.*?[./_]\d+)[./]", name)
    return numbered[1] if numbered else layer_of(name)


def _by_depth(tensors: list[Json]) -> Callable[[Json], tuple[int, int, str]]:
    """Keeps the file's order, but counts blocks 9, 10, 11: safetensors sorts names as text."""
    first: dict[str, int] = {}
    for index, tensor in enumerate(tensors):
        first.setdefault(tensor["block"].rstrip("0123456789"), index)

    def key(block: Json) -> tuple[int, int, str]:
        return first[block["name"].rstrip("0123456789")], len(block["name"]), block["name"]

    return key
