"""What two checkpoints hold beside the values of their weights: settings, files and operators."""

from __future__ import annotations

import posixpath
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..backends.hf_folders import with_defaults
from ..core import deployed
from ..core.names import named_by
from ..core.settings import Difference, differences, flattened, lone_fields
from ..formats.checkpoint import Checkpoint
from ..formats.companions import Fetch, compare_files, file_gaps, purpose_of
from ..formats.outlines import unlike_nodes
from ..phrases import count, listed
from ..verdict.gaps import Gap, GapKind
from .pairs import Matching

# A sharded run may save these empty, and keep their values elsewhere.
_WEIGHT_NAMES = ("weight", "bias", "kernel")


class Setting(NamedTuple):
    file: str
    difference: Difference

    @property
    def subject(self) -> str:
        """With its folder, since the parts of a pipeline have fields of one name."""
        return posixpath.join(posixpath.dirname(self.file), self.difference.name)

    def as_gap(self) -> Gap:
        return self.difference._replace(name=self.subject).as_gap()


def settings_between(
    sides: Sequence[Checkpoint], ignore: Sequence[str]
) -> tuple[list[Setting], list[Setting]]:
    """Those that differ, and those that one side lacks, where nothing says what it then takes."""
    differing, lone = [], []
    left, right = (side.settings for side in sides)
    for file in (file for file in left if file in right and not named_by(file, ignore)):
        known, unknown = _of_one_file(file, left[file], right[file])
        differing += [Setting(file, each) for each in known]
        # A file of another format, as GGUF is, has other fields altogether.
        if (sides[0].format == "gguf") == (sides[1].format == "gguf"):
            lone += [Setting(file, each) for each in unknown]
    return differing, lone


def _of_one_file(
    file: str, left: dict[str, Any], right: dict[str, Any]
) -> tuple[list[Difference], list[Difference]]:
    if purpose_of(file) == "generation":
        groups = [{"generation": deployed.generation(each)} for each in (left, right)]
        return list(deployed.deployed_differences(*groups)), []
    flat = [flattened(left), flattened(right)]
    if lone_fields(*flat):  # only then is the library worth the seconds that its import takes
        filled = [with_defaults(each) for each in (left, right)]
        if filled[0] is not None and filled[1] is not None:
            flat = [flattened(filled[0]), flattened(filled[1])]
    differing = differences(*flat)
    if any(deployed.has_labels(str(each.get("architectures"))) for each in (left, right)):
        groups = [{"labels": deployed.labels(each)} for each in (left, right)]
        differing = [each for each in differing if not each.name.startswith("id2label")]
        differing += deployed.deployed_differences(*groups)
    return differing, lone_fields(*flat)


def files_between(
    sides: Sequence[Checkpoint], labels: tuple[str, str], ignore: Sequence[str]
) -> Iterator[Gap]:
    """Of two folders. A lone file of weights has none beside it, so there is nothing to compare."""
    if sides[0].beside is None or sides[1].beside is None:
        return
    folders = sides[0].beside, sides[1].beside
    as_settings = sides[0].settings.keys() & sides[1].settings.keys()
    configs = [config for side in sides for config in side.settings.values()]
    runs_own_code = any("auto_map" in config for config in configs)

    def matters(path: str) -> bool:
        purpose = purpose_of(path)
        if purpose == "paper" or (purpose == "code" and not runs_own_code):
            return False
        return path not in as_settings and not named_by(path, ignore)

    # Who leaves out tensors that both have asks about the others, and not about the whole model.
    shared = sides[0].entries.keys() & sides[1].entries.keys()
    is_of_a_part = any(named_by(name, ignore) for name in shared)

    def is_missed(by: int) -> bool:
        """Folders with no config are bare weights. One that is not listed may well have a file."""
        return bool(configs) and folders[by].is_listed and not is_of_a_part

    def fetch_from(index: int) -> Fetch:
        folder = folders[index]
        return lambda path: folder.fetch(path) if path in folder.paths else None

    paths = filter(matters, (*folders[0].paths, *folders[1].paths))
    first, second = fetch_from(0), fetch_from(1)
    for gap in file_gaps(paths, lambda path: compare_files(first(path), second(path)), labels):
        if gap.kind is not GapKind.LONE_FILE or is_missed(by=1 - labels.index(gap.side)):
            yield gap


def operators_between(sides: Sequence[Checkpoint], matching: Matching) -> Iterator[Gap]:
    """Equal weights in graphs that do other things to them are no equal models."""
    left, right = (side.outlines for side in sides)
    for prefix in sorted(left.keys() & right.keys()):
        weights = {
            pair.left.name.removeprefix(prefix): pair.right.name.removeprefix(prefix)
            for pair in matching.pairs
        }
        lone = unlike_nodes((left[prefix], right[prefix]), weights)
        if any(lone):
            said = " against ".join(listed(nodes, 2) or "nothing" for nodes in lone)
            yield Gap(GapKind.OPERATORS, prefix.rstrip("/"), facts=(said,))


def placeholders(matching: Matching) -> Iterator[Gap]:
    """Tensors that are empty on both sides agree, and show nothing."""
    empty = [pair.left for pair in matching.pairs if not pair.left.size and not pair.right.size]
    if len(empty) < len(matching.pairs):
        empty = [each for each in empty if each.shape == (0,) and each.name.endswith(_WEIGHT_NAMES)]
    if empty:
        yield Gap(GapKind.PLACEHOLDERS, facts=(count(len(empty), "tensor"), empty[0].name))
