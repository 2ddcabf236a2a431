"""A gap is something that a check did not judge, as data. `wording.py` has its sentences."""

from __future__ import annotations

import enum
import re
from dataclasses import asdict, dataclass
from typing import Any, Literal, Mapping

# "open" keeps a check from passing, and "caveat" is a gap in something that it does not claim.
State = Literal["open", "accepted", "caveat"]


class GapKind(str, enum.Enum):
    """A new kind keeps a check from passing, unless `policy.py` lists it as a lesser one."""

    # Weights
    UNLOADED = "unloaded"
    HEAD = "head"
    UNREACHED = "unreached"
    LONE_WEIGHT = "lone-weight"
    OTHER_VALUES = "other-values"
    UNCOMPARED = "uncompared"
    ROUNDING = "rounding"
    NO_ROUNDING = "no-rounding"
    PLACEHOLDERS = "placeholders"
    UNREAD = "unread"
    # Inputs and outputs
    INPUT = "input"
    UNTRIED = "untried"
    CACHE = "cache"
    OUTPUT = "output"
    OPAQUE_OUTPUT = "opaque-output"
    BLANK = "blank"
    NOISE = "noise"
    # Settings, files and code
    SETTING = "setting"
    FILE = "file"
    LONE_FILE = "lone-file"
    BROKEN = "broken"
    OPERATORS = "operators"
    BRANCH = "branch"
    # What no run reached
    UNREACHED_VALUES = "unreached-values"
    PARTLY_RUN = "partly-run"
    LENGTH = "length"
    EXPERTS = "experts"
    DECODING = "decoding"
    MEMORY = "memory"
    LAYERS = "layers"
    RECORDING = "recording"
    # A finding that the user has accepted
    DIFFERENCE = "difference"
    # A pass that is weaker than usual
    HALF_PRECISION = "half-precision"
    NOT_UPCAST = "not-upcast"
    NOT_RERUN = "not-rerun"
    UNMEASURED = "unmeasured"
    UNMEASURED_INSIDE = "unmeasured-inside"
    SMALL_SLICES = "small-slices"
    NOTHING_INSIDE = "nothing-inside"
    PARTLY_INSIDE = "partly-inside"
    UNLIKE_INSIDE = "unlike-inside"
    REWRITTEN = "rewritten"
    OUTPUT_ORDER = "output-order"
    BUDGET = "budget"
    REFUSED = "refused"
    LIBRARY_TOKENIZER = "library-tokenizer"
    # What cannot hide a difference, or is for `probe` to try
    NARROW_INPUT = "narrow-input"
    NO_MASK = "no-mask"
    WINDOW = "window"
    UNCHOSEN = "unchosen"
    ONLY_RUN = "only-run"
    NEITHER_LOADS = "neither-loads"
    SAME_CODE = "same-code"
    SPARE = "spare"
    JUDGED_BY_RUNS = "judged-by-runs"
    UNUSED_WEIGHTS = "unused-weights"
    HARMLESS_SETTING = "harmless-setting"
    NO_SUCH_THING = "no-such-thing"
    IDLE_ACCEPT = "idle-accept"

    def __str__(self) -> str:
        return self.value


OF_COVERAGE = (GapKind.PARTLY_RUN, GapKind.PARTLY_INSIDE, GapKind.NOTHING_INSIDE)


@dataclass(frozen=True)
class Gap:
    kind: GapKind
    subject: str = ""  # the weight, input, output, setting or file
    side: str = ""  # where it concerns one of them
    facts: tuple[str, ...] = ()  # the figures and names that its sentence needs
    state: State = "caveat"  # only `policy.py` changes it

    @property
    def name(self) -> str:
        """What `--accept` takes. No shell needs it quoted."""
        if self.kind is GapKind.DIFFERENCE:
            return self.subject
        return accept_name(self.kind.value, self.subject)

    @property
    def message(self) -> str:
        from .wording import message

        return message(self)

    @property
    def remedy(self) -> str:
        from .wording import remedy

        return remedy(self)

    def as_json(self) -> dict[str, Any]:
        """Its data, and the words that are made of it."""
        data = {**asdict(self), "kind": self.kind.value, "facts": list(self.facts)}
        return {**data, "name": self.name, "message": self.message, "remedy": self.remedy}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Gap:
        kind, facts = GapKind(data["kind"]), tuple(data["facts"])
        return cls(kind, data["subject"], data["side"], facts, data["state"])


def accept_name(kind: str, subject: str) -> str:
    plain = re.sub(r"[^\w./+@=-]+", "-", subject).strip("-")
    return f"{kind}:{plain}" if plain else kind
