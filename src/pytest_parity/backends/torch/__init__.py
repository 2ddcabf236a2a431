"""torch, with the loaders of transformers and its kin, timm and fairseq."""

from __future__ import annotations

import sys
from typing import Any

from ..protocol import Backend, Scheme
from ..protocol import Capability as Can


def _pack(value: Any) -> list[str] | None:
    kind = type(value)
    if kind.__module__ != "torch" or kind.__name__ not in ("dtype", "device"):
        return None
    return [kind.__name__, str(value).replace("torch.", "")]


def _unpack(kind: str, name: str) -> Any:
    torch = sys.modules.get("torch")
    if torch is None:
        return name
    if kind == "device":
        return torch.device(name)
    dtype = vars(torch)[name]
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"torch.{name} is not a dtype")
    return dtype


BACKEND = Backend(
    "torch",
    ("torch",),
    f"{__name__}.adapter",
    ~Can.NONE,
    schemes={
        "hf": Scheme(
            f"{__name__}.hf_loader:load",
            on_hub=True,
            markers=("config.json", "model_index.json", "adapter_config.json"),
            safely={"use_safetensors": True},
        ),
        "st": Scheme(
            f"{__name__}.st_loader:load",
            on_hub=True,
            claim=f"{__name__}.claims:of_sentence_transformers",
            safely={"use_safetensors": True},
        ),
        "timm": Scheme(
            f"{__name__}.timm_loader:load",
            on_hub=True,
            claim=f"{__name__}.claims:of_timm",
            safely={"use_safetensors": True},
        ),
        "fairseq": Scheme(f"{__name__}.fairseq_loader:load", suffixes=(".pt",), safely=None),
    },
    layout=f"{__name__}.layout",
    reader=f"{__name__}.reader",
    aliases=("pytorch",),
    stock=r"torch[/\\]nn",
    plumbing=("_call_impl", "_wrapped_call_impl"),
    bookkeeping=("version", "_float_tensor"),  # fairseq's
    pack=_pack,
    unpack=_unpack,
)
