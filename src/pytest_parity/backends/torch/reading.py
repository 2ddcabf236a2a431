"""Which weights a run computes with, also where no layer of theirs is called."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Any, Iterator

import torch

from ...core.trees import leaves


@contextmanager
def noting_weights(model: Any) -> Iterator[set[str]]:
    """Before torch 1.13, and inside TorchScript, none is seen."""
    read: set[str] = set()
    base: Any = getattr(torch.overrides, "TorchFunctionMode", None)
    if base is None:
        yield read
        return
    names = {
        id(weight): name for name, weight in (*model.named_parameters(), *model.named_buffers())
    }

    class Noting(base):  # type: ignore[misc]
        def __torch_function__(
            self, call: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            result = call(*args, **(kwargs or {}))
            # To ask a weight for its dtype or its shape is not to compute with it.
            if any(map(torch.is_tensor, leaves(result).values())):
                given = leaves((args, kwargs)).values()
                read.update(names[id(value)] for value in given if id(value) in names)
            return result

    with Noting():
        yield read
