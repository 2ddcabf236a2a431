"""What two checkpoints hold beside the values of their weights: settings, files and operators."""

from __future__ import annotations

import posixpath
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ...backends.hf_folders import with_defaults
from ...core import deployed
from ...core.names import named_by
from ...core.settings import SettingDifference, differences, flattened, lone_fields
from ...formats.checkpoint import Beside, Checkpoint
from ...formats.companions import Fetch, compare_files, file_gaps, purpose_of
from ...formats.outlines import unlike_nodes
from ...phrases import count, listed
from ...verdict.gaps import Gap
from ...verdict.kinds import GapKind
from .pairs import Matching

# A sharded run may save these empty, and keep their values elsewhere.
_WEIGHT_NAMES = ("weight", "bias", "kernel")


class Setting(NamedTuple):
    file: str
    difference: SettingDifference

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
    left, right = sides
    # A file of another format, as GGUF is, has other fields altogether.
    has_the_same_fields = (left.format == "gguf") == (right.format == "gguf")
    for file in left.settings:
        if file not in right.settings or named_by(file, ignore):
            continue
        unlike, one_sided = _of_one_file(file, left.settings[file], right.settings[file])
        differing += [Setting(file, difference) for difference in unlike]
        if has_the_same_fields:
            lone += [Setting(file, difference) for difference in one_sided]
    return differing, lone


def _of_one_file(
    file: str, left: dict[str, Any], right: dict[str, Any]
) -> tuple[list[SettingDifference], list[SettingDifference]]:
    if purpose_of(file) == "generation":
        groups = [{"generation": deployed.generation(config)} for config in (left, right)]
        return list(deployed.deployed_differences(*groups)), []
    fields = _fields(left, right)
    differing = differences(*fields)
    if any(deployed.has_labels(str(config.get("architectures"))) for config in (left, right)):
        groups = [{"labels": deployed.labels(config)} for config in (left, right)]
        differing = [field for field in differing if not field.name.startswith("id2label")]
        differing += deployed.deployed_differences(*groups)
    return differing, lone_fields(*fields)


def _fields(left: dict[str, Any], right: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Flattened, and with the library's defaults for what one of them lacks."""
    stated = flattened(left), flattened(right)
    if not lone_fields(*stated):  # the library is not worth the seconds that its import takes
        return stated
    whole_left, whole_right = with_defaults(left), with_defaults(right)
    if whole_left is None or whole_right is None:
        return stated
    return flattened(whole_left), flattened(whole_right)


def files_between(
    sides: Sequence[Checkpoint], labels: tuple[str, str], ignore: Sequence[str]
) -> Iterator[Gap]:
    """Of two folders. A lone file of weights has none beside it, so there is nothing to compare."""
    left, right = sides
    if left.beside is None or right.beside is None:
        return
    paths = _that_matter([*left.beside.paths, *right.beside.paths], sides, ignore)
    opposite = {labels[0]: right.beside, labels[1]: left.beside}
    are_models = _are_whole_models(left, right, ignore)
    first, second = _fetcher(left.beside), _fetcher(right.beside)
    for gap in file_gaps(paths, lambda path: compare_files(first(path), second(path)), labels):
        # A folder that could not be listed may well have the file.
        if gap.kind is not GapKind.LONE_FILE or (are_models and opposite[gap.side].is_listed):
            yield gap


def _that_matter(
    paths: list[str], sides: Sequence[Checkpoint], ignore: Sequence[str]
) -> Iterator[str]:
    left, right = sides
    compared_as_settings = left.settings.keys() & right.settings.keys()
    configs = [*left.settings.values(), *right.settings.values()]
    runs_own_code = any("auto_map" in config for config in configs)
    for path in paths:
        purpose = purpose_of(path)
        if purpose == "paper" or (purpose == "code" and not runs_own_code):
            continue
        if path not in compared_as_settings and not named_by(path, ignore):
            yield path


def _are_whole_models(left: Checkpoint, right: Checkpoint, ignore: Sequence[str]) -> bool:
    """Whether a file that only one of them has is missed in the other."""
    if not left.settings and not right.settings:  # folders with no config are bare weights
        return False
    # Who leaves out tensors that both have asks about the others, and not about the whole model.
    shared = left.entries.keys() & right.entries.keys()
    return not any(named_by(name, ignore) for name in shared)


def _fetcher(folder: Beside) -> Fetch:
    return lambda path: folder.fetch(path) if path in folder.paths else None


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
            unlike = " against ".join(listed(nodes, 2) or "nothing" for nodes in lone)
            yield Gap(GapKind.OPERATORS, prefix.rstrip("/"), facts=(unlike,))


def placeholders(matching: Matching) -> Iterator[Gap]:
    """Tensors that are empty on both sides agree, and show nothing."""
    empty = [pair.left for pair in matching.pairs if not pair.left.size and not pair.right.size]
    if len(empty) < len(matching.pairs):
        empty = [e for e in empty if e.shape == (0,) and e.name.endswith(_WEIGHT_NAMES)]
    if empty:
        yield Gap(GapKind.PLACEHOLDERS, facts=(count(len(empty), "tensor"), empty[0].name))
