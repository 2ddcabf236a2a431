"""A GGUF file as something to call: exactly, or as llama.cpp runs it by default."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any

import llama_cpp as llama
import numpy as np

from ... import backends
from ...core.taps import Hook
from ...core.tensors import Array
from ...errors import UsageError
from ...formats.gguf_header import Header
from .float32_copy import loaded_in_float32
from .lockstep import in_lockstep
from .pooling import OF_EMBEDDINGS, POOLINGS
from .runtime import MAX_ROWS, Context, Loaded, Observer, Readout
from .steps import GgufStep, Planner
from .tables import TABLED, Untabled
from .watching import Watching

# Fewer tokens may take a graph of their own, as a step of decoding does.
SAMPLE = np.zeros((1, 3), int)
# The cache of `step` has room for this many more tokens than it was first given.
ROOM = 256


class GgufModel:
    """Takes token ids, and returns the logits at each, or an encoder's last hidden states."""

    def __init__(
        self, file: Header, overrides: dict[str, Any], context: int | None, exact_gelu: bool = False
    ) -> None:
        self.file, self.context, self.exact_gelu = file, context, exact_gelu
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
        self._cached: tuple[list[Context], Array] | None = None

    def __repr__(self) -> str:
        return f"<{self.file.path.name}: {self.file.architecture} on llama.cpp>"

    @cached_property
    def exact(self) -> Loaded:
        return loaded_in_float32(self.file, self.overrides)

    @cached_property
    def pooling(self) -> str:
        """As llama.cpp takes it, which reads that key only in some architectures."""
        key = f"{self.file.architecture}.pooling_type"
        number = self.overrides.get(key, self.file.metadata.get(key, 0))
        stated = POOLINGS.get(number, str(number))
        if stated not in OF_EMBEDDINGS:
            return stated
        pooled = Readout(logits=False, states=True, pooled=True)
        return Context(self.stored, *SAMPLE.shape, pooled).pooling

    @cached_property
    def readout(self) -> Readout:
        """A decoder that pools serves as a model of embeddings too."""
        pools = self.pooling in OF_EMBEDDINGS
        return Readout(logits=not self.embeds, states=self.embeds or pools, pooled=pools)

    def plan(self, shape: tuple[int, ...] = SAMPLE.shape) -> Planner:
        if shape not in self._plans:
            planner = Planner(self.file.tensors)
            Context(self.exact, shape[0], shape[1], self.readout, planner).run(np.zeros(shape, int))
            self._plans[shape] = planner
        return self._plans[shape]

    def __call__(self, input_ids: Any) -> Array:
        return next(iter(self.outputs(input_ids).values()))

    def outputs(self, input_ids: Any) -> dict[str, Array]:
        """By name, the main one first. A file that pools also gives `sentence_embedding`."""
        tokens = self._checked(input_ids)
        rows = np.atleast_2d(tokens)
        batches = _batches(rows)
        if self.hook is None:
            return _joined([self._run(batch) for batch in batches], tokens)
        known = {step.path for step in self.plan().steps}
        steps = [step for step in self.plan(batches[0].shape).steps if step.path in known]
        watching = Watching(self.hook, steps, rows, self._order_of)
        watching.watcher.passing("", "in", [tokens])
        if len(batches) == 1:
            outputs = _joined([self._run(rows, watching)], tokens)
        else:
            outputs = _joined(in_lockstep(self._run, batches, watching), tokens)
        main = next(iter(outputs))
        return {**outputs, main: watching.watcher.passing("", "out", outputs[main])}

    def _run(self, rows: Array, observer: Observer | None = None) -> dict[str, Array]:
        return self._context(len(rows), rows.shape[1], self.readout, observer).run(rows)

    def step(self, input_ids: Any) -> Array:
        """The next token's logits. Tokens that begin as the last call's did come from its cache."""
        tokens = self._checked(input_ids)
        rows = np.atleast_2d(tokens)
        if self.deployed or self.embeds:  # neither has a cache to leave to an exact run
            return self(tokens)[..., -1, :]
        batches, length = _batches(rows), rows.shape[1] + ROOM
        contexts = self._continued(rows)
        if contexts is None:
            contexts = [self._context(len(each), length, Readout(logits=True)) for each in batches]
        self._cached = None  # in case the run fails halfway
        logits = [
            context.run(batch[:, context.seen :])["logits"][:, -1]
            for context, batch in zip(contexts, batches)
        ]
        self._cached = contexts, rows.copy()
        return np.concatenate(logits).reshape(*tokens.shape[:-1], -1)

    def _continued(self, rows: Array) -> list[Context] | None:
        """The last step's contexts, if these rows go on from their own and they have room."""
        if self._cached is None:
            return None
        contexts, before = self._cached
        seen = before.shape[1]
        if not seen < rows.shape[1] <= contexts[0].length:
            return None
        return contexts if np.array_equal(rows[:, :seen], before) else None

    def _context(
        self, rows: int, length: int, readout: Readout, observer: Observer | None = None
    ) -> Context:
        if self.deployed:
            return Context(self.stored, rows, length, readout)
        if not self.plan().operations.isdisjoint(TABLED):
            observer = Untabled(observer, self.exact_gelu)
        return Context(self.exact, rows, length, readout, observer)

    def _order_of(self, step: GgufStep) -> Array | None:
        return self.file.row_order(step.weights[0]) if step.weights else None

    def require_positions(self, length: int) -> None:
        """A table of positions has an end, past which llama.cpp would abort."""
        table = self.file.tensors.get("position_embd.weight")
        if table is not None and length > table.shape[0]:
            raise IndexError(
                f"{length:,} tokens are more than the file's {table.shape[0]:,} positions; "
                "give fewer"
            )

    def _checked(self, input_ids: Any) -> Array:
        tokens = backends.export(input_ids).values()
        if tokens.dtype.kind not in "iu" or tokens.ndim not in (1, 2) or not tokens.size:
            raise TypeError(
                f"a GGUF model takes token ids, of shape (tokens,) or (rows, tokens), not "
                f"{tokens.dtype} {tokens.shape}"
            )
        if tokens.min() < 0 or tokens.max() >= self.tokens:
            raise IndexError(f"a token's id lies outside the file's {self.tokens:,} tokens")
        self.require_positions(tokens.shape[-1])
        if self.context and tokens.shape[-1] > self.context:
            raise UsageError(
                f"a prompt of {tokens.shape[-1]:,} tokens is longer than the context of "
                f"{self.context:,}; give fewer, or raise the option n_ctx"
            )
        return tokens


def _batches(rows: Array) -> list[Array]:
    """Of about one size, so that llama.cpp builds the same graph for each."""
    return np.array_split(rows, math.ceil(len(rows) / MAX_ROWS))


def _joined(batches: list[dict[str, Array]], tokens: Array) -> dict[str, Array]:
    """With no axis of rows, if the tokens have none."""
    outputs = {}
    for name, first in batches[0].items():
        rows = first if len(batches) == 1 else np.concatenate([batch[name] for batch in batches])
        outputs[name] = rows if tokens.ndim == 2 else rows[0]
    return outputs
