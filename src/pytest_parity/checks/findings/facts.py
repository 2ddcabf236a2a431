"""Findings that need no trial: other ids, a result of another shape, or a port that stops short."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import dropwhile, takewhile

import numpy as np

from ...backends.recording import is_stock
from ...core.modules import ancestors, is_matrix
from ...core.tensors import Array
from ...diagnose.site import other_settings
from ...localize.comparison import Comparison
from ...phrases import count, listed, short_path
from ...results import Finding
from ...verdict.causes import Cause

# A half-written port may already end in the reference's last norm and projection.
MAX_HEAD = 3


def other_ids(found: Comparison) -> Finding | None:
    """Each side looks up its own input in the same table, and the two inputs differ."""
    calls, integers = found.trace.calls, found.seen.integers
    if len(calls[""]) != 1 or found.calls[""] != 1:
        return None
    for layer, given in integers.items():
        module = found.modules.holder(layer) if layer and given else None
        if module is None or not calls[module][0].integers:
            continue
        ref, cand = next(iter(calls[module][0].integers.values())), given[0]
        inputs = _among(ref, calls[""][0].integers.values()) and _among(cand, integers[""])
        agrees = any(
            m.tap.module == layer and found.kind(m) == "ok" and not m.links[0].alignment.crops
            for m in found.errors
        )
        if inputs and not agrees and not _among(cand, (ref, ref.T)):
            cause, how = _difference(ref, cand)
            message = (
                f"the two sides are given different ids: {how}; check the tokenizers and the calls"
            )
            return Finding(module, layer, cause, message=message)
    return None


def _among(array: Array, others: Iterable[Array]) -> bool:
    return any(np.array_equal(array.reshape(-1), each.reshape(-1)) for each in others)


def _difference(ref: Array, cand: Array) -> tuple[Cause, str]:
    if ref.shape == cand.shape:
        at = tuple(np.argwhere(ref != cand)[0].tolist())
        return "inputs", f"at {at} the reference has {ref[at]} and the candidate {cand[at]}"
    for side, longer, shorter in (("candidate", cand, ref), ("reference", ref, cand)):
        more = longer.shape[-1] - shorter.shape[-1] if longer.ndim and shorter.ndim else 0
        for end, kept in (("front", slice(more, None)), ("end", slice(-more))) if more > 0 else ():
            if np.array_equal(longer[..., kept], shorter):
                return "shape", f"the {side} has {count(more, 'token')} more, at the {end}"
    return "shape", f"the reference's have the shape {ref.shape}, and the candidate's {cand.shape}"


def other_shape(found: Comparison, outputs_fit: bool) -> Finding | None:
    """Unless the port makes up for it, as by cropping later."""
    seen = found.seen.misshapen
    if seen is None:
        return None
    if outputs_fit and any(found.kind(match) == "ok" for match in [*found.errors][seen.after :]):
        return None
    ref, result = found.modules.ref.by_path[seen.counterpart.layer], seen.counterpart.main("out")
    message = (
        f"on the same input, its result has the shape {seen.shape}, and the reference's "
        f"{result and result.shape}"
    )
    details = (*other_settings(ref, found.modules.cand.by_path[seen.module]),)
    return Finding(ref.path, seen.module, "shape", message=message, details=details)


def stops_short(found: Comparison) -> tuple[Finding, bool] | None:
    """Where a port agrees until it runs out of layers, and whether it ends there or has a head."""
    matches = takewhile(lambda match: found.kind(match) != "fault", found.errors)
    sound = [m for m in matches if found.kind(m) == "ok" and m.origin.tap.edge == "out"]
    last = max(sound, key=lambda match: match.activation.index, default=None)
    crashed = found.raised and found.raised.summary != NotImplementedError.__name__
    if last is None or not last.origin.tap.module or crashed:
        return None
    modules, through = found.modules, last.origin.tap.module
    calls = sorted((c for each in found.trace.calls.values() for c in each), key=lambda c: c.time)
    later = dict.fromkeys(call.layer for call in calls if call.time > last.activation.index)
    ran = [*dropwhile(lambda path: path != through, found.calls)]
    head = [p for p in ran if modules.cand.by_path[p].weights and through not in ancestors(p)]
    done = {modules.holder(path) for path in head}
    present = {modules.holder(path) for path in found.calls}
    lacking = [path for path in later if path not in present and path in modules.held]
    matrices = [path for path in lacking if any(map(is_matrix, modules.held[path]))]
    if len(matrices) <= bool(head) or None in done or len(head) > MAX_HEAD:
        return None
    # It is named by the outermost numbered block that the reference has finished too.
    own, theirs = (
        [p for p in ancestors(m) if p[-1:].isdigit()] for m in (through, last.activation.tap.module)
    )
    finished = [p for p in theirs if not any(each.startswith(f"{p}.") for each in later)]
    through = [through, *own[: len(finished)]][-1]
    outer = [path for path in later if later.keys().isdisjoint([*ancestors(path)][1:])]
    named = [f"{path} ({modules.ref.by_path[path].type})" for path in outer if path not in done]
    message = f"the port agrees through `{through}`; next in the reference: {listed(named, 3)}"
    source = modules.ref.by_path[outer[0]].source
    details = (f"{outer[0]} runs {short_path(source)}",) if source and not is_stock(source) else ()
    return Finding(outer[0], through, "incomplete", message=message, details=details), not head
