"""One raw input for the processors of two models, and the verdict on what they make of it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Final

from ... import backends
from ...backends import conventions
from ...backends.conventions import Slot
from ...backends.prompter import WAYS
from ...core.roles import Role
from ...core.trees import map_leaves
from ...errors import first_line
from ...inputs import chats, raw
from ...inputs.prompts import media_of
from ...inputs.shipped import ShippedModel
from ...results import Check, Finding, Row
from ...sides.recordings.scopes import Unavailable
from ..compare import Criteria, judge
from ..probing.kept_runs import SHAPE_OF
from ..probing.sketches import sample_of

NAME: Final = "processor"
# A recording keeps so many values of each tensor. A wrong setting changes nearly all of them.
KEPT_VALUES = 4096
_CHATS = {
    "image": (chats.one_picture, chats.several_pictures, chats.text_alone),
    "audio": (chats.one_sound, chats.several_sounds, chats.text_alone),
}

# What a processor made, or else why it refused.
Result = dict[str, Any] | str
Changes = dict[str, Any]  # to a processor's settings, by their flat names


@dataclass(frozen=True)
class ProcessorRun:
    name: str  # of the input, in words. It is stored data
    # With these changes to its settings. It raises if the processor refuses.
    process: Callable[[ShippedModel, Changes], Any]

    def comparison(self, reference: ShippedModel, candidate: ShippedModel) -> Comparison:
        try:
            return Comparison(self, candidate, self.result(reference, {}), is_sampled=False)
        except Unavailable:
            kept = reference.archive.kept((NAME, self.name))
            return Comparison(self, candidate, kept, is_sampled=True)

    def keep(self, reference: ShippedModel) -> None:
        reference.archive.keep((NAME, self.name), lambda: _sampled(self.result(reference, {})))

    def result(self, model: ShippedModel, changes: Changes) -> Result:
        try:
            return dict(self.process(model, changes))
        except Unavailable:
            raise
        except Exception as error:  # each processor refuses in its own way
            return first_line(error)


@dataclass(frozen=True)
class Comparison:
    """What the reference's processor made, to hold against the candidate's under any settings."""

    run: ProcessorRun
    candidate: ShippedModel
    ref: Result
    is_sampled: bool  # as in a recording

    @property
    def reference_refuses(self) -> bool:
        return isinstance(self.ref, str)

    def verdict(self, changes: Changes) -> Check | None:
        """With these changes to the candidate's settings. None if both refuse the input."""
        cand = self.run.result(self.candidate, changes)
        return _judged(self.ref, _sampled(cand) if self.is_sampled else cand)


def runs_of(reference: ShippedModel, slot: Slot, with_chats: bool) -> list[ProcessorRun]:
    """For the processor of this input, the plainest first."""
    medium = "image" if slot.role == "image" else "audio"
    batches = raw.PICTURES if medium == "image" else raw.SOUNDS
    runs = [ProcessorRun(batch.name, partial(_alone, slot.role, batch)) for batch in batches]
    if with_chats and reference.takes("tokens") and medium in media_of(reference):
        for make in _CHATS[medium]:
            rows, name = make()
            runs.append(ProcessorRun(name, partial(_with_text, rows)))
    return runs


def _alone(role: Role, batch: raw.RawBatch, model: ShippedModel, changes: Changes) -> Any:
    process = model.function(conventions.process)
    return process(model.model, role, batch.make(), batch.options, changes)


def _with_text(rows: list[Any], model: ShippedModel, changes: Changes) -> Any:
    """In the first way that it takes, so that a lost template shows as another prompt."""
    prompter = model.prompter.with_settings(changes)
    for way in WAYS[:-1]:
        try:
            return prompter.encode(rows, way, None)
        except Exception:  # the last way's refusal is the one that is told
            continue
    return prompter.encode(rows, WAYS[-1], None)


def _sampled(result: Result) -> Result:
    if isinstance(result, str):
        return result

    def sample(path: str, leaf: Any) -> Any:
        if not backends.is_tensor(leaf):
            return leaf
        tensor = backends.export(leaf)
        return sample_of(tensor, KEPT_VALUES) if tensor.size > KEPT_VALUES else tensor

    arrays = {name: value for name, value in result.items() if backends.is_tensor(value)}
    shapes = {SHAPE_OF + name: str(tuple(value.shape)) for name, value in arrays.items()}
    return {**shapes, **map_leaves(sample, result)}


def _judged(ref: Result, cand: Result) -> Check | None:
    if isinstance(ref, str) and isinstance(cand, str):
        return None
    for label, result in (("reference", ref), ("candidate", cand)):
        if isinstance(result, str):
            why = f"only the {label}'s processor refuses the input: {result}"
            row = Row("", False, cause="error", detail=why)
            return Check(NAME, NAME, (row,), (Finding(None, None, "error", message=why),))
    return judge(NAME, NAME, ref, cand, Criteria())
