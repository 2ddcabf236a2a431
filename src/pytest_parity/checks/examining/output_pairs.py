"""Which output of one model is which of another's: by name, and else by value."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from ...backends.conventions import TensorRoute, TensorRoutes
from ...core.names import affinity, words
from ...core.relative_error import relative_error
from ...core.tensors import Tensor
from ...core.thresholds import ALIKE
from ...inputs.slots import moves

Outputs = Mapping[str, Tensor]

# A name with no other word than these, such as "output_0" or "1", says nothing about the output.
EMPTY_WORDS = frozenset({"output", "out", "onnx"})
# sentence-transformers and its exports have a name of their own for this output of transformers'.
SYNONYMS = (("token_embeddings", "last_hidden_state"), ("last_hidden_state", "token_embeddings"))


class _OutputNames(NamedTuple):
    """An output of each side. A model's only output may have the empty name."""

    ref: str
    cand: str


class _OutputFit(NamedTuple):
    """The routes that give two outputs one shape, and how far apart their values then are."""

    error: float
    ref: TensorRoute
    cand: TensorRoute


def pair_outputs(
    ref: Outputs, cand: Outputs, same_task: bool, spare: set[str], by_shape: bool
) -> tuple[TensorRoutes, TensorRoutes]:
    """Each side's routes to the names that both share.

    The surest reasons for a pair come first, and an output that is paired stays so. Names come
    before values, since a wrong output is close to nothing and must still be compared.

    `spare` are the outputs that a side gives only in case the other has them, so no guess pairs
    them. With `by_shape`, two outputs that are left over are a pair if they alone fit each other.
    """
    if not ref or not cand:
        return {}, {}
    pairing = _OutputPairing(ref, cand)
    pairing.take(_namesakes(ref, cand, same_task))
    if not same_task:  # then likeness in name or in place means nothing
        pairing.take(pairing.close_in_value())
        return pairing.routes

    guesses = [pair for pair in pairing.fitting if spare.isdisjoint(pair)]
    pairing.take(_most_alike_in_name(guesses))
    pairing.take(pairing.close_in_value())
    _pair_by_place(pairing, guesses)
    if by_shape:
        _pair_the_last_two(pairing, guesses)
    return pairing.routes


class _OutputPairing:
    """The pairs that are taken so far. A recording holds their routes in this order."""

    def __init__(self, ref: Outputs, cand: Outputs) -> None:
        self._fits: dict[_OutputNames, _OutputFit] = {}
        for ref_name, cand_name in itertools.product(ref, cand):
            pair = _OutputNames(ref_name, cand_name)
            fits = list(_fits(pair, ref[ref_name], cand[cand_name]))
            if fits:
                self._fits[pair] = min(fits)
        # The pairs that can be given one shape, with the closest in value first.
        self.fitting = sorted(self._fits, key=lambda pair: (self._fits[pair].error, pair))
        # A side's first output is its main one.
        self.main = _OutputNames(next(iter(ref)), next(iter(cand)))
        self._ref_routes: TensorRoutes = {}
        self._cand_routes: TensorRoutes = {}

    @property
    def routes(self) -> tuple[TensorRoutes, TensorRoutes]:
        return self._ref_routes, self._cand_routes

    @property
    def is_empty(self) -> bool:
        return not self._ref_routes

    def close_in_value(self) -> list[_OutputNames]:
        return [pair for pair in self.fitting if self._fits[pair].error < ALIKE]

    def is_free(self, pair: _OutputNames) -> bool:
        ref_is_taken = _has_route(self._ref_routes, pair.ref)
        cand_is_taken = _has_route(self._cand_routes, pair.cand)
        return not ref_is_taken and not cand_is_taken

    def take(self, pairs: Iterable[_OutputNames]) -> None:
        """Each of these in turn, unless one of its outputs is paired already."""
        for pair in pairs:
            if not self.is_free(pair):
                continue
            shared_name = pair.ref or pair.cand or "output"
            fit = self._fits.get(pair)
            self._ref_routes[shared_name] = fit.ref if fit else TensorRoute(pair.ref)
            self._cand_routes[shared_name] = fit.cand if fit else TensorRoute(pair.cand)


def _has_route(routes: TensorRoutes, output: str) -> bool:
    return any(name == output for name, *_ in routes.values())


def _namesakes(ref: Outputs, cand: Outputs, same_task: bool) -> Iterator[_OutputNames]:
    for name in ref:
        # A number is only a position in a tuple, and the two sides may order theirs differently.
        if name not in cand or name.isdigit():
            continue
        # Heads for two tasks both call their result "logits", and mean different things by it.
        if name == "logits" and not same_task:
            continue
        yield _OutputNames(name, name)
    for ref_name, cand_name in SYNONYMS:
        if ref_name in ref and cand_name in cand:
            yield _OutputNames(ref_name, cand_name)


def _most_alike_in_name(pairs: list[_OutputNames]) -> Iterator[_OutputNames]:
    """Those whose names are more like each other than either is like a third."""
    scores = {pair: affinity(words(pair.ref), words(pair.cand)) for pair in pairs}
    for pair, score in scores.items():
        rival_scores = [scores[rival] for rival in pairs if _compete(pair, rival)]
        if score > max(rival_scores, default=0):
            yield pair


def _compete(pair: _OutputNames, rival: _OutputNames) -> bool:
    shares_an_output = pair.ref == rival.ref or pair.cand == rival.cand
    return shares_an_output and pair != rival


def _pair_by_place(pairing: _OutputPairing, guesses: list[_OutputNames]) -> None:
    """A main output, or one whose name says nothing, gets the closest that has its shape."""
    main = pairing.main
    if main in pairing.fitting:
        pairing.take([main])
    for pair in guesses:
        has_a_main_output = pair.ref == main.ref or pair.cand == main.cand
        has_a_nameless_output = any(words(name) <= EMPTY_WORDS for name in pair)
        if has_a_main_output or has_a_nameless_output:
            pairing.take([pair])
    if pairing.is_empty:  # the comparison will then report the two shapes
        pairing.take([main])


def _pair_the_last_two(pairing: _OutputPairing, guesses: list[_OutputNames]) -> None:
    """An export may have a wrong `sentence_embedding` where the reference has `pooler_output`."""
    left_over = [pair for pair in guesses if pairing.is_free(pair)]
    if len(left_over) == 1:
        pairing.take(left_over)


def _fits(names: _OutputNames, ref: Tensor, cand: Tensor) -> Iterator[_OutputFit]:
    """Each way to give the two one shape: by dropping axes of size 1, and moving one axis."""
    ref_dropped = _extra_unit_axes(ref.shape, len(cand.shape))
    cand_dropped = _extra_unit_axes(cand.shape, len(ref.shape))
    ref_values = ref.values().squeeze(ref_dropped)
    cand_values = cand.values().squeeze(cand_dropped)
    if ref_values.ndim != cand_values.ndim or not ref_values.size:
        return
    for order in _orders_that_fit(cand_values.shape, ref_values.shape):
        moved = cand_values.transpose(order) if order else cand_values
        error = relative_error(Tensor.of(ref_values), Tensor.of(moved)).whole
        ref_route = TensorRoute(names.ref, (), ref_dropped)
        cand_route = TensorRoute(names.cand, order, cand_dropped)
        yield _OutputFit(error, ref_route, cand_route)


def _orders_that_fit(shape: tuple[int, ...], wanted: tuple[int, ...]) -> list[tuple[int, ...]]:
    """The orders of its axes that turn `shape` into `wanted`. The plain order is empty."""
    if shape == wanted:  # no other is tried, so that a transposed square stays a fault
        return [()]
    orders = moves(len(shape))
    return [order for order in orders if tuple(shape[axis] for axis in order) == wanted]


def _extra_unit_axes(shape: tuple[int, ...], wanted_rank: int) -> tuple[int, ...]:
    """The axes of size 1 that one side keeps after pooling, and the other does not."""
    surplus = max(0, len(shape) - wanted_rank)
    from_the_last = reversed(range(1, len(shape)))  # axis 0 is the batch's
    unit_axes = [axis for axis in from_the_last if shape[axis] == 1]
    return tuple(unit_axes[:surplus])
