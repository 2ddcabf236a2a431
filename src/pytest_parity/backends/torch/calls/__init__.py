"""The calling conventions of the libraries that are built on torch."""

from __future__ import annotations

from typing import Any

from .... import backends
from ...conventions import Convention
from .diffusers import DiffusersModel, DiffusersPipeline
from .fairseq import Fairseq
from .plain import PlainModule
from .transformers import Transformers

# By the base class, so that a port in the user's own module is known too.
_BY_BASE = {
    ("diffusers", "DiffusionPipeline"): DiffusersPipeline,
    ("diffusers", "ModelMixin"): DiffusersModel,
    ("transformers", "PreTrainedModel"): Transformers,
    ("fairseq", "BaseFairseqModel"): Fairseq,
}


def convention_of(model: Any) -> Convention:
    adapter = backends.named("torch")
    for base in type(model).__mro__:
        library = base.__module__.partition(".")[0]
        if (library, base.__name__) in _BY_BASE:
            return _BY_BASE[library, base.__name__](adapter, model)
    return PlainModule(adapter, model)
