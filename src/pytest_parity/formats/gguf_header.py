"""What a GGUF file says of itself, whichever library has read it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..core.tensors import Array
from .gguf_parser import Parsed, parse
from .limits import AGAIN, Damaged

_SHARD = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
# llama.cpp turns neighbouring channels in these, where transformers turns a head's two halves. So
# its converter interleaves the rows of each head of Q and K.
_INTERLEAVED = re.compile(
    r"llama(-embed)?|arcee|arctic|baichuan|bailingmoe|chameleon|deci|deepseek|internlm2|llada"
    r"|granite(moe|hybrid)?|minicpm|mistral3|olmo|smollm3|xverse"
)


class StoredTensor(NamedTuple):
    shape: tuple[int, ...]  # as numpy has it, with the axis that is quantised last
    kind: str  # such as "F32" or "Q4_K"
    number: int  # of that kind


@dataclass(frozen=True)
class Header:
    path: Path  # of the first shard
    metadata: dict[str, Any]  # without the tokenizer's tables
    tensors: dict[str, StoredTensor]  # of all shards

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture", ""))

    @property
    def settings(self) -> dict[str, Any]:
        """With the base that llama.cpp takes where a converter has left it out."""
        prefix = f"{self.architecture}."
        stated = {key: value for key, value in self.metadata.items() if key.startswith(prefix)}
        return {f"{prefix}rope.freq_base": 10_000.0, **stated}

    def setting(self, name: str, default: Any = None) -> Any:
        return self.metadata.get(f"{self.architecture}.{name}", default)

    def row_order(self, name: str) -> Array | None:
        """Where each of transformers' rows lies in this tensor, if the converter moved them."""
        match = re.fullmatch(r"blk\.(\d+)\.attn_([qk])\.(weight|bias)", name)
        if not match or not _INTERLEAVED.fullmatch(self.architecture):
            return None
        heads = self._heads(int(match[1]), of_keys=match[2] == "k")
        rows = self.tensors[name].shape[0]
        if not heads or rows % (2 * heads):
            return None
        return np.arange(rows).reshape(heads, -1, 2).swapaxes(1, 2).reshape(-1)

    def _heads(self, block: int, *, of_keys: bool) -> Any:
        heads = self.setting("attention.head_count")
        if of_keys:
            heads = self.setting("attention.head_count_kv", heads)
        return heads[block] if isinstance(heads, list) else heads


def parse_shards(path: Path) -> list[Parsed]:
    """The headers of the model that this file is, or is a shard of."""
    shards = [parse(shard) for shard in shard_paths(path)]
    stated = shards[0].metadata.get("split.count") or 1  # it is 0 in a file that was merged
    if stated != len(shards) and stated != 1:
        raise Damaged(
            f"it is one of {stated!r:.20} shards, but its name does not say so; name them as "
            "llama-gguf-split does, such as model-00001-of-00002.gguf"
        )
    names = Counter(tensor.name for shard in shards for tensor in shard.tensors)
    for name, count in names.items():
        if count > 1:
            raise Damaged(f"two of its tensors are both named {name!r}; convert the model again")
    return shards


def unnumbered(name: str) -> str:
    """The same for all the shards of one model."""
    return _SHARD.sub(r"-of-\1", name)


def later_shards(name: str, names: Iterable[str]) -> list[str]:
    """A model has no index of its shards, so the first stands for them all. Empty for any other."""
    first, *later = sorted(other for other in names if unnumbered(other) == unnumbered(name))
    return later if name == first else []


def shard_paths(path: Path) -> Iterator[Path]:
    numbered = _SHARD.search(path.name)
    if not numbered or int(numbered[1]) == 0:
        if not path.is_file():
            raise Damaged("it is not a regular file; name the .gguf file itself")
        yield path
        return
    stem, total = path.name[: numbered.start()], numbered[1]
    for number in range(1, int(total) + 1):
        shard = path.with_name(f"{stem}-{number:05}-of-{total}.gguf")
        if not shard.is_file():
            raise Damaged(f"its shard {shard.name} is missing; {AGAIN}")
        yield shard


def as_typed(value: Any) -> Any:
    """A number as it was before it was rounded to float32."""
    return float(str(np.float32(value))) if isinstance(value, float) else value
