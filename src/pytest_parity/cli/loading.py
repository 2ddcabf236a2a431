"""The flags that name and load a model, which `check` and `convert` share."""

from __future__ import annotations

import argparse
import json
import os
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import UsageError, WorkerError

if TYPE_CHECKING:
    from ..sides.specs import Spec

_AS_JSON = {"True": "true", "False": "false", "None": "null"}


def add_accept(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--accept",
        action="append",
        default=[],
        metavar="NAME",
        help="let one gap or known difference pass, as the report names it; may be repeated",
    )


def add_loading(parser: argparse.ArgumentParser, sides: tuple[str, str]) -> None:
    add = parser.add_argument
    for side in sides:
        add(f"--{side}-python", metavar="PYTHON", help=f"run the {side} in this interpreter")
        add(
            f"--{side}-option",
            action="append",
            default=[],
            metavar="NAME=VALUE",
            help="for its loader, such as dtype=bfloat16; may be repeated",
        )
    add("--trust-remote-code", action="store_true", help="run the code in a model's repository")


def spec_of(args: argparse.Namespace, side: str, *, blank: bool = False) -> Spec:
    """With `blank`, a config with no weights will do."""
    from ..sides.paths import spec_for

    options = dict(_option(f"--{side}-option", text) for text in getattr(args, f"{side}_option"))
    text = getattr(args, side)
    path = text.removeprefix("hf:")
    if blank and path.endswith(".json") and os.path.isfile(path):
        folder, name = os.path.split(path)
        text = f"hf:{folder or os.curdir}"
        options = {"config": os.path.join(folder, name), **options}
    spec = spec_for(text, getattr(args, f"{side}_python"), options)
    if spec.scheme == "st" and side in ("source", "target"):  # its stages are copied as files
        spec = replace(spec, scheme="hf")
    if blank and spec.scheme == "hf":
        spec.options["blank"] = True
    if args.trust_remote_code and spec.kind.on_hub:
        spec.options["trust_remote_code"] = True
    spec.under(Path.cwd())  # so that a wrong path shows before the other side is loaded
    return spec


def load(spec: Spec, side: str, stack: ExitStack) -> tuple[Any, list[str]]:
    """The model, which lives as long as `stack`, and its loader's warnings."""
    from ..errors import first_line
    from ..sides.runs import RunError
    from ..sides.specs import unload

    if spec.scheme == "py" and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        model, warnings = spec.under(Path.cwd()).load()
    except (UsageError, WorkerError) as error:
        raise UsageError(f"the {side}: {error}") from None
    except Exception as error:
        if spec.scheme != "py":  # a library raises whatever the code that reads a bad field does
            why = f"{type(error).__name__}: {first_line(error)}"
            raise UsageError(
                f"the {side}: {spec} did not load ({why}); check its config, its files and the "
                "options"
            ) from None
        # The user's own code, in which the line matters.
        raise UsageError(f"the {side}, {spec}, raised:\n{RunError(side, error)}") from None
    stack.callback(unload, model)
    return model, warnings


def reload_with_like_heads(
    specs: list[Spec], loaded: list[tuple[Any, list[str]]], sides: tuple[str, str], stack: ExitStack
) -> None:
    """A config that names no class is loaded again, for the task that the other side's names.

    Its entries in `specs` and `loaded` are changed, so that a written test loads it so too.
    """
    from ..inputs.shipped import ShippedModel

    if any(spec.scheme not in ("hf", "st", "timm") for spec in specs):
        return
    models = [ShippedModel(side, model) for side, (model, _) in zip(sides, loaded)]
    for index, other in enumerate(reversed(models)):
        classes = other.interface.settings.get("architectures")
        if classes and other.interface.task != "features" and models[index].loading.is_guessed:
            specs[index].options["architectures"] = list(classes)
            model, warnings = load(specs[index], sides[index], stack)
            why = f"the {sides[index]}'s config names no class, so it was loaded like {classes[0]}"
            loaded[index] = model, [why, *warnings]


def _option(flag: str, text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise UsageError(f"{flag} takes NAME=VALUE, as in dtype=bfloat16, not {text!r}")
    try:
        return name, json.loads(_AS_JSON.get(value, value))
    except ValueError:
        return name, value
