"""Wording for the notes and errors that are written beneath `report/`."""

from __future__ import annotations

import os
import re

LISTED = 4
# How the notes begin that only describe a run. A short report leaves them out.
INPUTS, OUTPUTS = "inputs: ", "outputs: "
# Where the text of a tensor begins, in torch, numpy, JAX, MLX and TensorFlow.
TENSOR = re.compile(r"\b(?:[Tt]ensor|[Aa]rray)\(\s*(?:\[|\.\.\.)|<tf\.Tensor|Parameter containing")
# So many characters of numbers in brackets are data, and no longer a shape or a few ids.
_VALUES = re.compile(r"\[(?:[-+\d\s.,e\[\]]|nan|inf|True|False){60,}\]")


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def percent(part: int, whole: int) -> str:
    """Rounded down, so that 100% is all of it."""
    return f"{100 * part // whole}%" if whole else "0%"


def listed(names: list[str], most: int = LISTED) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def short_path(path: str) -> str:
    _, installed, inside = path.rpartition(f"site-packages{os.sep}")
    return inside if installed else path.removeprefix(os.getcwd() + os.sep)


def without_values(text: str) -> str:
    """An exception's message, without the numbers of any tensor that it quotes."""
    return _VALUES.sub("[...]", text)


def letter(index: int) -> str:
    """What `parity diff` calls a checkpoint."""
    return chr(ord("A") + index) if index < 26 else f"#{index + 1}"
