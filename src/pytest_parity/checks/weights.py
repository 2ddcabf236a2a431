"""Compares the parameters and buffers of models, state dicts or checkpoint files."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ..backends import conventions
from ..backends.shipments import Loading
from ..core.names import layer_of, named_by, pattern
from ..core.tensors import Array, Tensor, coarsest, kind_of
from ..core.tolerances import Tolerance, in_the_coarser_dtype
from ..errors import UsageError
from ..formats.checkpoint import Checkpoint, Entry
from ..phrases import listed
from ..results import Allowed, Check, Finding, Row
from ..sides.models import as_model
from ..sides.proxy import own_function
from ..sides.recordings.scopes import Unavailable
from ..verdict.causes import Cause
from ..verdict.gaps import Gap
from ..verdict.policy import Claim
from ..weights.checkpoints.beside import (
    files_between,
    operators_between,
    placeholders,
    settings_between,
)
from ..weights.checkpoints.constants_and_unread import Account, account_for
from ..weights.checkpoints.crossings import interchangeable
from ..weights.checkpoints.measures import measure
from ..weights.checkpoints.pairs import ENDS, HEAD, RESHAPED, End, Matching, TensorPair
from ..weights.line_up import line_up_checkpoints, line_up_models
from ..weights.live import Live, is_bookkeeping, open_weights, tensor_of
from ..weights.repairs import account, rounding_limit, where
from ..weights.rules import Rules
from .compare import globs, nothing_compared
from .inventory.loading import loading_gaps
from .judging.rows import Leaf, judge_leaf
from .judging.settling import settled

_LABELS = ("reference", "candidate")
# A file does not say which of its tensors are buffers, but these names do.
_STATISTICS = (
    "running_mean",
    "running_var",
    "num_batches_tracked",
    "moving_mean",
    "moving_variance",
)

_Judged = tuple[Row, Finding | None]


@dataclass(frozen=True)
class _Opened:
    """One side of the check."""

    label: str
    end: End
    checkpoint: Checkpoint
    live: Live | None  # if it is a model


def weights(reference: Any, candidate: Any, *, accept: Any = None, **how: Any) -> Check:
    """The check with its verdict. It claims that the two are the same, so a gap is no pass."""
    __tracebackhide__ = True
    claim = Claim.of_sameness(accept)
    return settled([compared_weights(reference, candidate, **how)], claim)[0]


def compared_weights(
    reference: Any,
    candidate: Any,
    *,
    key: str | tuple[str | None, str | None] | None = None,
    ignore: str | Iterable[str] | None = None,
    rules: Rules | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    rounding: str | None = None,
) -> Check:
    """`key` serves both sides, unless it is a pair.

    With `rounding`, the coarser model's precision, values may have two widths.
    """
    __tracebackhide__ = True
    tolerance, patterns = Tolerance(atol, rtol), globs(ignore)
    ref_key, cand_key = _keys(key)
    with ExitStack() as stack:
        ref = _open(reference, "reference", "left", ref_key, patterns)
        stack.enter_context(ref.checkpoint)
        cand = _open(candidate, "candidate", "right", cand_key, patterns)
        stack.enter_context(cand.checkpoint)
        matching, notes, gaps = _lined_up(ref, cand, rules, patterns)
        judged = [_judge(pair, tolerance, ref.checkpoint, rounding) for pair in matching.pairs]
    judged += _unmatched(matching.only_left, ref)
    judged += _unmatched(matching.only_right, cand)
    if not judged:
        judged.append(_nothing_judged(gaps))
    if reference is candidate:
        notes.append("both sides are the very same object")
    gaps += _of_loading(ref, patterns) + _of_loading(cand, patterns)
    rows = tuple(row for row, _ in judged)
    findings = tuple(finding for _, finding in judged if finding)
    check = Check("weights", "weights", rows, findings, tuple(notes), ref=reference, cand=candidate)
    return replace(check, _unjudged=tuple(gaps))


def rows_with_findings(check: Check) -> Iterator[_Judged]:
    """Of a comparison of weights, where each row that fails has one finding, in the same order."""
    findings = iter(check.findings)
    for row in check.rows:
        yield row, None if row.ok else next(findings)


def _keys(key: Any) -> tuple[str | None, ...]:
    keys = tuple(key) if isinstance(key, (tuple, list)) else (key, key)
    if len(keys) != 2 or not all(name is None or isinstance(name, str) for name in keys):
        raise UsageError(f"key={key!r} names no state dict; give a string, or one for each side")
    return keys


def _open(given: Any, label: str, end: End, key: str | None, ignore: tuple[str, ...]) -> _Opened:
    model = as_model(given)
    if not model:
        return _Opened(label, end, open_weights(given, label, key, ignore), None)
    live = Live(model, label)
    return _Opened(label, end, live.checkpoint(), live)


def _lined_up(
    ref: _Opened, cand: _Opened, rules: Rules | None, ignore: tuple[str, ...]
) -> tuple[Matching, list[str], list[Gap]]:
    """What is to be compared, with the notes and the gaps for all that is not."""
    checkpoints = [ref.checkpoint, cand.checkpoint]
    if ref.live and cand.live:
        everything = line_up_models(ref.live, cand.live, rules)
    else:
        everything = line_up_checkpoints(ref.checkpoint, cand.checkpoint, rules)
    rest = account_for(checkpoints, everything, ignore=ignore)
    matching = everything.selected(ignore=ignore)

    notes = list(_on_what_is_ignored(checkpoints, len(everything) - len(matching), ignore))
    notes += _on_the_pairing(everything.ruled_out, matching.pairs)
    notes += _on_the_rest(rest)
    gaps = [*rest.gaps(), *placeholders(matching), *_beside(checkpoints, everything, ignore)]

    are_models = bool(ref.live and cand.live)
    for side in (ref, cand):
        notes += _set_buffers_aside(matching.unmatched(side.end), side, are_models)
    notes += _set_empty_aside(matching)
    if not are_models:
        notes += _on_exchanges(matching.pairs)
    return matching, notes, gaps


def _nothing_judged(gaps: list[Gap]) -> _Judged:
    if gaps:  # nothing differs, and those say why nothing was compared
        return Row("", True), None
    return nothing_compared("no weight is left to compare; name fewer in ignore= or rules=")


def _beside(
    checkpoints: list[Checkpoint], matching: Matching, ignore: tuple[str, ...]
) -> list[Gap]:
    """Other settings or operators are no fault of the weights, but may make another model."""
    differing, lone = settings_between(checkpoints, ignore)
    settings = (setting.as_gap() for setting in (*differing, *lone))
    files = files_between(checkpoints, _LABELS, ignore)
    return [*settings, *files, *operators_between(checkpoints, matching)]


def _of_loading(side: _Opened, ignore: tuple[str, ...]) -> list[Gap]:
    if side.live is None:
        return []
    native = side.live.model.native
    try:
        loading = Loading(*own_function(conventions.loading, native)(native))
    except Unavailable:
        return []
    return list(loading_gaps(loading, side.label, side.live.weights, ignore))


def _on_what_is_ignored(
    checkpoints: list[Checkpoint], count: int, ignore: tuple[str, ...]
) -> Iterator[str]:
    names: list[str] = []
    files: list[str] = []
    for checkpoint in checkpoints:
        names += checkpoint.names
        files += checkpoint.ignored
        if checkpoint.skipped:
            yield f"not compared in {checkpoint.label}: {listed(list(checkpoint.skipped), 8)}"
    if files:
        yield f"ignored files: {listed(list(dict.fromkeys(files)))}"
    if count:
        ignored = dict.fromkeys(name for name in names if named_by(name, ignore))
        yield f"{count} ignored: {listed(list(ignored))}"
    unused = [glob for glob in ignore if not any(named_by(name, [glob]) for name in names)]
    if unused:
        yield f"ignore= matched nothing with {listed(unused)}"


def _on_the_pairing(ruled_out: list[str], pairs: list[TensorPair]) -> Iterator[str]:
    if ruled_out:
        yield f"{len(ruled_out)} left out by rules=: {listed(ruled_out)}"
    how = Counter(word for pair in pairs for word in pair.how)
    if how:
        yield ", ".join(f"{count} {word}" for word, count in how.items())


def _on_the_rest(rest: Account) -> Iterator[str]:
    for label, end in zip(_LABELS, ENDS):
        names = rest.lone_constants[end]
        if names:
            yield f"not compared, as only the {label} keeps such constants: {listed(names)}"
    if rest.identical:
        yield f"not read, but equal byte for byte: {listed(rest.identical)}"


def _on_exchanges(pairs: list[TensorPair]) -> list[str]:
    """Between files, an exchange shows only if the names give it away."""
    examples: dict[tuple[str, str], str] = {}  # one layer stands for all
    for index in sorted(interchangeable(pairs)):
        left, right = pairs[index].left, pairs[index].right
        kind = pattern(layer_of(left.name)), pattern(layer_of(right.name))
        examples.setdefault(kind, f"{left.label} -> {right.label}")
    if not examples:
        return []
    shown = listed(list(examples.values()))
    return [f"paired by value alone, so an exchange would not show: {shown}"]


def _set_buffers_aside(unmatched: list[Entry], side: _Opened, are_models: bool) -> list[str]:
    """Takes out the buffers that a port or a file need not have, and returns a note on them."""
    optional = [entry for entry in unmatched if _is_optional(entry, side, are_models)]
    if not optional:
        return []
    unmatched[:] = [entry for entry in unmatched if entry not in optional]
    leaves = Counter(entry.name.rpartition(".")[2] for entry in optional)
    names = [leaf if count == 1 else f"{leaf} in {count} layers" for leaf, count in leaves.items()]
    return [f"not compared, as only the {side.label} keeps such buffers: {listed(names)}"]


def _is_optional(entry: Entry, side: _Opened, are_models: bool) -> bool:
    if entry.name.endswith("num_batches_tracked"):
        return True
    weight = side.live.weights.get(entry.name) if side.live else None
    if weight is None:
        return False
    # One number, such as a version, is in another model's code. A file may have lost it.
    return is_bookkeeping(weight) or (are_models and weight.buffer and weight.size == 1)


def _set_empty_aside(matching: Matching) -> list[str]:
    """Takes out the pairs that have no values, and returns a note on them."""
    empty = [p for p in matching.pairs if not p.left.size and p.left.shape == p.right.shape]
    if not empty:
        return []
    matching.pairs = [pair for pair in matching.pairs if pair not in empty]
    return [f"{len(empty)} with no values: {listed([pair.left.name for pair in empty])}"]


def _unmatched(entries: list[Entry], side: _Opened) -> Iterator[_Judged]:
    """A file that has no counterpart stands for all its tensors."""
    counts = Counter(entry.file for entry in entries)
    files = [file for file, count in counts.items() if count == side.checkpoint.files.get(file)]
    remedy = "if that is expected, name it in ignore="
    for file in files:
        yield _missing(file, side, f"only the {side.label} has the weights in {file}; {remedy}")
    for entry in entries:
        if entry.file not in files:
            has = f"only the {side.label} has {entry.label!r}, {entry.dtype} {entry.shape}"
            row, finding = _missing(entry.name, side, f"{has}; pair it in rules=, or {remedy}")
            yield replace(row, shape=entry.shape, dtype=entry.dtype), finding


def _missing(name: str, side: _Opened, message: str) -> _Judged:
    row = Row(name, False, cause="structure", detail=message)
    if side.end == "left":
        return row, Finding(name, None, "structure", message=message)
    return row, Finding(None, name, "structure", message=message)


def _judge(
    pair: TensorPair, tolerance: Tolerance, reference: Checkpoint, rounding: str | None
) -> _Judged:
    if pair.flaw == RESHAPED:
        return _scrambled(pair)
    ref, cand = _tensors(pair, rounding)
    leaf = Leaf(pair.right.name, ref, cand)
    verdict = judge_leaf(leaf, tolerance, exact=True)
    row = verdict.row
    only_values_differ = not row.ok and not row.cause
    if only_values_differ and pair.computed and tolerance.given is None:
        tolerance = Tolerance(rounding_limit(ref.values(), coarsest(ref.dtype, cand.dtype)))
        basis = "the rounding of a weight that one side keeps as two"
        row = judge_leaf(leaf, tolerance, exact=True).row
        row = replace(row, allowed=Allowed("derived", tolerance.atol or 0, basis=basis))
    if row.ok:
        return row, None
    if row.cause:
        cause = _as_a_weights_cause(row.cause, verdict.confirmed, ref.shape, cand.shape)
        message, confirmed = row.detail, verdict.confirmed
    else:
        cause, message = _explain(pair, ref, cand, tolerance, reference)
        confirmed = True
    if pair.left.label != pair.right.label:
        message += f" ({pair.right.label} against the reference's {pair.left.label})"
    finding = Finding(pair.left.name, pair.right.name, cause, confirmed, message)
    return replace(row, cause=cause, detail=message), finding


def _tensors(pair: TensorPair, rounding: str | None) -> tuple[Tensor, Tensor]:
    ref, cand = tensor_of(pair.left), tensor_of(pair.right)
    return in_one_dtype(ref, cand, rounding) if rounding else (ref, cand)


def in_one_dtype(ref: Tensor, cand: Tensor, precision: str) -> tuple[Tensor, Tensor]:
    """As the weights of two models are compared. `precision` is the coarser model's."""
    kinds = {kind_of(ref.dtype), kind_of(cand.dtype)}
    if kinds == {"float"}:
        return in_the_coarser_dtype(ref, cand, precision)
    if kinds <= {"integer", "boolean"} and ref.dtype != cand.dtype:  # as a mask in bool and uint8
        return ref.astype("int64"), cand.astype("int64")
    return ref, cand


def _scrambled(pair: TensorPair) -> _Judged:
    left, right = pair.left, pair.right_as_stored
    cause: Cause = "weight-transposed"
    message = (
        f"the candidate's weight was reshaped, not transposed ({right.label} {right.shape} "
        f"against the reference's {left.label} {left.shape})"
    )
    confirmed = measure(left, pair.right).equal
    row = Row(right.name, False, left.shape, left.dtype, cause=cause, detail=message)
    return row, Finding(left.name, right.name, cause, confirmed, message)


def _as_a_weights_cause(
    cause: Cause, confirmed: bool, ref_shape: tuple[int, ...], cand_shape: tuple[int, ...]
) -> Cause:
    """A leaf is judged as an output is, whose causes are not all a weight's."""
    if cause == "layout":
        is_transposed = confirmed and ref_shape == cand_shape[::-1]
        return "weight-transposed" if is_transposed else "shape"
    if ref_shape != cand_shape and cause != "dtype":
        return "shape"
    return cause


def _explain(
    pair: TensorPair, ref: Tensor, cand: Tensor, tolerance: Tolerance, reference: Checkpoint
) -> tuple[Cause, str]:
    explained = account(ref, cand, partial(_agree, tolerance))
    if explained:
        return explained
    values = cand.values()
    message = where(_over(tolerance, ref.values(), values), values)
    neighbour = _equal_neighbour(pair.left.name, values, reference, tolerance)
    if neighbour:
        message += f"; it equals the reference's {neighbour}"
    is_a_buffer = pair.left.buffer or pair.right.buffer or pair.left.name.endswith(_STATISTICS)
    return "buffer-differs" if is_a_buffer else "weight-differs", message


def _equal_neighbour(
    name: str, values: Array, reference: Checkpoint, tolerance: Tolerance
) -> str | None:
    """The weights of nearby layers are cheap to read, and a dropped bias or a swap shows there."""
    if values.min() == values.max():
        return None
    parent = name.rsplit(".", 2)[0] if name.count(".") > 1 else ""
    for entry in reference.entries.values():
        if entry.shape != values.shape or not entry.name.startswith(parent):
            continue
        head = entry.spans()(0, min(entry.size, HEAD))
        if _agree(tolerance, head, values.flat[:HEAD]) and _agree(
            tolerance, entry.values(), values
        ):
            return entry.name
    return None


def _over(tolerance: Tolerance, ref: Array, cand: Array) -> Array:
    """Which elements differ."""
    if tolerance.given is None:
        return np.asarray(ref != cand)
    return np.asarray(~np.isclose(cand, ref, tolerance.rtol or 0, tolerance.atol or 0))


def _agree(tolerance: Tolerance, ref: Array, cand: Array) -> bool:
    if _over(tolerance, ref.flat[:HEAD], cand.flat[:HEAD]).any():
        return False
    return not _over(tolerance, ref, cand).any()
