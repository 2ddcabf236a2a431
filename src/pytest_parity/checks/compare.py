"""The verdict on two trees of values, which every check ends in."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from .. import backends
from ..core.leaves import Pair, Pairing, matches, pair_leaves
from ..core.masks import Masks
from ..core.tensors import Array, Tensor, is_inexact
from ..core.tolerances import Measure, Tolerance
from ..diagnose.values import diagnose_values
from ..errors import UsageError
from ..phrases import listed
from ..results import Check, Element, Finding, Row
from ..verdict.gaps import Gap, GapKind
from .findings.placed import with_cause
from .rows import EXACT, Judged, Leaf, judge_leaf

# Later outputs mostly inherit their error from these first ones.
EXPLAINED = 4
MAX_TEXT = 60
# A longer float64 tensor did not come from a list.
MAX_PYTHON_FLOATS = 1 << 16


@dataclass(frozen=True)
class Criteria:
    tolerance: Tolerance = field(default_factory=Tolerance)
    mask: Any = None
    ignore: tuple[str, ...] = ()
    exact: bool = False  # with no tolerance given, ask for equal values; always, equal dtypes
    warn: bool = True  # of a glob in `ignore` that matches nothing


def globs(ignore: str | Iterable[str] | None) -> tuple[str, ...]:
    if ignore is None or isinstance(ignore, (str, int)):
        return () if ignore is None else (str(ignore),)
    if not isinstance(ignore, Iterable):
        raise UsageError(f"ignore={ignore!r} names no path; give a glob or a list of them")
    return tuple(map(str, ignore))


def judge(
    name: str,
    kind: str,
    ref: Any,
    cand: Any,
    criteria: Criteria,
    measure: Measure | None = None,
    precision: str | None = None,
    instead: Mapping[str, tuple[Tensor, Tensor]] | None = None,
) -> Check:
    """`precision` is the coarsest dtype that either side computed in, where that is known.

    `instead` has tensors, by path, to judge in the place of the trees' own.
    """
    pairing = pair_leaves(ref, cand, backends.is_tensor, criteria.ignore)
    paths = [pair.path for pair in pairing.pairs]
    masks = Masks(criteria.mask, ref, paths + pairing.ignored + pairing.valueless, backends.export)
    tensors = {id(p): (instead or {}).get(p.path) or _tensors(p) for p in pairing.pairs}
    floats = any(both and is_inexact(both[0].dtype) for both in tensors.values())

    verdicts = []
    unexplained: dict[str, tuple[Leaf, Row]] = {}
    for pair in pairing.pairs:
        both = tensors[id(pair)]
        if both is None:
            verdicts.append(_judge_plain(pair, kind))
        elif pair.cell and both[0].size == 0 and both[0].shape == both[1].shape:
            pairing.valueless.append(pair.path)
        else:
            leaf = Leaf(pair.path, *both, _mask(masks, pair, *both), precision or _held(*both))
            # Beside floats, a tolerance is meant for them, and must not blur token ids.
            meant = is_inexact(both[0].dtype) or not floats
            tolerance = criteria.tolerance if meant else Tolerance()
            verdicts.append(judge_leaf(leaf, tolerance, exact=criteria.exact, measure=measure))
            if not verdicts[-1].row.ok and verdicts[-1].row.cause is None:
                unexplained[pair.path] = leaf, verdicts[-1].row
    if not verdicts:
        verdicts.append(Judged(Row("", False, cause="structure", detail=_why_nothing(pairing))))

    rows = tuple(verdict.row for verdict in verdicts)
    absent = {pair.path: pair.absent for pair in pairing.pairs}
    findings = [_finding(v, absent.get(v.row.path)) for v in verdicts if not v.row.ok]
    if kind != "bisect":  # which looks inside for its causes
        causes = {
            path: diagnose_values(leaf.ref, leaf.cand, leaf.mask, row)
            for path, (leaf, row) in list(unexplained.items())[:EXPLAINED]
        }
        findings = [with_cause(f, causes.get(f.candidate or "")) for f in findings]
    notes = _omissions(pairing, rows, criteria) + _suspicions(pairing, verdicts)
    check = Check(name, kind, rows, tuple(findings), tuple(notes), ref=ref, cand=cand)
    gaps = [verdict.gap for verdict in verdicts if verdict.gap]
    if kind in ("stage", "bisect") and all(verdict.blank for verdict in verdicts):
        gaps.append(Gap(GapKind.BLANK))
    return replace(check, _unjudged=tuple(dict.fromkeys(gaps)))


def tensors_of(
    ref: Any, cand: Any, ignore: tuple[str, ...] = ()
) -> dict[str, tuple[Tensor, Tensor]]:
    """The tensors that `judge` would compare, by path."""
    pairs = pair_leaves(ref, cand, backends.is_tensor, ignore).pairs
    return {pair.path: both for pair in pairs if (both := _tensors(pair))}


def _tensors(pair: Pair) -> tuple[Tensor, Tensor] | None:
    if pair.problem or not backends.is_tensor(pair.ref):
        return None
    return backends.export(pair.ref), backends.export(pair.cand)


def _mask(masks: Masks, pair: Pair, ref: Tensor, cand: Tensor) -> Array | None:
    try:
        mask = masks.over(pair.path, ref.shape)
    except UsageError:
        if ref.shape == cand.shape:
            raise
        return None  # the shapes are the finding, and the mask may be meant for the other's
    if mask is None or pair.visible is None:
        return pair.visible if mask is None else mask
    both: Array = (pair.visible.T & mask.T).T  # transposed, so that the leading axes line up
    return both


def _held(ref: Tensor, cand: Tensor) -> str | None:
    """Python floats that came from float32 tensors, through `.item()`, have only its digits."""
    if ref.dtype != "float64" or cand.dtype != "float64" or ref.size > MAX_PYTHON_FLOATS:
        return None
    narrow = all(np.array_equal(each.astype("float32").data, each.data) for each in (ref, cand))
    # A count fits float32 too, and owes nothing to its rounding.
    whole = all(np.array_equal(each.data.round(), each.data) for each in (ref, cand))
    return "float32" if narrow and not whole else None


def _how_to_pick(pair: Pair, kind: str) -> str:
    """The remedy where one side gives several tensors, and the other a bare one."""
    for side, several, bare in (("ref", pair.ref, pair.cand), ("cand", pair.cand, pair.ref)):
        if pair.path or not (backends.is_tensor(bare) and isinstance(several, (Mapping, tuple))):
            continue
        items = several.items() if isinstance(several, Mapping) else enumerate(several)
        shapes = {key: tuple(item.shape) for key, item in items if backends.is_tensor(item)}
        if not shapes:
            continue
        key = min(shapes, key=lambda key: shapes[key] != tuple(bare.shape))
        named = str(key).isidentifier() and backends.is_tensor(getattr(several, str(key), None))
        pick = f".{key}" if named else f"[{key!r}]"
        forms = {"bisect": f"{side}_call=lambda m, x: m(x)", "stage": "lambda x: model(x)"}
        return f"; pick one, as in {forms.get(kind, 'output')}{pick}"
    return ""


def _judge_plain(pair: Pair, kind: str) -> Judged:
    if pair.problem:
        detail = pair.problem + _how_to_pick(pair, kind)
        return Judged(Row(pair.path, False, cause="structure", detail=detail))
    dtype = type(pair.ref).__name__
    row = Row(pair.path, False, (), dtype, (), dtype, compared=1, allowed=EXACT)
    try:
        equal = pair.ref == pair.cand
    except Exception:  # as a container of tensors does
        equal = None
    if not isinstance(equal, (bool, np.bool_)):
        detail = f"a {dtype} cannot be compared; return its tensors, or name it in ignore="
        return Judged(replace(row, cause="structure", detail=detail))
    if equal:
        return Judged(replace(row, ok=True))
    return Judged(replace(row, over=1, worst=(Element((), *_excerpts(pair.ref, pair.cand)),)))


def _excerpts(ref: Any, cand: Any) -> list[str]:
    """Both values as text, cut to where they part."""
    texts = str(ref), str(cand)
    first = next((i for i, (a, b) in enumerate(zip(*texts)) if a != b), min(map(len, texts)))
    start = max(0, first - MAX_TEXT // 2) if max(map(len, texts)) > MAX_TEXT else 0
    stop = start + MAX_TEXT
    return ["..." * (start > 0) + text[start:stop] + "..." * (len(text) > stop) for text in texts]


def _why_nothing(pairing: Pairing) -> str:
    if pairing.ignored:
        return "ignore= leaves nothing to compare"
    return "both sides gave None or nothing but empty containers; return the tensors to compare"


def _finding(verdict: Judged, absent: str | None) -> Finding:
    row = verdict.row
    place = row.path or None
    return Finding(
        None if absent == "reference" else place,
        None if absent == "candidate" else place,
        row.cause or "unknown",
        verdict.confirmed,
        row.detail,
    )


def _omissions(pairing: Pairing, rows: tuple[Row, ...], criteria: Criteria) -> list[str]:
    """What was left out of the comparison."""
    notes = []
    if pairing.ignored:
        notes.append(f"{len(pairing.ignored)} ignored: {listed(pairing.ignored)}")
    unused = [g for g in criteria.ignore if not any(matches(p, [g]) for p in pairing.ignored)]
    if unused and criteria.warn:
        notes.append(f"ignore= matched nothing with {listed(unused)}")
    valueless = [path for path in pairing.valueless if path]
    if valueless:
        notes.append(f"{len(valueless)} with no values to compare: {listed(valueless)}")
    widths = {
        (row.dtype, row.cand_dtype)
        for row in rows
        if row.compared and row.max is not None and row.dtype != row.cand_dtype
    }
    notes += [f"{ref} was compared with {cand}, by value" for ref, cand in sorted(widths)]
    return notes


def _suspicions(pairing: Pairing, verdicts: list[Judged]) -> list[str]:
    """Ways in which agreeing would mean little."""
    # Python shares small numbers and strings of its own accord.
    shared = [p.path for p in pairing.pairs if p.ref is p.cand and getattr(p.ref, "ndim", 0) > 0]
    blank = [verdict.row.path for verdict in verdicts if verdict.blank]
    signs = {"both sides are the very same object": shared, "both sides are all zeros": blank}
    return [
        f"{sign} at {listed(paths)}" if any(paths) else sign
        for sign, paths in signs.items()
        if paths
    ]


def nothing_compared(why: str) -> tuple[Row, Finding]:
    row = Row("", False, cause="structure", detail=why)
    return row, Finding(None, None, "structure", message=why)
