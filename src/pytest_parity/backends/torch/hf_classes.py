"""Which class of transformers, or of the checkpoint's own code, loads an hf: spec."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from ...errors import UsageError

_TEXT_OUT = ("Seq2SeqLM", "ImageTextToText", "Vision2Seq", "SpeechSeq2Seq", "CausalLM")
# The endings of class names that are not those of an Auto class, each with the tasks it may mean.
_TASKS = {
    "ForConditionalGeneration": _TEXT_OUT,
    "LMHeadModel": (*_TEXT_OUT, "MaskedLM"),
}


class ModelClass(NamedTuple):
    loader: Any  # a model's class, or an Auto class
    own_code: str | None = None  # the "module.Class" in the checkpoint that it must build


def choose(config: Any, architecture: str | None, trusted: bool) -> ModelClass:
    """The checkpoint's own class if it is trusted, or the named one, or the one for that task."""
    import transformers

    shipped = own_classes(config)
    autos = _fitting_autos(shipped, architecture)
    if trusted and shipped:
        auto = _shipped_auto(shipped, autos, architecture)
        return ModelClass(getattr(transformers, auto), shipped[auto])
    named = _built_in(architecture)
    if named and _takes(named, config):
        return ModelClass(named)
    loader = _for_model_type(config, autos, architecture) or named
    if loader:
        return ModelClass(loader)
    if architecture is None:
        return ModelClass(transformers.AutoModel)
    raise UsageError(
        f"transformers {transformers.__version__} has no class {architecture}; upgrade it, or "
        "build the model in a py: factory"
    )


def _fitting_autos(shipped: dict[str, str], architecture: str | None) -> list[str]:
    """The Auto classes that may build this architecture. First, those that the config says do."""
    stated = [auto for auto, name in shipped.items() if name.rpartition(".")[2] == architecture]
    return [*stated, *_auto_names(architecture)]


def _for_model_type(config: Any, autos: list[str], architecture: str | None) -> Any:
    """The class that the first of these Auto classes to know the config would build, or None."""
    import transformers

    shipped = own_classes(config)
    for auto in autos:
        auto_class = getattr(transformers, auto)
        if auto in shipped or type(config) in auto_class._model_mapping:
            return _mapped(auto, config, architecture) or auto_class
    return None


def for_task(config: Any, task: str) -> str | None:
    """The name of the model type's class for a task such as "masked LM", if it has one."""
    if task == "features":
        return _mapped_name("AutoModel", config)
    if task == "text encoding":
        return _encoder_name(config)
    auto = "AutoModelFor" + "".join(word[0].upper() + word[1:] for word in task.split())
    return _mapped_name(auto.replace("Seq2seq", "Seq2Seq"), config)


def _encoder_name(config: Any) -> str | None:
    """The model with no head. Of T5 and its like, the encoder alone."""
    whole = _mapped_name("AutoModel", config)
    encoder = whole and re.sub("Model$", "EncoderModel", whole)
    return encoder if _built_in(encoder) else whole


def _mapped_name(auto: str, config: Any) -> str | None:
    if not _is_auto_model(auto):
        return None
    kind = _mapped(auto, config, None)
    return None if kind is None else str(kind.__name__)


def own_classes(config: Any) -> dict[str, str]:
    """The models whose code ships with the checkpoint, by their Auto class."""
    listed = getattr(config, "auto_map", None) or {}
    return {auto: str(name) for auto, name in listed.items() if _is_auto_model(auto)}


def _is_auto_model(name: str) -> bool:
    import transformers

    return name.startswith(("AutoModel", "AutoBackbone")) and hasattr(transformers, name)


def _auto_names(architecture: str | None) -> list[str]:
    """The Auto classes for the task that a class's name ends in, the likeliest first."""
    if architecture is None:
        return ["AutoModel"]
    tasks = _tasks_of(architecture)
    if not tasks and architecture.endswith("Model"):
        return ["AutoModel"]
    autos = [f"AutoModelFor{task}" for task in tasks]
    return list(filter(_is_auto_model, autos))


def _tasks_of(architecture: str) -> tuple[str, ...]:
    for ending, tasks in _TASKS.items():
        if architecture.endswith(ending):
            return tasks
    return tuple(re.findall(r"For([A-Z]\w*)$", architecture))


def _shipped_auto(shipped: dict[str, str], fitting: list[str], architecture: str | None) -> str:
    for auto in fitting:
        if auto in shipped:
            return auto
    if len(set(shipped.values())) == 1:  # with one class, there is nothing to choose
        return next(iter(shipped))
    names = sorted({name.rpartition(".")[2] for name in shipped.values()})
    raise UsageError(
        f"the checkpoint's own code has {', '.join(names)}, but its config names "
        f"{architecture or 'none'}; choose one with the option architectures=[{names[0]!r}]"
    )


def _built_in(name: str | None) -> Any:
    import transformers

    kind = getattr(transformers, name, None) if name else None
    if not isinstance(kind, type):
        return None
    # In place of a model whose library is missing there is a class that says what to install.
    is_stand_in = "_backends" in vars(kind)
    return kind if issubclass(kind, transformers.PreTrainedModel) or is_stand_in else None


def _takes(kind: Any, config: Any) -> bool:
    """Another family's class would load too, and drop the settings that it does not know."""
    import transformers

    if not issubclass(kind, transformers.PreTrainedModel) or kind.config_class is None:
        return True
    inner = [field for field in vars(config).values() if hasattr(field, "model_type")]
    return any(part.model_type == kind.config_class.model_type for part in [config, *inner])


def _mapped(auto: str, config: Any, architecture: str | None) -> Any:
    """The built-in class. The Auto class may by now have another checkpoint's in its place."""
    import transformers

    names = getattr(transformers, auto)._model_mapping._model_mapping.get(config.model_type)
    if isinstance(names, (tuple, list)):
        names = architecture if architecture in names else names[0]
    kind = _built_in(names)
    if kind is None:
        return None
    expected_config = vars(kind).get("config_class", type(config))
    return kind if type(config) is expected_config else None


def require_own(model: Any, own_code: str, target: str, where: dict[str, Any]) -> None:
    """An Auto class prefers a class that was registered with it, which may be the port."""
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    shipped = get_class_from_dynamic_module(own_code, target, **where)
    # By name, since some releases run the checkpoint's module anew each time.
    lineage = [(base.__module__, base.__qualname__) for base in type(model).__mro__]
    if (shipped.__module__, shipped.__qualname__) not in lineage:
        raise UsageError(
            f"transformers built {'.'.join(lineage[0])}, which is registered with its Auto "
            f"classes, and not the checkpoint's own {own_code}; load the checkpoint before that "
            "is registered, or in an interpreter of its own with python="
        )
