"""From an option, and the changes made to it, to the values of each of the target's views."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from ..core.modules import epsilon_of
from ..weights.terms import Term, concatenate, norm_of
from .options import Option, Pool, Rows
from .parts import Part

Made = dict[str, Term]  # by the target's role


class Change(NamedTuple):
    """What ports do to a weight, beside copying it."""

    kind: Literal["rope", "scale", "offset", "channels", "mirror", "transpose", "fold"]
    block: int = 0  # which of a fused weight's
    how: Any = None


def made_by(
    option: Option, changes: Sequence[Change], target: Part, role: str | None, pool: Pool
) -> Made:
    """`role` is the one slot that the option is for, if it is not for the whole part."""
    if option.form == "keep":
        return {}
    if option.form == "constant":
        return {str(role): Term.full(target.roles[str(role)].shape, float(option.detail))}  # type: ignore[arg-type]
    blocks = [_block(option, rows, target, role) for rows in option.rows]
    for change in changes:
        if change.block < len(blocks):
            source = option.rows[change.block].part
            blocks[change.block] = _changed(blocks[change.block], change, source, pool)
    made = blocks[0] if len(blocks) == 1 else _joined(blocks, option.groups)
    if "gain" in target.roles and "gain" not in made and role is None:
        made["gain"] = norm_of(made["kernel"], target.roles["gain"].shape)
    return {name: term for name, term in made.items() if name in target.roles}


def _block(option: Option, rows: Rows, target: Part, role: str | None) -> Made:
    part, main = rows.part, next(iter(target.roles))
    if option.form == "slot":
        detail: Any = option.detail
        term = np.squeeze(part.roles[detail[0]])  # type: ignore[call-overload]
        return {str(role): term.transpose(detail[1]).reshape(target.roles[str(role)].shape)}
    if option.form == "roles":
        return _by_role(part.roles, target)
    matrix, wanted = part.matrices[rows.view], len(target.matrices[option.view])
    gains = {each.roles["gain"].shape if "gain" in each.roles else each for each in (part, target)}
    if len(gains) == 1 and part.main.shape == target.main.shape:
        return dict(part.roles)
    found = {main: matrix}
    if "bias" in part.roles and part.roles["bias"].shape == matrix.shape[:1]:
        found["bias"] = part.roles["bias"]
    if option.form == "table":
        return {name: _resized(t, wanted, int(option.detail)) for name, t in found.items()}  # type: ignore[call-overload]
    return {name: _rows(term, rows) for name, term in found.items()}


def _by_role(have: Mapping[str, Term], target: Part) -> Made:
    made = {r: t for r, t in have.items() if r in target.roles and t.shape == target.roles[r].shape}
    if target.kind in ("lstm", "rnn") and "bias" in made:  # one bias, or two that are summed
        if "recurrent_bias" in have.keys() - target.roles.keys():
            made["bias"] = (have["recurrent_bias"] + have["bias"]).named("sum biases")
        made.setdefault("recurrent_bias", Term.full(made["bias"].shape, 0.0))
    return made


def _rows(term: Term, rows: Rows) -> Term:
    if rows.stop - rows.start == len(term):
        return term
    if rows.groups == 1:
        return term[rows.start : rows.stop].named("split")
    grouped = term.reshape(rows.groups, -1, *term.shape[1:])
    picked = grouped[:, rows.start // rows.groups : rows.stop // rows.groups]
    return picked.reshape(-1, *term.shape[1:]).named("split by head")


def _resized(table: Term, length: int, start: int) -> Term:
    if len(table) > length:
        return table[start : start + length].named("drop spare rows")
    zeros = Term.full((length - len(table), *table.shape[1:]), 0.0)
    return concatenate([zeros, table] if start else [table, zeros]).named("add spare rows")


def _joined(blocks: list[Made], groups: int) -> Made:
    main, made = next(iter(blocks[0])), {}
    for role in dict.fromkeys(role for block in blocks for role in block):
        # A block with no bias, as keys often have, gets zeros.
        terms = [b[role] if role in b else Term.full(b[main].shape[:1], 0.0) for b in blocks]
        if groups == 1:
            made[role] = concatenate(terms).named("fuse")
        else:
            rest = terms[0].shape[1:]
            grouped = concatenate([term.reshape(groups, -1, *rest) for term in terms], 1)
            made[role] = grouped.reshape(-1, *rest).named("fuse by head")
    return made


def _changed(block: Made, change: Change, source: Part, pool: Pool) -> Made:
    main, how = next(iter(block)), change.how
    kernel = block[main]
    if change.kind == "rope":
        return {role: _rope(term, *how) for role, term in block.items()}
    if change.kind == "scale":
        return {role: (term * how).named(f"times {how:.4g}") for role, term in block.items()}
    if change.kind == "offset":
        return block | {
            main: (kernel + 1).named("plus 1") if how > 0 else (kernel - 1).named("minus 1")
        }
    if change.kind == "channels":
        axis, channels, last = how
        roles = block if axis == 0 else [main]
        return block | {role: _channels(block[role], axis, channels, last) for role in roles}
    if change.kind == "mirror":
        return block | {main: np.flip(kernel, tuple(range(2, kernel.ndim))).named("mirror")}  # type: ignore[call-overload]
    if change.kind == "transpose":
        return block | {main: kernel.swapaxes(-1, -2)}
    other = follower(source, how, pool)
    return block if other is None else _folded(block, other)


def _rope(term: Term, size: int, rotated: int, to_halves: bool) -> Term:
    """Within each head, from neighbours that turn together to halves that do, or back."""
    rest = term.shape[1:]
    heads = term.reshape(-1, size, *rest)
    pairs = (rotated // 2, 2) if to_halves else (2, rotated // 2)
    turned = heads[:, :rotated].reshape(len(heads), *pairs, *rest).swapaxes(1, 2)
    if rotated < size:
        turned = concatenate([turned.reshape(len(heads), rotated, *rest), heads[:, rotated:]], 1)
    return turned.reshape(term.shape).named("RoPE to halves" if to_halves else "RoPE to pairs")


def _channels(term: Term, axis: int, channels: int, last: bool) -> Term:
    """An axis that is a flattened map, with its channels moved."""
    split = (channels, -1) if last else (-1, channels)
    opened = term.reshape(*term.shape[:axis], *split, *term.shape[axis + 1 :])
    moved = opened.swapaxes(axis, axis + 1).reshape(term.shape)
    return moved.named("channels last" if last else "channels first")


def follower(source: Part, label: Hashable, pool: Pool) -> Part | None:
    """The free part of that pattern which the source's run reaches next."""
    alike = (part for part in pool.parts if part.pattern == label and pool.is_free(part))
    return min(alike, key=lambda part: abs(part.time - source.time), default=None)


def _folded(block: Made, other: Part) -> Made:
    main = next(iter(block))
    kernel, roles = block[main], other.roles
    if other.kind == "embedding":  # a table of which only the first row is ever read
        return block | {main: (kernel + other.main[0]).named("add first row")}
    if other.kind == "batch-norm":
        root = np.sqrt(roles["variance"] + (epsilon_of(other.unit.layer) or 0.0))
        factor = roles["scale"] / root if "scale" in roles else np.reciprocal(root)
        bias = (block["bias"] - roles["mean"] if "bias" in block else -roles["mean"]) * factor
        made = {main: kernel * factor.reshape(-1, *[1] * (kernel.ndim - 1))}
        made["bias"] = bias + roles["bias"] if "bias" in roles else bias
        return {role: term.named("fold batch norm") for role, term in made.items()}
    scaled = {r: t * other.main.reshape(-1, *[1] * (t.ndim - 1)) for r, t in block.items()}
    return {role: term.named("fold scale") for role, term in scaled.items()}
