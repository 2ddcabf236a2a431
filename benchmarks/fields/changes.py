"""Every change to a folder: each field of each JSON file, and the chat template."""

from __future__ import annotations

import json
import random
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.fields.models.common import Model
from benchmarks.fields.values import Picker

Keys = tuple[str | int, ...]

TEMPLATE = "chat_template.jinja"
DELETED = "(deleted)"
# Of these, only a few entries are changed.
BIG_TABLES = {"vocab", "merges", "added_tokens", "added_tokens_decoder"}
ENTRIES_OF_A_BIG_TABLE = 2
# An entry of these is changed by swapping it with another, which keeps the table valid.
SWAPPED_TABLES = {"vocab", "merges", "id2label", "label2id", "lang_to_id", "task_to_id"}


@dataclass(frozen=True)
class Change:
    model: str
    file: str  # from the model's folder
    field: str  # the whole path, such as rope_parameters.rope_theta
    name: str  # what a report would call it, such as rope_theta
    old: str
    new: str
    content: str | None  # of the changed file, or None if the file is deleted


@contextmanager
def changed_copy(original: Path, change: Change) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(shutil.copytree(original, Path(scratch) / "port"))
        if change.content is None:
            (folder / change.file).unlink()
        else:
            (folder / change.file).write_text(change.content, encoding="utf-8")
        yield folder


def changes_of(model: Model, folder: Path) -> list[Change]:
    special_tokens = _special_tokens(folder)
    changes = []
    for path in sorted(folder.rglob("*.json")):
        file = path.relative_to(folder).as_posix()
        changes += _json_changes(model, file, _read(path), special_tokens)
    if (folder / TEMPLATE).exists():
        changes += _template_changes(model, (folder / TEMPLATE).read_text(encoding="utf-8"))
    return changes


def _json_changes(model: Model, file: str, root, special_tokens: list[str]) -> Iterator[Change]:
    unchanged = _written(root)
    stem = Path(file).stem
    for keys in _leaves(root, (), stem, random.Random(f"{model.name} {file}")):
        field = ".".join(map(str, keys))
        name = _name(keys, stem)
        # Seeded by the field, so that a new field leaves the others' values as they were.
        draws = random.Random(f"{model.name} {file} {field}")
        old = _at(root, keys)

        altered = json.loads(unchanged)
        parent = _at(altered, keys[:-1])
        if name in SWAPPED_TABLES:
            _swap(parent, keys[-1], draws)
        else:
            parent[keys[-1]] = Picker(name, draws, special_tokens, model).other_than(old)
        if _written(altered) != unchanged:
            new = _shown(parent[keys[-1]])
            yield Change(model.name, file, field, name, _shown(old), new, _written(altered))

        shortened = json.loads(unchanged)
        del _at(shortened, keys[:-1])[keys[-1]]
        yield Change(model.name, file, field, name, _shown(old), DELETED, _written(shortened))


def _leaves(value, keys: Keys, stem: str, draws: random.Random) -> Iterator[Keys]:
    """A list of plain values, such as a mean for each channel, is one leaf."""
    name = keys[-1] if keys else stem
    is_table = name in BIG_TABLES or name in SWAPPED_TABLES
    if not is_table and not _has_fields(value):
        yield keys
        return
    children = _keys_of(value)
    if name in BIG_TABLES:
        children = draws.sample(children, min(ENTRIES_OF_A_BIG_TABLE, len(children)))
    for child in children:
        if name in SWAPPED_TABLES:
            yield (*keys, child)
        else:
            yield from _leaves(value[child], (*keys, child), stem, draws)


def _has_fields(value) -> bool:
    if isinstance(value, list):
        return any(isinstance(item, dict) for item in value)
    return isinstance(value, dict)


def _name(keys: Keys, stem: str) -> str:
    """An entry of a table goes by the table's name. The file vocab.json is one table."""
    *_, parent, last = (stem, *keys)
    if parent in SWAPPED_TABLES:
        return parent
    return last


def _swap(table, key, draws: random.Random) -> None:
    other = draws.choice([other for other in _keys_of(table) if other != key])
    table[key], table[other] = table[other], table[key]


def _template_changes(model: Model, template: str) -> Iterator[Change]:
    def change(field: str, old: str, new: str, content: str | None) -> Change:
        return Change(model.name, TEMPLATE, field, "chat_template", old, new, content)

    def replacing(match: re.Match, new: str) -> Change:
        line = template.count("\n", 0, match.start()) + 1
        content = template[: match.start()] + new + template[match.end() :]
        return change(f"chat_template.{line}", match[0], new or DELETED, content)

    for text in re.finditer(r"'[^']*'", template):
        yield replacing(text, f"{text[0][:-1]} '")
    for text_filter in re.finditer(r" \| \w+", template):
        yield replacing(text_filter, "")
    for token in re.finditer(r"\b[be]os_token\b", template):
        yield replacing(token, "''")
    comment = "{#- A comment. -#}"
    yield change("chat_template", "", comment, comment + template)
    yield change("chat_template", "the file", DELETED, None)


def _special_tokens(folder: Path) -> list[str]:
    added = []
    for path in folder.rglob("tokenizer.json"):
        added += _read(path)["added_tokens"]
    for path in folder.rglob("tokenizer_config.json"):
        added += _read(path).get("added_tokens_decoder", {}).values()
    return sorted({token["content"] for token in added})


def _keys_of(container) -> list:
    return list(container if isinstance(container, dict) else range(len(container)))


def _at(root, keys: Keys):
    for key in keys:
        root = root[key]
    return root


def _read(path: Path):
    return json.loads(path.read_text(encoding="utf-8"))


def _written(root) -> str:
    return json.dumps(root, indent=2, ensure_ascii=False) + "\n"


def _shown(value) -> str:
    return json.dumps(value, ensure_ascii=False)
