"""The ports that are made of each architecture, and their answers, found without `bisect`."""

from __future__ import annotations

import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from benchmarks.zoo.architectures import Architecture, Unfit, matrices_of
from benchmarks.zoo.tower_faults import MEDIA, matrices_in

GAIN = 1.05
# A fault must move the float32 output this much, which is about 1,000 times its rounding.
FELT = 1e-4
# The error of a correct port's median row. A flipped route changes a few rows wholly.
ROUNDING = {"float32": 2e-5, "fp16": 1e-2, "bf16": 8e-2}
DRAWS = 6
BARRED = 1e30  # some models give the lowest float to the tokens that they must not write
# In radians, between neighbouring 16-bit angles: past this, a sine has lost most of its digits.
ANGLE_STEP = 1 / 16

IN_A_TOWER = [f"{medium}-{part}" for medium in MEDIA for part in ("tower", "projector")]
_MAIN_OUTPUTS = ("logits", "last_hidden_state", "multimodal_embeddings")

Call = Callable[..., Any]


def main_output(model: Any, **inputs: Any) -> torch.Tensor:
    output = model(**inputs)
    names = [name for name in _MAIN_OUTPUTS if output.get(name) is not None]
    return output[names[0]] if names else next(filter(torch.is_tensor, output.values()))


def under_autocast(model: Any, **inputs: Any) -> torch.Tensor:
    with torch.autocast("cpu", dtype=torch.bfloat16):
        return main_output(model, **inputs)


def with_cache(model: Any, **inputs: Any) -> Any:
    return model(**inputs, use_cache=True)


@dataclass(frozen=True)
class Side:
    build: Callable[[Architecture], Any]
    precision: str = "float32"
    call: Call = main_output


PLAIN = Side(lambda each: each.build())
EAGER = Side(lambda each: each.build(eager=True))
BF16 = Side(lambda each: each.build(torch.bfloat16), "bf16")
AUTOCAST = replace(PLAIN, precision="bf16", call=under_autocast)
PRECISIONS = {
    "float32": EAGER,
    "bf16": BF16,
    "fp16": Side(lambda each: each.build().half(), "fp16"),
    "autocast": AUTOCAST,
}


@dataclass(frozen=True)
class Variant:
    reference: Side
    candidate: Side
    padded: bool = False
    fault: str | None = None  # "early", "late", or one of `IN_A_TOWER`


VARIANTS = {
    "kernel": Variant(PLAIN, EAGER),
    "padded": Variant(PLAIN, EAGER, padded=True),
    "cache": Variant(replace(PLAIN, call=with_cache), replace(EAGER, call=with_cache)),
    **{name: Variant(PLAIN, side) for name, side in PRECISIONS.items() if side is not EAGER},
    "bf16-cast": Variant(PLAIN, Side(lambda each: each.build(eager=True).bfloat16(), "bf16")),
    "bf16-reference": Variant(BF16, EAGER),
    **{
        f"{name}+{when}": Variant(PLAIN, side, fault=when)
        for name, side in PRECISIONS.items()
        for when in ("early", "late")
    },
    **{
        f"{name}+{part}": Variant(PLAIN, PRECISIONS[name], fault=part)
        for name in ("float32", "bf16")
        for part in IN_A_TOWER
    },
}


def variants_of(architecture: Architecture) -> list[str]:
    """All but the faults of towers that it lacks."""
    lacking = [part for part in IN_A_TOWER if part.partition("-")[0] not in architecture.kind]
    if not architecture.kind.endswith("language"):
        lacking = IN_A_TOWER
    return [name for name, variant in VARIANTS.items() if variant.fault not in lacking]


@dataclass(frozen=True)
class Port:
    """The arguments of one call to `bisect`."""

    reference: Any
    candidate: Any
    inputs: dict[str, torch.Tensor]
    ref_call: Call
    cand_call: Call
    mask: torch.Tensor | None
    wrong_weight: str | None


def port_of(architecture: Architecture, name: str) -> Port:
    """Raises `Unfit` unless the answer is certain."""
    try:
        with torch.no_grad():
            return _checked(architecture, name, VARIANTS[name])
    except Unfit:
        raise
    except Exception as error:
        raise Unfit(f"transformers raised {type(error).__name__}: {error}") from error


def _checked(architecture: Architecture, name: str, variant: Variant) -> Port:
    sides = variant.reference, variant.candidate
    reference, candidate = (side.build(architecture) for side in sides)
    _require_same_buffers(reference, candidate)
    inputs = architecture.inputs(reference, padded=variant.padded)
    expected, actual, again = (
        _tensor(side, model, inputs)
        for side, model in zip((*sides, sides[0]), (reference, candidate, reference))
    )
    mask = None
    if variant.padded and "decoder_input_ids" not in inputs:
        mask = inputs["attention_mask"].bool()
        expected, actual, again = expected[mask], actual[mask], again[mask]
    if not torch.equal(expected, again) or not (expected.isfinite() & actual.isfinite()).all():
        raise Unfit("it is random, or not finite")
    _require_rounding(expected, actual, max(ROUNDING[side.precision] for side in sides))
    wrong = None
    if variant.fault:
        wrong = _felt_weight(reference, inputs, variant.fault, f"{architecture.name}/{name}")
        _spoil(candidate.get_parameter(wrong), variant.fault)
    return Port(reference, candidate, inputs, sides[0].call, sides[1].call, mask, wrong)


def _tensor(side: Side, model: Any, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
    dtype = next(model.parameters()).dtype
    cast = {k: v.to(dtype) if v.is_floating_point() else v for k, v in inputs.items()}
    with _NoCoarseAngles():
        output = side.call(model, **cast)
    if side.call is with_cache:
        if not any("cache" in key or "past" in key for key in output):
            raise Unfit("it returns no cache")
        output = output[0]
    return output.double()


def _require_same_buffers(reference: Any, candidate: Any) -> None:
    """Loading in 16 bits may round the numbers that a table is computed from, not the table."""
    for (name, ours), theirs in zip(reference.named_buffers(), candidate.buffers(), strict=True):
        if not any(torch.equal(a.to(b.dtype), b) for a, b in ((ours, theirs), (theirs, ours))):
            raise Unfit(f"transformers builds another {name} in this precision")


class _NoCoarseAngles(torch.overrides.TorchFunctionMode):
    """Positions that are turned into angles in 16 bits are a mistake, which grows with length."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        turning = getattr(func, "__name__", "") in ("sin", "cos") and args[0].element_size() == 2
        if turning and args[0].abs().max() * torch.finfo(args[0].dtype).eps > ANGLE_STEP:
            raise Unfit("transformers holds large angles in 16 bits")
        return func(*args, **(kwargs or {}))


def _require_rounding(expected: torch.Tensor, actual: torch.Tensor, limit: float) -> None:
    rows = (actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)
    # In float32 every row counts: another kernel may drop a soft cap, and then it is no port.
    error = rows.max() if limit == ROUNDING["float32"] else rows.median()
    if error > limit:
        raise Unfit(f"transformers differs from itself by {error:.1e}")


def _suspects(model: Any, inputs: dict[str, torch.Tensor], fault: str) -> list[str]:
    """The matrices of a tower or a projector, or of the first or last third of a run."""
    if fault in IN_A_TOWER:
        return matrices_in(model, inputs, *fault.split("-"))
    ran: dict[Any, None] = {}
    hook = torch.nn.modules.module.register_module_forward_pre_hook
    with hook(lambda module, _: ran.setdefault(module)):
        main_output(model, **inputs)
    matrices = matrices_of(model, ran)
    third = max(1, len(matrices) // 3)
    return matrices[:third] if fault == "early" else matrices[-third:]


def _felt_weight(model: Any, inputs: dict[str, torch.Tensor], fault: str, seed: str) -> str:
    """A matrix whose fault the output shows."""
    pool = _suspects(model, inputs, fault)
    plain = main_output(model, **inputs)
    is_real = plain.abs() < BARRED
    for name in random.Random(seed).sample(pool, min(DRAWS, len(pool))):
        weight = model.get_parameter(name)
        true, weight.data = weight.data, weight.data.clone()
        _spoil(weight, fault)
        moved = (main_output(model, **inputs) - plain)[is_real].norm() / plain[is_real].norm()
        weight.data = true
        if moved >= FELT:
            return name
    raise Unfit(f"no {fault} weight moves the output")


def _spoil(weight: torch.Tensor, fault: str) -> None:
    if fault in IN_A_TOWER:  # a norm often follows, which would undo a gain of the whole
        weight = weight[: (len(weight) + 1) // 2]
    weight.mul_(GAIN)
