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

NameRow = tuple[str, ...]  # patterns for `str.format`; the first is the target's
_Column = tuple[int, ...]  # one number of a row, in each of the rows


class Folded(NamedTuple):
    names: NameRow
    numbers: dict[str, str]  # each variable, with the code for its values


def escaped(name: str) -> str:
    return name.replace("{", "{{").replace("}", "}}")


def folded(rows: Sequence[NameRow]) -> Iterator[Folded]:
    alike = defaultdict(list)
    for row in rows:
        around_numbers = tuple(tuple(_NUMBER.split(name)[::2]) for name in row)
        alike[around_numbers].append(row)
    for group in alike.values():
        yield from _fold(group)


def _fold(rows: list[NameRow]) -> Iterator[Folded]:
    """A *lead* is a column of the target's name that gets a variable. Other columns follow one."""
    columns: list[_Column] = list(zip(*map(_numbers_in, rows)))
    varying = list(dict.fromkeys(column for column in columns if len(set(column)) > 1))
    of_the_target = columns[: len(_NUMBER.findall(rows[0][0]))]
    leads = _leads([column for column in varying if column in of_the_target])
    if _can_be_variables(leads, varying, len(rows)):
        yield _with_variables(
            rows[0], columns, [_followers(lead, varying, leads) for lead in leads]
        )
        return
    # As where only some blocks have experts, or the two sides number their layers otherwise.
    for part in _split_by(leads[-1] if len(leads) > 1 else varying[-1], rows):
        yield from _fold(part)


def _can_be_variables(leads: list[_Column], varying: list[_Column], rows: int) -> bool:
    """Whether every combination of the leads' numbers is a row, and they decide all the others."""
    is_complete = math.prod(len(set(lead)) for lead in leads) == rows
    all_follow = all(_lead_of(column, leads) is not None for column in varying)
    return is_complete and all_follow and len(leads) <= len(VARIABLES)


def _followers(lead: _Column, varying: list[_Column], leads: list[_Column]) -> list[_Column]:
    return [column for column in varying if _lead_of(column, leads) == lead]


def _numbers_in(row: NameRow) -> list[int]:
    return [int(number) for name in row for number in _NUMBER.findall(name)]


def _leads(columns: list[_Column]) -> list[_Column]:
    leads: list[_Column] = []
    for column in columns:
        if _lead_of(column, leads) is None:
            leads.append(column)
    return leads


def _lead_of(column: _Column, leads: list[_Column]) -> _Column | None:
    """The one whose number decides this one."""
    return next((lead for lead in leads if len(set(zip(lead, column))) == len(set(lead))), None)


def _split_by(column: _Column, rows: list[NameRow]) -> list[list[NameRow]]:
    parts = defaultdict(list)
    for number, row in zip(column, rows):
        parts[number].append(row)
    return list(parts.values())


def _with_variables(row: NameRow, columns: list[_Column], together: list[list[_Column]]) -> Folded:
    """Each list in `together` gets one variable, which is a tuple if the list has several."""
    placeholders = {}
    numbers = {}
    for variable, tied in zip(VARIABLES, together):
        ranges = [range_of(values) for values in zip(*sorted(set(zip(*tied))))]
        if len(tied) == 1:
            placeholders[tied[0]] = f"{{{variable}}}"
            numbers[variable] = ranges[0]
        else:
            placeholders |= {column: f"{{{variable}[{n}]}}" for n, column in enumerate(tied)}
            numbers[variable] = f"zip({', '.join(ranges)})"
    in_turn = iter(columns)

    def text_for(number: re.Match[str]) -> str:
        return placeholders.get(next(in_turn), number[0])

    return Folded(tuple(_NUMBER.sub(text_for, name) for name in row), numbers)


def range_of(values: Sequence[int]) -> str:
    start, stop = values[0], values[-1] + 1
    step = values[1] - start if len(values) > 1 else 1
    if step <= 0 or list(values) != list(range(start, stop, step)):
        return repr(list(values))
    if step > 1:
        return f"range({start}, {stop}, {step})"
    return f"range({start}, {stop})" if start else f"range({stop})"


def with_biases(rows: list[Folded]) -> Iterator[Folded]:
    """A layer's weight and bias, if they go the same way, are one row."""
    for row in rows:
        if _with_ending(row, ".bias", ".weight") in rows:
            continue
        both = _with_ending(row, ".weight", ".{p}")
        if both and _with_ending(row, ".weight", ".bias") in rows:
            yield Folded(both.names, row.numbers | {"p": '("weight", "bias")'})
        else:
            yield row


def _with_ending(row: Folded, old: str, new: str) -> Folded | None:
    """None unless the row has sources, and all its names end in `old`."""
    if len(row.names) < 2 or not all(name.endswith(old) for name in row.names):
        return None
    return Folded(tuple(name.removesuffix(old) + new for name in row.names), row.numbers)
