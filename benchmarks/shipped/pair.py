"""One entry of the benchmark."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple


class Fault(NamedTuple):
    name: str
    place: str  # the candidate's first faulty place must contain it
    plant: Callable[[Path], None]  # in a copy of the candidate's folder, whose files are links


class ShippedPair(NamedTuple):
    # As the command takes it, or a function of the candidate's kept folder.
    reference: str | Callable[[Path], str]
    # Is given a folder that is kept between runs. Gives the candidate: a folder, or a hub name.
    candidate: Callable[[Path], str]
    faults: tuple[Fault, ...]
    options: tuple[str, ...] = ()  # further arguments of the command
