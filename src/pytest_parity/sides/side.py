"""One side of a comparison: a function, the models that it runs, and its own copy of the inputs."""

from __future__ import annotations

import copy
import gc
import itertools
import logging
import math
import numbers
import operator
import os
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce
from types import MethodType
from typing import Any

import numpy as np

from .. import backends
from ..backends import runs
from ..backends.protocol import Capability, Model
from ..backends.runs import Route, RunLog, RunOptions
from ..core.objects import with_own_tensors
from ..core.taps import Event, Hook
from ..core.tensors import HALF, Array, Tensor, coarsest, is_inexact, kind_of
from ..core.trees import leaves, map_leaves
from ..errors import UsageError
from .discovery import models_in
from .models import as_model, as_pipeline, open_model
from .proxy import Proxy, remote_function
from .recordings.scopes import in_a_run

logger = logging.getLogger(__name__)

TRACEBACK_FRAMES = 6
# TF32 multiplies with the digits of float16.
TF32_DIGITS = "float16"


@dataclass(frozen=True)
class Inputs:
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, value: Any) -> Inputs:
        """A plain tuple is positional arguments, a mapping keywords, anything else one argument."""
        if isinstance(value, Inputs):
            return value
        if type(value) is tuple:
            return cls(value)
        return cls((), dict(value.items())) if isinstance(value, Mapping) else cls((value,))

    def as_given(self) -> Any:
        """In the plainest form that `of` takes."""
        if self.kwargs:
            return self if self.args else self.kwargs
        return (
            self.args[0] if len(self.args) == 1 and backends.is_tensor(self.args[0]) else self.args
        )

    def tensors(self) -> list[Tensor]:
        given = leaves((self.args, self.kwargs)).values()
        return [backends.export(each) for each in given if backends.is_tensor(each)]

    def float_dtypes(self) -> set[str]:
        return {each.dtype for each in self.tensors() if kind_of(each.dtype) == "float"}

    def has_padding_mask(self) -> bool:
        """Whether an input looks like an attention mask that hides something."""
        grids = (each.values() for each in self.tensors() if len(each.shape) == 2)
        return any(grid.dtype.kind in "biu" and set(np.unique(grid)) == {0, 1} for grid in grids)

    def has_floats(self) -> bool:
        return bool(self.float_dtypes())


@dataclass(frozen=True)
class RunSpec:
    """How one run is made. Equal specs ask for the same run."""

    why: str = field(default="for its output", compare=False)
    reset: bool = True  # afterwards, put back what the run changed in the models
    upcast_from: str | None = None  # run in float64; this is the precision that it has otherwise
    dither: bool = False  # in float64, round otherwise wherever a kernel falls back
    round_inputs: str | None = None  # to this dtype
    perturb_inputs: int | None = None  # by one ulp, with this seed
    round_weights: tuple[tuple[str, ...], str] | None = None  # these, to this dtype
    perturb_weights: tuple[tuple[str, ...] | None, int] | None = None  # these or all, with a seed
    round_activations: str | None = None  # to this dtype, wherever they pass between modules
    attempt: int = 0  # tells apart runs that are made alike

    def alteration(self, precision: str | None) -> Callable[[Tensor], Tensor] | None:
        """What is done to each floating-point input of a side that computes in `precision`."""
        seeds = itertools.count(self.perturb_inputs or 0)

        def alter(tensor: Tensor) -> Tensor:
            # Rounded first, or a float16 side would round twice and a bfloat16 side once.
            tensor = tensor.astype(self.round_inputs or tensor.dtype).astype(
                precision or tensor.dtype
            )
            tensor = tensor if self.perturb_inputs is None else tensor.perturbed(next(seeds))
            return tensor.astype("float64") if self.upcast_from else tensor

        altered = self.upcast_from or self.round_inputs or self.perturb_inputs is not None
        return alter if altered else None

    def __str__(self) -> str:
        ways = {
            "in float64": self.upcast_from,
            "dithered": self.dither,
            f"inputs rounded to {self.round_inputs}": self.round_inputs,
            "inputs perturbed": self.perturb_inputs is not None,
            "weights rounded": self.round_weights,
            "weights perturbed": self.perturb_weights,
            "activations rounded": self.round_activations,
        }
        how = ", ".join(filter(ways.get, ways))
        return f"{self.why} ({how})" if how else self.why


PLAIN = RunSpec()
STATEFUL = RunSpec(reset=False)  # for a check that is about what one run leaves to the next


class RunError(Exception):
    """A side raised. The message is its traceback, without our own frames."""

    def __init__(self, label: str, error: Exception, *, fed: bool = True) -> None:
        home = os.path.dirname(os.path.dirname(__file__))
        frames = traceback.extract_tb(error.__traceback__)
        plumbing = {name for each in backends.declared().values() for name in each.plumbing}
        users = [f for f in frames if not f.filename.startswith(home) and f.name not in plumbing]
        if len(users) > TRACEBACK_FRAMES:
            users = [users[0], *users[1 - TRACEBACK_FRAMES :]]
        lines = traceback.format_list(users) + traceback.format_exception_only(error)
        super().__init__("".join(lines).rstrip())
        self.label = label
        self.summary = type(error).__name__
        self.out_of_memory = backends.is_out_of_memory(error)
        # It was given nothing, and refused that before any code of the user's ran.
        refused = isinstance(error, TypeError) and "argument" in str(error) and not users
        self.wants_inputs = refused and not fed


class OverBudget(BaseException):
    """A side has made all the runs that it was allowed. No `except Exception` may hide that."""


@dataclass
class Known:
    """What a side's runs have shown so far."""

    log: RunLog = field(default_factory=RunLog)  # of them all, but for their routes
    latest: RunLog = field(default_factory=RunLog)
    routed: bool = False  # it chooses by top-k
    routes: list[Route] = field(default_factory=list)  # of the latest run that logged some
    runs: int = 0
    allowed_runs: float = math.inf
    upcasts: bool | None = None  # it runs to its end when asked for float64
    claimed_dtype: str | None = None  # what it then has to be told


class Side:
    """One side, with its inputs. Its models may be here, in a worker or in a recording."""

    def __init__(
        self,
        label: str,
        function: Callable[..., Any],
        inputs: Inputs,
        *,
        framework: str | None = None,
        models: list[Model] | None = None,
    ) -> None:
        if not callable(function):
            raise UsageError(
                f"the {label} is a {type(function).__name__}, not a function or a model; "
                "for values that are already computed, use parity.compare"
            )
        self.label, self.function, self.inputs = label, function, inputs
        if models is None:
            models = [model for model in map(as_model, models_in(function)) if model]
        self.models = models
        self.seed: int | None = None
        self._call_by: Any = None
        self._exact = False
        self.options, self.known = RunOptions(), Known()
        self._adopt: Callable[[Tensor], Any] | None = None
        adapter = backends.named(framework) if framework else backends.of_function(function)
        if models and (not framework or (adapter and models[0].backend is adapter.backend)):
            self._adopt = models[0].adopt
        elif adapter:
            self._adopt = adapter.adopt

    @classmethod
    def calling(cls, label: str, model: Any, call: Any, inputs: Inputs) -> Side:
        """The side that runs `call(model, *args, **kwargs)`, or the model itself."""
        model = backends.runnable(model)
        opened = as_model(model) or as_pipeline(model) or open_model(model, label)
        function = call and remote_function(call, model)
        run = model if call is None else lambda *a, **k: function(model, *a, **k)
        side = cls(label, run, inputs, models=[opened])
        side._call_by = call
        return side

    def with_model(self, model: Any) -> Side:
        """The same side around another model. It was given one, and a way to call it."""
        other = Side.calling(self.label, model, self._call_by, self.inputs)
        return other.seeded(self.seed).refreshed(self._exact)

    def refreshed(self, exact: bool = False) -> Side:
        """The same side, once its weights or the reference's have changed."""
        other = copy.copy(self)
        other._exact, other.known = exact, Known()
        for remembered in ("precision", "quantised"):
            vars(other).pop(remembered, None)
        return other

    def seeded(self, seed: int | None) -> Side:
        """The same side, with every run drawing from this seed."""
        if seed is not None and not (isinstance(seed, numbers.Integral) and 0 <= seed < 1 << 32):
            raise UsageError(f"seed={seed!r} is no seed; give a whole number from 0 to 2**32 - 1")
        other = copy.copy(self)
        other.seed = None if seed is None else int(seed)
        return other

    def given(self, inputs: Inputs) -> Side:
        other = copy.copy(self)
        other.inputs = inputs
        return other

    @property
    def can(self) -> Capability:
        """What all its models can do. Any function can be rerun, and given float64."""
        each = [model.can for model in self.models] or [Capability.RERUN | Capability.FLOAT64]
        return reduce(operator.and_, each)

    @cached_property
    def quantised(self) -> bool:
        """So it is another model, unless the reference now holds its dequantised weights."""
        return not self._exact and any(model.is_quantised() for model in self.models)

    @cached_property
    def precision(self) -> str | None:
        """The dtype that the side's models compute in, if they agree on one."""
        dtypes = {model.precision() for model in self.models} - {None}
        return dtypes.pop() if len(dtypes) == 1 else None

    @property
    def tf32(self) -> bool:
        """Whether a model of the side has TF32 switched on for its device."""
        return self._tf32_here or self.known.log.tf32

    @cached_property
    def _tf32_here(self) -> bool:
        return any(model.uses_tf32() for model in self.models)

    @property
    def digits(self) -> str:
        """The dtype whose rounding its arithmetic has. Autocast is known once it has run."""
        dtype = coarsest(self.precision or "float32", self.known.log.autocast)
        return TF32_DIGITS if dtype == "float32" and self.tf32 else dtype

    @property
    def fallback(self) -> str | None:
        """The coarsest dtype to which a kernel fell back when it was asked for float64."""
        dtypes = self.known.log.fallbacks.values()
        return coarsest(*dtypes) if dtypes else None

    def is_upcast(self, dtype: str) -> bool:
        """On a device with no float64, float32 serves a 16-bit side as well."""
        best = dtype == "float32" and self.known.log.no_float64 and self.digits in HALF
        return best or dtype in ("float64", "complex128")

    def emulating(self, dtype: str) -> RunSpec | None:
        """The run that rounds about as much as a runtime in `dtype` would, if it can be made."""
        if len(self.models) != 1 or Capability.PATCH not in self.can:
            return None
        weights = (tuple(parameters(self.models[0])), dtype)
        why = f"to see what {dtype} costs it"
        return RunSpec(why, round_inputs=dtype, round_weights=weights, round_activations=dtype)

    def following(self, routes: list[Route], slack: float) -> Side:
        """The same side, making these choices wherever its own are within `slack` of them."""
        other = copy.copy(self)
        other.options = replace(self.options, routes=tuple(routes), slack=slack)
        return other

    def arguments(
        self, alter: Callable[[Tensor], Tensor] | None = None
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """A fresh copy of the inputs, in this side's framework, device and precision."""
        copies: dict[int, Any] = {}  # self-attention tells its case by `query is key`

        def convert(path: str, value: Any) -> Any:
            if id(value) not in copies:
                copies[id(value)] = self._convert(value, alter)
            return copies[id(value)]

        args, kwargs = map_leaves(convert, (self.inputs.args, self.inputs.kwargs), fresh=True)
        return args, kwargs

    def _convert(self, value: Any, alter: Callable[[Tensor], Tensor] | None) -> Any:
        own = backends.of_tensor(value)
        if own is None:
            return _duplicate(value)
        if self._adopt is None and alter is None:
            return own.copy(value)
        tensor = own.export(value)
        if kind_of(tensor.dtype) == "float":
            tensor = alter(tensor) if alter else tensor.astype(self.precision or tensor.dtype)
        converted = self._adopt(tensor) if self._adopt else own.adopt(tensor, value)
        if type(converted) is np.ndarray and isinstance(value, np.ndarray):
            return _in_class_of(value, converted)
        return converted

    def run(
        self,
        spec: RunSpec = PLAIN,
        hook: Hook | None = None,
        *,
        keep: Callable[[Any], Any] = lambda output: output,
        reading: set[str] | None = None,
    ) -> Any:
        """What `keep` takes of the output, before the models are put back as they were.

        A `hook` sees the modules of the first model, and every run with one draws the same random
        numbers. At a module that it is not `reading`, tensors may lack their values.
        """
        __tracebackhide__ = True
        if self.known.runs >= self.known.allowed_runs:
            raise OverBudget
        self.known.runs += 1
        logger.debug("run the %s %s", self.label, spec)
        with ExitStack() as stack:
            for model in self.models:
                if spec.round_weights:
                    names, dtype = spec.round_weights
                    stack.enter_context(model.rounded([*names], dtype))
                if spec.perturb_weights:
                    chosen, seed = spec.perturb_weights
                    every = parameters(model) if chosen is None else chosen
                    stack.enter_context(model.perturbed([*every], seed))
                if spec.reset:
                    stack.enter_context(model.resetting())
            if self.seed is not None:
                stack.enter_context(backends.seeded(self.seed))
                for model in self.models[:1]:  # which may be in another interpreter
                    stack.enter_context(model.seeded(self.seed))
            if spec.round_activations:
                hook = partial(_rounding, spec.round_activations, hook)
            if hook:
                stack.enter_context(backends.keeping_rng())
                stack.enter_context(self.intercept(hook, reading))
            return keep(self._call(spec))

    def intercept(self, hook: Hook, reading: set[str] | None) -> AbstractContextManager[None]:
        return self.models[0].intercept(hook, reading)

    def _call(self, spec: RunSpec) -> Any:
        __tracebackhide__ = True
        args, kwargs = self.arguments(spec.alteration(self.precision))
        options = replace(
            self.options,
            upcast_from=spec.upcast_from,
            claimed_dtype=self.known.claimed_dtype,
            dither=spec.dither,
        )
        log = self.known.latest = RunLog()
        try:
            with runs.logged(options, log), backends.running(spec.upcast_from), in_a_run():
                output = self.function(*args, **kwargs)
                for adapter in backends.active() if spec.upcast_from else ():
                    adapter.evaluate(output)
                return output
        except UsageError:
            raise
        except Exception as error:
            raise RunError(self.label, error, fed=bool(args or kwargs)) from error
        finally:
            self.known.log.add(replace(log, routes=[]))
            self.known.routed |= bool(log.routes)
            self.known.routes = log.routes or self.known.routes


def _rounding(dtype: str, hook: Hook | None, event: Event) -> dict[str, Tensor]:
    floats = {arg: t for arg, t in event.tensors.items() if kind_of(t.dtype) == "float"}
    rounded = {arg: t.astype(dtype).astype(t.dtype) for arg, t in floats.items()}
    if hook:
        hook(replace(event, tensors={**event.tensors, **rounded}))
    return rounded


def parameters(model: Model) -> list[str]:
    weights = (weight for layer in model.layers() for weight in layer.weights)
    return [w.name for w in weights if is_inexact(w.dtype) and not w.buffer and not w.tied_to]


def _in_class_of(original: Array, values: Array) -> Array:
    """A masked array keeps its mask, and a matrix its way of multiplying."""
    if type(original) is np.ndarray:
        return values
    alike = copy.deepcopy(original).astype(values.dtype)
    np.asarray(alike)[...] = values
    return alike


def _duplicate(value: Any) -> Any:
    if isinstance(value, Iterator):
        raise UsageError("a generator can feed only one side; wrap the input in list()")
    if isinstance(value, Proxy) or callable(value):
        return value
    try:
        return copy.deepcopy(value)
    except Exception:  # such as an open file, which the sides must share
        return value


def snapshot(output: Any) -> Any:
    """The output as it is now: a later run may write to the same memory."""

    def keep(value: Any) -> Any:
        framework = backends.of_tensor(value)
        return framework.copy(value) if framework else value

    return with_own_tensors(output, backends.is_tensor, keep)


def sameness(reference: Side, candidate: Side) -> tuple[str, ...]:
    """A note, if the sides agree because they are one and the same."""
    if _same(reference.function, candidate.function):
        return ("both sides are the very same callable",)
    ref, cand = (models_in(side.function) or _given(side) for side in (reference, candidate))
    if len(ref) == len(cand) == 1 and _same(ref[0], cand[0]):
        return ("both sides run the very same model",)
    return ()


def runs_model_of(side: Side, other: Side) -> bool:
    """Whether a side's function reaches for the model that the other side is given."""
    given = _given(other)
    return any(_same(found, model) for found in models_in(side.function) for model in given)


def runs_another_model(side: Side) -> bool:
    """Whether a side's function reaches for a model that is no part of the one it is given."""
    given = _given(side)
    return any(not any(_same(found, m) for m in given) for found in models_in(side.function))


def _given(side: Side) -> list[Any]:
    return [model.native for model in side.models]


def _same(one: Any, other: Any) -> bool:
    # A method or a proxy is a new object each time that it is asked for.
    return one is other or (isinstance(one, (MethodType, Proxy)) and one == other)


@contextmanager
def leaving_no_trace(*sides: Side) -> Iterator[None]:
    """Random state is put back only at the end, so that two runs of a random model differ."""
    with ExitStack() as stack:
        if not gc.get_freeze_count():  # or each collection would go through all of the frameworks
            gc.freeze()
            stack.callback(gc.unfreeze)
        stack.enter_context(backends.keeping_rng())
        for side in sides:
            for model in side.models:
                stack.enter_context(model.keeping_state())
        yield
