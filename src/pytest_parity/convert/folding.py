"""Rows of names that differ only in their numbers, folded into patterns with ranges."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

VARIABLES = "ijk"
# A place in a list, and not the 1 of `w1` or `fc1`.
_NUMBER = re.compile(r"(?<![^._/])(0|[1-9]\d{0,8})(?![^._/])")

Row = tuple[str, ...]  # patterns for `str.format`; the first is the target's


class Folded(NamedTuple):
    names: Row
    numbers: dict[str, str]  # each variable, with the code for its values


def escaped(name: str) -> str:
    return name.replace("{", "{{").replace("}", "}}")


def folded(rows: Sequence[Row]) -> Iterator[Folded]:
    alike: dict[tuple[tuple[str, ...], ...], list[Row]] = defaultdict(list)
    for row in rows:
        alike[tuple(tuple(_NUMBER.split(name)[::2]) for name in row)].append(row)
    for group in alike.values():
        yield from _fold(group)


def _fold(rows: list[Row]) -> Iterator[Folded]:
    columns = [*zip(*([int(n) for name in row for n in _NUMBER.findall(name)] for row in rows))]
    own = len(_NUMBER.findall(rows[0][0]))
    varying = [*dict.fromkeys(column for column in columns if len(set(column)) > 1)]
    leads: list[tuple[int, ...]] = []
    for column in (each for each in varying if each in columns[:own]):
        leads += [column] * (_lead(column, leads) is None)
    follows = {column: _lead(column, leads) for column in varying}
    complete = math.prod(len(set(lead)) for lead in leads) == len(rows)
    if not complete or None in follows.values() or len(leads) > len(VARIABLES):
        # As where only some blocks have experts, or the two sides number their layers otherwise.
        parts: dict[int, list[Row]] = defaultdict(list)
        for number, row in zip(varying[-1] if len(leads) < 2 else leads[-1], rows):
            parts[number].append(row)
        yield from (each for part in parts.values() for each in _fold(part))
        return
    texts: dict[tuple[int, ...], str] = {}
    numbers = {}
    for variable, lead in zip(VARIABLES, leads):
        together = [column for column in varying if follows[column] == lead]
        values = [*zip(*sorted(set(zip(*together))))]
        texts |= {
            c: f"{{{variable}[{n}]}}" if together[1:] else f"{{{variable}}}"
            for n, c in enumerate(together)
        }
        numbers[variable] = (
            f"zip({', '.join(map(range_of, values))})" if together[1:] else range_of(values[0])
        )
    left = iter(columns)
    names = (_NUMBER.sub(lambda found: texts.get(next(left), found[0]), name) for name in rows[0])
    yield Folded(tuple(names), numbers)


def _lead(column: tuple[int, ...], leads: list[tuple[int, ...]]) -> tuple[int, ...] | None:
    """The one whose number decides this one."""
    return next((each for each in leads if len(set(zip(each, column))) == len(set(each))), None)


def range_of(values: Sequence[int]) -> str:
    step = values[1] - values[0] if len(values) > 1 else 1
    if step <= 0 or list(values) != list(range(values[0], values[-1] + 1, step)):
        return repr(list(values))
    bounds = (
        [values[0], values[-1] + 1, step]
        if step > 1
        else [values[0], values[-1] + 1][not values[0] :]
    )
    return f"range({', '.join(map(str, bounds))})"


def with_biases(rows: list[Folded]) -> Iterator[Folded]:
    """A layer's weight and bias, if they go the same way, are one row."""

    def ending(row: Folded, old: str, new: str) -> Folded | None:
        if row.names[1:] and all(name.endswith(old) for name in row.names):
            return Folded(tuple(name[: -len(old)] + new for name in row.names), row.numbers)
        return None

    for row in rows:
        if ending(row, ".weight", ".bias") in rows and (both := ending(row, ".weight", ".{p}")):
            yield Folded(both.names, row.numbers | {"p": '("weight", "bias")'})
        elif ending(row, ".bias", ".weight") not in rows:
            yield row
