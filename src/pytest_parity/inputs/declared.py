"""The inputs that two models both take, with all that either declares of them."""

from __future__ import annotations

from ..backends.conventions import IMPLIED, Slot
from ..core.roles import role_of
from ..errors import UsageError
from .shipped import ShippedModel
from .slots import Shape, layout, matched

Models = tuple[ShippedModel, ShippedModel]  # the reference and the candidate

GIVE_INPUTS = "give --inputs FILE, an .npz or .json file with a tensor under each input's name"
USUAL_NAMES = {
    "tokens": "input_ids",
    "target": "decoder_input_ids",
    "mask": "attention_mask",
    "types": "token_type_ids",
    "waveform": "input_values",
}


def shared_slots(models: Models, *, every: bool, positions: bool) -> list[Slot]:
    """Those to be given. `every` and `positions` add optional ones, as for `first_input`."""
    reference, candidate = (model.interface for model in models)
    only_candidate_is_rigid = candidate.rigid and not reference.rigid
    shared = []
    for ref, cand in _paired_slots(models):
        is_declared = bool(ref.shape and cand.shape)
        # Left to itself, a model may count from another number than we would tell its graph.
        are_positions = ref.name == cand.name and "positions" in (ref.role, cand.role)
        is_wanted = (every and is_declared) or (positions and are_positions)
        if is_wanted or _is_always_given(ref, cand):
            shared.append(_merged(ref, cand, prefer_candidate=only_candidate_is_rigid))
    return shared


def _paired_slots(models: Models) -> list[tuple[Slot, Slot]]:
    reference, candidate = models
    ref_slots, cand_slots = reference.interface.slots, candidate.interface.slots
    partners = matched(ref_slots, cand_slots)
    unmatched = [slot for slot in ref_slots if slot.name not in partners]
    unmatched += [slot for slot in cand_slots if slot not in partners.values()]
    if any(slot.required for slot in unmatched):
        raise UsageError(
            f"{reference}, but {candidate}, so they are models for different tasks; name two "
            f"models of one kind or, if they are, {GIVE_INPUTS}"
        )
    return [(slot, partners[slot.name]) for slot in ref_slots if slot.name in partners]


def _is_always_given(ref: Slot, cand: Slot) -> bool:
    if ref.required or cand.required:
        return True
    return ref.role == cand.role and ref.role in ("mask", "types", "text")


def _merged(ref: Slot, cand: Slot, *, prefer_candidate: bool) -> Slot:
    """One slot gives the role, dtype and layout. Where both fix a size, the preferred one holds."""
    candidate_takes_sound = cand.role == "waveform" and len(ref.shape) == len(cand.shape)
    if not ref.shape or candidate_takes_sound:
        slot = cand
        shape = _merged_shape(cand.shape, ref.shape, prefer_other=not prefer_candidate)
    else:
        slot = ref
        shape = _merged_shape(ref.shape, cand.shape, prefer_other=prefer_candidate)
    dtype = "int64" if slot.role in ("tokens", "target", *IMPLIED) else slot.dtype
    size = min(filter(None, (ref.size, cand.size)), default=0)
    name = ref.name
    # `probe` sees only the tensors, so it must be able to tell the role from the name.
    if role_of(name, dtype, shape) != slot.role:
        name = USUAL_NAMES.get(slot.role, name)
    return slot._replace(name=name, shape=shape, dtype=dtype, size=size)


def _merged_shape(shape: Shape, other: Shape, *, prefer_other: bool) -> Shape:
    """In the layout of `shape`."""
    if len(shape) != len(other):
        return shape
    if order := layout(other, shape):
        other = tuple(other[axis] for axis in order)
    preferred, fallback = (other, shape) if prefer_other else (shape, other)
    return tuple(size or default for size, default in zip(preferred, fallback))
