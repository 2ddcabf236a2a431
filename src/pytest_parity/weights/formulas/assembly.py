"""Terms for whole weights, from terms for their blocks or for one member of a stack."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from ...core.terms import WHOLE_AXIS, Term, as_key, blocks, concatenate, stack


def assembled(views: Mapping[Term, Term]) -> Term | None:
    """A whole weight, from what each view of it is to hold. None if the views do not cover it.

    A view only picks and reorders, so its steps can be undone, the last first. From
    `{w[:3].T: a, w[3:].T: b}` comes `concatenate([a.T, b.T])`.
    """
    pending = dict(views)
    while True:
        view = max(pending, key=_step_count)
        if view.op == "read":
            return pending[view]
        if view.op != "index" or _is_flip(view):
            pending.update(_undone(view, pending.pop(view)))
            continue
        whole = view.args[0]
        pending[whole] = _joined_blocks(view, pending)
        if pending[whole].shape != whole.shape:
            return None


def _step_count(term: Term) -> int:
    return len(list(term.walk()))


def _is_flip(view: Term) -> bool:
    return view.shape == view.args[0].shape


def _undone(view: Term, content: Term) -> dict[Term, Term]:
    """What the arguments of a view's last step must hold, for the view to hold `content`."""
    argument = view.args[0]
    if view.op == "transpose":
        return {argument: content.transpose(np.argsort(view.how).tolist())}
    if view.op == "index":  # a flip undoes itself
        return {argument: content[as_key(view.how)]}
    if view.op == "concatenate":
        lengths = [part.shape[view.how] for part in view.args]
        return dict(zip(view.args, blocks(content, lengths, view.how)))
    return {argument: content.reshape(argument.shape)}


def _joined_blocks(view: Term, pending: dict[Term, Term]) -> Term:
    """Takes out of `pending` every block of the tensor that `view` is a block of."""
    whole = view.args[0]
    axis = next(axis for axis, item in enumerate(view.how) if item != WHOLE_AXIS)
    positions = np.arange(whole.shape[axis])
    siblings = [block for block in pending if block.op == "index" and block.args[0] == whole]
    siblings.sort(key=lambda block: positions[as_key(block.how)[axis]].min())
    contents = [pending.pop(block) for block in siblings]
    if isinstance(view.how[axis], int):
        return stack(contents, axis)
    return concatenate(contents, axis)


def lifted(term: Term, count: int, stack_of: Callable[[Term], Term | None]) -> Term:
    """The same steps for `count` members at once. `stack_of` gives the stack that a step is in."""
    whole = stack_of(term)
    if whole is not None:
        return whole
    if term.op == "number":
        return term
    args = tuple(lifted(arg, count, stack_of) for arg in term.args)
    shape = (count, *term.shape)
    if term.op == "reshape":
        return args[0].reshape(shape)
    if term.op == "transpose":
        return args[0].transpose(0, *(axis + 1 for axis in term.how))
    if term.op in ("concatenate", "stack"):
        return Term(term.op, shape, args, term.how + 1)
    if term.op == "index":
        return Term(term.op, shape, args, (WHOLE_AXIS, *term.how))
    return Term(term.op, shape, args, term.how)


def simplified(term: Term) -> Term:
    """A part that is taken out of a join is the very part that was put in."""
    term = replace(term, args=tuple(map(simplified, term.args)))
    if term.op != "index" or len(term.how) != 1:
        return term
    return _parts_by_index(term.args[0]).get(term.how[0], term)


def _parts_by_index(joined: Term) -> dict[object, Term]:
    """The parts of a join along the first axis, each under the index that takes it out again."""
    parts: dict[object, Term] = {}
    if joined.op == "stack" and joined.how == 0:
        parts.update(enumerate(joined.args))
    elif joined.op == "concatenate" and joined.how == 0:
        start = 0
        for part in joined.args:
            parts[start, start + len(part), None] = part
            start += len(part)
    return parts
