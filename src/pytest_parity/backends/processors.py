"""A processor of transformers': its settings as a flat table, and its work on raw inputs."""

from __future__ import annotations

import json
import re
import sys
from typing import Any, Mapping

import numpy as np

from .. import backends
from ..core.settings import flattened, is_switched_off
from ..core.trees import map_leaves
from .preprocessors import without_comments

# A processor hands these on from its tokenizer's files, which the tokenizer's own call does not.
_HANDED_ON = ("max_length", "pad_to_multiple_of", "stride", "truncation")
_CLASS_NAMES = re.compile(r"\w+_(type|class)|auto_map")
_RATE = 16_000  # of the speech, for a processor that states none
_LIBRARIES = ("transformers", "PIL", "torchvision", "numpy")


def processor_settings(processor: Any) -> dict[str, Any]:
    """Without those of the tokenizer and the processors that it holds."""
    stated = json.loads(processor.to_json_string())
    stated["chat_template"] = without_comments(getattr(processor, "chat_template", None))
    held = held_parts(processor)
    settings = {
        name: value for name, value in stated.items() if name not in held and _acts(name, stated)
    }
    if "tokenizer" in held:  # its class writes the prompt, which few runs go through
        settings["processor_class"] = type(processor).__name__
        settings.update(_handed_on(processor.tokenizer))
    return flattened(settings)


def _acts(name: str, stated: dict[str, Any]) -> bool:
    return not is_switched_off(name, stated) and not _CLASS_NAMES.fullmatch(name)


def _handed_on(tokenizer: Any) -> dict[str, Any]:
    stored = tokenizer.init_kwargs
    settings = {name: stored[name] for name in _HANDED_ON if stored.get(name)}
    return {**settings, "padding_side": tokenizer.padding_side}


def held_parts(processor: Any) -> dict[str, Any]:
    """The tokenizer and the processors of single media inside a joint one."""
    return {
        name: part for name, part in vars(processor).items() if hasattr(part, "save_pretrained")
    }


def program_of(processors: Mapping[str, Any]) -> str:
    """In words, with the field that chooses each class. It is equal where the code is."""
    classes = [
        f"{holder}_type {type(part).__module__}.{type(part).__name__}"
        for holder, part in processors.items()
        if part is not None
    ]
    loaded = [sys.modules[name] for name in _LIBRARIES if name in sys.modules]
    releases = [f"{library.__name__} {library.__version__}" for library in loaded]
    return f"{' and '.join(classes)}, on {', '.join(releases)}"


def changed(processor: Any, holder: str, changes: Mapping[str, Any]) -> Any:
    """Built again with the settings whose flat names start with `holder`. None takes one out."""
    paths = {name: name.split(".")[1:] for name in changes if name.startswith(f"{holder}.")}
    if not paths:
        return processor
    stated = json.loads(processor.to_json_string())
    for name, (*tables, leaf) in paths.items():
        table = stated
        for key in tables:
            if not isinstance(table.get(key), dict):
                table[key] = {}
            table = table[key]
        if changes[name] is None:
            table.pop(leaf, None)
        else:
            table[leaf] = changes[name]
    return type(processor).from_dict(stated)


def processed(processor: Any, samples: list[Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Of pictures or of sounds, by the processor of that medium alone."""
    options = {**options, "return_tensors": tensor_option()}
    if samples[0].ndim == 1:
        options["sampling_rate"] = rate_of(processor)
    return called(processor, [as_raw(sample) for sample in samples], **options)


def called(processor: Any, *args: Any, **options: Any) -> dict[str, Any]:
    """From one seed, since some crop a long sound at random, or dither it."""
    with backends.seeded(0):
        return _as_arrays(processor(*args, **options))


def as_raw(sample: Any) -> Any:
    """A picture as Pillow opens a file, since only then is its mode converted. A sound as it is."""
    values = backends.export(sample).values()
    if values.ndim == 1:
        return values
    from PIL import Image

    return Image.fromarray(values)


def _as_arrays(batch: Mapping[str, Any]) -> dict[str, Any]:
    def as_array(path: str, leaf: Any) -> Any:
        return np.asarray(leaf) if backends.is_tensor(leaf) else leaf

    return dict(map_leaves(as_array, dict(batch)))


def tensor_option() -> str:
    """Some processors return only torch's tensors."""
    return "pt" if backends.importable("torch") else "np"


def rate_of(extractor: Any) -> int:
    return int(getattr(extractor, "sampling_rate", _RATE))
