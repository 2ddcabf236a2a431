"""What a GGUF file says of itself, whichever library has read it."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .dtypes import Array
from .limits import Damaged

MAGIC = b"GGUF"
CUT = "it is cut short or damaged; copy or download it again"
_SHARD = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
# llama.cpp turns neighbouring channels in these, where transformers turns a head's two halves. So
# its converter interleaves the rows of each head of Q and K.
_INTERLEAVED = re.compile(
    r"llama(-embed)?|arcee|arctic|baichuan|bailingmoe|chameleon|deci|deepseek|internlm2|llada"
    r"|granite(moe|hybrid)?|minicpm|mistral3|olmo|smollm3|xverse"
)


class Stored(NamedTuple):
    shape: tuple[int, ...]  # as numpy has it, with the axis that is quantised last
    kind: str  # such as "F32" or "Q4_K"
    number: int  # of that kind


@dataclass(frozen=True)
class Header:
    path: Path  # of the first shard
    metadata: dict[str, Any]  # without the tokenizer's tables
    tensors: dict[str, Stored]  # of all shards

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture", ""))

    @property
    def settings(self) -> dict[str, Any]:
        """With the base that llama.cpp takes where a converter has left it out."""
        own = f"{self.architecture}."
        stated = {key: value for key, value in self.metadata.items() if key.startswith(own)}
        return {f"{own}rope.freq_base": 10_000.0, **stated}

    def setting(self, name: str, default: Any = None) -> Any:
        return self.metadata.get(f"{self.architecture}.{name}", default)

    def row_order(self, name: str) -> Array | None:
        """Where each of transformers' rows lies in this tensor, if the converter moved them."""
        found = re.fullmatch(r"blk\.(\d+)\.attn_([qk])\.(weight|bias)", name)
        if not (found and _INTERLEAVED.fullmatch(self.architecture)):
            return None
        heads = self.setting("attention.head_count")
        heads = self.setting("attention.head_count_kv", heads) if found[2] == "k" else heads
        heads = heads[int(found[1])] if isinstance(heads, list) else heads
        rows = self.tensors[name].shape[0]
        if not heads or rows % (2 * heads):
            return None
        return np.arange(rows).reshape(heads, -1, 2).swapaxes(1, 2).reshape(-1)


def shards_of(path: Path) -> list[Path]:
    shards, found = [path], _SHARD.search(path.name)
    if found:
        names = (f"-{n + 1:05}-of-{found[1]}.gguf" for n in range(int(found[1])))
        shards = [path.with_name(path.name[: found.start()] + name) for name in names]
    for shard in shards:
        if not shard.exists():
            raise Damaged(f"its shard {shard.name} is missing; copy or download it again")
        with shard.open("rb") as file:
            if file.read(4) != MAGIC:
                raise Damaged("it is no GGUF file; make one with llama.cpp's convert_hf_to_gguf.py")
    return shards


def as_typed(value: Any) -> Any:
    """A number as it was before it was rounded to float32."""
    return float(str(np.float32(value))) if isinstance(value, float) else value
