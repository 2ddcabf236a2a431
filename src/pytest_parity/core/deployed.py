"""The settings that a library acts on after the forward pass, so that no run of it shows them.

Each function gives one group in a normal form, in which two that act alike are equal.
"""

from __future__ import annotations

import re
from typing import Any, Dict, Iterator, Mapping

from .settings import SettingDifference, unequal

# By group, such as "generation". A side leaves out a group that it has no place for.
Deployed = Dict[str, Dict[str, Any]]

# The group of a side that has a place for a few generation settings, and may leave any of them out.
SOME_GENERATION = "some generation"

# What transformers' `generate` takes where a config is silent.
_GENERATION_DEFAULTS = {
    "max_length": 20,
    "min_length": 0,
    "min_new_tokens": 0,
    "do_sample": False,
    "early_stopping": False,
    "num_beams": 1,
    "num_beam_groups": 1,
    "num_return_sequences": 1,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "typical_p": 1.0,
    "epsilon_cutoff": 0.0,
    "eta_cutoff": 0.0,
    "diversity_penalty": 0.0,
    "repetition_penalty": 1.0,
    "encoder_repetition_penalty": 1.0,
    "length_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "renormalize_logits": False,
    "remove_invalid_values": False,
    "token_healing": False,
}
# With these, the fields that older releases kept in the model's own config.
_ALSO_IN_A_CONFIG = re.compile(
    r"(forced_)?(bos|eos|pad|decoder_start)_token_id|(begin_)?suppress_tokens|bad_words_ids"
    r"|forced_decoder_ids|max_new_tokens|exponential_decay_length_penalty"
)
# These say how it is computed, or what else is returned, and choose no token.
_NO_CHOICE = re.compile(
    r"_.*|transformers_version|use_cache|cache_.*|max_cache_len|output_.*|return_dict_in_generate"
    r"|(disable_)?compile.*|low_memory|prefill_chunk_size|.*assistant.*|target_lookbehind"
)
_HAS_LABELS = re.compile(r"Classification|Detection|Segmentation")
_LATENT_DEFAULTS = {"shift_factor": 0.0, "latents_mean": None, "latents_std": None}


def generation(stated: Mapping[str, Any], pads_with_end: bool = True) -> dict[str, Any]:
    """Of a generation config. The usual `generate` pads with the end token, if it has no other."""
    acting = {
        name: value
        for name, value in stated.items()
        if value not in (None, [], (), {}) and not _NO_CHOICE.fullmatch(name)
    }
    settings = {**_GENERATION_DEFAULTS, **acting}
    ends = settings.get("eos_token_id", [])
    if not isinstance(ends, (list, tuple)):
        ends = [ends]
    if ends:
        settings["eos_token_id"] = ends[0] if len(ends) == 1 else sorted(ends, key=str)
        if pads_with_end:
            settings.setdefault("pad_token_id", ends[0])
    if "max_new_tokens" in settings:  # which takes the other's place
        del settings["max_length"]
    return {f"generation_config.{name}": value for name, value in settings.items()}


def generation_in(config: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a model's config that stand in for a generation config."""
    fields = {**_table(config.get("text_config")), **config}
    return {
        name: value
        for name, value in fields.items()
        if name in _GENERATION_DEFAULTS or _ALSO_IN_A_CONFIG.fullmatch(name)
    }


def generation_to_copy(ref: Deployed, cand: Deployed) -> dict[str, Any]:
    """The fields that the candidate's generation config needs, to be like the reference's."""
    differing = unequal(ref.get("generation", {}), cand.get("generation", {}))
    return {field.name.partition(".")[2]: field.ref for field in differing}


def timing(config: Mapping[str, Any], stated_generation: Mapping[str, Any]) -> dict[str, Any]:
    """How a recogniser of speech smooths its attention, to tell the time of each token."""
    if not stated_generation.get("alignment_heads"):  # it then tells none
        return {}
    return {"median_filter_width": config.get("median_filter_width")}


def has_labels(class_name: str) -> bool:
    return bool(_HAS_LABELS.search(class_name))


def label_numbers(config: Mapping[str, Any]) -> dict[str, Any]:
    return dict(_table(config.get("label2id")))


def labels(config: Mapping[str, Any]) -> dict[str, Any]:
    """What a pipeline makes of a classifier's logits."""
    names = _table(config.get("id2label")) or {0: "LABEL_0", 1: "LABEL_1"}
    settings = {f"id2label.{number}": name for number, name in names.items()}
    # Zero-shot classification looks this one up.
    for name, number in label_numbers(config).items():
        if str(name).lower().startswith("entail"):
            settings[f"label2id.{name}"] = number
    # sentence-transformers applies this to a cross-encoder's scores, under either name.
    activation = _table(config.get("sentence_transformers")).get("activation_fn")
    activation = activation or config.get("sbert_ce_default_activation_function")
    by_default = ".Sigmoid" if len(names) == 1 else ".Identity"
    settings["activation_fn"] = None if str(activation).endswith(by_default) else activation
    unstated = "multi_label_classification" if len(names) == 1 else "single_label_classification"
    return {**settings, "problem_type": config.get("problem_type") or unstated}


def latents(config: Mapping[str, Any]) -> dict[str, Any]:
    """How every pipeline scales an autoencoder's latents."""
    shifts = {name: config.get(name) or default for name, default in _LATENT_DEFAULTS.items()}
    return {"scaling_factor": config.get("scaling_factor"), **shifts}


def coding(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Of an autoencoder: the size of its tiles, and whether a pipeline in 16 bits widens it."""
    return {prefix + name: config.get(name) for name in ("sample_size", "force_upcast")}


def deployed_differences(ref: Deployed, cand: Deployed) -> Iterator[SettingDifference]:
    """In the groups that both sides have."""
    for group in ref:
        if group in cand:
            yield from unequal(ref[group], cand[group])
    if stated := cand.get(SOME_GENERATION):
        yield from unequal(_generation_of(ref, like=stated), stated)
    if stated := ref.get(SOME_GENERATION):
        yield from unequal(stated, _generation_of(cand, like=stated))


def _generation_of(side: Deployed, like: dict[str, Any]) -> dict[str, Any]:
    """The fields that the other side states. A side with no such settings agrees with any."""
    if "generation" not in side:
        return like
    return {name: _in_float32s_digits(side["generation"].get(name) or 0) for name in like}


def some_generation(stated: Mapping[str, Any]) -> dict[str, Any]:
    """`stated` goes by transformers' names, and its floats may have been kept in 32 bits."""
    return {f"generation_config.{name}": _in_float32s_digits(v) for name, v in stated.items()}


def _in_float32s_digits(value: Any) -> Any:
    return float(f"{value:.6g}") if isinstance(value, float) else value


def _table(value: Any) -> Mapping[Any, Any]:
    return value if isinstance(value, Mapping) else {}
