"""A gap is something that a check did not judge, as data."""

from __future__ import annotations

import re
from dataclasses import asdict, dataclass
from typing import Any, Literal, Mapping

from .kinds import GapKind

# "open" keeps a check from passing, and "caveat" is a gap in something that it does not claim.
State = Literal["open", "accepted", "caveat"]


_OTHER = {
    "reference": "candidate",
    "candidate": "reference",
    "source": "target",
    "target": "source",
}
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
        return self._filled(self.kind.sentence)

    @property
    def remedy(self) -> str:
        return self._filled(self.kind.remedy)

    def _filled(self, template: str) -> str:
        other = _OTHER.get(self.side, "other side")
        # Or else it is a checkpoint's letter.
        the_side = f"the {self.side}" if self.side in _OTHER else self.side
        names = {"subject": self.subject, "side": self.side, "the_side": the_side, "other": other}
        return template.format(*self.facts, **names)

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
