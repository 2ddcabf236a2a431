"""Two folders that store their weights alike, and a `dtype` that has the loader cast them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...backends.hf_folders import WEIGHT_FILES, table_in
from ...core.settings import SettingDifference
from ...core.tensors import kind_of
from ...formats.opening import open_checkpoint
from ...inputs.shipped import ShippedModel
from ..examining.pair import Models
from .file_prints import compared_file

_CHECKPOINTS = ("model.safetensors", "pytorch_model.bin")


def recast(models: Models) -> Iterator[SettingDifference]:
    """A port that was saved in 16 bits is no such case, nor one that the user had cast."""
    reference, candidate = models
    loaded = SettingDifference("dtype", reference.shipment.precision, candidate.shipment.precision)
    if not (loaded.ref and loaded.cand and loaded.is_real):
        return
    if stated_dtype(reference) == stated_dtype(candidate):
        return
    stored = stored_dtype(reference)
    if stored and stored == stored_dtype(candidate):
        yield loaded


def have_one_checkpoint(models: Models) -> bool:
    """By their files, or the index of their shards."""
    return any(compared_file(models, name).state == "alike" for name in WEIGHT_FILES)


def stated_dtype(model: ShippedModel) -> Any:
    def in_its_config() -> Any:
        config = table_in(model.file("config.json"))
        return config.get("dtype") or config.get("torch_dtype")

    return model.archive.recall("stated dtype", in_its_config)


def stored_dtype(model: ShippedModel) -> str | None:
    """That of most of the floats in its checkpoint, or in the first shard."""

    def in_its_checkpoint() -> str | None:
        for name in _CHECKPOINTS:
            shards = table_in(model.file(f"{name}.index.json")).get("weight_map", {}).values()
            if path := model.file(min(shards, default=name)):
                return _commonest_float(path)
        return None

    return model.archive.recall("stored dtype", in_its_checkpoint)


def _commonest_float(path: Path) -> str | None:
    sizes: Counter[str] = Counter()
    with open_checkpoint(path) as checkpoint:
        for entry in checkpoint.entries.values():
            sizes[entry.dtype] += entry.size
    return next((dtype for dtype, _ in sizes.most_common() if kind_of(dtype) == "float"), None)
