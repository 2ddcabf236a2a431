"""What a checkpoint may declare. Each limit is far above what real files need."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

# safetensors' own cap. A 70B model's header, or its pickle, is under 1 MB.
HEADER_BYTES = 100 * 2**20
# Training checkpoints nest about 5 deep, a whole pickled model about 30.
NESTING = 100
# numpy 1.x cannot hold more.
AXES = 32
# The largest published single tensors are about 30 GB.
TENSOR_BYTES = 2**38
# The largest models have about 100,000 tensors, and an optimizer keeps three more for each.
NODES = 2_000_000
# The graphs of the largest language models have about 50,000 nodes.
GRAPH_NODES = 500_000
# A small pickle can describe a vast tree by sharing its branches. A real one may hold its state
# dict under two names.
REPEATED_NODES = 250_000
# A model's folder has tens of files, and one from a large run some thousands.
FILES = 100_000
# Deflate cannot exceed 1032 to 1, so a larger claim is false.
EXPANSION = 1100
# The values in JSON or in a GGUF header, and the steps of a pickle. One byte of any of these can
# take a hundred in memory. A GGUF vocabulary of 260,000 tokens takes under 1.5 million with its
# merges, and a pickle about 25 for each tensor.
VALUES = 5_000_000
# The metadata of a distributed checkpoint describes each tensor once for each rank.
DISTRIBUTED_VALUES = 30_000_000
# Exporters that join the names of fused nodes reach a few thousand.
NAME_CHARACTERS = 2**16
# Elements that a file may describe without storing them, as expanded masks and sparse tensors do.
UNSTORED_ELEMENTS = 2**28
# HDF5 is slow to walk, and hard links let a small file hold the same group any number of times.
HDF5_REPEATS = 10_000
# A chunk is unpacked whole, however small its array. h5py chooses at most 1 MiB.
HDF5_CHUNK_BYTES = 2**24
# numpy's own reader stops at 10,000.
NPY_HEADER_BYTES = 2**20
# A GGUF file stacks a layer's experts, so the largest have about 2,000 tensors, and 100 keys.
GGUF_TENSORS = 100_000
GGUF_KEYS = 100_000
# Tables are made in these sizes before any tensor is read. The deepest models have about 130
# blocks, and the largest vocabularies about a million tokens.
GGUF_SETTINGS = {"block_count": 2_000, "vocab_size": 5_000_000}

AGAIN = "copy or download it again"


class Damaged(Exception):
    """What is wrong with a file. The caller adds which file it is."""


def over_limit(what: str, limit: int | str) -> Damaged:
    shown = f"{limit:,}" if isinstance(limit, int) else limit
    return Damaged(f"{what}; the limit is {shown}, so it is likely damaged: {AGAIN}")


@dataclass
class Budget:
    """A running count of what a file makes its reader do."""

    limit: int
    unit: str
    spent: int = 0

    def spend(self, amount: int = 1) -> None:
        self.spent += amount
        if self.spent > self.limit:
            raise Damaged(
                f"it holds more than {self.limit:,} {self.unit}; {AGAIN}, or save the weights alone"
            )


def name_budget() -> Budget:
    """For a tree, in which one long key is repeated in the name of everything below it."""
    return Budget(HEADER_BYTES, "characters in its names")


def element_budget(stored_bytes: int) -> Budget:
    """For tensors that are each within the limits, but share the same few bytes."""
    limit = EXPANSION * stored_bytes + UNSTORED_ELEMENTS
    return Budget(limit, f"elements in only {stored_bytes:,} bytes")


def checked_shape(name: str, shape: object, itemsize: int) -> tuple[int, ...]:
    if isinstance(shape, Sequence):
        check_axes(name, len(shape))
    if not isinstance(shape, Sequence) or not all(map(_is_length, shape)):
        raise Damaged(f"{name!r} has no valid shape; {AGAIN}")
    if math.prod(n or 1 for n in shape) * itemsize > TENSOR_BYTES:
        raise Damaged(
            f"{name!r} declares shape {tuple(shape)}, over the limit of "
            f"{TENSOR_BYTES >> 30} GiB for one tensor; {AGAIN}"
        )
    return tuple(shape)


def _is_length(size: object) -> bool:
    return type(size) is int and 0 <= size < 2**64  # a pickle's integers may be megabytes long


def check_axes(name: str, count: int) -> None:
    if count > AXES:
        raise over_limit(f"{name!r} declares {count:,} axes", AXES)


def check_header(size: int) -> None:
    if size > HEADER_BYTES:
        raise over_limit(f"its header declares {size:,} bytes", f"{HEADER_BYTES >> 20} MiB")


def check_name(length: int) -> None:
    if length > NAME_CHARACTERS:
        raise over_limit(f"it has a name of {length:,} characters", NAME_CHARACTERS)


def check_nesting(depth: int) -> None:
    if depth > NESTING:
        raise Damaged(
            f"it is nested more than {NESTING} levels deep; {AGAIN}, or save the weights alone"
        )
