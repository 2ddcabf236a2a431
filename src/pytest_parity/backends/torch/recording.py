"""Records torch's calls, and opens up the fused ones."""

from __future__ import annotations

import functools
import math
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, Callable, ContextManager, Iterator

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from ...core.modules import join
from ...core.tensors import HALF, Array, Tensor
from ...core.trees import leaves
from ..programs import InnerCall, Op, Program
from ..recording import BaseOpRecorder
from .recurrent import LAYERS, TRUSTING, guarded
from .signatures import signature_of
from .snapshot import MAX_STATE
from .state import running
from .structure import find
from .tensors import (
    borrow,
    copy,
    dtype_name,
    export,
    fitted,
    holds_float64,
    is_plain,
    unmoded,
    version,
)

_SYNONYMS = {
    **dict.fromkeys(["radd", "iadd"], "add"),
    **dict.fromkeys(["isub", "subtract"], "sub"),
    **dict.fromkeys(["rmul", "imul", "multiply"], "mul"),
    **dict.fromkeys(["truediv", "itruediv", "true_divide", "divide"], "div"),
    **dict.fromkeys(["concat", "concatenate"], "cat"),
    "clip": "clamp",
}
_FUSED = ("scaled_dot_product_attention", "multi_head_attention_forward")
# A fused attention never holds all its scores, and a sketch would hold them several times over.
MAX_SCORES = 1 << 23


class TorchOpRecorder(BaseOpRecorder):
    """A tensor that was written to behind its back, as a patched one is, counts as given."""

    model: Any = None

    def recording(self) -> ContextManager[None]:
        return _NotingCalls(self)

    def weight_named(self, native: Any) -> str | None:
        """An offloaded weight is a new tensor in each call of its module."""
        name = super().weight_named(native)
        if name or self.model is None or not isinstance(native, torch.nn.Parameter):
            return name
        path = self._running[-1]
        for role, weight in find(self.model, path)._parameters.items():
            if weight is native:
                return join(path, role)
        return None

    def program(self, native: Any) -> Program | None:
        program = super().program(native)
        if program:
            program.calls = program
        return program

    def describe(self, value: Any) -> tuple[tuple[int, ...], str] | None:
        if not is_plain(value):
            return None
        with unmoded():
            return tuple(value.shape), dtype_name(value.dtype)

    def export(self, native: Any) -> Tensor:
        return export(native)

    def version(self, native: Any) -> int:
        return version(native)

    def storage(self, native: Any) -> object:
        with unmoded():
            return id(native if native._base is None else native._base)

    def kept(self, native: Any, is_weight: bool) -> Any:
        with unmoded():
            steady = is_weight and (native.requires_grad or native.numel() > MAX_STATE)
            return native.detach() if steady else copy(native)

    def like(self, values: Array, native: Any) -> Any:
        with unmoded():
            new = borrow(Tensor.of(values))
            if isinstance(native, (tuple, list)) and native and is_plain(native[0]):
                return _on_device(new, native[0].device)
            if not isinstance(native, torch.Tensor):
                return new
            if new.is_floating_point() != native.is_floating_point():
                return _on_device(new, native.device)
            dtype = self._dtype_for(native)
            if new.shape == native.shape:  # with its strides, which a later `view` relies on
                return torch.empty_like(native, dtype=dtype).copy_(new)
            return new.to(native.device, dtype)

    def _dtype_for(self, native: Any) -> Any:
        """A 16-bit model that runs in float64 must not round a trial's values on the way in."""
        if self.upcast_from in HALF and dtype_name(native.dtype) == self.upcast_from:
            return torch.float64 if holds_float64(native.device) else torch.float32
        return native.dtype

    def running(self) -> ContextManager[None]:
        return running(self.upcast_from)

    def parts(self, op: Op, call: Callable[[], Any]) -> list[InnerCall]:
        if op.name not in _FUSED:
            return []
        kernels = _NotingKernels()
        with _plain_attention(), kernels:
            call()
        return kernels.parts

    def finer_parts(self, op: Op, call: Callable[[], Any]) -> list[InnerCall]:
        if op.name in _FUSED and _scores_of(op) > MAX_SCORES:
            return []
        if op.name not in LAYERS:
            return self.parts(op, call)
        kernels = _NotingSteps()
        with _plain_recurrence(), kernels:
            call()
        return kernels.parts


class _NotingCalls(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, recorder: TorchOpRecorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = _name(func)
        arguments = self._recorder.arguments(args, kwargs)
        target = args[0] if args and is_plain(args[0]) else None
        version_before = None if target is None else version(target)
        result = func(*args, **kwargs)

        wrote_in_place = target is not None and version(target) != version_before
        # A dropout hands its argument back, but would not with other settings.
        did_nothing = result is target and "dropout" not in name
        if wrote_in_place:
            again, made = functools.partial(_on_a_copy, func), target
        elif did_nothing or kwargs.get("out") is not None:
            return result
        else:
            again, made = func, result
        rerun = guarded(name, again, args) if name in TRUSTING else again
        self._recorder.note(name, rerun, arguments, made, signature_of(name))
        if wrote_in_place:
            self._recorder.note_write(target)
        return result


class _NotingKernels(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.parts: list[InnerCall] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.__name__.partition(".")[0].strip("_")
        given = _tensors_in((args, kwargs))
        self.parts += [InnerCall(name, given, tensor) for tensor in _tensors_in(result)]
        return result


class _NotingSteps(_NotingKernels):
    """Inside a recurrent kernel, whose steps write over their own results."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        start = len(self.parts)
        if func is torch.ops.aten.addmm.default:
            # Other frameworks have one bias for torch's two, so only the products are in common.
            bias, *factors = args
            product = self.__torch_dispatch__(torch.ops.aten.mm.default, types, factors)
            return self.__torch_dispatch__(torch.ops.aten.add.Tensor, types, (product, bias))
        result = super().__torch_dispatch__(func, types, args, kwargs)
        self.parts[start:] = [
            part._replace(values=part.result.clone()) for part in self.parts[start:]
        ]
        return result


@contextmanager
def _plain_recurrence() -> Iterator[None]:
    """Without the libraries that run all the steps as one kernel."""
    with ExitStack() as stack:
        for library in (torch.backends.mkldnn, torch.backends.cudnn):
            stack.callback(setattr, library, "enabled", library.enabled)
            library.enabled = False
        yield


def _scores_of(attention: Op) -> int:
    """Roughly: a row for each query, against the longest axis that may count the keys."""
    queries, keys = (op.shape or (1,) for op in attention.inputs[:2])
    return math.prod(queries[:-1]) * max(keys[:-1], default=1)


def _tensors_in(tree: Any) -> list[Any]:
    return list(filter(is_plain, leaves(tree).values()))


def _on_device(tensor: Any, device: Any) -> Any:
    return fitted(tensor, device).to(device)


def _plain_attention() -> ContextManager[None]:
    """Before torch 2.3 there is no asking for it, and an attention stays one step."""
    kernels = getattr(torch.nn, "attention", None)
    return kernels.sdpa_kernel(kernels.SDPBackend.MATH) if kernels else nullcontext()


def _on_a_copy(func: Callable[..., Any], target: Any, *args: Any, **kwargs: Any) -> Any:
    target = copy(target)
    func(target, *args, **kwargs)
    return target


def _name(func: Any) -> str:
    name = getattr(func, "__name__", "")
    if name == "__get__":  # a property, such as `.T`
        name = getattr(func.__self__, "__name__", name)
    name = name.strip("_")
    return _SYNONYMS.get(name, name)
