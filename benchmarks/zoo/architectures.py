"""Small transformers models with seeded weights, and inputs for them."""

from __future__ import annotations

import copy
import inspect
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto as auto

from benchmarks.zoo.shrinking import VOCABULARY, shrunk

LISTING = Path(__file__).with_name("architectures.txt")
MAX_PARAMETERS = 6_000_000
ROWS, TOKENS, PADS = 2, 12, 4
# In the order of preference. A model that has none of these heads is taken bare.
HEADS = (
    auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    auto.MODEL_MAPPING_NAMES,
)
# What no rule by name gets right: sizes that must multiply out, and fields with no default.
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16}
_ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2}
OVERRIDES: dict[str, dict[str, Any]] = {
    "deepseek_v2": _ROUTED,
    "dots1": _ROUTED | {"n_shared_experts": 1},
    "esm": {"vocab_size": 33, "pad_token_id": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "nemotron": {"num_key_value_heads": 2},
    "qwen2_vl_text": {"rope_parameters": {"rope_theta": 1e6, "mrope_section": [2, 3, 3]}},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "swin": {"embed_dim": 12, "window_size": 2, "image_size": 64},
    "swinv2": {"embed_dim": 12, "window_size": 2, "image_size": 64},
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "falcon_h1": {"mamba_n_heads": 4, "mamba_d_head": 16},
    "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "mamba2": {"num_heads": 8},
    "whisper": {"max_source_positions": 16},
    "yolos": {"image_size": [32, 48]},
}


class Unfit(Exception):
    """transformers itself cannot build or run this, or it has no certain answer."""


def listed() -> list[Architecture]:
    lines = (line.split() for line in LISTING.read_text().splitlines())
    return [Architecture(name, kind) for name, kind in lines]


def model_types() -> list[str]:
    return sorted({name for table in HEADS for name in table})


def classes_of(name: str, heads: Iterable[Mapping[str, Any]]) -> Iterator[Any]:
    for names in (table[name] for table in heads if name in table):
        yield getattr(transformers, names if isinstance(names, str) else names[0])


@dataclass
class Architecture:
    name: str  # transformers' `model_type`
    kind: str = ""

    @property
    def seed(self) -> int:
        return zlib.crc32(self.name.encode())

    @cached_property
    def config(self) -> Any:
        default = transformers.AutoConfig.for_model(self.name)
        return shrunk(default, **OVERRIDES.get(self.name, {}))

    def build(self, dtype: torch.dtype = torch.float32, *, eager: bool = False) -> Any:
        """A fresh model. `dtype` applies as on loading, which leaves some tensors in float32."""
        model = self._new(dtype, eager)
        model.load_state_dict(self._weights)
        return model

    def zero(self, ending: str) -> None:
        for name, weight in self._weights.items():
            if name.endswith(ending):
                weight.zero_()

    @property
    def model_class(self) -> Any:
        return next(classes_of(self.name, HEADS))

    def _new(self, dtype: torch.dtype, eager: bool) -> Any:
        kernels = {"attn_implementation": "eager", "experts_implementation": "eager"}
        torch.manual_seed(self.seed)
        config = copy.deepcopy(self.config)
        options = kernels if eager else {}
        return self.model_class._from_config(config, dtype=dtype, **options).eval()

    @cached_property
    def _weights(self) -> dict[str, torch.Tensor]:
        with torch.device("meta"):
            size = sum(each.numel() for each in self._new(torch.float32, True).parameters())
        if size > MAX_PARAMETERS:
            raise Unfit(f"{size:,} parameters are left")
        model = self._new(torch.float32, True)
        _reseed(model, torch.Generator().manual_seed(self.seed))
        return model.state_dict()

    def inputs(self, model: Any, *, padded: bool = False) -> dict[str, torch.Tensor]:
        generator = torch.Generator().manual_seed(self.seed)
        accepted = inspect.signature(model.forward).parameters
        main = next((name for name in accepted if name in _MAKERS), None)
        if main is None:
            raise Unfit("it takes no tokens, image or sound")
        wanted = [main]
        if model.config.is_encoder_decoder and "decoder_input_ids" in accepted:
            wanted.append("decoder_input_ids")
        if "pixel_values" in accepted and "return_loss" in accepted:  # two towers
            wanted = ["input_ids", "pixel_values"]
        inputs = {name: _MAKERS[name](self.config, generator) for name in wanted}
        if padded:
            if wanted[0] != "input_ids" or "attention_mask" not in accepted:
                raise Unfit("it takes no padded tokens")
            inputs["attention_mask"] = _padding_mask(model)
        return inputs

    def kind_by(self, model: Any, inputs: dict[str, torch.Tensor]) -> str:
        return _kind_of(model, inputs)


def is_decoder(model: Any) -> bool:
    return model.can_generate() and not model.config.is_encoder_decoder


def _padding_mask(model: Any) -> torch.Tensor:
    """The second row is padded: on the left for a decoder, and otherwise on the right."""
    mask = torch.ones(ROWS, TOKENS, dtype=torch.long)
    if is_decoder(model):
        mask[1, :PADS] = 0
    else:
        mask[1, -PADS:] = 0
    return mask


def _kind_of(model: Any, inputs: dict[str, torch.Tensor]) -> str:
    names = [name for name, _ in model.named_parameters()]
    if any("expert" in name or "moe" in name for name in names):
        return "experts"
    if any(name.endswith(("A_log", "time_decay", "recurrent_param")) for name in names):
        return "state-space"
    if "pixel_values" in inputs:
        return "vision"
    if "input_ids" not in inputs:
        return "audio"
    if model.config.is_encoder_decoder:
        return "seq2seq"
    return "decoder" if model.can_generate() else "encoder"


def matrices_of(model: Any, modules: Iterable[Any]) -> list[str]:
    """The names of those that these modules hold themselves."""
    paths = {module: path for path, module in model.named_modules()}
    return [
        name
        for module in filter(paths.__contains__, modules)
        for name, weight in module.named_parameters(paths[module], recurse=False)
        if weight.is_floating_point() and sum(length > 1 for length in weight.shape) > 1
    ]


def _reseed(model: Any, generator: torch.Generator) -> None:
    """The default weights are so small, or so plain, that whole branches do nothing."""
    tables = {id(m.weight) for m in model.modules() if isinstance(m, torch.nn.Embedding)}
    for weight in model.parameters():
        if not weight.is_floating_point():
            continue
        draw = torch.randn(weight.shape, generator=generator)
        if id(weight) in tables:
            weight.data = draw * 0.3
        elif sum(length > 1 for length in weight.shape) > 1:
            stacked = weight.dim() == 3 and weight.shape[-1] > 16
            fan_in = weight.shape[-1] if stacked else weight[0].numel()
            weight.data = draw / fan_in**0.5
        else:
            weight.data = weight.data.nan_to_num(0, 0, 0).clamp(-30, 30) + draw * 0.1
    for name, buffer in model.named_buffers():
        if name.endswith(("running_mean", "running_var")):
            buffer += torch.rand(buffer.shape, generator=generator) * 0.2


def _tokens(config: Any, generator: torch.Generator) -> torch.Tensor:
    size = getattr(config.get_text_config(), "vocab_size", None) or VOCABULARY
    return torch.randint(4, min(size, VOCABULARY), (ROWS, TOKENS), generator=generator)


def _image(config: Any, generator: torch.Generator) -> torch.Tensor:
    config = getattr(config, "vision_config", config)
    size = getattr(config, "image_size", 64)
    size = (size, size) if isinstance(size, int) else size
    frames = [config.num_frames] if hasattr(config, "num_frames") else []
    shape = ROWS, *frames, getattr(config, "num_channels", 3), *size
    return torch.randn(shape, generator=generator)


def _waveform(config: Any, generator: torch.Generator) -> torch.Tensor:
    if hasattr(config, "num_mel_bins") and hasattr(config, "max_length"):
        return torch.randn(ROWS, config.max_length, config.num_mel_bins, generator=generator)
    channels = [1] if hasattr(config, "codebook_size") else []
    return torch.randn(ROWS, *channels, 4000, generator=generator)


def _features(config: Any, generator: torch.Generator) -> torch.Tensor:
    if hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        shape = config.num_mel_bins, 2 * config.max_source_positions
    else:
        names = "num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel"
        shape = 64, next((getattr(config, name) for name in names if hasattr(config, name)), 80)
    return torch.randn(ROWS, *shape, generator=generator)


_MAKERS = {
    "input_ids": _tokens,
    "decoder_input_ids": _tokens,
    "pixel_values": _image,
    "input_values": _waveform,
    "input_features": _features,
}
