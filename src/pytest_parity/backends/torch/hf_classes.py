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


class Choice(NamedTuple):
    loader: Any  # a model's class, or an Auto class
    own_code: str | None = None  # the "module.Class" in the checkpoint that it must build


def choose(config: Any, architecture: str | None, trusted: bool) -> Choice:
    import transformers

    own = own_classes(config)
    named = [auto for auto, name in own.items() if name.rpartition(".")[2] == architecture]
    autos = [*named, *_auto_names(architecture)]
    if trusted and own:
        auto = _own_auto(own, autos, architecture)
        return Choice(getattr(transformers, auto), own[auto])
    built_in = _built_in(architecture)
    if built_in and _takes(built_in, config):
        return Choice(built_in)
    for auto in autos:
        if auto in own or type(config) in getattr(transformers, auto)._model_mapping:
            return Choice(_mapped(auto, config, architecture) or getattr(transformers, auto))
    if built_in or architecture is None:
        return Choice(built_in or transformers.AutoModel)
    raise UsageError(
        f"transformers {transformers.__version__} has no class {architecture}; upgrade it, or "
        "build the model in a py: factory"
    )


def for_task(config: Any, task: str) -> str | None:
    """The name of the model type's class for a task such as "masked LM", if it has one."""
    auto = "AutoModelFor" + "".join(word[0].upper() + word[1:] for word in task.split())
    auto = auto.replace("Seq2seq", "Seq2Seq")
    kind = _mapped(auto, config, None) if _is_auto_model(auto) else None
    return kind and str(kind.__name__)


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
    tasks = next((each for end, each in _TASKS.items() if architecture.endswith(end)), None)
    tasks = tasks or tuple(re.findall(r"For([A-Z]\w*)$", architecture))
    if not tasks:
        return ["AutoModel"] if architecture.endswith("Model") else []
    return list(filter(_is_auto_model, (f"AutoModelFor{task}" for task in tasks)))


def _own_auto(own: dict[str, str], fitting: list[str], architecture: str | None) -> str:
    only = list(own) if len(set(own.values())) == 1 else []
    for auto in [*fitting, *only]:
        if auto in own:
            return auto
    names = sorted({name.rpartition(".")[2] for name in own.values()})
    raise UsageError(
        f"the checkpoint's own code has {', '.join(names)}, but its config names "
        f"{architecture or 'none'}; choose one with the option architectures=[{names[0]!r}]"
    )


def _built_in(name: str | None) -> Any:
    import transformers

    found = getattr(transformers, name, None) if name else None
    # In place of a model whose library is missing there is a class that says what to install.
    is_model = isinstance(found, type) and (
        issubclass(found, transformers.PreTrainedModel) or "_backends" in vars(found)
    )
    return found if is_model else None


def _takes(kind: Any, config: Any) -> bool:
    """Another family's class would load too, and drop the settings that it does not know."""
    import transformers

    if not issubclass(kind, transformers.PreTrainedModel) or kind.config_class is None:
        return True
    parts = [each for each in vars(config).values() if hasattr(each, "model_type")]
    return any(each.model_type == kind.config_class.model_type for each in [config, *parts])


def _mapped(auto: str, config: Any, architecture: str | None) -> Any:
    """The built-in class. The Auto class may by now have another checkpoint's in its place."""
    import transformers

    names = getattr(transformers, auto)._model_mapping._model_mapping.get(config.model_type)
    if isinstance(names, (tuple, list)):
        names = architecture if architecture in names else names[0]
    kind = _built_in(names)
    return kind if kind and type(config) is vars(kind).get("config_class", type(config)) else None


def require_own(model: Any, own_code: str, target: str, where: dict[str, Any]) -> None:
    """An Auto class prefers a class that was registered with it, which may be the port."""
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    own = get_class_from_dynamic_module(own_code, target, **where)
    # By name, since some releases run the checkpoint's module anew each time.
    lineage = [(each.__module__, each.__qualname__) for each in type(model).__mro__]
    if (own.__module__, own.__qualname__) not in lineage:
        raise UsageError(
            f"transformers built {'.'.join(lineage[0])}, which is registered with its Auto "
            f"classes, and not the checkpoint's own {own_code}; load the checkpoint before that "
            "is registered, or in an interpreter of its own with python="
        )
