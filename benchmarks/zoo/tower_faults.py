"""Tells a model's tower from its projector, and both from the rest, by plain runs."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import Any

import torch

from benchmarks.zoo.architectures import Unfit, matrices_of
from pytest_parity.backends.torch.calls.transformers_media import PICTURES, SOUNDS, VIDEOS

MEDIA = {"vision": (*PICTURES, *VIDEOS), "audio": SOUNDS}
_PROJECTOR = re.compile(
    r"projector|merger|connector|adapt[eo]r|aligner|resampler|embed_(vision|audio)\.embedding"
    r"|(visual|audio|language|image|to_mm)_projection|img_projection|proj_for_speech"
)


def matrices_in(model: Any, inputs: dict[str, torch.Tensor], medium: str, part: str) -> list[str]:
    """Of the layers whose output changes with the picture or the sound, and not with the text.

    Those with a projector's usual name are the projector. Where none has, the last of them is.
    """
    name = next((name for name in MEDIA[medium] if name in inputs), None)
    if name is None:
        raise Unfit(f"it has no {medium} tower")
    text = "input_ids" if "input_ids" in inputs else "decoder_input_ids"
    other_text = inputs[text].clone()
    other_text[:, 0] = other_text[:, -2]
    other_medium = inputs[name].flip(0 if len(inputs[name]) > 1 else -1)
    plain = _outputs(model, inputs)
    by_medium = _changed(plain, _outputs(model, inputs | {name: other_medium}))
    by_text = _changed(plain, _outputs(model, inputs | {text: other_text}))
    matrices = matrices_of(model, [module for module in by_medium if module not in by_text])
    projector = list(filter(_PROJECTOR.search, matrices)) or matrices[-1:]
    return projector if part == "projector" else [m for m in matrices if m not in projector]


def _outputs(model: Any, inputs: dict[str, torch.Tensor]) -> dict[Any, list[torch.Tensor]]:
    """Of each call of each module, in the order in which they end."""
    outputs = defaultdict(list)

    def note(module: Any, _: Any, output: Any) -> None:
        if torch.is_tensor(output):
            outputs[module].append(output.clone())

    with torch.random.fork_rng(), torch.nn.modules.module.register_module_forward_hook(note):
        model(**inputs)
    return outputs


def _changed(before: dict[Any, list[torch.Tensor]], after: dict[Any, Any]) -> list[Any]:
    return [
        module
        for module, outputs in before.items()
        if not all(map(torch.equal, outputs, after[module]))
    ]
