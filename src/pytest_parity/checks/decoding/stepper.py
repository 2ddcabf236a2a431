"""A step function that may keep a cache, and the reruns from which its noise is measured.

The user's own function is called once for each step, in order. A rerun goes through all the steps
again, on a fork that was taken before the first.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ... import backends
from ...core.relative_error import relative_error
from ...core.tensors import Tensor, coarsest, is_inexact, roundoff
from ...core.thresholds import PERTURBED_FACTOR
from ...errors import UsageError
from ...limits.reruns import Outputs, Reruns
from ...sides.forks import fork
from ...sides.inputs import Inputs
from ...sides.recorded import RunTable, with_table
from ...sides.recordings.scopes import Unavailable, extra
from ...sides.runs import STATEFUL, Run, RunError, RunSpec
from ...sides.side import Side


def by_step(logits: Sequence[Tensor]) -> Outputs:
    return {f"step {index}": each for index, each in enumerate(logits)}


@dataclass
class Decoded:
    """What a step function has given. With it, a stepper goes the same way with no model."""

    logits: list[Tensor] = field(default_factory=list)
    reruns: RunTable = field(default_factory=dict)
    can_restart: bool | None = None  # once that was tried


class Stepper:
    """`rows` is the prompt's shape without its last axis."""

    def __init__(
        self, label: str, function: Callable[..., Any], rows: tuple[int, ...], known: Decoded
    ) -> None:
        self.side = Side.of(label, function, Inputs())
        self.rows = rows
        self.fed: list[Inputs] = []
        self._known = known
        self._pristine = fork(function)

    @property
    def logits(self) -> list[Tensor]:
        return self._known.logits[: len(self.fed)]

    @property
    def notes(self) -> list[str]:
        if self._known.can_restart is not False:
            return []
        return [
            f"the {self.side.label}'s noise was not measured, as it gives other logits for the "
            "prompt a second time; if it keeps a cache, clear that when the prompt comes again"
        ]

    def step(self, tokens: Inputs) -> Tensor:
        if len(self.fed) == len(self._known.logits):
            self._known.logits.append(self._logits_of(self.side.function, tokens))
        self.fed.append(tokens)
        return self.logits[-1]

    def at_once(self, step: int) -> Tensor | None:
        """A step's logits when its tokens are the first that the function sees."""
        try:
            with extra(("at once", step)):
                return self._logits_of(fork(self._pristine), self.fed[step])
        except (RunError, UsageError, Unavailable):
            return None

    def reruns(self) -> Reruns:
        def replay(*fed: Any) -> list[Tensor]:
            function = fork(self._pristine)
            return [self._checked(function(tokens)) for tokens in fed]

        every_step = Inputs(tuple(tokens.args[0] for tokens in self.fed))
        return _Replays(self, with_table(self._with(replay, every_step), self._known.reruns))

    @property
    def can_restart(self) -> bool:
        if self._known.can_restart is None:
            self._known.can_restart = self._repeats_its_prompt()
        return self._known.can_restart

    def _repeats_its_prompt(self) -> bool:
        """A cache that lives inside a model is not forked, and may not clear for a new prompt."""
        if any(layer.training for model in self.side.models for layer in model.layers()):
            return True  # the reruns will show whether that makes it random
        first, again = self.logits[0], self.at_once(0)
        if again is None or again.shape != first.shape:
            return False
        limit = PERTURBED_FACTOR * roundoff(coarsest(first.dtype, self.side.precision))
        return relative_error(first, again).whole <= limit

    def _logits_of(self, function: Callable[..., Any], tokens: Inputs) -> Tensor:
        return self._checked(self._with(function, tokens).run(STATEFUL).output)

    def _with(self, function: Callable[..., Any], inputs: Inputs) -> Side:
        return Side.of(self.side.label, function, inputs, models=self.side.models)

    def _checked(self, output: Any) -> Tensor:
        label = self.side.label
        is_numbers = isinstance(output, list) and not any(map(backends.is_tensor, output))
        logits = backends.export(output) if is_numbers or backends.is_tensor(output) else None
        if logits is None or not is_inexact(logits.dtype):
            kind = f"{logits.dtype} values" if logits else f"a {type(output).__name__}"
            raise UsageError(f"the {label}'s step returned {kind}; return the next token's logits")
        width = logits.shape[-1] if logits.shape else 0
        if width < 2 or logits.size != width * (self.rows[0] if self.rows else 1):
            wanted = f"({self.rows[0]}, vocabulary)" if self.rows else "(vocabulary,)"
            raise UsageError(
                f"the {label}'s step returned shape {logits.shape}, not {wanted}; return the "
                "logits of the last position alone, as in logits[:, -1]"
            )
        return Tensor(logits.data.reshape(*self.rows, width).copy(), logits.dtype)


class _Replays(Reruns):
    def __init__(self, stepper: Stepper, side: Side) -> None:
        super().__init__(side, by_step)
        self._stepper = stepper

    def run(self, spec: RunSpec) -> Run:
        return super().run(spec) if self._stepper.can_restart else Run({})
