"""`parity check REFERENCE CANDIDATE`: the whole verdict, with no test file and no inputs."""

from __future__ import annotations

import argparse
import sys
from contextlib import ExitStack, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import UsageError
from ..seals import require_replaceable, write_sealed
from ..verdict.policy import EXIT_CODES, Claim, overall
from .loading import add_accept, add_loading, load, reload_with_like_heads, spec_of
from .output import show

if TYPE_CHECKING:
    from ..results import Check
    from ..sides.specs import Spec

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
    add_accept(parser)
    for flag, text in OUTPUTS.items():
        add(flag, type=Path, metavar="FILE", help=text)


def run(args: argparse.Namespace) -> int:
    """The exit code of the verdict. Raises `UsageError` if the two cannot be compared at all."""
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
    if args.accept:
        options["accept"] = args.accept
    inputs = args.inputs and read_inputs(args.inputs)
    # What a model prints must not come before the verdict.
    with ExitStack() as stack, redirect_stdout(sys.stderr):
        stack.callback(WANTED.reset, WANTED.set(bool(args.html)))
        with Progress("loading", len(SIDES), logs=True) as bar:
            loaded = []
            for spec, side in zip(specs, SIDES):
                bar.advance(note=str(spec))
                loaded.append(load(spec, side, stack))
        reload_with_like_heads(specs, loaded, SIDES, stack)
        checks = Parity().check(loaded[0][0], loaded[1][0], inputs=inputs, **options)
    warnings = [text for _, said in loaded for text in said]
    _report(args, specs, checks, warnings, options)
    return EXIT_CODES[overall(check.verdict for check in checks)]


def _report(
    args: argparse.Namespace,
    specs: list[Spec],
    checks: list[Check],
    warnings: list[str],
    options: dict[str, Any],
) -> None:
    from ..inputs.files import as_npz
    from ..report.gate import gate, variables
    from ..report.html_report import html_report
    from ..report.json_report import json_report
    from ..report.outcomes import Outcome, Run
    from ..report.verdict import verdict

    keep = f"the input is in {args.save_inputs}" if args.save_inputs else SAVING
    checks = [replace(check, location=None, keep=keep if check.keep else "") for check in checks]
    status = "passed" if all(checks) else "failed"
    outcome = Outcome(f"{specs[0]} against {specs[1]}", status, checks=checks, notes=warnings)
    whole = Run([outcome], all(checks), [])
    show(verdict(checks, list(map(str, specs)), warnings))
    if args.json:
        write_sealed(args.json, json_report(whole), "--json")
    if args.html:
        write_sealed(args.html, html_report(whole), "--html")
    if args.write_test:
        test = gate(args.write_test, specs, args.inputs, options)
        write_sealed(args.write_test, test, "--write-test")
        if secrets := variables(specs):
            show(f"\n  {args.write_test} holds no secret; it reads {', '.join(secrets)} instead")
    if args.save_inputs:
        found = (check.inputs for check in reversed(checks) if check.inputs is not None)
        write_sealed(args.save_inputs, as_npz(next(found)), "--save-inputs")


def _validate(args: argparse.Namespace) -> None:
    Claim.of_sameness(args.accept)
    if args.budget is not None and args.budget < 0:
        raise UsageError(f"--budget is a count of model runs, so it cannot be {args.budget}")
    sources = [
        args.inputs,
        *(getattr(args, side).partition(":")[2] or getattr(args, side) for side in SIDES),
    ]
    taken = {Path(each).resolve() for each in sources if each}
    for flag in OUTPUTS:
        if path := getattr(args, flag[2:].replace("-", "_")):
            if path.resolve() in taken:
                raise UsageError(f"{flag}: {path} is named twice; choose another path")
            require_replaceable(path, flag)
            taken.add(path.resolve())
