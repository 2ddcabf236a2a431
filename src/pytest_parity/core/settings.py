"""Models' configs as flat tables: where two differ, and the lengths that they name."""

from __future__ import annotations

import re
from typing import Any, Iterable, Iterator, Mapping, NamedTuple

from .modules import Layer

# These say how a model is stored, trained or labelled, or what it returns, and change no value.
_INERT = re.compile(
    r"^_(?!class_name)|^(output|return)_(att|hidden|dict|router|scores|past)|^use_cache|init"
    r"|version$|dtype$|^architectures|^auto_map|^model_type|id2label|label2id|^problem_type"
    r"|^task_specific|^finetuning|checkpointing|implementation|^(tokenizer|processor)_class"
    r"|dropout|pdrop|drop_(path|prob|rate)|layerdrop|^mask_(time|feature)_|name_or_path|loss"
)
_WINDOW = re.compile(r"window|chunk|local|span|segment")
_LENGTH = re.compile(
    r"max.*(len|pos|seq|dist|tokens)|ctx|context|n_positions|seq_?len|block_(size|len)|bucket"
)
_LIMIT = re.compile(r"position|ctx|seq|context|block_size")
_NO_LENGTH = re.compile(r"layer|head|expert|dim|hidden|channel|_id|rank|quant|qn_")
_ABSENT = object()
# GGUF's keys, after the name of the architecture, with their names in other libraries.
_GGUF = {
    "rope.freq_base": "rope_theta rotary_emb_base",
    "rope.scaling.factor": "factor",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps norm_eps layer_norm_epsilon",
    "attention.layer_norm_epsilon": "layer_norm_eps layer_norm_epsilon norm_epsilon",
    "attention.sliding_window": "sliding_window",
    "attention.scale": "attention_multiplier",
    "attention.clamp_kqv": "clip_qkv",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling logit_scale",
    "use_parallel_residual": "use_parallel_residual",
    "expert_used_count": "num_experts_per_tok",
    "expert_weights_scale": "routed_scaling_factor",
    "block_count": "num_hidden_layers n_layer",
}


class Difference(NamedTuple):
    name: str
    ref: Any
    cand: Any

    def __str__(self) -> str:
        return f"{self.name} ({self.ref!r:.40} against {self.cand!r:.40})"


class Length(NamedTuple):
    """A length at which a model may begin to do something else."""

    name: str
    value: int
    window: bool
    limit: bool  # the model may take no longer input


def flattened(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in table.items():
        if isinstance(value, Mapping) and value:
            flat.update(flattened(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def is_inert(name: str) -> bool:
    return any(_INERT.search(part) for part in name.split("."))


def counterparts(one: Mapping[str, Any], other: Mapping[str, Any]) -> dict[str, str]:
    """Each field's name in the other config. Libraries nest a setting differently, or rename it."""
    moved = {each: name for name in other if name not in one for each in _spellings(name)}
    found = {name: moved[each] for name in one for each in _spellings(name) if each in moved}
    return {**found, **{name: name for name in one if name in other}}


def is_metadata(name: str) -> bool:
    """Whether it is a key of GGUF's, whose dots do not stand for tables."""
    return name.partition(".")[2] in _GGUF and not name.partition(".")[0].endswith("config")


def _spellings(name: str) -> list[str]:
    key = name.partition(".")[2]
    return [key, *_GGUF[key].split()] if is_metadata(name) else [_leaf(name)]


def differences(ref: Mapping[str, Any], cand: Mapping[str, Any]) -> list[Difference]:
    """Of the fields that both have. One may have moved into a table, or a table be None."""
    named = counterparts(ref, cand)
    found = []
    for name, value in ref.items():
        other = cand.get(named.get(name, ""), _ABSENT)
        if other is _ABSENT and cand.get(name.rpartition(".")[0], _ABSENT) is None:
            other = None
        if other is _ABSENT and value is None:
            inner = {k[len(name) + 1 :]: v for k, v in cand.items() if k.startswith(f"{name}.")}
            other = inner or _ABSENT
        if other is not _ABSENT and _plain(value) != _plain(other) and not is_inert(name):
            theirs = named.get(name, name)
            found.append(Difference(theirs if is_metadata(theirs) else name, value, other))
    # Labels may be renamed, but the same ones in another order change every answer.
    labels = [
        {k: str(v) for k, v in side.items() if k.startswith("id2label.")} for side in (ref, cand)
    ]
    if sorted(labels[0].values()) == sorted(labels[1].values()):
        pairs = (Difference(k, v, labels[1].get(k)) for k, v in labels[0].items())
        found += [each for each in pairs if labels[0][each.name] != labels[1].get(each.name)][:1]
    return found


def lengths_named(config: Mapping[str, Any], layers: Iterable[Layer]) -> list[Length]:
    """In the config, in the layers' attributes, and by the size of a table of positions."""
    found: dict[int, Length] = {}
    for name, value in (*config.items(), *_of_layers(layers)):
        leaf = _leaf(name).lower()
        window = bool(_WINDOW.search(leaf))
        limit = not window and bool(_LIMIT.search(leaf))
        if (window or _LENGTH.search(leaf)) and not (_NO_LENGTH.search(leaf) or is_inert(name)):
            for each in value if isinstance(value, (list, tuple)) else [value]:
                if type(each) is int and each > 1:
                    found.setdefault(each, Length(_leaf(name), each, window, limit))
    return sorted(found.values(), key=lambda length: length.value)


def _of_layers(layers: Iterable[Layer]) -> Iterator[tuple[str, Any]]:
    for layer in layers:
        yield from layer.settings.items()
        for weight in layer.weights:
            if len(weight.shape) > 1 and re.search(r"pos|wpe|\bpe$|cos|causal", weight.name):
                yield "max_positions", next((n for n in weight.shape if n > 1), 0)


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]


def _plain(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return list(map(_plain, value))
    return "nan" if value != value else value
