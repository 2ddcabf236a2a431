"""Compares the parameters and buffers of models, state dicts or checkpoint files."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from ..backends import conventions
from ..backends.shipments import Loading
from ..core.modules import Weight
from ..core.names import layer_of, named_by, pattern
from ..core.tensors import Array, Tensor, coarsest, kind_of
from ..core.tolerances import Tolerance, in_the_coarser_dtype
from ..errors import UsageError
from ..formats.checkpoint import Checkpoint, Entry
from ..formats.dtypes import CODED
from ..phrases import listed
from ..results import Allowed, Check, Finding, Row
from ..sides.models import as_model
from ..sides.proxy import own_function
from ..sides.recordings.scopes import Unavailable
from ..verdict.causes import Cause
from ..verdict.gaps import Gap
from ..verdict.policy import Claim
from ..weights.accounting import Account, account_for
from ..weights.aligning import align_checkpoints, align_models
from ..weights.ambiguities import is_bookkeeping
from ..weights.beside import files_between, operators_between, placeholders, settings_between
from ..weights.crossings import interchangeable
from ..weights.live import Live, open_weights
from ..weights.measures import measure
from ..weights.pairs import RESHAPED, Matching, Pair
from ..weights.repairs import account, rounding_limit, where
from ..weights.rules import Rules
from .compare import globs, nothing_compared
from .inventory.loading import loading_gaps
from .rows import Leaf, judge_leaf
from .settling import settled

_SIDES = ("reference", "candidate")
# A file does not say which of its tensors are buffers, but these names do.
_STATISTICS = (
    "running_mean",
    "running_var",
    "num_batches_tracked",
    "moving_mean",
    "moving_variance",
)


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
    rounding: bool = False,
) -> Check:
    """`key` serves both sides, unless it is a pair. With `rounding`, floats may have two widths."""
    __tracebackhide__ = True
    tolerance, patterns = Tolerance(atol, rtol), globs(ignore)
    keys = tuple(key) if isinstance(key, (tuple, list)) else (key, key)
    if len(keys) != 2 or not all(each is None or isinstance(each, str) for each in keys):
        raise UsageError(f"key={key!r} names no state dict; give a string, or one for each side")
    with ExitStack() as stack:
        lives, opened = [], []
        for value, label, its_key in zip((reference, candidate), _SIDES, keys):
            model = as_model(value)
            lives.append(live := Live(model, label) if model else None)
            checkpoint = (
                live.checkpoint() if live else open_weights(value, label, its_key, patterns)
            )
            opened.append(stack.enter_context(checkpoint))
        if lives[0] and lives[1]:
            everything = align_models(lives[0], lives[1], rules)
        else:
            everything = align_checkpoints(opened[0], opened[1], rules)
        rest = account_for(opened, everything, ignore=patterns)
        matching = everything.selected(ignore=patterns)
        notes = _notes(opened, everything, matching, patterns)
        notes += _accounted(rest)
        gaps = [*rest.gaps(), *placeholders(matching), *_beside(opened, everything, patterns)]
        notes += _set_aside(matching, lives)
        notes += [] if all(lives) else _unvouched(matching.pairs)
        results = [_judge(pair, tolerance, opened[0], rounding) for pair in matching.pairs]
    results += _alone(matching.only_left, 0, opened[0])
    results += _alone(matching.only_right, 1, opened[1])
    if not results and gaps:  # nothing differs, and those say why nothing was compared
        results = [(Row("", True), None)]
    elif not results:
        results = [
            nothing_compared("no weight is left to compare; name fewer in ignore= or rules=")
        ]
    notes += ["both sides are the very same object"] * (reference is candidate)
    rows = tuple(row for row, _ in results)
    findings = tuple(finding for _, finding in results if finding)
    check = Check("weights", "weights", rows, findings, tuple(notes), ref=reference, cand=candidate)
    for live in filter(None, lives):
        gaps += _of_loading(live, patterns)
    return replace(check, _unjudged=tuple(gaps))


def _beside(opened: list[Checkpoint], matching: Matching, ignore: tuple[str, ...]) -> list[Gap]:
    """Other settings or operators are no fault of the weights, but may make another model."""
    differing, lone = settings_between(opened, ignore)
    settings = (setting.as_gap() for setting in (*differing, *lone))
    files = files_between(opened, _SIDES, ignore)
    return [*settings, *files, *operators_between(opened, matching)]


def _of_loading(live: Live, ignore: tuple[str, ...]) -> list[Gap]:
    native = live.model.native
    try:
        loading = Loading(*own_function(conventions.loading, native)(native))
    except Unavailable:
        return []
    return list(loading_gaps(loading, live.label, live.weights, ignore))


def _notes(
    opened: list[Checkpoint], everything: Matching, matching: Matching, patterns: tuple[str, ...]
) -> list[str]:
    notes = [
        f"not compared in {checkpoint.label}: {listed(list(checkpoint.skipped), 8)}"
        for checkpoint in opened
        if checkpoint.skipped
    ]
    names = [name for checkpoint in opened for name in checkpoint.names]
    if files := [name for checkpoint in opened for name in checkpoint.ignored]:
        notes.append(f"ignored files: {listed(list(dict.fromkeys(files)))}")
    if count := len(everything) - len(matching):
        ignored = dict.fromkeys(name for name in names if named_by(name, patterns))
        notes.append(f"{count} ignored: {listed(list(ignored))}")
    if unused := [glob for glob in patterns if not any(named_by(name, [glob]) for name in names)]:
        notes.append(f"ignore= matched nothing with {listed(unused)}")
    notes += [
        f"{len(everything.ruled_out)} left out by rules=: {listed(everything.ruled_out)}"
    ] * bool(everything.ruled_out)
    how = Counter(word for pair in matching.pairs for word in pair.how)
    return notes + [", ".join(f"{count} {word}" for word, count in how.items())] * bool(how)


def _accounted(rest: Account) -> list[str]:
    notes = [
        f"not compared, as only the {label} keeps such constants: {listed(names)}"
        for label, names in zip(_SIDES, rest.lone_constants)
        if names
    ]
    identical = f"not read, but equal byte for byte: {listed(rest.identical)}"
    return notes + [identical] * bool(rest.identical)


def _unvouched(pairs: list[Pair]) -> list[str]:
    """Between files, an exchange shows only if the names give it away."""
    first: dict[tuple[str, str], str] = {}  # one layer stands for all
    for pair in map(pairs.__getitem__, sorted(interchangeable(pairs))):
        kind = pattern(layer_of(pair.left.name)), pattern(layer_of(pair.right.name))
        first.setdefault(kind, f"{pair.left.label} -> {pair.right.label}")
    note = f"paired by value alone, so an exchange would not show: {listed(list(first.values()))}"
    return [note] if first else []


def _set_aside(matching: Matching, lives: list[Live | None]) -> list[str]:
    """Takes out what has no values, and the buffers that a port or a file need not have."""

    def is_optional(weight: Weight) -> bool:
        # One number, such as a version, is in another model's code. A file may have lost it.
        return is_bookkeeping(weight) or (weight.buffer and weight.size == 1 and all(lives))

    notes = []
    for label, live, rest in zip(_SIDES, lives, (matching.only_left, matching.only_right)):
        unmatched = [
            entry
            for entry in rest
            if entry.name.endswith("num_batches_tracked")
            or (live and entry.name in live.weights and is_optional(live.weights[entry.name]))
        ]
        if unmatched:
            rest[:] = [entry for entry in rest if entry not in unmatched]
            leaves = Counter(entry.name.rpartition(".")[2] for entry in unmatched)
            names = listed([leaf + f" in {n} layers" * (n > 1) for leaf, n in leaves.items()])
            notes.append(f"not compared, as only the {label} keeps such buffers: {names}")
    if empty := [p for p in matching.pairs if not p.left.size and p.left.shape == p.right.shape]:
        matching.pairs = [pair for pair in matching.pairs if pair not in empty]
        notes.append(f"{len(empty)} with no values: {listed([pair.left.name for pair in empty])}")
    return notes


def _alone(entries: list[Entry], side: int, checkpoint: Checkpoint) -> list[tuple[Row, Finding]]:
    """A file that has no counterpart stands for all its tensors."""
    counts = Counter(entry.file for entry in entries)
    files = [name for name, count in counts.items() if count == checkpoint.files.get(name)]
    remedy = "if that is expected, name it in ignore="
    return [
        *(
            _missed(f, side, f"only the {_SIDES[side]} has the weights in {f}; {remedy}")
            for f in files
        ),
        *(_unpaired(entry, side) for entry in entries if entry.file not in files),
    ]


def _missed(name: str, side: int, message: str) -> tuple[Row, Finding]:
    places = (None, name) if side else (name, None)
    row = Row(name, False, cause="structure", detail=message)
    return row, Finding(places[0], places[1], "structure", message=message)


def _unpaired(entry: Entry, side: int) -> tuple[Row, Finding]:
    message = (
        f"only the {_SIDES[side]} has {entry.label!r}, {entry.dtype} {entry.shape}; pair it in "
        "rules=, or if that is expected, name it in ignore="
    )
    row, finding = _missed(entry.name, side, message)
    return replace(row, shape=entry.shape, dtype=entry.dtype), finding


def _tensor(entry: Entry) -> Tensor:
    return Tensor.of(entry.values()) if entry.dtype in CODED else Tensor(entry.load(), entry.dtype)


def _scrambled(pair: Pair) -> tuple[Row, Finding]:
    left, right = pair.left, pair.right.base or pair.right
    cause: Cause = "weight-transposed"
    message = (
        f"the candidate's weight was reshaped, not transposed ({right.label} {right.shape} "
        f"against the reference's {left.label} {left.shape})"
    )
    confirmed = measure(left, pair.right).equal
    row = Row(right.name, False, left.shape, left.dtype, cause=cause, detail=message)
    return row, Finding(left.name, right.name, cause, confirmed, message)


def _judge(
    pair: Pair, tolerance: Tolerance, reference: Checkpoint, rounding: bool
) -> tuple[Row, Finding | None]:
    if pair.flaw == RESHAPED:
        return _scrambled(pair)
    ref, cand = _tensor(pair.left), _tensor(pair.right)
    if rounding and kind_of(ref.dtype) == kind_of(cand.dtype) == "float":
        ref, cand = in_the_coarser_dtype(ref, cand)
    leaf = Leaf(pair.right.name, ref, cand)
    verdict = judge_leaf(leaf, tolerance, exact=True)
    row, confirmed = verdict.row, verdict.confirmed
    if pair.computed and not row.ok and not row.cause and tolerance.given is None:
        tolerance = Tolerance(rounding_limit(ref.values(), coarsest(ref.dtype, cand.dtype)))
        basis = "the rounding of a weight that one side keeps as two"
        row = judge_leaf(leaf, tolerance, exact=True).row
        row = replace(row, allowed=Allowed("derived", tolerance.atol or 0, basis=basis))
    if row.ok:
        return row, None
    cause, message = row.cause, row.detail
    if cause == "layout":
        cause = "weight-transposed" if confirmed and ref.shape == cand.shape[::-1] else "shape"
    elif cause and ref.shape != cand.shape and cause != "dtype":
        cause = "shape"
    elif not cause:
        (cause, message), confirmed = _explain(pair, ref, cand, tolerance, reference), True
    if pair.left.label != pair.right.label:
        message += f" ({pair.right.label} against the reference's {pair.left.label})"
    finding = Finding(pair.left.name, pair.right.name, cause, confirmed, message)
    return replace(row, cause=cause, detail=message), finding


def _explain(
    pair: Pair, ref: Tensor, cand: Tensor, tolerance: Tolerance, reference: Checkpoint
) -> tuple[Cause, str]:
    def over(a: Array, b: Array) -> Array:
        if tolerance.given is None:
            return np.asarray(a != b)
        return np.asarray(~np.isclose(b, a, tolerance.rtol or 0, tolerance.atol or 0))

    def agree(a: Array, b: Array) -> bool:
        return not (over(a.flat[:64], b.flat[:64]).any() or over(a, b).any())

    if found := account(ref, cand, agree):
        return found
    values = cand.values()
    buffer = pair.left.buffer or pair.right.buffer or pair.left.name.endswith(_STATISTICS)
    message = where(over(ref.values(), values), values)
    # Its layer's other weights are cheap to read, and a dropped bias or a swap shows there.
    parent = pair.left.name.rsplit(".", 2)[0] if pair.left.name.count(".") > 1 else ""
    for other in reference.entries.values() if values.min() != values.max() else ():
        near = other.shape == cand.shape and other.name.startswith(parent)
        if (
            near
            and agree(other.spans()(0, min(other.size, 64)), values.flat[:64])
            and agree(other.values(), values)
        ):
            message += f"; it equals the reference's {other.name}"
            break
    return "buffer-differs" if buffer else "weight-differs", message
