"""The `parity`, `reference_model` and `candidate_model` fixtures."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

import pytest

from .. import ledger
from ..errors import UsageError, WorkerError
from .fixture_checks import FIXTURE_CHECKS, FixtureChecks
from .options import setting
from .recordings import reference_for
from .subtests import note_moment

if TYPE_CHECKING:
    from ..session import Parity
    from ..sides.specs import Spec

LOADED = pytest.StashKey[dict[str, Any]]()


@pytest.fixture
def parity(request: pytest.FixtureRequest) -> Iterator[Parity]:
    """Compares a port with its reference, and fails the test at its end if they differ."""
    from ..core.heat import WANTED
    from ..session import Parity

    attempt = request.node.stash[FIXTURE_CHECKS] = FixtureChecks(Parity())
    token = WANTED.set(bool(request.config.getoption("parity_html")))
    with ledger.listening(partial(note_moment, request.node, attempt)):
        yield attempt.parity
    WANTED.reset(token)


@pytest.fixture
def reference_model(request: pytest.FixtureRequest) -> Iterator[Any]:
    """The model that the parity marker's reference= names, or the recording of it."""
    item = request.node

    def open_reference(spec: Spec) -> Any:
        load = partial(load_once, item.config, "reference", spec)
        return spec.naming(stack.enter_context(reference_for(item, spec, load)))

    with ExitStack() as stack:
        yield _model(item, "reference", open_reference)


@pytest.fixture
def candidate_model(request: pytest.FixtureRequest) -> Any:
    """The model that the parity marker's candidate= names, loaded once per run."""
    return _model(request.node, "candidate", partial(load_once, request.config, "candidate"))


def _model(item: pytest.Item, side: str, load: Callable[[Spec], Any]) -> Any:
    try:
        return load(spec_of(item, side))
    except (UsageError, WorkerError) as error:
        message = f"parity: {side}: {error}"
    pytest.fail(message, pytrace=False)


def spec_of(item: pytest.Item, side: str) -> Spec:
    from ..sides.specs import Spec

    text, options = setting(item, side), setting(item, f"{side}_options") or {}
    if text is None:
        raise UsageError(
            f"no model is named; write @pytest.mark.parity({side}='hf:NAME'), set parity_{side} "
            f"in the ini file, or define your own {side}_model fixture"
        )
    if not isinstance(options, Mapping):
        raise UsageError(f"{side}_options is a {type(options).__name__}; give a dict")
    return Spec.parse(text, setting(item, f"{side}_python"), dict(options))


def load_once(config: pytest.Config, side: str, spec: Spec) -> Any:
    from ..sides.specs import is_alive, unload

    spec = spec.under(config.rootpath)
    # By side too: were both one object, a change to the candidate would change the reference.
    key = repr((side, spec.identity))
    loaded = config.stash.setdefault(LOADED, {})
    if key not in loaded or not is_alive(loaded[key]):
        if str(config.rootpath) not in sys.path:
            sys.path.append(str(config.rootpath))
        model, said = spec.load()
        loaded[key] = model
        config.add_cleanup(lambda: unload(model))
        for message in said:
            warnings.warn(message, stacklevel=1)
    return loaded[key]
