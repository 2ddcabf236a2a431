"""The architectures that take a picture or a sound beside their text."""

from __future__ import annotations

import inspect
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers.models.auto import modeling_auto as auto

from benchmarks.zoo.architectures import HEADS, Architecture, Unfit, classes_of, is_decoder, listed
from benchmarks.zoo.tower_faults import MEDIA
from benchmarks.zoo.tower_shrinking import shrunk_with_towers
from pytest_parity.backends.torch.calls.transformers_towers import tower_inputs

TOWERS = Path(__file__).with_name("towers.txt")
PADS = 2  # fewer than the tokens of text before the placeholders
TOWER_HEADS = (
    auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
    *HEADS,
    auto.MODEL_FOR_PRETRAINING_MAPPING_NAMES,
    auto.MODEL_FOR_TEXT_TO_WAVEFORM_MAPPING_NAMES,
)


_NEEDS_TIMM = "its tower is timm's, which needs torchvision"
_MAKES_SOUND = "it makes sound, and takes codes of several books in place of a placeholder"
_TEXT_OR_SOUND = "it takes text or sound, not both, so `architectures.txt` has it"
# The model types that take more than text, but are not in towers.txt.
LEFT_OUT = {
    **dict.fromkeys(
        ("fast_vlm", "gemma3n", "pe_audio_video", "pe_video", "perception_lm"), _NEEDS_TIMM
    ),
    **dict.fromkeys(("clvp", "csm", "musicgen", "musicgen_melody"), _MAKES_SOUND),
    **dict.fromkeys(("pop2piano", "seamless_m4t", "seamless_m4t_v2"), _TEXT_OR_SOUND),
    **dict.fromkeys(
        ("qwen2_5_omni", "qwen3_omni_moe"), "it has no `forward`; its thinker is listed"
    ),
    "evolla": "its tower is for proteins",
    "kyutai_speech_to_text": "only `generate` runs its codec",
    "mistral4": "it has no tower",
    "tvp": "transformers raises on a batch of more than one",
    "vilt": "it shuffles its patches at random, so no run has a certain answer",
}


def listed_towers() -> list[Architecture]:
    lines = (line.split() for line in TOWERS.read_text().splitlines())
    return [TowerArchitecture(name, kind) for name, kind in lines]


def whole_zoo() -> dict[str, Architecture]:
    """By name. A model that is listed both ways is taken with its tower."""
    every = {architecture.name: architecture for architecture in [*listed(), *listed_towers()]}
    return dict(sorted(every.items()))


def tower_types() -> list[str]:
    """Those that transformers lists as multimodal, and any other that takes more than text."""
    multimodal = {name for table in TOWER_HEADS[:2] for name in table}
    others = {name for table in TOWER_HEADS for name in table if _class_with_tower(name)}
    return sorted(multimodal | others)


def media_of(inputs: Collection[str]) -> list[str]:
    return [medium for medium, names in MEDIA.items() if any(name in inputs for name in names)]


def _class_with_tower(name: str) -> Any:
    try:
        return next(filter(_takes_text_and_more, classes_of(name, TOWER_HEADS)), None)
    except (AttributeError, ImportError):  # it is listed, but needs a library that is missing
        return None


def _takes_text_and_more(model_class: Any) -> bool:
    taken = inspect.signature(model_class.forward).parameters
    return "input_ids" in taken and bool(media_of(taken))


class TowerArchitecture(Architecture):
    @cached_property
    def config(self) -> Any:
        return shrunk_with_towers(self.name)

    @property
    def model_class(self) -> Any:
        return _class_with_tower(self.name) or next(classes_of(self.name, TOWER_HEADS))

    @cached_property
    def _arrays(self) -> dict[str, Any]:
        model = self.build()
        arrays = tower_inputs(model) or tower_inputs(model, text="decoder_input_ids")
        if arrays is None:
            raise Unfit("it took no form of picture or sound")
        return arrays

    def inputs(self, model: Any, *, padded: bool = False) -> dict[str, torch.Tensor]:
        inputs = {name: torch.tensor(array) for name, array in self._arrays.items()}
        if padded:
            if "attention_mask" not in inputs:
                raise Unfit("it takes no padded tokens")
            padding = slice(PADS) if is_decoder(model) else slice(-PADS, None)
            inputs["attention_mask"][1, padding] = 0
        return inputs

    def kind_by(self, model: Any, inputs: dict[str, torch.Tensor]) -> str:
        return "-".join([*media_of(inputs), "language"])
