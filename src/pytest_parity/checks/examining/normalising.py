"""A runtime that leaves it to its caller to give an embedding the length 1, as llama.cpp does.

Against a model that does so itself, its vector is compared as such a caller would have it.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from ... import backends
from ...core.tensors import Array, roundoff
from ...core.thresholds import FACTOR
from ...sides.recordings.scopes import Unavailable
from ...sides.runs import RunError
from ...sides.side import Side, leaving_no_trace
from ...verdict.gaps import Gap
from ...verdict.kinds import GapKind
from .pair import Pair

OUTPUT = "sentence_embedding"


def normalised_alike(pair: Pair) -> Pair:
    if OUTPUT not in pair.gives[0]:
        return pair
    for own, other in ((1, 0), (0, 1)):
        with suppress(Unavailable, RunError):  # the search will say why a side raises
            has_no_step = "normalising" in pair.models[own].shipment.no_place_for
            if has_no_step and _gives_unit_vectors(pair.sides[other]):
                return _with_normalised(pair, own)
    return pair


def _with_normalised(pair: Pair, index: int) -> Pair:
    sides = list(pair.sides)
    sides[index] = sides[index].seen_through(_normalised)
    library = pair.models[index].interface.library
    step = f"a step that normalises {OUTPUT}; {library} leaves that to its caller"
    gap = Gap(GapKind.NO_SUCH_THING, side=pair.models[1 - index].label, facts=(step,))
    return replace(pair, sides=(sides[0], sides[1]), gaps=(*pair.gaps, gap))


def _gives_unit_vectors(side: Side) -> bool:
    with leaving_no_trace(side):
        embedding = backends.export(_embedding_in(side.run().output))
    error = np.abs(_lengths(embedding.values().astype(np.float64)) - 1).max()
    return bool(error <= FACTOR * roundoff(embedding.dtype))


def _normalised(output: Any) -> Any:
    values = backends.export(_embedding_in(output)).values()
    unit = values / np.maximum(_lengths(values), np.finfo(values.dtype).tiny)
    return {**output, OUTPUT: unit} if isinstance(output, dict) else unit


def _embedding_in(output: Any) -> Any:
    """A lone output has no name."""
    return output[OUTPUT] if isinstance(output, dict) else output


def _lengths(vectors: Array) -> Array:
    return np.asarray(np.linalg.norm(vectors, axis=-1, keepdims=True))
