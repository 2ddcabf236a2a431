"""Runs torch code in float64, one operation at a time, with no copy of the model."""

from __future__ import annotations

import functools
import sys
import warnings
from contextlib import ExitStack, contextmanager
from typing import Any, Iterator

import torch
from torch.overrides import TorchFunctionMode

from ...numerics.tensors import HALF
from ..introspection import patched
from .piecewise import PIECEWISE

_WIDER = {
    torch.float32: torch.float64,
    torch.float16: torch.float64,
    torch.bfloat16: torch.float64,
    torch.complex64: torch.complex128,
}
_CASTS = {"float": torch.float32, "half": torch.float16, "bfloat16": torch.bfloat16}
# These compute nothing, so widening their arguments would only copy weights and break views.
_INERT = frozenset(
    "__get__ __set__ __getitem__ __len__ __hash__ __bool__ size dim ndimension numel stride "  # noqa: SIM905
    "is_floating_point is_contiguous is_complex data_ptr untyped_storage element_size detach "
    "t transpose permute view unsqueeze squeeze expand narrow chunk split unbind".split()
)
_LOOKUPS = frozenset(["embedding", "index_select"])
_WRITES = frozenset(["__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"])


class _Float64(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, precision: str) -> None:
        super().__init__()
        # In a float32 model a cast to 16 bits is part of the logic, and perhaps the fault.
        self.kept = () if precision in HALF else (torch.float16, torch.bfloat16)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name in _INERT:
            result = func(*args, **kwargs)
            return _WIDER.get(result, result) if isinstance(result, torch.dtype) else result
        if name in _LOOKUPS:
            return _widen(func(*args, **kwargs))
        if name in _CASTS or name in ("to", "type"):
            asked = [_CASTS.get(name), *args[1:], *kwargs.values()]
            if any(dtype is kept for dtype in asked for kept in self.kept):
                return _widen(func(*args, **kwargs))
            if name in _CASTS:
                return args[0].double()
        if name == "rms_norm" and len(args) < 4 and kwargs.get("eps") is None:
            kwargs = {**kwargs, "eps": torch.finfo(torch.float32).eps}  # would follow the dtype
        in_place = name in _WRITES or (name.endswith("_") and not name.endswith("__"))
        if in_place and args and _is_narrow(args[0]):
            return func(*_narrow(args, args[0].dtype), **kwargs)
        if (
            func in PIECEWISE
            and not torch.is_grad_enabled()
            and _are_ordinary(*args, *kwargs.values())
        ):
            result = PIECEWISE[func](func, *args, **kwargs)
            if result is not None:
                return result
        wide = {key: value if key == "out" else _widen(value) for key, value in kwargs.items()}
        result = func(*_widen(args), **wide)
        return _widen(result) if _is_narrow(result) else result


def _are_ordinary(*values: Any) -> bool:
    """Whether the tensors among these hold real floats, and can be sliced as they are."""
    return all(
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.layout == torch.strided
        and value.is_floating_point()
        and not value.is_nested
        for value in values
        if isinstance(value, torch.Tensor)
    )


def _is_narrow(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in _WIDER


def _widen(value: Any) -> Any:
    if _is_narrow(value):
        return value.to(_WIDER[value.dtype])
    if isinstance(value, torch.dtype):
        return _WIDER.get(value, value)
    if type(value) in (tuple, list):
        return type(value)(map(_widen, value))
    return value


def _narrow(args: Any, dtype: Any) -> list[Any]:
    return [a.to(dtype) if getattr(a, "dtype", None) is torch.float64 else a for a in args]


@contextmanager
def in_float64(precision: str) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(_forgetting_caches())
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float64)
        stack.enter_context(patched(torch, "finfo", functools.partial(_narrow_finfo, torch.finfo)))
        if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
            stack.enter_context(torch.compiler.set_stance("force_eager"))  # or it would recompile
        stack.enter_context(_Float64(precision))
        yield


def _narrow_finfo(finfo: Any, dtype: Any = torch.float64) -> Any:
    """An epsilon that follows the dtype is part of the logic, and must not pass for noise."""
    return finfo(torch.float32 if dtype is torch.float64 else dtype)


@contextmanager
def _forgetting_caches() -> Iterator[None]:
    """A table that a module caches during this run would stay float64 and break the next."""
    saved: dict[int, list[tuple[dict[str, Any], dict[str, Any]]]] = {}

    def remember(module: Any, args: Any) -> None:
        if isinstance(module, torch.jit.ScriptModule) and list(module.parameters()):
            # Given token ids it would run, in float32, and seem to have no noise.
            raise RuntimeError("TorchScript cannot be run in float64")
        if id(module) not in saved:
            tables = [t for t in (vars(module), module._buffers) if isinstance(t, dict)]
            saved[id(module)] = [(table, dict(table)) for table in tables]

    handle = torch.nn.modules.module.register_module_forward_pre_hook(remember)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* global hooks on modules")  # it means ours
            yield
    finally:
        handle.remove()
        for tables in saved.values():
            for table, before in tables:
                table.clear()
                table.update(before)
