"""What the user has told `check` to leave out: outputs, weights and files."""

from __future__ import annotations

from dataclasses import replace

from ...core.names import named_by
from ...phrases import listed
from ...results import Check
from ...verdict.gaps import Gap
from ...verdict.kinds import GapKind
from ..examining.examination import Examination
from ..weights import rows_with_findings
from .tally import Tally

# The subject of each of these is the name of an output, of a part with weights or of a file.
_OF_A_NAMED_ITEM = (
    *(GapKind.OUTPUT, GapKind.OPAQUE_OUTPUT),
    *(GapKind.UNLOADED, GapKind.UNREACHED, GapKind.LONE_WEIGHT, GapKind.OTHER_VALUES),
    *(GapKind.TABLE, GapKind.EXPERTS, GapKind.UNREAD, GapKind.FILE, GapKind.LONE_FILE),
)


def without_ignored_weights(check: Check, ignore: tuple[str, ...]) -> Check:
    """A glob may have either side's name for a weight."""
    kept = []
    for row, finding in rows_with_findings(check):
        names = [row.path, finding.reference or row.path] if finding else [row.path]
        if not any(named_by(name, ignore) for name in names):
            kept.append((row, finding))
    findings = tuple(finding for _, finding in kept if finding)
    return replace(check, rows=tuple(row for row, _ in kept), findings=findings)


def leave_out_the_ignored(examination: Examination, tally: Tally) -> None:
    """A pass says what it was told to leave out, and a glob that names nothing is noted."""
    ignore = examination.request.criteria.ignore
    if not ignore:
        return
    of_items = [gap for gap in tally.gaps if gap.kind in _OF_A_NAMED_ITEM]
    ignored = [gap for gap in of_items if named_by(gap.subject, ignore)]
    tally.gaps[:] = [gap for gap in tally.gaps if gap not in ignored]

    names = [*(gap.subject for gap in ignored), *_outputs_and_weights(examination)]
    tally.gaps += _notes_on(ignore, names)


def _notes_on(ignore: tuple[str, ...], names: list[str]) -> list[Gap]:
    used = [glob for glob in ignore if any(named_by(name, [glob]) for name in names)]
    idle = [Gap(GapKind.IDLE_IGNORE, facts=(glob,)) for glob in ignore if glob not in used]
    return [Gap(GapKind.IGNORED, facts=(listed(used),)), *idle] if used else idle


def _outputs_and_weights(examination: Examination) -> list[str]:
    pair = examination.pair
    names = [name for unpaired in pair.unpaired_outputs for name in unpaired]
    if len(pair.gives[0]) > 1:  # the only output that the two share is compared all the same
        names += pair.gives[0]
    for side in pair.sides:
        names += [weight.name for layer in side.models[0].layers() for weight in layer.weights]
    return names
