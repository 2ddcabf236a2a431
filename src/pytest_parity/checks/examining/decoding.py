"""A few steps of decoding, for a pair whose libraries say how each keeps its cache."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ... import backends
from ...backends import conventions
from ...backends.conventions import Interface
from ...core.settings import lengths_named
from ...core.tensors import Array
from ...inputs.variations import FIRST_PLAIN_ID
from ...results import Check
from ...sides.recordings.archive import Archive
from ...sides.recordings.scopes import Unavailable, off_the_record
from ...verdict.gaps import Gap
from ...verdict.kinds import GapKind
from ..decode import decode
from ..decoding.stepper import Decoded
from .cached_steps import placed_in_steps, uneven_batch
from .examination import Examination
from .pair import Pair

STEPS, PROMPT = 6, 8
# Decoding is made to cross the end of a window up to this long.
MAX_WINDOW = 512
LABEL = "decoding"
# The first that the reference takes. T5 tells distances apart up to 128.
LONG_PROMPTS, STEPS_AFTER_LONG_PROMPT = (140, 40, 8), 3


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
    pair = examination.pair
    plan = _plan(pair)
    if plan is None:
        return examination.with_gaps(*_of_unrun_step_graphs(pair))
    fixed = pair.first.inputs if plan.has_an_encoder else {}
    outcome = _decoded(examination, LABEL, plan, fixed)
    if isinstance(outcome, Gap):
        return examination.with_gaps(outcome)
    if _step_graphs(pair) and not outcome.differs:
        return _with_harder_decoding(examination, plan, outcome)
    if plan.has_an_encoder:  # its next port may be such graphs
        examination.archive.rehearse(lambda: _with_harder_decoding(examination, plan, outcome))
    return examination.with_check(outcome)


def _step_graphs(pair: Pair) -> list[str]:
    graphs = [model for model in pair.models if model.interface.rigid]
    return [model.shipment.step_graph for model in graphs if model.shipment.step_graph]


def _of_unrun_step_graphs(pair: Pair) -> list[Gap]:
    whys = (f"the two give no logits to step {name} by" for name in _step_graphs(pair))
    return [Gap(GapKind.DECODING, facts=(why,)) for why in whys]


def _with_harder_decoding(
    examination: Examination, plan: DecodingPlan, usual: Check
) -> Examination:
    """No probe reaches the graph for cached steps, so it gets a long past and a padded batch."""
    fixed, rows = uneven_batch(examination.pair, examination.request.padding_side)
    fixed = fixed if plan.has_an_encoder else {}
    tokens = backends.export(examination.pair.first.inputs[plan.name]).values()[rows]
    refusals = []
    for length in LONG_PROMPTS:
        harder = plan._replace(prompt=_prompt_of(tokens, length), steps=STEPS_AFTER_LONG_PROMPT)
        outcome = _decoded(examination, (LABEL, length), harder, fixed)
        if isinstance(outcome, Gap):
            refusals.append(outcome)
            continue
        tried = f"{len(rows)} uneven rows after {length} tokens"
        if outcome.differs:
            return examination.with_check(_noted(outcome, f"it differs only with {tried}"))
        return examination.with_check(_noted(usual, f"also tried: {tried}"))
    return examination.with_check(usual).with_gaps(refusals[-1])


def _noted(check: Check, note: str) -> Check:
    return replace(check, notes=(note, *check.notes))


def _decoded(
    examination: Examination, label: Any, plan: DecodingPlan, fixed: Mapping[str, Any]
) -> Check | Gap:
    """A gap if the reference cannot be made to decode. `fixed` are its encoder's inputs."""
    kept = _kept_or_new(examination.archive, label, plan)
    if kept.failure:
        return Gap(GapKind.DECODING, facts=(kept.failure,))
    plan, decoded = DecodingPlan(*kept.plan), Decoded(*kept.decoded)
    criteria = replace(examination.request.criteria, mask=None)
    pair = examination.pair
    with off_the_record():
        ref_step, cand_step = (_step_function(pair, index, plan, fixed) for index in (0, 1))
        check = decode(ref_step, cand_step, plan.prompt, plan.steps, criteria, decoded)
    failure = next((f.message for f in check.findings if "reference" in f._raised), "")
    plain_data = decoded.logits, decoded.reruns, decoded.can_restart
    examination.archive.keep(label, lambda: KeptDecoding(plan, plain_data, failure))
    if failure:
        return Gap(GapKind.DECODING, facts=(failure,))
    # A graph's cache has nodes of its own, which no search on whole inputs has run.
    if check.findings and pair.models[1].interface.rigid:
        chosen = [logits.values().argmax(-1) for logits in decoded.logits]
        tokens = np.column_stack([plan.prompt, *chosen[: check.findings[0].call or 0]])
        inputs = {**fixed, plan.name: _without_pads(tokens, plan.pads)}
        return placed_in_steps(check, pair, inputs, plan.name, plan.prompt.shape[1], criteria)
    return check


def _kept_or_new(archive: Archive, label: Any, plan: DecodingPlan) -> KeptDecoding:
    try:
        return KeptDecoding(*archive.kept(label))
    except Unavailable:
        return KeptDecoding(plan)


def _plan(pair: Pair) -> DecodingPlan | None:
    """None for models that do not decode."""
    interfaces = [model.interface for model in pair.models]
    by_role = pair.inputs_by_role
    name = by_role.get("target") or by_role.get("tokens")
    if not (name and _gives_logits(pair) and _both_may_decode(interfaces)):
        return None
    has_an_encoder = "target" in by_role
    length = 1 if has_an_encoder else _prompt_length(interfaces)
    tokens = backends.export(pair.first.inputs[name]).values()
    pads = [interface.ids["pad"] for interface in interfaces if "pad" in interface.ids]
    return DecodingPlan(name, _prompt_of(tokens, length), STEPS, pads, has_an_encoder)


def _gives_logits(pair: Pair) -> bool:
    return any(route[0] == "logits" for gives in pair.gives for route in gives.values())


def _prompt_of(tokens: Array, length: int) -> Array:
    usable = max(tokens.shape[1] - 1, 1)  # the last may be the end's
    return tokens[:, np.arange(length) % usable]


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


def _step_function(
    pair: Pair, index: int, plan: DecodingPlan, inputs: Mapping[str, Any]
) -> Callable[[Any], Any]:
    function, model = pair.models[index].function(conventions.step), pair.models[index].model
    takes, name, pads = pair.first.routes[index], plan.name, plan.pads
    fixed = {key: value for key, value in inputs.items() if key != name}
    views, seed = pair.sides[index].views, pair.sides[index].seed
    state: dict[str, Any] = {}

    def step(tokens: Any) -> Any:
        given = {**fixed, name: _without_pads(tokens, pads)}
        # A model that samples in its forward pass does so in each step too.
        with nullcontext() if seed is None else backends.seeded(seed):
            logits = function(model, given, takes, name, state)
        for view in views:
            logits = view(logits)
        return logits

    return step


def _without_pads(tokens: Any, pads: list[int]) -> Array:
    """A model may choose the padding's id, which only some libraries hide."""
    ids = backends.export(tokens).values().copy()
    ids[:, 1:][np.isin(ids[:, 1:], pads)] = FIRST_PLAIN_ID
    return ids
