"""A term as numpy code, for a script, and in words, for a table."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

from ...core.terms import Term, summed_axes

_SIGNS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/"}
_WORDS = {
    "reshape": "reshape",
    "transpose": "transpose",
    "index": "slice",
    "concatenate": "join",
    "stack": "stack",
    "norm": "norm",
    "ufunc": "combine",
}
_CONSTANTS = {0: "zeros", 1: "ones"}


def code_of(term: Term, variables: Mapping[Term, str]) -> str:
    """An expression that computes just what `term.values` does. No weight's name is in it.

    `variables` names every weight that is read, and any other step that has a line of its own.
    """
    if term in variables:
        return variables[term]
    if term.op == "number":
        return _number(term.how)
    if term.op == "full":
        return f"np.full({term.shape}, {_number(term.how)}, np.float32)"
    if term.op == "label":
        return code_of(term.args[0], variables)
    if _is_infix(term):
        return f" {_SIGNS[term.how]} ".join(_operand(arg, variables) for arg in term.args)
    if term.op in ("reshape", "transpose", "index"):
        return _operand(term.args[0], variables) + _rearrangement(term)
    return _numpy_call(term, ", ".join(code_of(arg, variables) for arg in term.args))


def _is_infix(term: Term) -> bool:
    return term.op == "ufunc" and term.how in _SIGNS


def _operand(term: Term, variables: Mapping[Term, str]) -> str:
    """Its code, in brackets if a sign or a method beside it would bind more tightly."""
    while term.op == "label" and term not in variables:
        term = term.args[0]
    code = code_of(term, variables)
    return f"({code})" if _is_infix(term) and term not in variables else code


def _rearrangement(term: Term) -> str:
    if term.op == "reshape":
        return f".reshape({', '.join(map(str, term.shape)) or '()'})"
    if term.op == "transpose":
        return ".T" if term.how == (1, 0) else f".transpose{term.how}"
    return f"[{', '.join(map(_index_text, term.how))}]"


def _numpy_call(term: Term, arguments: str) -> str:
    if term.op == "ufunc":
        return f"np.{term.how}({arguments})"
    if term.op == "norm":
        axes = summed_axes(term)
        root = f"np.sqrt(np.square({arguments}, dtype=np.float64).sum({axes}, keepdims=True))"
        return root if term.shape else f"{root}.reshape(())"
    if term.op in ("concatenate", "stack"):
        axis = f", axis={term.how}" if term.how else ""
        return f"np.{term.op}([{arguments}]{axis})"
    raise AssertionError(f"a step of kind {term.op!r} has no code")


def _number(value: float) -> str:
    return repr(value) if math.isfinite(value) else f"float('{value}')"


def _index_text(item: Any) -> str:
    if isinstance(item, int):
        return str(item)
    return ":".join("" if bound is None else str(bound) for bound in item).removesuffix(":")


def steps_of(term: Term) -> list[str]:
    """In words: its labels, and what else is done around them."""
    words = list(dict.fromkeys(_words(term, labelled=False)))
    if len(words) > 1:  # a reshape goes with most other steps, and says nothing there
        return [word for word in words if word != "reshape"]
    return words


def _words(step: Term, labelled: bool) -> Iterator[str]:
    for arg in step.args:
        yield from _words(arg, labelled or step.op == "label")
    if step.op == "label":
        yield step.how
    elif labelled:
        return
    elif step.op == "full":
        yield _CONSTANTS.get(step.how, "constant")
    elif step.op in _WORDS:
        yield _WORDS[step.op]
