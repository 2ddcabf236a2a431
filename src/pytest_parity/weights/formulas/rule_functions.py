"""A function that the user gave in `rules=`, as one step of a term."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ... import backends
from ...core.modules import Weight
from ...core.tensors import Array
from ...core.terms import Term
from ...errors import UsageError


def rule_term(function: Callable[..., Any], sources: Sequence[Term], target: Weight) -> Term:
    return Term("call", target.shape, tuple(sources), _RuleFunction(function, target))


def constant(values: Array) -> Term | None:
    """None unless all the values are one number."""
    if not values.size or not (values == values.flat[0]).all():
        return None
    return Term.full(values.shape, float(values.flat[0]))


def spelled_out(term: Term) -> Term:
    """In steps that a script can hold. Raises `UsageError` if a rule's function has others."""

    def spell(step: Term) -> Term | None:
        if step.op == "call":
            function: _RuleFunction = step.how
            return function.traced(step.args)
        if step.op == "zeros_like":  # so that the script need not read a weight for its shape
            return Term.full(step.shape, 0.0)
        return None

    return term.rewritten(spell)


@dataclass(frozen=True, eq=False)
class _RuleFunction:
    """It may be anyone's code, so it gets copies, and what it returns is checked."""

    function: Callable[..., Any]
    target: Weight

    def __call__(self, *sources: Array) -> Array:
        target = self.target
        try:
            tensor = backends.export(self.function(*(source.copy() for source in sources)))
        except Exception as error:
            raise UsageError(
                f"rules: the function for {target.name!r} raised {type(error).__name__}: {error}; "
                "it is given one numpy array for each source"
            ) from error
        if tensor.shape != target.shape or tensor.data.dtype.kind not in "biufc":
            raise UsageError(
                f"rules: the function for {target.name!r} returned {tensor.dtype} {tensor.shape}, "
                f"but the weight is {target.dtype} {target.shape}"
            )
        return tensor.values()

    def traced(self, sources: Sequence[Term]) -> Term:
        """The steps that it takes, which show when it is given terms in the place of arrays."""
        try:
            if sources:
                term = self.function(*sources)
            else:
                term = constant(backends.export(self.function()).values())
        except Exception:
            term = None
        if not isinstance(term, Term) or term.shape != self.target.shape:
            raise UsageError(
                f"the rule for {self.target.name!r} cannot be written into a script; keep its "
                "function to reshaping, transposing, slicing, joining and arithmetic in numpy"
            )
        return term
