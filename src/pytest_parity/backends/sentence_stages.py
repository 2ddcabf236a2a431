"""The stages of a sentence-transformers model, in one form for every release that saves them."""

from __future__ import annotations

import posixpath
from typing import Any, Callable, Mapping, NamedTuple, Sequence

from ..core.deployed import Deployed
from ..core.settings import flattened
from ..errors import UsageError

LIST = "modules.json"
OF_THE_WHOLE = "config_sentence_transformers.json"
OF_THE_FIRST = "sentence_bert_config.json"
GROUP = "stages"  # among the deployed settings
# Those in OF_THE_WHOLE that the library acts on. A loaded model has them as attributes.
SETTINGS_OF_THE_WHOLE = (
    "prompts",
    "default_prompt_name",
    "similarity_fn_name",
    "truncate_dim",
    "activation_fn",
)

# The content of a folder's JSON file, or None if it has none.
ReadJson = Callable[[str], Any]

_LIBRARY = "sentence_transformers."
# In older releases each mode has a flag. Their vectors are joined in this order.
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_RENAMED = {
    "model_args": "model_kwargs",
    "config_args": "config_kwargs",
    "tokenizer_args": "processor_kwargs",
}
# Sizes that follow from the model, a choice of kernel, and what is only for training.
_IDLE = ("word_embedding_dimension", "embedding_dimension", "unpad_inputs", "dropout")
# Later releases write these out, where earlier ones left them unsaid.
_DEFAULTS: dict[str, tuple[Any, ...]] = {
    "do_lower_case": (False,),
    "include_prompt": (True,),
    "use_residual": (False,),
    "bias": (True,),
    "similarity_fn_name": ("cosine",),
    "activation_function": ("torch.nn.modules.activation.Tanh",),
    "module_input_name": ("sentence_embedding",),
    "transformer_task": ("feature-extraction", "sequence-classification"),
}
_TEXT_THROUGH_FORWARD = (
    {"method": "forward", "method_output_name": "last_hidden_state"},
    {"method": "forward", "method_output_name": "logits"},
)
# A tokenizer with no limit states a huge one.
_NO_LIMIT = 10**9


class Stage(NamedTuple):
    kind: str  # the name of its class, with the module unless that is the library's own
    settings: dict[str, Any]  # only those that act, and are not at their default
    folder: str = ""

    @classmethod
    def of(cls, class_path: str, config: Mapping[str, Any], folder: str = "") -> Stage:
        kind = class_path.rpartition(".")[2] if class_path.startswith(_LIBRARY) else class_path
        settings = {_RENAMED.get(name, name): value for name, value in config.items()}
        if kind == "Pooling":
            settings = _with_one_pooling_mode(settings)
        settings = _without_usual_outputs(kind, settings)
        return cls(kind, {name: v for name, v in settings.items() if _acts(name, v)}, folder)


def _with_one_pooling_mode(config: Mapping[str, Any]) -> dict[str, Any]:
    flagged = [mode for flag, mode in _POOLING_FLAGS.items() if config.get(flag)]
    modes = config.get("pooling_mode") or flagged or "mean"
    others = {name: value for name, value in config.items() if name not in _POOLING_FLAGS}
    is_several = isinstance(modes, (list, tuple))
    return {**others, "pooling_mode": "+".join(map(str, modes)) if is_several else str(modes)}


def _without_usual_outputs(kind: str, config: Mapping[str, Any]) -> dict[str, Any]:
    settings = dict(config)
    usual_names = [settings.get("module_input_name") or "sentence_embedding"]
    if kind == "Transformer":
        usual_names = ["token_embeddings", "scores"]
        # Its other entries are for pictures and chats, which the processor's files decide.
        modalities = settings.get("modality_config")
        if isinstance(modalities, Mapping) and modalities.get("text") in _TEXT_THROUGH_FORWARD:
            del settings["modality_config"]
    if settings.get("module_output_name") in usual_names:
        del settings["module_output_name"]
    return settings


def _acts(name: str, value: Any) -> bool:
    return name not in _IDLE and value not in (None, {}, *_DEFAULTS.get(name, ()))


def stages_in(read: ReadJson) -> list[Stage]:
    """The model's own stage comes first. Empty for a folder that is not of this library."""
    listed = read(LIST)
    if not isinstance(listed, list):
        return []
    stages = []
    for number, entry in enumerate(entry for entry in listed if isinstance(entry, dict)):
        folder = str(entry.get("path") or "")
        if posixpath.isabs(folder) or ".." in folder.replace("\\", "/").split("/"):
            raise UsageError(f"{LIST} names the folder {folder!r}, outside its own; mend that")
        config = _table(read, config_file(number, folder))
        stages.append(Stage.of(str(entry.get("type")), config, folder))
    return stages


def config_file(number: int, folder: str) -> str:
    """Of the stage at this place in the list."""
    return posixpath.join(folder, "config.json" if number else OF_THE_FIRST)


def deployed_in(read: ReadJson) -> Deployed:
    stages = stages_in(read)
    if not stages:
        return {}
    return deployed_of(stages, _table(read, OF_THE_WHOLE), _max_seq_length(stages[0], read))


def _max_seq_length(first: Stage, read: ReadJson) -> Any:
    """Older releases state it for the stage. Later ones save it as the tokenizer's limit."""
    for_the_tokenizer = flattened(first.settings).get("processor_kwargs.model_max_length")
    stated = for_the_tokenizer or first.settings.get("max_seq_length")
    if stated:
        return stated
    limits = (
        _table(read, posixpath.join(first.folder, "tokenizer_config.json")).get("model_max_length"),
        _table(read, posixpath.join(first.folder, "config.json")).get("max_position_embeddings"),
    )
    return min((limit for limit in limits if type(limit) is int and limit > 0), default=None)


def deployed_of(stages: Sequence[Stage], whole: Mapping[str, Any], max_seq_length: Any) -> Deployed:
    """`whole` has the settings of config_sentence_transformers.json."""
    acting = [stage for stage in stages if stage.kind != "Dropout"]
    settings = _of_the_whole(whole)
    settings["stages"] = ", ".join(stage.kind for stage in acting)
    for name, stage in zip(names_of(acting), acting):
        settings.update(flattened(stage.settings, f"{name}."))
    # Its users know these as settings of the whole model.
    for name in ("max_seq_length", "processor_kwargs.model_max_length", "do_lower_case"):
        settings.pop(f"transformer.{name}", None)
    if stages[0].settings.get("do_lower_case"):
        settings["do_lower_case"] = True
    if isinstance(max_seq_length, int) and max_seq_length < _NO_LIMIT:
        settings["max_seq_length"] = max_seq_length
    # The mode is a group of its own, since a GGUF file states that alone.
    mode = settings.pop("pooling.pooling_mode", None)
    return {"pooling": {"pooling": mode}, GROUP: settings} if mode else {GROUP: settings}


def _of_the_whole(whole: Mapping[str, Any]) -> dict[str, Any]:
    """An empty prompt is as good as none."""
    stated = flattened({name: whole.get(name) for name in SETTINGS_OF_THE_WHOLE})
    return {name: value for name, value in stated.items() if value and _acts(name, value)}


def names_of(stages: Sequence[Stage]) -> list[str]:
    """Such as "pooling", "dense" and "dense_2", which say more in a report than their numbers."""
    kinds = [stage.kind.rpartition(".")[2].lower() for stage in stages]
    names = []
    for place, kind in enumerate(kinds):
        earlier = kinds[:place].count(kind)
        names.append(f"{kind}_{earlier + 1}" if earlier else kind)
    return names


def _table(read: ReadJson, name: str) -> dict[str, Any]:
    content = read(name)
    return content if isinstance(content, dict) else {}
