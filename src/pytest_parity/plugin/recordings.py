"""Whether a test's reference is live, recorded or replayed, and what is said of that."""

from __future__ import annotations

import os
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from .fixture_checks import remark, unsent
from .options import enabled, recording_budget

if TYPE_CHECKING:
    from ..sides.recordings.recorder import Recorder
    from ..sides.recordings.replayer import Replayer
    from ..sides.specs import Spec

FOLDER = "__parity__"
RECORDER: pytest.StashKey[Recorder] = pytest.StashKey()
REPLAYER: pytest.StashKey[Replayer] = pytest.StashKey()
UNUSED = pytest.StashKey[dict[str, list[str]]]()
OVERRIDDEN = (
    "not recorded, since the test has a reference_model fixture of its own; move that code to a "
    "function, and name it in the marker as reference='py:module:function'"
)


def name_of(item: pytest.Item) -> str:
    """Within its module. xdist may add to the node id, so that will not do."""
    chain = item.listchain()
    start = max((n for n, node in enumerate(chain) if isinstance(node, pytest.File)), default=0)
    return "::".join(node.name for node in chain[start + 1 :])


def path_of(item: pytest.Item) -> Path:
    from ..sides.recordings.folders import recording_path

    return recording_path(item.path.parent / FOLDER, item.path, name_of(item))


@contextmanager
def reference_for(item: pytest.Item, spec: Spec, load: Callable[[], Any]) -> Iterator[Any]:
    config, path = item.config, path_of(item)
    record = config.getoption("parity_record")
    if not record and (config.getoption("parity_live") or not os.path.lexists(path)):
        yield load()
        return
    from ..sides.recordings.recorder import Recorder
    from ..sides.recordings.replayer import Replayer
    from ..sides.recordings.scopes import REHEARSING
    from ..sides.recordings.script import Subject

    subject = Subject(path, config.rootpath, name_of(item), spec)
    if not record:
        item.stash[REPLAYER] = Replayer(subject)
        yield item.stash[REPLAYER].model
        return
    item.stash[RECORDER] = Recorder(subject, load(), recording_budget(config))
    token = REHEARSING.set(True)
    try:
        yield item.stash[RECORDER].model
    finally:
        REHEARSING.reset(token)


def save(item: pytest.Item, obstacle: str | None) -> str | None:
    """Write the test's recording, if one is wanted. Returns what went wrong, if anything did."""
    recorder = item.stash.get(RECORDER, None)
    if recorder is None:
        if item.config.getoption("parity_record") and _uses_reference(item):
            remark(item, OVERRIDDEN)
        return None
    obstacle = obstacle or (None if recorder.alive else "the reference's interpreter died")
    if obstacle:
        remark(item, f"not recorded, since {obstacle}")
        return None
    try:
        unsent(item)["saved"] = {str(path): size for path, size in recorder.save().items()}
    except OSError as error:
        return (
            f"cannot write the recording {recorder.subject.label} ({error.strerror}); any earlier "
            "one is still whole, so mend that and run --parity-record again"
        )
    remark(item, *recorder.notes)
    return None


def explain_numpy(item: pytest.Item) -> None:
    """For a test that raised: it may have taken an array for a tensor of the reference's."""
    for name in item.stash[REPLAYER].absent if REPLAYER in item.stash else ():
        remark(item, f"{name} is not installed here, so the recording gives numpy arrays")


def _uses_reference(item: pytest.Item) -> bool:
    return "reference_model" in getattr(item, "fixturenames", ())


@pytest.hookimpl(wrapper=True, specname="pytest_collection_modifyitems")
def pytest_collection_modifyitems_for_recordings(
    config: pytest.Config, items: list[pytest.Item]
) -> Generator[None, None, None]:
    """Finds the unused recordings before -k and -m deselect any test."""
    modules = {item.path for item in items}
    folders = sorted(filter(os.path.isdir, {module.parent / FOLDER for module in modules}))
    if folders and enabled(config):
        from ..sides.recordings.folders import unused_manifests

        whole = _collected_whole(config, modules)
        wanted = {path_of(item) for item in items if _uses_reference(item)}
        config.stash[UNUSED] = {
            str(folder): list(map(str, unused_manifests(folder, whole, wanted)))
            for folder in folders
        }
    return (yield)


def _collected_whole(config: pytest.Config, modules: set[Path]) -> set[Path]:
    """Without those from which the command line, or --lf, took only some tests."""
    if config.getoption("lf", False):
        return set()
    files = (argument.partition("::")[0] for argument in config.args if "::" in argument)
    return modules - {Path(os.path.abspath(config.invocation_params.dir / file)) for file in files}
