"""Puts the adapter of a folder that PEFT saved onto its base model."""

from __future__ import annotations

import warnings
from typing import Any, Mapping, NamedTuple

from ... import backends
from ...errors import UsageError, first_line
from ..config_limits import require_sane
from ..hf_folders import ADAPTER_CONFIG, ADAPTER_WEIGHTS, WEIGHT_FILES, HfFolder
from ..loaders import IF_TRUSTED, untrusted_pickle
from .loading import same_draws
from .peft_merging import merge_in_place

# By PEFT's names. It builds the base with transformers' Auto class for that task.
_TASKS = {
    "CAUSAL_LM": "causal LM",
    "SEQ_2_SEQ_LM": "seq2seq LM",
    "SEQ_CLS": "sequence classification",
    "TOKEN_CLS": "token classification",
    "QUESTION_ANS": "question answering",
    "FEATURE_EXTRACTION": "features",
}
# The weights of the last layer of a classifier's head end in one of these.
_HEADS = ("classifier.weight", "classifier.out_proj.weight", "score.weight")


class SavedAdapter(NamedTuple):
    folder: HfFolder
    shapes: Mapping[str, tuple[int, ...]]  # of its weights
    base_name: str
    options_of_the_base: dict[str, Any]
    task: str  # empty if the base's own config is to name the class


def holds_only_an_adapter(folder: HfFolder) -> bool:
    """Beside a whole model's weights, transformers loads an adapter itself."""
    return bool(folder.file(ADAPTER_CONFIG)) and not any(map(folder.file, WEIGHT_FILES))


def open_adapter(folder: HfFolder, options: Mapping[str, Any]) -> SavedAdapter:
    spec = f"hf:{folder.target}"
    try:
        backends.require("peft", "peft")
    except UsageError as error:
        raise UsageError(f"{spec} is a PEFT adapter, and {error}") from None
    config = folder.table(ADAPTER_CONFIG)
    require_sane(spec, config)
    # The first imports a module by name, and the second loads other folders, in any format.
    if (config.get("megatron_config") or config.get("peft_type") == "XLORA") and not folder.trusted:
        raise UsageError(f"{spec} has peft load code or files from elsewhere; {IF_TRUSTED}")
    base_name = options.get("base") or config.get("base_model_name_or_path")
    if not base_name:
        raise UsageError(f"{spec} is a PEFT adapter that names no base; give the option base=NAME")
    shapes = _shapes_of_the_weights(spec, folder, bool(options.get("use_safetensors")))
    for_the_base = _options_of_the_base(config, options, shapes)
    task = _TASKS.get(str(config.get("task_type")), "")
    return SavedAdapter(folder, shapes, str(base_name), for_the_base, task)


def _shapes_of_the_weights(
    spec: str, folder: HfFolder, is_safe_only: bool
) -> dict[str, tuple[int, ...]]:
    import torch
    from safetensors import safe_open

    safe, pickled = map(folder.file, ADAPTER_WEIGHTS)
    if not (safe or pickled):
        raise UsageError(f"{spec} is a PEFT adapter with no {ADAPTER_WEIGHTS[0]}; save it again")
    if not safe and is_safe_only:
        raise untrusted_pickle(folder.target, spec)
    try:
        if not safe:
            tensors = torch.load(pickled, map_location="cpu", weights_only=True)
            return {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        with safe_open(safe, "pt") as file:
            names = file.keys()
            return {name: tuple(file.get_slice(name).get_shape()) for name in names}
    except Exception as error:  # each file format has a type of its own
        raise UsageError(f"{spec} did not load ({first_line(error)}); check its files") from error


def _options_of_the_base(
    config: Mapping[str, Any], options: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, Any]:
    """The user's, but for those that say where the adapter is."""
    of_the_adapter = ("base", "revision", "subfolder")
    for_the_base = {name: value for name, value in options.items() if name not in of_the_adapter}
    if config.get("revision") and "base" not in options:
        for_the_base["revision"] = config["revision"]
    # With no task, PEFT notes the class that it was given.
    noted = config.get("auto_mapping")
    if isinstance(noted, dict) and str(noted.get("parent_library")).startswith("transformers."):
        for_the_base.setdefault("architectures", [noted.get("base_model_class")])
    # Only the head that it saved tells how many labels it was trained for.
    heads = [shape for name, shape in shapes.items() if name.endswith(_HEADS)]
    if heads and len(heads[-1]) == 2:
        for_the_base.setdefault("num_labels", heads[-1][0])
        for_the_base.setdefault("ignore_mismatched_sizes", True)
    return for_the_base


def adapted(base: Any, adapter: SavedAdapter) -> Any:
    """The base with the adapter merged into it, or else a `PeftModel`."""
    import peft

    spec = f"hf:{adapter.folder.target}"
    try:
        with same_draws(), warnings.catch_warnings():
            # An adapter's layer with no values does nothing, so the base would be checked.
            warnings.filterwarnings("error", ".*missing adapter keys")
            _grow_the_vocabulary(base, adapter.shapes)
            model = peft.PeftModel.from_pretrained(
                base, adapter.folder.target, torch_device="cpu", **adapter.folder.place
            )
    except Exception as error:  # each kind of adapter refuses in its own way
        why = " ".join(str(error).split())[:300]
        raise UsageError(
            f"{spec} does not fit its base, {adapter.base_name} ({why}); check its files, or "
            "name another base with the option base=FOLDER"
        ) from error
    return merge_in_place(model.eval())


def _grow_the_vocabulary(base: Any, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """PEFT saves the whole table of a model that was given more tokens."""
    try:
        table = base.get_input_embeddings()
    except NotImplementedError:
        return
    paths = [path for path, module in base.named_modules() if module is table]
    endings = tuple(f".{path}{layer}.weight" for path in paths for layer in ("", ".base_layer"))
    for name, shape in shapes.items():
        if name.endswith(endings) and shape[0] != table.weight.shape[0]:
            base.resize_token_embeddings(shape[0])
            return
