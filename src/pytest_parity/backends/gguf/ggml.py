"""What llama-cpp-python leaves out of ggml: a node of a graph, and the quantisers."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_bool, c_char, c_char_p, c_int, c_int64, c_size_t, c_void_p
from functools import lru_cache
from typing import Any

import llama_cpp
import numpy as np

from ...core.tensors import Array
from ...errors import UsageError

F32 = 0


@lru_cache(maxsize=None)
def function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.CFUNCTYPE(result, *arguments)((name, llama_cpp.llama_cpp._lib))


class GgmlNode(ctypes.Structure):
    """The start of `ggml_tensor`. ggml has no function that gives a node's sources."""

    @classmethod
    def at(cls, address: int) -> GgmlNode:
        named_at = function("ggml_get_name", c_void_p, c_void_p)(address)
        if named_at != address + cls._name.offset:
            raise UsageError(
                f"llama-cpp-python {llama_cpp.__version__} lays out its tensors in a way that is "
                "not known here; upgrade pytest-parity, or install llama-cpp-python 0.3.38"
            )
        return cls.from_address(address)

    @property
    def address(self) -> int:
        return ctypes.addressof(self)

    @property
    def name(self) -> str:
        return str(self._name.decode(errors="replace"))

    @property
    def raw_name(self) -> bytes:
        return bytes(self._name)

    @property
    def operation(self) -> str:
        return str(function("ggml_op_desc", c_char_p, c_void_p)(self.address).decode())

    @property
    def sources(self) -> list[GgmlNode]:
        return [source.contents for source in self._sources if source]

    def array(self) -> Array:
        """The memory of a float32 node on the CPU, with its last axis first as in numpy."""
        size = function("ggml_nbytes", c_size_t, c_void_p)(self.address)
        memory = (c_char * size).from_address(self.data)
        return np.ndarray(self.ne[::-1], np.float32, memory, strides=self.nb[::-1])

    def fetched(self) -> Array:
        """A copy of a contiguous float32 node, on whichever device it lies."""
        values = np.empty(self.ne[::-1], np.float32)
        get = function("ggml_backend_tensor_get", None, c_void_p, c_void_p, c_size_t, c_size_t)
        get(self.address, values.ctypes.data, 0, values.nbytes)
        return values


GgmlNode._fields_ = [
    ("type", c_int),
    ("buffer", c_void_p),
    ("ne", c_int64 * 4),
    ("nb", c_size_t * 4),
    ("op", c_int),
    ("parameters", ctypes.c_float * 16),
    ("flags", ctypes.c_int32),
    ("_sources", POINTER(GgmlNode) * 10),
    ("view_of", c_void_p),
    ("view_offset", c_size_t),
    ("data", c_void_p),
    ("_name", c_char * 64),
]


class _Traits(ctypes.Structure):
    """The start of `ggml_type_traits`."""

    _fields_ = (
        ("name", c_char_p),
        ("block", c_int64),
        ("interleaved", c_int64),
        ("bytes", c_size_t),
        ("is_quantised", c_bool),
        ("to_float", ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int64)),
    )


def traits_of(kind: int) -> Any:
    return function("ggml_get_type_traits", POINTER(_Traits), c_int)(kind).contents


def is_narrow(kind: int) -> bool:
    """Whether this type holds floats in fewer bits than float32."""
    return kind != F32 and bool(traits_of(kind).to_float)


def quantised(rows: Array, kind: int) -> Array:
    """The rows as llama.cpp's quantiser stores them, where no input tells it what matters."""
    values = np.array(rows, np.float32, order="C")
    stored, importance = np.empty_like(values), np.ones(values.shape[1], np.float32)
    needs_importance = function("ggml_quantize_requires_imatrix", c_bool, c_int)(kind)
    arguments = c_int, c_void_p, c_void_p, c_int64, c_int64, c_int64, c_void_p
    function("ggml_quantize_chunk", c_size_t, *arguments)(
        kind,
        values.ctypes.data,
        stored.ctypes.data,
        0,
        *values.shape,
        importance.ctypes.data if needs_importance else None,
    )
    traits_of(kind).to_float(stored.ctypes.data, values.ctypes.data, values.size)
    return values
