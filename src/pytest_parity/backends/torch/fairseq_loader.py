"""Loads a `fairseq:` spec."""

from __future__ import annotations

import argparse
import os
import pickle
import sys
from contextlib import contextmanager, suppress
from typing import Any, Iterator, Mapping

from ...errors import UsageError, first_line
from ..loaders import NAME_THE_INTERPRETER, check_options, require_file, some

FAIRSEQ_ENV = "parity env .envs/fairseq python=3.10 fairseq pytorch-cpu"


def load(target: str, options: dict[str, Any], warnings: list[str]) -> Any:
    spec = f"fairseq:{target}"
    check_options(spec, options, ["arg_overrides", "strict"])
    require_file(spec, target)
    try:
        from fairseq import checkpoint_utils
    except Exception as error:  # on a new Python it raises ValueError, not ImportError
        raise UsageError(
            f"{spec}: fairseq does not import in {sys.executable} ({error}). Build an environment "
            f"for it with `{FAIRSEQ_ENV}`, and {NAME_THE_INTERPRETER}"
        ) from None
    try:
        with _unpickling_objects():
            models, config, _ = _loaded(checkpoint_utils, target, options)
    except FileNotFoundError as error:
        raise UsageError(
            f"{spec} needs {error.filename or error}, which is missing; name the folder that "
            "holds it with the option arg_overrides={'data': FOLDER}"
        ) from None
    except (pickle.UnpicklingError, EOFError, KeyError, RuntimeError, OSError) as error:
        raise UsageError(
            f"{spec} did not load ({type(error).__name__}: {first_line(error)}); name a whole "
            "checkpoint that fairseq saved, with its configuration"
        ) from None
    ignored = set(options.get("arg_overrides") or ()) - set(_settings(config))
    if ignored:
        warnings.append(f"{spec} has no setting {some(ignored)}, so that override does nothing")
    return models[0]


@contextmanager
def _unpickling_objects() -> Iterator[None]:
    """A checkpoint holds configuration objects, which torch 2.6 and later refuse by default."""
    variable = "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"
    was_unset = variable not in os.environ
    os.environ.setdefault(variable, "1")
    try:
        yield
    finally:
        if was_unset:
            del os.environ[variable]


def _loaded(checkpoint_utils: Any, target: str, options: dict[str, Any]) -> Any:
    """A released checkpoint names its author's data folder, and has its dictionaries beside it."""
    overrides = options.get("arg_overrides") or {}
    try:
        return checkpoint_utils.load_model_ensemble_and_task([target], **options)
    except FileNotFoundError:
        if "data" in overrides:
            raise
    beside = {**options, "arg_overrides": {**overrides, "data": os.path.dirname(target) or "."}}
    return checkpoint_utils.load_model_ensemble_and_task([target], **beside)


def _settings(config: Any) -> Iterator[str]:
    """Every key of a fairseq configuration, at any depth."""
    table = vars(config) if isinstance(config, argparse.Namespace) else config
    if not isinstance(table, Mapping):
        return
    for key in table:
        yield key
        with suppress(Exception):  # omegaconf raises for a value that was never filled in
            yield from _settings(table[key])
