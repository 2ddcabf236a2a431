"""The `Parity` object: a thin front over the checks, which keeps their results."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from types import TracebackType
from typing import Any

from . import ledger
from .checks.compare import Criteria, globs, judge
from .checks.stage import stage
from .checks.tables import with_cells
from .core.tolerances import Tolerance
from .errors import ParityError, UsageError
from .report.terminal import render
from .results import Check
from .runners.calls import check_call
from .runners.runner import Inputs, Runner

Globs = str | Iterable[str] | None
Function = Callable[..., Any] | str  # or "py:module:function", to run where the model lives


class Parity:
    """Runs checks and keeps their results. No check raises on a difference.

    As a pytest fixture it fails the test once, at its end. As a context manager it raises
    `ParityError` on leaving the block.
    """

    def __init__(self) -> None:
        self.checks: list[Check] = []
        self._shared = Inputs()

    def inputs(self, /, *args: Any, **kwargs: Any) -> None:
        """Set the arguments that the checks which follow give to both sides.

        A tokenizer's output, given alone, is spread as keywords.
        """
        batch = len(args) == 1 and isinstance(args[0], Mapping) and not isinstance(args[0], dict)
        self._shared = Inputs((), {**args[0], **kwargs}) if batch else Inputs(args, kwargs)

    def stage(
        self,
        name: str,
        ref_fn: Callable[..., Any],
        cand_fn: Callable[..., Any],
        *,
        inputs: Any = None,
        atol: float | None = None,
        rtol: float | None = None,
        metric: str = "max",
        mask: Any = None,
        ignore: Globs = None,
        frameworks: tuple[str | None, str | None] | None = None,
    ) -> Check:
        """Run both functions and compare their outputs. With no tolerance, it is measured."""
        __tracebackhide__ = True
        criteria = Criteria(Tolerance(atol, rtol, metric), mask, globs(ignore))
        pair = frameworks or (None, None)
        if isinstance(pair, str) or len(pair) != 2:
            raise UsageError("frameworks= takes one name for each side, as in ('torch', 'keras')")
        reference = Runner("reference", ref_fn, self._inputs(inputs), framework=pair[0])
        candidate = Runner("candidate", cand_fn, self._inputs(inputs), framework=pair[1])
        return self._keep(stage(str(name), reference, candidate, criteria))

    def compare(
        self,
        name: str,
        ref_value: Any,
        cand_value: Any,
        *,
        atol: float | None = None,
        rtol: float | None = None,
        metric: str = "max",
        mask: Any = None,
        ignore: Globs = None,
    ) -> Check:
        """Compare two values. With no tolerance, one is derived from their dtype and scale."""
        __tracebackhide__ = True
        criteria = Criteria(Tolerance(atol, rtol, metric), mask, globs(ignore))
        return self._keep(judge(str(name), "compare", ref_value, cand_value, criteria))

    def bisect(
        self,
        reference: Any,
        candidate: Any,
        *,
        inputs: Any = None,
        ref_call: Callable[..., Any] | str | None = None,
        cand_call: Callable[..., Any] | str | None = None,
        mask: Any = None,
        ignore: Globs = None,
        atol: float | None = None,
        rtol: float | None = None,
        rules: dict[str, Any] | None = None,
    ) -> Check:
        """Find every faulty place. `ref_call(model, *args, **kwargs)` says how to call a side.

        With a tolerance, an inner place is a fault only if it exceeds that as well as its noise.
        """
        __tracebackhide__ = True
        from .checks.bisect import bisect

        criteria = Criteria(Tolerance(atol, rtol), mask, globs(ignore))
        self._check_calls(inputs, ref_call=ref_call, cand_call=cand_call)
        ref = Runner.calling("reference", reference, ref_call, self._inputs(inputs))
        cand = Runner.calling("candidate", candidate, cand_call, self._inputs(inputs))
        return self._keep(bisect(ref, cand, criteria, rules))

    def weights(
        self,
        reference: Any,
        candidate: Any,
        *,
        key: Any = None,
        ignore: Globs = None,
        rules: dict[str, Any] | None = None,
        atol: float | None = None,
        rtol: float | None = None,
    ) -> Check:
        """Compare the parameters and buffers of models, state dicts or checkpoint files."""
        __tracebackhide__ = True
        from .checks.weights import weights

        return self._keep(
            weights(
                reference,
                candidate,
                key=key,
                ignore=globs(ignore),
                rules=rules,
                atol=atol,
                rtol=rtol,
            )
        )

    def roundtrip(
        self,
        model: Any,
        save: Function,
        load: Function,
        *,
        inputs: Any = None,
        call: Function | None = None,
        module: Function | None = None,
        ignore: Globs = None,
        atol: float | None = None,
        rtol: float | None = None,
    ) -> Check:
        """Compare a model with what `load(directory)` gives after `save(model, directory)`.

        `call(model, *args, **kwargs)` says how to run it, and `module(model)` gives the network
        inside a wrapper. With no tolerance, weights, buffers and outputs must be equal.
        """
        __tracebackhide__ = True
        from .checks.roundtrip import roundtrip

        criteria = Criteria(Tolerance(atol, rtol), None, globs(ignore), exact=True)
        self._check_calls(inputs, call=call)
        return self._keep(
            roundtrip(model, save, load, self._inputs(inputs), call, module, criteria)
        )

    def gradients(
        self,
        reference: Any,
        candidate: Any,
        *,
        inputs: Any = None,
        ref_loss: Function | None = None,
        cand_loss: Function | None = None,
        ignore: Globs = None,
        rules: dict[str, Any] | None = None,
        atol: float | None = None,
        rtol: float | None = None,
    ) -> Check:
        """Compare `ref_loss(model, *args, **kwargs)` with `cand_loss`, then every gradient.

        With no loss function, the model's own output is the loss, or that output's `loss` field.
        """
        __tracebackhide__ = True
        from .checks.gradients import differentiating, gradients

        criteria = Criteria(Tolerance(atol, rtol), None, globs(ignore))
        self._check_calls(inputs, ref_loss=ref_loss, cand_loss=cand_loss)
        ref = differentiating("reference", reference, ref_loss, self._inputs(inputs))
        cand = differentiating("candidate", candidate, cand_loss, self._inputs(inputs))
        return self._keep(gradients(ref, cand, rules, criteria))

    def decode(
        self,
        ref_step: Callable[..., Any],
        cand_step: Callable[..., Any],
        prompt: Any,
        *,
        steps: int = 16,
        atol: float | None = None,
        rtol: float | None = None,
    ) -> Check:
        """Compare the logits at each step, with both sides fed the reference's likeliest tokens.

        A step takes all the tokens so far, and returns the next token's logits.
        """
        __tracebackhide__ = True
        from .checks.decode import decode

        criteria = Criteria(Tolerance(atol, rtol))
        return self._keep(decode(ref_step, cand_step, prompt, steps, criteria))

    def invariance(
        self,
        model: Any,
        *,
        inputs: Any = None,
        call: Function | None = None,
        lengths: Any = None,
        padding_side: str | None = None,
        ignore: Globs = None,
        atol: float | None = None,
        rtol: float | None = None,
    ) -> Check:
        """Compare two runs of a model, then each row alone with the same row in its batch.

        `lengths` gives each row's true length on axis 1. `padding_side` is "left" or "right",
        for inputs that do not show it.
        """
        __tracebackhide__ = True
        from .checks.batches import Batch
        from .checks.invariance import invariance, running

        criteria = Criteria(Tolerance(atol, rtol), None, globs(ignore))
        self._check_calls(inputs, call=call)
        batch = Batch.of(self._inputs(inputs), lengths, padding_side)
        return self._keep(invariance(running(model, call, batch.inputs), batch, criteria))

    def report(self) -> str:
        """The report on every check so far."""
        return render(self.checks)

    def __enter__(self) -> Parity:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        __tracebackhide__ = True
        if isinstance(error, KeyboardInterrupt):
            return
        # A later exception often follows from the divergence, and must not hide it.
        if not all(self.checks) or (error is None and not self.checks):
            raise ParityError(self.report())

    def _inputs(self, given: Any) -> Inputs:
        return self._shared if given is None else Inputs.of(given)

    def _check_calls(self, inputs: Any, **calls: Function | None) -> None:
        __tracebackhide__ = True
        for name, call in calls.items():
            check_call(name, call, self._inputs(inputs))

    def _keep(self, check: Check) -> Check:
        caller = sys._getframe(2)
        location = caller.f_code.co_filename, caller.f_lineno
        check = replace(with_cells(check), location=location, _render=render)
        self.checks.append(check)
        ledger.note(check.ok)
        return check
