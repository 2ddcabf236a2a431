"""Models' configs as flat tables: where two differ, and the lengths that they name."""

from __future__ import annotations

import re
from typing import Any, Iterable, Iterator, Mapping, NamedTuple

from ..verdict.gaps import Gap
from ..verdict.kinds import GapKind
from .modules import Layer

# These say how a model is stored, trained or labelled, or what it returns, and change no value.
_INERT = re.compile(
    r"^_(?!class_name)|^(output|return)_(attentions|hidden_states|dict|router|scores|past)"
    r"|^use_cache|(^|_)init(ializer)?(_|$)|(transformers|diffusers)_version$|^version$|dtype$"
    r"|^architectures|^auto_map|^model_type|id2label|label2id|^problem_type|^finetuning"
    r"|checkpointing|implementation|^(tokenizer|processor)_class|name_or_path|(^|_)loss(_|$)"
    r"|dropout|pdrop|drop_(path|prob|rate)|layerdrop|^mask_(time|feature)_|^apply_spec_augment"
)
_WINDOW = re.compile(r"window|chunk|local|span|segment")
_LENGTH = re.compile(
    r"max.*(len|pos|seq|dist|tokens)|ctx|context|n_positions|seq_?len|block_(size|len)|bucket"
)
_LIMIT = re.compile(r"position|ctx|seq|context|block_size")
_NO_LENGTH = re.compile(r"layer|head|expert|dim|hidden|channel|_id|rank|quant|qn_")
_ABSENT = object()
# The characters of a value that are shown, and of those, how many come before the difference.
SHOWN, CONTEXT = 40, 12
# These kinds of rope change their frequencies once an input is longer than they were trained on.
_ROPE_BY_LENGTH = ("dynamic", "longrope", "su")
# By each switch of a processor or a scheduler, the fields that do nothing while it is off.
_SWITCHED = {
    "do_resize": ("size", "resample", "crop_pct"),
    "do_center_crop": ("crop_size",),
    "do_rescale": ("rescale_factor",),
    "do_normalize": ("image_mean", "image_std"),
    "do_pad": ("pad_size",),
    "do_pan_and_scan": (
        "pan_and_scan_min_crop_size",
        "pan_and_scan_max_num_crops",
        "pan_and_scan_min_ratio_to_activate",
    ),
    "clip_sample": ("clip_sample_range",),
    "thresholding": ("dynamic_thresholding_ratio", "sample_max_value"),
}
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


class SettingDifference(NamedTuple):
    name: str
    ref: Any
    cand: Any

    @property
    def is_real(self) -> bool:
        return bool(_plain(self.ref) != _plain(self.cand))

    @property
    def values(self) -> tuple[str, str]:
        """As text, from about where they part."""
        ref, cand = repr(self.ref), repr(self.cand)
        alike = _length_of_shared_start(ref, cand)
        if alike < SHOWN - CONTEXT:
            return ref[:SHOWN], cand[:SHOWN]
        part = slice(alike - CONTEXT, alike - CONTEXT + SHOWN)
        return f"...{ref[part]}", f"...{cand[part]}"

    @property
    def in_words(self) -> str:
        ref, cand = self.values
        return f"{self.name} is {ref} in the reference, and {cand} in the candidate"

    def as_gap(self) -> Gap:
        return Gap(GapKind.SETTING, self.name, facts=self.values)

    def __str__(self) -> str:
        return f"{self.name} ({' against '.join(self.values)})"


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


def is_switched_off(name: str, config: Mapping[str, Any]) -> bool:
    holder, dot, leaf = name.rpartition(".")
    switches = (switch for switch, fields in _SWITCHED.items() if leaf in fields)
    return any(config.get(holder + dot + switch) is False for switch in switches)


def counterparts(config: Mapping[str, Any], other: Mapping[str, Any]) -> dict[str, str]:
    """Each field's name in the other config. Libraries nest a setting differently, or rename it."""
    unmatched = {}  # the other's own fields, by each of their spellings
    for name in other:
        if name not in config:
            unmatched.update(dict.fromkeys(_spellings(name), name))
    names = {}
    for name in config:
        for spelling in _spellings(name):
            if spelling in unmatched:
                names[name] = unmatched[spelling]
    names.update({name: name for name in config if name in other})
    return names


def is_metadata(name: str) -> bool:
    """Whether it is a key of GGUF's, whose dots do not stand for tables."""
    architecture, _, key = name.partition(".")
    return key in _GGUF and not architecture.endswith("config")


def _spellings(name: str) -> list[str]:
    key = name.partition(".")[2]
    return [key, *_GGUF[key].split()] if is_metadata(name) else [_leaf(name)]


def differences(ref: Mapping[str, Any], cand: Mapping[str, Any]) -> list[SettingDifference]:
    """Of the fields that both have. One may have moved into a table, or a table be None."""
    cand_names = counterparts(ref, cand)
    differing = []
    for name, ref_value in ref.items():
        cand_value = cand.get(cand_names.get(name, ""), _ABSENT)
        if cand_value is _ABSENT:
            cand_value = _across_a_table(name, ref_value, cand)
        if cand_value is _ABSENT or _plain(ref_value) == _plain(cand_value) or is_inert(name):
            continue
        cand_name = cand_names.get(name, name)
        shown = cand_name if is_metadata(cand_name) else name
        differing.append(SettingDifference(shown, ref_value, cand_value))
    if reordered := _first_reordered_label(ref, cand):
        differing.append(reordered)
    return differing


def _across_a_table(name: str, value: Any, other: Mapping[str, Any]) -> Any:
    """What the other config has for this field, where one has a table and one has None for it."""
    if _is_in_no_table(name, other):
        return None
    if value is not None:
        return _ABSENT
    prefix = f"{name}."
    table = {key[len(prefix) :]: item for key, item in other.items() if key.startswith(prefix)}
    return table or _ABSENT


def _is_in_no_table(name: str, config: Mapping[str, Any]) -> bool:
    """Whether this config sets the table that would hold the field to None."""
    table = name.rpartition(".")[0]
    return table in config and config[table] is None


def _first_reordered_label(
    ref: Mapping[str, Any], cand: Mapping[str, Any]
) -> SettingDifference | None:
    """Labels may be renamed, but the same ones in another order change every answer."""
    ref_labels, cand_labels = _labels(ref), _labels(cand)
    if sorted(ref_labels.values()) != sorted(cand_labels.values()):
        return None
    for name, label in ref_labels.items():
        if label != cand_labels.get(name):
            return SettingDifference(name, label, cand_labels.get(name))
    return None


def _labels(config: Mapping[str, Any]) -> dict[str, str]:
    return {name: str(value) for name, value in config.items() if name.startswith("id2label.")}


def lone_fields(ref: Mapping[str, Any], cand: Mapping[str, Any]) -> list[SettingDifference]:
    """The fields that have a value on one side alone. The other side's is given as None."""
    of_ref = [SettingDifference(name, ref[name], None) for name in _lone_names(ref, cand)]
    of_cand = [SettingDifference(name, None, cand[name]) for name in _lone_names(cand, ref)]
    return of_ref + of_cand


def _lone_names(config: Mapping[str, Any], other: Mapping[str, Any]) -> Iterator[str]:
    shared = counterparts(config, other)
    for name, value in config.items():
        if name in shared or value is None or is_inert(name) or _is_an_older_name(name, config):
            continue
        if not _is_in_no_table(name, other):  # `differences` has those
            yield name


def _is_an_older_name(name: str, config: Mapping[str, Any]) -> bool:
    """A rope's `type`, which the loader has copied to its `rope_type`."""
    holder, dot, leaf = name.rpartition(".")
    return leaf == "type" and config.get(f"{holder}{dot}rope_type") == config[name]


def unequal(ref: Mapping[str, Any], cand: Mapping[str, Any]) -> list[SettingDifference]:
    """Name by name, with no field taken for a label. One that a side lacks is None there."""
    every = (SettingDifference(name, ref.get(name), cand.get(name)) for name in {**ref, **cand})
    return [field for field in every if field.is_real]


def thresholds(config: Mapping[str, Any], layers: Iterable[Layer]) -> list[Length]:
    """The lengths past which a model computes in another way, which no shorter input shows."""
    by_leaf = {_leaf(name): value for name, value in config.items()}
    lengths = lengths_named(config, layers)
    windows = [length for length in lengths if length.window]
    if by_leaf.get("use_sliding_window") is False:
        windows = [length for length in windows if length.name != "sliding_window"]
    if by_leaf.get("rope_type", by_leaf.get("type")) in _ROPE_BY_LENGTH:
        for name in ("original_max_position_embeddings", "max_position_embeddings"):
            if type(by_leaf.get(name)) is int:
                return [*windows, Length(name, by_leaf[name], window=False, limit=False)]
    return windows


def is_length(name: str) -> bool:
    leaf = _leaf(name).lower()
    return bool(_WINDOW.search(leaf) or _LENGTH.search(leaf)) and not _NO_LENGTH.search(leaf)


def is_of_positions(weight_name: str) -> bool:
    return bool(re.search(r"pos|wpe|\bpe$|cos|causal", weight_name))


def lengths_named(config: Mapping[str, Any], layers: Iterable[Layer]) -> list[Length]:
    """In the config, in the layers' attributes, and by the size of a table of positions."""
    by_value: dict[int, Length] = {}
    for name, value in (*config.items(), *_of_layers(layers)):
        is_of_a_pipeline = name.startswith("task_specific_params.")  # how much it is to generate
        if is_length(name) and not is_inert(name) and not is_of_a_pipeline:
            for length in _lengths_in(_leaf(name), value):
                by_value.setdefault(length.value, length)
    return sorted(by_value.values(), key=lambda length: length.value)


def _lengths_in(name: str, value: Any) -> list[Length]:
    """One setting may list several."""
    is_window = bool(_WINDOW.search(name.lower()))
    is_limit = not is_window and bool(_LIMIT.search(name.lower()))
    items = value if isinstance(value, (list, tuple)) else [value]
    sizes = [item for item in items if type(item) is int and item > 1]
    return [Length(name, size, is_window, is_limit) for size in sizes]


def _of_layers(layers: Iterable[Layer]) -> Iterator[tuple[str, Any]]:
    for layer in layers:
        yield from layer.settings.items()
        for weight in layer.weights:
            if len(weight.shape) > 1 and is_of_positions(weight.name):
                yield "max_positions", next((n for n in weight.shape if n > 1), 0)


def _length_of_shared_start(first: str, second: str) -> int:
    for position, (a, b) in enumerate(zip(first, second)):
        if a != b:
            return position
    return min(len(first), len(second))


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]


def _plain(value: Any) -> Any:
    """In a form in which a tuple equals a list, and a NaN equals a NaN."""
    if isinstance(value, (list, tuple)):
        return list(map(_plain, value))
    return "nan" if value != value else value
