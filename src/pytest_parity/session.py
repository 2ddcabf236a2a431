"""The `Parity` object: a thin front over the checks, which keeps their results."""

from __future__ import annotations

import numbers
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from types import FrameType, TracebackType
from typing import Any

from . import ledger
from .checks.compare import Criteria, globs, judge
from .checks.judging.evidence import with_evidence
from .checks.judging.settling import settled
from .checks.judging.setups import with_setups
from .checks.judging.tables import with_cells
from .checks.stage import stage
from .checks.wrappers import plain_sides
from .core.thresholds import BUDGET
from .core.tolerances import Tolerance
from .core.trees import Encoding
from .errors import ParityError, UsageError
from .report.terminal import render
from .results import Check
from .sides.calls import check_call
from .sides.inputs import Inputs
from .sides.recorded import recorded
from .sides.side import Side
from .verdict.policy import Claim

Globs = str | Iterable[str] | None
Function = Callable[..., Any] | str  # or "py:module:function", to run where the model lives
ON_THESE_INPUTS = Claim()


def _count_of_runs(name: str, value: Any) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < 0:
        raise UsageError(f"{name}={value!r} is no count of model runs; give one such as {BUDGET}")
    return int(value)


def _judged(
    check_on: Callable[[Side, Side, Criteria], Check],
    reference: Side,
    candidate: Side,
    criteria: Criteria,
) -> Check:
    with plain_sides(reference, candidate, criteria) as plain:
        check = plain.with_account(check_on(*plain.sides, criteria))
    return with_setups([with_evidence(check, reference, candidate)], reference, candidate)[0]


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

        Args:
            args, kwargs: Each side gets its own copy, in its framework and dtype. A tokenizer's
                output, given alone, is spread as keywords.

        Example:
            >>> parity.inputs(torch.randn(2, 8))
        """
        given = args[0] if len(args) == 1 else None
        batch = isinstance(given, Encoding) or (
            isinstance(given, Mapping) and not isinstance(given, dict)
        )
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
        seed: int | None = None,
    ) -> Check:
        """Run two functions, and compare their outputs. Between two models, a fault is placed.

        Args:
            name: What the report calls it.
            ref_fn, cand_fn: Functions or models. They may return tensors in any containers.
            inputs: For this check, in place of `Parity.inputs`. A tuple is positional arguments, a
                mapping is keywords, and anything else is one argument.
            atol, rtol: The limit, as in `allclose`. With neither, it is measured.
            metric: What the limit applies to: "max", "mean", "cosine" or "kl".
            mask: True at the output positions to compare.
            ignore: Globs of output paths to leave out.
            frameworks: For each function, whose tensors it takes, as in `("torch", None)`.
            seed: For models that sample: every run of both sides draws from it.

        Example:
            >>> parity.stage("encoder", model[0], port[0], inputs=x).ok
            True
        """
        __tracebackhide__ = True
        criteria = Criteria(Tolerance(atol, rtol, metric), mask, globs(ignore))
        pair = frameworks or (None, None)
        if isinstance(pair, str) or len(pair) != 2:
            raise UsageError("frameworks= takes one name for each side, as in ('torch', 'keras')")
        reference = Side.of("reference", ref_fn, self._inputs(inputs), framework=pair[0])
        candidate = Side.of("candidate", cand_fn, self._inputs(inputs), framework=pair[1])
        sides = reference.seeded(seed), candidate.seeded(seed)
        return self._keep(_judged(partial(stage, str(name)), *sides, criteria))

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
        """Compare two values that are already computed.

        Args:
            name: What the report calls it.
            ref_value, cand_value: Tensors or numbers, in any containers.
            atol, rtol: The limit. With neither, it is derived from the dtype and the scale.
            metric: What the limit applies to: "max", "mean", "cosine" or "kl".
            mask: True at the output positions to compare.
            ignore: Globs of output paths to leave out.

        Example:
            >>> parity.compare("logits", model(x), port(x)).ok
            True
        """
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
        seed: int | None = None,
    ) -> Check:
        """Find every place at which the candidate differs from the reference, and why.

        Args:
            reference, candidate: Models, pipelines that hold several, or what `load` gives.
            inputs: For this check, in place of `Parity.inputs`. A tuple is positional arguments, a
                mapping is keywords, and anything else is one argument.
            ref_call, cand_call: How to call a side, as `call(model, *args, **kwargs)`.
            mask: True at the output positions to compare. Inner padding is then left out too.
            ignore: Globs of output paths to leave out.
            atol, rtol: The limit, as in `allclose`. With neither, it is measured.
                If the outputs meet a given one, an inner place is a fault only if it does not.
            rules: `{candidate's name: reference's name}` for layers or weights that are not
                matched as they should be, in the forms that `transfer` takes.
            seed: For models that sample: every run of both sides draws from it.

        Example:
            >>> port[1] = torch.nn.GELU("tanh")
            >>> fault = parity.bisect(model, port, inputs=x).findings[0]
            >>> fault.candidate, fault.cause, fault.confirmed
            ('1', 'activation', True)
        """
        __tracebackhide__ = True
        from .checks.bisect import bisect

        criteria = Criteria(Tolerance(atol, rtol), mask, globs(ignore))
        self._check_calls(inputs, ref_call=ref_call, cand_call=cand_call)
        ref = Side.calling("reference", reference, ref_call, self._inputs(inputs))
        cand = Side.calling("candidate", candidate, cand_call, self._inputs(inputs))
        sides = recorded(ref.seeded(seed)), cand.seeded(seed)
        return self._keep(_judged(partial(bisect, rules=rules), *sides, criteria))

    def probe(
        self,
        reference: Any,
        candidate: Any,
        *,
        inputs: Any = None,
        ref_call: Callable[..., Any] | str | None = None,
        cand_call: Callable[..., Any] | str | None = None,
        mask: Any = None,
        budget: int = BUDGET,
        seed: int | None = None,
        ignore: Globs = None,
        atol: float | None = None,
        rtol: float | None = None,
    ) -> Check:
        """Look for an input on which the sides differ: longer, batched, padded or rescaled.

        It is shrunk and bisected, and `check.inputs` holds it.

        Args:
            reference, candidate, ref_call, cand_call, ignore, atol, rtol: As in `bisect`.
            inputs: The one that the others are made from, in place of `Parity.inputs`.
            mask: For that input. Each other's padding is left out by itself.
            budget: The most runs of the two models, before the last `bisect`.
            seed: For the inputs that are made, and for models that sample.

        Example:
            >>> port[1] = torch.nn.Sequential(port[1], torch.nn.Hardtanh(-1, 1))
            >>> parity.probe(model, port, inputs=x / 4).trigger
            'differs with its values times 8'
        """
        __tracebackhide__ = True
        from .checks.probe import probe

        criteria = Criteria(Tolerance(atol, rtol), mask, globs(ignore))
        self._check_calls(inputs, ref_call=ref_call, cand_call=cand_call)
        ref = Side.calling("reference", reference, ref_call, self._inputs(inputs)).seeded(seed)
        cand = Side.calling("candidate", candidate, cand_call, self._inputs(inputs)).seeded(seed)
        runs = _count_of_runs("budget", budget)
        return self._keep(_judged(partial(probe, budget=runs), recorded(ref), cand, criteria))

    def tokenizers(
        self,
        reference: Any,
        candidate: Any,
        *,
        texts: str | Iterable[str] | None = None,
        accept: str | Iterable[str] | None = None,
    ) -> Check:
        """Compare ids, round trips, special tokens, padding sides and chat templates.

        Args:
            reference, candidate: Tokenizers, functions from text to ids, or folders or hub names.
            texts: Your own, tried beside the awkward ones.
            accept: The known differences to let pass, by the names that a report prints.

        Example:
            >>> check = parity.tokenizers(lambda t: t.encode(), lambda t: t.lower().encode())
            >>> check.findings[0].details
            ('reference  [65]', 'candidate  [97]')
        """
        __tracebackhide__ = True
        from .checks.tokenizers import tokenizers

        claim = Claim.of_sameness(accept)
        return self._keep(tokenizers(reference, candidate, texts), claim)

    def check(
        self,
        reference: Any,
        candidate: Any,
        *,
        inputs: Any = None,
        budget: int = BUDGET,
        padding_side: str | None = None,
        accept: str | Iterable[str] | None = None,
        ignore: Globs = None,
        rules: dict[Any, Any] | None = None,
        atol: float | None = None,
        rtol: float | None = None,
    ) -> list[Check]:
        """Make every check that applies, as the command `parity check` does.

        It claims that the two are the same, so the first check fails if it has `gaps`.

        Args:
            reference, candidate: Models, or what `load` gives. Each is called in its library's way.
            inputs: Tensors by name, a list of texts, or a file of either. By default they are made
                from what the models declare.
            budget: For `probe`. With 0, no other input is tried.
            padding_side: "left" or "right", for a port that is not meant for the other.
            accept: The gaps and known differences to let pass, by the names that a report prints.
            ignore: Globs of outputs, weights, layers or files to leave out. The runs still judge
                a weight that the other outputs depend on.
            rules: Pairs of layers or weights that cannot be worked out, as in `transfer`.
            atol, rtol: The limit, as in `allclose`. With neither, it is measured.

        Example:
            >>> [(check.name, check.ok) for check in parity.check(model, port)]
            [('bisect', True), ('probe', True), ('weights', True)]
        """
        __tracebackhide__ = True
        from .checks.batching.batches import require_side
        from .checks.every_way import check_every_way
        from .checks.examining.examination import Request
        from .weights.rules import parse_rules

        claim, runs = Claim.of_sameness(accept), _count_of_runs("budget", budget)
        parse_rules(rules)  # so that a slip shows before any run
        criteria = Criteria(
            Tolerance(atol, rtol),
            ignore=globs(ignore),
            warn=False,  # a glob that is no output's may be a weight's, so the inventory warns
            rules=rules,
            probes=runs > 0,
            inputs_are_made=inputs is None,
        )
        request = Request(criteria, runs, padding_side)
        require_side(padding_side)
        checks = check_every_way(reference, candidate, inputs, request)
        return self._keep_all(settled(checks, claim), sys._getframe(1))

    def weights(
        self,
        reference: Any,
        candidate: Any,
        *,
        key: Any = None,
        ignore: Globs = None,
        rules: dict[str, Any] | None = None,
        accept: str | Iterable[str] | None = None,
        atol: float | None = None,
        rtol: float | None = None,
    ) -> Check:
        """Compare the parameters and buffers of two models, whatever their names and layouts.

        Args:
            reference, candidate: Models, state dicts, checkpoint files, folders or hub names.
            key: Where a file keeps its state dict, or a pair of those.
            ignore: Globs of weights, layers or files to leave out.
            rules: Pairs that cannot be worked out, as in `transfer`.
            accept: The gaps to let pass, by the names that a report prints.
            atol, rtol: The limit. With neither, the values must be equal.

        Example:
            >>> parity.weights(model, port.state_dict()).ok
            True
        """
        __tracebackhide__ = True
        from .checks.weights import weights

        how = {"key": key, "ignore": globs(ignore), "rules": rules, "atol": atol, "rtol": rtol}
        check = weights(reference, candidate, accept=accept, **how)
        return self._keep_all([check], sys._getframe(1))[0]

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
        """Save a model and load it again, then compare weights, buffers, ties and outputs.

        Args:
            model: The model, or a wrapper around one.
            save, load: Called as `save(model, directory)` and `load(directory)`.
            inputs: For this check, in place of `Parity.inputs`. A tuple is positional arguments, a
                mapping is keywords, and anything else is one argument.
            call: How to run it, as `call(model, *args, **kwargs)`.
            module: `module(model)` gives the network inside a wrapper.
            ignore: Globs of weights or output paths to leave out.
            atol, rtol: The limit. With neither, the values must be equal.

        Example:
            >>> save = lambda model, folder: torch.save(model, f"{folder}/model.pt")
            >>> load = lambda folder: torch.load(f"{folder}/model.pt", weights_only=False)
            >>> parity.roundtrip(model, save, load, inputs=x).ok
            True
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
        """Compare a loss, then every parameter's gradient.

        Args:
            reference, candidate: Models, or what `load` gives.
            inputs: For this check, in place of `Parity.inputs`. A tuple is positional arguments, a
                mapping is keywords, and anything else is one argument.
            ref_loss, cand_loss: `loss(model, *args, **kwargs)` gives a scalar. By default it is the
                model's own output, or that output's `loss` field.
            ignore: Globs of parameters to leave out.
            rules: Pairs of weights that cannot be worked out, as in `transfer`.
            atol, rtol: The limit, as in `allclose`. With neither, it is measured.

        Example:
            >>> loss = lambda model, x: model(x).square().mean()
            >>> parity.gradients(model, port, inputs=x, ref_loss=loss, cand_loss=loss).ok
            True
        """
        __tracebackhide__ = True
        from .checks.gradients import differentiating, gradients

        criteria = Criteria(Tolerance(atol, rtol), None, globs(ignore))
        self._check_calls(inputs, ref_loss=ref_loss, cand_loss=cand_loss)
        ref = differentiating("reference", reference, ref_loss, self._inputs(inputs))
        cand = differentiating("candidate", candidate, cand_loss, self._inputs(inputs))
        return self._keep(with_setups([gradients(ref, cand, rules, criteria)], ref, cand)[0])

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

        Args:
            ref_step, cand_step: Each takes all the tokens so far, and returns the next token's
                logits. It may keep a cache.
            prompt: The first tokens.
            steps: How many to decode.
            atol, rtol: The limit, as in `allclose`. With neither, it is measured.

        Example:
            >>> ref_step = lambda ids: model(x[ids]).sum(0)
            >>> cand_step = lambda ids: port(x[ids]).sum(0)
            >>> parity.decode(ref_step, cand_step, torch.tensor([0, 1]), steps=3).ok
            True
        """
        __tracebackhide__ = True
        from .checks.decode import decode_exactly

        criteria = Criteria(Tolerance(atol, rtol))
        return self._keep(decode_exactly(ref_step, cand_step, prompt, steps, criteria))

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
        """Compare two runs of one model, then each row alone with the same row in its batch.

        Args:
            model: A model or a function.
            inputs: For this check, in place of `Parity.inputs`. A tuple is positional arguments, a
                mapping is keywords, and anything else is one argument.
            call: How to run it, as `call(model, *args, **kwargs)`.
            lengths: Each row's true length on axis 1.
            padding_side: "left" or "right", for inputs that do not show it.
            ignore: Globs of output paths to leave out.
            atol, rtol: The limit, as in `allclose`. With neither, it is measured.

        Example:
            >>> parity.invariance(model, inputs=x).ok
            True
        """
        __tracebackhide__ = True
        from .checks.batching.batches import Batch
        from .checks.invariance import invariance, running

        criteria = Criteria(Tolerance(atol, rtol), None, globs(ignore))
        self._check_calls(inputs, call=call)
        batch = Batch.of(self._inputs(inputs), lengths, padding_side)
        return self._keep(invariance(running(model, call, batch.inputs), batch, criteria))

    def report(self, *, verbose: bool = False) -> str:
        """The report on every check so far. `verbose` gives a failure in full, as `-v` does."""
        return render(self.checks, verbose=verbose)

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

    def _keep(self, check: Check, claim: Claim = ON_THESE_INPUTS) -> Check:
        return self._keep_all(settled([check], claim), sys._getframe(2))[0]

    def _keep_all(self, checks: list[Check], caller: FrameType) -> list[Check]:
        location = caller.f_code.co_filename, caller.f_lineno
        kept = []
        for check in checks:
            kept.append(replace(with_cells(check), location=location, _render=render))
            self.checks.append(kept[-1])
            ledger.note(check.ok)
        return kept
