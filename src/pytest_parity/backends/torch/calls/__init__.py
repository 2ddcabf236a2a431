"""The calling conventions of the libraries that are built on torch."""

from __future__ import annotations

from typing import Any

from .... import backends
from ...conventions import Convention
from ..peft_merging import had_an_adapter
from ..st_stages import SentenceModel
from .diffusers import DiffusersModel, DiffusersPipeline
from .fairseq import Fairseq
from .plain import PlainModule
from .sentence_transformers import SentenceFolder, SentenceObject
from .timm import Timm, is_timm_model
from .transformers import Transformers
from .wrappers import Adapted, Compiled, Unmerged, Wrapped, mixed_in

# By the base class, so that a port in the user's own module is known too.
_BY_BASE = {
    ("diffusers", "DiffusionPipeline"): DiffusersPipeline,
    ("diffusers", "ModelMixin"): DiffusersModel,
    ("transformers", "PreTrainedModel"): Transformers,
    ("fairseq", "BaseFairseqModel"): Fairseq,
}
_OF_SENTENCE_TRANSFORMERS = {
    ("sentence_transformers", name) for name in ("BaseModel", "SentenceTransformer", "CrossEncoder")
}


def convention_of(model: Any) -> Convention:
    bases = _bases_of(model)
    if ("torch", "OptimizedModule") in bases:
        wrapped = mixed_in(Wrapped, convention_of(model._orig_mod), wrapper=model)
        return mixed_in(Compiled, wrapped)
    if ("peft", "PeftModel") in bases:
        adapted = mixed_in(Adapted, convention_of(model.get_base_model()))
        return mixed_in(Unmerged, mixed_in(Wrapped, adapted, wrapper=model), peft_model=model)
    convention = _of_its_library(model, bases)
    return mixed_in(Adapted, convention) if had_an_adapter(model) else convention


def _of_its_library(model: Any, bases: list[tuple[str, str]]) -> Convention:
    adapter = backends.named("torch")
    for base in bases:
        if base in _BY_BASE:
            return _BY_BASE[base](adapter, model)
    if isinstance(model, SentenceModel):
        return SentenceFolder(adapter, model, convention_of(_transformer_in(model)))
    if _OF_SENTENCE_TRANSFORMERS.intersection(bases) and _transformer_in(model) is not None:
        return SentenceObject(adapter, model, convention_of(_transformer_in(model)))
    return Timm(adapter, model) if is_timm_model(model) else PlainModule(adapter, model)


def _bases_of(model: Any) -> list[tuple[str, str]]:
    """Each as its library and its name."""
    return [(base.__module__.partition(".")[0], base.__name__) for base in type(model).__mro__]


def _transformer_in(model: Any) -> Any:
    """The first model of transformers' among its modules, or None."""
    wanted = "transformers", "PreTrainedModel"
    return next((module for module in model.modules() if wanted in _bases_of(module)), None)
