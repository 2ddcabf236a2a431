"""`weight-transposed`, `weight-permuted`, `weight-differs` and `buffer-differs`."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterator

import numpy as np

from ..frameworks.programs import Edits, Op
from ..frameworks.protocol import Weight
from ..numerics.tensors import Array, Tensor
from ..weights.repairs import account, where
from ..weights.views import fold_weight_norm, orders
from .evidence import Evidence, Explanation
from .layout import order_in_words, other_order
from .site import Site

MAX_COMBINATIONS = 12
# A stretch with more weights than a two-way LSTM, or a few layers, is no single mistake.
MAX_WEIGHTS = 16
# A weight from elsewhere in the reference is tried only if so few have its shape.
MAX_LOOKALIKES = 4
_SAMPLE = 4096

# Other values for a weight, with the rank of their source; None leaves it as it is.
Choice = tuple[int, Array] | None


def reordered_channels(evidence: Evidence) -> Iterator[Explanation]:
    """The search has shown that the reference's order repairs what follows. But whose order?"""
    site = evidence.site
    if site is None or not site.reordered:
        return
    pair = site.fault.pair
    held = pair.links[0].alignment.ref_columns or pair.links[0].alignment.cand_columns
    order = order_in_words(np.array(held)) if held and len(pair.links) == 1 else "another order"
    bands = [link.alignment.cand_columns for link in pair.links]
    if len(bands) > 1 and all(isinstance(band, range) for band in bands):
        links = sorted(pair.links, key=lambda link: (link.alignment.cand_columns or [0])[0])
        order = f"the order {', '.join(link.value.origin[0].rpartition('.')[2] for link in links)}"
    weighted = pair.birth.sighting[2] == "out" and pair.partner is not None and site.layer.weights
    choices = _choices(evidence) if weighted else {}
    if not weighted or (choices and all(each[:1] == [None] for each in choices.values())):
        yield from other_order(evidence)
        yield Explanation("layout", f"the channels are in {order}", confirmed=True)
    found = next(other_weights(evidence), None)
    if found and found.confirmed and order == "another order":
        yield found
    message = f"its weight gives the channels in {order}; the code after it needs the reference's"
    yield Explanation("weight-permuted", message, confirmed=bool(found and found.confirmed))


def other_weights(evidence: Evidence) -> Iterator[Explanation]:
    site, program = evidence.site, evidence.program
    if site is None:
        return
    repair = right_weights(evidence, {})
    if repair and program:
        accounts = [_account(site, op, right, program.value(op)) for op, right in repair.items()]
        # The largest weight names the cause, as the bias only follows its rows.
        cause, message = accounts[0]
        others = [_short(op) for op in list(repair)[1:]]
        also = f"; the repair also changed {', '.join(others)}" if others else ""
        yield Explanation(cause, message + also, confirmed=True)
    for op in _weights(evidence) if program else ():
        assert program is not None
        for cause, words, right in _rearranged(program.value(op)):
            yield from evidence.edited({op: right}, cause, f"{_short(op)} {words}")


def unmatched_weights(evidence: Evidence) -> Iterator[Explanation]:
    """From fingerprints alone, which a recorded reference has too."""
    site = evidence.site
    if site is None or not site.weights_differ:
        return
    twins = site.search.setting.partnering.twins
    odd = [w for w in site.layer.weights if "float" in w.dtype and w.name not in twins]
    if odd:
        cause = "buffer-differs" if all(weight.buffer for weight in odd) else "weight-differs"
        names = " and ".join(weight.role for weight in odd)
        yield Explanation(cause, f"no weight of the reference has the values of its {names}")


def right_weights(evidence: Evidence, base: Edits) -> dict[Op, Array] | None:
    """The fewest weights that repair the stretch when taken from the reference, largest first."""
    choices = _choices(evidence)
    options = (each if each[:1] == [None] else [*each, None] for each in choices.values())
    combinations = itertools.islice(itertools.product(*options), 4096)
    for chosen in sorted(combinations, key=_unlikeliness(choices))[:MAX_COMBINATIONS]:
        repair = {op: each[1] for op, each in zip(choices, chosen) if each is not None}
        if repair and evidence.repairs(evidence.rerun({**base, **repair})):
            return dict(sorted(repair.items(), key=lambda item: -item[1].size))
    return None


def _choices(evidence: Evidence) -> dict[Op, list[Choice]]:
    site, program, ops = evidence.site, evidence.program, _weights(evidence)
    if site is None or program is None or not ops:
        return {}
    now = [program.value(op) for op in ops]
    sources = _sources(site, {each.size for each in now})
    used = {id(s) for s in sources for each in now if s.ndim == 1 and _equal(s, each.squeeze())}
    return {op: _options(site, op, sources, used, current) for op, current in zip(ops, now)}


def _unlikeliness(
    choices: dict[Op, list[Choice]],
) -> Callable[[tuple[Choice, ...]], tuple[int, ...]]:
    """A source serves once, a weight like none of them changes, and both sides keep one order."""
    strange = [each[:1] != [None] and bool(each) for each in choices.values()]

    def of(chosen: tuple[Choice, ...]) -> tuple[int, ...]:
        ranks = [each[0] for each in chosen if each is not None]
        left = sum(odd and each is None for odd, each in zip(strange, chosen))
        return len(ranks) - len(set(ranks)), left, len(ranks), ranks != sorted(ranks)

    return of


def _weights(evidence: Evidence) -> list[Op]:
    ops = [op for op in evidence.program.ops if op.weight] if evidence.program else []
    ops = [op for op in ops if "float" in op.dtype]
    if evidence.site:
        listed = {w.name: i for i, w in enumerate(evidence.site.search.theirs.weights)}
        ops.sort(key=lambda op: listed.get(op.weight or "", 0))
    return ops if len(ops) <= MAX_WEIGHTS else []


def _sources(site: Site, sizes: set[int]) -> list[Array]:
    """The partner's weights, and what a port may make of several."""
    own = [w for layer in site.reference_layers() for w in layer.weights if "float" in w.dtype]
    read = {w: site.read(w) for w in own} if len(own) <= MAX_WEIGHTS else {}
    values = {weight: array for weight, array in read.items() if array is not None}
    made = []
    for (first, a), (second, b) in itertools.combinations(values.items(), 2):
        if "bias_ih" in first.role and second.name == first.name.replace("bias_ih", "bias_hh"):
            made.append(a + b)
        elif first.role.endswith(("_g", "original0")) and a.ndim == b.ndim:
            made.append(fold_weight_norm(a, b).astype(b.dtype))
    for role in dict.fromkeys(weight.role for weight in values):
        alike = [array for weight, array in values.items() if weight.role == role]
        for parts in (alike[:count] for count in range(2, len(alike) + 1)):
            if sum(part.size for part in parts) in sizes:
                made += [
                    np.concatenate(parts, axis)
                    for axis in range(parts[0].ndim)
                    if len({p.shape[:axis] + p.shape[axis + 1 :] for p in parts}) == 1
                ]
    band = (site.fault.pair.plain or site.fault.pair.links)[0].alignment.ref_columns
    for array in values.values() if band else ():
        axes = [axis for axis, length in enumerate(array.shape) if length == site.value.shape[-1]]
        made += [array.take(band, axis) for axis in axes]
    return made + list(values.values())


def _options(
    site: Site, op: Op, sources: list[Array], used: set[int], current: Array
) -> list[Choice]:
    """What a weight might have to be. None comes first if it already is one of the sources."""
    twinned = op.weight in site.search.setting.partnering.twins
    fitting = [(rank, s) for rank, s in enumerate(sources) if s.size == current.size]
    if not fitting and not twinned:
        alike = [w for w in site.search.ours.weights if w.shape == current.shape]
        alike = list({site.search.ours.fingerprints[w.name]: w for w in alike}.values())
        read = map(site.read, alike if len(alike) <= MAX_LOOKALIKES else ())
        fitting = [(-1, array) for array in read if array is not None]
    options: list[Choice] = []
    for rank, source in fitting:
        for layout in _layouts(source, current.shape):
            if _equal(layout, current):
                options.insert(0, None)
            elif id(source) not in used:
                options.append((rank, layout))
    changes = [each for each in options if each is not None]
    return [None, *changes] if len(changes) < len(options) else [*changes]


def _layouts(source: Array, shape: tuple[int, ...]) -> Iterator[Array]:
    """The source in each layout that frameworks use, with axes split or merged to fit."""
    source = source.squeeze()
    wanted = set(itertools.accumulate(shape, operator.mul)) - {1}
    for axes in orders(source.ndim):
        moved = source.transpose(axes)
        edges = set(itertools.accumulate(moved.shape, operator.mul))
        if edges <= wanted or wanted <= edges:
            yield moved.reshape(shape)


def _equal(a: Array, b: Array) -> bool:
    """Up to the rounding of `b`'s values to 16 bits, if it holds those."""
    if a.shape != b.shape:
        return False
    step = slice(None, None, max(1, a.size // 61))
    if not np.allclose(a.flat[step], b.flat[step], rtol=1e-6, atol=0):
        return False
    return bool(np.array_equal(a, b) or np.allclose(a, b, rtol=1e-6, atol=0))


def _short(op: Op) -> str:
    return op.weight or ""


def _account(site: Site, op: Op, right: Array, held: Array) -> tuple[str, str]:
    right, name = right.astype(held.dtype), _short(op)
    found = None
    if math.isclose(*(float(np.abs(a).sum(dtype=float)) for a in (right, held)), rel_tol=1e-7):
        square = math.isqrt(held.size)
        if square**2 == held.size and held.squeeze().ndim > 2 and _is_square(held.shape):
            flat = (each.reshape(square, square) for each in (right, held))
            found = account(*map(Tensor.of, flat), _equal)
        found = found or account(Tensor.of(right), Tensor.of(held), _equal)
    if found and found[0].startswith("weight"):
        return found[0], f"{name}: {found[1]}"
    step = slice(None, None, max(1, held.size // _SAMPLE) | 1)
    differs = ~np.isclose(right, held, rtol=1e-6, atol=0)
    if differs.flat[step].mean() > 0.5:
        found = account(*(Tensor.of(each.flat[step]) for each in (right, held)), _equal)
    if found and found[0] == "precision":
        return "precision", f"{name}: {found[1]}"
    weight: Weight | None = next(
        (w for w in site.search.theirs.weights if w.name == op.weight), None
    )
    cause = "buffer-differs" if weight and weight.buffer else "weight-differs"
    return cause, f"{name} is not the reference's: {found[1] if found else where(differs, held)}"


def _is_square(shape: tuple[int, ...]) -> bool:
    return math.isqrt(math.prod(shape)) in itertools.accumulate(shape, operator.mul)


def _rearranged(held: Array) -> Iterator[tuple[str, str, Array]]:
    """Repairs that need nothing of the reference, which may be recorded, or folded here."""
    shape = held.shape
    for a, b in itertools.combinations(range(held.ndim), 2):
        if shape[a] == shape[b] > 1:
            axes = "" if held.ndim == 2 else f" in its axes {a} and {b}"
            yield "weight-transposed", f"must be transposed{axes}", held.swapaxes(a, b)
    side = math.isqrt(held.size)
    if held.squeeze().ndim > 2 and side**2 == held.size and _is_square(shape):
        right = held.reshape(side, side).T.reshape(shape)
        yield "weight-transposed", f"must be transposed, as a {side} x {side} matrix", right
    for space in (range(2, held.ndim), range(held.ndim - 2)):
        if space and 1 < max(shape[axis] for axis in space) <= min(shape[0], 32) * 32:
            yield "weight-permuted", "has its taps reversed", np.flip(held, tuple(space))
