"""Loads an `st:` spec: a folder of sentence-transformers, with the stages after its model.

The library's own loader imports whichever classes modules.json names, and may unpickle weights.
So the model is loaded as for `hf:`, and each stage is built here from its config.
"""

from __future__ import annotations

import importlib
import posixpath
from contextlib import suppress
from typing import Any

from ... import backends
from ...errors import UsageError, first_line
from ..hf_folders import HfFolder
from ..sentence_stages import OF_THE_WHOLE, Stage, names_of, stages_in
from .claims import unknown_stage

# The newest first.
_HOMES_OF_THE_STAGES = (
    "sentence_transformers.sentence_transformer.modules",
    "sentence_transformers.models",
)
STAGE_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


def load(target: str, options: dict[str, Any], warnings: list[str]) -> Any:
    backends.require("transformers", "hf")
    backends.require("torch", "hf")
    from . import hf_loader
    from .st_stages import SentenceModel

    folder = HfFolder(hf_loader.absolute(target), options)
    stages = stages_in(folder.json)
    if not stages:  # as at another revision, or in a subfolder
        return hf_loader.load(target, options, warnings)
    if unknown := unknown_stage(stages):
        raise UsageError(
            f"st:{target} has {unknown}, which only sentence-transformers' own loader builds; "
            "return SentenceTransformer(...) from a py: factory, or give that to parity.check"
        )
    first, *later = (stage for stage in stages if stage.kind != "Dropout")
    whole = folder.table(OF_THE_WHOLE)
    options = _options_of_the_model(f"st:{target}", first, options, warnings)
    if whole.get("model_type") == "CrossEncoder" and not later:
        classifier = hf_loader.load(target, options, warnings, "sequence classification")
        if whole.get("activation_fn"):  # where releases that saved no stages had it
            classifier.config.sentence_transformers = {"activation_fn": whole["activation_fn"]}
        return classifier

    model = hf_loader.load(target, options, warnings, "text encoding")
    _drop_a_random_pooler(model, warnings)
    built = {name: _stage(folder, stage, model) for name, stage in zip(names_of(later), later)}
    whole_model = SentenceModel(model, built, whole.get("truncate_dim"))
    hf_loader.note_folder(whole_model, folder)
    return whole_model


def _options_of_the_model(
    spec: str, first: Stage, options: dict[str, Any], warnings: list[str]
) -> dict[str, Any]:
    """The user's, with the subfolder in which early releases saved the model."""
    for name in ("model_kwargs", "config_kwargs"):
        # These go to `from_pretrained`, where one could ask for a pickle or a kernel's code.
        if name in first.settings:
            warnings.append(
                f"{spec} runs without its {name}, {first.settings[name]}; give them as options"
            )
    if not first.folder:
        return dict(options)
    return {**options, "subfolder": posixpath.join(options.get("subfolder") or "", first.folder)}


def _drop_a_random_pooler(model: Any, warnings: list[str]) -> None:
    """No stage reads BERT's pooler, and a folder that is saved again holds other random values."""
    from .loading import loading_of

    unloaded = loading_of(model).unloaded
    if unloaded and all(name.startswith("pooler.") for name in unloaded):
        model.pooler = None
        warnings[:] = [warning for warning in warnings if unloaded[0] not in warning]


def _stage(folder: HfFolder, stage: Stage, model: Any) -> Any:
    try:
        module = _built(stage, getattr(model.config, "hidden_size", 0))
        if module.state_dict():
            module.load_state_dict(_weights(folder, stage))
    except UsageError:
        raise
    except Exception as error:  # a wrong field raises whatever the code that reads it does
        why = " ".join(str(error).split())[:300] or first_line(error)
        raise UsageError(
            f"st:{folder.target}: the stage in {stage.folder} did not load ({why}); check its files"
        ) from error
    return module.to(model.device, model.dtype)


def _built(stage: Stage, width: int) -> Any:
    from . import st_stages

    settings = dict(stage.settings)
    sizes = []
    if stage.kind == "Pooling":
        sizes = [width]
        modes = settings["pooling_mode"].split("+")
        settings["pooling_mode"] = modes if len(modes) > 1 else modes[0]
    if stage.kind == "Dense":
        settings["activation_function"] = _activation(settings.get("activation_function", "Tanh"))
    # An older release lacks some arguments, and takes only one pooling mode by name.
    with suppress(ImportError, AttributeError, TypeError):
        return getattr(_stages_of_the_library(), stage.kind)(*sizes, **settings)
    return getattr(st_stages, stage.kind)(*sizes, **settings)


def _stages_of_the_library() -> Any:
    newest, older = _HOMES_OF_THE_STAGES
    try:
        return importlib.import_module(newest)
    except ImportError:
        return importlib.import_module(older)


def _activation(class_path: str) -> Any:
    from torch import nn

    kind = getattr(nn, class_path.rpartition(".")[2], None)
    if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        raise ValueError(f"torch has no activation {class_path}")
    return kind()


def _weights(folder: HfFolder, stage: Stage) -> dict[str, Any]:
    import torch
    from safetensors.torch import load_file

    safe, pickled = (folder.file(f"{stage.folder}/{name}") for name in STAGE_WEIGHTS)
    if safe:
        return dict(load_file(safe))
    if not pickled:
        raise FileNotFoundError(f"it has no {STAGE_WEIGHTS[0]}")
    from ...formats.opening import open_checkpoint

    with open_checkpoint(pickled) as checkpoint:  # whose reader runs nothing that a pickle names
        return {name: torch.tensor(entry.values()) for name, entry in checkpoint.entries.items()}
