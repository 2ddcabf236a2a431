"""Reads a torch checkpoint in a converter, into which this function is copied."""

from __future__ import annotations

from typing import Any


def read_own(path: str, unpickle: bool) -> dict[str, Any]:
    import zipfile

    import torch

    state = torch.load(path, "cpu", weights_only=not unpickle, mmap=zipfile.is_zipfile(path))
    state = next(
        (state[k] for k in ("model", "state_dict") if isinstance(state.get(k), dict)), state
    )

    def values(tensor: Any) -> Any:
        return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).detach().numpy()

    return {name: lambda t=t: values(t) for name, t in state.items() if torch.is_tensor(t)}
