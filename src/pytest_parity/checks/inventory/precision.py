"""A config whose `dtype` has the loader cast weights that both folders store alike."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from ...backends.hf_folders import table_in
from ...core.settings import Difference
from ...core.tensors import kind_of
from ...formats.opening import open_checkpoint
from ...inputs.shipped import ShippedModel

_CHECKPOINTS = ("model.safetensors", "pytorch_model.bin")


def recast(sides: tuple[ShippedModel, ShippedModel]) -> Iterator[Difference]:
    """A port that was saved in 16 bits is no such case, nor one that the user had cast."""
    loaded = Difference("dtype", *(side.shipment.precision for side in sides))
    if not (loaded.ref and loaded.cand and loaded.is_real):
        return
    ref_stated, cand_stated = (_dtype_in(table_in(side.file("config.json"))) for side in sides)
    if ref_stated == cand_stated:
        return
    ref_stored, cand_stored = map(_stored_dtype, sides)
    if ref_stored and ref_stored == cand_stored:
        yield loaded


def _dtype_in(config: Mapping[str, Any]) -> Any:
    return config.get("dtype") or config.get("torch_dtype")


def _stored_dtype(side: ShippedModel) -> str | None:
    """That of most of the floats in its checkpoint, or in the first shard."""
    for name in _CHECKPOINTS:
        shards = table_in(side.file(f"{name}.index.json")).get("weight_map", {}).values()
        if path := side.file(min(shards, default=name)):
            sizes: Counter[str] = Counter()
            with open_checkpoint(path) as checkpoint:
                for entry in checkpoint.entries.values():
                    sizes[entry.dtype] += entry.size
            return next((each for each, _ in sizes.most_common() if kind_of(each) == "float"), None)
    return None
