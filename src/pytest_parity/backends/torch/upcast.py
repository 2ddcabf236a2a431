"""Runs torch code in float64, one operation at a time, with no copy of the model."""

from __future__ import annotations

import functools
import warnings
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Iterator

import torch
from torch.overrides import TorchFunctionMode

from ...core.tensors import HALF, coarsest
from ...core.thresholds import LARGE_ANGLE
from .. import runs
from ..introspection import patched
from ..runs import RunLog, RunOptions
from .autocast import suspending_autocast
from .compiled import eagerly
from .piecewise import PIECEWISE
from .sampling import CHOICES, DRAWS, INTEGER_DRAWS
from .tensors import dtype_name, version

_WIDER = {
    torch.float32: torch.float64,
    torch.float16: torch.float64,
    torch.bfloat16: torch.float64,
    torch.complex64: torch.complex128,
}
_CASTS = {"float": torch.float32, "half": torch.float16, "bfloat16": torch.bfloat16}
# These compute nothing, so upcasting their arguments would only copy weights and break views.
_INERT = frozenset(
    "__get__ __set__ __getitem__ __len__ __hash__ __bool__ size dim ndimension numel stride "  # noqa: SIM905
    "is_floating_point is_contiguous is_complex data_ptr untyped_storage element_size detach "
    "t transpose permute view unsqueeze squeeze expand narrow chunk split unbind".split()
)
_LOOKUPS = frozenset(["embedding", "index_select"])
_ATTENTIONS = frozenset(["scaled_dot_product_attention", "multi_head_attention_forward"])
_WRITES = frozenset(["__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"])
_REFUSALS = (RuntimeError, TypeError, ValueError, AssertionError)
_finfo = torch.finfo


class _Float64(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, precision: str, options: RunOptions, log: RunLog) -> None:
        super().__init__()
        self._log = log
        self._claimed = getattr(torch, options.claimed_dtype or "float64")
        self._dither = torch.Generator().manual_seed(0) if options.dither else None
        # For a kernel that refuses float64: float32, and then the precision that it would have had.
        self._fallbacks = [torch.float32]
        # In a float32 model a cast to 16 bits is part of the logic, and perhaps the fault.
        self._kept_casts = [torch.float16, torch.bfloat16]
        self._is_half = precision in HALF
        if self._is_half:
            self._fallbacks.append(getattr(torch, precision))
            self._kept_casts = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name in _INERT:
            return self._as_claimed(func(*args, **kwargs))
        if name in DRAWS or name in CHOICES or name in INTEGER_DRAWS:
            self._log.samples = True
        # Of a table, only the rows that are looked up need be upcast.
        if name in _LOOKUPS or self._is_kept_cast(name, args, kwargs):
            return _upcast(func(*args, **kwargs))
        if name in _CASTS:
            return self._run(torch.Tensor.to, (args[0], _CASTS[name]), {})
        if _writes_to_narrow(name, args):
            return func(*self._for_writing(func, args), **kwargs)
        if name in _ATTENTIONS:
            with _allowing_plain_attention():
                return self._run(func, args, kwargs)
        if name == "rms_norm":
            kwargs = _with_narrow_epsilon(args, kwargs)
        if _turns_far(name, args):
            args = (self._as_angles(args[0]), *args[1:])
        return self._run(func, args, kwargs)

    def _as_angles(self, angles: Any) -> Any:
        """A 16-bit model takes large angles in float32, and no other run shows what that costs."""
        self._log.note_large_angles()
        return self._dithered(_upcast(angles), torch.float32) if self._is_half else angles

    def _as_claimed(self, result: Any) -> Any:
        """Code that asks a tensor for its dtype is told the one that it will take."""
        if not isinstance(result, torch.dtype):
            return result
        wider = _WIDER.get(result, result)
        return self._claimed if wider is torch.float64 else wider

    def _is_kept_cast(self, name: str, args: Any, kwargs: Any) -> bool:
        if name not in _CASTS and name not in ("to", "type"):
            return False
        asked = [_CASTS.get(name), *args[1:], *kwargs.values()]
        return any(isinstance(dtype, torch.dtype) and dtype in self._kept_casts for dtype in asked)

    def _for_writing(self, func: Any, args: Any) -> list[Any]:
        """A buffer that was there before the run, such as a cache, holds what it can."""
        dtype = args[0].dtype

        def narrow(value: Any) -> Any:
            if getattr(value, "dtype", None) is not torch.float64:
                return value
            if dtype in self._fallbacks:
                self._note(func, dtype)
                value = self._dithered(value, dtype)
            return value.to(dtype)

        return [narrow(value) for value in args]

    def _note(self, func: Any, dtype: Any) -> None:
        name = getattr(func, "__name__", str(func)).partition(".")[0].strip("_")
        self._log.fallbacks[name] = coarsest(self._log.fallbacks.get(name), dtype_name(dtype))

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        """In float64, or else in the widest dtype that the kernel takes."""
        # Autocast leaves float64 alone, but not the float32 of a fallback or of MPS.
        with suspending_autocast():
            try:
                return _in_float64(func, args, kwargs)
            except _REFUSALS:
                for dtype in self._fallbacks:
                    with suppress(*_REFUSALS):
                        return self._fall_back(func, args, kwargs, dtype)
                raise

    def _fall_back(self, func: Any, args: Any, kwargs: Any, dtype: Any) -> Any:
        originals = [*args, *kwargs.values()]
        narrowed = [self._narrowed(value, dtype) for value in originals]
        with _defaulting_to(torch.float32):
            result = func(*narrowed[: len(args)], **dict(zip(kwargs, narrowed[len(args) :])))
        for original, copy in zip(originals, narrowed):
            if isinstance(copy, torch.Tensor) and copy is not original and version(copy):
                original.copy_(copy)  # a kernel that writes to its argument
        self._note(func, dtype)
        return _upcast(result)

    def _narrowed(self, value: Any, dtype: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)([self._narrowed(item, dtype) for item in value])
        if isinstance(value, torch.dtype):
            return dtype if value.is_floating_point else value
        if not isinstance(value, torch.Tensor) or not value.is_floating_point():
            return value
        # A weight keeps its values, and a 16-bit kernel may want its sums in float32.
        if value.dtype != torch.float64:
            return value.to(torch.promote_types(value.dtype, dtype))
        return self._dithered(value, dtype).to(dtype)

    def _dithered(self, value: Any, dtype: Any) -> Any:
        """Moved by up to one unit in the last place of `dtype`, so that it rounds another way."""
        if self._dither is None:
            return value
        draw = torch.rand(value.shape, generator=self._dither, device="cpu").to(value.device)
        return value * (1 + (draw - 0.5) * _finfo(dtype).eps)


def _writes_to_narrow(name: str, args: Any) -> bool:
    is_in_place = name in _WRITES or (name.endswith("_") and not name.endswith("__"))
    return is_in_place and bool(args) and _is_narrow(args[0])


def _turns_far(name: str, args: Any) -> bool:
    """Whether the call takes the sine or the cosine of a large angle."""
    if name not in ("sin", "cos") or not args or not _are_ordinary(args[0]):
        return False
    with suppress(*_REFUSALS):  # it may be empty, or have no values to read, as under vmap
        return float(args[0].detach().abs().max()) > LARGE_ANGLE
    return False


def _with_narrow_epsilon(args: Any, kwargs: Any) -> Any:
    """The default epsilon of `rms_norm`, its fourth argument, would follow the dtype."""
    if len(args) >= 4 or kwargs.get("eps") is not None:
        return kwargs
    return {**kwargs, "eps": _finfo(torch.float32).eps}


def _in_float64(func: Any, args: Any, kwargs: Any) -> Any:
    if func in PIECEWISE and not torch.is_grad_enabled() and _are_ordinary(*args, *kwargs.values()):
        result = PIECEWISE[func](func, *args, **kwargs)
        if result is not None:
            return result
    keywords = {key: value if key == "out" else _upcast(value) for key, value in kwargs.items()}
    result = func(*_upcast(args), **keywords)
    return _upcast(result) if _is_narrow(result) else result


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


def _wider(dtype: Any) -> Any:
    """Past a device with no float64, float32 even on the CPU: more digits would be pretence."""
    if dtype in _WIDER and runs.current().log.no_float64:
        return torch.promote_types(dtype, torch.float32)
    return _WIDER.get(dtype, dtype)


def _upcast(value: Any) -> Any:
    if _is_narrow(value):
        try:
            return value.to(_wider(value.dtype))
        except TypeError:  # the device has no float64
            runs.current().log.no_float64 = True
            return value if value.is_complex() else value.float()
    if isinstance(value, torch.dtype):
        return _wider(value)
    if type(value) in (tuple, list):
        return type(value)(map(_upcast, value))
    return value


@contextmanager
def in_float64(precision: str, options: RunOptions, log: RunLog) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(_forgetting_caches())
        stack.enter_context(_defaulting_to(torch.float64))
        stack.enter_context(patched(torch, "finfo", functools.partial(_narrow_finfo, options)))
        stack.enter_context(eagerly())  # or it would recompile
        stack.enter_context(_Float64(precision, options, log))
        yield


@contextmanager
def _defaulting_to(dtype: Any) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


@contextmanager
def _allowing_plain_attention() -> Iterator[None]:
    """On CUDA it is the only kernel with float64, and a model may have asked for flash alone."""
    before = torch.backends.cuda.math_sdp_enabled()
    torch.backends.cuda.enable_math_sdp(True)
    try:
        yield
    finally:
        torch.backends.cuda.enable_math_sdp(before)


def _narrow_finfo(options: RunOptions, dtype: Any = torch.float64) -> Any:
    """An epsilon that follows the dtype is part of the logic, and must not pass for noise."""
    upcast = dtype_name(dtype) in ("float64", options.claimed_dtype)
    return _finfo(torch.float32 if upcast else dtype)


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
            warnings.filterwarnings("ignore", "RNN module weights")  # cuDNN's, of upcast copies
            yield
    finally:
        handle.remove()
        for tables in saved.values():
            for table, before in tables:
                table.clear()
                table.update(before)
