"""`parity check REFERENCE CANDIDATE`: the whole verdict, with no test file and no inputs."""

from __future__ import annotations

import argparse
import json
import os
import sys
from contextlib import ExitStack, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import UsageError, WorkerError
from ..files import require_writable, write_atomically
from ..phrases import count
from .output import show

if TYPE_CHECKING:
    from ..results import Check
    from ..runners.specs import Spec

SIDES = ("reference", "candidate")
SAVING = "--save-inputs FILE writes this input, and --inputs FILE runs it again"
OUTPUTS = {
    "--json": "write the report as JSON",
    "--html": "write the report as one page",
    "--write-test": "write the same check as a test for pytest",
    "--save-inputs": "write the inputs that show a difference, as .npz for --inputs",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    for side in SIDES:
        add(side, metavar=side.upper(), help="a model's folder, file or hub name, or a spec")
    add_loading(parser, SIDES)
    add("--inputs", type=Path, metavar="FILE", help="tensors (.npz, .json) or lines of text (.txt)")
    add("--budget", type=int, metavar="RUNS", help="for probing other inputs; 0 tries none")
    add(
        "--layers",
        type=int,
        metavar="N",
        help="load only the first N blocks of transformers models",
    )
    add("--padding-side", choices=("left", "right"), help="probe padding on this side alone")
    add("--atol", type=float, metavar="X", help="a limit, in place of the measured one")
    for flag, text in OUTPUTS.items():
        add(flag, type=Path, metavar="FILE", help=text)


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
    from ..runners.paths import spec_for

    options = dict(_option(f"--{side}-option", text) for text in getattr(args, f"{side}_option"))
    text = getattr(args, side)
    if blank and text.endswith(".json") and os.path.isfile(text.removeprefix("hf:")):
        folder, name = os.path.split(text.removeprefix("hf:"))
        text, options = (
            f"hf:{folder or os.curdir}",
            {"config": os.path.join(folder, name), **options},
        )
    spec = spec_for(text, getattr(args, f"{side}_python"), options)
    if blank and spec.kind.on_hub:
        spec.options["blank"] = True
    if args.trust_remote_code and spec.kind.on_hub:
        spec.options["trust_remote_code"] = True
    spec.under(Path.cwd())  # so that a wrong path shows before the other side is loaded
    return spec


def load(spec: Spec, side: str, stack: ExitStack) -> tuple[Any, list[str]]:
    """The model, which lives as long as `stack`, and its loader's warnings."""
    from ..runners.runner import RunError
    from ..runners.specs import unload

    if spec.scheme == "py" and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        model, said = spec.under(Path.cwd()).load()
    except (UsageError, WorkerError) as error:
        message = str(error).replace("the option trust_remote_code=True", "--trust-remote-code")
        flag = f"--{side}-python"
        message = message.replace("reference_python= in the marker, or python= to load()", flag)
        raise UsageError(f"the {side}: {message}") from None
    except Exception as error:  # the code of a factory
        raise UsageError(f"the {side}, {spec}, raised:\n{RunError(side, error)}") from None
    stack.callback(unload, model)
    return model, said


def run(args: argparse.Namespace) -> int:
    """0 if the two are the same and 1 if not. Raises `UsageError` if it cannot tell."""
    from ..core.heat import WANTED
    from ..inputs.files import read_inputs
    from ..progress import Progress
    from ..session import Parity

    specs = [spec_of(args, side) for side in SIDES]
    _validate(args)
    for spec in specs if args.layers is not None else ():
        if spec.scheme != "hf":
            raise UsageError(
                f"--layers cuts only transformers' models, and {spec} is none; leave it out"
            )
        spec.options["layers"] = args.layers
    options = {
        k: v for k in ("budget", "padding_side", "atol") if (v := getattr(args, k)) is not None
    }
    inputs = args.inputs and read_inputs(args.inputs)
    # What a model prints must not come before the verdict.
    with ExitStack() as stack, redirect_stdout(sys.stderr):
        stack.callback(WANTED.reset, WANTED.set(bool(args.html)))
        with Progress("loading", len(SIDES), logs=True) as bar:
            loaded = []
            for spec, side in zip(specs, SIDES):
                bar.advance(note=str(spec))
                loaded.append(load(spec, side, stack))
        checks = Parity().check(loaded[0][0], loaded[1][0], inputs=inputs, **options)
    warnings = [text for _, said in loaded for text in said]
    if args.layers:
        caveat = f"--layers kept the check to the first {count(args.layers, 'block')}"
        evidence = (*checks[0].evidence, ("Not judged", caveat))
        checks[0] = replace(checks[0], caveats=(caveat, *checks[0].caveats), evidence=evidence)
    _report(args, specs, checks, warnings, options)
    return int(not all(checks))


def _report(
    args: argparse.Namespace,
    specs: list[Spec],
    checks: list[Check],
    warnings: list[str],
    options: dict[str, Any],
) -> None:
    from ..inputs.files import write_inputs
    from ..report.gate import gate
    from ..report.html_report import html_report
    from ..report.json_report import json_report
    from ..report.outcomes import Outcome, Run
    from ..report.verdict import verdict

    keep = f"the input is in {args.save_inputs}" if args.save_inputs else SAVING
    checks = [replace(check, location=None, keep=keep * bool(check.keep)) for check in checks]
    status = "passed" if all(checks) else "failed"
    outcome = Outcome(f"{specs[0]} against {specs[1]}", status, checks=checks, notes=warnings)
    whole = Run([outcome], all(checks), [])
    show(verdict(checks, list(map(str, specs)), warnings))
    if args.json:
        write_atomically(args.json, json_report(whole))
    if args.html:
        write_atomically(args.html, html_report(whole))
    if args.write_test:
        write_atomically(args.write_test, gate(args.write_test, specs, args.inputs, options))
    if args.save_inputs:
        found = (check.inputs for check in reversed(checks) if check.inputs is not None)
        write_inputs(args.save_inputs, next(found))


def _validate(args: argparse.Namespace) -> None:
    if args.budget is not None and args.budget < 0:
        raise UsageError(f"--budget is a count of model runs, so it cannot be {args.budget}")
    sources = [
        args.inputs,
        *(getattr(args, side).partition(":")[2] or getattr(args, side) for side in SIDES),
    ]
    taken = {Path(each).resolve() for each in sources if each}
    for flag in OUTPUTS:
        if path := getattr(args, flag[2:].replace("-", "_")):
            require_writable(path, flag)
            if path.resolve() in taken:
                raise UsageError(f"{flag}: {path} is named twice; choose another path")
            taken.add(path.resolve())
    if args.write_test and args.write_test.is_file():
        from ..report.gate import FIRST_LINE

        if not args.write_test.read_bytes().startswith(FIRST_LINE.encode()):
            raise UsageError(f"--write-test: {args.write_test} exists; choose another path")


def _option(flag: str, text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise UsageError(f"{flag} takes NAME=VALUE, as in dtype=bfloat16, not {text!r}")
    try:
        return name, json.loads(
            {"True": "true", "False": "false", "None": "null"}.get(value, value)
        )
    except ValueError:
        return name, value
