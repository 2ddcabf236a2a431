"""One side of a comparison: a function, the models that it runs, its inputs, and its runs."""

from __future__ import annotations

import gc
import logging
import numbers
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any

from .. import backends
from ..backends.protocol import Capability, Model
from ..backends.runs import Route, RunLog, RunOptions, logged
from ..core.store import budget_bytes
from ..core.taps import Event, Finished, Hook
from ..core.tensors import Tensor, is_inexact, kind_of
from ..errors import UsageError
from .arithmetic import Arithmetic
from .discovery import models_in
from .inputs import Adopt, Inputs
from .models import as_model, as_pipeline, open_model
from .proxy import remote_function
from .recordings.archive import NO_ARCHIVE, Archive
from .recordings.scopes import Unavailable, extra, in_a_run
from .runs import PLAIN, Allowance, Run, RunError, RunSpec, snapshot

logger = logging.getLogger(__name__)

# Of the memory budget, for the outputs of one side's reruns. They are counted as float64.
RERUNS_SHARE = 1 / 16
BYTES_PER_ELEMENT = 8

_HAS_FROZEN = ContextVar("has frozen", default=False)

# Shows a hook the modules of a run, as `Model.intercept` does.
Intercept = Callable[[Hook, set[str] | None], AbstractContextManager[None]]


@dataclass(frozen=True, eq=False)
class Side:
    """Its models may be here, in a worker or in a recording. Make one with `of` or `calling`.

    A side never changes, so it can keep each run that it has made. For other inputs or another
    seed, a method gives a new side. After a change to the weights, go on with `refreshed`.
    """

    label: str
    function: Callable[..., Any]
    inputs: Inputs
    models: tuple[Model, ...]
    arithmetic: Arithmetic
    adopt: Adopt | None = None  # with None, each input stays in its own framework
    call: Any = None  # the user's way to call the model
    views: tuple[Callable[[Any], Any], ...] = ()  # which `function` applies to its output, in turn
    seed: int | None = None
    routes: tuple[Route, ...] | None = None  # the top-k choices to make where its own are tied
    slack: float = 0.0  # how close a tie is
    dequantised: bool = False  # the other side holds the floats that its weights stand for
    ids_in_use: int = 0  # no token has a higher id, where a table has spare rows beyond them
    allowance: Allowance | None = None
    archive: Archive = NO_ARCHIVE  # where a search on its inputs is kept
    intercept: Intercept | None = None  # in place of the first model's
    # `replace` leaves this out, so a side that differs in anything starts with no runs.
    _runs: dict[RunSpec, Run | RunError] = field(default_factory=dict, init=False)

    @classmethod
    def of(
        cls,
        label: str,
        function: Callable[..., Any],
        inputs: Inputs,
        *,
        framework: str | None = None,
        models: Sequence[Model] | None = None,
    ) -> Side:
        """By default, its models are those that the function reaches for."""
        if not callable(function):
            raise UsageError(
                f"the {label} is a {type(function).__name__}, not a function or a model; "
                "for values that are already computed, use parity.compare"
            )
        if models is None:
            models = [model for model in map(as_model, models_in(function)) if model]
        adopt = _adopter(function, models, framework)
        return cls(label, function, inputs, tuple(models), Arithmetic(models), adopt)

    @classmethod
    def calling(cls, label: str, model: Any, call: Any, inputs: Inputs) -> Side:
        """The side that runs `call(model, *args, **kwargs)`, or the model itself."""
        model = backends.runnable(model)
        opened = as_model(model) or as_pipeline(model) or open_model(model, label)
        if call is None:
            return cls.of(label, model, inputs, models=[opened])
        resolved = remote_function(call, model)

        def function(*args: Any, **kwargs: Any) -> Any:
            return resolved(model, *args, **kwargs)

        return replace(cls.of(label, function, inputs, models=[opened]), call=call)

    def given(self, inputs: Inputs) -> Side:
        return self if inputs is self.inputs else replace(self, inputs=inputs, archive=NO_ARCHIVE)

    def seeded(self, seed: int | None) -> Side:
        """With every run drawing from this seed."""
        if seed is None:
            return self
        if not (isinstance(seed, numbers.Integral) and 0 <= seed < 1 << 32):
            raise UsageError(f"seed={seed!r} is no seed; give a whole number from 0 to 2**32 - 1")
        return replace(self, seed=int(seed))

    def following(self, routes: Sequence[Route], slack: float) -> Side:
        """Making these top-k choices wherever its own are within `slack` of them."""
        return replace(self, routes=tuple(routes), slack=slack)

    def seen_through(self, view: Callable[[Any], Any]) -> Side:
        """With `view(output)` for its output."""

        def function(*args: Any, **kwargs: Any) -> Any:
            return view(self.function(*args, **kwargs))

        return replace(self, function=function, views=(*self.views, view))

    def with_model(self, model: Any) -> Side:
        """Around another model, which is called as this side's is."""
        return Side.calling(self.label, model, self.call, self.inputs).set_up_like(self)

    def set_up_like(self, other: Side) -> Side:
        """With what a check or a wrapper has done to the other side."""
        side = replace(self, seed=other.seed, dequantised=other.dequantised)
        for view in other.views:
            side = side.seen_through(view)
        return side

    def refreshed(self) -> Side:
        """With all that it knew forgotten, once its weights have changed."""
        return replace(self, arithmetic=Arithmetic(self.models))

    def within(self, allowance: Allowance) -> Side:
        """Raising `OverBudget` once that is spent. The runs that it has made are free."""
        return self._with_its_runs(allowance=allowance)

    def with_archive(self, archive: Archive) -> Side:
        return self._with_its_runs(archive=archive)

    def having_run(self, run: Run) -> Side:
        """With its plain run known already, from another side that made it."""
        informed = replace(self)
        informed._runs[PLAIN] = run
        return informed

    def _with_its_runs(self, **changes: Any) -> Side:
        """For a change that no run's result depends on."""
        changed = replace(self, **changes)
        object.__setattr__(changed, "_runs", self._runs)  # so each sees those of the other
        return changed

    @property
    def can(self) -> Capability:
        """What all its models can do. Any function can be rerun, and given float64."""
        if not self.models:
            return Capability.RERUN | Capability.FLOAT64
        return reduce(operator.and_, (model.can for model in self.models))

    @property
    def precision(self) -> str | None:
        return self.arithmetic.precision

    @property
    def digits(self) -> str:
        return self.arithmetic.digits

    @property
    def quantised(self) -> bool:
        """So it is another model than the other side."""
        return not self.dequantised and self.arithmetic.has_quantised_weights

    def run(self, spec: RunSpec = PLAIN) -> Run:
        """Made once. Raises `RunError` if the side raises, `Unavailable` if it is not recorded."""
        __tracebackhide__ = True
        outcome = self._runs.get(spec)
        if outcome is None:
            try:
                with self._scope_of(spec):
                    outcome = self._make_claiming(spec)
            except RunError as error:
                outcome = error
            if self._should_keep(spec, outcome):
                self._runs[spec] = outcome
        if isinstance(outcome, RunError):
            raise outcome
        return outcome

    def watch(
        self,
        spec: RunSpec,
        hook: Hook | None,
        *,
        keep: Callable[[Any], Any] = snapshot,
        reading: set[str] | None = None,
    ) -> Run:
        """A run that is made for what a hook sees or does, and so is made each time.

        The hook is shown the modules of the first model, and may end the run with `Finished`. At a
        module that it is not `reading`, tensors may lack their values. `keep` takes what is wanted
        of the output, before the models are put back as they were.
        """
        __tracebackhide__ = True
        if self.allowance:
            self.allowance.spend()
        logger.debug("run the %s %s", self.label, spec)
        if spec.round_activations:
            hook = partial(_rounding, spec.round_activations, hook)
        log = RunLog()
        try:
            with self._prepared(spec), self._showing(hook, reading):
                return Run(keep(self._call(spec, log)), log)
        except Finished:
            return Run(None, log)
        finally:
            self.arithmetic.learn(log)

    def _scope_of(self, spec: RunSpec) -> AbstractContextManager[None]:
        """A recording keeps a rerun under its name, apart from the calls that the test makes."""
        if spec.name is None:
            return nullcontext()
        return extra(spec.name if self.routes is None else ("routed", spec.name))

    def _make_claiming(self, spec: RunSpec) -> Run:
        """Code that refuses float64 by name, as a kernel's wrapper does, is told another dtype."""
        __tracebackhide__ = True
        arithmetic = self.arithmetic
        if spec.upcast_from is None or arithmetic.runs_in_float64 is not None:
            return self.watch(spec, None)
        for claim in dict.fromkeys([None, spec.upcast_from, "float32"]):
            arithmetic.claimed_dtype = claim
            try:
                run = self.watch(spec, None)
            except RunError as error:
                refusal = error
            else:
                arithmetic.runs_in_float64 = True
                return run
        arithmetic.runs_in_float64 = False
        arithmetic.claimed_dtype = None
        raise refusal

    def _should_keep(self, spec: RunSpec, outcome: Run | RunError) -> bool:
        if not spec.reset:  # the next such run starts from another state
            return False
        if isinstance(outcome, RunError):
            return not outcome.out_of_memory  # its traceback holds what filled the memory
        if spec == PLAIN:  # the check holds that output anyway
            return True
        reruns = (run for made, run in self._runs.items() if made != PLAIN)
        elements = outcome.elements + sum(run.elements for run in reruns if isinstance(run, Run))
        return is_worth_keeping(elements)

    @contextmanager
    def _prepared(self, spec: RunSpec) -> Iterator[None]:
        """The models' weights, state and random numbers, as the run is to find them."""
        with ExitStack() as stack:
            for model in self.models:
                if spec.round_weights:
                    rounded, dtype = spec.round_weights
                    stack.enter_context(model.rounded(list(rounded), dtype))
                if spec.perturb_weights:
                    chosen, seed = spec.perturb_weights
                    perturbed = parameters(model) if chosen is None else list(chosen)
                    stack.enter_context(model.perturbed(perturbed, seed))
                if spec.reset:
                    stack.enter_context(model.resetting())
            if self.seed is not None:
                stack.enter_context(backends.seeded(self.seed))
                if self.models:  # the model may be in another interpreter
                    stack.enter_context(self.models[0].seeded(self.seed))
            yield

    @contextmanager
    def _showing(self, hook: Hook | None, reading: set[str] | None) -> Iterator[None]:
        if hook is None:
            yield
            return
        intercept = self.intercept or self.models[0].intercept
        # Every watched run draws the same random numbers, so that their traces can be compared.
        with backends.keeping_rng(), intercept(hook, reading):
            yield

    def _call(self, spec: RunSpec, log: RunLog) -> Any:
        __tracebackhide__ = True
        is_converted = self.adopt is not None or spec.alters_inputs
        alter = spec.alteration(self.precision)
        inputs = self.inputs.copied(self.adopt, alter if is_converted else None)
        options = RunOptions(
            upcast_from=spec.upcast_from,
            claimed_dtype=self.arithmetic.claimed_dtype,
            dither=spec.dither,
            routes=self.routes,
            slack=self.slack,
        )
        try:
            with logged(options, log), backends.running(spec.upcast_from), in_a_run():
                output = self.function(*inputs.args, **inputs.kwargs)
                if spec.upcast_from:
                    for adapter in backends.active():
                        adapter.evaluate(output)
                return output
        except (UsageError, Unavailable):
            raise
        except Exception as error:
            raise RunError(self.label, error, fed=not inputs.is_empty) from error


def is_worth_keeping(elements: int) -> bool:
    """Whether outputs of this size may be held, to save making their runs again."""
    return elements * BYTES_PER_ELEMENT <= budget_bytes() * RERUNS_SHARE


def _adopter(function: Any, models: Sequence[Model], framework: str | None) -> Adopt | None:
    """A model knows its device as well, so it is preferred to its framework."""
    if framework:
        named = backends.named(framework)
        is_of_the_model = bool(models) and models[0].backend is named.backend
        return models[0].adopt if is_of_the_model else named.adopt
    if models:
        return models[0].adopt
    adapter = backends.of_function(function)
    return adapter.adopt if adapter else None


def _rounding(dtype: str, hook: Hook | None, event: Event) -> dict[str, Tensor]:
    rounded = {
        arg: tensor.rounded(dtype)
        for arg, tensor in event.tensors.items()
        if kind_of(tensor.dtype) == "float"
    }
    if hook:
        hook(replace(event, tensors={**event.tensors, **rounded}))
    return rounded


def parameters(model: Model) -> list[str]:
    """The names of its float weights, each once, without the buffers."""
    weights = (weight for layer in model.layers() for weight in layer.weights)
    return [w.name for w in weights if is_inexact(w.dtype) and not w.buffer and not w.tied_to]


@contextmanager
def _with_old_objects_frozen() -> Iterator[None]:
    """Or each collection of garbage would go through all the objects of the frameworks."""
    # Counting frozen objects goes through them too, so it is not done for our own.
    if _HAS_FROZEN.get() or gc.get_freeze_count():
        yield
        return
    token = _HAS_FROZEN.set(True)
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
        _HAS_FROZEN.reset(token)


@contextmanager
def leaving_no_trace(*sides: Side) -> Iterator[None]:
    """Random state is put back only at the end, so that two runs of a random model differ."""
    with ExitStack() as stack:
        stack.enter_context(_with_old_objects_frozen())
        stack.enter_context(backends.keeping_rng())
        for side in sides:
            for model in side.models:
                stack.enter_context(model.keeping_state())
        yield
