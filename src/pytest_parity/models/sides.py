"""One side of a comparison: a function, the models that it runs, and its own copy of the inputs."""

from __future__ import annotations

import copy
import os
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import MethodType
from typing import Any

import numpy as np

from .. import frameworks
from ..errors import UsageError
from ..frameworks import runs
from ..frameworks.local import LocalModel
from ..frameworks.protocol import Model, Route, RunLog, RunOptions
from ..numerics.objects import with_own_tensors
from ..numerics.tensors import HALF, Array, Tensor, coarsest, kind_of
from ..numerics.trees import leaves, map_leaves
from . import as_model, open_model
from .discovery import models_in
from .proxy import WIDE, Proxy, remote_function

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

    def float_dtypes(self) -> set[str]:
        tensors = filter(frameworks.is_tensor, leaves((self.args, self.kwargs)).values())
        dtypes = {frameworks.export(each).dtype for each in tensors}
        return {dtype for dtype in dtypes if kind_of(dtype) == "float"}

    def has_padding_mask(self) -> bool:
        """Whether an input looks like an attention mask that hides something."""
        tensors = filter(frameworks.is_tensor, leaves((self.args, self.kwargs)).values())
        grids = (frameworks.export(each).values() for each in tensors if len(each.shape) == 2)
        return any(grid.dtype.kind in "biu" and set(np.unique(grid)) == {0, 1} for grid in grids)

    def has_floats(self) -> bool:
        return bool(self.float_dtypes())


class SideError(Exception):
    """A side raised. The message is its traceback, without our own frames."""

    def __init__(self, label: str, error: Exception, *, fed: bool = True) -> None:
        ours = os.path.dirname(os.path.dirname(__file__))
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [f for f in frames if not f.filename.startswith(ours) and not _is_plumbing(f)]
        if len(theirs) > TRACEBACK_FRAMES:
            theirs = [theirs[0], *theirs[1 - TRACEBACK_FRAMES :]]
        lines = traceback.format_list(theirs) + traceback.format_exception_only(error)
        super().__init__("".join(lines).rstrip())
        self.label = label
        self.summary = type(error).__name__
        # It was given nothing, and refused that before any code of the user's ran.
        refused = isinstance(error, TypeError) and "argument" in str(error) and not theirs
        self.wants_inputs = refused and not fed


def _is_plumbing(frame: traceback.FrameSummary) -> bool:
    return frame.name in ("_call_impl", "_wrapped_call_impl", "error_handler")


@dataclass
class Known:
    """What a side's runs have shown so far."""

    log: RunLog = field(default_factory=RunLog)  # of them all, but for their routes
    latest: RunLog = field(default_factory=RunLog)
    routed: bool = False  # it chooses by top-k
    upcasts: bool | None = None  # it runs to its end when asked for float64
    claimed_dtype: str | None = None  # what it then has to be told


class Side:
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
        self.options, self.known = RunOptions(), Known()
        self._adopt: Callable[[Tensor], Any] | None = None
        adapter = frameworks.named(framework) if framework else frameworks.of_function(function)
        if models and (not framework or (adapter and models[0].framework == adapter.NAME)):
            self._adopt = models[0].adopt
        elif adapter:
            self._adopt = adapter.adopt

    @classmethod
    def calling(cls, label: str, model: Any, call: Any, inputs: Inputs) -> Side:
        """The side that runs `call(model, *args, **kwargs)`, or the model itself."""
        opened = open_model(model, label)
        if call is None:
            return cls(label, model, inputs, models=[opened])
        function = remote_function(call, model)
        return cls(label, lambda *a, **k: function(model, *a, **k), inputs, models=[opened])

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
        return any(model.uses_tf32() for model in self.models if isinstance(model, LocalModel))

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

    def following(self, routes: list[Route], slack: float) -> Side:
        """The same side, making these choices wherever its own are within `slack` of them."""
        other = copy.copy(self)
        other.options = replace(self.options, routes=tuple(routes), slack=slack)
        return other

    @contextmanager
    def resetting(self) -> Iterator[None]:
        """Around a run, so that the next one starts from the same state."""
        with ExitStack() as stack:
            for model in self.models:
                stack.enter_context(model.resetting())
            yield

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
        own = frameworks.of_tensor(value)
        if own is None:
            return _duplicate(value)
        if self._adopt is None and alter is None:
            return own.copy(value)
        tensor = own.export(value)
        if kind_of(tensor.dtype) == "float":
            tensor = tensor.astype(self.precision or tensor.dtype)
            tensor = alter(tensor) if alter else tensor
        converted = self._adopt(tensor) if self._adopt else own.adopt(tensor, value)
        if type(converted) is np.ndarray and isinstance(value, np.ndarray):
            return _in_class_of(value, converted)
        return converted

    def run(
        self,
        *,
        wide: str | None = None,
        alter: Callable[[Tensor], Tensor] | None = None,
        dither: bool = False,
    ) -> Any:
        """The output. `wide` runs it in float64, and names the precision that it has otherwise."""
        __tracebackhide__ = True

        def widen(tensor: Tensor) -> Tensor:
            return (alter(tensor) if alter else tensor).astype("float64")

        args, kwargs = self.arguments(widen if wide else alter)
        options = replace(
            self.options, upcast=bool(wide), claimed_dtype=self.known.claimed_dtype, dither=dither
        )
        log = self.known.latest = RunLog()
        token = WIDE.set(wide)
        try:
            with runs.logged(options, log), frameworks.running(wide):
                return self.function(*args, **kwargs)
        except UsageError:
            raise
        except Exception as error:
            raise SideError(self.label, error, fed=bool(args or kwargs)) from error
        finally:
            WIDE.reset(token)
            self.known.log.add(replace(log, routes=[]))
            self.known.routed |= bool(log.routes)


def _in_class_of(original: Array, values: Array) -> Array:
    """A masked array keeps its mask, and a matrix its way of multiplying."""
    if type(original) is np.ndarray:
        return values
    twin = copy.deepcopy(original).astype(values.dtype)
    np.asarray(twin)[...] = values
    return twin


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
        framework = frameworks.of_tensor(value)
        return framework.copy(value) if framework else value

    return with_own_tensors(output, frameworks.is_tensor, keep)


def sameness(reference: Side, candidate: Side) -> tuple[str, ...]:
    """A note, if the sides agree because they are one and the same."""
    if _same(reference.function, candidate.function):
        return ("both sides are the very same callable",)
    ours, theirs = (models_in(side.function) or _given(side) for side in (reference, candidate))
    if len(ours) == len(theirs) == 1 and _same(ours[0], theirs[0]):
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
    return [getattr(model, "model", getattr(model, "proxy", None)) for model in side.models]


def _same(ours: Any, theirs: Any) -> bool:
    # A method or a proxy is a new object each time that it is asked for.
    return ours is theirs or (isinstance(ours, (MethodType, Proxy)) and ours == theirs)


@contextmanager
def leaving_no_trace(*sides: Side) -> Iterator[None]:
    """Random state is put back only at the end, so that two runs of a random model differ."""
    with ExitStack() as stack:
        stack.enter_context(frameworks.keeping_rng())
        for side in sides:
            for model in side.models:
                stack.enter_context(model.keeping_state())
        yield
