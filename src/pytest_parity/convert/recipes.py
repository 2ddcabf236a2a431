"""From an option, and the changes made to it, to a term for each role of the target."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, Literal, NamedTuple

from ..core.modules import epsilon_of
from ..core.terms import Term, concatenate, flip, norm_of, ufunc
from ..core.terms import blocks as blocks_of
from ..weights.formulas.combined import FOLD, SUM, combined
from .options import Pool, Rows, SourceOption
from .parts import MATRICES, LayerPart
from .reordering import reordered
from .shared_rows import Order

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
    | weight-norm       | The pattern of the source's bare weight that is the gain    |
    | heads             | A grid of heads, whose first two axes are swapped           |
    | exchange          | A count of equal blocks of rows, and the two that swap      |
    | gates             | The order in which equal blocks of rows are taken           |
    | function          | Its name in numpy                                           |
    | mirror, transpose | Nothing                                                     |
    """

    kind: Literal[
        "rope", "scale", "offset", "channels", "mirror", "transpose", "fold",
        "weight-norm", "heads", "exchange", "gates", "function",
    ]  # fmt: skip
    block: int = 0  # which of a fused weight's
    how: Any = None


def made_by(
    option: SourceOption,
    changes: Sequence[Change],
    target: LayerPart,
    role: str,
    pool: Pool,
    channels: Sequence[Order],
) -> Made:
    """`role` is the one that the option is for, unless it is for the whole part.

    `channels` has an order for each axis along which the target's input is the source's, reordered.
    """
    if option.form == "keep":
        return {}
    if option.form == "constant":
        return {role: Term.full(target.roles[role].shape, option.value)}
    if option.form == "columns":
        return _of_columns(option.rows, target, pool)
    blocks = [_block(option, rows, target, role) for rows in option.rows]
    for change in changes:
        if change.block < len(blocks):
            source = option.rows[change.block].part
            blocks[change.block] = _changed(blocks[change.block], change, source, pool)
    made = blocks[0] if len(blocks) == 1 else _joined(blocks, option.groups)
    if not any(change.kind in ("rope", "channels") for change in changes):
        for order in channels:
            made = _for_other_channels(made, target, order)
    if option.is_of_a_whole_part and "gain" in target.roles and "gain" not in made:
        made["gain"] = norm_of(made["kernel"], target.roles["gain"].shape)
    return {name: term for name, term in made.items() if name in target.roles}


def _of_columns(bands: Sequence[Rows], target: LayerPart, pool: Pool) -> Made:
    """The layers' results are summed. So their biases are too, or else one layer takes the bias."""
    kernel = concatenate([band.part.main[:, band.start : band.stop] for band in bands], 1)
    made = {"kernel": kernel.named("split inputs" if len(bands) == 1 else "join inputs")}
    biased = [band.part for band in bands if "bias" in band.part.roles]
    biases = [part.roles["bias"] for part in biased if pool.has(part, "bias")]
    if "bias" in target.roles:
        made["bias"] = sum(biases[1:], biases[0]) if biases else Term.full((len(kernel),), 0.0)
    return made


def _for_other_channels(made: Made, target: LayerPart, order: Order) -> Made:
    """A kernel's columns follow its input's channels, and so does a weight for each channel."""
    main = next(iter(made))
    if made[main].ndim == 1:
        if target.kind in MATRICES:  # a bias, which is of the outputs
            return made
        axes = dict.fromkeys(made, 0)
    elif target.kind in ("dense", "conv", "lstm", "rnn"):
        axes = {main: 1}
    else:
        return made
    moved = {}
    for role, axis in axes.items():
        if made[role].shape[axis : axis + 1] == (len(order),):
            term = reordered(made[role], axis, order)
            if term is not None:
                moved[role] = term.named("reorder inputs")
    return made | moved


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
    # A transposed convolution has its outputs on the second axis, so its bias goes only whole.
    are_transposed = source.kind == target.kind == "conv-transpose"
    is_whole = rows.length == len(matrix) == len(target.main)
    if are_transposed and is_whole and "bias" in source.roles:
        return whole | {"bias": source.roles["bias"]}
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
    if kind == "weight-norm":
        gain = follower(source, how, pool)
        return block if gain is None else _with_weight_norm(block, gain)
    # What is done to a kernel's rows is done to its bias too.
    is_of_rows = kind in ("rope", "scale", "heads", "exchange", "gates") or (
        kind == "channels" and how[0] == 0
    )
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
    if kind == "heads":
        grid = term.reshape(*how, *term.shape[1:])
        return grid.swapaxes(0, 1).reshape(term.shape).named("regroup heads")
    if kind == "exchange":
        return _exchanged(term, *how)
    if kind == "gates":
        gates = blocks_of(term, [len(term) // len(how)] * len(how))
        return concatenate([gates[number] for number in how]).named("reorder gates")
    if kind == "function":
        return ufunc(how, term).named(how)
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


def _exchanged(term: Term, count: int, first: int, second: int) -> Term:
    pieces = blocks_of(term, [len(term) // count] * count)
    pieces[first], pieces[second] = pieces[second], pieces[first]
    return concatenate(pieces).named(f"exchange blocks {first} and {second}")


def _with_weight_norm(block: Made, gain: LayerPart) -> Made:
    """For a weight norm that is a wrapper, or the model's own code."""
    main = next(iter(block))
    for_each_row = gain.main.reshape(-1, *[1] * (block[main].ndim - 1))
    return block | {main: combined(FOLD, for_each_row, block[main])}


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
