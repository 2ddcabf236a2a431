"""The torch adapter."""

from __future__ import annotations

import sys
from contextlib import contextmanager
from functools import partial
from typing import Any, Iterator

from ...core.tensors import Tensor
from . import state, tensors
from .autocast import calling
from .code import code_of as code
from .compiled import layers, read, write
from .configs import config, reconfigured
from .derivatives import gradient_masks, gradients, pull_back, watch
from .exported import runnable
from .hooks import intercept
from .large import spill, substituting
from .loading import loading_of as loading
from .reading import noting_weights
from .snapshot import keeping_state
from .state import keeping_rng, running, seeded
from .structure import holding, is_model, loose_tensors, precision, widened
from .tensors import adopt, copy, export, is_tensor


def borrow(tensor: Tensor) -> Any:
    return tensors.borrow(tensor) if tensor.data.dtype.kind in "biufc" else adopt(tensor)


def assign(value: Any, tensor: Tensor) -> None:
    with tensors.unmoded(), tensors.writing(value):
        value.detach().copy_(borrow(tensor))


def saved_names(model: Any) -> dict[str, str]:
    """A module that is held twice is saved under both its names."""
    first_names: dict[int, str] = {}
    saved = {}
    for name, weight in model.state_dict(keep_vars=True).items():
        if is_tensor(weight):
            saved[name] = first_names.setdefault(id(weight), name)
    return saved


def transposed(value: Any, axes: tuple[int, ...]) -> Any:
    return value.permute(axes)


def convention(model: Any) -> Any:
    from .calls import convention_of

    return convention_of(model)


@contextmanager
def resetting(model: Any) -> Iterator[None]:
    with keeping_state(model), calling(model):  # a module holds no random state
        yield


def uses_tf32(model: Any) -> bool:
    return state.uses_tf32(model)


# The next three need a newer torch than a worker may have.


def recorder(model: Any, upcast_from: str | None, cuts: Any) -> Any:
    from .recording import TorchOpRecorder

    weights = {**dict(model.named_parameters()), **dict(model.named_buffers())}
    recorder = TorchOpRecorder(partial(intercept, model), weights, upcast_from, cuts)
    recorder.model = model
    return recorder


def watching_angles(rounded_to: str | None) -> Any:
    from .angles import CoarseAngles, RoundedAngles

    return RoundedAngles(rounded_to) if rounded_to else CoarseAngles()


def sharding(models: list[Any]) -> Any:
    if "torch.distributed.tensor" not in sys.modules:
        return None
    from .sharding import sharding_of

    return sharding_of(models)
