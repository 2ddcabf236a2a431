"""The one place that decides between SAME, DIFFERENT and UNSURE."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Iterable, Literal

from ..errors import UsageError, suggest
from .gaps import Gap, State
from .kinds import GapKind

Verdict = Literal["same", "different", "unsure"]
EXIT_CODES: dict[Verdict, int] = {"same": 0, "different": 1, "unsure": 2}

# The runs agreed, to fewer digits or in fewer places than usual. No user could close these.
WEAKER = frozenset(
    {
        GapKind.HALF_PRECISION,
        GapKind.NOT_UPCAST,
        GapKind.NOT_RERUN,
        GapKind.UNMEASURED,
        GapKind.UNMEASURED_INSIDE,
        GapKind.SMALL_SLICES,
        GapKind.NOTHING_INSIDE,
        GapKind.PARTLY_INSIDE,
        GapKind.UNLIKE_INSIDE,
        GapKind.REWRITTEN,
        GapKind.OUTPUT_ORDER,
        GapKind.IGNORED,
        GapKind.BUDGET,
        GapKind.REFUSED,
        GapKind.LIBRARY_TOKENIZER,
    }
)
# These are only noted.
HARMLESS = frozenset(
    {
        GapKind.NARROW_INPUT,
        GapKind.NO_MASK,
        GapKind.WINDOW,
        GapKind.UNCHOSEN,
        GapKind.ONLY_RUN,
        GapKind.NEITHER_LOADS,
        GapKind.SAME_CODE,
        GapKind.SPARE,
        GapKind.JUDGED_BY_RUNS,
        GapKind.UNUSED_WEIGHTS,
        GapKind.HARMLESS_SETTING,
        GapKind.NO_SUCH_THING,
        GapKind.IDLE_IGNORE,
        GapKind.IDLE_ACCEPT,
    }
)
# The names of the differences that may be accepted start with one of these.
_KNOWN_DIFFERENCES = ("setting", "tokenizer")


def may_hide_a_difference(gap: Gap) -> bool:
    return gap.kind not in WEAKER and gap.kind not in HARMLESS


@dataclass(frozen=True)
class Claim:
    """What a pass would mean. By default, only that the sides agree on the user's inputs."""

    sameness: bool = False  # that two things are the same, so that a gap is no pass
    accepted: tuple[str, ...] = ()

    @classmethod
    def of_sameness(cls, accept: str | Iterable[str] | None) -> Claim:
        """Refuses a name that no gap or difference could have."""
        if accept is None or isinstance(accept, str):
            accept = [] if accept is None else [accept]
        if not isinstance(accept, Iterable):
            raise UsageError(f"accept={accept!r} names no gap; give a name or a list of them")
        names = tuple(dict.fromkeys(map(str, accept)))
        kinds = [kind.value for kind in GapKind if may_hide_a_difference(Gap(kind))]
        kinds.remove(GapKind.DIFFERENCE.value)
        kinds = list(dict.fromkeys([*kinds, *_KNOWN_DIFFERENCES]))
        for name in names:
            kind = name.partition(":")[0]
            if kind not in kinds:
                raise UsageError(
                    f"there is no gap {name!r} to accept; copy the name that the report prints "
                    f"({suggest(kind, kinds)})"
                )
        return cls(sameness=True, accepted=names)

    def weighed(self, gaps: Iterable[Gap], refuted: bool = False) -> tuple[Gap, ...]:
        """Each gap once, in its state. Once a difference has `refuted` the claim, none is open."""
        return tuple(replace(gap, state=self._state(gap, refuted)) for gap in dict.fromkeys(gaps))

    def idle(self, gaps: Iterable[Gap]) -> tuple[Gap, ...]:
        """A note for each accepted name that is none of these gaps', as once one is closed."""
        used = {gap.name for gap in gaps}
        unused = (name for name in self.accepted if name not in used)
        return tuple(Gap(GapKind.IDLE_ACCEPT, facts=(name,)) for name in unused)

    def _state(self, gap: Gap, refuted: bool) -> State:
        if not (self.sameness and may_hide_a_difference(gap)):
            return "caveat"
        if gap.name in self.accepted:
            return "accepted"
        return "caveat" if refuted else "open"


def decide(differs: bool, gaps: Iterable[Gap]) -> Verdict:
    """The gaps are those that a claim has weighed."""
    if differs:
        return "different"
    return "unsure" if any(gap.state == "open" for gap in gaps) else "same"


def overall(verdicts: Iterable[Verdict]) -> Verdict:
    """Of several checks. With none, nothing is known."""
    given = set(verdicts)
    if "different" in given:
        return "different"
    return "same" if given == {"same"} else "unsure"
