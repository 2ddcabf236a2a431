"""The precision in which each side is run, and the weights that are rounded to the other's."""

from __future__ import annotations

from collections.abc import Callable, Set
from dataclasses import dataclass
from functools import cache, partial

from .. import backends
from ..backends.protocol import Capability, Model
from ..core.modules import Inventory, Weight, is_matrix
from ..core.taps import Event, Finished
from ..core.tensors import HALF, coarsest, digits_alone, roundoff
from ..core.thresholds import EQUAL_BY_DESIGN, SINGLE
from ..sides.recordings.scopes import Unavailable, extra
from ..sides.runs import RunError, RunSpec
from ..sides.side import Side, parameters
from ..weights.layers.equal_weights import equal_or_stacked
from .reruns import Reruns


@dataclass(frozen=True)
class Regime:
    """What is rounded, so that both sides hold the values of the one that is stored in 16 bits."""

    dtype: str | None = None  # that side's, to which the inputs are rounded too
    shared: tuple[str, ...] = ()  # the reference's weights that the candidate holds rounded
    unrounded: tuple[str, ...] = ()  # the candidate's that the reference holds rounded
    # Rounded weights that the other side does not hold, whose rounding is therefore noise:
    folded: tuple[str, ...] = ()  # the candidate's parameters
    tables: tuple[str, ...] = ()  # the candidate's buffers
    own: tuple[str, ...] = ()  # the reference's parameters and buffers
    offloaded: bool = False  # so nothing could be rounded

    @property
    def leaves_rounding(self) -> bool:
        """Whether a side has rounded weights that the other could not be given."""
        return bool(self.folded or self.tables or self.own)


def plan_regime(
    ref: Inventory, cand: Inventory, precision: str, sides: tuple[Side, Side]
) -> Regime:
    reference, candidate = sides
    if precision not in HALF:
        return Regime(tables=_left_cast(cand, candidate), own=_left_cast(ref, reference))
    if not can_round(ref, cand):
        return Regime(precision, offloaded=True)
    in_candidate = plan_rounding(ref, cand, widened=_widened(reference, candidate, cand, precision))
    in_reference = plan_rounding(cand, ref, widened=_widened(candidate, reference, ref, precision))
    return Regime(
        precision,
        shared=tuple(in_candidate.shared),
        unrounded=() if candidate.precision == precision else tuple(in_reference.shared),
        folded=tuple(in_candidate.unshared),
        tables=tuple(in_candidate.tables),
        own=in_reference.own_weights,
    )


def _left_cast(inventory: Inventory, side: Side) -> tuple[str, ...]:
    """A run under autocast may have left a table that it cast in the model."""
    autocast = side.arithmetic.autocast
    return tuple(weight.name for weight in inventory.weights if weight.dtype == autocast)


@dataclass(frozen=True)
class Digits:
    """How many digits the comparison has."""

    upcasts: Callable[[], bool]  # the candidate computes in float64 when it is asked to
    upcast_from: str | None  # its precision, if it is run so throughout
    coarse: dict[str, str]  # why a 16-bit side's own noise is the least that can be seen, with it
    floor: str  # the dtype whose roundoff is the least noise anywhere
    rough: str  # the coarsest rounding that is left somewhere


def digits_of(
    reference: Side, upcast: bool, candidate: Side, regime: Regime, outputs: str
) -> Digits:
    """`upcast` says whether the reference was, and `outputs` is the candidate's coarsest dtype."""
    # Its outputs may show 16 bits that its weights do not have.
    shown = outputs if outputs in HALF else None
    throughout = upcast or is_lossy(candidate) or shown is not None
    candidate_upcasts = cache(partial(upcasts, candidate, throughout=throughout))
    upcast_from = None
    if throughout and candidate_upcasts():  # otherwise only a fault makes asking worth a run
        upcast_from = coarsest(precision_of(candidate), shown)

    coarse = {}
    if is_lossy(reference) and not upcast:
        coarse["the reference cannot be upcast"] = reference.digits
    if is_lossy(candidate) and upcast_from is None:
        coarse["the candidate cannot be upcast"] = candidate.digits
    if regime.offloaded and regime.dtype:
        coarse["weights are offloaded"] = regime.dtype

    floor = coarsest(_finest(reference, candidate), *coarse.values())
    rough = coarsest(floor, _left_rounded(reference, candidate, regime))
    return Digits(candidate_upcasts, upcast_from, coarse, floor, rough)


def _finest(reference: Side, candidate: Side) -> str:
    """Only a pair of float64 models is held to more than float32's digits."""
    known = {reference.precision, candidate.precision} - {None}
    return "float64" if known == {"float64"} else "float32"


def _left_rounded(reference: Side, candidate: Side, regime: Regime) -> str:
    """The coarsest dtype to which a kernel or a weight is still rounded in float64."""
    dtypes = [reference.arithmetic.fallback, candidate.arithmetic.fallback]
    if regime.leaves_rounding:
        dtypes += [regime.dtype, reference.arithmetic.autocast, candidate.arithmetic.autocast]
    return coarsest(*dtypes)


def emulating(side: Side, dtype: str, *, in_its_range: bool = False) -> RunSpec | None:
    """The run that rounds about as much as a runtime in `dtype` would, if it can be made.

    An underflow or an overflow that reaches an output is a fault, and must not count as noise.
    """
    if len(side.models) != 1 or Capability.PATCH not in side.can:
        return None
    digits = dtype if in_its_range else digits_alone(dtype)
    weights = (tuple(parameters(side.models[0])), digits)
    why = f"to see what {dtype} costs it"
    return RunSpec(why, round_inputs=digits, round_weights=weights, round_activations=digits)


def is_lossy(side: Side) -> bool:
    """Whether it computes with 16 bits' digits, whose noise would hide a fault."""
    return side.digits in HALF


def precision_of(side: Side) -> str:
    """What a run in float64 is told. Under TF32 a cast to 16 bits is still part of the logic."""
    return coarsest(side.precision or "float32", side.arithmetic.autocast)


def upcasts(side: Side, *, throughout: bool) -> bool:
    """Whether its layers compute in float64 when asked to; `throughout`, to the end of a run."""
    if side.precision == "float64" or Capability.FLOAT64 not in side.can:
        return False
    if throughout and not _runs_to_its_end_in_float64(side):
        return False
    return any(map(side.arithmetic.is_upcast, _first_results_in_float64(side)))


def _runs_to_its_end_in_float64(side: Side) -> bool:
    if side.arithmetic.runs_in_float64 is None:
        with backends.keeping_rng():
            Reruns(side, lambda output: {}).in_float64(precision_of(side))
    return bool(side.arithmetic.runs_in_float64)


def _first_results_in_float64(side: Side) -> list[str]:
    """The dtypes that come out of the first layer to give floats. The run ends there."""
    dtypes: list[str] = []

    def hook(event: Event) -> None:
        floats = [tensor.dtype for tensor in event.tensors.values() if "float" in tensor.dtype]
        if event.edge == "out" and floats:
            dtypes.extend(floats)
            raise Finished

    try:
        side.watch(RunSpec("to see if it can be upcast", upcast_from=precision_of(side)), hook)
    except RunError:
        return []
    return dtypes


@dataclass(frozen=True)
class Rounding:
    """How the weights of a model in 16 bits stand to those of a finer one."""

    shared: list[str]  # the finer model's weights that the coarser one holds rounded
    unshared: list[str]  # the coarser one's parameters that are no such rounding, as when folded
    tables: list[str]  # its buffers that are none, as where the finer one computes them each time

    @property
    def own_weights(self) -> tuple[str, ...]:
        return (*self.unshared, *self.tables)


def take_inventory(model: Model, dtype: str) -> Inventory:
    return Inventory(model.layers(), model.fingerprints(dtype))


def plan_rounding(
    fine: Inventory, coarse: Inventory, *, widened: Set[str] = frozenset()
) -> Rounding:
    """`widened` names the coarser model's weights that hold 16-bit values in a wider dtype."""
    sources = equal_or_stacked(fine, coarse)
    widened = widened & sources.keys()
    rounded = [w for w in coarse.weights if w.dtype in HALF or w.name in widened]
    if _are_equal_by_chance(fine, rounded, sources):
        sources = {}
    unmatched = [weight for weight in _untied(rounded) if weight.name not in sources]
    return Rounding(
        shared=_sources_of(rounded, sources, fine),
        unshared=[weight.name for weight in unmatched if not weight.buffer],
        tables=[weight.name for weight in unmatched if weight.buffer],
    )


def _sources_of(weights: list[Weight], sources: dict[str, set[str]], fine: Inventory) -> list[str]:
    """Each once, in the finer model's order."""
    names: set[str] = set()
    for weight in weights:
        names.update(sources.get(weight.name, ()))
    return [weight.name for weight in _untied(fine.weights) if weight.name in names]


def _widened(fine: Side, coarse: Side, inventory: Inventory, dtype: str) -> set[str]:
    """The float32 parameters of a 16-bit model that are no exact copies, but were rounded first.

    A Flax loader may cast a whole checkpoint to `param_dtype`, and then put a class token into a
    variable that was made in float32. `inventory` is the coarser side's.
    """
    wide = [w.name for w in inventory.weights if w.dtype == "float32" and not w.buffer]
    if coarse.precision != dtype or not wide:
        return set()
    # A 16-bit value leaves the last bits of a float32 zero, and so does a sum of such values.
    last_bits = round(roundoff(dtype) / SINGLE)
    try:
        with extra("inventory"):
            of_coarse = take_inventory(coarse.models[0], "float32")
            rounded = {name for name in wide if of_coarse.fingerprints[name] % last_bits == 0}
            if not rounded:
                return set()
            of_fine = take_inventory(fine.models[0], "float32")
    except Unavailable:
        return set()
    return rounded.difference(equal_or_stacked(of_fine, of_coarse))


def _untied(weights: list[Weight]) -> list[Weight]:
    return [weight for weight in weights if not weight.tied_to]


def _are_equal_by_chance(
    fine: Inventory, rounded: list[Weight], sources: dict[str, set[str]]
) -> bool:
    """Rounded apart to bfloat16 and to float16, weights differ by an ulp up here and down there.

    In a few of them that cancels in the fingerprint.
    """
    dtypes = {weight.dtype for weight in (*fine.weights, *rounded)}
    if not dtypes.issuperset(HALF):
        return False
    matrices = [weight for weight in rounded if is_matrix(weight)]
    equal = sum(matrix.name in sources for matrix in matrices)
    return equal < EQUAL_BY_DESIGN * len(matrices)


def plan_between(fine: Side, coarse: Side, dtype: str) -> Rounding | None:
    """None unless each side runs one model, and the finer one's weights can be rounded."""
    if len(fine.models) != 1 or len(coarse.models) != 1:
        return None
    try:
        with extra("inventory"):
            of_fine = take_inventory(fine.models[0], dtype)
            of_coarse = take_inventory(coarse.models[0], dtype)
    except Unavailable:
        return None
    if not can_round(of_fine, of_coarse):
        return None
    return plan_rounding(of_fine, of_coarse, widened=_widened(fine, coarse, of_coarse, dtype))


def can_round(*inventories: Inventory) -> bool:
    """Offloaded weights cannot be, which matters only if the sides hold them in other dtypes."""
    dtypes = set()
    is_offloaded = False
    for inventory in inventories:
        for weight in _float_parameters(inventory):
            dtypes.add(weight.dtype)
            is_offloaded |= weight.name not in inventory.fingerprints
    return not is_offloaded or len(dtypes) == 1


def _float_parameters(inventory: Inventory) -> list[Weight]:
    weights = (weight for layer in inventory.layers for weight in layer.weights)
    return [weight for weight in weights if "float" in weight.dtype and not weight.buffer]
