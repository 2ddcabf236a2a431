"""A file that llama.cpp has loaded, and a context in which it runs."""

from __future__ import annotations

import os
import re
import sys
import weakref
from collections import deque
from pathlib import Path
from typing import Any, Callable, Mapping, NamedTuple

import llama_cpp as llama
import numpy as np

from ...core.tensors import Array
from ...errors import UsageError
from .ggml import F32, GgmlNode
from .pooling import POOLINGS, StatesKeeper

# Is given each node before it is computed and, if it returned true, again afterwards.
Observer = Callable[[GgmlNode, bool], bool]
RELEASE = f"llama-cpp-python {llama.__version__}"
# A context has room for no more sequences.
MAX_ROWS = int(llama.llama_max_parallel_sequences())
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


class Readout(NamedTuple):
    """What a context is to give."""

    logits: bool
    states: bool = False  # the last hidden ones
    pooled: bool = False  # those too, by the file's own pooling


class Context:
    """Room for `rows` sequences of `length` tokens, each batch of which is one graph."""

    def __init__(
        self,
        loaded: Loaded,
        rows: int,
        length: int,
        readout: Readout,
        observer: Observer | None = None,
    ) -> None:
        self.loaded, self.length, self.seen, self._readout = loaded, length, 0, readout
        self._raised: list[BaseException] = []
        self._keeper = StatesKeeper(observer)
        how = llama.llama_context_default_params()
        how.n_ctx = how.n_batch = how.n_ubatch = rows * length
        how.n_seq_max, how.kv_unified = rows, True
        how.n_threads = how.n_threads_batch = threads()
        how.embeddings = readout.states
        if readout.pooled:
            observer = self._keeper
        else:
            how.pooling_type = llama.LLAMA_POOLING_TYPE_NONE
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

    @property
    def pooling(self) -> str:
        number = llama.llama_pooling_type(self._context)
        return POOLINGS.get(number, str(number))

    def run(self, tokens: Array) -> dict[str, Array]:
        """The results for these tokens, which follow those that it has seen, the main one first."""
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
        return self._results(rows, length)

    def _results(self, rows: int, length: int) -> dict[str, Array]:
        results = {}
        width = llama.llama_model_n_embd(self.loaded.model)
        if self._readout.logits:
            tokens = llama.llama_vocab_n_tokens(self.loaded.vocabulary)
            results["logits"] = _copied(llama.llama_get_logits(self._context), rows, length, tokens)
        if self._readout.pooled:
            if self._keeper.states is None:
                raise RuntimeError("llama.cpp's graph does not name its last hidden states")
            results["last_hidden_state"] = self._keeper.states.reshape(rows, length, -1)
            pooled = (llama.llama_get_embeddings_seq(self._context, row) for row in range(rows))
            results["sentence_embedding"] = np.stack([_copied(each, width) for each in pooled])
        elif self._readout.states:
            states = llama.llama_get_embeddings(self._context)
            results["last_hidden_state"] = _copied(states, rows, length, width)
        return results


def _copied(pointer: Any, *shape: int) -> Array:
    return np.array(np.ctypeslib.as_array(pointer, shape))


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
