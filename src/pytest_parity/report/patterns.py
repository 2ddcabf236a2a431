"""The names of many layers as a few patterns, such as `h.{0..5}.ln_{1,2}`.

A pattern is exact: a shell would expand it to those names, and to no others.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile

Parts = tuple[str, ...]  # a name in pieces, which joined give it back

SHORTEST_RANGE = 3  # `{0,1}` reads better than `{0..1}`
_NUMBER = re.compile(r"([0-9]+)")
_SEPARATOR = re.compile(r"((?<!\.)\.(?!\.)|/)")  # not the two dots of a range
_WORD = re.compile(r"\{.*\}|[A-Za-z]+|[0-9]+|.", re.DOTALL)
_SYNTAX = re.compile(r"[{},]")


def folded(names: Iterable[str]) -> list[str]:
    """In the order of each pattern's first name."""
    unique = list(dict.fromkeys(names))
    # Within a pattern, a name's own braces and commas would be taken for the pattern's.
    literal = [name for name in unique if not name or _SYNTAX.search(name)]
    plain = [name for name in unique if name not in literal]
    by_number = _merged(plain, _NUMBER, _one_of_numbers, only=str.isdecimal)
    return [*_merged(by_number, _SEPARATOR, _one_of_words, only=_is_a_word), *literal]


def _merged(
    names: list[str],
    splitter: re.Pattern[str],
    one_of: Callable[[Sequence[str]], str],
    only: Callable[[str], bool],
) -> list[str]:
    """Names that differ in a single part become one, which keeps the whole exact."""
    rows = [tuple(splitter.split(name)) for name in names]
    for position in range(max(map(len, rows), default=0)):
        alike: dict[tuple[Parts, Parts | None], list[str]] = {}
        for row in rows:
            if position < len(row) and only(row[position]):
                alike.setdefault((row[:position], row[position + 1 :]), []).append(row[position])
            else:
                alike[row, None] = []
        rows = [
            before if after is None else (*before, one_of(choices), *after)
            for (before, after), choices in alike.items()
        ]
    return ["".join(row) for row in rows]


def _is_a_word(part: str) -> bool:
    return part not in ("", ".", "/")


def _one_of_numbers(numbers: Sequence[str]) -> str:
    runs: list[list[str]] = []
    for number in sorted(numbers, key=int):
        if runs and _follows(number, runs[-1][-1]):
            runs[-1].append(number)
        else:
            runs.append([number])
    choices = []
    for run in runs:
        choices += [f"{{{run[0]}..{run[-1]}}}"] if len(run) >= SHORTEST_RANGE else run
    return _one_of(choices)


def _follows(number: str, previous: str) -> bool:
    """A range has no leading zeros."""
    return previous == str(int(previous)) and number == str(int(previous) + 1)


def _one_of_words(parts: Sequence[str]) -> str:
    """What they all begin or end with stays outside the braces, as in `{q,k}_proj`."""
    rows = [_WORD.findall(part) for part in parts]
    start = _shared_start(rows)
    rows = [row[len(start) :] for row in rows]
    end = _shared_start([row[::-1] for row in rows])[::-1]
    middles = ["".join(row[: len(row) - len(end)]) for row in rows]
    return "".join([*start, _one_of(middles), *end])


def _shared_start(rows: list[list[str]]) -> list[str]:
    columns = takewhile(lambda column: len(set(column)) == 1, zip(*rows))
    return [column[0] for column in columns]


def _one_of(choices: Sequence[str]) -> str:
    return choices[0] if len(choices) == 1 else f"{{{','.join(choices)}}}"
