"""What a config may ask for, checked before a library spends minutes and gigabytes on it."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Any, Mapping

from ..core import memory
from ..core.settings import flattened
from ..errors import UsageError
from ..formats.limits import Damaged
from ..formats.links import file_beside

# Each of these becomes so many Python objects. The deepest published models have 1,000 layers, the
# widest 2,048 experts in a layer, and the largest classifiers some 30,000 labels.
COUNTS = (
    (re.compile(r"layers?(_per_block)?$|depths?$|(^|_)blocks$"), 2_000),
    (re.compile(r"experts$"), 20_000),
    (re.compile(r"^num_labels$"), 1_000_000),
)
# Weights of one bit each are the densest.
VALUES_PER_BYTE = 8
# For tables that a model computes, and heads that its checkpoint lacks.
UNSTORED_VALUES = 1 << 28


def require_sane(spec: str, config: Mapping[str, Any]) -> None:
    try:
        fields = flattened(config)
    except RecursionError:
        raise UsageError(f"{spec} has a config that is nested too deeply; mend it") from None
    for name, value in fields.items():
        numbers = value if isinstance(value, (list, tuple)) else [value]
        largest = max((number for number in numbers if type(number) is int), default=0)
        for names, limit in COUNTS:
            if largest > limit and names.search(name.rpartition(".")[2]):
                raise UsageError(
                    f"{spec} sets {name} to {largest:,}, and the limit is {limit:,}; mend that"
                )


def require_shards_inside(folder: str) -> None:
    """A library would follow an index wherever it points."""
    if not os.path.isdir(folder):
        return
    for index in Path(folder).glob("*.index*.json"):
        try:
            for shard in set(json.loads(index.read_bytes())["weight_map"].values()):
                file_beside(index, shard, "shard")
        except Damaged as error:
            raise UsageError(f"cannot read {index}: {error}") from None
        except (ValueError, LookupError, TypeError, AttributeError):
            continue  # its loader says what is wrong, if it reads this one


def require_room(spec: str, values: int, folder: str | None) -> None:
    """For a model of so many values, that is to be loaded from `folder` or else left at random."""
    if folder is None:
        available = memory.available()
        if available is not None and 2 * values > available:  # even in 16 bits
            raise UsageError(
                f"{spec} describes a model of {values:,} values, which does not fit in memory; "
                "check the sizes in its config"
            )
        return
    stored = sum(entry.stat().st_size for entry in os.scandir(folder) if entry.is_file())
    if values > UNSTORED_VALUES + VALUES_PER_BYTE * stored:
        raise UsageError(
            f"{spec} describes a model of {values:,} values, but its files hold {stored:,} bytes; "
            "check the sizes in its config, and that its weights are there"
        )
