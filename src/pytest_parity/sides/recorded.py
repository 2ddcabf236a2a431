"""Sides whose runs outlive their models."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

from ..backends.runs import RunLog
from .proxy import Proxy, remote_of
from .recordings.archive import NO_ARCHIVE, Archive
from .runs import PLAIN, Run, RunSpec
from .side import Side

# A side's outputs and logs, by the name of the run. An archive can keep one as it is.
RunTable = dict[str, tuple[Any, RunLog]]


def archive_of(model: Any) -> Archive:
    return remote_of(model).channel.archive(model) if isinstance(model, Proxy) else NO_ARCHIVE


def recorded(side: Side, leaving: Callable[[int], int] | None = None) -> Side:
    """With the archive of its recording, if it has one, so that a search outlives it too.

    Given the budget, `leaving` says how many bytes of it a check needs for other things.
    """
    archive = archive_of(side.models[0].native)
    if archive.is_writing and leaving:
        archive = archive.reserving(leaving(archive.budget))
    return side.with_archive(archive)


def is_recorded(side: Side) -> bool:
    """Whether a model of it is being recorded, or is a recording."""
    natives = (model.native for model in side.models)
    return any(isinstance(n, Proxy) and remote_of(n).channel.is_recording for n in natives)


@dataclass(frozen=True, eq=False)
class _TabledSide(Side):
    table: RunTable = field(default_factory=dict)

    def run(self, spec: RunSpec = PLAIN) -> Run:
        name = repr(spec.name) if self.routes is None else f"routed {spec.name!r}"
        if name not in self.table:
            run = super().run(spec)
            self.table[name] = run.output, run.log
        output, log = self.table[name]
        self.arithmetic.learn(log)
        return Run(output, log)


def with_table(side: Side, table: RunTable) -> Side:
    """The side that answers from a table, and adds to it each run that it has to make."""
    values = {each.name: getattr(side, each.name) for each in fields(Side) if each.init}
    return _TabledSide(**values, table=table)
