"""A GGUF file as something to call: exactly, or as llama.cpp runs it by default."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import llama_cpp as llama
import numpy as np

from ... import backends
from ...core.taps import Hook
from ...core.tensors import Array
from ...errors import UsageError
from ...formats.gguf_header import Header
from .runtime import Context, Loaded, Observer
from .steps import GgufStep, Planner
from .tables import TABLED, Untabled
from .watching import Watching

# Fewer tokens may take a graph of their own, as a step of decoding does.
SAMPLE = np.zeros((1, 3), int)
# The cache of `step` has room for this many more tokens than it was first given.
ROOM = 256


class GgufModel:
    """Takes token ids, and returns the logits at each, or an encoder's last hidden states."""

    def __init__(self, file: Header, overrides: dict[str, Any], context: int | None) -> None:
        self.file, self.context = file, context
        self.overrides = dict(overrides)
        stated = file.settings
        for key, value in overrides.items():
            # llama.cpp refuses a whole number for a setting that is a float.
            if type(stated.get(key)) is float and type(value) is int:
                self.overrides[key] = float(value)
        self.stored = Loaded(file.path, self.overrides, exact=False)
        if llama.llama_model_has_encoder(self.stored.model):
            raise UsageError(
                f"{file.path} is a {file.architecture}, with an encoder that is run apart, which "
                "is not supported; dump its tensors, and give them as trace:DIR"
            )
        self.embeds = file.setting("attention.causal") is False
        self.tokens = int(llama.llama_vocab_n_tokens(self.stored.vocabulary))
        self.hook: Hook | None = None
        self.deployed = False
        self.written: dict[str, Array] = {}  # the memory of the weights that were replaced
        self._plans: dict[tuple[int, ...], Planner] = {}
        self._cached: tuple[Context, Array] | None = None

    def __repr__(self) -> str:
        return f"<{self.file.path.name}: {self.file.architecture} on llama.cpp>"

    @cached_property
    def exact(self) -> Loaded:
        if all(tensor.kind == "F32" for tensor in self.file.tensors.values()):
            return Loaded(self.file.path, self.overrides, exact=True)
        return Loaded.dequantised(self.file.path, self.overrides)

    def plan(self, shape: tuple[int, ...] = SAMPLE.shape) -> Planner:
        if shape not in self._plans:
            planner = Planner(self.file.tensors)
            Context(self.exact, shape[0], shape[1], self.embeds, planner).run(np.zeros(shape, int))
            self._plans[shape] = planner
        return self._plans[shape]

    def __call__(self, input_ids: Any) -> Array:
        tokens = self._checked(input_ids)
        rows = np.atleast_2d(tokens)
        if self.hook is None:
            result = self._context(*rows.shape).run(rows)
            return result.reshape(*tokens.shape, -1)
        known = {step.path for step in self.plan().steps}
        steps = [step for step in self.plan(rows.shape).steps if step.path in known]
        watching = Watching(self.hook, steps, rows, self._order_of)
        watching.watcher.passing("", "in", [tokens])
        result = self._context(len(rows), rows.shape[1], watching).run(rows)
        passed: Array = watching.watcher.passing("", "out", result.reshape(*tokens.shape, -1))
        return passed

    def step(self, input_ids: Any) -> Array:
        """The next token's logits. Tokens that begin as the last call's did come from its cache."""
        tokens = self._checked(input_ids)
        rows = np.atleast_2d(tokens)
        if self.deployed:  # which must not leave its cache to an exact run
            return self(tokens)[..., -1, :]
        context = self._continued(rows) or self._context(len(rows), rows.shape[1] + ROOM)
        self._cached = None  # in case the run fails halfway
        logits = context.run(rows[:, context.seen :])[:, -1]
        self._cached = context, rows.copy()
        return logits.reshape(*tokens.shape[:-1], -1)

    def _continued(self, rows: Array) -> Context | None:
        """The last step's context, if these rows go on from its own and it has room for them."""
        if self._cached is None:
            return None
        context, before = self._cached
        if not context.seen < rows.shape[1] <= context.length:
            return None
        return context if np.array_equal(rows[:, : context.seen], before) else None

    def _context(self, rows: int, length: int, observer: Observer | None = None) -> Context:
        if self.deployed:
            return Context(self.stored, rows, length, self.embeds)
        if not self.plan().operations.isdisjoint(TABLED):
            observer = Untabled(observer)
        return Context(self.exact, rows, length, self.embeds, observer)

    def _order_of(self, step: GgufStep) -> Array | None:
        return self.file.row_order(step.weights[0]) if step.weights else None

    def _checked(self, input_ids: Any) -> Array:
        tokens = backends.export(input_ids).values()
        if tokens.dtype.kind not in "iu" or tokens.ndim not in (1, 2) or not tokens.size:
            raise TypeError(
                f"a GGUF model takes token ids, of shape (tokens,) or (rows, tokens), not "
                f"{tokens.dtype} {tokens.shape}"
            )
        if tokens.min() < 0 or tokens.max() >= self.tokens:
            raise IndexError(f"a token's id lies outside the file's {self.tokens:,} tokens")
        # A table of positions has an end, past which llama.cpp would abort.
        table = self.file.tensors.get("position_embd.weight")
        if table is not None and tokens.shape[-1] > table.shape[0]:
            raise IndexError(
                f"{tokens.shape[-1]:,} tokens are more than the file's {table.shape[0]:,} "
                "positions; give fewer"
            )
        if self.context and tokens.shape[-1] > self.context:
            raise UsageError(
                f"a prompt of {tokens.shape[-1]:,} tokens is longer than the context of "
                f"{self.context:,}; give fewer, or raise the option n_ctx"
            )
        return tokens
