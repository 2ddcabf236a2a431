"""Findings that need no trial: other ids, a result of another shape, or NaN on both sides."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

import numpy as np

from ...core.tensors import Array
from ...core.trace import Call
from ...diagnose.site import other_settings
from ...localize.comparison import Comparison, Misshapen
from ...phrases import count
from ...results import Finding
from ...verdict.causes import Cause
from .sources import source_of


def other_ids(comparison: Comparison, outputs_fit: bool) -> Finding | None:
    """Each side looks up its own input in the same table, and the two inputs differ."""
    ref_calls = comparison.trace.calls
    # A side that is called in pieces, or step by step, has only some of its ids in its first call.
    if len(ref_calls[""]) != 1 or comparison.calls[""] != 1:
        return None
    for layer, cand_integers in comparison.seen.integers.items():
        if not layer or not cand_integers:
            continue
        module = comparison.modules.holder(layer)
        if module is None or not ref_calls[module][0].integers:
            continue
        ref, cand = next(iter(ref_calls[module][0].integers.values())), cand_integers[0]
        lacks_only_pads = _lacks_only_pads(ref, cand, ref_calls[module][0], comparison)
        if outputs_fit and (lacks_only_pads or _has_more_pads(ref, cand) or _are_packed(ref, cand)):
            continue
        if _are_other_inputs(ref, cand, comparison) and not _result_agrees(layer, comparison):
            cause, how = _difference(ref, cand)
            message = (
                f"the two sides are given different ids: {how}; check the tokenizers and the calls"
            )
            return Finding(module, layer, cause, message=message)
    return None


def _are_other_inputs(ref: Array, cand: Array, comparison: Comparison) -> bool:
    """Ids that a model computes, such as positions, are no inputs. A wrong one is a fault."""
    ref_inputs = comparison.trace.calls[""][0].integers.values()
    if not _is_among(ref, ref_inputs) or not _is_among(cand, comparison.seen.integers[""]):
        return False
    return not _is_among(cand, (ref, ref.T))  # a port may be time-major


def _are_packed(ref: Array, cand: Array) -> bool:
    """Whether one side has the other's ids in other rows, perhaps without their padding."""
    if ref.shape[:-1] == cand.shape[:-1]:
        return False
    fewer, more = sorted(
        (Counter(ids.reshape(-1).tolist()) for ids in (ref, cand)), key=Counter.total
    )
    return fewer <= more


def _lacks_only_pads(ref: Array, cand: Array, lookup: Call, comparison: Comparison) -> bool:
    """Whether the candidate has cut its rows after the last id that any output depends on."""
    result = lookup.main("out")
    mask = comparison.masks.get(result.index) if result else None
    if result is None or mask is None or ref.ndim != 2 or result.shape[:2] != ref.shape:
        return False
    length = cand.shape[-1]
    counted = np.broadcast_to(mask, result.shape)
    return np.array_equal(ref[:, :length], cand) and not counted[:, length:].any()


def _has_more_pads(ref: Array, cand: Array) -> bool:
    """Whether the candidate's rows go on with the id that fills the reference's shorter rows."""
    if ref.ndim != 2 or cand.ndim != 2 or not np.array_equal(cand[:, : ref.shape[1]], ref):
        return False
    more = np.unique(cand[:, ref.shape[1] :])
    if more.size != 1:
        return False
    padded_rows = int(np.count_nonzero(ref[:, -1] == more[0]))
    return 0 < padded_rows < len(ref)


def _is_among(array: Array, arrays: Iterable[Array]) -> bool:
    return any(np.array_equal(array.reshape(-1), known.reshape(-1)) for known in arrays)


def _result_agrees(layer: str, comparison: Comparison) -> bool:
    """As a whole: with one token more, a crop of it agrees all the same."""
    return any(
        match.tap.module == layer and not match.links[0].alignment.crops
        for match in comparison.judged("ok")
    )


def _difference(ref: Array, cand: Array) -> tuple[Cause, str]:
    if ref.shape == cand.shape:
        at = tuple(np.argwhere(ref != cand)[0].tolist())
        return "inputs", f"at {at} the reference has {ref[at]} and the candidate {cand[at]}"
    if extra := _extra_tokens(cand, ref):
        return "shape", f"the candidate has {extra}"
    if extra := _extra_tokens(ref, cand):
        return "shape", f"the reference has {extra}"
    return "shape", f"the reference's have the shape {ref.shape}, and the candidate's {cand.shape}"


def _extra_tokens(longer: Array, shorter: Array) -> str | None:
    """In words, if one only has more at an end, as from a tokenizer that adds a first token."""
    if not longer.ndim or not shorter.ndim:
        return None
    more = longer.shape[-1] - shorter.shape[-1]
    if more <= 0:
        return None
    if np.array_equal(longer[..., more:], shorter):
        return f"{count(more, 'token')} more, at the front"
    if np.array_equal(longer[..., :-more], shorter):
        return f"{count(more, 'token')} more, at the end"
    return None


def other_shape(misshapen: Misshapen, comparison: Comparison, outputs_fit: bool) -> Finding | None:
    """None if the port makes up for it, as by cropping later."""
    later = list(comparison.errors)[misshapen.after :]
    if outputs_fit and any(comparison.kind(match) == "ok" for match in later):
        return None
    ref = comparison.modules.ref.by_path[misshapen.counterpart.layer]
    cand = comparison.modules.cand.by_path[misshapen.module]
    ref_result = misshapen.counterpart.main("out")
    ref_shape = ref_result.shape if ref_result else None
    message = (
        f"on the same input, its result has the shape {misshapen.shape}, and the reference's "
        f"{ref_shape}"
    )
    return Finding(
        ref.path,
        cand.path,
        "shape",
        message=message,
        details=tuple(other_settings(ref, cand)),
        source=source_of(cand.path, comparison.modules.cand),
    )


def shared_nan(comparison: Comparison) -> Finding | None:
    """The first NaN of the reference's, which a faithful port has too. It fails any comparison."""
    activations = comparison.trace.activations
    first = next((one for one in activations if np.isnan(one.kept.get()).any()), None)
    if first is None:
        return None
    if not first.tap.module and first.tap.edge == "in":
        return Finding("", "", "non-finite", message="both sides are given an input with NaN in it")
    layer = first.tap.module if first.tap.edge == "out" else first.enclosing
    match = next((match for match in comparison.errors if match.activation is first), None)
    message = "the reference's own values turn to NaN here; check its weights and its inputs"
    return Finding(layer, match.cand_place if match else None, "non-finite", message=message)
