"""The verdict on two trees of values, which every check ends in."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from .. import backends
from ..core.leaves import LeafPair, Pairing, matches, pair_leaves
from ..core.masks import Masks, select
from ..core.relative_error import RelativeError
from ..core.tensors import Array, Tensor, is_inexact
from ..core.thresholds import MAX_PYTHON_FLOATS
from ..core.tolerances import Tolerance
from ..diagnose.values import diagnose_values
from ..errors import UsageError
from ..limits.measured import Measure
from ..phrases import listed
from ..results import Check, Element, Finding, Row
from ..verdict.gaps import Gap
from ..verdict.kinds import GapKind
from .findings.placed import with_cause
from .judging.rows import EXACT, Judged, Leaf, judge_leaf

# Later outputs mostly inherit their error from these first ones.
EXPLAINED = 4
MAX_TEXT = 60


@dataclass(frozen=True)
class Criteria:
    tolerance: Tolerance = field(default_factory=Tolerance)
    mask: Any = None
    ignore: tuple[str, ...] = ()
    exact: bool = False  # with no tolerance given, ask for equal values; always, equal dtypes
    warn: bool = True  # of a glob in `ignore` that matches nothing
    angle_noise: RelativeError | None = None  # for an input at far positions
    # The rest are for `check`, whose every step is given these criteria.
    rules: Mapping[Any, Any] | None = None
    probes: bool = False  # other inputs may be tried
    inputs_are_made: bool = False  # and not the user's


def globs(ignore: str | Iterable[str] | None) -> tuple[str, ...]:
    if ignore is None:
        return ()
    if isinstance(ignore, (str, int)):
        return (str(ignore),)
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
    masks = _masks(criteria, ref, pairing)
    instead = instead or {}
    tensors = [instead.get(pair.path) or _tensors(pair) for pair in pairing.pairs]
    has_floats = any(is_inexact(both[0].dtype) for both in filter(None, tensors))

    verdicts = []
    leaves = {}
    for pair, both in zip(pairing.pairs, tensors):
        if both is None:
            verdicts.append(_judge_plain(pair, kind))
        elif _is_empty_column(pair, *both):
            pairing.valueless.append(pair.path)
        else:
            leaf = Leaf(pair.path, *both, _mask(masks, pair, *both), precision or _held(*both))
            leaves[pair.path] = leaf
            tolerance = _tolerance_for(leaf, criteria, has_floats)
            verdicts.append(judge_leaf(leaf, tolerance, exact=criteria.exact, measure=measure))
    if not verdicts:
        verdicts.append(Judged(Row("", False, cause="structure", detail=_why_nothing(pairing))))

    rows = tuple(verdict.row for verdict in verdicts)
    findings = _findings(verdicts, pairing)
    if kind != "bisect":  # which looks inside for its causes
        findings = _with_causes(findings, rows, leaves)
    notes = (*_omissions(pairing, criteria), *_other_dtypes(rows), *_suspicions(pairing, verdicts))
    gaps = _gaps(verdicts, kind)
    return Check(name, kind, rows, tuple(findings), notes, ref=ref, cand=cand, _unjudged=gaps)


def tensors_of(
    ref: Any, cand: Any, ignore: tuple[str, ...] = ()
) -> dict[str, tuple[Tensor, Tensor]]:
    """The tensors that `judge` would compare, by path."""
    tensors = {}
    for pair in pair_leaves(ref, cand, backends.is_tensor, ignore).pairs:
        if both := _tensors(pair):
            tensors[pair.path] = both
    return tensors


def counted_values(ref: Any, cand: Any, criteria: Criteria) -> Iterator[tuple[Tensor, Tensor]]:
    """Each pair of outputs that has one shape, without its padding."""
    masks = Masks(criteria.mask, ref, [], backends.export)
    for path, (ref_tensor, cand_tensor) in tensors_of(ref, cand, criteria.ignore).items():
        if ref_tensor.shape == cand_tensor.shape:
            mask = masks.over(path, ref_tensor.shape)
            yield select(ref_tensor, mask), select(cand_tensor, mask)


def _tensors(pair: LeafPair) -> tuple[Tensor, Tensor] | None:
    if pair.problem or not backends.is_tensor(pair.ref):
        return None
    return backends.export(pair.ref), backends.export(pair.cand)


def _is_empty_column(pair: LeafPair, ref: Tensor, cand: Tensor) -> bool:
    """An empty value is ordinary in a table or a ragged list. Elsewhere it fails."""
    return bool(pair.cell) and ref.size == 0 and ref.shape == cand.shape


def _tolerance_for(leaf: Leaf, criteria: Criteria, has_floats: bool) -> Tolerance:
    """Beside floats, a tolerance is meant for them, and must not blur token ids."""
    if has_floats and not is_inexact(leaf.ref.dtype):
        return Tolerance()
    return criteria.tolerance


def _masks(criteria: Criteria, ref: Any, pairing: Pairing) -> Masks:
    paths = [pair.path for pair in pairing.pairs] + pairing.ignored + pairing.valueless
    return Masks(criteria.mask, ref, paths, backends.export)


def _mask(masks: Masks, pair: LeafPair, ref: Tensor, cand: Tensor) -> Array | None:
    try:
        mask = masks.over(pair.path, ref.shape)
    except UsageError:
        if ref.shape == cand.shape:
            raise
        return None  # the shapes are the finding, and the mask may be meant for the other's
    if mask is None:
        return pair.visible
    if pair.visible is None:
        return mask
    both: Array = (pair.visible.T & mask.T).T  # transposed, so that the leading axes line up
    return both


def _held(ref: Tensor, cand: Tensor) -> str | None:
    """Python floats that came from float32 tensors, through `.item()`, have only its digits."""
    if ref.dtype != "float64" or cand.dtype != "float64" or ref.size > MAX_PYTHON_FLOATS:
        return None
    fit_float32 = all(np.array_equal(t.astype("float32").data, t.data) for t in (ref, cand))
    # A count fits float32 too, and owes nothing to its rounding.
    are_counts = all(np.array_equal(t.data.round(), t.data) for t in (ref, cand))
    return "float32" if fit_float32 and not are_counts else None


def _how_to_pick(pair: LeafPair, kind: str) -> str:
    """The remedy where one side's whole output is several tensors, and the other's a bare one."""
    if pair.path:
        return ""
    for side, several, bare in (("ref", pair.ref, pair.cand), ("cand", pair.cand, pair.ref)):
        if pick := _pick_like(bare, several):
            forms = {"bisect": f"{side}_call=lambda m, x: m(x)", "stage": "lambda x: model(x)"}
            return f"; pick one, as in {forms.get(kind, 'output')}{pick}"
    return ""


def _pick_like(bare: Any, several: Any) -> str:
    """The code that picks the likeliest counterpart of a bare tensor, as `.logits` or `[0]`."""
    if not backends.is_tensor(bare) or not isinstance(several, (Mapping, tuple)):
        return ""
    items = several.items() if isinstance(several, Mapping) else enumerate(several)
    shapes = {key: tuple(item.shape) for key, item in items if backends.is_tensor(item)}
    if not shapes:
        return ""
    same_shape = [key for key, shape in shapes.items() if shape == tuple(bare.shape)]
    key = next(iter(same_shape or shapes))
    is_attribute = str(key).isidentifier() and backends.is_tensor(getattr(several, str(key), None))
    return f".{key}" if is_attribute else f"[{key!r}]"


def _judge_plain(pair: LeafPair, kind: str) -> Judged:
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
    texts = [str(ref), str(cand)]
    if max(map(len, texts)) <= MAX_TEXT:
        return texts
    unequal = (index for index, (left, right) in enumerate(zip(*texts)) if left != right)
    parting = next(unequal, min(map(len, texts)))
    start = max(0, parting - MAX_TEXT // 2)
    return [_excerpt(text, start) for text in texts]


def _excerpt(text: str, start: int) -> str:
    stop = start + MAX_TEXT
    before = "..." if start else ""
    after = "..." if len(text) > stop else ""
    return f"{before}{text[start:stop]}{after}"


def _why_nothing(pairing: Pairing) -> str:
    if pairing.ignored:
        return "ignore= leaves nothing to compare"
    return "both sides gave None or nothing but empty containers; return the tensors to compare"


def _findings(verdicts: list[Judged], pairing: Pairing) -> list[Finding]:
    absent = {pair.path: pair.absent for pair in pairing.pairs}
    failed = [verdict for verdict in verdicts if not verdict.row.ok]
    return [_finding(verdict, absent.get(verdict.row.path)) for verdict in failed]


def _finding(verdict: Judged, absent: str | None) -> Finding:
    """`absent` is the side that lacks this path, if one does."""
    row = verdict.row
    place = row.path or None
    return Finding(
        None if absent == "reference" else place,
        None if absent == "candidate" else place,
        row.cause or "unknown",
        verdict.confirmed,
        row.detail,
    )


def _with_causes(
    findings: list[Finding], rows: tuple[Row, ...], leaves: dict[str, Leaf]
) -> list[Finding]:
    """For the first tensors that differ for no plain reason, what their values suggest."""
    unexplained = [row for row in rows if not row.ok and row.cause is None and row.path in leaves]
    diagnoses = {}
    for row in unexplained[:EXPLAINED]:
        leaf = leaves[row.path]
        diagnoses[row.path] = diagnose_values(leaf.ref, leaf.cand, leaf.mask, row)
    return [with_cause(finding, diagnoses.get(finding.candidate or "")) for finding in findings]


def _gaps(verdicts: list[Judged], kind: str) -> tuple[Gap, ...]:
    gaps = [verdict.gap for verdict in verdicts if verdict.gap]
    if kind in ("stage", "bisect") and all(verdict.blank for verdict in verdicts):
        gaps.append(Gap(GapKind.BLANK))
    return tuple(dict.fromkeys(gaps))


def _omissions(pairing: Pairing, criteria: Criteria) -> Iterator[str]:
    """What was left out of the comparison."""
    ignored = pairing.ignored
    if ignored:
        yield f"{len(ignored)} ignored: {listed(ignored)}"
    unused = [glob for glob in criteria.ignore if not _matches_any(glob, ignored)]
    if unused and criteria.warn:
        yield f"ignore= matched nothing with {listed(unused)}"
    valueless = [path for path in pairing.valueless if path]
    if valueless:
        yield f"{len(valueless)} with no values to compare: {listed(valueless)}"


def _matches_any(glob: str, paths: list[str]) -> bool:
    return any(matches(path, [glob]) for path in paths)


def _other_dtypes(rows: tuple[Row, ...]) -> Iterator[str]:
    by_value = [row for row in rows if row.compared and row.max is not None]
    for ref, cand in sorted({(row.dtype, row.cand_dtype) for row in by_value}):
        if ref != cand:
            yield f"{ref} was compared with {cand}, by value"


def _suspicions(pairing: Pairing, verdicts: list[Judged]) -> Iterator[str]:
    """Ways in which agreeing would mean little."""
    # Python shares small numbers and strings of its own accord.
    arrays = [pair for pair in pairing.pairs if getattr(pair.ref, "ndim", 0) > 0]
    shared = [pair.path for pair in arrays if pair.ref is pair.cand]
    if shared:
        yield _at("both sides are the very same object", shared)
    blank = [verdict.row.path for verdict in verdicts if verdict.blank]
    if blank:
        yield _at("both sides are all zeros", blank)


def _at(note: str, paths: list[str]) -> str:
    """A bare tensor has no path."""
    return f"{note} at {listed(paths)}" if any(paths) else note


def nothing_compared(why: str) -> tuple[Row, Finding]:
    row = Row("", False, cause="structure", detail=why)
    return row, Finding(None, None, "structure", message=why)
