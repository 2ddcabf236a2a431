"""A few steps of decoding, for a pair whose libraries say how each keeps its cache."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ... import backends
from ...backends import conventions
from ...backends.conventions import Interface
from ...core.settings import lengths_named
from ...core.tensors import Array
from ...inputs.variations import FIRST_PLAIN_ID
from ...sides.recordings.archive import Archive
from ...sides.recordings.scopes import Unavailable, off_the_record
from ...verdict.gaps import Gap
from ...verdict.kinds import GapKind
from ..decode import decode
from ..decoding.stepper import Decoded
from .examination import Examination
from .pair import Pair

STEPS, PROMPT = 6, 8
# Decoding is made to cross the end of a window up to this long.
MAX_WINDOW = 512
LABEL = "decoding"


class DecodingPlan(NamedTuple):
    """Stored data. It is made from what both models declare."""

    name: str  # of the input that grows
    prompt: Array
    steps: int
    pads: list[int]
    has_an_encoder: bool  # whose inputs stay as they are


class KeptDecoding(NamedTuple):
    """Stored data."""

    plan: DecodingPlan
    decoded: tuple[Any, ...] = ()  # the fields of the reference's `Decoded`
    failure: str = ""  # why the reference cannot be made to decode


def with_decoding(examination: Examination) -> Examination:
    plan = _plan(examination.pair)
    if plan is None:
        return examination
    kept = _kept_or_new(examination.archive, plan)
    if kept.failure:
        return examination.with_gaps(Gap(GapKind.DECODING, facts=(kept.failure,)))
    plan, decoded = DecodingPlan(*kept.plan), Decoded(*kept.decoded)
    criteria = replace(examination.request.criteria, mask=None)
    with off_the_record():
        ref_step, cand_step = (_step_function(examination.pair, index, plan) for index in (0, 1))
        check = decode(ref_step, cand_step, plan.prompt, plan.steps, criteria, decoded)
    failure = next((f.message for f in check.findings if "reference" in f._raised), "")
    plain_data = decoded.logits, decoded.reruns, decoded.can_restart
    examination.archive.keep(LABEL, lambda: KeptDecoding(plan, plain_data, failure))
    if failure:
        return examination.with_gaps(Gap(GapKind.DECODING, facts=(failure,)))
    return examination.with_check(check)


def _kept_or_new(archive: Archive, plan: DecodingPlan) -> KeptDecoding:
    try:
        return KeptDecoding(*archive.kept(LABEL))
    except Unavailable:
        return KeptDecoding(plan)


def _plan(pair: Pair) -> DecodingPlan | None:
    """None for models that do not decode."""
    interfaces = [model.interface for model in pair.models]
    takes = pair.first.routes[0]
    by_role = {slot.role: takes[slot.name][0] for slot in interfaces[0].slots if slot.name in takes}
    name = by_role.get("target") or by_role.get("tokens")
    gives_logits = any(route[0] == "logits" for gives in pair.gives for route in gives.values())
    if not (name and gives_logits and _both_may_decode(interfaces)):
        return None
    has_an_encoder = "target" in by_role
    length = 1 if has_an_encoder else _prompt_length(interfaces)
    tokens = backends.export(pair.first.inputs[name]).values()
    usable = max(tokens.shape[1] - 1, 1)  # the last may be the end's
    prompt = tokens[:, np.arange(length) % usable]
    pads = [interface.ids["pad"] for interface in interfaces if "pad" in interface.ids]
    return DecodingPlan(name, prompt, STEPS, pads, has_an_encoder)


def _both_may_decode(interfaces: list[Interface]) -> bool:
    """A graph names no task, and is taken to do what its partner does."""
    if not any(interface.decodes for interface in interfaces):
        return False
    return all(interface.decodes or not interface.task for interface in interfaces)


def _prompt_length(interfaces: list[Interface]) -> int:
    """So that the steps cross the end of the shortest window, within the models' limits."""
    windows = [
        length.value
        for interface in interfaces
        for length in lengths_named(interface.settings, ())
        if length.window and length.value <= MAX_WINDOW
    ]
    wanted = max(PROMPT, min(windows, default=0) - STEPS // 2)
    limits = [interface.longest - STEPS - 2 for interface in interfaces if interface.longest]
    return max(1, min([wanted, *limits]))


def _step_function(pair: Pair, index: int, plan: DecodingPlan) -> Callable[[Any], Any]:
    function, model = pair.models[index].function(conventions.step), pair.models[index].model
    takes, name, pads = pair.first.routes[index], plan.name, plan.pads
    inputs = pair.first.inputs if plan.has_an_encoder else {}
    fixed = {key: value for key, value in inputs.items() if key != name}
    state: dict[str, Any] = {}

    def step(tokens: Any) -> Any:
        # A model may choose the padding's id, which only some libraries hide.
        ids = backends.export(tokens).values().copy()
        ids[:, 1:][np.isin(ids[:, 1:], pads)] = FIRST_PLAIN_ID
        return function(model, {**fixed, name: ids}, takes, name, state)

    return step
