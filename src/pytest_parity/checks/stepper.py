"""A step function that may keep a cache, and the reruns from which its noise is measured.

The user's own function is called once for each step, in order. A rerun goes through all the steps
again, on a fork that was taken before the first.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from .. import backends
from ..core.relative_error import relative_error
from ..core.tensors import Tensor, coarsest, is_inexact, roundoff
from ..core.thresholds import PERTURBED_FACTOR
from ..errors import UsageError
from ..limits.reruns import Outputs, Reruns
from ..sides.forks import fork
from ..sides.inputs import Inputs
from ..sides.recordings.scopes import extra
from ..sides.runs import STATEFUL, Run, RunError, RunSpec
from ..sides.side import Side


def by_step(logits: Sequence[Tensor]) -> Outputs:
    return {f"step {index}": each for index, each in enumerate(logits)}


class Stepper:
    """`rows` is the prompt's shape without its last axis."""

    def __init__(self, label: str, function: Callable[..., Any], rows: tuple[int, ...]) -> None:
        self.side = Side.of(label, function, Inputs())
        self.rows = rows
        self.fed: list[Inputs] = []
        self.logits: list[Tensor] = []
        self.notes: list[str] = []
        self._pristine = fork(function)

    def step(self, tokens: Inputs) -> Tensor:
        self.logits.append(
            self._checked(self._with(self.side.function, tokens).run(STATEFUL).output)
        )
        self.fed.append(tokens)
        return self.logits[-1]

    def at_once(self, step: int) -> Tensor | None:
        """A step's logits when its tokens are the first that the function sees."""
        try:
            with extra(("at once", step)):
                return self._checked(
                    self._with(fork(self._pristine), self.fed[step]).run(STATEFUL).output
                )
        except (RunError, UsageError):
            return None

    def reruns(self) -> Reruns:
        def replay(*fed: Any) -> list[Tensor]:
            function = fork(self._pristine)
            return [self._checked(function(tokens)) for tokens in fed]

        return _Replays(self, self._with(replay, Inputs(tuple(each.args[0] for each in self.fed))))

    @cached_property
    def can_restart(self) -> bool:
        """A cache that lives inside a model is not forked, and may not clear for a new prompt."""
        if any(layer.training for model in self.side.models for layer in model.layers()):
            return True  # the reruns will show whether that makes it random
        first, again = self.logits[0], self.at_once(0)
        limit = PERTURBED_FACTOR * roundoff(coarsest(first.dtype, self.side.precision))
        if (
            again is not None
            and again.shape == first.shape
            and relative_error(first, again).whole <= limit
        ):
            return True
        self.notes.append(
            f"the {self.side.label}'s noise was not measured, as it gives other logits for the "
            "prompt a second time; if it keeps a cache, clear that when the prompt comes again"
        )
        return False

    def _with(self, function: Callable[..., Any], inputs: Inputs) -> Side:
        return Side.of(self.side.label, function, inputs, models=self.side.models)

    def _checked(self, output: Any) -> Tensor:
        label = self.side.label
        listed = isinstance(output, list) and not any(map(backends.is_tensor, output))
        logits = backends.export(output) if listed or backends.is_tensor(output) else None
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
