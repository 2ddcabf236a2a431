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
    bases = ((each.__module__.partition(".")[0], each.__name__) for each in type(model).__mro__)
    kind = next((_BY_BASE[base] for base in bases if base in _BY_BASE), PlainModule)
    return kind(backends.named("torch"), model)
