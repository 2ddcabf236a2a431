"""The inputs that `probe` tried, as a recording keeps them, and the verdict on those alone.

They are kept whole, and not made again, so that a later release may choose other inputs.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import astuple, replace
from typing import Any, NamedTuple

from ... import backends
from ...core.trees import leaves, map_leaves
from ...inputs.variations import Variation
from ...phrases import count
from ...results import Tried
from ...sides.inputs import Inputs
from ...sides.side import Side
from ..compare import Criteria
from .attempts import NAME, ProbeAttempt, ProbeAttempts
from .kept_runs import SHARE_OF_SAMPLES, KeptRun, judge_kept_run, kept_run, sample_for

# The other inputs are together about this many times as large as the first, if that is an image.
TIMES_THE_FIRST_INPUT = 24
# Of the budget: for inputs and samples together, and the least for the samples.
LARGEST_SHARE, LEAST_SHARE_OF_SAMPLES = 1 / 2, 1 / 16


class KeptProbe(NamedTuple):
    """Stored data. One that was refused, or did not fit, has no inputs and no run."""

    tried: tuple[Any, ...]  # the fields of a `Tried`
    tokens: int
    inputs: Any = None  # the positional arguments, and the keywords
    run: KeptRun | None = None


def room_for_probes(budget: int, first: Inputs) -> int:
    """In bytes."""
    inputs = TIMES_THE_FIRST_INPUT * sum(tensor.data.nbytes for tensor in first.tensors())
    return int(min(budget * SHARE_OF_SAMPLES + inputs, budget * LARGEST_SHARE))


def kept_probes(attempts: ProbeAttempts, variations: Sequence[Variation]) -> list[KeptProbe]:
    reference, candidate = attempts.unlimited
    budget = reference.archive.budget
    room = room_for_probes(budget, reference.inputs)
    judged = [variation for variation in variations if attempts[variation].was_judged]
    fitting, size = _that_fit(attempts, judged, room - budget * LEAST_SHARE_OF_SAMPLES)
    if len(fitting) < len(judged):
        left_out = count(len(judged) - len(fitting), "input")
        reference.archive.note(
            f"the recording leaves out {left_out} that were probed, to stay within "
            f"{budget / 1e6:g} MB; use a smaller first input, or raise parity_record_mb"
        )
    elements = sample_for(min(room - size, budget * SHARE_OF_SAMPLES), len(fitting) or 1)
    like = reference.run().output
    probes = []
    for variation in variations:
        attempt = attempts[variation]
        probe = KeptProbe(astuple(attempt.tried), attempt.tokens)
        if variation in fitting:
            inputs = attempts.inputs(variation)
            criteria = replace(attempts.criteria, mask=attempt.mask)
            sides = reference.given(inputs), candidate.given(inputs)
            run = kept_run(*sides, criteria, like, elements, attempt.outcome == "agrees")
            probe = probe._replace(inputs=_storable(inputs), run=run)
        probes.append(probe)
    return probes


def _that_fit(
    attempts: ProbeAttempts, variations: list[Variation], room: float
) -> tuple[set[Variation], int]:
    """With the bytes of their inputs. A tensor that several of them share is stored once."""
    fitting = set()
    sizes: dict[bytes, int] = {}
    for variation in variations:
        tensors = attempts.inputs(variation).tensors()
        added = {hashlib.sha256(t.data.tobytes()).digest(): t.data.nbytes for t in tensors}
        if sum({**sizes, **added}.values()) <= room:
            fitting.add(variation)
            sizes.update(added)
    return fitting, sum(sizes.values())


def _is_storable(value: Any) -> bool:
    return value is None or isinstance(value, (int, float, str, bytes)) or backends.is_tensor(value)


def _storable(inputs: Inputs) -> Any:
    """An object among the inputs is the same in every variation, so its place is only marked."""
    arguments = inputs.args, inputs.kwargs
    return map_leaves(lambda path, value: value if _is_storable(value) else ..., arguments)


def _restored(stored: Any, first: Inputs) -> Inputs:
    objects = leaves((first.args, first.kwargs))
    args, kwargs = map_leaves(lambda path, value: objects[path] if value is ... else value, stored)
    return Inputs(tuple(args), kwargs)


def replayed_probes(
    reference: Side, candidate: Side, criteria: Criteria, stored: Sequence[Any]
) -> Iterator[tuple[ProbeAttempt, Inputs | None]]:
    """Each attempt anew, with its inputs. One that was judged but not kept has no check."""
    like = reference.run().output
    for probe in (KeptProbe(*fields) for fields in stored):
        tried = Tried(*probe.tried)
        if probe.run is None:
            yield ProbeAttempt(tried), None
            continue
        inputs = _restored(probe.inputs, reference.inputs)
        sides = reference.given(inputs), candidate.given(inputs)
        check = judge_kept_run(NAME, *sides, criteria, probe.run, like)
        tried = replace(tried, outcome="agrees" if check.ok else "differs", why="")
        masks = {path: mask.data for path, mask in KeptRun(*probe.run).masks.items()}
        yield ProbeAttempt(tried, check, masks.get("", masks), tokens=probe.tokens), inputs
