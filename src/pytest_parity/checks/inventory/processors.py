"""The processors of two models: what each makes of the same pictures, speech and chats."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from ...backends.conventions import Slot
from ...core.settings import SettingDifference
from ...inputs.fields import FLOATS
from ...inputs.prompts import media_of
from ...inputs.shipped import ShippedModel
from ...results import Check, Finding, Row
from ...verdict.gaps import accept_name
from ..compare import Criteria, judge
from ..examining.pair import Models
from .preprocessing import differing_settings, on_one_side
from .processor_runs import NAME, Changes, Comparison, ProcessorRun, runs_of
from .tally import Tally


def compare_processors(models: Models, tally: Tally) -> None:
    for slot in _raw_inputs(models[0]):
        if models[0].archive.is_transcript:
            _as_a_transcript_has_them(models, slot, tally)
        else:
            _processors(models, slot, tally)


def rehearse_processors(reference: ShippedModel) -> None:
    """What a recording is asked about a port whose processor differs."""
    for slot in _raw_inputs(reference):
        if reference.preprocessor_settings(slot):
            _ = reference.processor_program
            for run in runs_of(reference, slot, with_chats=True):
                run.keep(reference)


def _raw_inputs(model: ShippedModel) -> list[Slot]:
    """The first that a processor may make of speech, and of a picture, given or not."""
    slots = [slot for slot in model.interface.slots if slot.role in FLOATS]
    if "image" in media_of(model):  # under a name that gives no role, as flat patches have
        slots.append(Slot("", "image"))
    return list({slot.role == "image": slot for slot in reversed(slots)}.values())


def _as_a_transcript_has_them(models: Models, slot: Slot, tally: Tally) -> None:
    """It holds what its processor made of the first input, and no settings."""
    ref, cand = (model.preprocess(slot) for model in models)
    if ref and cand:
        tally.checks.append(judge(NAME, NAME, ref, cand, Criteria()))
    else:
        on_one_side(models, NAME, (bool(ref), bool(cand)), tally)


def _processors(models: Models, slot: Slot, tally: Tally) -> None:
    ref, cand = (model.preprocessor_settings(slot) for model in models)
    if not (ref and cand):
        on_one_side(models, NAME, (bool(ref), bool(cand)), tally)
        return
    differences = []
    for holder in sorted(ref.keys() & cand.keys()):
        differences += differing_settings(holder, ref[holder], cand[holder])
    # Each side is told that the speech is at its own rate, so no run can show this one.
    tally.acting += [setting for setting in differences if setting.name.endswith(".sampling_rate")]
    trial = _Trial(models, [setting for setting in differences if setting not in tally.acting])
    for run in _runs_to_make(models, slot, bool(differences), tally):
        if not trial.agrees_on(run):
            break
    check = trial.check()
    if check is not None:  # or else both refused every input, and their files are compared
        tally.checks.append(check)
        if ref.keys() == cand.keys():
            tally.compared.add(NAME)
    if trial.failure is None:
        tally.gaps += [setting.as_gap() for setting in trial.unexplained]


def _runs_to_make(
    models: Models, slot: Slot, settings_differ: bool, tally: Tally
) -> list[ProcessorRun]:
    reference, candidate = models
    # Another tokenizer would show in every chat again, where no setting of a processor explains it.
    tokenizers_differ = any(check.kind == "tokenizers" and check.differs for check in tally.checks)
    runs = runs_of(reference, slot, with_chats=not tokenizers_differ and bool(candidate.prompter))
    if settings_differ or reference.processor_program != candidate.processor_program:
        return runs
    return runs[:1]  # the same code, set up alike, treats the others alike too


@dataclass
class _Trial:
    """Runs both processors, and tries the reference's settings in the candidate's where they part.

    A setting that was shown to be at fault stays mended, so that the later runs can find another.
    """

    models: Models
    unexplained: list[SettingDifference]
    shown: list[tuple[SettingDifference, str]] = field(default_factory=list)  # with where it shows
    passes: list[Check] = field(default_factory=list)
    failure: Check | None = None  # one that no setting explains

    def agrees_on(self, run: ProcessorRun) -> bool:
        comparison = run.comparison(*self.models)
        check = comparison.verdict(self._mended([]))
        if check is None:  # both refuse this input
            return True
        if not check.differs:
            self.passes.append(check)
            return True
        culprits = self._fewest_that_mend(comparison)
        if not culprits:
            if comparison.reference_refuses:  # a port may take more than its reference
                return True
            self.failure = replace(check, notes=(*check.notes, *self._notes_on(run)))
            return False
        self.shown += [(setting, _effect(run, check)) for setting in culprits]
        self.unexplained = [setting for setting in self.unexplained if setting not in culprits]
        return True

    def _mended(self, also: list[SettingDifference]) -> Changes:
        settings = [*(setting for setting, _ in self.shown), *also]
        return {setting.name: setting.ref for setting in settings}

    def _fewest_that_mend(self, comparison: Comparison) -> list[SettingDifference]:
        """Starting from all that differ, each is left out if the two still agree without it."""
        needed = list(self.unexplained)
        if not needed or not _agree(comparison.verdict(self._mended(needed))):
            return []
        for setting in self.unexplained:
            others = [other for other in needed if other != setting]
            if others and _agree(comparison.verdict(self._mended(others))):
                needed = others
        return needed

    def _notes_on(self, run: ProcessorRun) -> Iterator[str]:
        yield f"the input was {run.name}"
        for setting in self.unexplained:
            yield setting.in_words

    def _note_on_code(self) -> Iterator[str]:
        """Another class has other defaults, and two releases of Pillow may resize otherwise."""
        ref, cand = (model.processor_program for model in self.models)
        if ref != cand:
            yield f"the reference has {ref}; the candidate has {cand}"

    def check(self) -> Check | None:
        rows, findings = [], []
        for setting, effect in self.shown:
            name = setting.name
            message = f"{setting.in_words}. {effect}, and the reference's value mends that"
            accept = accept_name("setting", name)
            rows.append(Row(name, False, cause="setting", detail=message))
            findings.append(Finding(name, name, "setting", True, message, accept=accept))
        if not rows and self.failure is None:
            return next(iter(self.passes), None)
        rest = Check(NAME, NAME) if self.failure is None else self.failure
        return replace(
            rest,
            rows=(*rows, *rest.rows),
            findings=(*findings, *rest.findings),
            notes=(*rest.notes, *self._note_on_code()),
        )


def _agree(check: Check | None) -> bool:
    return check is None or not check.differs


def _effect(run: ProcessorRun, check: Check) -> str:
    row = next(row for row in check.rows if not row.ok)
    if row.cause == "error":
        return f"Only one of them takes {run.name}"
    size = f" by up to {row.max:.2g}" if row.max else ""
    return f"On {run.name}, {row.path} differs{size}"
