"""A file that llama.cpp has loaded, and a context in which it runs."""

from __future__ import annotations

import ctypes
import os
import re
import sys
import tempfile
import weakref
from collections import deque
from pathlib import Path
from typing import Any, Callable, Mapping

import llama_cpp as llama
import numpy as np

from ...core.tensors import Array
from ...errors import UsageError
from .ggml import F32, GgmlNode

# Is given each node before it is computed and, if it returned true, again afterwards.
Observer = Callable[[GgmlNode, bool], bool]
RELEASE = f"llama-cpp-python {llama.__version__}"
_log: deque[str] = deque(maxlen=40)


@llama.llama_log_callback  # type: ignore[untyped-decorator]
def _note(level: int, text: bytes, _: Any) -> None:
    """The worker's output is shown if it dies, so the reason must be there, and little else."""
    line = text.decode(errors="replace")
    _log.append(line)
    if re.search(r"error|fail", line):
        sys.stderr.write(line)


llama.llama_log_set(_note, None)
llama.llama_backend_init()


def complaint() -> str:
    """The first line of llama.cpp's log that names a problem, or else its last."""
    lines = [line.strip() for line in "".join(_log).splitlines()]
    if not lines:
        return ""
    problems = (line for line in lines if re.search(r"error|fail|invalid|only supports", line))
    return re.sub(r"^(\w+: )?(error loading model[^:]*: )*", "", next(problems, lines[-1]))


def threads() -> int:
    stated = os.environ.get("OMP_NUM_THREADS", "")
    return int(stated) if stated.isdigit() else max((os.cpu_count() or 1) // 2, 1)


class Loaded:
    """An `exact` one lies in this process's memory, in the layout of its file."""

    def __init__(self, path: Path, overrides: Mapping[str, Any], exact: bool) -> None:
        how = llama.llama_model_default_params()
        how.kv_overrides = self._overrides = _table(overrides)
        if exact:
            how.n_gpu_layers, how.use_extra_bufts = 0, False
        _log.clear()
        self.exact, self.model = exact, llama.llama_model_load_from_file(os.fsencode(path), how)
        if not self.model:
            raise UsageError(
                f"{RELEASE} cannot load {path} ({complaint()}); if the file is sound, it needs a "
                "newer release"
            )
        weakref.finalize(self, llama.llama_model_free, self.model)
        self.vocabulary = llama.llama_model_get_vocab(self.model)

    @classmethod
    def dequantised(cls, path: Path, overrides: Mapping[str, Any]) -> Loaded:
        """With other weights than float32, llama.cpp would round the activations as well."""
        how = llama.llama_model_quantize_default_params()
        how.ftype, how.allow_requantize, how.nthread = llama.LLAMA_FTYPE_ALL_F32, True, threads()
        with tempfile.TemporaryDirectory() as folder:  # the copy stays mapped once it is deleted
            copy = Path(folder, "float32.gguf")
            _log.clear()
            if llama.llama_model_quantize(os.fsencode(path), os.fsencode(copy), ctypes.byref(how)):
                raise UsageError(
                    f"llama.cpp cannot write {path} in float32 ({complaint()}); that needs 4 "
                    f"bytes for each parameter in TMPDIR, which is {tempfile.gettempdir()}"
                )
            return cls(copy, overrides, exact=True)


def _table(overrides: Mapping[str, Any]) -> Any:
    kinds = {int: "INT val_i64", float: "FLOAT val_f64", bool: "BOOL val_bool", str: "STR val_str"}
    table = (llama.llama_model_kv_override * (len(overrides) + 1))()  # it ends in an empty key
    for entry, (key, value) in zip(table, overrides.items()):
        if type(value) not in kinds:
            raise UsageError(f"{key}={value!r} cannot be set; give a number, a flag or a string")
        tag, field = kinds[type(value)].split()
        entry.key, entry.tag = key.encode(), getattr(llama, f"LLAMA_KV_OVERRIDE_TYPE_{tag}")
        setattr(entry.value, field, value.encode() if isinstance(value, str) else value)
    return table


class Context:
    """Room for `rows` sequences of `length` tokens, each batch of which is one graph."""

    def __init__(
        self, loaded: Loaded, rows: int, length: int, embeds: bool, observer: Observer | None = None
    ) -> None:
        self.loaded, self.length, self.seen, self._embeds = loaded, length, 0, embeds
        self._raised: list[BaseException] = []
        how = llama.llama_context_default_params()
        how.n_ctx = how.n_batch = how.n_ubatch = rows * length
        how.n_seq_max, how.kv_unified = rows, True
        how.n_threads = how.n_threads_batch = threads()
        if embeds:
            how.embeddings, how.pooling_type = True, llama.LLAMA_POOLING_TYPE_NONE
        if loaded.exact:
            how.type_k = how.type_v = F32
            how.flash_attn = how.flash_attn_type = 0  # a release has one of the two
            how.offload_kqv = how.op_offload = False
        if observer:
            how.cb_eval = self._callback = _guarded(observer, self._raised)
        _log.clear()
        self._context = llama.llama_init_from_model(loaded.model, how)
        if not self._context:
            raise RuntimeError(f"llama.cpp has no context for {rows} x {length}: {complaint()}")
        weakref.finalize(self, _free, self._context, loaded)

    def run(self, tokens: Array) -> Array:
        """The result at each of these tokens, which follow those that it has seen."""
        rows, length = tokens.shape
        batch = llama.llama_batch_init(tokens.size, 0, 1)
        try:
            batch.n_tokens = tokens.size
            for at, token in enumerate(tokens.flat):
                row, position = divmod(at, length)
                batch.token[at], batch.pos[at] = token, self.seen + position
                batch.n_seq_id[at], batch.seq_id[at][0] = 1, row
                batch.logits[at] = True
            _log.clear()
            failed = llama.llama_decode(self._context, batch)
        finally:
            llama.llama_batch_free(batch)
        if self._raised:
            raise self._raised.pop()
        if failed:
            raise RuntimeError(f"llama.cpp did not decode the tokens: {complaint()}")
        self.seen += length
        if self._embeds:
            result = llama.llama_get_embeddings(self._context)
            width = llama.llama_model_n_embd(self.loaded.model)
        else:
            result = llama.llama_get_logits(self._context)
            width = llama.llama_vocab_n_tokens(self.loaded.vocabulary)
        return np.array(np.ctypeslib.as_array(result, (rows, length, width)))


def _free(context: int, loaded: Loaded) -> None:
    """The model is an argument so that it outlives its context."""
    llama.llama_free(context)


def _guarded(observer: Observer, raised: list[BaseException]) -> Any:
    """No exception passes through C, so the graph runs on unseen, and it is raised afterwards."""

    def callback(address: int, before: bool, _: Any) -> bool:
        try:
            wanted = not raised and observer(GgmlNode.at(address), before)
        except BaseException as error:
            raised.append(error)
            wanted = False
        return wanted or not before  # false for a computed node would skip the rest

    return llama.ggml_backend_sched_eval_callback(callback)
