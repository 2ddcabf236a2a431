"""The correct ports whose candidates are edited: the zoo's, and fairseq's to transformers."""

from __future__ import annotations

import copy
import hashlib
import sys
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import transformers

from benchmarks.mutants.drawing import Pair
from benchmarks.zoo.architectures import Architecture, listed
from benchmarks.zoo.variants import main_output
from pytest_parity import load, transfer

FAIRSEQ = Path(__file__).parents[2] / ".envs" / "fairseq" / "bin" / "python"
SOURCE = torch.tensor([[0, 9, 33, 41, 7, 88, 12, 2], [0, 17, 60, 4, 2, 1, 1, 1]])
TARGET = torch.tensor([[2, 11, 50, 6, 70, 9], [2, 30, 31, 14, 1, 1]])
WAVE = torch.randn(2, 500, generator=torch.Generator().manual_seed(0))

_ENCODER = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_SEQ2SEQ = {"d_model": 32} | {
    f"{half}_{name}": size
    for half in ("encoder", "decoder")
    for name, size in (("layers", 2), ("ffn_dim", 64), ("attention_heads", 4))
}
_SPEECH = _ENCODER | {
    "intermediate_size": 64,
    "conv_dim": (16, 16, 16),
    "conv_kernel": (10, 3, 2),
    "conv_stride": (5, 2, 2),
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 4,
}


@dataclass(frozen=True)
class Ported:
    model: str  # transformers' class
    config: dict[str, Any]
    inputs: dict[str, torch.Tensor]
    rules: dict[Any, Any] = field(default_factory=dict)


PORTED = {
    "translation": Ported(
        "FSMTForConditionalGeneration",
        _SEQ2SEQ | {"langs": ["en", "de"], "src_vocab_size": 96, "tgt_vocab_size": 112},
        {"source": SOURCE, "target": TARGET},
        {"*.embed_positions.weight": None},
    ),
    "bart": Ported(
        "BartForConditionalGeneration",
        _SEQ2SEQ | {"vocab_size": 96, "max_position_embeddings": 64},
        {"source": SOURCE, "target": TARGET},
    ),
    "roberta": Ported(
        "RobertaForMaskedLM",
        _ENCODER
        | {"vocab_size": 96, "intermediate_size": 64, "max_position_embeddings": 66}
        | {"type_vocab_size": 1, "layer_norm_eps": 1e-5},
        {"source": SOURCE},
        {"roberta.embeddings.token_type_embeddings.weight": ([], lambda: torch.zeros(1, 32))},
    ),
    "opt": Ported(
        "OPTForCausalLM",
        _ENCODER
        | {"vocab_size": 95, "ffn_dim": 64, "max_position_embeddings": 64}
        | {"do_layer_norm_before": False},
        {"source": SOURCE},
    ),
    "hubert": Ported("HubertModel", _SPEECH, {"wave": WAVE}),
    "wav2vec2": Ported(
        "Wav2Vec2Model",
        _SPEECH | {"feat_extract_norm": "layer", "do_stable_layer_norm": True, "conv_bias": True},
        {"wave": WAVE},
    ),
}


def names(across: bool, aside: bool) -> list[str]:
    """Half of the models, by a hash of their names."""
    every = [f"fairseq/{name}" for name in PORTED] if across else [a.name for a in listed()]
    every.sort(key=lambda name: hashlib.sha256(name.encode()).digest())
    return sorted(every[len(every) // 2 :] if aside else every[: len(every) // 2])


def pair_named(name: str) -> Pair:
    library, _, kind = name.rpartition("/")
    return ported(kind) if library else _of_the_zoo(Architecture(name))


def _of_the_zoo(architecture: Architecture) -> Pair:
    reference, eager = architecture.build(), architecture.build(eager=True)
    inputs = architecture.inputs(reference)
    return Pair(reference, *_builder(eager), inputs, main_output, main_output)


def ported(kind: str, **changes: Any) -> Pair:
    """`changes` are made to the candidate's config."""
    about = PORTED[kind]
    reference = load(f"py:{__package__}.fairseq_models:build", python=str(FAIRSEQ), kind=kind)
    model = getattr(transformers, about.model)
    port = model(model.config_class(**about.config | changes)).eval()
    transfer(reference, port, rules=about.rules)
    tokens = about.inputs.get("target", about.inputs.get("source"))
    mask = None if tokens is None else tokens != 1
    return Pair(reference, *_builder(port), about.inputs, _fairseq, _transformers, mask)


def _builder(model: Any) -> tuple[ModuleType, Any]:
    def build(module: ModuleType) -> Any:
        made = getattr(module, type(model).__name__)(copy.deepcopy(model.config))
        made.load_state_dict(model.state_dict())
        return made.eval()

    return sys.modules[type(model).__module__], build


def _fairseq(model: Any, source: Any = None, target: Any = None, wave: Any = None) -> Any:
    if wave is not None:
        return model(wave, mask=False, features_only=True)["x"]
    return (model(source) if target is None else model(source, (source != 1).sum(1), target))[0]


def _transformers(model: Any, source: Any = None, target: Any = None, wave: Any = None) -> Any:
    if wave is not None:
        return model(wave).last_hidden_state
    decoder = {} if target is None else {"decoder_input_ids": target, "use_cache": False}
    return model(source, attention_mask=(source != 1).long(), **decoder).logits
