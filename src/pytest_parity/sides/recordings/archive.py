"""What a recording keeps for a check, under labels that the check chooses.

A check is written once, for any reference. It keeps what it would need if the reference were gone,
and turns to that where the reference raises `Unavailable`.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

from .scopes import RecordingError, Unavailable

T = TypeVar("T")


class Archive:
    """This one is a live model's, and keeps nothing. The recorder and the replayer have their own.

    Labels and what is kept are stored data: a later release must read them as they were written.
    """

    # Bytes for all that one check keeps.
    budget = 0
    is_writing = False
    # It has only the calls that were made, and one search, as 111d13f recorded `check`.
    is_transcript = False

    def pinned(self) -> Archive:
        """For use across the reference's runs. Otherwise a label holds only until the next run."""
        return self

    def keep(self, label: Any, make: Callable[[], Any]) -> None:
        """Store what `make` gives, which is plain data and tensors. Only a recorder calls it."""

    def kept(self, label: Any) -> Any:
        raise Unavailable(f"there is no recording of {label}")

    def recall(self, label: Any, ask: Callable[[], T], redact: Callable[[T], T] | None = None) -> T:
        """What `ask` gives, or once gave. `redact` takes out what belongs to this machine."""
        return ask()

    def asking(self) -> AbstractContextManager[None]:
        """For calls that change nothing in the reference, which a replay may make in any order."""
        return nullcontext()

    def rehearse(self, action: Callable[[], object]) -> None:
        """Do, only for a recorder, what another port would need and this one does not."""

    def reserving(self, size: int) -> Archive:
        """For a check that keeps more than a search: so many bytes are to be left for the rest."""
        return self

    def room_for_a_search(self) -> int:
        """In bytes, for its inner tensors."""
        return 0

    def used(self) -> int:
        """The bytes of the tensors that were recorded since this archive was opened."""
        return 0

    def note(self, text: str) -> None:
        """Tell the user something about the recording."""

    def stale(self, why: str) -> RecordingError:
        """The error for a change of the user's, which fails the test even if that catches it."""
        return RecordingError(why)


NO_ARCHIVE = Archive()
