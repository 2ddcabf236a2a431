"""What a check returns: plain frozen data."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Callable, Literal

from .verdict.causes import Cause
from .verdict.gaps import OF_COVERAGE, Gap
from .verdict.policy import Verdict, decide


@dataclass(frozen=True)
class Allowed:
    """The limit that a row was held to, and where it came from."""

    source: str  # "given", "measured", "derived" or "exact"
    # For a measured limit: what the largest difference would be if the error just reached it.
    atol: float = 0.0
    rtol: float = 0.0
    basis: str = ""  # how a measured or derived limit was arrived at


@dataclass(frozen=True)
class Element:
    """One position at which the two sides differ."""

    index: tuple[int, ...]
    reference: float | int | str
    candidate: float | int | str


@dataclass(frozen=True)
class Heat:
    """Where in a tensor the error lies: its last axis runs across, and all the others down."""

    shape: tuple[int, ...]
    peak: float  # the size of level 9
    least: float  # of level 1
    cells: tuple[str, ...]  # a character for each block: its level from 0 to 9, on a log scale


@dataclass(frozen=True)
class Row:
    """The comparison of one tensor or other value."""

    path: str
    ok: bool
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    cand_shape: tuple[int, ...] | None = None
    cand_dtype: str | None = None
    # Counts of elements: those compared, those hidden by a mask, and those over the limit.
    compared: int = 0
    masked: int = 0
    over: int = 0
    max: float | None = None
    mean: float | None = None
    cosine: float | None = None  # 1 minus the similarity
    kl: float | None = None
    metric: str = "max"
    allowed: Allowed | None = None
    used: float | None = None  # the share of its limit that the error took: over 1 fails
    passing_atol: float | None = None
    worst: tuple[Element, ...] = ()
    cause: Cause | None = None  # set where the failure is plain without any hypothesis
    detail: str = ""
    cell: str = ""  # in a DataFrame: the column, and the row that differs most
    heat: Heat | None = None
    _random_side: str | None = field(default=None, repr=False, compare=False)
    # It is within its limit in 16 bits or TF32, and only a rerun in float64 shows the difference.
    _fails_only_in_float64: bool = field(default=False, repr=False, compare=False)


@dataclass(frozen=True)
class Line:
    """A line of one side's source. In an ONNX graph it is a node, numbered from 1."""

    side: str  # "reference" or "candidate"
    file: str
    number: int
    text: str
    concerned: bool = False  # the finding's cause, if that is confirmed, is about this line


@dataclass(frozen=True)
class Finding:
    """One fault: its place on each side, and its cause."""

    reference: str | None
    candidate: str | None
    cause: Cause = "unknown"
    confirmed: bool = False
    message: str = ""
    error: float | None = None  # relative, on identical inputs
    noise: float | None = None  # the same measure of rounding alone
    source: str | None = None  # the candidate's "file:line"
    call: int | None = None  # the first bad call, from 0, of a layer that runs several times
    details: tuple[str, ...] = ()
    heat: Heat | None = None
    inputs_agree: bool = False  # the place was shown to be given the reference's own inputs
    lines: tuple[Line, ...] = ()  # where the two sides' values first part
    setting: tuple[str, Any] | None = None  # the field of the candidate's config that repairs it
    fix: str = ""  # what to change, where no one field of the config says it
    accept: str = ""  # the name by which `accept=` lets it pass, if it can
    # The sides that raised an exception.
    _raised: tuple[str, ...] = field(default=(), repr=False, compare=False)


@dataclass(frozen=True)
class Place:
    """A tensor inside the candidate that was judged against one inside the reference."""

    reference: str
    candidate: str
    edge: str  # "in" or "out"
    shape: tuple[int, ...]
    error: float
    noise: float
    verdict: str  # "ok", "fault", "rounding", "equivalent" or "inherited"


@dataclass(frozen=True)
class Coverage:
    """How much of the candidate was judged from inside."""

    parameters: int
    total_parameters: int
    calls: int
    total_calls: int
    missed: str = ""  # the parts whose parameters were not judged, and why
    # The candidate's layers that did not run, and those that did not reach the outputs.
    _never_ran: frozenset[str] = field(default=frozenset(), repr=False, compare=False)
    _muted: frozenset[str] = field(default=frozenset(), repr=False, compare=False)
    _by_value: bool = field(default=False, repr=False, compare=False)  # some had no counterpart
    # For each side, the layers that were called.
    _called: tuple[frozenset[str], ...] = field(default=(), repr=False, compare=False)


@dataclass(frozen=True)
class Step:
    """One step of decoding. Step 0 is the prefill."""

    index: int
    ok: bool
    reference: tuple[int, ...]  # the likeliest token of each row
    candidate: tuple[int, ...]
    top1: float  # the share of rows in which those are the same
    tie: bool = False  # the likeliest tokens differ, but the logits agree
    kl: float | None = None  # of the worst row
    max: float | None = None


@dataclass(frozen=True)
class Setup:
    """What one side runs with, and the other does not."""

    side: str  # "reference" or "candidate"
    options: tuple[tuple[str, str], ...] = ()  # each a name, and its value as text
    versions: tuple[str, ...] = ()  # as "torch 2.8.0"


TriedOutcome = Literal["agrees", "differs", "refused", "out of memory", "too large"]


@dataclass(frozen=True)
class Tried:
    """One input that `probe` made."""

    input: str
    outcome: TriedOutcome  # "refused" is by the reference
    why: str = ""
    length: int | None = None  # if only a length was changed: the new one, counted in `unit`
    unit: str = ""


@dataclass(frozen=True)
class Check:
    """The result of one call on `Parity`. It is true if its verdict is "same"."""

    name: str
    kind: str
    rows: tuple[Row, ...] = ()
    findings: tuple[Finding, ...] = ()
    notes: tuple[str, ...] = ()  # what was left uncompared, and other things worth knowing
    places: tuple[Place, ...] = ()
    coverage: Coverage | None = None
    steps: tuple[Step, ...] = ()
    location: tuple[str, int] | None = None  # the file and line that asked for the check
    ref: Any = field(default=None, repr=False, compare=False)
    cand: Any = field(default=None, repr=False, compare=False)
    gaps: tuple[Gap, ...] = ()  # what was not judged, and could hide a difference
    # Why a pass says less than usual: a gap that did not stop it, or a coarse limit.
    caveats: tuple[str, ...] = ()
    tried: tuple[Tried, ...] = ()
    trigger: str = ""  # what about an input shows the fault that `probe` found
    keep: str = ""  # how a test can keep that input
    inputs: Any = field(default=None, repr=False, compare=False)  # that input, for `inputs=`
    mask: Any = field(default=None, repr=False, compare=False)  # and for `mask=`
    # For a quantised port: what its weights were shown to be, and what the rounding costs.
    quantisation: tuple[str, ...] = ()
    setups: tuple[Setup, ...] = ()  # only if it differs
    # Only for an HTML report: the two sides, the inputs and what was not judged, each with a label.
    evidence: tuple[tuple[str, str], ...] = ()
    # All that it left unjudged, harmless or not. `gaps`, `caveats` and `notes` are made from it.
    _unjudged: tuple[Gap, ...] = field(default=(), repr=False, compare=False)
    # In words, what its input is, where that is not the first one of `parity check`.
    _occasion: str = field(default="", repr=False, compare=False)
    # The longest sequence of tokens that `probe` tried.
    _longest: int = field(default=0, repr=False, compare=False)
    # Writes the report of a list of checks. `Parity` sets it, since imports point down.
    _render: Callable[..., str] | None = field(default=None, repr=False, compare=False)

    @property
    def _missed_inside(self) -> str:
        """What a search missed inside the candidate, unless a gap says that."""
        has_a_gap_for_it = any(gap.kind in OF_COVERAGE for gap in self._unjudged)
        if has_a_gap_for_it or self.coverage is None:
            return ""
        return self.coverage.missed

    @property
    def differs(self) -> bool:
        if not self.rows:  # a check that compared nothing does not pass
            return True
        return bool(self.findings) or not all(row.ok for row in self.rows)

    @property
    def verdict(self) -> Verdict:
        return decide(self.differs, self.gaps)

    @property
    def ok(self) -> bool:
        return self.verdict == "same"

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        if self._render:
            return self._render([self])
        messages = [finding.message for finding in self.findings]
        return "\n".join([repr(self), *messages, *self.notes, *self.caveats])

    def __repr__(self) -> str:
        """One line, since pytest prints it for a failed `assert check`."""
        gist = str(self).partition("\n")[0] if self._render else self.verdict
        return f"<Check {self.name!r}: {gist.replace('parity: ', '', 1)}>"
