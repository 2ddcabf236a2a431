"""From an option, and the changes made to it, to a term for each role of the target."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, Literal, NamedTuple

from ..core.modules import epsilon_of
from ..core.terms import Term, concatenate, flip, norm_of, ufunc
from ..weights.formulas.combined import SUM, combined
from .options import Pool, Rows, SourceOption
from .parts import LayerPart

Made = dict[str, Term]  # by the target's role; the first is the main one


class Change(NamedTuple):
    """What ports do to a weight, beside copying it.

    | `kind`            | `how`                                                       |
    |-------------------|-------------------------------------------------------------|
    | rope              | A head's size, how much of it turns, and whether to halves  |
    | scale             | The factor                                                  |
    | offset            | 1 or -1                                                     |
    | channels          | An axis, its count of channels, and whether they go last    |
    | fold              | The pattern of the source's part that is folded in          |
    | mirror, transpose | Nothing                                                     |
    """

    kind: Literal["rope", "scale", "offset", "channels", "mirror", "transpose", "fold"]
    block: int = 0  # which of a fused weight's
    how: Any = None


def made_by(
    option: SourceOption, changes: Sequence[Change], target: LayerPart, role: str, pool: Pool
) -> Made:
    """`role` is the one that the option is for, unless it is for the whole part."""
    if option.form == "keep":
        return {}
    if option.form == "constant":
        return {role: Term.full(target.roles[role].shape, option.value)}
    blocks = [_block(option, rows, target, role) for rows in option.rows]
    for change in changes:
        if change.block < len(blocks):
            source = option.rows[change.block].part
            blocks[change.block] = _changed(blocks[change.block], change, source, pool)
    made = blocks[0] if len(blocks) == 1 else _joined(blocks, option.groups)
    if option.is_of_a_whole_part and "gain" in target.roles and "gain" not in made:
        made["gain"] = norm_of(made["kernel"], target.roles["gain"].shape)
    return {name: term for name, term in made.items() if name in target.roles}


def follower(source: LayerPart, pattern: Hashable, pool: Pool) -> LayerPart | None:
    """The free part of that pattern which the source's run reaches next."""
    alike = (part for part in pool.parts if part.pattern == pattern and pool.is_free(part))
    return min(alike, key=lambda part: abs(part.time - source.time), default=None)


def _block(option: SourceOption, rows: Rows, target: LayerPart, role: str) -> Made:
    source = rows.part
    if option.form == "slot":
        term = source.roles[option.role].squeeze().transpose(option.order)
        return {role: term.reshape(target.roles[role].shape)}
    if option.form == "roles":
        return _by_role(source, target)
    if _have_one_weight_norm(source, target):  # so it need not be folded and split again
        return dict(source.roles)
    matrix = source.matrices[rows.view]
    whole = {target.main_role: matrix}
    if "bias" in source.roles and source.roles["bias"].shape == matrix.shape[:1]:
        whole["bias"] = source.roles["bias"]
    if option.form == "table":
        length = len(target.matrices[option.view])
        return {name: _resized(term, length, option.offset) for name, term in whole.items()}
    return {name: _some_rows(term, rows) for name, term in whole.items()}


def _have_one_weight_norm(source: LayerPart, target: LayerPart) -> bool:
    if "gain" not in source.roles or "gain" not in target.roles:
        return False
    same_gain = source.roles["gain"].shape == target.roles["gain"].shape
    return same_gain and source.main.shape == target.main.shape


def _by_role(source: LayerPart, target: LayerPart) -> Made:
    made = {
        role: term
        for role, term in source.roles.items()
        if role in target.roles and term.shape == target.roles[role].shape
    }
    if target.kind in ("lstm", "rnn") and "bias" in made:  # one bias, or two that are summed
        if "recurrent_bias" in source.roles and "recurrent_bias" not in target.roles:
            total = combined(SUM, source.roles["recurrent_bias"], source.roles["bias"])
            made["bias"] = total.named("sum biases")
        made.setdefault("recurrent_bias", Term.full(made["bias"].shape, 0.0))
    return made


def _some_rows(term: Term, rows: Rows) -> Term:
    if rows.length == len(term):
        return term
    if rows.groups == 1:
        return term[rows.start : rows.stop].named("split")
    grouped = term.reshape(rows.groups, -1, *term.shape[1:])
    picked = grouped[:, rows.start // rows.groups : rows.stop // rows.groups]
    return picked.reshape(-1, *term.shape[1:]).named("split by head")


def _resized(table: Term, length: int, offset: int) -> Term:
    if len(table) > length:
        return table[offset : offset + length].named("drop spare rows")
    zeros = Term.full((length - len(table), *table.shape[1:]), 0.0)
    return concatenate([zeros, table] if offset else [table, zeros]).named("add spare rows")


def _joined(blocks: list[Made], groups: int) -> Made:
    main = next(iter(blocks[0]))
    made = {}
    for role in dict.fromkeys(role for block in blocks for role in block):
        # A block with no bias, as keys often have, gets zeros.
        terms = [block.get(role, Term.full(block[main].shape[:1], 0.0)) for block in blocks]
        if groups == 1:
            made[role] = concatenate(terms).named("fuse")
        else:
            rest = terms[0].shape[1:]
            grouped = concatenate([term.reshape(groups, -1, *rest) for term in terms], 1)
            made[role] = grouped.reshape(-1, *rest).named("fuse by head")
    return made


def _changed(block: Made, change: Change, source: LayerPart, pool: Pool) -> Made:
    kind, _, how = change
    if kind == "fold":
        folded_in = follower(source, how, pool)
        return block if folded_in is None else _folded(block, folded_in)
    # What is done to a kernel's rows is done to its bias too.
    is_of_rows = kind in ("rope", "scale") or (kind == "channels" and how[0] == 0)
    roles = list(block) if is_of_rows else [next(iter(block))]
    return block | {role: _with_change(block[role], change) for role in roles}


def _with_change(term: Term, change: Change) -> Term:
    kind, _, how = change
    if kind == "rope":
        return _rope(term, *how)
    if kind == "scale":
        factor: float = how
        return (term * factor).named(f"times {factor:.4g}")
    if kind == "offset":
        return (term + 1).named("plus 1") if how > 0 else (term - 1).named("minus 1")
    if kind == "channels":
        return _channels(term, *how)
    if kind == "mirror":
        return flip(term, tuple(range(2, term.ndim))).named("mirror")
    return term.swapaxes(-1, -2)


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


def _folded(block: Made, part: LayerPart) -> Made:
    """With another part of the source folded in."""
    main = next(iter(block))
    if part.kind == "embedding":  # a table of which only the first row is ever read
        return block | {main: (block[main] + part.main[0]).named("add first row")}
    if part.kind == "batch-norm":
        kernel, bias = _with_batch_norm(block[main], block.get("bias"), part)
        return {main: kernel.named("fold batch norm"), "bias": bias.named("fold batch norm")}
    return {role: _rows_times(term, part.main).named("fold scale") for role, term in block.items()}


def _with_batch_norm(kernel: Term, bias: Term | None, norm: LayerPart) -> tuple[Term, Term]:
    roles = norm.roles
    deviation = ufunc("sqrt", roles["variance"] + (epsilon_of(norm.unit.layer) or 0.0))
    factor = roles["scale"] / deviation if "scale" in roles else ufunc("reciprocal", deviation)
    centred = -roles["mean"] if bias is None else bias - roles["mean"]
    new_bias = centred * factor
    if "bias" in roles:
        new_bias += roles["bias"]
    return _rows_times(kernel, factor), new_bias


def _rows_times(term: Term, factors: Term) -> Term:
    return term * factors.reshape(-1, *[1] * (term.ndim - 1))
