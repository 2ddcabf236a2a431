"""Names the fields in which two tokenizers differ, as a user would find them in the files."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...backends.hf_folders import table_in
from ...backends.preprocessors import flat_steps
from ...backends.tokenizers import EVERY_FILE
from ...core.settings import SettingDifference
from ...errors import UsageError
from ...phrases import listed
from ...sides.recordings.scopes import Unavailable
from ..examining.pair import Models

_TABLES = ("vocab", "merges")
# These say where a file came from.
_LABELS = ("version", "name_or_path", "is_local", "local_files_only", "special_tokens_map_file")
_SHOWN = 3


class _Absent:
    def __repr__(self) -> str:
        return "nothing"


_ABSENT = _Absent()


def where_they_differ(models: Models, folder: str, loaded: list[SettingDifference]) -> list[str]:
    """A line for each file, and one for what else differs once they are `loaded`."""
    lines = []
    named: set[str] = set()
    with suppress(Unavailable, UsageError):  # a recording has no files, and one may be no JSON
        for name in EVERY_FILE:
            if fields := _in_a_file(*(model.file(folder + name) for model in models)):
                lines.append(f"{folder}{name} differs in {listed(list(fields.values()), _SHOWN)}")
                named.update(map(_leaf, fields))
    others = [
        str(setting._replace(name=setting.name.partition(".")[2]))
        for setting in loaded
        if _leaf(setting.name) not in named and _leaf(setting.name) != "chat_template"
    ]
    if others:
        lines.append(f"as loaded, they differ in {listed(others, _SHOWN)}")
    return lines


def _in_a_file(ref_file: Path | None, cand_file: Path | None) -> dict[str, str]:
    """Each field in words, by its name. Those that both files state come first."""
    if ref_file is None or cand_file is None or ref_file.suffix != ".json":
        return {}
    ref, cand = (_fields_of(file) for file in (ref_file, cand_file))
    fields = [
        SettingDifference(name, ref.get(name, _ABSENT), cand.get(name, _ABSENT))
        for name in {**ref, **cand}
        if name not in _LABELS and ref.get(name) != cand.get(name)
    ]
    differing = sorted(fields, key=lambda field: _ABSENT in (field.ref, field.cand))
    return {field.name: _in_words(field) for field in differing}


def _fields_of(file: Path) -> dict[str, Any]:
    content = table_in(file)
    if file.stem in _TABLES:
        return {file.stem: content}
    return dict(_with_whole_tables(content))


def _with_whole_tables(content: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    model = content.get("model")
    for name in _TABLES:
        if isinstance(model, dict) and name in model:
            yield f"model.{name}", model.pop(name)
    yield from flat_steps(content, "")


def _in_words(field: SettingDifference) -> str:
    tables = [value for value in field[1:] if isinstance(value, (dict, list))]
    if _leaf(field.name) not in _TABLES or len(tables) < 2:
        return str(field)
    ref, cand = (list(table.items()) if isinstance(table, dict) else table for table in tables)
    sizes = "" if len(ref) == len(cand) else f"{len(ref):,} against {len(cand):,} entries, "
    parting = next((a for a, b in zip(ref, cand) if a != b), max(ref, cand, key=len)[-1])
    return f"{field.name} ({sizes}first at {parting!r:.40})"


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]
