"""A model of transformers' followed by the stages of sentence-transformers.

The library's own stages are used where it is installed. The classes here stand in for them
elsewhere, with the same arguments and the same names for their weights.
"""

from __future__ import annotations

from typing import Any, Dict, Mapping, Sequence

import torch
from torch import nn

EMBEDDING, TOKENS = "sentence_embedding", "token_embeddings"
Features = Dict[str, Any]


class SentenceModel(nn.Module):  # type: ignore[misc]
    """It takes what its `model` takes, and adds the `sentence_embedding` to what that gives."""

    def __init__(self, model: Any, stages: Mapping[str, Any], truncate_dim: int | None) -> None:
        super().__init__()
        self.model = model
        for name, stage in stages.items():
            self.add_module(name, stage)
        self.stage_names = tuple(stages)
        self.truncate_dim = truncate_dim

    @property
    def config(self) -> Any:
        return self.model.config

    def forward(self, input_ids: Any, attention_mask: Any = None, **inputs: Any) -> Features:
        if attention_mask is None:
            attention_mask = torch.ones_like(input_ids)
        outputs = self.model(input_ids, attention_mask=attention_mask, **inputs, return_dict=True)
        features = {TOKENS: outputs["last_hidden_state"], "attention_mask": attention_mask}
        for name in self.stage_names:
            features = self._modules[name](features)
        results = {TOKENS: features[TOKENS], "pooler_output": outputs.get("pooler_output")}
        if EMBEDDING not in features:
            return results
        return {EMBEDDING: features[EMBEDDING][..., : self.truncate_dim], **results}


class Pooling(nn.Module):  # type: ignore[misc]
    def __init__(
        self, width: int, pooling_mode: str | Sequence[str], include_prompt: bool = True
    ) -> None:
        super().__init__()
        self.modes = (pooling_mode,) if isinstance(pooling_mode, str) else tuple(pooling_mode)
        for mode in self.modes:
            if mode not in _POOLINGS:
                raise ValueError(f"there is no pooling mode {mode!r}")

    def forward(self, features: Features) -> Features:
        tokens, mask = features[TOKENS], features["attention_mask"]
        wide = tokens.to(torch.promote_types(tokens.dtype, torch.float32))  # sums may overflow
        real = (mask != 0)[..., None]
        vectors = [_POOLINGS[mode](wide, real) for mode in self.modes]
        return {**features, EMBEDDING: torch.cat(vectors, -1).to(tokens.dtype)}


def _first(tokens: Any, real: Any) -> Any:
    return (tokens * (real & (real.cumsum(1) == 1))).sum(1)


def _last(tokens: Any, real: Any) -> Any:
    return _first(tokens.flip(1), real.flip(1))


def _largest(tokens: Any, real: Any) -> Any:
    return tokens.masked_fill(~real, -torch.inf).amax(1)


def _mean(tokens: Any, weights: Any) -> Any:
    return (tokens * weights).sum(1) / weights.sum(1).clamp(min=1)


def _sum_over_root_of_length(tokens: Any, real: Any) -> Any:
    return (tokens * real).sum(1) / real.sum(1).clamp(min=1).to(tokens.dtype).sqrt()


def _mean_weighted_by_position(tokens: Any, real: Any) -> Any:
    return _mean(tokens, real.cumsum(1) * real)


_POOLINGS = {
    "cls": _first,
    "lasttoken": _last,
    "max": _largest,
    "mean": _mean,
    "mean_sqrt_len_tokens": _sum_over_root_of_length,
    "weightedmean": _mean_weighted_by_position,
}


class Normalize(nn.Module):  # type: ignore[misc]
    def __init__(self, module_input_name: str = EMBEDDING, module_output_name: str = "") -> None:
        super().__init__()
        self.source, self.result = module_input_name, module_output_name or module_input_name

    def forward(self, features: Features) -> Features:
        if self.source not in features:
            return features
        return {**features, self.result: nn.functional.normalize(features[self.source], dim=-1)}


class Dense(nn.Module):  # type: ignore[misc]
    def __init__(
        self,
        in_features: int,
        out_features: int,
        activation_function: Any,
        bias: bool = True,
        module_input_name: str = EMBEDDING,
        module_output_name: str = "",
        use_residual: bool = False,
    ) -> None:
        super().__init__()
        self.source, self.result = module_input_name, module_output_name or module_input_name
        self.activation_function = activation_function
        self.linear = nn.Linear(in_features, out_features, bias)
        self.residual = None
        if use_residual and in_features == out_features:
            self.residual = nn.Identity()
        elif use_residual:
            self.residual = nn.Linear(in_features, out_features, bias=False)

    def forward(self, features: Features) -> Features:
        given = features[self.source]
        result = self.activation_function(self.linear(given))
        if self.residual is not None:
            result = result + self.residual(given)
        return {**features, self.result: result}


class LayerNorm(nn.Module):  # type: ignore[misc]
    def __init__(self, dimension: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(dimension)

    def forward(self, features: Features) -> Features:
        return {**features, EMBEDDING: self.norm(features[EMBEDDING])}
