"""Findings that need no trial: the sides' ids differ, or a layer's result has another shape."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from ..core.tensors import Array
from ..diagnose.site import other_settings
from ..localize.comparison import Comparison
from ..phrases import count
from ..results import Finding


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


def _difference(ref: Array, cand: Array) -> tuple[str, str]:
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
