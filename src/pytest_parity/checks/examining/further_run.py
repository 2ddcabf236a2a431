"""The two sides on one more input, judged alike whether the reference is live or recorded."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ...results import Check
from ...sides.recordings.scopes import Unavailable, off_the_record
from ...sides.side import Side, leaving_no_trace
from ..compare import Criteria
from ..probing.kept_runs import judge_kept_run, kept_run, usual_sample
from .examination import Examination


@dataclass(frozen=True)
class FurtherRun:
    examination: Examination
    label: Any  # under which a recording keeps it, so it never changes
    sides: tuple[Side, Side]
    criteria: Criteria

    def judged(self, name: str, live: Callable[[], Check]) -> Check | None:
        """What `live` gives, or else the verdict on the outputs that a recording has kept.

        None if the reference refuses the input, which then says nothing of the port.
        """
        self.keep()
        with off_the_record():
            try:
                with leaving_no_trace(*self.sides):
                    check = live()
            except Unavailable:
                return self._on_kept_outputs(name)
        is_refused = any("reference" in finding._raised for finding in check.findings)
        return None if is_refused else check

    def keep(self) -> None:
        """For a step that this port can do without, and another may need."""
        archive = self.examination.archive
        elements = usual_sample(archive.budget)
        archive.keep(
            self.label,
            lambda: kept_run(*self.sides, self.criteria, self._first_output(), elements),
        )

    def _on_kept_outputs(self, name: str) -> Check | None:
        kept = self.examination.archive.kept(self.label)
        if kept is None:
            return None
        return judge_kept_run(name, *self.sides, self.criteria, kept, self._first_output())

    def _first_output(self) -> Any:
        return self.examination.pair.sides[0].run().output
