"""Which positions of a padded batch are real, going by the inputs and the reference's masks."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..core.tensors import Array, Tensor
from .site import NEARBY, Site

MAX_PADDINGS = 3


def real_positions(site: Site, length: int, rows: int | None = None) -> list[Array]:
    """A few masks of shape (rows, length), each of which may be true at the real positions."""
    masks: dict[bytes, Array] = {}
    for mask in _possible_masks(site, length):
        is_padding = mask.any(axis=1).all() and not mask.all()
        if is_padding and rows in (None, len(mask)):
            masks.setdefault(mask.tobytes(), mask)
        if len(masks) == MAX_PADDINGS:
            break
    return list(masks.values())


def padded_rows(site: Site) -> Array | None:
    """Which rows of the batch are padded, if a mask among the inputs says so."""
    for given in map(Tensor.values, site.inputs):
        if given.ndim == 2 and _is_binary(given):
            return np.asarray(given.min(axis=1) != given.max(axis=1))
    return None


def _possible_masks(site: Site, length: int) -> Iterator[Array]:
    yield from _from_the_inputs(site, length)
    yield from _from_the_reference(site, length)


def _from_the_inputs(site: Site, length: int) -> Iterator[Array]:
    for given in map(Tensor.values, site.inputs):
        if given.shape[1:] == (length,) and _is_binary(given):
            # An `attention_mask` marks the real positions, and a `key_padding_mask` the pads.
            yield given != 0
            yield given == 0
        elif given.ndim == 1 and given.dtype.kind in "iu":  # the length of each row
            yield np.arange(length) < given[:, None]


def _from_the_reference(site: Site, length: int) -> Iterator[Array]:
    """The padding that the search found at the nearest activations, batch-first or time-first."""
    nearest = sorted(site.masks, key=lambda index: abs(index - site.activation.index))
    for index in nearest[:NEARBY]:
        mask = site.masks[index]
        if mask.ndim == 3 and length in mask.shape[:2]:
            real = np.asarray(mask.any(axis=2))
            yield real if real.shape[1] == length else real.T


def _is_binary(values: Array) -> bool:
    return bool(np.isin(values, (0, 1)).all())
