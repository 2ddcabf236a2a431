"""The files that ship beside a model's weights: what each is for, and whether two are alike."""

from __future__ import annotations

import filecmp
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ..core.settings import differences, flattened, lone_fields
from ..phrases import listed
from ..seals import is_as_written
from ..verdict.gaps import Gap
from ..verdict.kinds import GapKind
from .json_values import read_json
from .limits import HEADER_BYTES, Damaged

Purpose = Literal["paper", "config", "generation", "tokenizer", "processor", "code", "other"]
# One side's file by its path within the folder, or None if it has none.
Fetch = Callable[[str], Path | None]

_PURPOSES: tuple[tuple[Purpose, str], ...] = (
    ("config", r"(scheduler_)?config\.json|model_index\.json"),
    ("generation", r"generation_config\.json"),
    ("processor", r"(video_)?(pre)?processor_config\.json"),
    (
        "tokenizer",
        r"tokenizer(_config)?\.json|special_tokens_map\.json|added_tokens\.json|.*vocab.*"
        r"|merges\.txt|normalizer\.json|tekken\.json|chat_template.*|.*\.(spm|tiktoken|jinja)"
        r"|.*(tokenizer|spiece|sentencepiece|spm|bpe).*\.(model|codes).*",
    ),
    ("code", r".*\.py"),
    # For people, or left by training. No library reads these to run a model.
    (
        "paper",
        r".*\.(md|rst|pdf|html|ipynb|pyc|sh|log|png|jpe?g|gif|webp|svg|wav|flac|mp3|mp4|ogg)"
        r"|(licen[sc]e|notice|readme|citation|use_policy|requirements).*|.*results?\.(json|txt|csv)"
        r"|events\.out\.tfevents\..*|trainer_state\.json|.*\.index(\.\w+)?\.json",
    ),
)
_PAPER_FOLDERS = re.compile(r"(^|/)(checkpoint-\d+|runs|logs|wandb|eval|assets|docs)/")
# A port may keep these in other files than its reference does, so each counts as one thing.
_WHOLES: tuple[Purpose, ...] = ("tokenizer", "processor")
# In a model's config these are labels. Beside it they choose the code that is run.
_CLASSES = ("tokenizer_class", "processor_class")


def purpose_of(path: str) -> Purpose:
    if _PAPER_FOLDERS.search(path):
        return "paper"
    name = posixpath.basename(path).lower()
    return next((purpose for purpose, names in _PURPOSES if re.fullmatch(names, name)), "other")


class FileComparison(NamedTuple):
    state: Literal["absent", "only the first", "only the second", "alike", "unlike"]
    fields: tuple[str, ...] = ()  # in which two JSON files differ


def compare_files(first: Path | None, second: Path | None) -> FileComparison:
    if first and second:
        if are_alike(first, second):
            return FileComparison("alike")
        return FileComparison("unlike", tuple(_fields_that_differ(first, second) or ()))
    # A report of ours that was written into the folder is no part of the model.
    if first and not is_as_written(first):
        return FileComparison("only the first")
    if second and not is_as_written(second):
        return FileComparison("only the second")
    return FileComparison("absent")


def file_gaps(
    paths: Iterable[str], compare: Callable[[str], FileComparison], sides: tuple[str, str]
) -> Iterator[Gap]:
    """For each of these files that only one side has, or that is not alike on both."""
    for subject, members in _by_subject(paths).items():
        files = {path: compare(path) for path in members}
        if unlike := [path for path in members if files[path].state == "unlike"]:
            fields = files[unlike[0]].fields
            where = f" ({listed(list(fields), 3)})" if fields else ""
            yield Gap(GapKind.FILE, subject, facts=(listed(unlike), where))
            continue
        for side, state in zip(sides, ("only the first", "only the second")):
            if lone := [path for path in members if files[path].state == state]:
                yield Gap(GapKind.LONE_FILE, subject, side, (listed(lone),))


def _by_subject(paths: Iterable[str]) -> dict[str, list[str]]:
    """A file is a subject of its own, unless it is part of a tokenizer or a processor."""
    subjects: dict[str, list[str]] = {}
    for path in sorted(set(paths)):
        purpose = purpose_of(path)
        whole = posixpath.join(posixpath.dirname(path), purpose)
        subjects.setdefault(whole if purpose in _WHOLES else path, []).append(path)
    return subjects


def are_alike(first: Path, second: Path) -> bool:
    """But for their layout, their line ends, and labels such as a version."""
    if filecmp.cmp(first, second, shallow=False):
        return True
    if _fields_that_differ(first, second) == []:
        return True
    is_text = first.suffix in (".txt", ".jinja", ".py", ".yaml", ".yml")
    return is_text and first.read_bytes().splitlines() == second.read_bytes().splitlines()


def _fields_that_differ(first: Path, second: Path) -> list[str] | None:
    """None unless both are JSON."""
    first_content, second_content = _json_in(first), _json_in(second)
    if first_content is None or second_content is None:
        return None
    if first_content == second_content:
        return []
    ref, cand = flattened(_as_table(first_content)), flattened(_as_table(second_content))
    if "config" in first.stem:
        return _settings_that_differ(ref, cand)
    # A table's keys are the user's words, and any of them may look like a label's name.
    return [name for name in {**ref, **cand} if ref.get(name) != cand.get(name)]


def _settings_that_differ(ref: dict[str, Any], cand: dict[str, Any]) -> list[str]:
    classes = [name for name in _CLASSES if _class_in(ref, name) != _class_in(cand, name)]
    fields = (*differences(ref, cand), *lone_fields(ref, cand))
    return [*classes, *(field.name for field in fields)]


def _as_table(content: Any) -> dict[str, Any]:
    if isinstance(content, list) and content:
        return {str(number): item for number, item in enumerate(content)}
    return content if isinstance(content, dict) else {"its value": content}


def _class_in(config: dict[str, Any], field: str) -> str:
    """transformers 4 had two classes for each tokenizer."""
    return re.sub("Fast$", "", str(config.get(field)))


def _json_in(file: Path) -> Any:
    if file.suffix != ".json" or file.stat().st_size > HEADER_BYTES:
        return None
    try:
        return read_json(file.read_bytes())
    except Damaged:
        return None
