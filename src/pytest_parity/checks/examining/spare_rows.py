"""Two models whose tables of tokens differ only in last rows that no token has.

A table is often padded to a round size. A converter may cut those rows off, as llama.cpp's does
Gemma 3's, or add some. The logits are then compared as far as both sides have them.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from ... import backends
from ...backends.tokenizers import Tokenizer
from ...core.trees import map_leaves
from ...inputs.shipped import ShippedModel
from ...phrases import count
from ...sides.recordings.scopes import Unavailable
from ...sides.side import Side
from ...verdict.gaps import Gap
from ...verdict.kinds import GapKind
from .pair import Pair

LABEL = "ids in use"


def without_spare_rows(pair: Pair) -> Pair:
    in_use = _ids_in_use(pair)
    if not in_use:
        return pair
    sides, gaps = [], list(pair.gaps)
    for model, side in zip(pair.models, pair.sides):
        spare = table_size(model) - in_use
        if spare > 0:
            rows = f"{count(spare, 'row')} at the end of its table of tokens, which no token has"
            gaps.append(Gap(GapKind.NO_SUCH_THING, side=model.label, facts=(rows,)))
            side = _narrowed(side, pair, table_size(model), in_use)
        sides.append(replace(side, ids_in_use=in_use))
    return replace(pair, sides=(sides[0], sides[1]), gaps=tuple(gaps))


def table_size(model: ShippedModel) -> int:
    """0 if it is not known."""
    return next((slot.size for slot in model.interface.slots if slot.role == "tokens"), 0)


def counts_spare_rows(setting: str, pair: Pair) -> bool:
    return bool(pair.sides[0].ids_in_use) and setting.endswith("vocab_size")


def _ids_in_use(pair: Pair) -> int:
    """The size of the smaller table, if the two differ and every token fits in it. Otherwise 0."""
    archive = pair.models[0].archive
    with suppress(Unavailable):  # its outputs were recorded at that width
        return int(archive.kept(LABEL))
    smaller, larger = sorted(map(table_size, pair.models))
    if smaller in (0, larger) or not _every_token_fits(pair, smaller):
        return 0
    archive.keep(LABEL, lambda: smaller)
    return smaller


def _every_token_fits(pair: Pair, size: int) -> bool:
    """Only the reference's tokenizer can show which rows have no token."""
    reference = pair.models[0]
    if any(id_ >= size for id_ in reference.interface.ids.values()):
        return False
    with suppress(Unavailable), reference.archive.asking():
        if _fits(reference.tokenizers.get("tokenizer"), size):
            return True
        # transformers may add a token that the folder's own tokenizer.json does not have.
        return _fits(reference.stored_tokenizer, size)
    return False


def _fits(tokenizer: Any, size: int) -> bool:
    vocabulary = None if tokenizer is None else Tokenizer("reference", tokenizer).vocabulary()
    return max(vocabulary.values()) < size if vocabulary else False


def _narrowed(side: Side, pair: Pair, size: int, in_use: int) -> Side:
    """Hidden states may happen to be as wide as the table is long, so the name must fit too."""
    names = {name for name in pair.gives[0] if any("logits" in g[name][0] for g in pair.gives)}
    if not names:
        return side

    def narrowed(path: str, leaf: Any) -> Any:
        is_logits = not path or path in names  # a lone output has no name
        if is_logits and backends.is_tensor(leaf) and tuple(leaf.shape[-1:]) == (size,):
            return leaf[..., :in_use]
        return leaf

    return side.seen_through(partial(map_leaves, narrowed))
