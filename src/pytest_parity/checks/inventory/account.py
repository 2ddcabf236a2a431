"""The whole inventory of a pair whose runs are done."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from ...phrases import listed
from ...results import Check
from ...sides.recordings.scopes import Unavailable, off_the_record
from ...verdict.gaps import Gap
from ...verdict.kinds import GapKind
from ..examining.examination import Examination
from .ends import lone_inputs, lone_outputs, untried_inputs
from .files import unread_files
from .ignored import leave_out_the_ignored
from .processors import compare_processors
from .rehearsal import rehearse_inventory
from .runs import unpassed_lengths, untaken_ways, vouched
from .settings import acting_differences, setting_gaps, settings_check
from .special_tokens import compare_special_tokens
from .stage_files import pooled_prompts
from .tally import Tally
from .tokenizers import compare_tokenizers
from .weights import weights_in_use

# A search says these of its one input. The inventory knows what all the runs have reached.
_OF_ONE_INPUT = (
    GapKind.PARTLY_RUN,
    GapKind.SETTING,
    GapKind.UNREACHED_VALUES,
    GapKind.NO_MASK,
    GapKind.WINDOW,
    GapKind.UNCHOSEN,
)

InventoryPart = Callable[[Examination, Tally], None]


def _weights(examination: Examination, tally: Tally) -> None:
    check, gaps = weights_in_use(examination)
    tally.gaps += gaps
    if check is not None:
        tally.checks.append(check)
        tally.has_rewritten_weights = bool(check._unjudged)


def _ends(examination: Examination, tally: Tally) -> None:
    pair = examination.pair
    tally.gaps += [*lone_inputs(pair), *lone_outputs(pair), *untaken_ways(pair)]
    if not examination.differs:
        tally.gaps += untried_inputs(examination)


def _settings(examination: Examination, tally: Tally) -> None:
    acting = [*acting_differences(examination.pair.models), *pooled_prompts(examination.pair)]
    gaps = list(setting_gaps(examination, acting, tally.has_rewritten_weights))
    tally.acting += acting
    # Beside a fault only the first few gaps are told, and a setting may be its cause.
    tally.gaps = [*gaps, *tally.gaps] if examination.differs else [*tally.gaps, *gaps]
    if not examination.differs:
        disputed = {gap.subject.rpartition(".")[2] for gap in gaps}
        tally.gaps += [gap for gap in unpassed_lengths(examination) if gap.subject not in disputed]


def _preprocessing(examination: Examination, tally: Tally) -> None:
    compare_tokenizers(examination.pair.models, tally)
    compare_processors(examination.pair.models, tally)


def _files(examination: Examination, tally: Tally) -> None:
    tally.gaps += unread_files(examination.pair.models, tally.compared)


# In order, as a part may use what an earlier one has found. The names are for a gap.
OF_THE_MODEL: dict[str, InventoryPart] = {
    "the weights": _weights,
    "what it takes and gives": _ends,
    "the settings": _settings,
}
OF_ALL_THAT_SHIPS: dict[str, InventoryPart] = {
    **OF_THE_MODEL,
    "the tokenizer or processor": _preprocessing,
    "the special tokens": compare_special_tokens,
    "the files beside it": _files,
    "what is ignored": leave_out_the_ignored,
}


def take_stock(examination: Examination, parts: Mapping[str, InventoryPart]) -> Tally:
    tally = Tally()
    with off_the_record():
        for name, part in parts.items():
            try:
                part(examination, tally)
            except Unavailable:
                tally.unrecorded.append(name)
    return tally


def with_inventory(examination: Examination) -> list[Check]:
    """The search first, with every gap of the pair. Then the other runs, and what lies beside."""
    tally = take_stock(examination, OF_ALL_THAT_SHIPS)
    examination.archive.rehearse(lambda: rehearse_inventory(examination.pair))
    later = [_with_gaps(check, _of_all_inputs(check), examination) for check in examination.later]
    settings = [settings_check(tally.acting)] if tally.acting else []
    return [search_with_gaps(examination, tally), *later, *tally.checks, *settings]


def search_with_gaps(examination: Examination, tally: Tally) -> Check:
    """With the inventory's in the place of what it says of its one input."""
    gaps = list(tally.gaps)
    if unrecorded := [*examination.unrecorded, *tally.unrecorded]:
        gaps.append(Gap(GapKind.RECORDING, facts=(listed(unrecorded, len(unrecorded)),)))
    # Where the inventory could not be taken, what the search says of its input still holds.
    own = examination.search._unjudged if tally.unrecorded else _of_all_inputs(examination.search)
    if examination.was_probed:  # the probe has the last word on these
        own = tuple(gap for gap in own if gap.kind not in (GapKind.NARROW_INPUT, GapKind.BLANK))
    return _with_gaps(examination.search, [*gaps, *own], examination)


def _of_all_inputs(check: Check) -> tuple[Gap, ...]:
    return tuple(gap for gap in check._unjudged if gap.kind not in _OF_ONE_INPUT)


def _with_gaps(check: Check, gaps: Iterable[Gap], examination: Examination) -> Check:
    return replace(check, _unjudged=tuple(vouched(gaps, examination)))
